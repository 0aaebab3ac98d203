"""A common interface to the samples of any supported format, for import and replay."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from acquisition.dataset.schema import Provenance, SourceFormat
from acquisition.testbed import PRESETS, Testbed, create_preset
from acquisition.utils.arrays import EPSILON, BoolArray, ComplexArray, FloatArray, IndexArray

POSITION_TOLERANCE_MM = 0.05  # About three motor steps, at 57.143 steps/mm.


@dataclass(frozen=True)
class SampleSource:
    """`read_csi(rows)` returns raw (rows, antennas, subcarriers) CSI, and 0 for a corrupt sample.

    `position_mm` is NaN without a label, and `antenna_position_mm` is NaN where it is unknown.
    `calibration`, `epoch` and `reference_csi` are as in a dataset.
    """

    path: Path
    format: SourceFormat
    antenna_position_mm: FloatArray
    subcarrier_hz: FloatArray
    position_mm: FloatArray
    user: IndexArray
    valid: BoolArray
    read_csi: Callable[[IndexArray], ComplexArray]
    calibration: ComplexArray
    epoch: IndexArray
    reference_csi: ComplexArray | None = None
    simulated: bool = False
    source_index: IndexArray | None = None
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.valid), len(self.antenna_position_mm), len(self.subcarrier_hz)

    @property
    def labelled(self) -> BoolArray:
        return np.asarray(self.valid & np.isfinite(self.position_mm).all(axis=1))

    def read_sample(self, row: int) -> ComplexArray | None:
        csi = self.read_csi(np.array([row]))
        return np.asarray(csi[0]) if find_nonempty_samples(csi)[0] else None


def find_nonempty_samples(csi: ComplexArray) -> BoolArray:
    """Return a mask of the finite, non-zero samples in (samples, antennas, subcarriers) CSI."""
    parts = csi.view(np.float32).reshape(len(csi), -1)
    peaks = np.maximum(parts.max(axis=1), -parts.min(axis=1))
    return np.asarray((peaks > 0) & (peaks < np.inf))


def compute_correlation(first: ComplexArray, second: ComplexArray) -> FloatArray:
    """Return |<h1, h2>| / (|h1| |h2|) for each pair of (samples, antennas, subcarriers) arrays."""
    norms = np.linalg.norm(first, axis=(1, 2)) * np.linalg.norm(second, axis=(1, 2))
    return np.asarray(np.abs(np.vecdot(first, second).sum(axis=1)) / (norms + EPSILON))


def find_keyword_in_name(path: Path, keywords: Iterable[str]) -> str | None:
    """Return the keyword that is a word of `path.name`, or None unless there is exactly one."""
    matches = set(keywords).intersection(re.split(r"[^a-z]+", path.name.lower()))
    return matches.pop() if len(matches) == 1 else None


def find_preset_in_name(path: Path) -> Testbed | None:
    """Return the preset in a name such as ULA_lab_LoS or ula_n64_l1_s11.bin."""
    return create_preset(name) if (name := find_keyword_in_name(path.resolve(), PRESETS)) else None


class PositionIndex:
    """Nearest-neighbour search in (points, 2) positions, by bisection if one is within 1 mm."""

    def __init__(self, room_mm: FloatArray) -> None:
        self._order = np.argsort(room_mm[:, 0], kind="stable")
        self._x_mm = room_mm[self._order, 0]
        self._points_mm = self._x_mm + 1j * room_mm[self._order, 1]

    def find_nearest(self, x_mm: float, y_mm: float) -> tuple[int, float]:
        """Return the index of the nearest position, and its distance in millimetres."""
        start, end = self._x_mm.searchsorted([x_mm - 1, x_mm + 1])
        distances_mm = np.abs(self._points_mm[start:end] - complex(x_mm, y_mm))
        if distances_mm.min(initial=np.inf) > 1:
            start, distances_mm = 0, np.abs(self._points_mm - complex(x_mm, y_mm))
        nearest = int(distances_mm.argmin())
        return int(self._order[start + nearest]), float(distances_mm[nearest])
