"""The subset of GRBL 1.1's G-code that an XY-table needs: no arcs, probing or spindle."""

import re
from dataclasses import dataclass, field

_WORD = re.compile(r"([A-Z])([-+]?(?:\d+\.?\d*|\.\d+))?|(.)")
_MODAL_GROUPS = {
    **dict.fromkeys((0, 1, 2, 3), "motion"),
    **dict.fromkeys((4, 10, 53, 92), "non_modal"),
    **dict.fromkeys((20, 21), "units"),
    **dict.fromkeys((90, 91), "distance"),
    **dict.fromkeys(range(54, 60), "system"),
    17: "plane",
    94: "feed_mode",
}


class GrblError(Exception):
    """Rejects a line with `error:<code>`. Its one argument is GRBL's status code:

    1 expected a command letter, 2 bad number format, 3 invalid `$` statement, 4 negative value,
    5 homing disabled, 8 not idle, 9 G-code locked out, 11 line too long, 15 jog exceeds the travel,
    20 unsupported command, 21 modal group violation, 22 undefined feed rate, 24 axis command
    conflict, 25 repeated word, 28 missing value word, 33 invalid target.
    """


@dataclass(frozen=True)
class Block:
    """The actions of one line, in machine coordinates."""

    target_mm: complex | None
    feed_mm_min: float | None  # None for a rapid move.
    dwell_s: float | None
    changes_offsets: bool


@dataclass
class Interpreter:
    """The modal state, which a reset clears. `work_offsets_mm` (G54 to G59) survives a reset."""

    work_offsets_mm: dict[int, complex]
    modes: dict[str, int] = field(
        default_factory=lambda: {"motion": 0, "units": 21, "distance": 90, "system": 54}
    )
    g92_offset_mm: complex = 0j
    feed_mm_min: float = 0.0

    @property
    def work_offset_mm(self) -> complex:
        return self.work_offsets_mm[self.modes["system"]] + self.g92_offset_mm

    def interpret_line(self, line: str, position_mm: complex, is_jog: bool = False) -> Block:
        codes, words = _parse_words(line)
        non_modal = codes.pop("non_modal", None)
        modes = self.modes | codes
        unit_mm = 25.4 if modes["units"] == 20 else 1.0
        feed_mm_min = words["F"] * unit_mm if "F" in words else 0.0 if is_jog else self.feed_mm_min
        has_target = non_modal not in (10, 92) and ("X" in words or "Y" in words)
        if non_modal in (4, 10) and "P" not in words:
            raise GrblError(28)
        if has_target and (is_jog or modes["motion"] == 1) and not feed_mm_min:
            raise GrblError(22)
        if modes["motion"] > 1:
            raise GrblError(33 if feed_mm_min else 22)  # Every arc is rejected.
        if non_modal == 10 and (words.get("L") != 2 or not 1 <= words["P"] <= 6):
            raise GrblError(20)

        def resolve_axis_words(base_mm: complex, default_mm: complex) -> complex:
            return complex(
                base_mm.real + words["X"] * unit_mm if "X" in words else default_mm.real,
                base_mm.imag + words["Y"] * unit_mm if "Y" in words else default_mm.imag,
            )

        offset_mm = self.work_offsets_mm[modes["system"]] + self.g92_offset_mm
        if not is_jog:
            self.modes, self.feed_mm_min = modes, feed_mm_min
        if non_modal == 10:
            system = 53 + int(words["P"])
            self.work_offsets_mm[system] = resolve_axis_words(0j, self.work_offsets_mm[system])
        elif non_modal == 92:
            self.g92_offset_mm += position_mm - resolve_axis_words(offset_mm, position_mm)
        base_mm = 0j if non_modal == 53 else position_mm if modes["distance"] == 91 else offset_mm
        return Block(
            target_mm=resolve_axis_words(base_mm, position_mm) if has_target else None,
            feed_mm_min=feed_mm_min if is_jog or modes["motion"] == 1 else None,
            dwell_s=words["P"] if non_modal == 4 else None,
            changes_offsets=non_modal in (10, 92) or "system" in codes,
        )


def _parse_words(line: str) -> tuple[dict[str, int], dict[str, float]]:
    """Return the G codes by modal group, and the other words' values by letter."""
    codes: dict[str, int] = {}
    words: dict[str, float] = {}
    for letter, number, invalid_character in _WORD.findall(line):
        if invalid_character or not number:
            raise GrblError(1 if invalid_character else 2)
        value = float(number)
        if letter == "G" and value in _MODAL_GROUPS:
            if (group := _MODAL_GROUPS[int(value)]) in codes:
                raise GrblError(24 if group == "motion" else 21)
            codes[group] = int(value)
        elif letter not in "FIJLNPXYZ":
            raise GrblError(20)
        elif letter in words:
            raise GrblError(25)
        else:
            words[letter] = value
    return codes, words
