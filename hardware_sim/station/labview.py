"""LabVIEW's end of the TCP feed, and the radio's frame clock."""

import math
from collections import deque
from collections.abc import Callable, Sequence

from acquisition.testbed import StationConfig
from drivers.station.feed import FEED_REQUEST, RawFrame, pack_frame
from drivers.station.messages import MAX_FRAMES
from hardware_sim.grbl.table import SimulatedTable
from hardware_sim.transports import Selector, TcpTransport

_MAX_UNSENT_BYTES = 8 << 20  # The assumed size of LabVIEW's queue; further frames are dropped.
_MAX_CATCH_UP_S = 1.0  # Older frames are skipped, which bounds the work after a stall.


class LabView:
    """Frame n is measured at n periods, stamped `latency_s` later, and sent after `backlog_s`.

    `create_payload(number, time_s)` returns the payload of a frame measured at that radio time.
    Every `stride`th frame is delivered.
    """

    def __init__(
        self,
        station: StationConfig,
        create_payload: Callable[[int, float], bytes],
        tables: Sequence[SimulatedTable],
        selector: Selector,
        get_wall_time_s: Callable[[], float],
        *,
        realtime: bool,
        stride: int,
        backlog_s: float,
    ) -> None:
        self._period_s, self._latency_s = station.frame_period_s, station.latency_s
        self._create_payload, self._tables = create_payload, tables
        self._realtime, self._stride, self._backlog_s = realtime, stride, backlog_s
        self._get_wall_time_s, self._time_offset_s = get_wall_time_s, 0.0
        # The radio's frame number is the index minus its value at the last restart.
        self._next_index = self._restart_index = self._token = 0
        self._request_buffer = b""
        self._requested_indices: deque[int] = deque()
        self._backlog: deque[tuple[float, bytes]] = deque()
        self.on_token: Callable[[], None] = lambda: None
        self.frame_filter: Callable[[bytes], bytes] = lambda frame: frame  # Faults replace it.
        self.transport = TcpTransport(selector, self._handle_data, self._handle_connect)

    @property
    def time_s(self) -> float:
        return self._get_wall_time_s() + self._time_offset_s

    @property
    def next_wall_time_s(self) -> float:
        if not self.transport.is_connected:
            return math.inf
        send_s = self._backlog[0][0] if self._backlog else math.inf
        return min(self._next_stamp_s, send_s) - self._time_offset_s

    @property
    def _next_stamp_s(self) -> float:
        return self._next_index * self._period_s + self._latency_s

    def restart_feed(self, downtime_s: float) -> None:
        """Refuse connections for `downtime_s`, and reset the frame number and the token to 0."""
        self.transport.disconnect_for(downtime_s)
        self._restart_index, self._token, self._request_buffer = self._next_index, 0, b""
        self._requested_indices.clear()

    def process_events(self) -> None:
        while self._requested_indices and len(self.transport.send_buffer) < _MAX_UNSENT_BYTES:
            self._next_index = self._requested_indices.popleft()
            self._advance_clocks(self._next_stamp_s)
            self._stamp_frame()
            if not self._requested_indices:
                self._advance_clocks(self._backlog[-1][0] if self._backlog else 0)
            self._send_due_frames()
        now_s = self.time_s
        needs_all_frames = self._realtime or any(table.is_sweeping for table in self._tables)
        self._skip_frames_before(
            now_s - (_MAX_CATCH_UP_S if needs_all_frames else self._stride * self._period_s)
        )
        while (
            self.transport.is_connected
            and not self._requested_indices
            and self._next_stamp_s <= now_s
        ):
            self._stamp_frame()
            self._send_due_frames()
        self._send_due_frames()

    def _stamp_frame(self) -> None:
        if len(self.transport.send_buffer) < _MAX_UNSENT_BYTES:
            number = self._next_index - self._restart_index
            payload = self._create_payload(number, self._next_index * self._period_s)
            frame = self.frame_filter(pack_frame(RawFrame(number, self._token, payload)))
            self._backlog.append((self._next_stamp_s + self._backlog_s, frame))
        self._next_index += self._stride

    def _send_due_frames(self) -> None:
        while self._backlog and self._backlog[0][0] <= self.time_s + 1e-9:
            self.transport.send_bytes(self._backlog.popleft()[1])

    def _handle_data(self, data: bytes) -> None:
        if self._realtime:
            self.process_events()  # Frames that were due before the token must not echo it.
        self._request_buffer += data
        while len(self._request_buffer) >= FEED_REQUEST.size:
            token, delay_us, frame_count = FEED_REQUEST.unpack_from(self._request_buffer)
            self._request_buffer = self._request_buffer[FEED_REQUEST.size :]
            if not self._realtime:
                self._select_frames(delay_us / 1e6, min(frame_count, MAX_FRAMES))
            self._token = token
            self.on_token()
        self.process_events()

    def _select_frames(self, delay_s: float, frame_count: int) -> None:
        """Select the token's first echo and the `frame_count` frames after `delay_s`.

        If `frame_count` is 0, select every frame up to `delay_s`.
        """
        # The host has waited for the slowest table, so that time has elapsed for all devices.
        self._advance_clocks(
            self._get_wall_time_s() + max(table.time_offset_s for table in self._tables)
        )
        if not frame_count:
            self._requested_indices.clear()
            self.process_events()  # Frames that were due before the token must not echo it.
        self._skip_frames_before(self.time_s if frame_count else 0)
        stride = self._stride
        first = self._next_index + stride * math.ceil(round(delay_s / self._period_s / stride, 3))
        indices = range(first, first + frame_count * stride, stride) or range(
            self._next_index, first + 1, stride
        )
        self._requested_indices = deque(sorted({self._next_index, *indices}))

    def _advance_clocks(self, time_s: float) -> None:
        self._time_offset_s = max(self._time_offset_s, time_s - self._get_wall_time_s())
        for table in self._tables:
            table.time_offset_s = max(table.time_offset_s, self._time_offset_s)
            if table.next_wall_time_s <= self._get_wall_time_s():
                table.process_events()

    def _skip_frames_before(self, stamp_s: float) -> None:
        stride_count = math.ceil((stamp_s - self._latency_s) / self._period_s / self._stride)
        self._next_index = max(self._next_index, stride_count * self._stride)

    def _handle_connect(self) -> None:
        self._request_buffer = b""
        self._requested_indices.clear()
        self._backlog.clear()
        self._skip_frames_before(self.time_s)
