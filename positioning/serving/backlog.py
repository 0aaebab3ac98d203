"""Measuring how long frames queue before the bridge, which their arrival times cannot show."""

import threading
import time
from collections import deque
from contextlib import closing, suppress

from acquisition.testbed import Testbed
from drivers.errors import HardwareError
from drivers.station.client import Station

_INTERVAL_S = 1.0


class BacklogProbe:
    """Times a capture every second, in a daemon thread. Its token passes through every queue."""

    def __init__(self, testbed: Testbed) -> None:
        self._backlogs_s = deque([0.0], maxlen=2)
        threading.Thread(target=self._measure_forever, args=(testbed,), daemon=True).start()

    def get_backlog_s(self) -> float:
        """Return the lesser of the last two measurements, so that one stall does not count."""
        return min(self._backlogs_s.copy())

    def _measure_forever(self, testbed: Testbed) -> None:
        with closing(Station(testbed.bridge, testbed.station.timeout_s)) as station:
            while True:
                with suppress(HardwareError):
                    status, started_s = station.status(), time.monotonic()
                    if not status.problem:
                        station.capture()
                        # A capture waits for an echo, for latency_s, and for the next frame.
                        baseline_s = status.latency_s + 2 * status.stride * status.frame_period_s
                        self._backlogs_s.append(time.monotonic() - started_s - baseline_s)
                time.sleep(_INTERVAL_S)
