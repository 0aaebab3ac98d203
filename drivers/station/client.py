"""The bridge's client: captures on request, and live frames."""

import itertools
import math
import time
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Literal

import numpy as np
import zmq

from drivers.errors import HardwareError
from drivers.station.endpoint import Context, Endpoint, Socket, is_loopback
from drivers.station.messages import MAX_MESSAGE_BYTES, Frame, FrameHeader, Request, StationStatus

STATUS_TIMEOUT_S = 3.0
_MAX_POLL_MS = 100  # On Windows, Ctrl-C does not interrupt zmq_poll.


class StationError(HardwareError):
    """The bridge, or the base station behind it, delivered no usable frame."""


class Station:
    """A connection to the bridge. A frame that is `timeout_s` overdue raises StationError."""

    def __init__(self, endpoint: Endpoint, timeout_s: float = 10.0) -> None:
        self._endpoint, self._timeout_s = endpoint, timeout_s
        self._name = f"The bridge at {endpoint.format_url(endpoint.port)}"
        self._request_ids = itertools.count(1)
        self._context = Context()
        self._context.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        # DEALER, since a REQ socket locks up after one lost reply.
        self._socket = self._context.socket(zmq.DEALER)
        try:
            endpoint.connect(self._socket, endpoint.port)
        except HardwareError:
            self.close()
            raise

    def status(self) -> StationStatus:
        request_id = self._send_request("status")
        deadline = time.monotonic() + STATUS_TIMEOUT_S
        while parts := _receive_message(self._socket, deadline):
            if len(parts) == 1:
                status = StationStatus.model_validate_json(parts[0].bytes)
                if status.id == request_id:
                    return status
        key_hint = (
            " and check that it allows this computer's key" if self._endpoint.public_key else ""
        )
        raise StationError(
            f"{self._name} does not answer a status request within {STATUS_TIMEOUT_S:g} s. "
            f"Start it with `acquire bridge`{key_hint}."
        )

    def wait_until_ready(self) -> StationStatus:
        """Wait until the bridge receives frames, and return its status."""
        deadline = time.monotonic() + self._timeout_s
        while (status := self.status()).problem or not status.stride:
            if time.monotonic() > deadline:
                raise self._create_timeout_error(
                    status.problem or "gets frames whose number never increases"
                )
            time.sleep(0.02)
        return status

    def capture(self, after_s: float = 0.0, frames: int = 1) -> list[Frame]:
        """Return `frames` consecutive frames, all measured at least `after_s` after this call."""
        return list(
            self._receive_capture(self._send_request("capture", after_s, frames), after_s, frames)
        )

    def follow(self, since: int, seconds: float) -> Generator[Frame, None, None]:
        """Yield the frames after number `since`, until `seconds` after the first `next`."""
        try:
            yield from self._receive_capture(
                self._send_request("capture", seconds, since=since), seconds, 1
            )
        except GeneratorExit:
            with suppress(StationError):
                self._send_request("status")  # Any new request cancels the capture.
            raise

    def subscribe(self) -> "Subscription":
        return Subscription(self._context.socket(zmq.SUB), self._endpoint)

    def live(self) -> Generator[Frame, None, None]:
        """Yield every frame from now on. A reader that falls far behind loses frames."""
        with closing(self.subscribe()) as subscription:
            while frame := subscription.receive_frame(self._timeout_s):
                yield frame
        raise self._create_timeout_error(
            self.status().problem or "publishes nothing on its live_port"
        )

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _receive_capture(
        self, request_id: int, after_s: float, remaining_count: int
    ) -> Generator[Frame, None, None]:
        deadline = time.monotonic() + after_s + self._timeout_s
        while remaining_count:
            parts = _receive_message(self._socket, deadline)
            if not parts or time.monotonic() > deadline + self._timeout_s:
                raise self._create_timeout_error(
                    self.status().problem or "gets no frame that echoes its token"
                )
            if len(parts) == 2:
                header = FrameHeader.model_validate_json(parts[0].bytes)
                if header.id == request_id:
                    yield _parse_frame(header, parts[1])
                    if not header.early:
                        remaining_count, deadline = (
                            remaining_count - 1,
                            time.monotonic() + self._timeout_s,
                        )

    def _send_request(
        self,
        kind: Literal["status", "capture"],
        after_s: float = 0,
        frames: int = 1,
        since: int | None = None,
    ) -> int:
        request = Request(
            id=next(self._request_ids), kind=kind, after_s=after_s, frames=frames, since=since
        )
        try:
            self._socket.send(request.to_bytes(), zmq.NOBLOCK)
        except zmq.Again:  # The bridge rejected the client's key, or the send queue is full.
            raise StationError(
                f"{self._name} accepts no requests. Check that it is running, and that "
                "bridge.allowed_keys lists this computer's key."
            ) from None
        return request.id

    def _create_timeout_error(self, problem: str) -> StationError:
        return StationError(
            f"{self._name} delivered no frame within timeout_s={self._timeout_s:g}: it {problem}. "
            "Check LabVIEW's feed against [station] in the testbed."
        )


class Subscription:
    """Live frames, across restarts of the bridge. `dropped_count` counts ZMQ's queue overflows."""

    def __init__(self, socket: Socket, endpoint: Endpoint) -> None:
        self._socket, self.dropped_count = socket, 0
        self._last_count = self._clock_offset_s = self._last_received_s = math.inf
        self._shares_clock = is_loopback(endpoint.host)
        socket.rcvhwm = 200
        socket.subscribe(b"")
        endpoint.connect(socket, endpoint.live_port)

    def receive_frame(self, timeout_s: float) -> Frame | None:
        """Return a frame with `received_s` on the local clock, or None after `timeout_s`."""
        if not (parts := _receive_message(self._socket, time.monotonic() + timeout_s)):
            return None
        header = FrameHeader.model_validate_json(parts[0].bytes)
        self.dropped_count += int(max(header.count - self._last_count - 1, 0))
        self._last_count, frame = header.count, _parse_frame(header, parts[1])
        if self._shares_clock:
            return frame
        # The minimum delivery delay estimates the clock offset, which may drift by 0.1%.
        drift_s, self._last_received_s = (
            1e-3 * abs(frame.received_s - self._last_received_s),
            frame.received_s,
        )
        self._clock_offset_s = min(self._clock_offset_s + drift_s, time.time() - frame.received_s)
        return replace(frame, received_s=frame.received_s + self._clock_offset_s)

    def close(self) -> None:
        self._socket.close()


def _receive_message(socket: Socket, deadline: float) -> list[zmq.Frame]:
    while True:
        remaining_ms = max(0, round((deadline - time.monotonic()) * 1000))
        if socket.poll(min(remaining_ms, _MAX_POLL_MS)):
            return socket.recv_multipart(copy=False)
        if remaining_ms <= _MAX_POLL_MS:
            return []


def _parse_frame(header: FrameHeader, body: zmq.Frame) -> Frame:
    if len(body) != 8 * math.prod(header.shape):
        raise StationError(
            f"The bridge sent {len(body)} bytes for a frame of shape {header.shape}. Restart it."
        )
    csi = np.frombuffer(body.buffer, np.complex64).reshape(header.shape)
    return Frame(header.number, csi, header.received_s)
