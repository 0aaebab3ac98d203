"""A model of GRBL 1.1's firmware, driven by a clock that the caller supplies.

The firmware's main loop is a generator that yields the time at which it must be resumed.
`reports.py` explains the setting numbers, and `GrblError` the error codes.
"""

import heapq
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping

from hardware_sim.grbl.carriage import Carriage, Move
from hardware_sim.grbl.gcode import Block, GrblError, Interpreter
from hardware_sim.grbl.reports import BANNER, BUILD_INFO, OPENBUILDS_SETTINGS, ReportFormatter
from hardware_sim.grbl.stage import MechanicalErrors, Stage

RX_BUFFER_BYTES, PLANNER_BLOCK_COUNT, MAX_LINE_LENGTH = 128, 15, 79  # GRBL 1.1's buffer sizes.
# These delays were timed on the real firmware.
BOOT_S, PLANNING_S, BRAKE_DELAY_S, STEPPER_LOCK_S, ALARM_S = 0.105, 0.001, 0.041, 0.255, 0.5
_REALTIME_COMMAND = re.compile(rb"([?!~\x18\x80-\xff])")
_IGNORED_TEXT = re.compile(r"\([^)]*\)?|;.*|[\x00- /]")

Routine = Iterator[float]


class Controller:
    """Reads serial input with `receive_bytes`, and appends (time_s, line) pairs to `output`.

    `clock_rate` is the ratio of the controller's clock to true time, which scales its moves.
    """

    def __init__(
        self,
        start_mm: complex,
        settings: Mapping[int, float] = {},
        has_switches: bool = True,
        clock_rate: float = 1.0,
        errors: MechanicalErrors = MechanicalErrors(),  # noqa: B008
    ) -> None:
        self.settings = {**OPENBUILDS_SETTINGS, **settings}
        self.carriage = Carriage(start_mm, errors.backlash_mm)
        self.stage = Stage(self.carriage, self.settings, has_switches, errors)
        self.output: list[tuple[float, bytes]] = []
        self.move_count, self.time_s, self._clock_rate = 0, 0.0, clock_rate
        self._work_offsets_mm = dict.fromkeys(range(54, 60), 0j)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        # Each callback runs once that fraction of the next move's duration has elapsed.
        self.next_move_events: list[tuple[float, Callable[[], None]]] = []
        self._event_ids = itertools.count()
        self.power_up()

    @property
    def next_event_s(self) -> float:
        return min(self.resume_s, self._events[0][0]) if self._events else self.resume_s

    @property
    def _is_moving(self) -> bool:
        return self.time_s < self.carriage.end_s

    def power_up(self) -> None:
        """Reset the microcontroller: the carriage stops, and its position becomes machine zero."""
        self.carriage.stop_immediately(self.time_s)
        self.stage.machine_zero_mm = self.carriage.end_mm
        self._is_locked = bool(self.settings[22])
        self._clear_state()
        self._abort_into(self._run_main_loop(BOOT_S))

    def _clear_state(self) -> None:
        self._interpreter = Interpreter(self._work_offsets_mm)
        self._formatter, self._rx_buffer = ReportFormatter(self.settings), bytearray()
        self._held_moves: list[Move] | None = None  # The moves to resume after a feed hold.
        self._is_homing = self._is_jogging = self._is_status_pending = self._is_ok_pending = False

    def _abort_into(self, routine: Routine) -> None:
        self._routine, self._ignores_commands, self._ignores_reset = routine, True, False
        # The time at which the main loop continues. It is infinite while that waits for input.
        self.resume_s: float = self.time_s

    def receive_bytes(self, data: bytes) -> None:
        parts = _REALTIME_COMMAND.split(data)
        for text, command in itertools.zip_longest(parts[::2], parts[1::2]):
            # A status query is answered before the preceding line, which is still being parsed.
            deferred_byte = text[-1:] if command == b"?" else b""
            self._buffer_text(text.removesuffix(deferred_byte))
            if command:
                self._handle_realtime_command(command)
                self._resume_main_loop()
            self._buffer_text(deferred_byte)

    def advance_to(self, time_s: float) -> None:
        """Run the firmware and the scheduled events up to `time_s`."""
        while (event_s := self.next_event_s) <= time_s:
            self.time_s = max(self.time_s, event_s)
            if event_s == self.resume_s:
                self.resume_s = next(self._routine)
            else:
                heapq.heappop(self._events)[2]()
        self.time_s = max(self.time_s, time_s)

    def schedule_event(self, time_s: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._event_ids), callback))

    def jog_externally(self, offset_mm: complex) -> None:
        """Move the carriage as a pendant would, without a command on the serial line."""
        if not self._is_locked and not self._is_homing and self._held_moves is None:
            target_mm = self.carriage.end_mm + offset_mm
            self._queue_move(target_mm, self.settings[110] / 60, self.settings[120])

    def trigger_hard_limit(self) -> None:
        if self.settings[21] and not self._is_locked and not self._is_homing:
            self.carriage.stop_immediately(self.time_s)
            self._abort_into(self._run_critical_alarm(1, STEPPER_LOCK_S))

    def _buffer_text(self, text: bytes) -> None:
        for start in range(0, len(text), RX_BUFFER_BYTES):
            self._rx_buffer += text[start : start + RX_BUFFER_BYTES]
            del self._rx_buffer[RX_BUFFER_BYTES:]  # An overflow is discarded without an error.
            self._resume_main_loop()

    def _resume_main_loop(self) -> None:
        self.resume_s = self.time_s
        self.advance_to(self.time_s)

    # Real-time commands

    def _handle_realtime_command(self, command: bytes) -> None:
        if command == b"\x18" and not self._ignores_reset:
            alarm_code = 6 if self._is_homing else 3 if self._is_moving else 0
            self.carriage.stop_immediately(self.time_s)
            self._abort_into(self._run_soft_reset(alarm_code))
        elif self._ignores_commands:
            return
        elif command == b"?" and self._is_homing:
            self._is_status_pending = True
        elif command == b"?":
            self._send_status()
        elif self._is_locked or self._is_homing:
            return
        elif command in b"!\x85" and self._is_jogging and self._is_moving:
            self._hold_motion()
        elif command == b"!" and self._held_moves is None:
            self._held_moves = self._hold_motion() if self._is_moving else []
        elif command == b"~" and self._held_moves is not None and not self._is_moving:
            held_moves, self._held_moves = self._held_moves, None
            for move in held_moves:
                self._queue_move(move.end_mm, move.peak_speed_mm_s, move.acceleration_mm_s2)

    def _hold_motion(self) -> list[Move]:
        interrupted_moves = self.carriage.decelerate_to_rest(self.time_s + BRAKE_DELAY_S)
        nearest_step_mm = self.stage.to_table_mm(self.stage.planned_machine_mm)
        self.carriage.shift_end(nearest_step_mm - self.carriage.end_mm)
        return interrupted_moves

    def _send_status(self) -> None:
        move = self.carriage.find_move(self.time_s)
        motors_mm, speed_mm_s = move.compute_state(self.time_s)
        is_moving = self.time_s < move.end_s
        if self._is_homing or self._is_locked:
            state = "Home" if self._is_homing else "Alarm"
        elif self._held_moves is not None:
            state = f"Hold:{is_moving:d}"
        else:
            state = ("Jog" if self._is_jogging else "Run") if is_moving else "Idle"
        self._send_lines(
            self._formatter.format_status(
                state,
                self.stage.to_machine_mm(motors_mm),
                self._interpreter.work_offset_mm,
                speed_mm_s,
                PLANNER_BLOCK_COUNT - len(self.carriage.find_pending_moves(self.time_s)),
                RX_BUFFER_BYTES - len(self._rx_buffer),
                self.stage.read_switches(self.time_s),
            )
        )

    # The main loop

    def _run_main_loop(self, boot_s: float) -> Routine:
        self._ignores_reset = True
        yield from self._wait_for(boot_s)
        self._clear_state()
        self._ignores_commands = self._ignores_reset = False
        self._send_lines(BANNER, *["[MSG:'$H'|'$X' to unlock]"] * self._is_locked)
        line = bytearray()
        while True:
            newline = re.search(rb"[\r\n]", self._rx_buffer)
            line += self._rx_buffer[: newline.start() if newline else None]
            del self._rx_buffer[: newline.end() if newline else None], line[1024:]
            if newline:
                yield from self._execute_line(_IGNORED_TEXT.sub("", line.decode()).upper())
                line.clear()
            else:
                yield math.inf

    def _execute_line(self, line: str) -> Routine:
        self._is_ok_pending = True
        while self._held_moves is not None:
            yield math.inf
        try:
            self._is_jogging &= self._is_moving
            if len(line) > MAX_LINE_LENGTH:
                raise GrblError(11)
            if line.startswith("$"):
                yield from self._execute_system_command(line[1:])
            elif line and (self._is_locked or self._is_jogging):
                raise GrblError(9)
            elif line:
                yield from self._execute_block(
                    self._interpreter.interpret_line(line, self.stage.planned_machine_mm)
                )
            self._send_lines("ok")
        except GrblError as error:
            self._send_lines(f"error:{error}")
        self._is_ok_pending = False

    def _execute_system_command(self, command: str) -> Routine:
        is_jog = command.startswith("J=")
        if command == "G":
            self._send_lines(self._formatter.format_modes(self._interpreter))
        elif command == "X":
            self._send_lines(*["[MSG:Caution: Unlocked]"] * self._is_locked)
            self._is_locked = False
        elif is_jog and not self._is_locked and (self._is_jogging or not self._is_moving):
            block = self._interpreter.interpret_line(
                command[2:], self.stage.planned_machine_mm, is_jog=True
            )
            if self.stage.exceeds_soft_limits(block.target_mm):
                raise GrblError(15)
            self._is_jogging = True
            yield from self._execute_block(block)
        elif self._is_moving or is_jog:
            raise GrblError(8)
        elif command == "H":
            yield from self._run_homing()
        elif command in ("$", "#", "I", "N"):
            replies = {
                "$": self._formatter.format_settings(),
                "#": self._formatter.format_parameters(self._interpreter),
                "I": BUILD_INFO,
                "N": ["$N0=", "$N1="],
            }
            self._send_lines(*replies[command])
        else:
            self._store_setting(command)

    def _store_setting(self, assignment: str) -> None:
        match = re.fullmatch(r"(\d+)=(-?\d+\.?\d*)", assignment)
        if not match or int(match[1]) not in self.settings or float(match[2]) < 0:
            raise GrblError(2 if not match else 3 if float(match[2]) >= 0 else 4)
        self.settings[int(match[1])] = float(match[2])
        if match[1] == "13":
            self._formatter.offset_countdown = 0

    def _execute_block(self, block: Block) -> Routine:
        if block.dwell_s is not None or block.changes_offsets:
            yield from self._wait_until_idle()
            yield from self._wait_for(block.dwell_s or 0)
        if block.changes_offsets:
            self._formatter.offset_countdown = 0
        if self.stage.exceeds_soft_limits(block.target_mm):
            yield from self._wait_until_idle()
            yield from self._run_critical_alarm(2, 0)
        if block.target_mm is not None:
            while (
                len(moves := self.carriage.find_pending_moves(self.time_s)) >= PLANNER_BLOCK_COUNT
            ):
                yield moves[0].end_s
            self.stage.apply_step_errors(machine_mm := self.stage.round_to_steps(block.target_mm))
            target_mm = self.stage.to_table_mm(machine_mm)
            if abs(span_mm := target_mm - self.carriage.end_mm) > 1e-6:
                max_feed_mm_min = self.stage.compute_path_limit(span_mm, 110)
                self._queue_move(
                    target_mm,
                    min(max_feed_mm_min, block.feed_mm_min or math.inf) / 60 * self._clock_rate,
                    self.stage.compute_path_limit(span_mm, 120) * self._clock_rate**2,
                )
                self.move_count += 1

    def _queue_move(self, target_mm: complex, speed_mm_s: float, acceleration_mm_s2: float) -> None:
        move = self.carriage.queue_move(
            self.time_s + PLANNING_S, target_mm, speed_mm_s, acceleration_mm_s2
        )
        while self.next_move_events:
            fraction, callback = self.next_move_events.pop()
            self.schedule_event(move.start_s + fraction * (move.end_s - move.start_s), callback)
        closed_switches = self.stage.read_switches(self.time_s)

        def raise_interrupt() -> None:
            # GRBL's pin-change interrupt does not read the pin, so opening is an alarm too.
            if self.stage.read_switches(self.time_s) != closed_switches:
                self.trigger_hard_limit()

        if (edge_s := self.stage.find_switch_edge_s(move)) is not None:
            self.schedule_event(edge_s, raise_interrupt)

    def _run_homing(self) -> Routine:
        settings, carriage, stage = self.settings, self.carriage, self.stage
        if not settings[22]:
            raise GrblError(5)
        self._is_homing = True
        if not stage.has_switches:
            yield from self._wait_for(1.5 * settings[130] / (settings[25] / 60))
            yield from self._run_soft_reset(9)
        corner_mm = stage.round_to_steps(settings[27] * (1 + 1j))
        for axis, pull_off_mm in ((1, corner_mm.real), (1j, corner_mm.imag)):
            # Seek the switch, pull off, locate it slowly, and pull off again.
            for target_mm, feed_setting in ((0, 25), (pull_off_mm, 25), (0, 24), (pull_off_mm, 25)):
                carriage.queue_move(
                    self.time_s,
                    carriage.end_mm + axis * (target_mm - (carriage.end_mm / axis).real),
                    settings[feed_setting] / 60,
                    stage.compute_path_limit(axis, 120),
                )
                yield from self._wait_for(carriage.end_s - self.time_s + settings[26] / 1000)
        stage.set_homed_position()
        stage.closed_switches = "XY"
        if stage.read_switches(self.time_s):  # The pull-off is within the switches' hysteresis.
            yield from self._run_soft_reset(8)
        if self._is_status_pending:
            self._send_status()
        self._is_homing = self._is_locked = self._is_status_pending = False

    def _run_critical_alarm(self, alarm_code: int, delay_s: float) -> Routine:
        """Report a hard limit (1) or soft limit (2) alarm, and block until a soft reset."""
        self._is_locked = self._ignores_commands = self._ignores_reset = True
        yield from self._wait_for(delay_s)
        self._send_lines(f"ALARM:{alarm_code}")
        yield from self._wait_for(ALARM_S)
        self._send_lines("[MSG:Reset to continue]")
        self._ignores_reset = False
        yield from itertools.repeat(math.inf)

    def _run_soft_reset(self, alarm_code: int) -> Routine:
        """Restart, with an alarm unless it is 0: 3 in a move, and 6, 8 or 9 during homing."""
        self._ignores_reset = self._ignores_commands = True
        if alarm_code:
            self._is_locked = True
            yield from self._wait_for(STEPPER_LOCK_S)
            self._send_lines(f"ALARM:{alarm_code}")
            yield from self._wait_for(ALARM_S)
        self._send_lines(*["ok"] * self._is_ok_pending)
        yield from self._run_main_loop(0)

    def _wait_until_idle(self) -> Routine:
        while self._held_moves is not None or self._is_moving:
            yield self.carriage.end_s if self._held_moves is None else math.inf

    def _wait_for(self, duration_s: float) -> Routine:
        end_s = self.time_s + duration_s
        while self.time_s < end_s:
            yield end_s

    def _send_lines(self, *lines: str) -> None:
        self.output += [(self.time_s, f"{line}\r\n".encode()) for line in lines]
