"""Feature extraction: from CSI to taps, and to the input of each network.

Taps are the coefficients of one antenna's CSI on a few principal components over frequency, after
removal of the sample's gain and timing offset. They compress the channel impulse response.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from acquisition.errors import InputError
from acquisition.utils.arrays import ComplexArray, FloatArray

_Scalar = TypeVar("_Scalar", np.complex64, np.float32)

MIN_TAPS, MAX_TAPS = 3, 10
_ANTENNA_LAGS = (1, 8)  # The adjacent antenna in a row, and in the adjacent row of eight.
PRODUCT_CHANNELS = 2 * (MIN_TAPS + len(_ANTENNA_LAGS))


@dataclass(frozen=True)
class TapBasis:
    """(subcarriers, taps) orthonormal principal components of CSI, by descending power."""

    components: ComplexArray

    @classmethod
    def from_csi(cls, csi: ComplexArray) -> "TapBasis":
        """Fit (samples, antennas, subcarriers) CSI by PCA, and keep the components above noise."""
        rows = (
            (csi * _estimate_timing_offset_correction(csi)[:, None])
            .reshape(-1, csi.shape[-1])
            .astype(np.complex128)
        )
        power, components = np.linalg.eigh(rows.conj().T @ rows)
        min_power = max(3 * np.median(power), 1e-5 * power[-1])
        tap_count = np.clip(np.count_nonzero(power > min_power), MIN_TAPS, MAX_TAPS)
        components = components[:, ::-1][:, :tap_count]
        # An eigenvector's phase is arbitrary. Fixing it makes the taps of two models comparable.
        return cls(
            np.ascontiguousarray(components * np.exp(-1j * np.angle(components[0])), np.complex64)
        )

    def project_csi(self, csi: ComplexArray) -> ComplexArray:
        """Return unit-norm (samples, antennas, taps) from (samples, antennas, subcarriers) CSI."""
        with np.errstate(all="ignore"):
            taps = normalise_samples(
                csi @ (_estimate_timing_offset_correction(csi)[:, :, None] * self.components)
            )
        if not np.isfinite(taps).all():
            raise InputError("A sample's CSI holds NaN, infinity or values that overflow float32.")
        return taps

    def expand_taps(self, taps: ComplexArray) -> ComplexArray:
        """Return (samples, antennas, subcarriers) CSI, at unit gain and zero delay, from taps."""
        return np.asarray(taps @ self.components.conj().T, np.complex64)

    @cached_property
    def timing_derivative(self) -> ComplexArray:
        """`taps @` this is their derivative by timing offset, per radian at the band edge."""
        ramp = np.linspace(-1, 1, len(self.components))[:, None]
        return np.asarray(self.components.conj().T @ (1j * ramp * self.components), np.complex64)

    def shift_timing(self, taps: ComplexArray, offset_rad: FloatArray) -> ComplexArray:
        """Shift (samples, antennas, taps) in time, by (samples,) radians at the band edge."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.timing_derivative / 1j)
        phasors = np.exp(1j * offset_rad[:, None, None] * eigenvalues).astype(np.complex64)
        return np.asarray(taps @ ((eigenvectors * phasors) @ eigenvectors.conj().T))


def compute_tap_products(taps: ComplexArray) -> FloatArray:
    """Return the default network's (samples, antennas, 10) input, invariant to common phase.

    The conjugate of each antenna's strongest tap multiplies its own first taps, then the strongest
    taps of its neighbours. Real and imaginary parts are interleaved.
    """
    sample_count, antenna_count, _ = taps.shape
    products = np.zeros((sample_count, antenna_count, PRODUCT_CHANNELS // 2), np.complex64)
    first_taps = taps[..., :MIN_TAPS]
    products[..., : first_taps.shape[-1]] = first_taps
    products[..., MIN_TAPS:] = taps[
        :, (np.arange(antenna_count)[:, None] - _ANTENNA_LAGS) % antenna_count, 0
    ]
    products *= taps[..., :1].conj() * np.float32(antenna_count)
    return products.view(np.float32)


def compute_neighbour_products(taps: ComplexArray) -> FloatArray:
    """Return the (samples, 4 x antennas) inter-antenna products. They vary slowly with position."""
    return compute_tap_products(taps)[..., 2 * MIN_TAPS :].reshape(len(taps), -1)


def compute_paper_features(csi: ComplexArray) -> FloatArray:
    """Return the paper network's (samples, antennas, subcarriers, 6) input.

    The channels are the CSI's real part, imaginary part, magnitude and phase, then the real and
    imaginary parts of the channel impulse response.
    """
    impulse_response = np.fft.ifft(csi)
    planes = [
        csi.real,
        csi.imag,
        np.abs(csi),
        np.angle(csi),
        impulse_response.real,
        impulse_response.imag,
    ]
    return np.moveaxis(np.stack(planes, dtype=np.float32), 0, -1)


def normalise_samples(samples: NDArray[_Scalar]) -> NDArray[_Scalar]:
    """Scale each sample along the first axis to unit norm. An all-zero sample stays zero."""
    flat = samples.reshape(len(samples), -1)
    scale = 1 / np.sqrt(np.maximum(np.vecdot(flat, flat).real, np.float32(1e-30)))
    return np.asarray(flat * scale[:, None]).reshape(samples.shape)


def _estimate_timing_offset_correction(csi: ComplexArray) -> ComplexArray:
    """Return the (samples, subcarriers) phase ramp that moves each sample's mean delay to zero.

    The delay is estimated from the phase of the correlation between adjacent subcarriers.
    """
    flat = csi.reshape(len(csi), -1)
    # One long dot product is much faster than one per antenna. The terms that it adds across the
    # boundaries between antennas are subtracted.
    correlation = np.vecdot(flat[:, :-1], flat[:, 1:]) - np.vecdot(csi[:, :-1, -1], csi[:, 1:, 0])
    subcarrier_offsets = np.arange(csi.shape[-1], dtype=np.float32) - (csi.shape[-1] - 1) / 2
    return np.asarray(np.exp(-1j * np.angle(correlation)[:, None] * subcarrier_offsets))
