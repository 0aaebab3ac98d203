"""The channel over one tile, as a sum of plane waves fitted by sparse Bayesian learning.

The field is spatially band-limited, so samples under half a wavelength apart determine it between
them. That requires removing each sample's own phase, gain and timing offset, which are estimated by
maximum likelihood under a Gaussian process prior for the field. Positions are in wavelengths.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.special
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from acquisition.utils.arrays import ComplexArray, FloatArray
from positioning.features import TapBasis

_CORE_SAMPLES = 1400  # These are aligned jointly, at a cost that is cubic in their number.
_BATCH_SIZE = 4096
_PADDING_WAVELENGTHS = 3.0  # Between a tile and its periodic image.
MAX_RELATIVE_WAVENUMBER = 1.3  # Truncating a wave to a tile causes spectral leakage above 1.


@dataclass(frozen=True)
class PlaneWaveField:
    """The sum over waves of (waves, values) `amplitudes` x exp(j `wave_vectors` . position).

    `residuals` holds the leave-one-out residuals of the first _CORE_SAMPLES samples.
    """

    wave_vectors: FloatArray
    amplitudes: NDArray[np.complex128]
    residuals: ComplexArray


def fit_plane_waves(position: FloatArray, taps: ComplexArray, basis: TapBasis) -> PlaneWaveField:
    """Fit shuffled (samples, antennas, taps) `taps` at (samples, 2) positions in wavelengths."""
    wave_vectors = _list_wave_vectors(np.ptp(position, axis=0) + _PADDING_WAVELENGTHS)
    core = position[:_CORE_SAMPLES]
    design = _build_design_matrix(core, wave_vectors)
    gram = design.conj().T @ design

    distances_rad = 2 * np.pi * cdist(core, core)
    isotropic = (scipy.special.j0(distances_rad) + np.sinc(distances_rad / np.pi)) / 2
    aligned = _align_jointly(
        taps[: len(core)],
        _invert_positive_definite(isotropic + 0.02 * np.eye(len(core))),
        basis,
        True,
    )
    # The prior spectrum: most indoor paths are nearly horizontal.
    power = np.exp(-(((np.hypot(*wave_vectors.T) / (2 * np.pi) - 0.9) / 0.3) ** 2)) + 0.05
    mean_power = float(np.mean(np.abs(aligned) ** 2))
    power, noise = power * mean_power / power.sum(), 0.01 * mean_power
    for realign in (True, False):
        values = _flatten_taps(aligned)
        power, noise, covariance = _learn_spectrum(design, gram, values, power, noise)
        if realign:
            precision = np.eye(len(core)) - design @ covariance @ design.conj().T
            aligned = _align_jointly(aligned, precision, basis, False)

    projection = design.conj().T @ values
    core_amplitudes = covariance @ projection
    for start in range(len(core), len(position), _BATCH_SIZE):
        batch_design = _build_design_matrix(position[start : start + _BATCH_SIZE], wave_vectors)
        matched = _align_to_prediction(
            taps[start : start + _BATCH_SIZE], batch_design @ core_amplitudes, basis
        )
        gram += batch_design.conj().T @ batch_design
        projection += batch_design.conj().T @ _flatten_taps(matched)
    covariance = _invert_positive_definite(gram + np.diag(noise / power))
    amplitudes = covariance @ projection
    leverage = np.vecdot(design, design @ covariance).real
    residuals = (values - design @ amplitudes) / (1 - leverage)[:, None]
    return PlaneWaveField(wave_vectors, amplitudes, residuals.astype(np.complex64))


def _list_wave_vectors(period: FloatArray) -> FloatArray:
    x, y = (
        np.arange(-(max_order := int(MAX_RELATIVE_WAVENUMBER * p)), max_order + 1) / p
        for p in period
    )
    cycles = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    return np.asarray(2 * np.pi * cycles[np.hypot(*cycles.T) < MAX_RELATIVE_WAVENUMBER])


def _build_design_matrix(position: FloatArray, wave_vectors: FloatArray) -> NDArray[np.complex128]:
    return np.asarray(np.exp(1j * (position @ wave_vectors.T)))


def _flatten_taps(taps: ComplexArray) -> ComplexArray:
    return taps.reshape(len(taps), -1)


def _invert_positive_definite(matrix: NDArray[np.inexact]) -> NDArray[np.complex128]:
    return np.asarray(scipy.linalg.inv(matrix, assume_a="pos", check_finite=False))


def _learn_spectrum(
    design: NDArray[np.complex128],
    gram: NDArray[np.complex128],
    values: ComplexArray,
    power: FloatArray,
    noise: float,
) -> tuple[FloatArray, float, NDArray[np.complex128]]:
    """Maximise the evidence by MacKay's fixed-point updates.

    Returns each wave's power, the noise power, and the amplitudes' posterior covariance over noise.
    """
    projection = design.conj().T @ values
    total_power = float(np.linalg.norm(values.astype(np.complex128)) ** 2)
    for update in (True, True, True, False):
        covariance = _invert_positive_definite(gram + np.diag(ridge := noise / power))
        if update:
            amplitudes = covariance @ projection
            amplitude_power = np.vecdot(amplitudes, amplitudes).real
            well_determined = np.maximum(1 - covariance.diagonal().real * ridge, 1e-9)
            residual_power = (
                total_power - np.vdot(projection, amplitudes).real - ridge @ amplitude_power
            )
            noise = max(
                residual_power / max(len(values) - well_determined.sum(), 1) / values.shape[1],
                1e-5 * total_power / values.size,
            )
            power = np.maximum(amplitude_power / values.shape[1] / well_determined, 1e-4 * noise)
    return power, noise, covariance


def _align_jointly(
    taps: ComplexArray, precision: NDArray[np.complex128], basis: TapBasis, initialise: bool
) -> ComplexArray:
    """Return `taps` at the maximum-likelihood gains and timing, given the field's `precision`."""
    values = _flatten_taps(taps)
    inverse = _invert_positive_definite(precision * (values.conj() @ values.T))
    gains = np.ones(len(taps), np.complex128)
    if initialise:
        # The leading eigenvector has the right phases, but fades towards the tile's edges.
        gains = inverse[:, inverse.diagonal().real.argmax()]
        for _ in range(30):
            gains = inverse @ gains
            gains /= np.abs(gains).max()
        gains = np.exp(1j * np.angle(gains))
    for _ in range(40):
        target_gains = inverse @ (1 / gains.conj())
        gains = np.sqrt(np.abs(target_gains * gains)) * np.exp(1j * np.angle(target_gains))
    gains /= np.sqrt(np.mean(np.abs(gains) ** 2 * np.vecdot(values, values).real))
    taps = taps * gains.astype(np.complex64)[:, None, None]

    derivatives = _flatten_taps(taps @ basis.timing_derivative)
    hessian = (precision * (derivatives.conj() @ derivatives.T)).real
    projection = np.vecdot(derivatives, precision @ _flatten_taps(taps)).real
    return basis.shift_timing(taps, -_invert_positive_definite(hessian).real @ projection)


def _align_to_prediction(
    taps: ComplexArray, expected: NDArray[np.complex128], basis: TapBasis
) -> ComplexArray:
    """Return `taps` with each sample's gain and timing fitted to `expected` by least squares."""
    gains = np.vecdot(expected, expected) / (np.vecdot(expected, _flatten_taps(taps)) + 1e-12)
    # Limit the gain of an outlier, which is nearly orthogonal to its prediction.
    gains /= np.maximum(1, np.abs(gains) / (1.5 * np.linalg.norm(expected, axis=1)))
    taps = taps * gains.astype(np.complex64)[:, None, None]
    derivatives = _flatten_taps(taps @ basis.timing_derivative)
    offset_rad = (
        np.vecdot(derivatives, expected - _flatten_taps(taps)).real
        / np.vecdot(derivatives, derivatives).real
    )
    return basis.shift_timing(taps, offset_rad)
