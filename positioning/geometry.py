"""Position errors, the wavelength, and comparison and subsets of antenna arrays."""

import numpy as np
from numpy.typing import ArrayLike

from acquisition.errors import InputError
from acquisition.testbed import SPEED_OF_LIGHT_MM_S
from acquisition.utils.arrays import FloatArray

_POSITION_TOLERANCE_WAVELENGTHS = 0.1  # Allows for two measurements of one antenna's position.


def compute_position_error_mm(estimate_mm: FloatArray, truth_mm: FloatArray) -> FloatArray:
    """Return the (samples,) Euclidean errors of (samples, 2 or 3) position estimates."""
    return np.asarray(np.hypot.reduce(estimate_mm - truth_mm[:, : estimate_mm.shape[1]], axis=1))


def compute_wavelength_mm(subcarrier_hz: ArrayLike) -> float:
    return SPEED_OF_LIGHT_MM_S / float(np.mean(np.asarray(subcarrier_hz)))


def describe_array_difference(
    expected: tuple[ArrayLike, ArrayLike], actual: tuple[ArrayLike, ArrayLike]
) -> str:
    """Return how two (antenna positions in mm, subcarriers in Hz) differ, or "" if they do not."""
    (expected_mm, expected_hz), (actual_mm, actual_hz) = (
        [np.array(values, float) for values in array] for array in (expected, actual)
    )
    if len(expected_mm) != len(actual_mm):
        return f"another array, of {len(actual_mm)} antennas and not {len(expected_mm)}"
    if expected_hz.shape != actual_hz.shape or np.abs(expected_hz - actual_hz).max() > 1e3:
        return f"another carrier, {_format_band(actual_hz)} and not {_format_band(expected_hz)}"
    distances_mm = np.nan_to_num(np.linalg.norm(expected_mm - actual_mm, axis=1))
    if distances_mm.max() > _POSITION_TOLERANCE_WAVELENGTHS * compute_wavelength_mm(expected_hz):
        return (
            f"another array: antenna {distances_mm.argmax()} is {distances_mm.max():,.0f} mm away"
        )
    return ""


def select_central_antennas(position_mm: FloatArray, count: int | None) -> list[int]:
    """Return the indices of the `count` antennas nearest the array's centre, as in Table I.

    `position_mm` is (antennas, 3). Each subarray of a distributed array contributes equally.
    """
    antenna_count = len(position_mm)
    if count is None or count == antenna_count:
        return list(range(antenna_count))
    if not 2 <= count <= antenna_count:
        raise InputError(f"--antennas must be from 2 to the array's {antenna_count}, not {count}.")
    if not np.isfinite(position_mm).all():
        raise InputError("--antennas needs the antennas' positions. Import with --testbed.")
    distances_mm = np.linalg.norm(position_mm[:, None] - position_mm, axis=2)
    pitch_mm = max(float(np.median(np.sort(distances_mm)[:, 1])), 1e-6)
    same_subarray = np.linalg.matrix_power(distances_mm < 2 * pitch_mm, antenna_count)
    centre_mm = same_subarray @ position_mm / same_subarray.sum(axis=1, keepdims=True)
    offset = (position_mm - centre_mm) / pitch_mm
    # Among equally central antennas, the paper prefers the centre's height, then the lower index.
    order = np.lexsort((np.abs(offset[:, 2]).round(1), np.linalg.norm(offset, axis=1).round(1)))
    rank_in_subarray = np.tril(same_subarray[order][:, order]).sum(axis=1)
    return sorted(order[rank_in_subarray.argsort(kind="stable")[:count]].tolist())


def _format_band(subcarrier_hz: FloatArray) -> str:
    return (
        f"{len(subcarrier_hz)} subcarriers "
        f"from {subcarrier_hz[0] / 1e6:,.2f} to {subcarrier_hz[-1] / 1e6:,.2f} MHz"
    )
