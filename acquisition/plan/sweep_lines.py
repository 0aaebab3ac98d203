"""Splits a grid route into the straight lines that a fly scan sweeps."""

from dataclasses import dataclass

import numpy as np

from acquisition.plan.route import Route
from acquisition.testbed import Testbed
from acquisition.utils.arrays import FloatArray, IndexArray

# A sweep starts with a move of this length in its own direction, which takes up the backlash.
PRELOAD_MM = 0.2


@dataclass(frozen=True)
class SweepLine:
    """One table's (points, 2) in its own frame, in order, and the dataset row of each point."""

    points_mm: FloatArray
    rows: IndexArray

    @property
    def length_mm(self) -> float:
        return float(np.hypot(*(self.points_mm[-1] - self.points_mm[0])))

    @property
    def direction(self) -> FloatArray:
        return np.asarray((self.points_mm[-1] - self.points_mm[0]) / self.length_mm)

    @property
    def axis(self) -> int:
        return int(np.abs(self.direction).argmax())

    def get_endpoints_mm(self, run_up_mm: float) -> FloatArray:
        """Return the sweep's (2, 2) start and end. The end overshoots the return sweep's start."""
        overshoot_mm = [-run_up_mm, run_up_mm + PRELOAD_MM]
        return self.points_mm[[0, -1]] + np.outer(overshoot_mm, self.direction)

    def to_reversed(self) -> "SweepLine":
        return SweepLine(self.points_mm[::-1], self.rows[::-1])

    def orient_from(self, position_mm: FloatArray) -> "SweepLine":
        """Return the line with the end nearer to `position_mm` first."""
        first_mm, last_mm = np.hypot(*(self.points_mm[[0, -1]] - position_mm).T)
        return self if first_mm <= last_mm else self.to_reversed()


def split_into_sweeps(route: Route, testbed: Testbed) -> list[dict[int, SweepLine]]:
    """Return, for each sweep in order, the line of each table that takes part."""
    sweeps: list[dict[int, SweepLine]] = []
    for table in route.tables:
        config, rows = testbed.tables[table], np.flatnonzero(route.user == table)
        lateral_mm = route.target_mm[rows] @ np.linalg.inv(config.get_grid_frame()[1])[:, 0]
        for number, line_rows in enumerate(
            np.split(rows, np.flatnonzero(np.diff(lateral_mm) > 0.01) + 1)
        ):
            sweeps += [{}] * (number == len(sweeps))
            sweeps[number][table] = SweepLine(
                config.to_table(route.target_mm[line_rows]), line_rows
            )
    return sweeps
