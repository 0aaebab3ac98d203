"""The velocity profile of a sweep, and the limits on its speed."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from acquisition.utils.arrays import FloatArray

# A probe move changes the CSI far more than its noise, and still almost linearly.
PROBES_PER_WAVELENGTH = 24
MIN_LINE_MM = 20.0  # The timing trial needs a constant speed over several probe moves.
_MAX_FRAME_SPACING_MM = 5 / 6  # So that a frame is within 0.42 mm of each grid point.
_MIN_FRAMES_PER_WAVELENGTH = 130  # The same spacing at 2.61 GHz, scaled for higher bands.


@dataclass(frozen=True)
class TrapezoidalMove:
    """A GRBL move from rest to rest that reaches `speed_mm_s`. Times are the controller's."""

    length_mm: float
    speed_mm_s: float
    acceleration_mm_s2: float

    @property
    def ramp_s(self) -> float:
        return self.speed_mm_s / self.acceleration_mm_s2

    @property
    def duration_s(self) -> float:
        return self.length_mm / self.speed_mm_s + self.ramp_s

    def compute_distance_mm(self, time_s: ArrayLike) -> FloatArray:
        time_s = np.clip(time_s, 0, self.duration_s)
        remaining_ramp_s = np.maximum(self.ramp_s - time_s, 0)
        braking_s = np.maximum(time_s - self.duration_s + self.ramp_s, 0)
        ramps_mm = self.acceleration_mm_s2 * (remaining_ramp_s**2 - braking_s**2) / 2
        return np.asarray(self.speed_mm_s * (time_s - self.ramp_s / 2) + ramps_mm)

    def compute_time_s(self, distance_mm: float) -> float:
        """Invert `compute_distance_mm`, for a distance before the deceleration."""
        ramp_mm = min(distance_mm, self.speed_mm_s * self.ramp_s / 2)
        ramp_s = math.sqrt(2 * ramp_mm / self.acceleration_mm_s2)
        return ramp_s + (distance_mm - ramp_mm) / self.speed_mm_s


@dataclass(frozen=True)
class SweepKinematics:
    """The motion of a fly scan. `wait_s` is from a table's stop until a frame shows it at rest."""

    pitch_mm: float
    speed_mm_s: float
    acceleration_mm_s2: float
    run_up_mm: float
    wait_s: float

    def compute_sweep_duration_s(self, line_mm: float) -> float:
        move = TrapezoidalMove(
            line_mm + 2 * self.run_up_mm, self.speed_mm_s, self.acceleration_mm_s2
        )
        return move.duration_s + 2 * self.wait_s

    def is_faster_than_stepping(self, line_mm: float, point_count: int) -> bool:
        step_s = 2 * math.sqrt(self.pitch_mm / self.acceleration_mm_s2)
        return self.compute_sweep_duration_s(line_mm) < point_count * (step_s + self.wait_s)


def compute_max_sweep_speed_mm_s(
    pitch_mm: float, wavelength_mm: float, frame_interval_s: float
) -> float:
    """Return the highest speed at which every grid point has a frame near it."""
    return (
        min(_MAX_FRAME_SPACING_MM, 0.9 * pitch_mm, wavelength_mm / _MIN_FRAMES_PER_WAVELENGTH)
        / frame_interval_s
    )


def compute_run_up_mm(speed_mm_s: float, acceleration_mm_s2: float, wavelength_mm: float) -> float:
    """Return the acceleration distance or, at low speeds, that in which the mast settles."""
    return max(speed_mm_s**2 / (2 * acceleration_mm_s2), 0.06 * wavelength_mm)
