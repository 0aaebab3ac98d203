"""Limits on a dataset's quality: antenna outages, changes of the room, and label accuracy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from acquisition.csi import find_silent_antennas
from acquisition.dataset.reader import Dataset
from acquisition.dataset.schema import EventKind, Provenance
from acquisition.utils.arrays import IndexArray, split_into_runs

# 4 of 128 evenly spaced rows detect an outage of 3% of a dataset, which is longer than any fade.
_SAMPLED_ROW_COUNT, _MIN_SILENT_ROW_COUNT = 128, 4


@dataclass(frozen=True)
class AntennaOutage:
    """The valid rows in which all of these antennas are marked unusable."""

    antennas: list[int]
    rows: IndexArray

    def to_json(self) -> dict[str, Any]:
        ranges = [[int(run[0]), int(run[-1])] for run in split_into_runs(self.rows)]
        return {"antennas": self.antennas, "samples": len(self.rows), "row_ranges": ranges}


def find_antenna_outages(dataset: Dataset) -> list[AntennaOutage]:
    """Return the marked antennas, grouped by the rows in which they are unusable."""
    unusable = np.asarray(~dataset.calibration[: dataset.last_epoch + 1].any(axis=1))
    groups: dict[bytes, list[int]] = {}
    for antenna in np.flatnonzero(unusable.any(axis=0)).tolist():
        groups.setdefault(unusable[:, antenna].tobytes(), []).append(antenna)
    outages = [
        AntennaOutage(group, np.flatnonzero(dataset.valid & unusable[dataset.epoch, group[0]]))
        for group in groups.values()
    ]
    return [outage for outage in outages if len(outage.rows)]


def find_unmarked_outages(dataset: Dataset) -> list[AntennaOutage]:
    """Return unmarked antennas without a signal, as in imports, detected in a subset of rows."""
    rows: IndexArray = np.flatnonzero(dataset.valid)
    rows = dataset.select_intact(rows[:: len(rows) // _SAMPLED_ROW_COUNT + 1])
    if len(rows) < _MIN_SILENT_ROW_COUNT:
        return []
    with np.errstate(all="ignore"):
        silent = find_silent_antennas(dataset.csi[rows, None], np.ones((len(rows), 1), bool))
    silent &= dataset.get_corrections(rows) != 0
    persistent = sliding_window_view(silent, _MIN_SILENT_ROW_COUNT, axis=0).all(axis=2).any(axis=0)
    antennas = np.flatnonzero(persistent).tolist()
    return [AntennaOutage(antennas, rows[silent @ persistent])] if antennas else []


def find_room_changes(dataset: Dataset, events: list[dict[str, Any]]) -> list[IndexArray]:
    """Return, for each persistent change of the room, the valid rows measured after it."""
    changes, audited_s = list[IndexArray](), -np.inf
    for event in events:
        if event["kind"] == EventKind.AUDITED:
            audited_s = event["time_s"]
        elif event["kind"] == EventKind.ROOM_CHANGED:  # Logged before its audit marks any row.
            changes.append(np.flatnonzero(dataset.valid & (dataset.column("time_s") > audited_s)))
    return changes


def describe_outage(outage: dict[str, Any]) -> str:
    antennas, ranges = outage["antennas"], outage["row_ranges"]
    return (
        f"Unusable antenna{'s' * (len(antennas) > 1)} {', '.join(map(str, antennas))}: "
        f"{outage['samples']:,} samples, from row {ranges[0][0]:,} to {ranges[-1][1]:,}."
    )


def describe_label_accuracy(provenance: Provenance) -> list[str]:
    """Return a line for each table of a scan, with its survey, backlash and repeatability."""
    lines = []
    for table_index in provenance.get("controllers", {}) if not provenance.get("replay") else ():
        table = provenance["testbed"]["tables"][int(table_index)]
        geometry = describe_survey(table.get("survey_points"), table.get("survey_residual_mm"))
        text = "backlash and repeatability not measured; axes unchecked"
        if mechanics := provenance.get("mechanics", {}).get(table_index):
            x, y = mechanics["backlash_mm"]
            text = (
                f"repeatable to {mechanics['repeatability_mm']:.2f} mm, with backlash of {x:.2f} "
                f"and {y:.2f} mm compensated; axes {mechanics['orientation']}"
            )
        lines.append(f"Table {table_index}: geometry {geometry}; {text}")
    return lines


def describe_survey(point_count: int | None, residual_mm: float | None) -> str:
    """Return a phrase that states whether a table's geometry was surveyed, and the residual."""
    if residual_mm is not None:
        return f"surveyed, residual {residual_mm:.2f} mm"
    if point_count is not None:
        return f"surveyed at {point_count} points, residual unknown"
    return "nominal, not surveyed"
