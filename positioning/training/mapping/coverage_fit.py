"""Fitting the coverage mask to the training positions."""

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

from acquisition.utils.arrays import FloatArray
from positioning.maps import CoverageMask

_MAX_SIDE_PIXELS = 1500
_MAX_HOLE_WAVELENGTHS = 1.2  # In a hole of 1.9 wavelengths, the 95% radius held 80% of samples.


def estimate_spacing_mm(position_mm: FloatArray) -> float:
    """Return twice the median nearest-neighbour distance of (samples, 2) positions.

    For random points that is about the side of the mean area per point. For a grid it is 2 pitches.
    """
    distinct = np.unique(position_mm.round(1), axis=0)
    return 2 * float(np.median(KDTree(distinct).query(distinct, k=[2])[0]))


def fit_coverage_mask(position_mm: FloatArray, wavelength_mm: float) -> CoverageMask:
    """Return the morphological closing of the positions, with a margin and without wide holes."""
    margin_mm = max(1.5 * estimate_spacing_mm(position_mm), wavelength_mm / 8)
    dilation_mm = max(wavelength_mm, margin_mm)
    pixel_mm = max(
        wavelength_mm / 16, (np.ptp(position_mm, axis=0).max() + 2 * dilation_mm) / _MAX_SIDE_PIXELS
    )
    corner_mm = position_mm.min(axis=0) - dilation_mm - 3 * pixel_mm
    pixels = ((position_mm - corner_mm) // pixel_mm).astype(int)
    empty = np.ones(pixels.max(axis=0) + int(dilation_mm / pixel_mm) + 4, bool)
    empty[*pixels.T] = False
    distance_mm = distance_transform_edt(empty, pixel_mm)
    mask = distance_transform_edt(distance_mm <= dilation_mm, pixel_mm) > dilation_mm - margin_mm
    hole_radius_mm = max(_MAX_HOLE_WAVELENGTHS * wavelength_mm / 2, 1.5 * margin_mm)
    if (hole_centres := mask & (distance_mm > hole_radius_mm)).any():
        mask &= distance_transform_edt(~hole_centres, pixel_mm) > hole_radius_mm - margin_mm
    return CoverageMask(mask, corner_mm, np.array(pixel_mm))
