"""The bridge: reads LabVIEW's TCP feed, answers captures and publishes live frames over ZMQ."""

import logging
import socket
import statistics
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial

import zmq
from pydantic import ValidationError

from drivers.station.authenticator import Authenticator
from drivers.station.captures import CaptureScheduler
from drivers.station.endpoint import Context, Endpoint
from drivers.station.feed import Codec, FrameSplitter, RawFrame
from drivers.station.messages import FrameHeader, Request, StationStatus

RECONNECT_INTERVAL_S = 0.2
FRAME_TIMEOUT_S = 3.0  # The slowest feeds deliver two frames a second.
_HISTORY_FRAME_COUNT = 64  # The past frames that a capture with `since` can include.

logger = logging.getLogger(__name__)


def serve(
    endpoint: Endpoint,
    feed_address: tuple[str, int],
    codec: Codec,
    *,
    frame_period_s: float,
    latency_s: float,
    running: Callable[[], bool] = lambda: True,
) -> None:
    """Run a bridge while `running()` is true. It reconnects whenever LabVIEW disconnects."""
    context = Context()
    try:
        with closing(_FeedConnection(feed_address, codec)) as feed:
            bridge = _Bridge(context, endpoint, feed, codec, frame_period_s, latency_s)
            logger.info("Listening on %s.", endpoint.format_url(endpoint.port))
            while running():
                bridge.poll_once()
    finally:
        context.destroy(linger=0)


class _FeedConnection:
    """The TCP connection to LabVIEW, with automatic reconnection."""

    def __init__(self, address: tuple[str, int], codec: Codec) -> None:
        self.socket: socket.socket | None = None
        self._address, self._codec = address, codec
        self._splitter = FrameSplitter(codec.value_count)
        self._receive_buffer = memoryview(bytearray(1 << 20))
        self._next_attempt_s = self._last_data_s = self._last_frame_s = -float("inf")

    def describe_problem(self) -> str:
        labview = "LabVIEW at {}:{}".format(*self._address)
        if not self.socket:
            return f"cannot reach {labview}"
        if time.monotonic() - self._last_frame_s < FRAME_TIMEOUT_S:
            return ""
        if self._splitter.problem:
            expected = "{} users x {} antennas x {} subcarriers".format(*self._codec.shape)
            return f"cannot read {labview} as {expected}: {self._splitter.problem}"
        return f"receives no frames from {labview}"

    def reconnect_if_needed(self) -> bool:
        """Return whether a new connection was made."""
        if self.socket and time.monotonic() - self._last_data_s > 5 * FRAME_TIMEOUT_S:
            self.close()  # A computer that lost power never closes its end.
        if self.socket or time.monotonic() < self._next_attempt_s:
            return False
        try:
            self.socket = socket.create_connection(self._address, timeout=0.5)
        except OSError:
            self._next_attempt_s = time.monotonic() + RECONNECT_INTERVAL_S
            return False
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        self._splitter = FrameSplitter(self._codec.value_count)
        self._last_data_s = time.monotonic()
        logger.info("Connected to LabVIEW at %s:%d.", *self._address)
        return True

    def read_frames(self) -> list[RawFrame]:
        try:
            byte_count = self.socket.recv_into(self._receive_buffer) if self.socket else 0
        except OSError:
            byte_count = 0
        if not byte_count:
            self.close()
            return []
        self._last_data_s = time.monotonic()
        if frames := self._splitter.extract_frames(self._receive_buffer[:byte_count]):
            self._last_frame_s = self._last_data_s
        return frames

    def write_bytes(self, data: bytes) -> None:
        try:
            if self.socket and data:
                self.socket.sendall(data)
        except OSError:
            self.close()

    def close(self) -> None:
        if self.socket:
            logger.info("Disconnected from LabVIEW.")
            self.socket.close()
        self.socket, self._last_frame_s = None, -float("inf")
        self._next_attempt_s = time.monotonic() + RECONNECT_INTERVAL_S


class _Bridge:
    def __init__(
        self,
        context: Context,
        endpoint: Endpoint,
        feed: _FeedConnection,
        codec: Codec,
        frame_period_s: float,
        latency_s: float,
    ) -> None:
        self._feed, self._codec = feed, codec
        self._frame_period_s, self._latency_s = frame_period_s, latency_s
        self._captures = CaptureScheduler(frame_period_s, latency_s)
        self._authenticator = Authenticator(context, endpoint.allowed_keys)
        self._request_socket = context.socket(zmq.ROUTER)
        self._live_socket = context.socket(zmq.XPUB)
        self._live_socket.sndhwm = 50
        endpoint.bind(self._request_socket, endpoint.port)
        endpoint.bind(self._live_socket, endpoint.live_port)
        self._topic_count = self._frame_count = 0
        self._last_number: int | None = None
        self._strides: deque[int] = deque(maxlen=15)
        self._history: deque[tuple[RawFrame, float, int]] = deque(maxlen=_HISTORY_FRAME_COUNT)

    def poll_once(self) -> None:
        """Wait up to 100 ms for input on any socket, and handle it."""
        if self._feed.reconnect_if_needed():
            self._restart_captures()
        feed_descriptor = self._feed.socket.fileno() if self._feed.socket else None
        sockets = [self._request_socket, self._live_socket, self._authenticator.socket]
        sources = sockets + ([] if feed_descriptor is None else [feed_descriptor])
        readable: dict[object, int] = dict(zmq.zmq_poll([(s, zmq.POLLIN) for s in sources], 100))
        if self._authenticator.socket in readable:
            self._authenticator.handle_request()
        if self._live_socket in readable:
            # XPUB reports a topic's first subscriber with a 1, and its last one leaving with a 0.
            self._topic_count += {b"\1": 1, b"\0": -1}.get(self._live_socket.recv()[:1], 0)
        if self._request_socket in readable:
            client, *parts = self._request_socket.recv_multipart()
            self._handle_request(client, parts[-1])
        if feed_descriptor in readable:
            received_s = time.time()
            for frame in self._feed.read_frames():
                self._handle_frame(frame, received_s)

    def _handle_request(self, client: bytes, body: bytes) -> None:
        try:
            request = Request.model_validate_json(body)
        except ValidationError as error:
            logger.warning("Ignored an invalid request: %s", error.errors()[0]["msg"])
            return
        if request.kind == "capture":
            self._feed.write_bytes(self._captures.open_capture(client, request))
            for entry in self._history if request.since is not None else ():
                if entry[0].number > (request.since or 0):
                    self._send_frame(*entry, [(client, request.id, True)], is_live=False)
            return
        self._captures.cancel_capture(client)
        status = StationStatus(
            id=request.id,
            shape=self._codec.shape,
            format=self._codec.format,
            frame_period_s=self._frame_period_s,
            latency_s=self._latency_s,
            stride=statistics.median_low(self._strides or [0]),
            problem=self._feed.describe_problem(),
        )
        self._request_socket.send_multipart([client, status.to_bytes()])

    def _handle_frame(self, frame: RawFrame, received_s: float) -> None:
        if self._last_number is not None:
            if frame.number == self._last_number:
                return
            if frame.number < self._last_number:
                self._restart_captures()
            else:
                self._strides.append(frame.number - self._last_number)
        self._last_number, self._frame_count = frame.number, self._frame_count + 1
        self._history.append((frame, received_s, self._frame_count))
        recipients = self._captures.assign_frame(frame.number, frame.token)
        if recipients or self._topic_count:
            self._send_frame(*self._history[-1], recipients, is_live=bool(self._topic_count))

    def _send_frame(
        self,
        frame: RawFrame,
        received_s: float,
        count: int,
        recipients: list[tuple[bytes, int, bool]],
        is_live: bool,
    ) -> None:
        csi = self._codec.decode(frame.payload).data
        create_header = partial(
            FrameHeader,
            number=frame.number,
            shape=self._codec.shape,
            received_s=received_s,
            count=count,
        )
        for client, request_id, early in recipients:
            self._request_socket.send_multipart(
                [client, create_header(id=request_id, early=early).to_bytes(), csi], copy=False
            )
        if is_live:
            self._live_socket.send_multipart([create_header(id=None).to_bytes(), csi], copy=False)

    def _restart_captures(self) -> None:
        self._last_number = None
        self._history.clear()
        self._feed.write_bytes(self._captures.reissue_tokens())
