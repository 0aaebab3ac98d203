"""Estimates of a scan's duration on real tables, for a feed that delivers every frame.

`options` are those of a `Plan`.
"""

import math
from typing import Any

import numpy as np

from acquisition.csi import MAX_SPACING_WAVELENGTHS
from acquisition.plan import kinematics
from acquisition.plan.route import Route
from acquisition.plan.sweep_lines import split_into_sweeps
from acquisition.testbed import SourceCapabilities, Testbed
from drivers.grbl.protocol import compute_move_duration_s

TYPICAL_SETTLE_S = 0.15  # About what the preflight measures on the simulated masts.
# OpenBuilds' default settings, since a dry run reads no controller.
_SPEED_MM_S, _ACCELERATION_MM_S2 = 5000 / 60, 500.0
_SERIAL_S = 0.015  # A stop's commands and status reports, at 115200 baud.


def estimate_step_duration_s(route: Route, testbed: Testbed, options: dict[str, Any]) -> float:
    """Return the duration of a step scan, with the revisits of its audits."""
    frame_count, moves_s = int(options["frames"]), np.zeros(len(route))
    for number in route.tables:
        points_mm = testbed.tables[number].to_table(route.get_targets_mm(number)[::frame_count])
        steps_mm = np.abs(np.diff(points_mm, axis=0, prepend=[[0, 0]])).round(3)
        distinct_mm, indices = np.unique(steps_mm @ [1, 1j], return_inverse=True)
        durations_s = np.array([_estimate_move_s(step.real, step.imag) for step in distinct_mm])
        moves_s[: len(indices)] = np.maximum(moves_s[: len(indices)], durations_s[indices])
    stops_s = float(moves_s.sum()) + len(route) * _estimate_capture_s(testbed, frame_count)
    # The audits revisit each stop that has no near neighbour, and measure twice beside it.
    distant = moves_s > _estimate_move_s(MAX_SPACING_WAVELENGTHS * testbed.wavelength_mm)
    isolated = distant & np.append(distant[1:], True)
    isolated &= SourceCapabilities.from_testbed(testbed).follows_tables
    probe_s = _estimate_move_s(testbed.wavelength_mm / kinematics.PROBES_PER_WAVELENGTH)
    revisits_s = moves_s[isolated] + 2 * probe_s + 3 * _estimate_capture_s(testbed, 8)
    return stops_s + float(revisits_s.sum())


def estimate_fly_duration_s(route: Route, testbed: Testbed, options: dict[str, Any]) -> float:
    """Return the duration of a fly scan, which is infinite if the route cannot be swept."""
    has_frame_clock = SourceCapabilities.from_testbed(testbed).frame_clock
    if "grid_mm" not in options or options["frames"] > 1 or not has_frame_clock:
        return math.inf
    sweeps, pitch_mm = split_into_sweeps(route, testbed), options["grid_mm"]
    if min(line.length_mm for line in sweeps[0].values()) < kinematics.MIN_LINE_MM - 1e-6:
        return math.inf
    wavelength_mm, period_s = testbed.wavelength_mm, testbed.station.frame_period_s
    max_speed_mm_s = kinematics.compute_max_sweep_speed_mm_s(pitch_mm, wavelength_mm, period_s)
    speed_mm_s = min(_SPEED_MM_S, max_speed_mm_s)
    run_up_mm = kinematics.compute_run_up_mm(speed_mm_s, _ACCELERATION_MM_S2, wavelength_mm)
    sweep = kinematics.SweepKinematics(
        pitch_mm, speed_mm_s, _ACCELERATION_MM_S2, run_up_mm, _estimate_capture_s(testbed, 1)
    )
    turn_s = _estimate_move_s(options.get("rows_mm", pitch_mm))
    return sum(
        turn_s + sweep.compute_sweep_duration_s(max(line.length_mm for line in lines.values()))
        for lines in sweeps
    )


def _estimate_move_s(x_mm: float, y_mm: float = 0) -> float:
    return compute_move_duration_s((x_mm, y_mm), (_SPEED_MM_S,) * 2, (_ACCELERATION_MM_S2,) * 2)


def _estimate_capture_s(testbed: Testbed, frame_count: int) -> float:
    station, settle_s = testbed.station, max(testbed.settle_s, TYPICAL_SETTLE_S)
    return settle_s + station.latency_s + (frame_count - 0.5) * station.frame_period_s + _SERIAL_S
