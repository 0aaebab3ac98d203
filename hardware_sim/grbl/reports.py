"""The settings and report formats of OpenBuilds' two-axis build of GRBL 1.1g."""

from hardware_sim.grbl.gcode import Interpreter

BANNER = "\r\nGrbl 1.1g ['$' for help]"
BUILD_INFO = ["[VER:1.1g.20181112:ACRO1515]", "[OPT:V,15,128]"]
# The simulator models $10 status mask, $13 reports in inches, $20 soft limits, $21 hard limits,
# $22 homing, $23 homing direction mask, $24 locate and $25 seek feed in mm/min, $26 debounce in
# ms and $27 pull-off in mm. For X, with Y one higher: $100 steps/mm, $110 maximum feed in mm/min,
# $120 acceleration in mm/s^2 and $130 travel in mm.
OPENBUILDS_SETTINGS: dict[int, float] = {
    **{0: 10, 1: 255, 2: 0, 3: 1, 4: 1, 5: 0, 6: 0, 10: 1, 11: 0.01, 12: 0.002, 13: 0},
    **{20: 0, 21: 1, 22: 1, 23: 7, 24: 100, 25: 1000, 26: 250, 27: 5, 30: 1000, 31: 0, 32: 1},
    **{100: 57.143, 101: 57.143, 102: 57.143, 110: 5000, 111: 5000, 112: 5000},
    **{120: 500, 121: 500, 122: 500, 130: 1300, 131: 1300, 132: 70},
}


class ReportFormatter:
    """Formats replies by the current settings, and counts down to the WCO and Ov fields."""

    def __init__(self, settings: dict[int, float]) -> None:
        self._settings = settings
        self.offset_countdown = self._override_countdown = 0

    def format_status(
        self,
        state: str,
        machine_mm: complex,
        offset_mm: complex,
        speed_mm_s: float,
        free_blocks: int,
        free_bytes: int,
        pins: str,
    ) -> str:
        mask = int(self._settings[10])
        position_mm = machine_mm if mask & 1 else machine_mm - offset_mm
        fields = [state, f"{'M' if mask & 1 else 'W'}Pos:{self._format_vector(position_mm)}"]
        if mask & 2:
            fields.append(f"Bf:{free_blocks},{free_bytes}")
        fields.append(f"FS:{self._format_feed(speed_mm_s * 60)},0")
        if pins:
            fields.append(f"Pn:{pins}")
        is_busy = state not in ("Idle", "Alarm")
        self.offset_countdown -= 1
        if self.offset_countdown < 0:
            self.offset_countdown = 29 if is_busy else 9
            self._override_countdown = self._override_countdown or 1
            fields.append(f"WCO:{self._format_vector(offset_mm)}")
        self._override_countdown -= 1
        if self._override_countdown < 0:
            self._override_countdown = 19 if is_busy else 9
            fields.append("Ov:100,100,100")
        return f"<{'|'.join(fields)}>"

    def format_settings(self) -> list[str]:
        return [
            f"${key}={value:.{3 if key >= 100 or key in (11, 12, 24, 25, 27) else 0}f}"
            for key, value in self._settings.items()
        ]

    def format_modes(self, interpreter: Interpreter) -> str:
        return "[GC:G{motion} G{system} G17 G{units} G{distance} G94 M5 M9 T0 F{feed} S0]".format(
            **interpreter.modes, feed=self._format_feed(interpreter.feed_mm_min)
        )

    def format_parameters(self, interpreter: Interpreter) -> list[str]:
        offsets_mm = {**interpreter.work_offsets_mm, 28: 0j, 30: 0j, 92: interpreter.g92_offset_mm}
        zero_vector = self._format_vector(0j)
        return [
            *(f"[G{code}:{self._format_vector(mm)}]" for code, mm in offsets_mm.items()),
            f"[TLO:{zero_vector.split(',')[0]}]",
            f"[PRB:{zero_vector}:0]",
        ]

    def _format_feed(self, feed_mm_min: float) -> str:
        return f"{feed_mm_min / 25.4:.1f}" if self._settings[13] else f"{feed_mm_min:.0f}"

    def _format_vector(self, point_mm: complex) -> str:
        unit_mm, digits = (25.4, 4) if self._settings[13] else (1, 3)
        return ",".join(f"{mm / unit_mm:z.{digits}f}" for mm in (point_mm.real, point_mm.imag, 0))
