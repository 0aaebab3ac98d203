"""`acquire check`: tests a whole rig, and reports each problem with its remedy."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from acquisition.csi import estimate_signal_and_noise, find_dead_antennas
from acquisition.dataset.quality import describe_survey
from acquisition.errors import InputError, RigError
from acquisition.hardware.rig import Rig, check_origin_known, connect_rig
from acquisition.plan import select_tables
from acquisition.progress import Progress, no_progress
from acquisition.scan.preflight.mechanics import measure_backlash
from acquisition.scan.preflight.orientation import (
    WHOLE_AREA,
    Hypothesis,
    Orientation,
    describe_remedy,
    measure_orientation,
)
from acquisition.scan.preflight.settling import measure_settling
from acquisition.scan.preflight.wiring import check_format, check_wiring
from acquisition.simulation import provide_hardware
from acquisition.testbed import SourceCapabilities, find_testbed
from acquisition.utils.arrays import ComplexArray
from drivers.errors import HardwareError

_RATE_WINDOW_S = 2.0


@dataclass(frozen=True)
class Finding:
    """`text` states the result and, unless `verdict` is "ok", the remedy."""

    subject: str
    verdict: Literal["ok", "warning", "fault"]
    text: str


def check(
    testbed: str | Path | None = None,
    *,
    tables: Sequence[int] | None = None,
    at_origin: bool = False,
    progress: Progress = no_progress,
) -> list[Finding]:
    """Test the rig, moving its tables over their whole areas.

    The list ends at a fault that later tests depend on.
    """
    description, file = find_testbed(testbed)
    if not SourceCapabilities.from_testbed(description).follows_tables:
        raise InputError("A replay has no rig to check. Start the simulator without --replay.")
    numbers = select_tables(description, None, tables)
    check_origin_known(description, numbers, at_origin)
    findings = [Finding("Testbed", "ok", "SIMULATED: no real hardware.")] * description.simulated
    try:
        with (
            provide_hardware(description, file) as connected,
            connect_rig(connected, numbers) as rig,
        ):
            findings.extend(_check_rig(rig, progress))  # Keeps those before an exception.
            rig.tables.move_to(rig.tables.get_start_positions_mm())
    except (HardwareError, InputError) as error:
        findings.append(Finding("Rig", "fault", str(error)))
    return findings


def _check_rig(rig: Rig, progress: Progress) -> Iterator[Finding]:
    tables = rig.tables
    yield from _check_feed(rig)
    frame = rig.capturer.read_frames(0, 1)[0].csi
    check_format(rig.testbed, frame)
    yield _check_antennas(frame[rig.capturer.users])
    for number in tables.numbers:
        tables.check_travel(number, tables.configs[number].get_corners_mm())
        yield from _check_settings(rig, number)
    tables.run_homing(tables.numbers)
    try:
        check_wiring(rig)
    except RigError as error:
        yield Finding("Wiring", "fault", str(error))
        return
    yield Finding("Wiring", "ok", "Each table moves its own user.")
    settling = measure_settling(rig)
    yield Finding("Settling", "ok", f"A scan waits {rig.capturer.settle_s:.2f} s after each move.")
    if settling.moving_s:
        yield Finding(
            "Latency",
            "warning",
            f"Frames show a move {settling.moving_s:.2f} s after its end. Raise station.latency_s "
            f"to {rig.testbed.station.latency_s + settling.moving_s:.2f}.",
        )
    for number, backlash in measure_backlash(rig).items():
        x, y = backlash.backlash_mm
        yield Finding(
            f"Table {number}",
            "ok",
            f"Backlash of {x:.2f} and {y:.2f} mm, which a scan compensates to "
            f"{backlash.repeatability_mm:.2f} mm.",
        )
    yield from _check_orientations(rig, progress)
    probed = [number for number in tables.numbers if tables.can_probe_switches(number)]
    for number, in_position in zip(probed, tables.probe_switches(probed), strict=True):
        if not in_position:
            yield Finding(
                f"Table {number}",
                "fault",
                "Its switches moved by 0.3 mm or more. Check its belts, and lower $120 and $121.",
            )
    tables.run_homing(probed)


def _check_feed(rig: Rig) -> Iterator[Finding]:
    station, config = rig.capturer.station, rig.testbed.station
    started_s = time.monotonic()
    rig.capturer.read_frames(0, 1)
    delay_s, arrivals = time.monotonic() - started_s, []
    with closing(station.live()) as live:
        for frame in live:
            arrivals.append((time.monotonic(), frame.number))
            if arrivals[-1][0] - arrivals[0][0] > _RATE_WINDOW_S:
                break
    duration_s, number_increase = np.subtract(arrivals[-1], arrivals[0])
    yield Finding(
        "Feed",
        "ok",
        f"{(len(arrivals) - 1) / duration_s:.1f} frames a second; a capture takes {delay_s:.2f} s.",
    )
    if not 0.7 < number_increase * config.frame_period_s / duration_s < 1.4:
        yield Finding(
            "Feed",
            "fault",
            f"Frame numbers increase by {number_increase / duration_s:.0f} a second. Set "
            f"station.frame_period_s to {duration_s / max(number_increase, 1):.2g}.",
        )


def _check_antennas(csi: ComplexArray) -> Finding:
    signal, noise = np.mean(estimate_signal_and_noise(csi), axis=1)
    if len(dead := find_dead_antennas(signal, noise)):
        text = f"No signal on {', '.join(map(str, dead))}. Check their cables and receivers."
        return Finding("Antennas", "warning", text)
    spread_db = 10 * np.log10(signal.max() / signal.min())
    return Finding("Antennas", "ok", f"All {len(signal)} have a signal, within {spread_db:.0f} dB.")


def _check_settings(rig: Rig, number: int) -> Iterator[Finding]:
    driver, homing = rig.tables.drivers[number], rig.testbed.tables[number].homing
    values, settings = driver.setting_values, driver.settings
    unsafe_settings = {
        "Its motors are off at rest, so the carriage can drift. Set $1=255.": values.get(1) != 255,
        "Its hard limits are disabled. Set $21=1.": homing and not settings.hard_limits,
        "Its settings prevent the audit at its switches, and that by radio is less precise. "
        "Set $20=0 and $21=1, and in grblHAL clear bit 2 of $22.": (
            homing and not settings.can_probe_switches
        ),
        "Its homing pull-off is under 1 mm. Raise $27.": homing and settings.pull_off_mm < 1,
        "Its steps are over 0.1 mm. Use finer microstepping.": min(settings.steps_per_mm) < 10,
    }
    for text in filter(unsafe_settings.get, unsafe_settings):
        yield Finding(f"Table {number}", "warning", text)
    if not any(unsafe_settings.values()):
        yield Finding(
            f"Table {number}", "ok", f"{driver.firmware[0].split(' [')[0]}, with safe settings."
        )


def _check_orientations(rig: Rig, progress: Progress) -> Iterator[Finding]:
    for number, result in measure_orientation(rig, [WHOLE_AREA], progress).items():
        subject, config = f"Table {number}", rig.testbed.tables[number]
        if isinstance(result, Hypothesis):
            yield Finding(subject, "fault", describe_remedy(config, result))
        elif result is Orientation.CONFIRMED:
            geometry = describe_survey(config.survey_points, config.survey_residual_mm)
            yield Finding(subject, "ok", f"The CSI phases confirm its axes. Geometry: {geometry}.")
        else:
            text = "The CSI phases do not confirm its axes. Check antennas_mm, and survey it."
            yield Finding(subject, "warning", text)
