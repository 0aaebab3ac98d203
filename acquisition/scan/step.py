"""Step scans: the tables stop at each point of the route."""

import numpy as np

from acquisition.hardware.rig import Rig
from acquisition.plan.route import Route
from acquisition.scan.state import ScanState
from acquisition.utils.arrays import BoolArray


class StepScanner:
    """The `Scanner` whose unit is a stop. It can measure any row."""

    unit_name = "stop"

    def __init__(self, rig: Rig, route: Route) -> None:
        self._rig, self._route, self.unit_count = rig, route, len(route)

    def select_units(self, missing: BoolArray) -> list[int]:
        return list(np.unique(self._route.stop[missing]).tolist())

    def find_remaining_rows(self, missing: BoolArray) -> BoolArray:
        return np.zeros_like(missing)

    def measure_unit(self, state: ScanState, number: int) -> None:
        """Move, capture validated frames, verify that no table moved meanwhile, and store."""
        rig, stop = self._rig, self._route.get_stop(number)
        labels_mm = rig.tables.move_in_room(stop.tables, stop.targets_mm)
        capture = rig.capturer.capture_frames(len(stop.rows), labels_mm)
        rig.tables.verify_stationary()
        state.record_stop(stop, labels_mm, capture)
