"""The true trajectory of a table's carriage and antenna. Points are x + yj in the table's frame."""

import math
from collections import deque
from dataclasses import dataclass, replace
from itertools import takewhile

# The resonance of a short antenna mast. The values are assumed: no real table has been measured.
RESONANCE_HZ, RESONANCE_DECAY_S, RINGING_AMPLITUDE_MM = 10.0, 0.05, 0.3


@dataclass(frozen=True)
class Move:
    """A straight move with a trapezoidal speed profile, which ends at rest."""

    start_s: float
    end_s: float
    start_mm: complex
    end_mm: complex
    initial_speed_mm_s: float
    peak_speed_mm_s: float
    acceleration_mm_s2: float
    lag_mm: complex  # Of the carriage behind the motors at `start_s`, from 0 to the backlash.

    @property
    def direction(self) -> complex:
        span_mm = self.end_mm - self.start_mm
        return span_mm / abs(span_mm) if span_mm else 0j

    def compute_state(self, time_s: float) -> tuple[complex, float]:
        """Return the motors' position in mm and their speed in mm/s."""
        if time_s >= self.end_s:
            return self.end_mm, 0.0
        acceleration_mm_s2, peak_mm_s = self.acceleration_mm_s2, self.peak_speed_mm_s
        elapsed_s, remaining_s = max(time_s - self.start_s, 0), self.end_s - time_s
        if (braking_speed_mm_s := remaining_s * acceleration_mm_s2) <= peak_mm_s:
            remaining_mm = self.direction * acceleration_mm_s2 * remaining_s**2 / 2
            return self.end_mm - remaining_mm, braking_speed_mm_s
        ramp_s = min(elapsed_s, (peak_mm_s - self.initial_speed_mm_s) / acceleration_mm_s2)
        distance_mm = (
            self.initial_speed_mm_s * ramp_s
            + acceleration_mm_s2 * ramp_s**2 / 2
            + peak_mm_s * (elapsed_s - ramp_s)
        )
        return (
            self.start_mm + self.direction * distance_mm,
            self.initial_speed_mm_s + acceleration_mm_s2 * ramp_s,
        )

    def compute_deflection_mm(self, time_s: float) -> float:
        """Return the antenna's offset from the carriage along `direction`.

        It is the sum of a damped oscillator's responses to the four steps in acceleration.
        """
        acceleration_mm_s2, omega_rad_s = self.acceleration_mm_s2, 2 * math.pi * RESONANCE_HZ
        ramp_s = (self.peak_speed_mm_s - self.initial_speed_mm_s) / acceleration_mm_s2
        brake_s, response = self.end_s - self.peak_speed_mm_s / acceleration_mm_s2, 0.0
        steps = (self.start_s, -1), (self.start_s + ramp_s, 1), (brake_s, 1), (self.end_s, -1)
        for step_s, sign in steps:
            if (elapsed_s := time_s - step_s) > 0:
                response += sign * (
                    1 - math.exp(-elapsed_s / RESONANCE_DECAY_S) * math.cos(omega_rad_s * elapsed_s)
                )
        return response * acceleration_mm_s2 / omega_rad_s**2


class Carriage:
    """The motors' recent and queued moves. Each ends at rest: the planner has no look-ahead.

    After a move towards the switches, the carriage is at the motors' position. After a move away
    from them, it lags by `backlash_mm`.
    """

    def __init__(self, start_mm: complex, backlash_mm: float = 0.0) -> None:
        self._backlash_mm = backlash_mm
        lag_mm = backlash_mm * (0.5 + 0.5j)
        self.moves = deque([_create_standstill(start_mm + lag_mm, -math.inf, lag_mm)], maxlen=100)

    @property
    def end_s(self) -> float:
        return self.moves[-1].end_s

    @property
    def end_mm(self) -> complex:
        return self.moves[-1].end_mm

    def queue_move(
        self, time_s: float, target_mm: complex, speed_mm_s: float, acceleration_mm_s2: float
    ) -> Move:
        length_mm = abs(target_mm - self.end_mm)
        peak_mm_s = min(speed_mm_s, math.sqrt(acceleration_mm_s2 * length_mm))
        start_s = max(time_s, self.end_s)
        end_s = start_s + (
            length_mm / peak_mm_s + peak_mm_s / acceleration_mm_s2 if length_mm else 0
        )
        lag_mm = self._compute_lag_mm(self.moves[-1], self.end_mm)
        self.moves.append(
            Move(start_s, end_s, self.end_mm, target_mm, 0, peak_mm_s, acceleration_mm_s2, lag_mm)
        )
        return self.moves[-1]

    def find_move(self, time_s: float) -> Move:
        """Return the last move that has started by `time_s`, or else the oldest one."""
        return next((m for m in reversed(self.moves) if m.start_s <= time_s), self.moves[0])

    def find_pending_moves(self, time_s: float) -> list[Move]:
        newest_first = takewhile(
            lambda move: move.end_s > time_s and move.start_s != move.end_s, reversed(self.moves)
        )
        return list(newest_first)[::-1]

    def get_motor_position_mm(self, time_s: float) -> complex:
        return self.find_move(time_s).compute_state(time_s)[0]

    def get_carriage_position_mm(self, move: Move, time_s: float) -> complex:
        """Return the carriage's position during or after `move`, including backlash."""
        motors_mm = move.compute_state(time_s)[0]
        return motors_mm - self._compute_lag_mm(move, motors_mm)

    def get_antenna_position_mm(self, time_s: float) -> complex:
        """Return the carriage's position plus the mast's deflection and ringing."""
        move = self.find_move(time_s)
        if (idle_s := time_s - move.end_s) > 20 * RESONANCE_DECAY_S:
            return self.get_carriage_position_mm(move, time_s)
        offset_mm = move.compute_deflection_mm(time_s)
        if idle_s > 0:
            offset_mm += min(RINGING_AMPLITUDE_MM, abs(move.end_mm - move.start_mm)) * (
                math.exp(-idle_s / RESONANCE_DECAY_S)
                * math.sin(2 * math.pi * RESONANCE_HZ * idle_s)
            )
        return self.get_carriage_position_mm(move, time_s) + move.direction * offset_mm

    def decelerate_to_rest(self, time_s: float) -> list[Move]:
        """Brake from `time_s` on, and return the moves that this interrupts."""
        interrupted_moves, move = self.find_pending_moves(time_s), self.find_move(time_s)
        start_mm, speed_mm_s = move.compute_state(time_s)
        braking_move = replace(
            move,
            start_s=time_s,
            end_s=time_s + speed_mm_s / move.acceleration_mm_s2,
            start_mm=start_mm,
            end_mm=start_mm + move.direction * speed_mm_s**2 / (2 * move.acceleration_mm_s2),
            initial_speed_mm_s=speed_mm_s,
            peak_speed_mm_s=speed_mm_s,
            lag_mm=self._compute_lag_mm(move, start_mm),
        )
        self._replace_queue(braking_move)
        return interrupted_moves

    def stop_immediately(self, time_s: float) -> None:
        if time_s < self.end_s:
            motors_mm = self.get_motor_position_mm(time_s)
            lag_mm = self._compute_lag_mm(self.find_move(time_s), motors_mm)
            self._replace_queue(_create_standstill(motors_mm, time_s, lag_mm))

    def shift_end(self, offset_mm: complex) -> None:
        self.moves[-1] = replace(self.moves[-1], end_mm=self.end_mm + offset_mm)

    def _compute_lag_mm(self, move: Move, motors_mm: complex) -> complex:
        lag_mm = move.lag_mm + motors_mm - move.start_mm
        x, y = (min(max(part, 0), self._backlash_mm) for part in (lag_mm.real, lag_mm.imag))
        return complex(x, y)

    def _replace_queue(self, move: Move) -> None:
        while len(self.moves) > 1 and self.moves[-1].start_s > move.start_s:
            self.moves.pop()
        self.moves.append(move)


def _create_standstill(position_mm: complex, time_s: float, lag_mm: complex) -> Move:
    return Move(time_s, time_s, position_mm, position_mm, 0, 0, 1, lag_mm)
