"""The hardware that a controller drives: stepper motors, limit switches and mechanical errors."""

import math
from dataclasses import dataclass

import numpy as np

from acquisition.utils.arrays import FloatArray
from hardware_sim.grbl.carriage import Carriage, Move


@dataclass(frozen=True)
class MechanicalErrors:
    """Errors that no firmware reports. Each moving axis loses `lost_steps` in every move."""

    backlash_mm: float = 0.0
    hysteresis_mm: float = 0.0
    lost_steps: float = 0.0
    scale_error: float = 0.0
    skew_deg: float = 0.0

    @property
    def distortion(self) -> FloatArray:
        """The (2, 2) matrix from the controller's coordinates to true ones, for row vectors."""
        skew_rad, scale = math.radians(self.skew_deg), 1 + self.scale_error
        return np.array([[scale, 0], [scale * math.sin(skew_rad), scale * math.cos(skew_rad)]])


class Stage:
    """Relates the firmware's machine coordinates to the carriage's true position.

    The table's frame has its origin at the limit switches, and its axes point away from them.
    `settings` is the controller's own dictionary, so changes to it apply at once.
    """

    def __init__(
        self,
        carriage: Carriage,
        settings: dict[int, float],
        has_switches: bool,
        errors: MechanicalErrors,
    ) -> None:
        self._carriage, self._settings = carriage, settings
        self.has_switches, self.errors = has_switches, errors
        self.machine_zero_mm = 0j  # In the table's frame.
        self.pending_slip_mm = 0j  # An unreported offset, which is added to the next move.
        self.closed_switches = ""  # The axis letters, as of the last reading.
        homing_mask = int(settings[23]) if has_switches else 3
        self._signs = (1 if homing_mask & 1 else -1, 1 if homing_mask & 2 else -1)

    @property
    def planned_machine_mm(self) -> complex:
        return self.to_machine_mm(self._carriage.end_mm)

    def to_table_mm(self, machine_mm: complex) -> complex:
        return self.machine_zero_mm + self._apply_signs(machine_mm)

    def to_machine_mm(self, table_mm: complex) -> complex:
        return self.round_to_steps(self._apply_signs(table_mm - self.machine_zero_mm))

    def round_to_steps(self, point_mm: complex) -> complex:
        x, y = self._settings[100], self._settings[101]
        return complex(round(point_mm.real * x) / x, round(point_mm.imag * y) / y)

    def set_homed_position(self) -> None:
        """Assign the machine position that GRBL gives the carriage after homing."""
        pull_off_mm = self._settings[27]
        x, y = (
            pull_off_mm - self._settings[travel_setting] if sign > 0 else -pull_off_mm
            for sign, travel_setting in zip(self._signs, (130, 131), strict=True)
        )
        machine_mm = self.round_to_steps(complex(x, y))
        self.machine_zero_mm = self._carriage.end_mm - self._apply_signs(machine_mm)

    def apply_step_errors(self, target_machine_mm: complex) -> None:
        """Shift the machine zero by the lost steps and the slip of a move to this target."""
        span_mm = self._apply_signs(target_machine_mm - self.planned_machine_mm)
        x, y = (
            math.copysign(min(self.errors.lost_steps / self._settings[key], abs(axis_mm)), axis_mm)
            for key, axis_mm in ((100, span_mm.real), (101, span_mm.imag))
        )
        self.machine_zero_mm = self.machine_zero_mm + self.pending_slip_mm - complex(x, y)
        self.pending_slip_mm = 0j

    def compute_path_limit(self, span_mm: complex, x_setting: int) -> float:
        """Return the limit along `span_mm` that the X setting and the Y setting after it imply."""
        cosines = abs(span_mm.real / abs(span_mm)), abs(span_mm.imag / abs(span_mm))
        return min(
            self._settings[x_setting + axis] / cosines[axis] for axis in (0, 1) if cosines[axis]
        )

    def exceeds_soft_limits(self, machine_mm: complex | None) -> bool:
        return (
            bool(self._settings[20])
            and machine_mm is not None
            and not (
                -self._settings[130] <= machine_mm.real <= 0
                and -self._settings[131] <= machine_mm.imag <= 0
            )
        )

    def read_switches(self, time_s: float) -> str:
        self.closed_switches = self._find_closed_switches(self._carriage.find_move(time_s), time_s)
        return self.closed_switches

    def find_switch_edge_s(self, move: Move) -> float | None:
        """Bisect for the time in `move` at which the switches differ from their last reading."""
        if self._find_closed_switches(move, move.end_s) == self.closed_switches:
            return None
        low_s, high_s = move.start_s, move.end_s
        while high_s - low_s > 1e-6:
            middle_s = (low_s + high_s) / 2
            has_changed = self._find_closed_switches(move, middle_s) != self.closed_switches
            low_s, high_s = (low_s, middle_s) if has_changed else (middle_s, high_s)
        return high_s

    def _find_closed_switches(self, move: Move, time_s: float) -> str:
        # A switch closes at 0 mm, and opens again beyond hysteresis_mm.
        carriage_mm = self._carriage.get_carriage_position_mm(move, time_s)
        return "".join(
            axis
            for axis, position_mm in (("X", carriage_mm.real), ("Y", carriage_mm.imag))
            if self.has_switches
            and position_mm <= self.errors.hysteresis_mm * (axis in self.closed_switches)
        )

    def _apply_signs(self, point_mm: complex) -> complex:
        return complex(point_mm.real * self._signs[0], point_mm.imag * self._signs[1])
