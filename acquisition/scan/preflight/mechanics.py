"""Measures mechanics by radio: backlash, and the origin of a table without limit switches."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from acquisition.csi import estimate_phases
from acquisition.errors import RigError
from acquisition.hardware.rig import Displacement, Rig
from acquisition.utils.arrays import ComplexArray, FloatArray
from drivers.station.client import StationError

_CONVERGED_MM = 0.05  # Three motor steps at OpenBuilds' settings.
_MAX_ERROR_MM = 0.008  # The standard error at which labels stay within 0.05 mm.
MAX_BACKLASH_MM = 3.0  # More is a loose pulley or belt, which no compensation makes repeatable.
_MAX_ITERATIONS = 6
_STABLE_PHASE_RAD = np.radians(5.0)  # 2.4 measured at rest, and as much from 0.8 mm of backlash.
_MIN_STABLE_WAVELENGTH_MM = 50.0  # Below, a label's 0.3 mm turns the common phase by 2 degrees.


@dataclass(frozen=True)
class Backlash:
    """`backlash_mm` is along x and y. `repeatability_mm` is the distance between compensated
    arrivals from opposite sides, plus two standard errors of that measurement.
    """

    backlash_mm: list[float]
    repeatability_mm: float

    def to_json(self) -> dict[str, Any]:
        return {"backlash_mm": self.backlash_mm, "repeatability_mm": self.repeatability_mm}


def measure_backlash(rig: Rig) -> dict[int, Backlash]:
    """Measure each axis's backlash near the tables' start, and make their drivers compensate it.

    One position is approached from both sides, and the distance between the two arrivals is added
    to the compensation until it vanishes. This also sets the capability `stable_phase`.
    """
    tables, starts_mm = rig.tables, rig.tables.get_start_positions_mm()
    positions_mm = {n: xy + max(rig.probe_mm, MAX_BACKLASH_MM) for n, xy in starts_mm.items()}
    estimates_mm: dict[int, list[FloatArray]] = {number: [] for number in tables.numbers}
    arrivals: list[ComplexArray] = []
    for iteration in range(_MAX_ITERATIONS):
        tables.move_to(starts_mm)
        capture = rig.capture_at(positions_mm, min_frames=4)
        rig.capturer.require_valid(capture.faults)
        arrivals.append(capture.average_csi())
        earlier = dict(zip(tables.numbers, arrivals[-1], strict=True))
        reported_mm = {number: driver.position_mm for number, driver in tables.drivers.items()}
        measured = rig.measure_displacements(positions_mm, earlier, recent=True)
        displacements = {
            number: _require_displacement(measured, number) for number in tables.numbers
        }
        for number, driver in tables.drivers.items():
            rounding_mm = np.subtract(reported_mm[number], driver.position_mm)  # To motor steps.
            residual_mm = displacements[number].offset_mm - rounding_mm
            estimates_mm[number].append(driver.backlash_mm - residual_mm)
            # Much backlash shortens the first stencil, and any estimate may be disturbed.
            biased = iteration > 0 and estimates_mm[number][0].max() > rig.probe_mm / 20
            median_mm = np.median(estimates_mm[number][int(biased) :], axis=0)
            median_mm *= median_mm > 2 * displacements[number].error_mm / np.sqrt(iteration + 1)
            x, y = median_mm.clip(0, MAX_BACKLASH_MM).tolist()
            driver.set_backlash((x, y))
        if iteration and all(
            _has_converged(each, iteration + 1) for each in displacements.values()
        ):
            break
    for number, displacement in displacements.items():
        if displacement.distance_mm > displacement.limit_mm:
            raise RigError(
                f"Table {number} arrives {displacement.distance_mm:.2f} mm apart from opposite "
                f"sides, after compensating up to {MAX_BACKLASH_MM:g} mm of backlash. Tighten its "
                "belts and pulleys, and keep the room still."
            )
    # A receiver's fault also moves the common phase, so one stable pair of arrivals suffices.
    stable_phase = rig.testbed.wavelength_mm > _MIN_STABLE_WAVELENGTH_MM and any(
        np.abs(estimate_phases(*pair).common_rad).max() < _STABLE_PHASE_RAD
        for pair in pairwise(arrivals)
    )
    rig.capturer.capabilities = replace(rig.capturer.capabilities, stable_phase=stable_phase)
    return {
        number: Backlash(
            np.round(tables.drivers[number].backlash_mm, 3).tolist(),
            round(displacement.distance_mm + 2 * displacement.error_mm, 3),
        )
        for number, displacement in displacements.items()
    }


def locate_origins(
    rig: Rig, reference: ComplexArray, recent: bool = False
) -> dict[int, Displacement]:
    """Correct the frame of each table without switches, by its user's CSI at its origin.

    Returns where each origin was found before the correction.
    """
    tables, initial = rig.tables, dict[int, Displacement]()
    remaining = {
        n: xy for n, xy in tables.get_start_positions_mm().items() if not tables.configs[n].homing
    }
    earlier = dict(zip(tables.numbers, reference, strict=True))
    for _ in range(_MAX_ITERATIONS):
        if not remaining:
            break
        displacements = rig.measure_displacements(
            remaining, {number: earlier[number] for number in remaining}, recent=recent
        )
        for number in list(remaining):
            displacement = _require_displacement(displacements, number)
            initial.setdefault(number, displacement)
            if displacement.distance_mm > 2 * displacement.error_mm:
                x, y = np.clip(
                    -displacement.offset_mm, -2 * rig.probe_mm, 2 * rig.probe_mm
                ).tolist()
                tables.drivers[number].set_position((x, y))
            if displacement.in_position:
                del remaining[number]
    if remaining:
        raise tables.create_position_lost_error(
            min(remaining), "does not match the reference CSI at its origin"
        )
    return initial


def _has_converged(displacement: Displacement, iteration_count: int) -> bool:
    precise = displacement.error_mm / iteration_count**0.5 < _MAX_ERROR_MM
    return bool(
        precise and displacement.distance_mm < max(_CONVERGED_MM, 3 * displacement.error_mm)
    )


def _require_displacement(displacements: dict[int, Displacement], number: int) -> Displacement:
    if number not in displacements:
        raise StationError(f"Table {number}'s user has invalid frames. Run `acquire check`.")
    return displacements[number]
