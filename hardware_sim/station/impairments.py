"""Impairments: functions that corrupt a CSI measurement before it is quantised and sent."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from acquisition.utils.arrays import EPSILON, ComplexArray, FloatArray
from hardware_sim.station.channel import NOISE_RMS, Channel


@dataclass(frozen=True)
class Measurement:
    """One frame's `csi` (users, antennas, subcarriers) and true `users_mm` (users, 3)."""

    number: int
    time_s: float
    users_mm: FloatArray
    csi: ComplexArray
    error_fraction: FloatArray  # (users,): the error power of impairments over the signal power.

    def replace_csi(self, csi: ComplexArray) -> "Measurement":
        error, power = (np.linalg.norm(h, axis=(1, 2)) ** 2 for h in (csi - self.csi, self.csi))
        return replace(
            self, csi=csi, error_fraction=self.error_fraction + error / np.maximum(power, EPSILON)
        )


Impairment = Callable[[Measurement], Measurement]


def zero_csi(measurement: Measurement) -> Measurement:
    return measurement.replace_csi(np.zeros_like(measurement.csi))


def clip_csi(measurement: Measurement) -> Measurement:
    """Saturate the largest 20% of the real and imaginary parts, as an overdriven ADC does."""
    parts = measurement.csi.view(np.float32)
    limit = np.quantile(np.abs(parts), 0.8)
    return measurement.replace_csi(parts.clip(-limit, limit).astype(np.float32).view(np.complex64))


def add_non_finite(measurement: Measurement) -> Measurement:
    """Model NaN or infinity in one value of each user. LabVIEW's I16 conversion saturates both."""
    csi = measurement.csi.copy()
    csi[:, measurement.number % csi.shape[1], 0] = 1e6 * (-1) ** measurement.number
    return measurement.replace_csi(csi)


def create_user_dropout(user: int, rng: np.random.Generator) -> Impairment:
    def replace_with_noise(measurement: Measurement) -> Measurement:
        csi = measurement.csi.copy()
        csi[user] = rng.normal(0, NOISE_RMS / 2**0.5, (*csi.shape[1:], 2)).view(complex)[..., 0]
        return measurement.replace_csi(csi)

    return replace_with_noise


def create_frame_repeater() -> Impairment:
    """Return an impairment that resends its first measurement under new frame numbers."""
    cache: list[Measurement] = []

    def repeat_first(measurement: Measurement) -> Measurement:
        if cache:
            return replace(cache[0], error_fraction=cache[0].error_fraction + 1)
        cache.append(measurement)
        return measurement

    return repeat_first


def create_static_scatterer(
    channel: Channel, position_mm: FloatArray, amplitude_ratio: float
) -> Impairment:
    """Return a scatterer whose echo has `amplitude_ratio` to the signal in the first frame."""
    gains: list[float] = []

    def add_echo(measurement: Measurement) -> Measurement:
        echo = channel.compute_person_echo(measurement.users_mm, position_mm)
        gains[:] = gains or [float(np.linalg.norm(measurement.csi) / np.linalg.norm(echo))]
        return measurement.replace_csi(measurement.csi + amplitude_ratio * gains[0] * echo)

    return add_echo


def create_moving_scatterer(
    channel: Channel, start_mm: FloatArray, step_mm: FloatArray
) -> Impairment:
    """Return a person who starts at `start_mm` (3,) and moves by `step_mm` (3,) in each frame."""
    first_numbers: list[int] = []

    def add_echo(measurement: Measurement) -> Measurement:
        first_numbers[:] = first_numbers or [measurement.number]
        position_mm = start_mm + step_mm * (measurement.number - first_numbers[0])
        echo = channel.compute_person_echo(measurement.users_mm, position_mm)
        return measurement.replace_csi(measurement.csi + echo)

    return add_echo
