"""XY-tables driven by GRBL 1.1 or grblHAL."""

from drivers.grbl.link import (
    AlarmError,
    Coroutine,
    FeedHoldError,
    LinkError,
    ResetError,
    TableError,
    run_concurrently,
)
from drivers.grbl.table import Table

__all__ = [
    "AlarmError",
    "Coroutine",
    "FeedHoldError",
    "LinkError",
    "ResetError",
    "Table",
    "TableError",
    "run_concurrently",
]
