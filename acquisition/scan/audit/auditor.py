"""The audit: verifies the labels, the room and the receiver phases of the pending samples.

No controller reports lost steps. A table that has not been homed since it took its samples is
checked at its limit switches. Then the receivers are calibrated against the reference CSI, and
revisits verify the samples themselves.
"""

import logging
from collections import Counter

import numpy as np

from acquisition.csi import estimate_phases, format_antennas
from acquisition.dataset import EventKind
from acquisition.errors import UnrecoverableError
from acquisition.hardware.capture import Capture
from acquisition.hardware.rig import Displacement, Rig
from acquisition.scan.audit.reference import ReceiverState, ReferenceCalibrator
from acquisition.scan.audit.revisit import Revisitor, RevisitResult
from acquisition.scan.preflight.wiring import check_wiring
from acquisition.scan.state import ScanState
from acquisition.utils.arrays import BoolArray, ComplexArray

# The interval grows fourfold up to its maximum, so that a faulty table is detected early.
# An audit takes one to three minutes on the paper's grid. A fly scan's visits need more memory.
FIRST_INTERVAL_S, MAX_INTERVAL_S = 225.0, 3600.0
FIRST_FLY_INTERVAL_S, MAX_FLY_INTERVAL_S = 900.0, 1800.0
MAX_LABEL_ERROR_MM = 0.5  # The documented bound on an audited label.
_MAX_ISOLATED_VISITS = 200  # Their revisits take minutes, in which phases must be stable.
_MAX_DRIFT_RAD = np.radians(1.5)  # During an audit. It adds to the calibration's tolerance.
_MAX_ATTEMPTS, _RETRY_DELAY_S = 4, 10.0  # For an audit that a drift or a person disturbs.
_MAX_FAILURES = 4  # In succession. Then the fault is permanent, and retakes cannot succeed.
_MAX_LOGGED_CHANGES = 10

logger = logging.getLogger(__name__)


class Auditor:
    """`reference` is the CSI at the tables' start positions, in epoch 0.

    It is None if the source does not follow the tables; then only the switches are checked.
    `run_audit` can be repeated after a failure at any step, and keeps what it has verified.
    """

    def __init__(
        self, rig: Rig, state: ScanState, reference: ComplexArray | None, resumed: bool, fly: bool
    ) -> None:
        self._rig, self._tables, self._state = rig, rig.tables, state
        self._reference = (
            None if reference is None else ReferenceCalibrator(rig, state, reference, resumed)
        )
        self._not_rehomed: set[int] = set()  # Tables not homed since their pending samples.
        self._audit_details: dict[int, str] = {}  # By verified table, for its event.
        self._failure_counts: Counter[str] = Counter()
        self._interval_s, self._next_s = FIRST_FLY_INTERVAL_S if fly else FIRST_INTERVAL_S, -np.inf
        self._max_interval_s = MAX_FLY_INTERVAL_S if fly else MAX_INTERVAL_S
        if not resumed and reference is not None:  # The preflight has just measured it.
            self._schedule_next()

    @property
    def is_due(self) -> bool:
        capturer = self._rig.capturer
        overdue = (
            capturer.elapsed_s >= self._next_s
            or self._state.isolated_visit_count >= _MAX_ISOLATED_VISITS
        )
        return bool(
            overdue
            or capturer.restarted
            or self._tables.find_lost_tables()
            or self._tables.reopened
        )

    def run_audit(self) -> None:
        """Mark each pending sample as audited or invalid, and leave every table homed."""
        tables, state, capturer = self._tables, self._state, self._rig.capturer
        self._next_s, invalidation_count = -np.inf, state.invalidation_count
        self._not_rehomed -= set(tables.find_lost_tables())
        if self._reference is None:
            self._verify_at_switches()
            self._accept_without_radio()
            tables.reopened.clear()
        else:
            self._verify_by_radio(self._reference)
        for table in self._audit_details.keys() & state.find_pending_tables():
            del self._failure_counts[tables.drivers[table].link.name]
        for evidence in sorted(set(self._audit_details.values())):
            state.mark_audited(
                {table for table in self._audit_details if self._audit_details[table] == evidence},
                evidence,
            )
        self._audit_details, capturer.restarted = {}, False
        if state.invalidation_count > invalidation_count:
            self._interval_s = FIRST_INTERVAL_S
        self._schedule_next()

    def _schedule_next(self) -> None:
        self._not_rehomed = set(self._tables.numbers)
        # A dump is replayed by counting moves, so an audit's moves would shift its samples.
        elapsed_s = np.inf if self._reference is None else self._rig.capturer.elapsed_s
        self._next_s = elapsed_s + self._interval_s
        self._interval_s = min(4 * self._interval_s, self._max_interval_s)

    def _verify_by_radio(self, reference: ReferenceCalibrator) -> None:
        """Calibrate and revisit, and repeat that if the radio or the room changed meanwhile."""
        state, result = self._state, None
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            initial = None if self._tables.find_lost_tables() else self._capture_at_newest_visit()
            self._verify_at_switches()
            if self._tables.reopened:
                check_wiring(self._rig, sorted(self._tables.reopened))
                self._tables.reopened.clear()
            initial = initial or self._capture_at_newest_visit()
            receivers = reference.measure_receivers()
            self._verify_origins(receivers)
            if not initial or not state.find_pending_tables():
                result = None
                break
            result = Revisitor(self._rig, state, receivers).run_revisits()
            unstable = self._find_unstable_antennas(initial, receivers)
            if not (unstable.any() or result.unmeasured) or attempt == _MAX_ATTEMPTS:
                result.unusable |= unstable
                break
            self._rig.capturer.read_frames(_RETRY_DELAY_S, 1)
        latest = receivers.latest
        if result:
            reference.adopt_correction(result.missed_correction)
            latest = latest * result.missed_correction
            self._apply_revisit_result(result, receivers.dead)
        state.set_receivers(latest, receivers.dead)

    def _capture_at_newest_visit(self) -> Capture | None:
        if not self._state.find_pending_tables():
            return None
        return self._rig.capture_at(self._tables.to_table(self._state.get_newest_position_mm()))

    def _find_unstable_antennas(self, initial: Capture, receivers: ReceiverState) -> BoolArray:
        """Return the antennas that have changed since the audit's `initial` capture."""
        final = self._capture_at_newest_visit()
        assert final
        present = initial.valid & final.valid
        present &= np.isin(self._tables.numbers, list(self._state.find_pending_tables()))
        usable = np.outer(present, ~(initial.silent | final.silent))[..., None]
        estimate = estimate_phases(initial.average_csi() * usable, final.average_csi() * usable)
        capturer = self._rig.capturer
        user_changed = capturer.capabilities.stable_phase and estimate.find_changed_users().any()
        room_changed = (estimate.room_change > capturer.room_change_limits).any()
        if user_changed or room_changed or not present.any():
            return np.ones_like(receivers.dead)
        changed = estimate.find_changed_receivers(_MAX_DRIFT_RAD) | initial.silent | final.silent
        return np.asarray(changed & ~receivers.dead)

    def _apply_revisit_result(self, result: RevisitResult, dead: BoolArray) -> None:
        state = self._state
        for table, evidence in result.slipped.items():
            self._handle_lost_steps(table, evidence)
        for table in result.unmeasured:
            state.invalidate_table(table, "Its samples could not be measured again.")
        for table in self._find_unverified_tables():
            self._verify_newest_sample(table, result.newest_displacements.get(table))
        if not state.find_pending_tables():
            return
        for row, antennas in result.phase_changes[:_MAX_LOGGED_CHANGES]:
            subject = format_antennas(antennas) if antennas.any() else "a user's common phase"
            state.log_event(EventKind.PHASE_CHANGED, f"A new epoch begins for {subject}.", row=row)
        # A sample that lacks over half of the working antennas is invalidated and retaken.
        lost_fraction = result.unusable[:, ~dead].mean(axis=1)
        invalid = (result.correction_index < 0) | (lost_fraction > 0.5)
        index, unusable = result.correction_index.clip(0), result.unusable & ~invalid[:, None]
        state.calibrate_visits(result.corrections, index, unusable)
        state.invalidate_visits(invalid, "The CSI differed when it was measured again.")
        if invalid.mean() < 0.5:
            del self._failure_counts["The room"]
        else:
            self._count_failure(
                "The room", "Keep people and objects still, and check the base station's clock."
            )

    def _find_unverified_tables(self) -> set[int]:
        return self._state.find_pending_tables() - self._audit_details.keys()

    def _verify_at_switches(self) -> None:
        tables = self._tables
        homing = {table for table in self._find_unverified_tables() if tables.configs[table].homing}
        probed = sorted(filter(tables.can_probe_switches, homing & self._not_rehomed))
        self._not_rehomed -= homing
        for table, in_position in zip(probed, tables.probe_switches(probed), strict=True):
            if in_position:
                self._audit_details[table] = "At the switches."
            else:
                self._handle_lost_steps(table, "Its switches were not at their expected position.")
        tables.run_homing(homing | set(tables.find_lost_tables()))

    def _verify_origins(self, receivers: ReceiverState) -> None:
        """Verify each table without switches by its offset at the origin, before its correction."""
        for table, displacement in receivers.origins.items():
            if table in self._not_rehomed & self._find_unverified_tables():
                if displacement.in_position:
                    self._audit_details[table] = _describe_limit(displacement)
                else:
                    x, y = -displacement.offset_mm
                    self._handle_lost_steps(table, f"By radio it is ({x:.2f}, {y:.2f}) mm off.")

    def _verify_newest_sample(self, table: int, displacement: Displacement | None) -> None:
        """Verify a table that could not be checked at its switches or origin."""
        if not displacement:
            self._state.invalidate_table(table, "Its last stop could not be measured again.")
        elif not displacement.is_conclusive:
            self._handle_lost_steps(table, "The displacement of its last stop is inconclusive.")
        elif self._tables.can_probe_switches(table) and (
            displacement.distance_mm + 3 * displacement.error_mm > MAX_LABEL_ERROR_MM
        ):
            # After a retake, these samples can be verified at the switches.
            self._state.invalidate_table(table, "Its last stop is too noisy to confirm by radio.")
        else:
            self._audit_details[table] = _describe_limit(displacement)

    def _accept_without_radio(self) -> None:
        for table in self._find_unverified_tables():
            if table in self._not_rehomed:
                self._audit_details[table] = "Not checked: a replay without switches."
            else:
                self._state.invalidate_table(table, "A replay cannot be checked by radio.")

    def _handle_lost_steps(self, table: int, evidence: str) -> None:
        self._state.invalidate_table(table, evidence)
        logger.warning("Table %d lost steps. %s Its latest samples are retaken.", table, evidence)
        self._count_failure(
            self._tables.drivers[table].link.name,
            "Check its belts and switches, or lower its acceleration ($120, $121).",
        )

    def _count_failure(self, subject: str, remedy: str) -> None:
        self._failure_counts[subject] += 1
        if self._failure_counts[subject] >= _MAX_FAILURES:
            raise UnrecoverableError(f"{subject} failed {_MAX_FAILURES} audits in a row. {remedy}")


def _describe_limit(displacement: Displacement) -> str:
    return f"By radio, to {displacement.limit_mm:.2f} mm."
