"""The phase calibration model of the scan, the dataset, training and inference.

    H[user, antenna, f] = exp(j (receiver[antenna] + common[user])) channel[user, antenna, f]

A correction is a complex (..., antennas) array of unit magnitude that undoes those phases. It is 0
for an unusable antenna, so calibrated CSI holds no values from a dead receiver.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acquisition.csi.metrics import average_subbands
from acquisition.utils.arrays import EPSILON, BoolArray, ComplexArray, FloatArray

# In one frame, KU Leuven's receivers deviate from their mean phase by up to 2.3 degrees.
PHASE_TOLERANCE_RAD = np.radians(3.0)
_COMMON_TOLERANCE_RAD = np.radians(4.0)  # KU Leuven's users deviate by up to 2.4 degrees.
MAX_ROOM_CHANGE = 0.02  # Fraction of power; KU Leuven's static users reach 0.013.
_MAX_DRIFT_STEP_RAD = np.radians(20.0)  # Above any simulated `limit_rad`. More is a jump.
_MIN_STANDARD_ERRORS = 5  # Exceeded by chance once in two million antennas.


@dataclass(frozen=True)
class PhaseEstimate:
    """The phases that rotate CSI back to a reference that was measured at the same positions.

    `receiver_rad` and its `standard_error_rad` are (antennas,); the error is infinite for an
    antenna without data. `common_rad` and `room_change` are (pairs,). `room_change` is the
    fraction of power that neither these phases, a common gain, a timing offset nor noise explain.
    """

    receiver_rad: FloatArray
    standard_error_rad: FloatArray
    common_rad: FloatArray
    room_change: FloatArray
    tolerance_rad: FloatArray | float = PHASE_TOLERANCE_RAD

    @property
    def correction(self) -> ComplexArray:
        """(pairs, antennas)."""
        return np.asarray(np.exp(1j * (self.common_rad[:, None] + self.receiver_rad)), np.complex64)

    @property
    def room_changed(self) -> bool:
        measured = self.room_change[self.room_change != 0]
        return bool(len(measured) and np.median(measured) > MAX_ROOM_CHANGE)

    @property
    def limit_rad(self) -> FloatArray:
        """The least phase change of each receiver that is significant."""
        return np.asarray(_MIN_STANDARD_ERRORS * self.standard_error_rad)

    def is_negligible(self, include_common: bool) -> bool:
        common_changed = include_common and self.find_changed_users().any()
        return not (common_changed or self.find_changed_receivers().any())

    def update_correction(self, correction: ComplexArray, all_users: bool = False) -> ComplexArray:
        """Return the (pairs, antennas) correction that was applied to the CSI, refined.

        Only significant phases are adopted, so a change of the room leaves the rest as they were.
        If most receivers have changed, as in a restart, all are adopted.
        """
        receivers, users = self.find_changed_receivers(0), self.find_changed_users() | all_users
        if 2 * np.count_nonzero(receivers) > np.isfinite(self.standard_error_rad).sum():
            return np.asarray(correction * self.correction)
        phase_rad = (self.common_rad * users)[:, None] + self.receiver_rad * receivers
        return np.asarray(correction * np.exp(1j * phase_rad), np.complex64)

    def find_changed_receivers(self, tolerance_rad: float | None = None) -> BoolArray:
        """Return the antennas whose phase exceeds the tolerance and what the room explains."""
        tolerance = self.tolerance_rad if tolerance_rad is None else tolerance_rad
        return np.asarray(np.abs(self.receiver_rad) > np.maximum(tolerance, self.limit_rad))

    def find_drifting_receivers(self) -> BoolArray:
        """Return the antennas that changed by a small angle, unless most changed (a restart)."""
        changed = self.find_changed_receivers()
        is_small = np.abs(self.receiver_rad) < _MAX_DRIFT_STEP_RAD
        return np.asarray(
            changed & is_small & (2 * changed.sum() < np.isfinite(self.standard_error_rad).sum())
        )

    def find_changed_users(self) -> BoolArray:
        return np.asarray(np.abs(self.common_rad) > _COMMON_TOLERANCE_RAD)


def fill_unusable(correction: ComplexArray) -> ComplexArray:
    """Return a (users, antennas) correction with a usable antenna's value in place of each 0."""
    usable = correction.any(axis=0)
    return np.where(usable, correction, correction[:, usable.argmax(), None])


def apply_correction(csi: ComplexArray, correction: NDArray[Any]) -> ComplexArray:
    """Return (..., antennas, subcarriers) CSI multiplied by a (..., antennas) correction."""
    return np.asarray(csi * correction[..., None])


def estimate_phases(reference: ComplexArray, csi: ComplexArray) -> PhaseEstimate:
    """Fit the model to (pairs, antennas, subcarriers) arrays by alternating least squares.

    Zeros in either array are missing data. Receiver phases are relative to their circular median,
    so one receiver's jump leaves the others at 0. A change of the room perturbs magnitudes as much
    as phases and differs between pairs, so it remains in the residual and widens the error.
    """
    present = np.asarray(reference.any(axis=-1) & csi.any(axis=-1))
    reference, csi = (_normalise_pairs(each * present[..., None]) for each in (reference, csi))
    products = np.vecdot(csi, reference)
    receiver = np.linalg.svd(products, full_matrices=False)[2][0]
    for _ in range(3):
        common = _to_unit_magnitude(products @ _to_unit_magnitude(receiver).conj())
        receiver = _to_unit_magnitude(common.conj() @ products)
    weights = np.abs(products).sum(axis=0)
    median = receiver[(np.abs(receiver[:, None] - receiver) @ (weights > 0)).argmin()]
    receiver, common = receiver / median, common * median

    aligned = apply_correction(csi, np.outer(common, receiver))
    ramp = np.linspace(-1, 1, csi.shape[-1])
    spectrum = (aligned.conj() * reference).sum(axis=1)
    timing = spectrum.imag @ ramp / (np.abs(spectrum) @ ramp**2 + EPSILON)
    residual = reference - aligned * np.exp(1j * timing[:, None, None] * ramp)
    subbands = average_subbands(residual)
    total_power, subband_power = (np.vecdot(each, each).real for each in (residual, subbands))
    subband_count, subcarrier_count = subbands.shape[-1], csi.shape[-1]
    noise = (total_power - subband_power).clip(0) / max(subcarrier_count - subband_count, 1)
    change = subband_power - noise * subband_count

    # One pair's fit absorbs half of a perturbation; the residual then holds the other half.
    absorbed = 0.5 / max(int(np.count_nonzero(present.any(axis=1))), 1)
    antenna_counts = present.sum(axis=1, keepdims=True).clip(1)
    mean_change = change.sum(axis=1, keepdims=True).clip(0) / antenna_counts
    variance = (np.maximum(change, mean_change) / (1 - absorbed) + noise) / 2
    error = np.sqrt((np.abs(products) * variance).sum(axis=0)) / (weights + EPSILON)
    return PhaseEstimate(
        receiver_rad=np.angle(receiver) * (weights > 0),
        standard_error_rad=np.where(weights > 0, error, np.inf),
        common_rad=np.angle(common) * present.any(axis=1),
        room_change=change.sum(axis=1) / (1 - absorbed),
    )


def _normalise_pairs(csi: ComplexArray) -> ComplexArray:
    return np.asarray(csi / (np.linalg.norm(csi, axis=(1, 2), keepdims=True) + EPSILON))


def _to_unit_magnitude(values: ComplexArray) -> ComplexArray:
    return np.asarray(np.exp(1j * np.angle(values)))
