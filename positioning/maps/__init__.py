"""A model's spatial data: radio map, fingerprints, coverage mask and label heights."""

from positioning.maps.coverage import CoverageMask
from positioning.maps.fingerprints import MAX_FINGERPRINTS, Fingerprints
from positioning.maps.heights import LabelHeights, check_single_layer
from positioning.maps.radio_map import NODES_PER_WAVELENGTH, PositionEstimate, RadioMap

__all__ = [
    "MAX_FINGERPRINTS",
    "NODES_PER_WAVELENGTH",
    "CoverageMask",
    "Fingerprints",
    "LabelHeights",
    "PositionEstimate",
    "RadioMap",
    "check_single_layer",
]
