"""The testbed configuration: antennas, tables, base station and bridge."""

from acquisition.testbed.capabilities import SourceCapabilities
from acquisition.testbed.files import find_testbed, format_placement, load_testbed, save_testbed
from acquisition.testbed.model import (
    AREA_TOLERANCE_MM,
    SPEED_OF_LIGHT_MM_S,
    StationConfig,
    TableConfig,
    Testbed,
)
from acquisition.testbed.presets import PRESETS, create_preset

__all__ = [
    "AREA_TOLERANCE_MM",
    "PRESETS",
    "SPEED_OF_LIGHT_MM_S",
    "SourceCapabilities",
    "StationConfig",
    "TableConfig",
    "Testbed",
    "create_preset",
    "find_testbed",
    "format_placement",
    "load_testbed",
    "save_testbed",
]
