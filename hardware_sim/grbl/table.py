"""A simulated controller behind its serial line, with its own simulation clock."""

import math
from collections import deque
from collections.abc import Callable

from hardware_sim.grbl.controller import Controller
from hardware_sim.transports import PtyTransport, Selector, TcpTransport

BYTE_DURATION_S = 10 / 115200  # A start bit, 8 data bits and a stop bit at 115,200 baud.


class SimulatedTable:
    """Its time is the wall time plus `time_offset_s`, which grows whenever the host would wait."""

    def __init__(
        self,
        controller: Controller,
        selector: Selector,
        get_wall_time_s: Callable[[], float],
        *,
        realtime: bool,
        pty: bool,
        draw_usb_delay_s: Callable[[], float],
    ) -> None:
        self.controller, self.time_offset_s, self._realtime = controller, 0.0, realtime
        self._get_wall_time_s, self._draw_usb_delay_s = get_wall_time_s, draw_usb_delay_s
        self._rx_queue: deque[tuple[float, bytes]] = deque()
        self._tx_queue: deque[tuple[float, bytes]] = deque()
        self.reply_filter: Callable[[bytes], bytes] = lambda line: line  # Faults replace it.
        self.transport = (
            PtyTransport(selector, self._handle_data)
            if pty
            else TcpTransport(selector, self._handle_data, self._handle_connect)
        )

    @property
    def time_s(self) -> float:
        return self._get_wall_time_s() + self.time_offset_s

    @property
    def next_wall_time_s(self) -> float:
        return min(self._get_next_delivery_s(), self.controller.next_event_s) - self.time_offset_s

    @property
    def is_sweeping(self) -> bool:
        """Whether a move is in progress that the host does not wait for."""
        return self.time_s < self.controller.carriage.end_s

    def process_events(self) -> None:
        controller, replies = self.controller, b""
        start_s = now_s = max(self.time_s, controller.time_s)
        while True:
            while self._rx_queue and self._rx_queue[0][0] <= now_s:
                time_s, data = self._rx_queue.popleft()
                controller.advance_to(time_s)
                controller.receive_bytes(data)
            controller.advance_to(now_s)
            for time_s, line in controller.output:
                send_s = time_s + self._draw_usb_delay_s()
                _enqueue_bytes(self._tx_queue, send_s, self.reply_filter(line))
            controller.output.clear()
            while self._tx_queue and self._tx_queue[0][0] <= now_s:
                replies += self._tx_queue.popleft()[1]
            # Only the host's waits are skipped, so a sweep takes its real duration.
            next_s = min(self._get_next_delivery_s(), controller.resume_s)
            if self._realtime or next_s == math.inf:
                break
            now_s = next_s
        self.time_offset_s += now_s - start_s
        if replies:
            self.transport.send_bytes(replies)

    def _get_next_delivery_s(self) -> float:
        return min(queue[0][0] if queue else math.inf for queue in (self._rx_queue, self._tx_queue))

    def _handle_data(self, data: bytes) -> None:
        _enqueue_bytes(self._rx_queue, self.time_s + self._draw_usb_delay_s(), data)
        self.process_events()

    def _handle_connect(self) -> None:
        self.process_events()
        self._rx_queue.clear()
        self._tx_queue.clear()
        self.controller.power_up()


def _enqueue_bytes(queue: deque[tuple[float, bytes]], time_s: float, data: bytes) -> None:
    start_s = max(time_s, queue[-1][0]) if queue else time_s
    queue.append((start_s + len(data) * BYTE_DURATION_S, data))
