"""A session with one GRBL controller: commands, replies, status reports, alarms and resets."""

import time

from drivers.grbl import protocol
from drivers.grbl.link import (
    AlarmError,
    Coroutine,
    FeedHoldError,
    LinkError,
    ResetError,
    SerialLink,
    TableError,
)
from drivers.grbl.protocol import Point, Settings, State, Status

BOOT_TIMEOUT_S = 2.5  # Opening the port resets most boards, which boot within 2 s.
REPLY_TIMEOUT_S = 3.0
POLL_INTERVAL_S = 0.2  # GRBL's documentation asks for no more than five status queries a second.
BANNER_DELAY_S = 0.5  # grblHAL sends a banner 0.2 s after DTR rises on native USB (its stream.c).
_MAX_QUERY_ATTEMPTS = 4  # One corrupt reply still leaves two consecutive equal ones.


class Controller:
    """Methods that return a `Coroutine` do nothing until it is passed to `run_concurrently`.

    `position_lost` is set by any event that may invalidate the position: an alarm, a reset or a
    disconnection. No method writes the EEPROM.
    """

    settings: Settings

    def __init__(self, name: str, port: str, baud: int) -> None:
        self.link = SerialLink(f"{name} ({port})", port, baud)
        self.firmware: list[str] = []
        self.setting_values: dict[int, float] = {}
        self.position_lost = True
        self._reports_inches = self._is_grblhal = self._is_error_latched = False
        self._work_offset_mm: Point = (0.0, 0.0)

    def connect(self) -> Coroutine[None]:
        """Reset the controller from any state, and read its firmware version and settings."""
        status, _ = yield from self._brake_until_stopped(time.monotonic() + BOOT_TIMEOUT_S)
        self._check_interlocks(status)  # A reset would acknowledge the alarm.
        # A reset also discards a partial line, queued moves and overrides from another program.
        banner = yield from self.send_soft_reset()
        if banner.startswith("Grbl 0."):
            raise self.create_error(f"runs {banner.split(' [')[0]}", "Flash GRBL 1.1 or grblHAL")
        self._is_grblhal = protocol.is_grblhal(banner)
        _, was_moving = yield from self._brake_until_stopped(time.monotonic() + REPLY_TIMEOUT_S)
        if self._is_grblhal:
            # One banner answers the reset and another the opening of the port, in either order.
            deadline = time.monotonic() + BANNER_DELAY_S
            while time.monotonic() < deadline:
                yield from self.link.read_line(deadline)
            status, was_moving_later = yield from self._brake_until_stopped(
                time.monotonic() + REPLY_TIMEOUT_S
            )
            self._check_interlocks(status)
            was_moving |= was_moving_later
        if was_moving or protocol.find_startup_moves((yield from self._read_startup_lines())):
            raise self.create_error(
                "has a start-up line with a move or an offset, which would shift the labels",
                "Clear it: send $N0= and $N1=",
            )
        self.firmware = [banner, *(yield from self.send_command("$I"))]
        self.setting_values = protocol.parse_settings(
            (yield from self._query_until_consistent("$$"))
        )
        try:
            self.settings = Settings.from_values(self.setting_values)
        except ValueError as setting:
            raise self.create_error(
                f"has no valid value for {setting}", "Check the output of `$$`"
            ) from None
        self._reports_inches = self.settings.inches

    def send_soft_reset(self) -> Coroutine[str]:
        """Reset the controller, and return its banner. At rest, it keeps its position."""
        self.link.send_bytes(protocol.SOFT_RESET)
        deadline = time.monotonic() + REPLY_TIMEOUT_S
        while line := (yield from self.link.read_line(deadline)):
            if protocol.is_banner(line):
                return line
            if line.startswith("[MSG:Emergency stop"):
                raise self._create_alarm_error(10, is_grblhal=True)
            if line.startswith("[MSG:Motor fault"):
                raise self._create_alarm_error(17, is_grblhal=True)
        raise self.create_error(
            f"sent no GRBL banner within {REPLY_TIMEOUT_S:g} s of a soft reset",
            "Check its power, and its `port` and `baud` in the testbed",
        )

    def stop_motion(self) -> Coroutine[None]:
        """Brake, and discard queued moves. It runs after failures, so it ignores a LinkError."""
        self.position_lost = True
        try:
            self.link.send_bytes(protocol.FEED_HOLD)
            # A homing controller neither holds nor reports: only the reset stops it.
            yield from self._brake_until_stopped(time.monotonic() + 2 * POLL_INTERVAL_S)
            self.link.send_bytes(protocol.SOFT_RESET)
        except LinkError:
            return

    def close(self) -> None:
        self.link.close()

    def read_offsets(self) -> Coroutine[None]:
        replies = (yield from self._query_until_consistent("$G")) + (
            yield from self._query_until_consistent("$#")
        )
        if (offset_mm := protocol.parse_work_offset(replies, self._reports_inches)) is None:
            raise self.create_error(
                "sent corrupt work offsets in reply to $G and $#", "Check its cable"
            )
        self._work_offset_mm = offset_mm

    def to_machine_mm(self, status: Status) -> Point:
        self._work_offset_mm = status.work_offset_mm or self._work_offset_mm
        (x, y), (dx, dy) = status.position_mm, self._work_offset_mm
        return (x + dx, y + dy) if status.in_work_frame else (x, y)

    def wait_until_idle(self, timeout_s: float = POLL_INTERVAL_S) -> Coroutine[Status]:
        """Poll for up to `timeout_s`, since grblHAL can report Run just after its last "ok"."""
        deadline = time.monotonic() + timeout_s
        while (
            status := (yield from self.query_status())
        ).is_moving and time.monotonic() <= deadline:
            yield from self.read_messages(POLL_INTERVAL_S)
        if status.state != State.IDLE:
            self._check_interlocks(status)
            self.position_lost |= status.state.startswith(State.ALARM)
            is_held = status.state.startswith((State.HOLD, State.DOOR))
            raise (FeedHoldError if is_held else TableError)(
                self.link.name,
                f"is in the state {status.state}, not Idle",
                "Check its switches and buttons",
            )
        return status

    def query_status(self) -> Coroutine[Status]:
        # grblHAL can send automatic reports, so any that are already buffered may be stale.
        self.link.receive_lines()
        while self.link.lines:
            self._check_line(self.link.lines.popleft())
        self.link.send_bytes(protocol.STATUS_QUERY)
        deadline = time.monotonic() + REPLY_TIMEOUT_S
        while True:
            line = yield from self._read_reply(deadline, "status report", REPLY_TIMEOUT_S)
            if status := protocol.parse_status(line, self._reports_inches):
                return status

    def send_command(self, *lines: str, duration_s: float = 0.0) -> Coroutine[list[str]]:
        """Send `lines`, await an "ok" to each, and return the other replies except reports.

        `duration_s` is the expected execution time, which extends the timeout.
        """
        if self._is_error_latched:  # grblHAL repeats an error until it receives an empty line.
            self._is_error_latched, lines = False, ("", *lines)
        self.link.send_bytes("".join(f"{line}\n" for line in lines).encode())
        timeout_s = 2 * duration_s + REPLY_TIMEOUT_S
        deadline, replies = time.monotonic() + timeout_s, []
        for line in lines:
            while (
                reply := (yield from self._read_reply(deadline, f"reply to {line}", timeout_s))
            ) != "ok":
                if reply.startswith("error:"):
                    raise self.create_error(
                        f"rejected {line} with {reply}", "Check its settings with `$$`"
                    )
                if not reply.startswith("<"):
                    replies.append(reply)
        return replies

    def read_messages(self, duration_s: float, until_line: str | None = None) -> Coroutine[None]:
        """Discard lines for `duration_s`, or up to `until_line`. An alarm or a reset raises."""
        deadline = time.monotonic() + duration_s
        while (line := (yield from self.link.read_line(deadline))) and line != until_line:
            self._check_line(line)

    def create_error(self, cause: str, remedy: str) -> TableError:
        return TableError(self.link.name, cause, remedy)

    def _read_startup_lines(self) -> Coroutine[list[str]]:
        try:
            return (yield from self.send_command("$N"))
        except TableError:  # A new board answers error:7 once, and clears the lines.
            yield from self.read_messages(POLL_INTERVAL_S)
            return (yield from self.send_command("$N"))

    def _query_until_consistent(self, line: str) -> Coroutine[list[str]]:
        """Query until two consecutive replies match, since one corrupt digit can shift labels."""
        previous_replies = None
        for _ in range(_MAX_QUERY_ATTEMPTS):
            if (replies := (yield from self.send_command(line))) == previous_replies:
                return replies
            previous_replies = replies
        raise self.create_error(
            f"sent {_MAX_QUERY_ATTEMPTS} inconsistent replies to {line}", "Check its cable"
        )

    def _read_reply(self, deadline: float, awaited: str, timeout_s: float) -> Coroutine[str]:
        if (line := (yield from self.link.read_line(deadline))) is None:
            raise self.create_error(
                f"sent no {awaited} within {timeout_s:.1f} s",
                "Check its cable, power and hold button",
            )
        self._check_line(line)
        return line

    def _check_line(self, line: str) -> None:
        if line.startswith("error:"):
            self._is_error_latched = self._is_grblhal
        if line.startswith("ALARM:"):
            raise self._create_alarm_error(protocol.parse_alarm_code(line), self._is_grblhal)
        if protocol.is_banner(line):
            self.position_lost = True
            raise ResetError(
                self.link.name, "was reset and lost its position", "Check its power and USB cable"
            )

    def _check_interlocks(self, status: Status | None) -> None:
        if status and status.interlock_alarm:
            raise self._create_alarm_error(status.interlock_alarm, is_grblhal=True)

    def _create_alarm_error(self, code: int, is_grblhal: bool) -> AlarmError:
        self.position_lost = True
        cause = f"{protocol.describe_alarm(code, is_grblhal)} (ALARM:{code})"
        error = AlarmError(self.link.name, cause, "Check its carriage and switches")
        error.code = code
        return error

    def _brake_until_stopped(self, deadline: float) -> Coroutine[tuple[Status | None, bool]]:
        """Discard all lines until a status report shows no motion.

        Return that report, or None at `deadline`, and whether a feed hold was needed.
        """
        is_braking = False
        while time.monotonic() < deadline:
            self.link.send_bytes(protocol.STATUS_QUERY)
            poll_deadline = time.monotonic() + POLL_INTERVAL_S
            while line := (yield from self.link.read_line(poll_deadline)):
                status = protocol.parse_status(line, self._reports_inches)
                if status and not status.is_moving:
                    return status, is_braking
                if status and not is_braking:
                    self.link.send_bytes(protocol.FEED_HOLD)
                    is_braking, deadline = True, time.monotonic() + REPLY_TIMEOUT_S
                if time.monotonic() > deadline:
                    break
        return None, is_braking
