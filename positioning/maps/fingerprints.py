"""CSI fingerprinting: the nearest-neighbour baseline, from stored training samples.

A model without a radio map also uses the fingerprints for out-of-distribution (OOD) detection.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray, split_into_batches
from positioning.features import compute_neighbour_products, normalise_samples

MAX_FINGERPRINTS = 50_000
_OOD_FINGERPRINTS, _OOD_NEIGHBOURS, _BATCH_SIZE = 4000, 8, 256


@dataclass(frozen=True)
class Fingerprints:
    """`quantised_taps` is (samples, antennas, 2 x taps): real and imaginary parts as int8."""

    quantised_taps: NDArray[np.int8]
    position_mm: FloatArray

    @classmethod
    def from_taps(cls, taps: ComplexArray, position_mm: FloatArray) -> "Fingerprints":
        """Quantise the first MAX_FINGERPRINTS samples, which must be shuffled."""
        values = taps[:MAX_FINGERPRINTS].view(np.float32)
        scale = 127 / np.maximum(np.abs(values).max(axis=(1, 2), keepdims=True), 1e-30)
        return cls(np.rint(values * scale).astype(np.int8), position_mm[:MAX_FINGERPRINTS])

    def find_active_antennas(self) -> BoolArray:
        """Return which antennas are within 20 dB of the median power."""
        power = np.mean(np.abs(self._dequantise_taps(_OOD_FINGERPRINTS)) ** 2, axis=(0, 2))
        return np.asarray(power > np.median(power) / 100)

    def locate_nearest_neighbour(self, taps: ComplexArray) -> FloatArray:
        """Return the (samples, 2) labels in mm of the fingerprints with the highest correlation."""
        batches = split_into_batches(taps.reshape(len(taps), -1).conj(), _BATCH_SIZE)
        nearest = [np.abs(batch @ self._flat_taps.T).argmax(axis=1) for batch in batches]
        return np.asarray(self.position_mm[np.concatenate(nearest)])

    def find_nearest_taps(self, position_mm: FloatArray) -> tuple[ComplexArray, FloatArray]:
        """Return the taps of the fingerprint nearest each position, and its distance in mm."""
        rows = [np.hypot(*(self.position_mm - query_mm).T).argmin() for query_mm in position_mm]
        distances_mm = np.hypot(*(self.position_mm[rows] - position_mm).T)
        return self._flat_taps[rows].reshape(
            len(rows), self.quantised_taps.shape[1], -1
        ), distances_mm

    def compute_mismatch(self, taps: ComplexArray, position_mm: FloatArray) -> FloatArray:
        """Return the (samples,) OOD score in (0, 1] of samples located at `position_mm`.

        It is the least cosine distance to a nearby fingerprint, over the inter-antenna products.
        """
        known_mm = self.position_mm[:_OOD_FINGERPRINTS]
        distance = np.vecdot(known_mm, known_mm) - 2 * position_mm @ known_mm.T
        neighbours = distance.argpartition(min(_OOD_NEIGHBOURS, len(known_mm)) - 1)[
            :, :_OOD_NEIGHBOURS
        ]
        cosine = np.vecdot(
            self._ood_features[neighbours],
            normalise_samples(compute_neighbour_products(taps))[:, None],
        )
        return np.asarray(1 - cosine.max(axis=1).clip(0, 1 - 1e-6), float)

    @cached_property
    def _flat_taps(self) -> ComplexArray:
        return self._dequantise_taps(len(self.quantised_taps)).reshape(len(self.quantised_taps), -1)

    @cached_property
    def _ood_features(self) -> FloatArray:
        return normalise_samples(
            compute_neighbour_products(self._dequantise_taps(_OOD_FINGERPRINTS))
        )

    def _dequantise_taps(self, count: int) -> ComplexArray:
        return normalise_samples(self.quantised_taps[:count].astype(np.float32).view(np.complex64))
