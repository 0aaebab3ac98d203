"""The summary of a dataset that `acquire info` prints."""

from collections import Counter
from typing import Any

import numpy as np

from acquisition.dataset import quality
from acquisition.dataset.reader import Dataset
from acquisition.dataset.schema import DatasetKind, EventKind
from acquisition.utils.arrays import BoolArray
from acquisition.utils.units import format_bytes

_ROUTINE_EVENT_KINDS = {
    EventKind.STARTED,
    EventKind.SWEEP_TIMED,
    EventKind.AUDITED,
    EventKind.BACKLASH_MEASURED,
    EventKind.FINISHED,
}


def summarise(dataset: Dataset) -> dict[str, Any]:
    """Return a dataset's counts, extents, provenance and events as a JSON-serialisable dict."""
    provenance, labelled, events = dataset.provenance, dataset.labelled, dataset.events()

    return {
        "path": str(dataset.path),
        "format_version": dataset.format_version,
        "kind": provenance.get("kind", "dataset"),
        "simulated": dataset.simulated,
        "replay": provenance.get("replay"),
        "finished": bool(events) and events[-1]["kind"] == EventKind.FINISHED,
        "samples": len(dataset),
        "valid": int(dataset.valid.sum()),
        "labelled": int(labelled.sum()),
        "audited": int((dataset.audited & dataset.valid).sum()),
        "antennas": dataset.csi.shape[1],
        "antennas_known": bool(np.isfinite(dataset.antenna_position_mm).all()),
        "unusable_antennas": [outage.to_json() for outage in quality.find_antenna_outages(dataset)],
        "samples_after_room_changes": list(map(len, quality.find_room_changes(dataset, events))),
        "subcarriers": dataset.csi.shape[2],
        "carrier_hz": float(dataset.subcarrier_hz.mean()),
        "bytes": dataset.path.stat().st_size,
        "users": [_summarise_user(dataset, labelled, user) for user in np.unique(dataset.user)],
        "provenance": provenance,
        "events": events,
    }


def _summarise_user(dataset: Dataset, labelled: BoolArray, user: int) -> dict[str, Any]:
    user_mask = dataset.user == user
    labels_mm = dataset.position_mm.T.compress(user_mask & labelled, axis=1)
    return {
        "user": int(user),
        "samples": int(user_mask.sum()),
        "valid": int((user_mask & dataset.valid).sum()),
        "lowest_mm": labels_mm.min(axis=1).round(3).tolist() if labels_mm.size else None,
        "highest_mm": labels_mm.max(axis=1).round(3).tolist() if labels_mm.size else None,
    }


def format_summary(summary: dict[str, Any]) -> str:
    provenance = summary["provenance"]
    origin = f"of {provenance['source']}" if "source" in provenance else ""
    if "testbed" in provenance:
        origin = f"on the testbed {provenance['testbed']['name']}"
    simulation_status = "SIMULATED" if summary["simulated"] else "not marked as simulated"
    if summary["replay"]:
        simulation_status += f", a replay of {summary['replay']}"
    lines = [
        f"{summary['path']}: {summary['kind']} {origin}, {simulation_status}",
        "{valid:,} of {samples:,} samples valid, {labelled:,} labelled, {audited:,} audited".format(
            **summary
        ),
        f"{summary['antennas']} antennas x {summary['subcarriers']} subcarriers at "
        f"{summary['carrier_hz'] / 1e9:g} GHz, {format_bytes(summary['bytes'])}",
    ]
    if not summary["antennas_known"]:
        lines.append("The antenna positions are unknown. To store them, import with --testbed.")
    for user in summary["users"]:
        line = f"User {user['user']}: {user['valid']:,} of {user['samples']:,} valid"
        if (low := user["lowest_mm"]) and (high := user["highest_mm"]):
            line += f", x {low[0]:.1f} to {high[0]:.1f} mm, y {low[1]:.1f} to {high[1]:.1f} mm"

        lines.append(line)
    lines += quality.describe_label_accuracy(provenance)
    lines += map(quality.describe_outage, summary["unusable_antennas"])
    lines += (
        f"The room changed during the scan: {count:,} samples were measured after it."
        for count in summary["samples_after_room_changes"]
    )
    counts = Counter(event["kind"] for event in summary["events"])
    if texts := [f"{counts[kind]} {kind}" for kind in counts if kind not in _ROUTINE_EVENT_KINDS]:
        lines.append(f"Events: {', '.join(texts)}. `acquire info --json` lists them.")
    if summary["kind"] == DatasetKind.SCAN and summary["audited"] < summary["samples"]:
        lines.append(f"To measure the remaining samples, run: acquire resume {summary['path']}")
    if summary["kind"] == DatasetKind.IMPORT and not summary["finished"]:
        lines.append("The import did not finish. Delete the file and import again.")
    return "\n".join(lines)
