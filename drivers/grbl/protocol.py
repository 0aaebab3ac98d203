"""The serial protocol of GRBL 1.1 and grblHAL, as pure parsing and formatting functions."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

Point = tuple[float, float]

STATUS_QUERY = b"?"
FEED_HOLD = b"!"
SOFT_RESET = b"\x18"
MM_PER_INCH = 25.4

LIMIT_ALARM = 1
# Homing again cannot clear these: soft limits, the door, failed homing, and grblHAL's emergency
# stop and hardware faults (its alarms.h).
UNRECOVERABLE_ALARMS = (2, 7, 8, 9, 10, *range(13, 23))
_GRBL_ALARMS = {
    1: "hit a limit switch",
    2: "received a target beyond its soft limits",
    3: "was reset during a move",
    6: "was reset during homing",
    7: "had its safety door opened during homing",
    8: "could not pull off its limit switch",
    9: "found no limit switch while homing (three-axis firmware also looks for a Z switch)",
    10: "found no second limit switch while homing a dual-motor axis",
    11: "must be homed before it moves",
}
_GRBLHAL_ALARMS = _GRBL_ALARMS | {
    10: "has its emergency stop pressed",
    12: "has a limit switch engaged",
    15: _GRBL_ALARMS[10],
    16: "failed its power-on self-test",
    17: "has a motor fault",
    18: "has an invalid homing configuration",
}
_INTERLOCK_PINS = {"E": 10, "F": 17}  # grblHAL's letters in the Pn field, and their alarms.

_NUMBER = r"-?\d+\.\d{3,}"
_VECTOR = rf"({_NUMBER}),({_NUMBER})(?:,{_NUMBER})*"
_STATUS = re.compile(rf"<([A-Z][a-z]+(?::\d+)?)\|([MW])Pos:{_VECTOR}((?:\|[^<>|]*)*)>")
_OFFSET_FIELD = re.compile(rf"\|WCO:{_VECTOR}(?:\||$)")
_PINS_FIELD = re.compile(r"\|Pn:([A-Za-z]+)")
_PARAMETER = re.compile(rf"\[(G5\d(?:\.\d)?|G92|TLO):{_VECTOR}[:\]]")
_SETTING = re.compile(r"\$(\d+)=(-?\d+(?:\.\d*)?)")
# grblHAL keeps network names and passwords here, and settings are published with the dataset.
_PRIVATE_SETTINGS = {*range(70, 80), *range(300, 340), *range(530, 535)}


class State(StrEnum):
    """Prefixes of a status report's first field, which may continue with a substate."""

    IDLE, RUN, JOG, ALARM = "Idle", "Run", "Jog", "Alarm"
    HOLD, HOLD_DECELERATING, DOOR = "Hold", "Hold:1", "Door"


@dataclass(frozen=True)
class Status:
    """One status report, in millimetres."""

    state: str
    position_mm: Point
    in_work_frame: bool
    work_offset_mm: Point | None
    pins: str

    @property
    def is_moving(self) -> bool:
        """grblHAL reports Run:1 while a feed hold is pending."""
        return self.state.startswith((State.RUN, State.JOG, State.HOLD_DECELERATING))

    @property
    def interlock_alarm(self) -> int | None:
        """The alarm code of grblHAL's emergency stop or motor fault input, while it is asserted."""
        name, _, substate = self.state.partition(":")
        codes = (
            code
            for pin, code in _INTERLOCK_PINS.items()
            if pin in self.pins or substate == str(code)
        )
        return next(codes, None) if name == State.ALARM else None


@dataclass(frozen=True)
class Settings:
    """The subset of `$$` that motion depends on. Pairs are (X, Y)."""

    steps_per_mm: Point
    speed_mm_s: Point
    acceleration_mm_s2: Point
    travel_mm: Point
    inches: bool
    homing: bool
    homes_negative: tuple[bool, bool]
    seek_mm_s: float
    locate_mm_s: float
    pull_off_mm: float
    soft_limits: bool
    hard_limits: bool
    can_unlock_at_switch: bool  # Whether $X clears a hard limit alarm without a homing cycle.
    reports_pins: bool  # Whether status reports have the Pn field.

    @property
    def can_probe_switches(self) -> bool:
        """Whether a move onto a limit switch is accepted, observable, and can be reversed."""
        usable = self.can_unlock_at_switch if self.hard_limits else self.reports_pins
        return self.homing and not self.soft_limits and usable

    @classmethod
    def from_values(cls, values: Mapping[int, float]) -> "Settings":
        """Raise ValueError with the setting's name, such as `$100`, if it is absent or invalid."""

        def get_positive(number: int) -> float:
            if values.get(number, 0) <= 0:
                raise ValueError(f"${number}")
            return values[number]

        def get_axis_pair(number: int, scale: float = 1) -> Point:
            return get_positive(number) * scale, get_positive(number + 1) * scale

        def has_bit(number: int, bit: int) -> bool:
            return bool(int(values.get(number, 0)) >> bit & 1)

        def get_homing_speed_mm_s(common_setting: int, x_setting: int) -> float:
            return (
                min(get_axis_pair(x_setting) if has_bit(22, 9) else [get_positive(common_setting)])
                / 60
            )

        # In grblHAL, $10, $21 and $22 are bit masks, and $44 to $49 list the axes that $H homes.
        has_extended_settings = 44 in values and 45 in values
        homes_both_axes = not has_extended_settings or all(
            any(has_bit(number, axis) for number in range(44, 50)) for axis in (0, 1)
        )
        strict_limits = has_bit(21, 1)
        requires_homing = has_bit(22, 2) and not has_bit(22, 6)  # Bit 6 overrides the lock.
        for number in (13, 22, 23, 27):
            if number not in values:
                raise ValueError(f"${number}")
        return cls(
            steps_per_mm=get_axis_pair(100),
            speed_mm_s=get_axis_pair(110, 1 / 60),
            acceleration_mm_s2=get_axis_pair(120),
            travel_mm=get_axis_pair(130),
            inches=bool(values[13]),
            homing=has_bit(22, 0) and homes_both_axes,
            homes_negative=(has_bit(23, 0), has_bit(23, 1)),
            seek_mm_s=get_homing_speed_mm_s(25, 190),
            locate_mm_s=get_homing_speed_mm_s(24, 180),
            pull_off_mm=values[27],
            soft_limits=has_bit(20, 0),
            hard_limits=has_bit(21, 0),
            can_unlock_at_switch=not strict_limits and not requires_homing,
            reports_pins=not has_extended_settings or has_bit(10, 4),
        )

    def compute_move_duration_s(self, start_mm: Point, end_mm: Point) -> float:
        span_mm = abs(end_mm[0] - start_mm[0]), abs(end_mm[1] - start_mm[1])
        return compute_move_duration_s(span_mm, self.speed_mm_s, self.acceleration_mm_s2)

    def compute_max_homing_duration_s(self) -> float:
        """Return an upper bound on one homing cycle, from GRBL's search distances."""
        seek_mm = 1.5 * max(self.travel_mm) + 2 * self.pull_off_mm
        return seek_mm / self.seek_mm_s + 5 * self.pull_off_mm / self.locate_mm_s


def compute_move_duration_s(span_mm: Point, speed_mm_s: Point, acceleration_mm_s2: Point) -> float:
    """Return a rapid move's duration: a trapezoidal speed profile within each axis's limits."""
    if not (moving_axes := [axis for axis in (0, 1) if span_mm[axis]]):
        return 0.0
    # Speed and acceleration are normalised by the move's length.
    speed_per_s = min(speed_mm_s[axis] / span_mm[axis] for axis in moving_axes)
    acceleration_per_s2 = min(acceleration_mm_s2[axis] / span_mm[axis] for axis in moving_axes)
    peak_per_s = min(speed_per_s, math.sqrt(acceleration_per_s2))
    return 1 / peak_per_s + peak_per_s / acceleration_per_s2


def parse_status(line: str, inches: bool) -> Status | None:
    """Parse a status report. Return None for a corrupt report, and for any other line."""
    if not (match := _STATUS.fullmatch(line)):
        return None
    state, coordinate_frame, x, y, fields = match.groups()
    offset, pins = _OFFSET_FIELD.search(fields), _PINS_FIELD.search(fields)
    return Status(
        state=state,
        position_mm=_parse_point_mm(x, y, inches),
        in_work_frame=coordinate_frame == "W",
        work_offset_mm=_parse_point_mm(offset[1], offset[2], inches) if offset else None,
        pins=pins[1] if pins else "",
    )


def parse_settings(lines: Iterable[str]) -> dict[int, float]:
    matches = filter(None, map(_SETTING.fullmatch, lines))
    return {int(m[1]): float(m[2]) for m in matches if int(m[1]) not in _PRIVATE_SETTINGS}


def parse_work_offset(lines: Iterable[str], inches: bool) -> Point | None:
    """Return machine minus work position in mm from the replies to `$G` and `$#`, or None."""
    active_systems: list[str] = []
    offsets_mm = {"TLO": (0.0, 0.0)}  # GRBL 1.1 has a tool offset along Z only.
    for line in lines:
        if line.startswith("[GC:"):
            active_systems = re.findall(r"G5[4-9](?:\.\d)?", line)
        elif match := _PARAMETER.match(line):
            offsets_mm[match[1]] = _parse_point_mm(match[2], match[3], inches)
    names = [*active_systems, "G92", "TLO"]
    if len(active_systems) != 1 or any(name not in offsets_mm for name in names):
        return None
    return sum(offsets_mm[name][0] for name in names), sum(offsets_mm[name][1] for name in names)


def is_banner(line: str) -> bool:
    return "for help]" in line or line.startswith(("Grbl ", "GrblHAL "))


def is_grblhal(banner: str) -> bool:
    """In its compatibility modes grblHAL announces itself as Grbl 1.1f.

    GRBL's own 1.1f also matches, and is unaffected by the handling of grblHAL.
    """
    return "GrblHAL" in banner or "Grbl 1.1f" in banner


def describe_alarm(code: int, is_grblhal: bool) -> str:
    """Return an alarm's cause. Code 10 has different meanings in GRBL 1.1h and grblHAL."""
    return (_GRBLHAL_ALARMS if is_grblhal else _GRBL_ALARMS).get(code, "raised an alarm")


def parse_alarm_code(line: str) -> int:
    """Return the code in a line such as ALARM:1, or 0 if it is corrupt."""
    code = line.removeprefix("ALARM:")
    return int(code) if code.isdecimal() else 0


def find_startup_moves(lines: Iterable[str]) -> list[str]:
    """Return the start-up lines in a reply to `$N` that move the carriage or set an offset."""
    return [line for line in lines if re.match(r"\$N\d=.*([XY]|G28|G30)", line, re.IGNORECASE)]


def format_linear_move(machine_mm: Point, speed_mm_s: float) -> str:
    return f"G21G90G94G53G1X{machine_mm[0]:.3f}Y{machine_mm[1]:.3f}F{60 * speed_mm_s:.0f}"


def format_rapid_move(machine_mm: Point) -> str:
    """Return a G0 command that is independent of the modal units, distance mode and offsets."""
    return f"G21G90G53G0X{machine_mm[0]:.3f}Y{machine_mm[1]:.3f}"


def _parse_point_mm(x: str, y: str, inches: bool) -> Point:
    scale = MM_PER_INCH if inches else 1.0
    return float(x) * scale, float(y) * scale
