"""The timing trial: anchors on a short line are measured at rest, and then swept both ways."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from acquisition.csi import FrameStatistics
from acquisition.errors import FlyScanUnsupportedError
from acquisition.hardware.rig import Rig
from acquisition.plan.sweep_lines import SweepLine
from acquisition.scan.fly.clock import MAX_UNCERTAINTY_MM, SweepClock
from acquisition.scan.fly.sweep import MAX_CLOCK_ERROR, SweepSegment, run_sweep
from acquisition.scan.fly.timing import estimate_distance_error_mm
from acquisition.utils.arrays import FloatArray

# Symmetric fractions of the line. The mast still oscillates at a sweep's first two anchors.
_ANCHOR_FRACTIONS, _TRANSIENT_ANCHOR_COUNT = np.array([0, 0.06, 0.35, 0.65, 0.94, 1]), 2
_SWEEP_COUNT = 6

# For each table: its clock and the expected label uncertainty in mm, or None if timing failed.
TrialResults = dict[int, tuple[SweepClock, float] | None]


def run_timing_trial(
    rig: Rig, lines: Mapping[int, SweepLine], speed_mm_s: float, run_up_mm: float
) -> TrialResults:
    """Measure each table's clock. A failed trial is repeated once, for transient faults."""
    with suppress(FlyScanUnsupportedError):
        trials = _measure_clocks(rig, lines, speed_mm_s, run_up_mm)
        if len(select_usable_clocks(trials)) == len(lines):
            return trials
    return _measure_clocks(rig, lines, speed_mm_s, run_up_mm)


def select_usable_clocks(trials: TrialResults) -> dict[int, SweepClock]:
    return {
        table: trial[0]
        for table, trial in trials.items()
        if trial and trial[1] < MAX_UNCERTAINTY_MM
    }


def _measure_clocks(
    rig: Rig, lines: Mapping[int, SweepLine], speed_mm_s: float, run_up_mm: float
) -> TrialResults:
    frame_buffer, longest_mm = rig.frame_buffer, rig.testbed.wavelength_mm / 2
    trial_lines = {
        table: SweepLine(
            line.points_mm[0]
            + np.outer(_ANCHOR_FRACTIONS * min(line.length_mm, longest_mm), line.direction),
            line.rows,
        )
        for table, line in lines.items()
    }
    positions_mm, anchors = [], []
    for index in reversed(range(len(_ANCHOR_FRACTIONS))):
        capture = rig.capture_at(
            {n: line.points_mm[index] for n, line in trial_lines.items()}, max_frames=4
        )
        rig.capturer.require_valid(capture.faults)
        positions_mm.append(rig.tables.get_labels_mm())
        anchors.append(FrameStatistics.from_csi(capture.average_csi()).subbands)

    observations: dict[int, list[tuple[SweepSegment, FloatArray]]] = {table: [] for table in lines}
    for number in range(2 * _SWEEP_COUNT):
        direction = -1 if number % 2 else 1
        ends_mm = {
            n: (line if direction > 0 else line.to_reversed()).get_endpoints_mm(run_up_mm)
            for n, line in trial_lines.items()
        }
        with run_sweep(rig, ends_mm, speed_mm_s, 1 + MAX_CLOCK_ERROR) as segments:
            rig.capturer.require_valid([segment.fault for segment in segments.values()])
        for table, segment in segments.items():
            if not np.isfinite(segment.errors_s).all():
                continue
            anchors_mm, anchor_csi = (
                np.array(each)[::-direction, segment.user] for each in (positions_mm, anchors)
            )
            along_mm = segment.project_mm(anchors_mm.astype(float))
            distances_mm, subbands = (
                segment.compute_distances_mm(frame_buffer.times_s, segment.ends_s),
                frame_buffer.get_subbands(segment.user),
            )
            steady = slice(*distances_mm.searchsorted(along_mm[[_TRANSIENT_ANCHOR_COUNT, -1]]))
            if frame_buffer.get_discontinuities(segment.user)[steady].any():
                continue
            errors_mm = [
                estimate_distance_error_mm(
                    distances_mm, subbands, along_mm[n], anchor_csi[n], rig.probe_mm
                )
                for n in range(len(anchor_csi))
            ]
            observations[table].append((segment, np.array([along_mm, errors_mm])))
        if min(map(len, observations.values())) >= _SWEEP_COUNT:
            break
    return {table: _fit_clock(sweeps) for table, sweeps in observations.items()}


def _fit_clock(sweeps: list[tuple[SweepSegment, FloatArray]]) -> tuple[SweepClock, float] | None:
    """Fit the clock rate and the lags by linear regression of anchor times on nominal times.

    Each sweep has a (2, anchors) array: each anchor's distance, and the error of that distance.
    """
    if len(sweeps) < _SWEEP_COUNT:
        return None
    move = sweeps[0][0].move
    ends_s, errors_s = np.array(
        [(segment.ends_s, segment.errors_s) for segment, _ in sweeps]
    ).swapaxes(0, 1)
    along_mm, errors_mm = np.array([errors for _, errors in sweeps]).swapaxes(0, 1)
    # Each anchor's nominal time by the controller's clock, and its actual time by the radio's.
    nominal_s = along_mm / move.speed_mm_s + move.ramp_s / 2
    fractions = (nominal_s + errors_mm / move.speed_mm_s) / move.duration_s
    passed_s = ends_s[:, :1] + fractions * np.diff(ends_s)
    centred_nominal_s, centred_passed_s = (
        s - s[:, _TRANSIENT_ANCHOR_COUNT:].mean(axis=1)[:, None] for s in (nominal_s, passed_s)
    )
    steady = np.s_[:, _TRANSIENT_ANCHOR_COUNT:]
    leverage = np.square(centred_nominal_s[steady]).sum()
    rate = float((centred_nominal_s * centred_passed_s)[steady].sum() / leverage)
    if abs(rate - 1) > 3 * MAX_CLOCK_ERROR:
        raise FlyScanUnsupportedError(
            f"A sweep takes {rate:.2f} times its nominal time, by the frame numbers. Correct "
            "frame_period_s in the testbed, or scan without --fly."
        )
    residuals_s = centred_passed_s - rate * centred_nominal_s
    # The anchors' own noise is the same in every sweep, so more sweeps do not reduce the error.
    rate_error = float(residuals_s[steady].std() * np.sqrt(len(sweeps) / leverage))
    starts_s = (passed_s - rate * nominal_s)[steady].mean(axis=1)
    lags_s = ends_s - starts_s[:, None] - (0, rate * move.duration_s)
    rms_error_s = np.sqrt(np.square(errors_s).mean(axis=0))
    lag_variation_s = np.max(np.abs(lags_s - lags_s.mean(axis=0)) - 3 * rms_error_s)
    oscillation_mm = move.speed_mm_s * max(np.abs(residuals_s.mean(axis=0)).max(), lag_variation_s)
    clock = SweepClock(
        rate, rate_error, lags_s.mean(axis=0), rms_error_s / np.sqrt(len(sweeps)), oscillation_mm
    )
    # Once the rate is known, each end is measured by both.
    return clock, clock.compute_uncertainty_mm(
        rms_error_s.prod() / np.hypot(*rms_error_s), move.speed_mm_s
    )
