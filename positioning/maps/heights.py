"""Label heights. A model is two-dimensional, so each area must lie in one thin layer."""

import itertools
from dataclasses import dataclass

import numpy as np

from acquisition.errors import InputError
from acquisition.utils.arrays import FloatArray, IndexArray, split_into_batches

MAX_LAYER_WAVELENGTHS = 1 / 16  # Techtile's plotter stays within 1/26.
_CELL_WAVELENGTHS = 1 / 2
_MIN_LAYER_LABELS = 4
_ANGLES_RAD = np.radians(np.arange(0, 180, 5))


@dataclass(frozen=True)
class LabelHeights:
    """`position_mm` is (cells, 3): one training label for each square cell of the covered area."""

    position_mm: FloatArray

    @classmethod
    def from_labels(cls, position_mm: FloatArray, wavelength_mm: float) -> "LabelHeights":
        cells = (position_mm[:, :2] // (_CELL_WAVELENGTHS * wavelength_mm)) @ [1, 1j]
        return cls(position_mm[np.unique(cells, return_index=True)[1]])

    def check_labels(self, position_mm: FloatArray, wavelength_mm: float, source: str) -> None:
        """Raise InputError if any of (labels, 3) differs in z from the nearest training label."""
        tolerance_mm, known_mm = MAX_LAYER_WAVELENGTHS * wavelength_mm, self.position_mm[:, :2]
        if not np.ptp(np.append(position_mm[:, 2], self.position_mm[:, 2])) > tolerance_mm:
            return
        for labels_mm in split_into_batches(position_mm, 1000):
            distances = np.vecdot(known_mm, known_mm) - 2 * labels_mm[:, :2] @ known_mm.T
            trained_mm = self.position_mm[distances.argmin(axis=1), 2]
            if (differs := np.abs(labels_mm[:, 2] - trained_mm) > tolerance_mm).any():
                raise InputError(
                    f"{source} has labels at z = {labels_mm[differs][0, 2]:,.0f} mm, where "
                    f"the model was trained at z = {trained_mm[differs][0]:,.0f} mm. A model is "
                    "two-dimensional: train one for each height."
                )


def check_single_layer(
    position_mm: FloatArray, user: IndexArray, wavelength_mm: float, source: str
) -> None:
    """Raise InputError unless (labels, 3) form thin layers whose areas do not overlap."""
    tolerance_mm, z_mm = MAX_LAYER_WAVELENGTHS * wavelength_mm, position_mm[:, 2]
    if not len(z_mm) or not np.ptp(z_mm) > tolerance_mm:
        return
    by_user = [position_mm[user == number] for number in np.unique(user)]
    ordered = position_mm[z_mm.argsort()]
    by_height = np.split(ordered, np.flatnonzero(np.diff(ordered[:, 2]) > tolerance_mm) + 1)
    if _are_separate_layers(by_user, tolerance_mm) or (
        min(map(len, by_height)) >= _MIN_LAYER_LABELS
        and _are_separate_layers(by_height, tolerance_mm)
    ):
        return
    raise InputError(
        f"{source} has labels at several heights in one area, from z = {z_mm.min():,.0f} to "
        f"{z_mm.max():,.0f} mm. Positions are two-dimensional, so the labels of an area must lie "
        f"within {tolerance_mm:.0f} mm in z. Use one dataset and one model for each height."
    )


def _are_separate_layers(groups: list[FloatArray], tolerance_mm: float) -> bool:
    """Return whether each group is thin, and a gap separates any two of different heights."""
    if any(np.ptp(group[:, 2]) > tolerance_mm for group in groups):
        return False
    directions = np.stack([np.cos(_ANGLES_RAD), np.sin(_ANGLES_RAD)])
    projections = (np.column_stack([group[:, :2] @ directions, group[:, 2]]) for group in groups)
    extents = [(values.min(axis=0), values.max(axis=0)) for values in projections]
    for (low, high), (other_low, other_high) in itertools.combinations(extents, 2):
        thickness_mm = max(high[-1], other_high[-1]) - min(low[-1], other_low[-1])
        gap_mm = np.maximum(low - other_high, other_low - high)[:-1].max()
        if thickness_mm > tolerance_mm and gap_mm < 8 * tolerance_mm:
            return False
    return True
