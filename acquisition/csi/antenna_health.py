"""Antenna health: detects receivers without a signal, and changes of their gain."""

import numpy as np

from acquisition.csi.metrics import estimate_signal_and_noise
from acquisition.utils.arrays import BoolArray, ComplexArray

# Relative to the median antenna. KU Leuven's lie up to 13 dB under it, and in simulation one
# user's fades reach 25 dB; several users are never in such a fade at once.
_MIN_POWER_RATIO, _MIN_POWER_RATIO_ONE_USER = 1e-2, 1e-3
_MAX_LOG_GAIN = np.log(2) / 2  # 3 dB, which no calibration of phases undoes.


def find_silent_antennas(csi: ComplexArray, present: BoolArray) -> BoolArray:
    """Return the (..., antennas) on which no user has a signal.

    `csi` is (..., users, antennas, subcarriers), and `present` marks the (..., users) to consider.
    """
    signal, noise = estimate_signal_and_noise(csi)
    user_count = present.sum(axis=-1, keepdims=True)
    ratio = np.where(user_count > 1, _MIN_POWER_RATIO, _MIN_POWER_RATIO_ONE_USER)[..., None]
    median = np.sort(signal, axis=-1)[..., signal.shape[-1] // 2, None]
    silent = (signal <= noise / 2) | (signal < ratio * median) | ~present[..., None]
    return np.asarray(silent.all(axis=-2) & (user_count > 0))


def find_gain_changes(reference: ComplexArray, csi: ComplexArray, room_change: float) -> BoolArray:
    """Return the antennas whose gain differs between (users, antennas, subcarriers) arrays.

    The limit is 3 dB or, on a weak antenna, five standard errors of what `room_change` causes.
    """
    present = np.asarray(reference.any(axis=-1) & csi.any(axis=-1))
    reference_power, power = (
        np.sum(np.vecdot(h, h).real * present, axis=0) for h in (reference, csi)
    )
    changed, known = np.zeros(len(power), bool), present.max(axis=0)
    if known.any():
        log_gain = np.log(power[known] / reference_power[known]) / 2
        error = np.sqrt(
            max(room_change, 0) / 2 * reference_power[known].mean() / reference_power[known]
        )
        limit = np.maximum(_MAX_LOG_GAIN, 5 * error)
        changed[known] = np.abs(log_gain - np.median(log_gain)) > limit
    return changed


def format_antennas(antennas: BoolArray) -> str:
    """Return "antenna 3" or "antennas 3, 4" for an (antennas,) mask."""
    indices = np.flatnonzero(antennas)
    return f"antenna{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"
