"""Phase calibration against the reference CSI, which is measured at the tables' start."""

import logging
from dataclasses import dataclass

import numpy as np

from acquisition.csi import (
    PhaseEstimate,
    apply_correction,
    estimate_phases,
    find_gain_changes,
)
from acquisition.dataset import EventKind
from acquisition.errors import UnrecoverableError
from acquisition.hardware.capture import Capture
from acquisition.hardware.rig import Displacement, Rig
from acquisition.scan.preflight.mechanics import locate_origins
from acquisition.scan.state import ScanState
from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray

_POLL_INTERVAL_S = 10.0
# How long the room may take to return to its reference, in multiples of the testbed's patience_s.
# Before any sample is audited, the reference itself may be what was disturbed.
_ROOM_TIMEOUT_FACTOR, _EARLY_ROOM_TIMEOUT_FACTOR = 5.0, 0.5
_ORIGIN_ERROR_ALLOWANCE = 0.04  # The `room_change` from a switchless table that is 5 mm off.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReceiverState:
    """`correction` is the best (tables, antennas) estimate, and `latest` the one to store.

    `latest` stays as it was while the estimate is within tolerance of it. `dead` marks antennas
    and `calibrated` tables. `origins` is where each table without switches was found.
    """

    correction: ComplexArray
    latest: ComplexArray
    dead: BoolArray
    calibrated: BoolArray
    origins: dict[int, Displacement]
    limit_rad: FloatArray  # The smallest detectable phase change of each receiver.
    drifting: BoolArray  # The antennas whose phase has changed by a small angle.


class ReferenceCalibrator:
    """`csi` is (tables, antennas, subcarriers) in epoch 0, and 0 on antennas that never worked."""

    def __init__(self, rig: Rig, state: ScanState, csi: ComplexArray, resumed: bool) -> None:
        self._rig, self._state, self._csi = rig, state, csi
        self._homing = np.array([rig.testbed.tables[n].homing for n in rig.tables.numbers])
        self._reference_replaced = False
        self._placed_by_hand = resumed  # Until the first measurement of this run.

    def measure_receivers(self) -> ReceiverState:
        """Move to the start positions, and distinguish receiver phase changes from the room's."""
        state, origins = self._state, {}
        capture, estimate, room_changed = self._wait_for_reference_match()
        if not self._homing.all():
            if not room_changed:
                origins = locate_origins(self._rig, self._csi)
                capture, estimate = self._compare_with_reference()
            elif state.has_audited_rows or not self._placed_by_hand:
                number = self._rig.tables.numbers[self._homing.argmin()]
                raise self._rig.tables.create_position_lost_error(
                    number, "does not match the reference CSI at its origin"
                )
        if room_changed and state.has_audited_rows:
            self._accept_room_change(estimate)
        # In a changed room no phase can be measured, so the receivers count as unchanged.
        correction, latest, dead = state.correction, state.correction, capture.silent
        csi = apply_correction(capture.average_csi(), capture.valid[:, None])
        if not room_changed:
            correction = estimate.update_correction(state.correction, all_users=True)
            if not estimate.is_negligible(self._rig.capturer.capabilities.stable_phase):
                latest = estimate.update_correction(state.correction)
            dead = dead | find_gain_changes(self._csi, csi, estimate.room_change.max())
        self._update_reference(apply_correction(csi, correction * ~dead), room_changed)
        self._placed_by_hand = False
        self._reference_replaced = room_changed
        # Until a sample is audited, or an antenna first works, any phase may stand for epoch 0.
        limit_rad = np.nan_to_num(estimate.limit_rad, posinf=0) * state.has_audited_rows
        drifting = estimate.find_drifting_receivers()
        return ReceiverState(correction, latest, dead, capture.valid, origins, limit_rad, drifting)

    def adopt_correction(self, missed_correction: ComplexArray) -> None:
        """Apply `missed_correction` to a reference that was just replaced in a changed room."""
        if self._reference_replaced:
            self._csi = apply_correction(self._csi, missed_correction)
            self._state.store_reference(self._csi)

    def _update_reference(self, calibrated: ComplexArray, room_changed: bool) -> None:
        """Fill in antennas that work for the first time, and replace a reference that is unused."""
        kept = self._csi.any(axis=2) & (self._state.has_audited_rows and not room_changed)
        if (replaced := np.asarray(~kept & (calibrated.any(axis=2) | room_changed))).any():
            self._csi = np.where(replaced[..., None], calibrated, self._csi)
            self._state.store_reference(self._csi)

    def _compare_with_reference(self) -> tuple[Capture, PhaseEstimate]:
        capture = self._rig.capture_at(self._rig.tables.get_start_positions_mm())
        if not capture.valid.any():
            self._rig.capturer.require_valid(capture.faults)
        correction = self._state.correction * np.outer(capture.valid, ~capture.silent)
        return capture, estimate_phases(
            self._csi, apply_correction(capture.average_csi(), correction)
        )

    def _wait_for_reference_match(self) -> tuple[Capture, PhaseEstimate, bool]:
        """Wait until the CSI matches the reference. Return the last capture, and if it differs."""
        capturer = self._rig.capturer
        factor = (
            _ROOM_TIMEOUT_FACTOR if self._state.has_audited_rows else _EARLY_ROOM_TIMEOUT_FACTOR
        )
        timeout_s, deadline_s = factor * self._rig.testbed.patience_s, None
        limits = capturer.room_change_limits + _ORIGIN_ERROR_ALLOWANCE * ~self._homing
        while True:
            capture, estimate = self._compare_with_reference()
            changed = bool((estimate.room_change > limits).any())
            if deadline_s is None and changed:
                deadline_s = capturer.elapsed_s + timeout_s
                message = f"{estimate.room_change.max():.0%} of the reference CSI has changed."
                logger.warning("%s Waiting up to %g s for it to match again.", message, timeout_s)
                self._state.log_event(EventKind.ROOM_DISTURBED, message)
            if not changed or capturer.elapsed_s >= (deadline_s or 0):
                return capture, estimate, changed
            capturer.read_frames(_POLL_INTERVAL_S, 1)

    def _accept_room_change(self, estimate: PhaseEstimate) -> None:
        if estimate.find_changed_receivers().any():
            raise UnrecoverableError(
                "The room and the receivers' phases have both changed, so neither can be measured "
                "against the other. Restore the room, or start a new scan."
            )
        message = f"{estimate.room_change.max():.0%} of the CSI differs from the earlier samples'."
        logger.warning("The room has changed permanently: %s", message)
        self._state.log_event(EventKind.ROOM_CHANGED, message)
