"""The scan loop: measure the missing samples with retries, audit them, and repeat."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from acquisition.dataset import EventKind
from acquisition.hardware.rig import Rig
from acquisition.progress import Progress
from acquisition.scan.audit.auditor import Auditor
from acquisition.scan.retries import RetryHandler
from acquisition.scan.state import ScanState
from acquisition.scan.step import StepScanner
from acquisition.utils.arrays import BoolArray
from drivers.errors import HardwareError

# Passes in which no audit invalidates a row. The last is a step scan, even in a fly scan, and
# samples that are still missing after it stay invalid.
_MAX_CLEAN_PASSES = 3
_MAX_PASSES = 20  # Bounds a scan whose audits keep invalidating rows without failing in succession.

logger = logging.getLogger(__name__)


class Scanner(Protocol):
    """Measures a route in numbered units: stops in a step scan, and sweeps in a fly scan."""

    unit_name: str
    unit_count: int

    def select_units(self, missing: BoolArray) -> list[int]:
        """Return the units to measure, given a (rows,) mask of the missing samples."""

    def find_remaining_rows(self, missing: BoolArray) -> BoolArray:
        """Return the missing rows that this scanner leaves to the next one."""

    def measure_unit(self, state: ScanState, number: int) -> None:
        """Add a unit's valid samples to `state`. It is safe to repeat after a failure."""


@dataclass(frozen=True)
class ScanLoop:
    rig: Rig
    state: ScanState
    auditor: Auditor
    retries: RetryHandler
    progress: Progress

    def run_to_completion(self, fly_scanner: Scanner | None) -> None:
        try:
            if self.auditor.is_due:
                self.retries.run_with_retries(self.auditor.run_audit)
            self._run_passes(fly_scanner)
            self.retries.run_with_retries(self.rig.tables.park_switchless_tables)
        except (HardwareError, KeyboardInterrupt) as error:
            self.state.log_event(EventKind.INTERRUPTED, str(error) or "Ctrl-C")
            raise
        if invalid_count := int(self.state.missing.sum()):
            logger.warning("%d samples are left invalid. See `acquire info`.", invalid_count)
        self.state.log_event(EventKind.FINISHED, invalid=invalid_count)

    def _run_passes(self, fly_scanner: Scanner | None) -> None:
        """Each pass measures the missing rows, and its audit may make more rows missing."""
        state, step_scanner, clean_passes = self.state, StepScanner(self.rig, self.state.route), 0
        for _ in range(_MAX_PASSES):
            if not state.missing.any() or clean_passes == _MAX_CLEAN_PASSES:
                break
            invalidation_count, rows = state.invalidation_count, state.missing
            is_last_pass = clean_passes == _MAX_CLEAN_PASSES - 1
            for scanner in (None if is_last_pass else fly_scanner, step_scanner):
                if scanner:
                    self._measure_units(scanner, scanner.select_units(rows))
                    rows = scanner.find_remaining_rows(state.missing)
            self.retries.run_with_retries(self.auditor.run_audit)
            clean_passes += state.invalidation_count == invalidation_count

    def _measure_units(self, scanner: Scanner, numbers: list[int]) -> None:
        if not numbers:
            return
        title, total = f"{scanner.unit_name.title()}s", scanner.unit_count
        with self.progress(title, total, total - len(numbers)) as advance:
            for number in numbers:
                action = partial(self._audit_and_measure, scanner, number)
                self.retries.run_with_retries(action, **{scanner.unit_name: number})
                advance(1)

    def _audit_and_measure(self, scanner: Scanner, number: int) -> None:
        if self.auditor.is_due:
            self.auditor.run_audit()
        scanner.measure_unit(self.state, number)
