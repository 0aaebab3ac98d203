"""Every name that dataset format 1 stores. Changing a string here changes the file format."""

from collections.abc import Callable
from enum import StrEnum
from math import nan
from typing import Any, Literal, TypedDict

FORMAT_VERSION = 1
MAX_SAMPLES, MAX_EPOCHS = 20_000_000, 1024
EVENT_BYTES = 256  # The size of one entry of the array `events`, which holds a JSON object.

AttributeName = Literal["format_version", "simulated"]
ArrayName = Literal[
    # In every file that this version writes.
    "csi", "antenna_position_mm", "subcarrier_hz", "provenance", "events",
    # The keys of COLUMNS.
    "position_mm", "uncertainty_mm", "valid", "audited", "user", "stop", "target_mm", "time_s",
    "frame", "checksum", "epoch",
    # Optional.
    "calibration", "reference_csi", "source_index",
]  # fmt: skip

# The arrays with one row for each sample: (dtype, shape of one row, fill value).
COLUMNS: dict[ArrayName, tuple[str, tuple[int, ...], float]] = {
    "position_mm": ("<f8", (3,), nan),
    "uncertainty_mm": ("<f4", (), nan),
    "valid": ("?", (), False),
    "audited": ("?", (), False),
    "user": ("<i2", (), 0),
    "stop": ("<i4", (), -1),
    "target_mm": ("<f8", (2,), nan),
    "time_s": ("<f8", (), nan),
    "frame": ("<i8", (), -1),
    "checksum": ("<u4", (), 0),
    "epoch": ("<i2", (), 0),
}


# The values of the provenance's "kind".
class DatasetKind(StrEnum):
    SCAN, RECORDING, IMPORT = "scan", "recording", "import"


# The values of the provenance's "source_format". A source of the format "dataset" is only replayed.
SourceFormat = Literal["dataset", "published", "dump"]


# The keys of the JSON object `provenance`. Those of "testbed" are the testbed file's.
class Provenance(TypedDict, total=False):
    software: str
    kind: str
    plan: dict[str, Any]
    labelled: bool
    replay: str | None
    testbed: dict[str, Any]
    testbed_file: str | None
    controllers: dict[str, Any]
    mechanics: dict[str, Any]
    source: str
    source_format: SourceFormat
    labels_in_source: int


class EventKind(StrEnum):
    STARTED, RESUMED = "started", "resumed"
    INTERRUPTED, FINISHED = "interrupted", "finished"
    CHECKS_SKIPPED, CONTROLLER_CHANGED = "checks skipped", "controller changed"
    BACKLASH_MEASURED, SWEEP_TIMED = "backlash measured", "timed"
    FAULT, POWER_LOSS = "fault", "power loss"
    RETAKEN, SKIPPED, SWEEP_REJECTED = "retaken", "skipped", "sweep refused"
    AUDITED, INVALIDATED = "audited", "withdrawn"
    CALIBRATED, PHASE_CHANGED = "calibrated", "phase changed"
    ROOM_DISTURBED, ROOM_CHANGED = "room disturbed", "room changed"
    ANTENNA_FAILED, ANTENNA_RECOVERED = "antenna failed", "antenna recovered"


EventField = Literal[
    # In every event.
    "time_s", "kind", "detail",
    # Optional, as keyword arguments of `log_event`.
    "stop", "row", "sweep", "table", "tables", "epoch", "samples", "invalid", "settle_s",
    "backlash_mm", "repeatability_mm",
]  # fmt: skip

# log_event(kind, detail="", **fields), as `DatasetWriter.log_event`.
EventLogger = Callable[..., None]
