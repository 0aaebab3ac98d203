"""Reads a route from a CSV file of points in the room's frame."""

from pathlib import Path

import numpy as np

from acquisition.errors import InputError
from acquisition.testbed import AREA_TOLERANCE_MM, Testbed
from acquisition.utils.arrays import FloatArray
from acquisition.utils.csv_io import CsvRow, read_rows

_HEIGHT_COLUMNS, _TABLE_COLUMNS = ("z", "height"), ("table", "user")
_HEIGHT_TOLERANCE_MM = 0.5  # A surveyed height may be typed in whole millimetres.


def read_points(path: Path, testbed: Testbed) -> dict[int, FloatArray]:
    """Return each table's (points, 2): those within its area, in the file's order."""
    if not (rows := list(read_rows(path, ("x", "y"), _HEIGHT_COLUMNS + _TABLE_COLUMNS))):
        raise InputError(f"{path} has no points under its header.")
    points_mm = np.array([(row.get_length_mm("x"), row.get_length_mm("y")) for row in rows])
    distances_mm = np.array(
        [table.compute_distance_outside_mm(points_mm) for table in testbed.tables]
    ).T
    tables = np.array(
        [_select_table(*pair, testbed) for pair in zip(rows, distances_mm, strict=True)]
    )
    return {int(table): points_mm[tables == table] for table in np.unique(tables)}


def _select_table(row: CsvRow, distances_mm: FloatArray, testbed: Testbed) -> int:
    """Return the table that reaches a row's point, given its distance to each table's area."""
    candidates: list[int] = distances_mm.argsort(kind="stable").tolist()
    if column := next((name for name in _TABLE_COLUMNS if row.cells.get(name)), None):
        candidates = [row.get_integer(column)]
        if candidates[0] >= len(testbed.tables):
            raise InputError(
                f"{row.location}: there is no table {candidates[0]}. They count from 0."
            )
    nearest = testbed.tables[candidates[0]]
    if not distances_mm[candidates[0]] <= AREA_TOLERANCE_MM:
        (min_x, min_y), (max_x, max_y) = (
            nearest.get_corners_mm().min(axis=0),
            nearest.get_corners_mm().max(axis=0),
        )
        raise InputError(
            f"{row.location}: ({row.get_length_mm('x'):g}, {row.get_length_mm('y'):g}) mm is "
            f"beyond the travel of table {candidates[0]}, x {min_x:g} to {max_x:g} and "
            f"y {min_y:g} to {max_y:g} mm. Give points in the room's frame."
        )
    if not (column := next((name for name in _HEIGHT_COLUMNS if row.cells.get(name)), None)):
        return candidates[0]
    z_mm = row.get_length_mm(column)
    for index in candidates:
        height_error_mm = abs(testbed.tables[index].origin_mm[2] - z_mm)
        if distances_mm[index] <= AREA_TOLERANCE_MM and height_error_mm <= _HEIGHT_TOLERANCE_MM:
            return index
    raise InputError(
        f"{row.location}: {column} is {z_mm:g} mm, but table {candidates[0]} holds its user at "
        f"z = {nearest.origin_mm[2]:g} mm and cannot change that. Correct the point or origin_mm."
    )
