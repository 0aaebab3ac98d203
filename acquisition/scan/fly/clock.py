"""Relates a controller's clock to the radio's, with a Kalman filter on the clock rate."""

from dataclasses import dataclass

import numpy as np

from acquisition.scan.fly.sweep import MAX_CLOCK_ERROR, SweepSegment
from acquisition.utils.arrays import FloatArray

MAX_UNCERTAINTY_MM = 0.3  # The documented bound on a fly scan's labels.
_COVERAGE_FACTOR, _MAX_INNOVATION = 3, 5  # Standard errors: of the uncertainty, and of an outlier.
_AVERAGING_SWEEPS = 20  # The time constant of the innovation variance.
_RATE_DRIFT = 1e-5  # Between two sweeps: a ceramic resonator that warms by 0.3 K.


@dataclass
class SweepClock:
    """`rate` is in radio seconds for each controller second.

    `lags_s` is (2,): the antenna's delay behind the carriage at departure and arrival, as the mast
    bends. `oscillation_mm` is the part of the antenna's path that the timing does not explain.
    """

    rate: float
    rate_error: float
    lags_s: FloatArray
    lag_errors_s: FloatArray
    oscillation_mm: float
    _innovation_variance: float = 1.0  # Of recent sweeps, relative to its prediction.

    def __str__(self) -> str:
        departure_ms, arrival_ms = 1e3 * self.lags_s
        return (
            f"its clock is {1 / self.rate - 1:+.2%} off. Its antenna departs "
            f"{departure_ms:.1f} and arrives {arrival_ms:.1f} ms late, "
            f"and oscillates by {self.oscillation_mm:.2f} mm."
        )

    @property
    def slowest_rate(self) -> float:
        return min(self.rate + _COVERAGE_FACTOR * self.rate_error, 1 + 2 * MAX_CLOCK_ERROR)

    def compute_uncertainty_mm(self, errors_s: FloatArray, speed_mm_s: float) -> float:
        """Return the root sum of squares of the oscillation and three errors of the worse end."""
        error_mm = speed_mm_s * np.hypot(errors_s, self.lag_errors_s).max()
        return float(np.hypot(_COVERAGE_FACTOR * error_mm, self.oscillation_mm))

    def can_validate(self, segment: SweepSegment) -> bool:
        """Return whether the rate is precise enough to detect a wrong departure or arrival time."""
        return bool(self.rate_error * segment.move.duration_s < 1.5 * np.hypot(*segment.errors_s))

    def estimate_times(self, segment: SweepSegment) -> tuple[FloatArray, float]:
        """Return the carriage's (2,) departure and arrival times, and the label uncertainty in mm.

        The measured duration and that predicted by the rate differ by the innovation, which updates
        both. The uncertainty is infinite if the innovation is an outlier or the rate is imprecise.
        """
        ends_s, nominal_s = segment.ends_s - self.lags_s, segment.move.duration_s
        innovation_s = ends_s[1] - ends_s[0] - self.rate * nominal_s
        variances = np.square(
            [*segment.errors_s, np.hypot(self.rate_error, _RATE_DRIFT) * nominal_s]
        )
        if not np.isfinite(variances).all():
            return ends_s, np.inf
        squared_innovation = min(innovation_s**2 / variances.sum(), _MAX_INNOVATION**2)
        self._innovation_variance += (
            squared_innovation - self._innovation_variance
        ) / _AVERAGING_SWEEPS
        if squared_innovation == _MAX_INNOVATION**2:
            # If the rate has changed, the filter converges again after a few rejected sweeps.
            self.rate_error = min(2 * self.rate_error + _RATE_DRIFT, MAX_CLOCK_ERROR / 10)
            return ends_s, np.inf
        validated, gains = self.can_validate(segment), variances / variances.sum()
        errors_s = np.sqrt(variances * (1 - gains))
        self.rate, self.rate_error = (
            self.rate + gains[2] * innovation_s / nominal_s,
            errors_s[2] / nominal_s,
        )
        # Innovations that exceed their predicted variance scale the errors up.
        errors_s *= np.sqrt(max(self._innovation_variance / 1.5, 1))
        uncertainty_mm = self.compute_uncertainty_mm(errors_s[:2], segment.move.speed_mm_s)
        return ends_s + innovation_s * gains[:2] * (1, -1), uncertainty_mm if validated else np.inf
