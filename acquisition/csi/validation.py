"""Frame validation: the tests that a frame must pass before it is stored.

Results are boolean arrays with one entry for each user. Distances are fractions of the CSI power,
as `compute_csi_distance` defines them.
"""

from collections import deque
from collections.abc import Sequence
from enum import StrEnum
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from acquisition.csi.metrics import FrameStatistics, compute_csi_distance, project_orthogonal
from acquisition.utils.arrays import EPSILON, BoolArray, ComplexArray, FloatArray

if TYPE_CHECKING:  # Opening a dataset imports this package, and must not wait for pydantic.
    from acquisition.testbed import SourceCapabilities

MIN_COHERENCE = 0.3  # Of adjacent subcarriers; an SNR of -4 dB.
# KU Leuven's static users change by up to 0.005 of their power in half a second.
_MAX_STATIC_CHANGE, _STATIC_INTERVAL_S = 0.008, 0.5
_MIN_STANDARD_ERRORS = 6  # Gaussian noise exceeds it once in 1e9 tests.
_MIN_SUBCARRIERS = 8  # With fewer, the coherence of noise reaches that of a signal.


class FrameFault(StrEnum):
    """Why a user's CSI is rejected. Each value completes the sentence "The CSI ..."."""

    EMPTY = "is empty, not finite or only noise"
    CLIPPED = "is clipped"
    REPEATED = "repeats an earlier frame"
    CHANGING = "keeps changing"
    STALE = "still shows an earlier stop"
    DISCONTINUOUS = "is discontinuous, as when a person walks by"


class FrameValidator:
    """The preflight measures `static_change`, `sensitivity` and `probe_mm` on the rig.

    `static_change` is each user's distance between frames at rest, and `sensitivity` that caused
    by a move of 1 mm. The distance grows with the square of a move up to `probe_mm`.
    """

    def __init__(self, user_count: int, capabilities: "SourceCapabilities") -> None:
        self.static_change: FloatArray = np.full(user_count, _MAX_STATIC_CHANGE / 3)
        self.sensitivity: FloatArray = np.zeros(user_count)
        self.probe_mm, self._capabilities = 1.0, capabilities
        self._recent_checksums: deque[tuple[float, complex]] = deque(maxlen=64 * user_count)
        self._recent_stops: deque[tuple[FloatArray, ComplexArray]] = deque(maxlen=3)

    def validate_frame(
        self, csi: ComplexArray, statistics: FrameStatistics
    ) -> dict[FrameFault, BoolArray]:
        """Run the tests that need only one (users, antennas, subcarriers) frame."""
        if not self._capabilities.fresh_frames:
            return {FrameFault.EMPTY: _is_zero_or_non_finite(csi, statistics)}
        return {
            FrameFault.EMPTY: is_empty(csi, statistics),
            FrameFault.CLIPPED: is_clipped(csi, self._capabilities.full_scale),
            FrameFault.REPEATED: self.is_repeated(statistics),
        }

    def is_repeated(self, statistics: FrameStatistics) -> BoolArray:
        """Detect a copy of a recent frame: no two measurements have the same noise."""
        sums = statistics.subbands.sum(axis=-1)
        checksums = list(zip(statistics.power.tolist(), sums.tolist(), strict=True))
        repeated = np.array([checksum in self._recent_checksums for checksum in checksums])
        self._recent_checksums.extend(checksums)
        return repeated

    def is_changing(self, frames: Sequence[FrameStatistics], interval_s: float) -> BoolArray:
        """Detect a significant distance between successive frames, `interval_s` apart."""
        changing = np.zeros(len(self.static_change), bool)
        for first, second in pairwise(frames):
            distance, error = compute_csi_distance(first, second)
            changing |= distance > self._get_change_limit(interval_s) + _MIN_STANDARD_ERRORS * error
        return changing

    def is_stale(
        self,
        first: FrameStatistics,
        second: FrameStatistics,
        interval_s: float,
        positions_mm: FloatArray,
    ) -> BoolArray:
        """Detect two frames that show a recent stop, or the move from it to (users, 3) positions.

        Between two frames a moving table changes the CSI too little for `is_changing`. This is a
        matched filter along the chord to each recent stop's CSI, which has far less noise.
        """
        if not self._recent_stops:
            return np.zeros(len(positions_mm), bool)
        earlier_mm, earlier = (np.array(part) for part in zip(*self._recent_stops, strict=True))
        value_count, error = earlier.shape[-1], compute_csi_distance(first, second)[1]
        chords = project_orthogonal(second.subbands, earlier)
        step = project_orthogonal(second.subbands, first.subbands)
        chord_power = np.vecdot(chords, chords).real + EPSILON
        squared_mm2 = np.minimum(((earlier_mm - positions_mm) ** 2).sum(axis=-1), self.probe_mm**2)
        min_distance = 0.05 * self.sensitivity * squared_mm2
        at_earlier_stop = chord_power / second.power - error * value_count**0.5 < min_distance
        # The chords share the second frame's noise with the step, so that bias is subtracted.
        chord_projection = (
            np.vecdot(chords, step).real / second.power - error * value_count**0.5 / 2
        )
        motion = chord_projection.astype(float) ** 2 * second.power / chord_power
        noise_limit = _MIN_STANDARD_ERRORS**2 * error / value_count**0.5
        moving = motion > self._get_change_limit(interval_s) / 10 + noise_limit
        return np.asarray(((at_earlier_stop | moving) & (min_distance > 3 * error)).any(axis=0))

    def detect_discontinuity(
        self, subbands: ComplexArray, times_s: FloatArray, frame_pair: Sequence[FrameStatistics]
    ) -> BoolArray:
        """Return the (frames - 2, users) that deviate from their neighbours' linear interpolation.

        `subbands` is (frames, users, values) of moving users, and the successive frames in
        `frame_pair` give the noise. Along the chord between the neighbours the test is a matched
        filter, which detects a frame that is 4 ms late.
        """
        gaps_s, inner = np.diff(times_s).astype(np.float32), subbands[1:-1]
        weight = (gaps_s[:-1] / (gaps_s[:-1] + gaps_s[1:]))[:, None]
        backward = project_orthogonal(inner, subbands[:-2])
        chord = project_orthogonal(inner, subbands[2:]) - backward
        residual = backward + weight[..., None] * chord
        value_count, power = subbands.shape[-1], np.vecdot(inner, inner).real + EPSILON
        noise_power = compute_csi_distance(*frame_pair)[1] * frame_pair[1].power / value_count**0.5
        noise = noise_power * (1 - weight + weight**2) / power
        distance = np.vecdot(residual, residual).real / power - noise * value_count
        chord_power = np.vecdot(chord, chord).real + EPSILON
        chord_projection = np.vecdot(chord, residual).real ** 2 / chord_power / power
        limit = self._get_change_limit(float(np.median(gaps_s)))
        return np.asarray(
            (distance > limit + _MIN_STANDARD_ERRORS * noise * value_count**0.5)
            | (chord_projection > limit / 30 + _MIN_STANDARD_ERRORS**2 * noise)
        )

    def record_stop(
        self, statistics: FrameStatistics, positions_mm: FloatArray, valid: BoolArray
    ) -> None:
        positions_mm = np.where(valid[:, None], positions_mm, np.nan)
        self._recent_stops.append((positions_mm, statistics.subbands))

    def _get_change_limit(self, interval_s: float) -> FloatArray:
        fraction = min(interval_s / _STATIC_INTERVAL_S, 1)
        return np.maximum(3 * self.static_change, _MAX_STATIC_CHANGE * fraction)


def is_empty(csi: ComplexArray, statistics: FrameStatistics) -> BoolArray:
    """Detect CSI that is zero, not finite, or incoherent over its subcarriers as noise is."""
    if csi.shape[-1] < _MIN_SUBCARRIERS:
        return _is_zero_or_non_finite(csi, statistics)
    return ~(statistics.coherence >= MIN_COHERENCE)  # The negation also rejects NaN.


def _is_zero_or_non_finite(csi: ComplexArray, statistics: FrameStatistics) -> BoolArray:
    return np.asarray(~csi.any(axis=(-2, -1)) | ~np.isfinite(statistics.power))


def is_clipped(csi: ComplexArray, full_scale: float) -> BoolArray:
    """Detect saturation: a value at `full_scale`, or more equal peaks than noise allows."""
    peaks, peak_counts = np.zeros((2, len(csi)))
    for index, sample in enumerate(csi):
        magnitudes = np.abs(sample.view(np.float32))
        peaks[index] = peak = magnitudes.max()
        peak_counts[index] = np.count_nonzero(magnitudes == peak)
    return np.asarray((peaks >= full_scale) | (peak_counts >= max(16, csi[0].size // 50)))
