"""Runs the preflight's steps in order."""

import logging
from dataclasses import dataclass, field
from typing import Any

from acquisition.csi import apply_correction
from acquisition.dataset import EventKind
from acquisition.hardware.rig import Rig
from acquisition.plan.cost import TYPICAL_SETTLE_S
from acquisition.scan.preflight.mechanics import Backlash, locate_origins, measure_backlash
from acquisition.scan.preflight.orientation import Orientation, check_orientation
from acquisition.scan.preflight.settling import measure_settling
from acquisition.scan.preflight.wiring import check_format, check_wiring
from acquisition.scan.retries import RetryHandler
from acquisition.utils.arrays import ComplexArray

_SKIPPED_CHECKS = "A replay: only empty frames are rejected. No test of wiring, settling or phases."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreflightResult:
    """`reference` is the (tables, antennas, subcarriers) CSI at the tables' start positions.

    All fields are empty for a source that does not follow the tables.
    """

    reference: ComplexArray | None = None
    backlash: dict[int, Backlash] = field(default_factory=dict)
    orientation: dict[int, Orientation] = field(default_factory=dict)

    def to_provenance(self) -> dict[str, Any]:
        return {
            str(number): {**backlash.to_json(), "orientation": self.orientation[number]}
            for number, backlash in self.backlash.items()
        }


def run_preflight(rig: Rig, retries: RetryHandler, resumed: bool = False) -> PreflightResult:
    """Home and test the rig. A resume keeps the orientation test of its first run."""
    logger.info("Homing, and checking the rig.")
    if not rig.capturer.capabilities.follows_tables:
        rig.capturer.settle_s = max(rig.testbed.settle_s, TYPICAL_SETTLE_S)
        retries.log_event(EventKind.CHECKS_SKIPPED, _SKIPPED_CHECKS)
        return PreflightResult()
    # Before any move, since only this CSI marks the origin of a table without switches.
    origin_csi = retries.run_after_homing(_capture_reference)
    retries.run_after_homing(check_wiring)
    retries.run_after_homing(measure_settling)
    backlash = retries.run_after_homing(measure_backlash)
    orientation = {} if resumed else retries.run_after_homing(check_orientation)
    retries.run_after_homing(lambda rig: locate_origins(rig, origin_csi, recent=True))
    return PreflightResult(retries.run_after_homing(_capture_reference), backlash, orientation)


def _capture_reference(rig: Rig) -> ComplexArray:
    capture = rig.capture_at(rig.tables.get_start_positions_mm())
    check_format(rig.testbed, capture.frames[-1].csi)
    rig.capturer.require_valid(capture.faults)
    return apply_correction(capture.average_csi(), ~capture.silent)
