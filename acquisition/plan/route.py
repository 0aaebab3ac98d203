"""Routes: each table's target at each stop, in the room's frame, and the rows that it fills."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from acquisition.dataset import check_sample_count
from acquisition.errors import InputError
from acquisition.testbed import TableConfig
from acquisition.utils.arrays import FloatArray, IndexArray

MIN_PITCH_MM = 0.1  # About six motor steps at OpenBuilds' settings.


@dataclass(frozen=True)
class Stop:
    """`tables` go to (tables, 2) `targets_mm`, and fill the (frames, tables) `rows`."""

    number: int
    tables: list[int]
    targets_mm: FloatArray
    rows: IndexArray


@dataclass(frozen=True)
class Route:
    """One entry for each row of the dataset, ordered by stop, then frame, then table."""

    stop: IndexArray
    user: IndexArray
    target_mm: FloatArray

    @classmethod
    def from_points(cls, points_mm: Mapping[int, FloatArray], frame_count: int = 1) -> "Route":
        """Visit each table's (points, 2) in order. A table with fewer points stays at its last."""
        check_sample_count(frame_count * sum(map(len, points_mm.values())))
        table_points = [
            (table, points_mm[table]) for _ in range(frame_count) for table in sorted(points_mm)
        ]
        stop = np.concatenate(
            [np.arange(len(points), dtype=np.int32) for _, points in table_points]
        )
        user = np.concatenate(
            [np.full(len(points), table, np.int16) for table, points in table_points]
        )
        order = np.argsort(stop, kind="stable")
        return cls(stop[order], user[order], np.concatenate([p for _, p in table_points])[order])

    def __len__(self) -> int:
        return int(self.stop[-1]) + 1

    @property
    def tables(self) -> list[int]:
        return [int(table) for table in np.unique(self.user)]

    def get_targets_mm(self, table: int) -> FloatArray:
        return self.target_mm.compress(self.user == table, axis=0)

    def get_stop(self, number: int) -> Stop:
        start, end = self.stop.searchsorted(np.array([number, number + 1], self.stop.dtype))
        tables = sorted(set(self.user[start:end].tolist()))
        rows = np.arange(start, end).reshape(-1, len(tables))
        return Stop(number, tables, self.target_mm[start : start + len(tables)], rows)


def generate_grid_points(
    table: TableConfig, pitch_mm: float, side_mm: float | None, rows_mm: float | None = None
) -> FloatArray:
    """Return (points, 2) of a serpentine from the lowest corner, along y first, as in the paper.

    Its lines are `rows_mm` apart, by default `pitch_mm`. A step that does not divide the area ends
    before its edge. Both steps are true lengths in the room, along the controller's axes.
    """
    steps_mm = np.array([pitch_mm if rows_mm is None else rows_mm, pitch_mm])
    for name, step_mm in zip(("The pitch, --grid,", "--rows"), steps_mm[::-1], strict=True):
        if not MIN_PITCH_MM <= step_mm < math.inf:
            raise InputError(f"{name} must be {MIN_PITCH_MM} mm or more, not {step_mm:g} mm.")
    corner_mm, axes, size_mm = _get_scan_area(table, side_mm)
    column_count, row_count = (math.floor(steps + 1e-9) + 1 for steps in size_mm / steps_mm)
    check_sample_count(column_count * row_count)
    column, row = np.divmod(np.arange(column_count * row_count), row_count)
    row = np.where(column % 2, row_count - 1 - row, row)
    return np.asarray(corner_mm + (np.column_stack([column, row]) * steps_mm) @ axes)


def generate_random_points(
    table: TableConfig, count: int, side_mm: float | None, rng: np.random.Generator
) -> FloatArray:
    """Return (count, 2) uniformly distributed points, ordered in strips to keep the moves short."""
    if count < 1:
        raise InputError(f"--random must be 1 or more, not {count}.")
    check_sample_count(count)
    corner_mm, axes, size_mm = _get_scan_area(table, side_mm)
    points = rng.random((count, 2))
    strip = (points[:, 0] * math.ceil(math.sqrt(count / 3))).astype(int)
    order = np.lexsort((np.where(strip % 2, -points[:, 1], points[:, 1]), strip))
    return corner_mm + (points[order] * size_mm) @ axes


def _get_scan_area(
    table: TableConfig, side_mm: float | None
) -> tuple[FloatArray, FloatArray, FloatArray]:
    corner_mm, axes, size_mm = table.get_grid_frame()
    if side_mm is None:
        return corner_mm, axes, size_mm
    # With a scale under 1 the declared area_mm is still accepted, and means the whole area.
    limits_mm = np.maximum(size_mm, min(table.area_mm))
    if not 0 <= side_mm <= limits_mm.min():
        raise InputError(
            f"An area of {side_mm:g} mm is beyond the {limits_mm[0]:g} x {limits_mm[1]:g} mm that "
            f"a table may travel. Give an --area from 0 to {limits_mm.min():g}mm."
        )
    return corner_mm, axes, np.minimum(size_mm, side_mm)
