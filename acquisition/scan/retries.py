"""Retries after hardware faults, with exponential backoff and a timeout."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from acquisition.dataset import EventKind, EventLogger
from acquisition.errors import RigError, UnrecoverableError
from acquisition.hardware.rig import Rig, wait_for_station
from drivers.errors import HardwareError
from drivers.grbl import AlarmError, protocol
from drivers.station.client import StationError

T = TypeVar("T")

_MAX_RIG_ERRORS = 3  # A RigError is permanent, unless a transient fault disturbed its measurement.
_MAX_ATTEMPTS = 30  # Even if progress restarts the timeout.
_MAX_BACKOFF_S = 10.0
_MIN_PROGRESS_S = 30.0  # The radio time in one attempt after which the timeout restarts.
_MIN_LIMIT_ALARM_INTERVAL_S = 600.0  # An earlier second alarm means a collision, not interference.

logger = logging.getLogger(__name__)


class RetryHandler:
    """Recovers the rig between attempts, for up to the testbed's `patience_s`."""

    def __init__(self, rig: Rig, log_event: EventLogger) -> None:
        self._rig, self.log_event = rig, log_event
        self._limit_alarm_times_s: dict[str, float] = {}

    def run_with_retries(self, action: Callable[[], T], **fields: int) -> T:
        """Run an idempotent action until it succeeds. `fields` are added to each fault's event."""
        failures: list[HardwareError] = []
        deadline = 0.0
        while True:
            started_s = self._rig.capturer.elapsed_s
            try:
                if failures:
                    self._recover_rig(failures)
                return action()
            except UnrecoverableError:
                raise
            except HardwareError as error:
                if self._rig.capturer.elapsed_s - started_s > _MIN_PROGRESS_S:
                    deadline = 0.0
                deadline = deadline or time.monotonic() + self._rig.testbed.patience_s
                failures.append(error)
                self._raise_if_unrecoverable(error)
                rig_error_count = sum(isinstance(failure, RigError) for failure in failures)
                if (
                    time.monotonic() > deadline
                    or len(failures) >= _MAX_ATTEMPTS
                    or rig_error_count >= _MAX_RIG_ERRORS
                ):
                    raise
                if [str(failure) for failure in failures].count(str(error)) == 1:
                    logger.warning("%s Retrying.", error)
                    self.log_event(EventKind.FAULT, str(error), **fields)

    def run_after_homing(self, action: Callable[[Rig], T]) -> T:
        """Run an action with retries, each after homing the tables that lost their position."""

        def home_and_run() -> T:
            self._rig.tables.run_homing(self._rig.tables.find_lost_tables())
            return action(self._rig)

        return self.run_with_retries(home_and_run)

    def _recover_rig(self, failures: list[HardwareError]) -> None:
        if len(failures) > 1:
            time.sleep(min(0.05 * 2 ** len(failures), _MAX_BACKOFF_S))
        if self._rig.tables.recover_connections(failures[-1]):
            self._delay_motion()
        if isinstance(failures[-1], StationError):
            wait_for_station(self._rig.capturer.station, self._rig.testbed)

    def _delay_motion(self) -> None:
        """Announce the homing and wait, since a person may have cut the power to enter the rig."""
        delay_s = self._rig.testbed.power_loss_delay_s
        message = f"The tables may have lost power. They will home in {delay_s:g} s: stand clear."
        logger.warning("%s Ctrl-C stops the scan.", message)
        self.log_event(EventKind.POWER_LOSS, message)
        time.sleep(delay_s)

    def _raise_if_unrecoverable(self, error: HardwareError) -> None:
        if not isinstance(error, AlarmError):
            return
        if error.code in protocol.UNRECOVERABLE_ALARMS:
            raise UnrecoverableError(str(error)) from error
        if error.code == protocol.LIMIT_ALARM:
            now_s = self._rig.capturer.elapsed_s
            previous_s = self._limit_alarm_times_s.get(error.name, -float("inf"))
            if now_s - previous_s < _MIN_LIMIT_ALARM_INTERVAL_S:
                raise UnrecoverableError(
                    f"{error.name} hit a limit switch again after homing. Free its carriage, and "
                    "check its switches' wiring and its travel ($130, $131)."
                ) from error
            self._limit_alarm_times_s[error.name] = now_s
