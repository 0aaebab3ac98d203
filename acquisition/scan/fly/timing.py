"""Estimates a sweep's departure and arrival times from one user's CSI.

Over a tenth of a wavelength the CSI is a cubic polynomial in the distance, and the distance is a
known function of the time since departure. The least-squares departure time makes the two agree.
The computer's clock is not used, so the latencies of the serial line and the feed have no effect.
"""

import numpy as np

from acquisition.csi import compute_residual_power, project_orthogonal
from acquisition.plan.kinematics import TrapezoidalMove
from acquisition.utils.arrays import EPSILON, ComplexArray, FloatArray

_POLYNOMIAL_DEGREE, _CANDIDATE_COUNT = 3, 41
_MAX_GAP_INTERVALS = 2.5  # Tolerates one dropped frame.


def compute_rest_duration_s(frame_interval_s: float, arriving: bool) -> float:
    """Return the time at rest to include in a fit. It is fixed, so the mast's lag is constant."""
    return max(0.11 if arriving else 0.06, 3 * frame_interval_s)


def estimate_departure_s(
    times_s: FloatArray,
    subbands: ComplexArray,
    move: TrapezoidalMove,
    resting_s: float,
    probe: tuple[float, float],
) -> tuple[float, float]:
    """Return the departure time and its standard error, which is infinite if the fit fails.

    This is a weighted least-squares grid search, refined three times. `subbands` is (frames,
    values), from `resting_s` before the move. `probe` is a short distance in mm and the CSI
    distance that it causes. With time reversed, the result is the arrival time.
    """
    window_s, frame_interval_s = (
        move.compute_time_s(2.3 * probe[0]),
        float(np.median(np.diff(times_s))),
    )
    longest_gap_s = max(_MAX_GAP_INTERVALS * frame_interval_s, 0.4 * probe[0] / move.speed_mm_s)
    start_s = _estimate_coarse_departure_s(times_s, subbands, move, *probe)
    for span_s in probe[0] / move.speed_mm_s / np.array([3, 8, 24]):
        # A tapered window keeps the estimate continuous as frames enter and leave it.
        elapsed_s = times_s - start_s
        weights = np.minimum(3 * (1 + elapsed_s / resting_s), 8 * (1 - elapsed_s / window_s)).clip(
            0, 1
        )
        used = np.flatnonzero(weights)
        gaps_s = np.diff([-resting_s, *elapsed_s[used], window_s])
        if len(used) < 3 * _POLYNOMIAL_DEGREE or gaps_s.max() > longest_gap_s:
            return start_s, np.inf
        middle = np.abs(elapsed_s - move.compute_time_s(probe[0])).argmin()
        projection, noise = _project_on_principal_axis(subbands[used], subbands[middle])
        sqrt_weights, starts_s = (
            np.sqrt(weights[used]),
            start_s + np.linspace(-span_s, span_s, _CANDIDATE_COUNT),
        )
        distances_mm = move.compute_distance_mm(times_s[used] - starts_s[:, None])
        bases = np.linalg.qr(
            (distances_mm[..., None] ** np.arange(_POLYNOMIAL_DEGREE + 1)) * sqrt_weights[:, None]
        ).Q
        costs = -np.square((sqrt_weights * projection) @ bases).sum(axis=1)
        start_s = starts_s[costs.argmin()]
    curvature = np.polyfit(starts_s - start_s, costs, 2)[0]
    has_minimum = curvature > 0 and 0 < costs.argmin() < _CANDIDATE_COUNT - 1
    return float(start_s), float(np.sqrt(noise / curvature)) if has_minimum else np.inf


def estimate_distance_error_mm(
    distances_mm: FloatArray,
    subbands: ComplexArray,
    anchor_mm: float,
    anchor_csi: ComplexArray,
    probe_mm: float,
) -> float:
    """Return the error of `distances_mm` near an anchor, by projection on the CSI gradient.

    `subbands` is (frames, values), and `anchor_csi` (values,) was measured at rest at `anchor_mm`.
    """
    error_mm = 0.0
    for _ in range(3):
        offsets_mm = distances_mm - error_mm - anchor_mm
        order = np.abs(offsets_mm).argsort()
        near = order[: max(np.count_nonzero(np.abs(offsets_mm) < 0.6 * probe_mm), 5)]
        projected = project_orthogonal(anchor_csi, subbands[near])
        centred_mm = offsets_mm[near] - offsets_mm[near].mean()
        slope = centred_mm @ projected / (centred_mm @ centred_mm + EPSILON)
        # Only the two nearest frames, since more would average out the mast's oscillation.
        measured_mm = np.vecdot(slope, projected[:2]).real / (
            np.vecdot(slope, slope).real + EPSILON
        )
        error_mm += float(np.mean(offsets_mm[near[:2]] - measured_mm))
    return error_mm


def _estimate_coarse_departure_s(
    times_s: FloatArray,
    subbands: ComplexArray,
    move: TrapezoidalMove,
    probe_mm: float,
    probe_change: float,
) -> float:
    """Correlate the square root of the CSI distance, which is linear near rest, with the move."""
    changes = compute_residual_power(subbands[0], subbands) / (
        np.vecdot(subbands[0], subbands[0]).real + EPSILON
    )
    noise = changes[1]
    frame_count = int(np.argmax(changes > probe_change + 2 * noise)) + 2
    changes = np.maximum(changes - noise, 0)
    starts_s = times_s[:frame_count][-1] - np.linspace(
        0, move.compute_time_s(4 * probe_mm), 5 * _CANDIDATE_COUNT
    )
    distances_mm = move.compute_distance_mm(times_s[:frame_count] - starts_s[:, None])
    correlations = (
        distances_mm
        @ np.sqrt(changes[:frame_count])
        / (np.linalg.norm(distances_mm, axis=1) + EPSILON)
    )
    return float(starts_s[correlations.argmax()])


def _project_on_principal_axis(
    subbands: ComplexArray, middle: ComplexArray
) -> tuple[FloatArray, float]:
    """Return each frame's (frames,) first principal component, and its noise variance."""
    projected = (
        project_orthogonal(middle, subbands) / (np.linalg.norm(subbands, axis=1)[:, None] + EPSILON)
    ).view(np.float32)
    projected = projected - projected.mean(axis=0, dtype=float)
    powers, directions = np.linalg.eigh(projected @ projected.T)
    rank = min(projected.shape)
    noise = powers[-rank:-_POLYNOMIAL_DEGREE].sum() / (
        (len(projected) - 1 - _POLYNOMIAL_DEGREE) * (projected.shape[1] - _POLYNOMIAL_DEGREE)
    )
    return directions[:, -1] * np.sqrt(powers[-1]), float(noise)
