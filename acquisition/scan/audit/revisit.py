"""Verifying unaudited samples by measuring some of them again, from freshly homed tables.

A revisit shows whether a sample's label is right, whether the room was the same, and which phases
the receivers had. Two revisits that agree verify the samples between them, unless the channel is
discontinuous there. Between two that disagree, bisection finds the sample where the change began.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from acquisition.csi import (
    PHASE_TOLERANCE_RAD,
    FrameStatistics,
    PhaseEstimate,
    apply_correction,
    average_subbands,
    compute_csi_distance,
    estimate_phases,
    estimate_signal_and_noise,
    fill_unusable,
)
from acquisition.hardware.capture import Capture
from acquisition.hardware.rig import MIN_SLIP_MM, Displacement, Rig
from acquisition.scan.audit.reference import ReceiverState
from acquisition.scan.state import ScanState
from acquisition.scan.visits import select_nearest
from acquisition.utils.arrays import BoolArray, ComplexArray, IndexArray

_MIN_SWEPT_SLIP_MM = 0.35  # Such labels are off by up to 0.3 mm without any slip.
# The fraction of power that a move changes, per (k x distance)^2. KU Leuven's ULA has 0.19.
_MAX_SENSITIVITY = 0.15
_RECENT_VISITS = 64  # Two steps lost in each of these moves add up to millimetres.
_MAX_SEGMENT_STOPS = 1024  # Each segment has a revisit, for a drift that reverses. 7 minutes.
_MAX_PHASE_CHANGES = 120  # Of one receiver in one audit: half a turn of drift.
# A receiver that is known to drift needs no proof of change, so it is tracked more closely. The
# factors keep an antenna with 13 dB of SNR within 5 degrees in simulation.
_DRIFT_TOLERANCE_FACTOR, _DRIFT_ERROR_FACTOR = 0.5, 0.25
_SUBBAND_COUNT = 30  # Bounds the memory. `estimate_phases` needs over ten to estimate the noise.
_SHARED_FRACTION = 0.7  # Of the limit: a gradual slip may be smaller at the adjacent sample.
_FRAME_COUNT = 8  # Averaged, so that the stored frame's noise dominates the comparison.


@dataclass(frozen=True)
class _Revisit:
    """`stored` is raw and `measured` calibrated: (tables, antennas, subbands), 0 without data."""

    index: int
    stored: ComplexArray
    measured: ComplexArray
    room_changed: bool


@dataclass
class RevisitResult:
    """Dictionaries and sets are by table number, and arrays by visit.

    `correction_index` points into `corrections`, and is -1 for a visit to retake.
    `phase_changes` holds the first row of each change and its antennas. `newest_displacements`
    locates each table's newest sample.
    """

    correction_index: IndexArray
    unusable: BoolArray  # (visits, antennas)
    missed_correction: ComplexArray  # (antennas,): phases below the reference's resolution.
    corrections: list[ComplexArray] = field(default_factory=list)
    phase_changes: list[tuple[int, BoolArray]] = field(default_factory=list)
    slipped: dict[int, str] = field(default_factory=dict)
    unmeasured: set[int] = field(default_factory=set)
    newest_displacements: dict[int, Displacement] = field(default_factory=dict)


class Revisitor:
    """One pass over the pending visits, with the receivers in a known state."""

    def __init__(self, rig: Rig, state: ScanState, receivers: ReceiverState) -> None:
        self._rig, self._state, self._visits = rig, state, state.get_pending_visits()
        self._correction, self._latest = receivers.correction, receivers.latest
        self._limit_rad = receivers.limit_rad  # Smaller changes were undetectable so far.
        self._numbers, self._dead = np.array(rig.tables.numbers), receivers.dead
        self._unstable, self._drifting = np.zeros_like(receivers.dead), receivers.drifting
        self._has_rows: BoolArray = self._visits.rows.max(axis=1) >= 0
        self._revisits: dict[int, _Revisit] = {}
        self._outliers: list[int] = []
        per_table = [np.flatnonzero(rows >= 0) for rows in self._visits.rows.T]
        self._indices_by_table = {
            table: indices for table, indices in enumerate(per_table) if len(indices)
        }
        self._result = RevisitResult(
            np.zeros(len(self._visits), np.intp),
            self._visits.silent.copy(),
            np.ones_like(receivers.latest[0]),
        )
        self._result.unmeasured = {
            int(self._numbers[t]) for t in self._indices_by_table if not receivers.calibrated[t]
        }

    def run_revisits(self) -> RevisitResult:
        """Measure the selected visits again, and assign every pending visit its correction."""
        indices, drifting_count = self._select_visits(), -1
        # The visits before a drift was detected are tested again, mostly from cached revisits.
        while self._drifting.sum() > drifting_count:
            drifting_count = self._drifting.sum()
            self._assign_corrections(indices[::-1])
        self._mark_unverified_antennas()
        self._result.correction_index[self._outliers] = -1
        return self._result

    def _assign_corrections(self, queue: list[int]) -> None:
        """Revisit in order, from the end of `queue`, and bisect wherever two revisits disagree."""
        previous: _Revisit | None = None
        correction = self._get_stored_correction(
            min(indices[0] for indices in self._indices_by_table.values())
        )
        result = self._result
        result.corrections, result.phase_changes = [correction], []
        self._unstable[:] = False
        while queue:
            revisit = self._measure_visit(queue[-1])
            matches = revisit.room_changed or self._matches_correction(revisit, correction)
            start = previous.index + 1 if previous else 0
            differs = previous and (not matches or revisit.room_changed != previous.room_changed)
            between = start + np.flatnonzero(self._has_rows[start : revisit.index])
            if differs and len(between):
                queue.append(int(between[len(between) // 2]))
                continue
            if not matches:
                correction = self._update_correction(revisit, correction)
            if not revisit.room_changed:
                limit_rad = self._estimate_phases(revisit, correction).limit_rad
                self._limit_rad = np.minimum(self._limit_rad, limit_rad)
            index = -1 if revisit.room_changed else len(result.corrections) - 1
            result.correction_index[start:] = index
            previous = revisit
            queue.pop()

    def _select_visits(self) -> list[int]:
        """Select the visits to measure again, measure them along a short path, and return them."""
        visits, has_rows = self._visits, self._has_rows
        # While an antenna is silent its phase is unknown, so both sides of that are revisited.
        toggles = np.flatnonzero(np.diff(visits.silent & ~self._dead, axis=0).any(axis=1))
        ends = [indices[[0, -1]] for indices in self._indices_by_table.values()]
        required = np.concatenate([*ends, toggles, toggles + 1])
        periodic = np.flatnonzero(~visits.swept)[_MAX_SEGMENT_STOPS::_MAX_SEGMENT_STOPS]
        segments = np.split(np.arange(len(visits)), np.union1d(self._find_gaps(), periodic))
        candidates = [c[has_rows[c]] for c in (*required[:, None], *segments) if has_rows[c].any()]
        farthest = set()
        for table, indices in self._indices_by_table.items():
            candidates += self._find_discontinuities(table, ~visits.silent.max(axis=0))
            recent_mm = visits.position_mm[recent := indices[-_RECENT_VISITS:], table]
            if not visits.swept[recent].any():
                farthest.add(int(recent[np.hypot(*(recent_mm - recent_mm[-1]).T).round().argmax()]))
        longest = max(self._indices_by_table, key=lambda table: len(self._indices_by_table[table]))
        config = self._rig.testbed.tables[self._numbers[longest]]
        position_mm = config.to_table(visits.position_mm[:, longest])
        selected = select_nearest([*candidates, *np.array([*farthest], int)[:, None]], position_mm)
        path = min(
            (selected, *(sorted(selected, key=axis_mm.item) for axis_mm in position_mm.T.round())),
            key=lambda order: np.abs(np.diff(position_mm[order], axis=0)).max(axis=1).sum(),
        )
        # Steps lost in every move cancel on the way back along a serpentine, and recur in a
        # revisit that makes as many moves. So a distant visit is reached in few moves.
        for index in (*farthest.difference(path[: _RECENT_VISITS // 4]), *path):
            self._measure_visit(index)
        return selected

    def _find_gaps(self) -> IndexArray:
        visits, wavelength_mm = self._visits, self._rig.testbed.wavelength_mm
        return np.flatnonzero(visits.find_gaps(visits.position_mm[0], wavelength_mm))

    def _find_discontinuities(
        self, table: int, antennas: BoolArray, end: int | None = None
    ) -> list[IndexArray]:
        testbed = self._rig.testbed
        return self._visits.find_discontinuities(
            table,
            testbed.tables[self._numbers[table]],
            self._state.route.target_mm,
            testbed.wavelength_mm,
            antennas=antennas,
            end=end,
        )

    def _measure_visit(self, index: int) -> _Revisit:
        if index in self._revisits:
            return self._revisits[index]
        rig, result, rows = self._rig, self._result, self._visits.rows[index]
        present = (rows >= 0) & ~np.isin(self._numbers, [*result.slipped, *result.unmeasured])
        stored = self._state.read_csi(rows)
        measured = np.zeros_like(stored)
        room_changed = False
        if present.any():
            capture = rig.capture_at(
                rig.tables.to_table(self._visits.position_mm[index]), 2, _FRAME_COUNT
            )
            result.unmeasured.update(self._numbers[present & ~capture.valid].tolist())
            present &= capture.valid
            measured = capture.average_csi() * present[:, None, None]
            self._unmark_fades(index, stored * present[:, None, None], measured)
            usable = ~(self._visits.silent[index] | capture.silent | self._dead)
            measured = apply_correction(measured, self._correction * usable)
            stored = apply_correction(stored, np.outer(present, usable))
            estimate = estimate_phases(measured, stored)
            differs = estimate.room_change > rig.capturer.room_change_limits
            # If only a minority of the users differ, their tables have moved.
            room_changed = bool(differs.any() and 2 * differs.sum() >= present.sum())
            if not room_changed and present.any():
                self._check_positions(index, present, capture, differs, (stored, measured))
        stored, measured = (average_subbands(csi, _SUBBAND_COUNT) for csi in (stored, measured))
        self._revisits[index] = _Revisit(index, stored, measured, room_changed)
        return self._revisits[index]

    def _check_positions(
        self,
        index: int,
        present: BoolArray,
        capture: Capture,
        differs: BoolArray,
        csi: tuple[ComplexArray, ComplexArray],
    ) -> None:
        """Locate each sample by the CSI gradient, unless it matches to within its noise."""
        rig, result, (stored, measured) = self._rig, self._result, csi
        row, correction = int(self._visits.rows[index].max()), self._get_stored_correction(index)
        distance, error = compute_csi_distance(
            FrameStatistics.from_csi(apply_correction(stored, correction)),
            FrameStatistics.from_csi(measured),
        )
        wavenumber = 2 * np.pi / rig.testbed.wavelength_mm
        sensitivity = np.minimum(
            rig.capturer.validator.sensitivity, _MAX_SENSITIVITY * wavenumber**2
        )
        newest = [
            table for table, indices in self._indices_by_table.items() if indices[-1] == index
        ]
        swept = self._visits.swept[index : index + 2].any()
        min_slip_mm = _MIN_SWEPT_SLIP_MM if swept else MIN_SLIP_MM
        if not newest and (distance + 2 * error < sensitivity * MIN_SLIP_MM**2)[present].all():
            return
        earlier = dict(zip(self._numbers[present].tolist(), stored[present], strict=True))
        positions_mm = rig.tables.to_table(self._visits.position_mm[index])
        displacements = rig.measure_displacements(positions_mm, earlier, capture, _FRAME_COUNT)
        for table in np.flatnonzero(present).tolist():
            number, stop = int(self._numbers[table]), self._state.route.stop[row]
            if not (displacement := displacements.get(number)):
                result.unmeasured.add(number)
                continue
            limit_mm = max(displacement.limit_mm, min_slip_mm)
            if differs[table] or displacement.distance_mm > limit_mm:
                if differs[table] or self._is_shared_by_neighbour(
                    index, table, displacement, limit_mm
                ):
                    result.slipped[number] = (
                        f"By radio its sample at stop {stop} is "
                        f"{displacement.distance_mm:.2f} mm off."
                    )
                else:
                    self._outliers.append(index)
            if table in newest:
                result.newest_displacements[number] = displacement

    def _is_shared_by_neighbour(
        self, index: int, table: int, displacement: Displacement, limit_mm: float
    ) -> bool:
        """Return whether an adjacent sample is off too, as after a slip and not by chance."""
        indices, number = self._indices_by_table[table], int(self._numbers[table])
        rank = int(indices.searchsorted(index))
        for adjacent in (
            *indices[rank + 1 : rank + 2],
            *indices[max(rank - 1, 0) : rank],
        ):
            positions_mm = self._rig.tables.to_table(self._visits.position_mm[adjacent])
            earlier = {number: self._state.read_csi(self._visits.rows[adjacent, table])}
            other = self._rig.measure_displacements(positions_mm, earlier, None, _FRAME_COUNT).get(
                number
            )
            threshold_mm2 = _SHARED_FRACTION * limit_mm * displacement.distance_mm
            if not other or other.offset_mm @ displacement.offset_mm > threshold_mm2:
                return True
        return len(indices) == 1

    def _get_stored_correction(self, index: int) -> ComplexArray:
        """Return a visit's provisional correction, with a phase for the antennas that it masks."""
        stored = self._state.get_correction(int(self._visits.rows[index].max()))
        present = self._state.correction
        return present if np.array_equal(stored, present * (stored != 0)) else fill_unusable(stored)

    def _unmark_fades(self, index: int, stored: ComplexArray, measured: ComplexArray) -> None:
        """An antenna that is as weak in the revisit was in a fade, and did not fail."""
        (signal, noise), (signal_now, _) = np.sum(
            [estimate_signal_and_noise(stored), estimate_signal_and_noise(measured)], axis=2
        )
        faded = self._visits.silent[index] & ~self._dead & (signal_now < 4 * (signal + noise))
        for antenna in np.flatnonzero(faded):
            silent = self._visits.silent[index:, antenna]
            if index == 0 or not self._visits.silent[index - 1, antenna]:
                self._result.unusable[index:, antenna] &= ~np.logical_and.accumulate(silent)

    def _estimate_phases(self, revisit: _Revisit, correction: ComplexArray) -> PhaseEstimate:
        stored = apply_correction(revisit.stored, correction * ~self._unstable)
        measured = apply_correction(revisit.measured, self._result.missed_correction)
        estimate = estimate_phases(measured, stored)

        return replace(
            estimate,
            standard_error_rad=estimate.standard_error_rad * _DRIFT_ERROR_FACTOR**self._drifting,
            tolerance_rad=PHASE_TOLERANCE_RAD * _DRIFT_TOLERANCE_FACTOR**self._drifting,
        )

    def _matches_correction(self, revisit: _Revisit, correction: ComplexArray) -> bool:
        estimate = self._estimate_phases(revisit, correction)
        return estimate.is_negligible(self._rig.capturer.capabilities.stable_phase)

    def _update_correction(self, revisit: _Revisit, correction: ComplexArray) -> ComplexArray:
        result, estimate = self._result, self._estimate_phases(revisit, correction)
        changed = estimate.find_changed_receivers()
        # Such a change came after this sample, whose correction is the previous audit's.
        if (missed := changed & (np.abs(estimate.receiver_rad) < self._limit_rad)).any():
            rotation = np.exp(-1j * estimate.receiver_rad * missed).astype(np.complex64)
            result.missed_correction *= rotation
            self._latest = self._latest * rotation
            if self._matches_correction(revisit, correction):
                return correction
            estimate = self._estimate_phases(revisit, correction)
        route = self._state.route
        stop = route.get_stop(int(route.stop[self._visits.rows[revisit.index].max()]))
        result.phase_changes.append((int(stop.rows.min()), estimate.find_changed_receivers()))
        self._drifting = self._drifting | estimate.find_drifting_receivers()
        change_counts = np.sum([changed for _, changed in result.phase_changes], axis=0)
        self._unstable = change_counts > _MAX_PHASE_CHANGES
        if self._matches_correction(revisit, self._latest):
            correction = self._latest
        else:
            correction = estimate.update_correction(correction)
        result.corrections.append(correction)
        return correction

    def _mark_unverified_antennas(self) -> None:
        """No revisit shows a dead receiver's earlier phase, so any sign of a change marks it."""
        result, silent = self._result, self._visits.silent
        result.unusable[:, self._unstable] = True
        if not self._dead.any():
            return
        onset = np.where(silent.any(axis=0), silent.argmax(axis=0), 0)
        if (changed := result.correction_index > 0).any():
            onset = np.minimum(onset, changed.argmax())
        for end in np.unique(onset[self._dead & (onset > 0)]).tolist():
            working = ~silent[:end].max(axis=0)
            discontinuities = [
                each
                for t in self._indices_by_table
                for each in self._find_discontinuities(t, working, end)
            ]
            # A step between two rows shows along all of the later one, so it has no position.
            starts = [each[0] if len(each) == 1 else 0 for each in discontinuities]
            onset[onset == end] = min([end, *self._find_gaps(), *starts])
        result.unusable |= (np.arange(len(silent))[:, None] >= onset) & self._dead
