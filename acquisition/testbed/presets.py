"""The three antenna topologies of the KU Leuven testbed, in its published dataset's frame."""

import math

from acquisition.testbed.model import StationConfig, TableConfig, Testbed

PRESETS = ("ura", "ula", "dis")

_PITCH_MM = 70
_AREA_CORNERS_MM = ((-1437, 1155), (107, 1155), (-1437, 2779), (107, 2779))
_MARGIN_MM, _USER_HEIGHT_MM = 25, 400
# The centre of each distributed 8-element subarray, clockwise from the URA's position.
_DIS_SUBARRAY_CENTRES_MM = (
    *((0, 0), (-1699, 823), (-2522, 2562), (-1699, 4301)),
    *((0, 5124), (1699, 4301), (2522, 2562), (1699, 823)),
)


def create_preset(name: str) -> Testbed:
    """Return a simulated testbed. Its addresses are placeholders until a simulator sets them."""
    tables = [
        TableConfig(
            port=f"simulated-{user}",
            user=user,
            origin_mm=(x - _MARGIN_MM, y - _MARGIN_MM, _USER_HEIGHT_MM),
        )
        for user, (x, y) in enumerate(_AREA_CORNERS_MM)
    ]
    return Testbed(
        name=name,
        simulated=True,
        antennas_mm=tuple(_compute_antenna_position_mm(name, index) for index in range(64)),
        station=StationConfig(users=len(tables), latency_s=0.03),
        tables=tuple(tables),
    )


def _compute_antenna_position_mm(name: str, index: int) -> tuple[float, float, float]:
    subarray, element = divmod(index, 8)
    if name == "ura":
        return -175 + _PITCH_MM * element, 0, 1280 - _PITCH_MM * subarray
    if name == "ula":
        return 2205 - _PITCH_MM * index, 0, 1000
    (x, y), heading_rad = _DIS_SUBARRAY_CENTRES_MM[subarray], math.radians(180 - 45 * subarray)
    offset_mm = (element - 3.5) * _PITCH_MM
    return (
        round(x + offset_mm * math.cos(heading_rad), 6),
        round(y + offset_mm * math.sin(heading_rad), 6),
        1000,
    )
