"""CSI metrics and estimators. Arrays end in (antennas, subcarriers) unless stated otherwise."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from acquisition.utils.arrays import EPSILON, ComplexArray, FloatArray, IndexArray

_SUBBAND_COUNT = 10  # Over a tenth of 18 MHz an indoor channel is flat, and noise is not.
_MIN_DEROTATED_SNR = 3  # Removing a fitted phase ramp also makes noise smoother.


@dataclass(frozen=True)
class FrameStatistics:
    """Quantities that several tests share. `values` and `subbands` are flattened over antennas.

    `power` is |h|^2, and `coherence` the normalised correlation of adjacent subcarriers.
    """

    values: ComplexArray
    subbands: ComplexArray
    power: FloatArray
    coherence: FloatArray

    @classmethod
    @np.errstate(invalid="ignore", over="ignore")
    def from_csi(cls, csi: ComplexArray) -> "FrameStatistics":
        values = flatten_csi(csi)
        power = np.vecdot(values, values).real + EPSILON
        correlation = np.abs(np.vecdot(values[..., :-1], values[..., 1:]))
        return cls(
            values,
            flatten_csi(csi @ _create_subband_matrix(csi.shape[-1])),
            power,
            correlation / power,
        )


def compute_csi_distance(
    first: FrameStatistics, second: FrameStatistics
) -> tuple[FloatArray, FloatArray]:
    """Return 1 - |<h1, h2>|^2 / (|h1|^2 |h2|^2) minus its noise bias, and its standard error.

    Both are (users,), and invariant to common phase and gain. The distance is computed on subbands,
    and the noise is estimated from the residual within them.
    """
    subband_residual = compute_residual_power(first.subbands, second.subbands)
    subband_value_count, value_count = first.subbands.shape[-1], first.values.shape[-1]
    noise = np.maximum(
        compute_residual_power(first.values, second.values) - subband_residual, 0
    ) / max(value_count - subband_value_count, 1)
    return (
        subband_residual - noise * subband_value_count
    ) / second.power, noise * subband_value_count**0.5 / second.power


def compute_residual_power(first: ComplexArray, second: ComplexArray) -> FloatArray:
    """Return |h2|^2 - |<h1, h2>|^2 / |h1|^2 along the last axis: the least-squares residual."""
    projected_power = np.abs(np.vecdot(first, second)) ** 2 / (
        np.vecdot(first, first).real + EPSILON
    )
    return np.asarray(np.vecdot(second, second).real - projected_power)


def project_orthogonal(base: ComplexArray, other: ComplexArray) -> ComplexArray:
    """Return the component of `other` orthogonal to `base`, rotated to the phase of `base`.

    Vectors lie along the last axis.
    """
    gain = np.vecdot(base, other) / (np.vecdot(base, base).real + EPSILON)
    return np.asarray(
        other * np.exp(-1j * np.angle(gain))[..., None] - np.abs(gain)[..., None] * base
    )


def average_frames(frames: ComplexArray) -> ComplexArray:
    """Return the mean along the first axis, with each frame's common phase aligned to the last."""
    rotations = np.exp(1j * np.angle(np.vecdot(flatten_csi(frames), flatten_csi(frames[-1]))))
    return np.asarray((frames * rotations[..., None, None]).mean(axis=0))


def estimate_displacement(
    earlier: ComplexArray, stencil: ComplexArray, common_gain: bool = False
) -> tuple[FloatArray, float]:
    """Return the (2,) position of `earlier` and its standard error, by debiased least squares.

    `stencil` is the (3, antennas, subcarriers) CSI at (0, 0), (1, 0) and (0, 1), which sets the
    unit. The timing offset and each receiver's complex gain are free parameters, so neither drift
    nor a restart biases the result. With `common_gain` the receivers share one gain, which is
    several times as precise while their phases are stable.
    """
    centre, *others = np.stack([*stencil, earlier]).astype(np.complex128)
    perturbed = np.stack([centre * (1 + 0.1j * np.linspace(-1, 1, centre.shape[-1])), *others])
    if common_gain:
        differences = project_orthogonal(flatten_csi(centre), flatten_csi(perturbed)).reshape(
            perturbed.shape
        )
    else:
        differences = project_orthogonal(centre, perturbed)
    # On subbands, a change of the room has the same weight in the error as in the estimate.
    subbands = average_subbands(differences)
    real_parts = flatten_csi(subbands).view(np.float64)
    gram, (subband_count, subcarrier_count) = (
        real_parts @ real_parts.T,
        (subbands.shape[-1], centre.shape[-1]),
    )
    # Both slopes and the difference share the noise of `centre`, which would bias the fit.
    out_of_band_power = np.linalg.norm(differences[1:3]) ** 2 - np.linalg.norm(subbands[1:3]) ** 2
    noise = (
        max(out_of_band_power, 0)
        / 4
        / max(subcarrier_count - subband_count, 1)
        * (subband_count - (not common_gain))
    )
    noise = min(noise, np.linalg.eigvalsh(gram[1:3, 1:3])[0] / 4)
    debiased = gram - noise * np.array([[0, 0, 0, 0], [0, 2, 1, 1], [0, 1, 2, 1], [0, 1, 1, 0]])
    inverse = np.linalg.inv(debiased[:3, :3] + EPSILON * np.eye(3))
    solution = inverse @ debiased[:3, 3]
    residual_power = float(np.sum((real_parts[3] - solution @ real_parts[:3]) ** 2))
    covariance = residual_power / real_parts.shape[1] * inverse @ gram[:3, :3] @ inverse
    return solution[1:], float(np.sqrt(np.linalg.eigvalsh(covariance[1:, 1:])[-1]))


def estimate_signal_and_noise(csi: ComplexArray) -> tuple[FloatArray, FloatArray]:
    """Return the (..., antennas) signal and noise power per subcarrier. Their ratio is the SNR.

    The noise is estimated from second differences over the subcarriers, and subtracted.
    """
    signal, noise = _estimate_by_second_difference(csi)
    if (weak := signal < noise).any():
        # A large timing offset also gives large differences, until its phase ramp is removed.
        weak_csi = csi[weak]
        step_rad = np.angle(np.vecdot(weak_csi[:, :-1], weak_csi[:, 1:]))
        ramps = np.exp(-1j * np.outer(step_rad, np.arange(csi.shape[-1])))
        derotated = np.array(_estimate_by_second_difference(weak_csi * ramps))
        has_signal = derotated[0] > _MIN_DEROTATED_SNR * derotated[1]
        signal[weak], noise[weak] = np.where(has_signal, derotated, [signal[weak], noise[weak]])
    return signal, noise


def _estimate_by_second_difference(csi: ComplexArray) -> tuple[FloatArray, FloatArray]:
    second_difference = np.diff(csi, 2)
    noise = np.vecdot(second_difference, second_difference).real / (
        6 * max(second_difference.shape[-1], 1)
    )
    return np.maximum(np.vecdot(csi, csi).real / csi.shape[-1] - noise, 0), noise


def find_dead_antennas(signal: FloatArray, noise: FloatArray) -> IndexArray:
    """Return the indices with only noise, or 20 dB below the median. KU Leuven's reach 10 dB."""
    return np.flatnonzero((signal <= noise / 2) | (signal < np.median(signal) / 100))


def average_subbands(csi: ComplexArray, subband_count: int = _SUBBAND_COUNT) -> ComplexArray:
    """Return (..., subbands) sums over adjacent subcarriers, scaled to keep the noise variance."""
    return np.asarray(csi @ _create_subband_matrix(csi.shape[-1], subband_count))


def flatten_csi(csi: NDArray[np.complexfloating]) -> ComplexArray:
    return np.asarray(csi.reshape(*csi.shape[:-2], csi.shape[-2] * csi.shape[-1]))


@cache
def _create_subband_matrix(
    subcarrier_count: int, subband_count: int = _SUBBAND_COUNT
) -> ComplexArray:
    subband = np.arange(subcarrier_count) * min(subband_count, subcarrier_count) // subcarrier_count
    membership = subband[:, None] == np.unique(subband)
    return np.asarray(membership / np.sqrt(membership.sum(axis=0)), np.complex64)
