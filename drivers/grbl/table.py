"""One XY-table: homing, backlash-compensated moves, verified positions and switch probing."""

import math
from enum import Enum
from functools import partial

from drivers.grbl import protocol
from drivers.grbl.controller import POLL_INTERVAL_S, REPLY_TIMEOUT_S, Controller
from drivers.grbl.link import AlarmError, Coroutine
from drivers.grbl.protocol import Point, State

# A switch that closes further than this from its homed position indicates lost steps. The smallest
# slip, four full steps at OpenBuilds' settings, is 0.56 mm.
SWITCH_TOLERANCE_MM = 0.3
_MAX_RELEASE_ATTEMPTS = 4
_REPORT_ROUNDING_MM = 0.004  # Inch reports have four decimals, in the position and the offset.


class _ProbeResult(Enum):
    """The limit switches that are closed after a probing move. An alarm does not name its axis."""

    OPEN, X_CLOSED, Y_CLOSED, BOTH_CLOSED, LIMIT_ALARM = "", "X", "Y", "XY", "alarm"


class Table(Controller):
    """A table in its own frame: millimetres from the corner with the switches, into the travel.

    Without switches the origin is the carriage's position at `set_origin`, and the axes are the
    controller's.

    Positions are the carriage's. Homing finds the switches while moving towards them, so after such
    a move the carriage is where the controller reports it. After a move away from them it lags by
    `backlash_mm`, which is added to those moves and subtracted from their reports.
    """

    def __init__(self, name: str, port: str, baud: int = 115200) -> None:
        super().__init__(name, port, baud)
        self._machine_mm: Point = (0.0, 0.0)
        self._target_machine_mm: Point = (0.0, 0.0)
        self._origin_mm: Point = (0.0, 0.0)
        self._signs: Point = (1.0, 1.0)
        self._is_homed = False
        self.backlash_mm: Point = (0.0, 0.0)
        self._lag_mm: Point = (0.0, 0.0)
        self._directions = [0.0, 0.0]
        self._move_duration_s = 0.0

    @property
    def position_mm(self) -> Point:
        """The carriage's position, from the controller's last report at rest."""
        (x, y), (lag_x, lag_y) = self._from_machine(self._machine_mm), self._lag_mm
        return x - lag_x, y - lag_y

    def get_direction(self, axis: int) -> float:
        """Return 1 if the axis last moved away from its switch, -1 if towards it, else 0."""
        return self._directions[axis]

    def set_backlash(self, backlash_mm: Point) -> None:
        """Compensate from now on. The last move on each axis must have exceeded its backlash."""
        self.backlash_mm = backlash_mm
        x, y = (backlash_mm[axis] * (self._directions[axis] > 0) for axis in (0, 1))
        self._lag_mm = x, y

    def get_travel_limits_mm(self, homed: bool) -> tuple[Point, Point]:
        """Return the minimum and maximum target, which exclude the pull-off if `homed`."""
        clearance_mm = self.settings.pull_off_mm if homed else 0.0
        x, y = self.settings.travel_mm
        return (clearance_mm, clearance_mm), (x - clearance_mm, y - clearance_mm)

    def run_homing(self) -> Coroutine[None]:
        self.position_lost = True
        # Three-axis firmware homes Z first.
        yield from self.send_command("$H", duration_s=self.settings.compute_max_homing_duration_s())
        x, y = self.settings.homes_negative
        self._signs = (1.0 if x else -1.0, 1.0 if y else -1.0)
        self._lag_mm = (0.0, 0.0)
        yield from self._establish_frame(homed=True)
        self._directions = [1.0, 1.0]  # The pull-off.
        self.set_backlash(self.backlash_mm)

    def set_origin(self) -> Coroutine[None]:
        """Define the carriage's current position as (0, 0), for a table without switches."""
        if (yield from self.query_status()).state.startswith(State.ALARM):
            yield from self.send_command("$X")
        self._signs = (1.0, 1.0)
        yield from self._establish_frame(homed=False)

    def set_position(self, position_mm: Point) -> None:
        """Shift the frame, so that the carriage is at `position_mm` without moving."""
        (x, y), (sign_x, sign_y) = self._machine_mm, self._signs
        motor_x, motor_y = (position_mm[axis] + self._lag_mm[axis] for axis in (0, 1))
        self._origin_mm = x - sign_x * motor_x, y - sign_y * motor_y

    def move_to(self, target_mm: Point) -> Coroutine[Point]:
        """Move, wait for rest, and return the position that the controller then reports."""
        self._set_target(target_mm)
        return (yield from self.finish_move(protocol.format_rapid_move(self._target_machine_mm)))

    def start_move(self, target_mm: Point, speed_mm_s: float) -> Coroutine[None]:
        """Start a move at `speed_mm_s`, and return once the controller has queued it."""
        self._set_target(target_mm)
        self._move_duration_s += math.dist(self._machine_mm, self._target_machine_mm) / speed_mm_s
        yield from self.send_command(
            protocol.format_linear_move(self._target_machine_mm, speed_mm_s)
        )

    def finish_move(self, *move_commands: str) -> Coroutine[Point]:
        """Wait for the move's end, and return the position that the controller then reports."""
        # The dwell needs its own line: on the move's line, it would run before the move.
        yield from self.send_command(*move_commands, "G4P0", duration_s=self._move_duration_s)
        # An interrupted dwell also answers "ok", so only the reported position proves arrival.
        return (yield from self._verify_position(self._target_machine_mm, "stopped"))

    def verify_stationary(self) -> Coroutine[Point]:
        """Verify that the carriage is at rest at its last position, and was not reset since."""
        return (yield from self._verify_position(self._machine_mm, "has moved and is"))

    def resynchronise(self) -> Coroutine[None]:
        """After an interrupted exchange, wait for the move to end and discard pending replies."""
        yield from self.read_messages(POLL_INTERVAL_S)
        yield from self.wait_until_idle(2 * self._move_duration_s + REPLY_TIMEOUT_S)
        yield from self.read_messages(POLL_INTERVAL_S)
        self._update_position(self.to_machine_mm((yield from self.wait_until_idle())))
        self._require_frame()

    def probe_switches(self) -> Coroutine[bool]:
        """Return whether both switches close within SWITCH_TOLERANCE_MM of their homed position.

        Homing would hide a slip, so the carriage moves slowly onto each switch instead, which needs
        soft limits off. With hard limits on, closing and opening a switch each raise an alarm. The
        table must be homed afterwards.
        """
        yield from self.move_to(self.get_travel_limits_mm(homed=True)[0])
        # Homing only succeeds if the pull-off distance exceeds the switches' hysteresis.
        pull_off_mm, tolerance_mm = self.settings.pull_off_mm, SWITCH_TOLERANCE_MM
        probe_fast = partial(self._probe_towards, speed_mm_s=self.settings.seek_mm_s)
        probe_slowly = partial(self._probe_towards, speed_mm_s=self.settings.locate_mm_s)
        try:
            if (yield from probe_fast((tolerance_mm, tolerance_mm))) is not _ProbeResult.OPEN:
                return False
            result = yield from probe_slowly((-tolerance_mm, tolerance_mm))
            if result not in (_ProbeResult.X_CLOSED, _ProbeResult.LIMIT_ALARM):
                return False
            # A barely closed X switch can bounce, and its alarm would be taken for the Y switch's.
            for _ in range(_MAX_RELEASE_ATTEMPTS):
                if (yield from probe_fast((pull_off_mm, tolerance_mm))) is _ProbeResult.OPEN:
                    result = yield from probe_slowly((pull_off_mm, -tolerance_mm))
                    return result in (_ProbeResult.Y_CLOSED, _ProbeResult.LIMIT_ALARM)
            return False
        finally:
            self.position_lost = True

    def _set_target(self, target_mm: Point) -> None:
        low_mm, high_mm = self.get_travel_limits_mm(self._is_homed)
        if not all(low_mm[axis] <= target_mm[axis] <= high_mm[axis] for axis in (0, 1)):
            raise self.create_error(
                f"cannot reach {_format_point(target_mm)}: its travel is from "
                f"{_format_point(low_mm)} to {_format_point(high_mm)}",
                "Keep the route within those limits",
            )
        self._target_machine_mm = self._compensate_backlash(target_mm)
        self._move_duration_s = self.settings.compute_move_duration_s(
            self._machine_mm, self._target_machine_mm
        )

    def _compensate_backlash(self, target_mm: Point) -> Point:
        """Return the machine position that takes the carriage to a target."""
        position_mm, motors_mm = self.position_mm, list(target_mm)
        for axis in (0, 1):
            span_mm = target_mm[axis] - position_mm[axis]
            # A target within a step must not reverse the axis.
            if abs(span_mm) < 1 / self.settings.steps_per_mm[axis]:
                motors_mm[axis] += self._lag_mm[axis]
            elif span_mm > 0:
                motors_mm[axis] += self.backlash_mm[axis]
        return self._to_machine((motors_mm[0], motors_mm[1]))

    def _update_position(self, machine_mm: Point) -> None:
        """Update the carriage's lag from a report that follows one straight move."""
        lag_mm = list(self._lag_mm)
        for axis in (0, 1):
            span_mm = self._signs[axis] * (machine_mm[axis] - self._machine_mm[axis])
            lag_mm[axis] = min(max(lag_mm[axis] + span_mm, 0), self.backlash_mm[axis])
            if abs(span_mm) > 1.5 / self.settings.steps_per_mm[axis]:
                self._directions[axis] = math.copysign(1, span_mm)
        self._machine_mm, self._lag_mm = machine_mm, (lag_mm[0], lag_mm[1])

    def _probe_towards(self, target_mm: Point, speed_mm_s: float) -> Coroutine[_ProbeResult]:
        machine_mm = self._compensate_backlash(target_mm)
        self._move_duration_s = 2 * (self.settings.pull_off_mm + SWITCH_TOLERANCE_MM) / speed_mm_s
        try:
            yield from self.send_command(
                protocol.format_linear_move(machine_mm, speed_mm_s),
                "G4P0",
                duration_s=self._move_duration_s,
            )
            status = yield from self.wait_until_idle()
        except AlarmError as alarm:
            if alarm.code != protocol.LIMIT_ALARM:
                raise
            # GRBL ignores a soft reset until it has sent this message.
            yield from self.read_messages(REPLY_TIMEOUT_S, until_line="[MSG:Reset to continue]")
            yield from self.send_soft_reset()
            self.position_lost = False
            self._update_position(self.to_machine_mm((yield from self.query_status())))
            yield from self.send_command("$X")
            return _ProbeResult.LIMIT_ALARM
        self._update_position(self.to_machine_mm(status))
        return _ProbeResult("".join(axis for axis in "XY" if axis in status.pins))

    def _establish_frame(self, homed: bool) -> Coroutine[None]:
        # Read now, since start-up lines run after homing and may change the offsets.
        yield from self.read_offsets()
        first_status, second_status = (
            (yield from self.wait_until_idle()),
            (yield from self.wait_until_idle()),
        )
        if self.to_machine_mm(first_status) != self.to_machine_mm(second_status):
            raise self.create_error("reported two different positions at rest", "Check its cable")
        self._machine_mm, self._is_homed, self.position_lost = (
            self.to_machine_mm(second_status),
            homed,
            False,
        )
        self.set_position(self.get_travel_limits_mm(homed)[0])

    def _verify_position(self, expected_mm: Point, description: str) -> Coroutine[Point]:
        reported_mm = self.to_machine_mm((yield from self.wait_until_idle()))
        for axis in (0, 1):
            tolerance_mm = 0.5 / self.settings.steps_per_mm[axis] + _REPORT_ROUNDING_MM
            if abs(reported_mm[axis] - expected_mm[axis]) > tolerance_mm:
                reported, expected = (
                    _format_point(self._from_machine(p)) for p in (reported_mm, expected_mm)
                )
                raise self.create_error(
                    f"{description} at {reported}, not at {expected}",
                    "Check that nothing else controls it",
                )
        self._update_position(reported_mm)
        return self.position_mm

    def _require_frame(self) -> tuple[Point, Point]:
        if self.position_lost:
            raise self.create_error("has no valid position", "Home it")
        return self._origin_mm, self._signs

    def _to_machine(self, table_mm: Point) -> Point:
        (x, y), (sign_x, sign_y) = self._require_frame()
        return x + sign_x * table_mm[0], y + sign_y * table_mm[1]

    def _from_machine(self, machine_mm: Point) -> Point:
        (x, y), (sign_x, sign_y) = self._require_frame()
        return sign_x * (machine_mm[0] - x), sign_y * (machine_mm[1] - y)


def _format_point(point_mm: Point) -> str:
    return f"({point_mm[0]:.3f}, {point_mm[1]:.3f}) mm"
