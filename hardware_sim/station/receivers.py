"""The state of the base station's receivers: phase offsets, phase drift and failures."""

import numpy as np

from acquisition.utils.arrays import FloatArray


class Receivers:
    """`phase_rad` has shape (antennas,), and `user_phase_rad` (users,)."""

    def __init__(self, user_count: int, antenna_count: int) -> None:
        self.phase_rad, self.user_phase_rad = np.zeros(antenna_count), np.zeros(user_count)
        self._disabled_until_s = np.full(antenna_count, -np.inf)
        self._drifts: list[tuple[int, float, float, float]] = []

    def disable_until(self, antenna: int, until_s: float) -> None:
        self._disabled_until_s[antenna] = max(self._disabled_until_s[antenna], until_s)

    def add_drift(self, antenna: int, start_s: float, duration_s: float, rate_rad_s: float) -> None:
        self._drifts.append((antenna, start_s, duration_s, rate_rad_s))

    def get_phases_rad(self, time_s: float) -> FloatArray:
        """Return each receiver's phase at the radio time `time_s`, or NaN if it is disabled."""
        phase_rad = np.where(time_s < self._disabled_until_s, np.nan, self.phase_rad)
        for antenna, start_s, duration_s, rate_rad_s in self._drifts:
            phase_rad[antenna] += rate_rad_s * min(max(time_s - start_s, 0), duration_s)
        return phase_rad
