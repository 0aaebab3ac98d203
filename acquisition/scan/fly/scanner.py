"""Selects the sweep speed of a fly scan, and labels the frames of each sweep."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from enum import StrEnum

import numpy as np

from acquisition.csi import FrameFault
from acquisition.dataset import EventKind, EventLogger, SampleBatch
from acquisition.errors import FlyScanUnsupportedError
from acquisition.hardware.rig import Rig
from acquisition.plan import Plan
from acquisition.plan.kinematics import (
    SweepKinematics,
    compute_max_sweep_speed_mm_s,
    compute_run_up_mm,
)
from acquisition.plan.sweep_lines import PRELOAD_MM, SweepLine, split_into_sweeps
from acquisition.scan.fly.clock import MAX_UNCERTAINTY_MM
from acquisition.scan.fly.sweep import SweepSegment, run_sweep
from acquisition.scan.fly.trial import run_timing_trial, select_usable_clocks
from acquisition.scan.state import ScanState
from acquisition.scan.visits import Visits
from acquisition.utils.arrays import BoolArray, FloatArray
from drivers.station.messages import MAX_DELAY_S

_MAX_GRID_OFFSET_MM = 0.9  # Allows the next frame when the nearest one was dropped.
_MIN_CLEARANCE_MM = 5.0  # For the run-up, which takes 7 mm at full speed.
_MAX_UNCERTAIN_SWEEPS = 4  # In succession, before the speed is halved.

logger = logging.getLogger(__name__)


class TimingFault(StrEnum):
    """Why a sweep's valid frames get no labels. Each value completes the sentence "The CSI ..."."""

    INCONSISTENT = "gives no sweep duration, or one that differs from earlier sweeps"
    UNCERTAIN = f"gives labels that are uncertain by over {MAX_UNCERTAINTY_MM} mm"


class FlyScanner:
    """The `Scanner` whose unit is a sweep. Its constructor runs the timing trial on a homed rig."""

    unit_name = "sweep"

    def __init__(self, rig: Rig, plan: Plan, log_event: EventLogger) -> None:
        self._sweeps = split_into_sweeps(plan.route, plan.testbed)
        self._rig, self.unit_count = rig, len(self._sweeps)
        self._failing_tables: set[int] = set()
        self._uncertain_sweep_count = 0
        capturer, wavelength_mm = rig.capturer, rig.testbed.wavelength_mm
        pitch_mm = plan.options["grid_mm"]
        axes = [(rig.tables.drivers[n].settings, line.axis) for n, line in self._sweeps[0].items()]
        acceleration_mm_s2 = min(settings.acceleration_mm_s2[axis] for settings, axis in axes)
        clearance_mm = check_run_up_clearance(rig, plan)
        speed_mm_s = min(
            *(settings.speed_mm_s[axis] for settings, axis in axes),
            math.sqrt(2 * acceleration_mm_s2 * clearance_mm),
            compute_max_sweep_speed_mm_s(pitch_mm, wavelength_mm, capturer.frame_interval_s),
        )
        run_up_mm = min(
            compute_run_up_mm(speed_mm_s, acceleration_mm_s2, wavelength_mm), clearance_mm
        )
        wait_s = capturer.settle_s + rig.testbed.station.latency_s + capturer.frame_interval_s
        self._kinematics = SweepKinematics(
            pitch_mm, speed_mm_s, acceleration_mm_s2, run_up_mm, wait_s
        )
        self._select_speed(
            speed_mm_s,
            f"The feed delivers {1 / capturer.frame_interval_s:.3g} frames a second",
            log_event,
        )

    def select_units(self, missing: BoolArray) -> list[int]:
        """Return the sweeps that are faster than stopping at their missing points."""
        return [
            n for n, lines in enumerate(self._sweeps) if self._is_worth_sweeping(lines, missing)
        ]

    def find_remaining_rows(self, missing: BoolArray) -> BoolArray:
        """Return the missing rows that no further sweep will measure."""
        remaining = missing.copy()
        for number in self.select_units(missing):
            for line in self._sweeps[number].values():
                remaining[line.rows] = False
        return remaining

    def measure_unit(self, state: ScanState, number: int) -> None:
        """Run a sweep, and repeat it once if it fails for a table whose previous sweep did not."""
        if self._uncertain_sweep_count >= _MAX_UNCERTAIN_SWEEPS:
            try:
                self._select_speed(
                    self._kinematics.speed_mm_s / 2,
                    "The labels have become too uncertain",
                    state.log_event,
                )
            except FlyScanUnsupportedError as error:
                self._sweeps = []
                log_step_scan_fallback(error)
        for _ in range(2):
            current_mm = {n: np.array(d.position_mm) for n, d in self._rig.tables.drivers.items()}
            lines = self._find_incomplete_lines(number, current_mm, state)
            failed_before = self._failing_tables
            if not self._is_worth_sweeping(lines, state.missing):
                return
            run_up_mm = self._kinematics.run_up_mm
            ends_mm = {table: line.get_endpoints_mm(run_up_mm)[1] for table, line in lines.items()}
            next_lines = self._find_incomplete_lines(number + 1, ends_mm, state)
            with self._run_sweep(lines, next_lines) as segments:
                results = {
                    n: self._label_frames(n, lines[n], segment, state)
                    for n, segment in segments.items()
                }
                batches = {
                    n: result for n, result in results.items() if isinstance(result, SampleBatch)
                }
                if any(len(samples.rows) for samples in batches.values()):
                    state.add_samples(list(batches.values()), self._build_visits(lines, batches))
            rejected = {table: results[table] for table in results.keys() - batches.keys()}
            self._failing_tables = self._failing_tables - results.keys() | rejected.keys()
            self._uncertain_sweep_count = (
                self._uncertain_sweep_count + 1 if TimingFault.UNCERTAIN in rejected.values() else 0
            )
            for table in rejected.keys() - failed_before:
                detail = f"The CSI {rejected[table]}."
                state.log_event(EventKind.SWEEP_REJECTED, detail, sweep=number, table=table)
            if rejected.keys() <= failed_before:
                return

    def _select_speed(self, speed_mm_s: float, cause: str, log_event: EventLogger) -> None:
        """Halve the speed until the timing trial passes. `cause` says what limits it at first."""
        lines = self._sweeps[0]
        longest = max(lines.values(), key=lambda line: line.length_mm)
        while True:
            # GRBL is given whole millimetres a minute.
            kinematics = replace(
                self._kinematics, speed_mm_s=max(math.floor(60 * speed_mm_s + 1e-6), 1) / 60
            )
            too_long = kinematics.compute_sweep_duration_s(longest.length_mm) > 0.9 * MAX_DELAY_S
            if too_long or not kinematics.is_faster_than_stepping(
                longest.length_mm, len(longest.rows)
            ):
                reason = "a row would take an hour" if too_long else "a step scan is faster"
                raise FlyScanUnsupportedError(
                    f"{cause}, which leaves sweeps of {speed_mm_s:.3g} mm/s at most, and {reason}. "
                    "Scan without --fly."
                )
            trials = run_timing_trial(self._rig, lines, kinematics.speed_mm_s, kinematics.run_up_mm)
            clocks = select_usable_clocks(trials)
            if len(clocks) == len(lines):
                break
            table, speed_mm_s = min(lines.keys() - clocks), speed_mm_s / 2
            cause = f"Table {table}'s " + (
                f"CSI is too noisy, or its mast too flexible, for {MAX_UNCERTAINTY_MM} mm labels"
                if trials[table]
                else "frames are too often dropped or discontinuous"
            )
        self._kinematics, self._clocks, self._uncertain_sweep_count = kinematics, clocks, 0
        if longest.length_mm > self._rig.testbed.wavelength_mm:
            # The trial's line is too short to estimate the clock rate for a whole sweep.
            with self._run_sweep(lines, {}) as segments:
                for table, segment in segments.items():
                    clocks[table].estimate_times(segment)
        for table, clock in clocks.items():
            log_event(
                EventKind.SWEEP_TIMED, f"Table {table} at {kinematics.speed_mm_s:.1f} mm/s: {clock}"
            )
        logger.info("Sweeping at %.1f mm/s.", kinematics.speed_mm_s)

    def _run_sweep(
        self, lines: Mapping[int, SweepLine], next_lines: Mapping[int, SweepLine]
    ) -> AbstractContextManager[dict[int, SweepSegment]]:
        run_up_mm = self._kinematics.run_up_mm
        return run_sweep(
            self._rig,
            {table: line.get_endpoints_mm(run_up_mm) for table, line in lines.items()},
            self._kinematics.speed_mm_s,
            max(self._clocks[table].slowest_rate for table in lines),
            {table: line.get_endpoints_mm(run_up_mm)[0] for table, line in next_lines.items()},
        )

    def _build_visits(
        self, lines: Mapping[int, SweepLine], batches: Mapping[int, SampleBatch]
    ) -> Visits:
        """Form one visit from the Nth points of all tables, which start together at one speed."""
        tables, count = self._rig.tables, max(len(line.rows) for line in lines.values())
        rows = np.full((count, len(tables.numbers)), -1)
        position_mm = np.repeat(tables.get_labels_mm()[None, :, :2], count, axis=0)
        csi = np.zeros((*rows.shape, *self._rig.testbed.frame_shape[1:]), np.complex64)
        for number, line in lines.items():
            index = tables.numbers.index(number)
            points_mm = line.points_mm.take(range(count), axis=0, mode="clip")
            position_mm[:, index] = tables.configs[number].to_room(points_mm)
            if samples := batches.get(number):
                cells = np.flatnonzero(np.isin(line.rows, samples.rows)), index
                rows[cells], csi[cells] = samples.rows, samples.csi
                position_mm[cells] = samples.position_mm[:, :2]
        return Visits.from_csi(rows, position_mm, csi, swept=True)

    def _find_incomplete_lines(
        self, number: int, from_mm: Mapping[int, FloatArray], state: ScanState
    ) -> dict[int, SweepLine]:
        """Return a sweep's lines with missing samples, each from its end nearer to `from_mm`."""
        lines = self._sweeps[number] if number < len(self._sweeps) else {}
        return {
            table: line.orient_from(from_mm[table])
            for table, line in lines.items()
            if table in from_mm and state.missing[line.rows].any()
        }

    def _is_worth_sweeping(self, lines: Mapping[int, SweepLine], missing: BoolArray) -> bool:
        return any(
            self._kinematics.is_faster_than_stepping(line.length_mm, int(missing[line.rows].sum()))
            for line in lines.values()
        )

    def _label_frames(
        self, table: int, line: SweepLine, segment: SweepSegment, state: ScanState
    ) -> SampleBatch | FrameFault | TimingFault:
        """Return the frame nearest to each missing point, or the fault that rejects the sweep."""
        if segment.fault:
            return segment.fault
        frame_buffer, times_s = self._rig.frame_buffer, self._rig.frame_buffer.times_s
        ends_s, uncertainty_mm = self._clocks[table].estimate_times(segment)
        if uncertainty_mm == math.inf:
            return TimingFault.INCONSISTENT
        if uncertainty_mm > MAX_UNCERTAINTY_MM:
            return TimingFault.UNCERTAIN
        distances_mm = segment.compute_distances_mm(times_s, ends_s)
        expected_mm = segment.project_mm(self._rig.testbed.tables[table].to_room(line.points_mm))
        frames = np.rint(np.interp(expected_mm, distances_mm, range(len(times_s)))).astype(np.intp)
        if frame_buffer.get_discontinuities(segment.user)[frames[0] : frames[-1] + 1].any():
            return FrameFault.DISCONTINUOUS
        selected = np.abs(distances_mm[frames] - expected_mm) < min(
            _MAX_GRID_OFFSET_MM, self._kinematics.pitch_mm / 2
        )
        selected &= state.missing[line.rows] & frame_buffer.contiguous[frames]
        frames = frames[selected]
        return SampleBatch(
            rows=line.rows[selected],
            csi=frame_buffer.read_csi(segment.user, frames.tolist()),
            position_mm=segment.compute_positions_mm(distances_mm[frames]),
            time_s=time.time() + times_s[frames] - times_s[-1],
            frame=np.array(frame_buffer.frame_numbers)[frames],
            uncertainty_mm=uncertainty_mm,
        )


def check_run_up_clearance(rig: Rig, plan: Plan) -> float:
    """Return the travel in mm that all tables have beyond both ends of their lines."""
    clearances_mm = {}
    for table, line in split_into_sweeps(plan.route, plan.testbed)[0].items():
        low, high = rig.tables.get_travel_limits_mm(table)[:, line.axis]
        along_mm: FloatArray = line.points_mm[:, line.axis]
        clearances_mm[table] = float(min(along_mm.min() - low, high - along_mm.max()))
    table = min(clearances_mm, key=clearances_mm.__getitem__)
    if clearances_mm[table] < _MIN_CLEARANCE_MM:
        raise FlyScanUnsupportedError(
            f"Table {table} has {clearances_mm[table]:.1f} mm for its run-up, and a sweep needs "
            f"{_MIN_CLEARANCE_MM:g} at each end. Raise its margin_mm, or scan without --fly."
        )
    return clearances_mm[table] - PRELOAD_MM - 0.01


def log_step_scan_fallback(error: FlyScanUnsupportedError) -> None:
    logger.warning("%s. Continuing as a step scan.", str(error).split(". ")[0])
