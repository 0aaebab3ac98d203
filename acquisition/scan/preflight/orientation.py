"""Whether a table's axes point as its testbed says, tested by a matched filter on the CSI.

Along a path, the line-of-sight phase at antenna a is -k d[stop, a]. A hypothesis predicts the
distances d, and its coherence is the fraction of the power that they explain:

    mean over a of |mean over stops of exp(j k d[stop, a]) H[stop, a]|^2,   with |H[stop, a]| = 1

It does not depend on the receivers' phases. Without a line of sight it is about 1 / stops.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from acquisition.csi import average_subbands
from acquisition.errors import RigError
from acquisition.hardware.rig import Rig
from acquisition.progress import Progress, no_progress
from acquisition.testbed import TableConfig, Testbed, format_placement
from acquisition.utils.arrays import EPSILON, BoolArray, ComplexArray, FloatArray

# The thresholds separate correct from incorrect testbeds in simulated and ray-traced rooms.
_MIN_COHERENCE = 0.15
_MIN_COHERENCE_GAIN = 3.6  # Over 1 / stops, which unrelated phases give.
_MAX_OVERLAP = 0.93  # Above it, two hypotheses predict the same phases.
_MIN_CONTRAST = 0.5  # Of the measured to the predicted margin over each alternative.
# A refusal needs these multiples of the coherence of each other explanation. A compact array is
# itself nearly a point, so a point scatterer only counts if it fits clearly better.
_MIN_RATIO_TO_TESTBED, _MIN_RATIO_TO_WALL, _MIN_RATIO_TO_SCATTERER = 2.0, 1.2, 0.8
_SEARCH_RANGES_MM = np.geomspace(300, 10_000, 16)
_SEARCH_HEIGHTS_MM = (0, 700, 1500)  # Of a scatterer, above or below the user's antenna.
_SEARCH_DIRECTIONS = np.exp(2j * np.pi * np.arange(120) / 120).view(float).reshape(-1, 2)
_MIN_VALID_FRACTION = 0.8  # Of a path's stops.


class Orientation(StrEnum):
    CONFIRMED = "confirmed"
    UNCHECKED = "unchecked"


@dataclass(frozen=True)
class Hypothesis:
    """A placement of a table. `conjugate` means that the feed's I and Q are swapped."""

    table: TableConfig
    conjugate: bool = False


@dataclass(frozen=True)
class Stage:
    """A loop of `stop_count` stops around a square at the area's first corner."""

    side_wavelengths: float
    stop_count: int


WHOLE_AREA = Stage(math.inf, 40)
STAGES = (Stage(1.0, 8), Stage(3.5, 16), WHOLE_AREA)  # 10, 27 and 78 s at 2.61 GHz.


def check_orientation(rig: Rig) -> dict[int, Orientation]:
    """Return each homed table's orientation, or raise RigError if the CSI contradicts one."""
    orientations, remedies = {}, []
    for number, result in measure_orientation(rig, STAGES).items():
        if isinstance(result, Hypothesis):
            remedies.append(
                f"Table {number}: {describe_remedy(rig.testbed.tables[number], result)}"
            )
        else:
            orientations[number] = result
    if remedies:
        raise RigError(" ".join(remedies))
    return orientations


def measure_orientation(
    rig: Rig, stages: Sequence[Stage], progress: Progress = no_progress
) -> dict[int, Orientation | Hypothesis]:
    """Run each stage on the tables that are not yet confirmed, and return them to their starts.

    A Hypothesis in the result contradicts the testbed. Only the stage WHOLE_AREA gives one.
    """
    testbed, numbers = rig.testbed, rig.tables.numbers
    results: dict[int, Orientation | Hypothesis] = dict.fromkeys(numbers, Orientation.UNCHECKED)
    for stage in stages:
        paths_mm = {
            number: plan_path(
                testbed, testbed.tables[number], rig.tables.get_travel_limits_mm(number), stage
            )
            for number in numbers
            if results[number] is Orientation.UNCHECKED
        }
        if not (paths_mm := {number: path for number, path in paths_mm.items() if len(path)}):
            break
        csi, valid = _capture_paths(rig, paths_mm, stage.stop_count, progress)
        for number, path_mm in paths_mm.items():
            index = numbers.index(number)
            if (stops := valid[:, index]).mean() >= _MIN_VALID_FRACTION:
                result = classify_orientation(
                    testbed, testbed.tables[number], path_mm[stops], csi[stops, index]
                )
                if stage == WHOLE_AREA or result is Orientation.CONFIRMED:
                    results[number] = result
    rig.tables.move_to(rig.tables.get_start_positions_mm())
    return results


def plan_path(
    testbed: Testbed, table: TableConfig, limits_mm: FloatArray, stage: Stage
) -> FloatArray:
    """Return (stops, 2) in the table's frame, inside its area and its (low, high) `reach_mm`.

    The stops are unevenly spaced, against aliasing. An area under a wavelength gives none.
    """
    low_mm = np.maximum(table.margin_mm, limits_mm[0])
    size_mm = np.minimum(np.add(table.margin_mm, table.area_mm), limits_mm[1]) - low_mm
    if size_mm.min() < 0 or size_mm.max() < testbed.wavelength_mm:
        return np.empty((0, 2))
    jitter = np.random.default_rng(0).uniform(-0.4, 0.4, stage.stop_count)
    jitter[:: stage.stop_count // 4] = 0  # The corners.
    sides = 4 * (np.arange(stage.stop_count) + jitter) / stage.stop_count
    loop = [np.interp(sides, range(5), corners) for corners in ((0, 1, 1, 0, 0), (0, 0, 1, 1, 0))]
    size_mm = np.minimum(size_mm, stage.side_wavelengths * testbed.wavelength_mm)
    return np.asarray(low_mm + np.column_stack(loop) * size_mm)


def normalise_frames(frames: ComplexArray) -> ComplexArray:
    """Return the mean along the first axis of sub-band CSI with unit norm at each antenna.

    The frames are not aligned, so an unstable common phase lowers every hypothesis's coherence.
    """
    subbands = average_subbands(frames)
    return np.asarray(
        (subbands / np.linalg.norm(subbands, axis=-1, keepdims=True).clip(EPSILON)).mean(0)
    )


def classify_orientation(
    testbed: Testbed, table: TableConfig, path_mm: FloatArray, csi: ComplexArray
) -> Orientation | Hypothesis:
    """Test `table` against its alternatives, on (stops, antennas, bands) from `normalise_frames`.

    Returns the alternative, if one clearly fits better.
    """
    placements = _list_placements(table)
    hypotheses = [Hypothesis(each, conjugate) for conjugate in (False, True) for each in placements]
    paths_mm = np.array([each.to_room(path_mm) for each in placements])
    antennas_mm = np.subtract(testbed.antennas_mm, (0, 0, table.origin_mm[2]))
    steering = _compute_steering(paths_mm, antennas_mm, testbed.wavelength_mm)
    steering = np.concatenate([steering, steering.conj()])
    coherence = _compute_coherence(steering, csi)
    best = int(coherence.argmax())
    if coherence[best] < max(_MIN_COHERENCE, _MIN_COHERENCE_GAIN / len(path_mm)):
        return Orientation.UNCHECKED

    # The coherences that a line of sight alone would give, if the testbed is right.
    overlap = _compute_coherence(steering, steering[0, ..., None])
    distinct = overlap < _MAX_OVERLAP
    # With swapped I and Q, some placements nearly cancel on a short path, so any lead suffices.
    contrast = np.repeat([_MIN_CONTRAST, 0], len(placements))
    leads = coherence[0] - coherence > contrast * coherence[0] * (1 - overlap)
    if distinct[1 : len(placements)].all() and leads[distinct].all():
        return Orientation.CONFIRMED

    if coherence[best] <= _MIN_RATIO_TO_TESTBED * coherence[0]:
        return Orientation.UNCHECKED
    # Without a line of sight, one strong reflection can make a correct table look mirrored.
    wall = _fit_wall(paths_mm[0], antennas_mm, testbed.wavelength_mm, csi)
    scatterer = _fit_scatterer(paths_mm[0], testbed.wavelength_mm, csi)
    if coherence[best] <= max(_MIN_RATIO_TO_WALL * wall, _MIN_RATIO_TO_SCATTERER * scatterer):
        return Orientation.UNCHECKED
    return hypotheses[best]


def describe_remedy(table: TableConfig, hypothesis: Hypothesis) -> str:
    """Return the changes to the testbed that turn `table` into `hypothesis`."""
    changes = ["change station.format.iq_order"] * hypothesis.conjugate
    if hypothesis.table != table:
        changes.append(f"set {', '.join(format_placement(hypothesis.table))}")
    return (
        f"The CSI phases contradict the testbed, and fit if you {' and '.join(changes)}. "
        "Check antennas_mm, and survey the table with `acquire move --fit`."
    )


def _capture_paths(
    rig: Rig, paths_mm: dict[int, FloatArray], stop_count: int, progress: Progress
) -> tuple[ComplexArray, BoolArray]:
    """Return (stops, tables, antennas, bands) CSI, and which (stops, tables) passed validation."""
    csi, valid = [], []
    with progress("Orientation", stop_count, 0) as advance:
        for stop in range(stop_count):
            capture = rig.capture_at(
                {number: path[stop] for number, path in paths_mm.items()}, 2, 4
            )
            csi.append(normalise_frames(np.array(capture.csi)))
            valid.append(capture.valid)
            advance(1)
    return np.array(csi), np.array(valid)


def _list_placements(table: TableConfig) -> list[TableConfig]:
    """Return `table`, then its quarter turns and mirror images about its origin and its centre."""
    centre_mm = table.get_corners_mm().mean(axis=0)
    rotated = [
        table.model_copy(
            update={"rotation_deg": (table.rotation_deg + angle_deg) % 360, "mirrored": mirrored}
        )
        for mirrored in (table.mirrored, not table.mirrored)
        for angle_deg in (0, 90, 180, 270)
    ][1:]
    centred = []
    for each in rotated:
        x, y = (each.origin_mm[:2] + centre_mm - each.get_corners_mm().mean(axis=0)).tolist()
        centred.append(each.model_copy(update={"origin_mm": (x, y, table.origin_mm[2])}))
    return [table, *rotated, *centred]


def _fit_wall(
    path_mm: FloatArray, antennas_mm: FloatArray, wavelength_mm: float, csi: ComplexArray
) -> float:
    """Return the highest coherence of the path's image in any vertical wall around the rig."""
    occupied_mm, highest = np.concatenate([path_mm, antennas_mm[:, :2]]), 0.0
    for normal in _SEARCH_DIRECTIONS:
        walls_mm = (occupied_mm @ normal).max() + _SEARCH_RANGES_MM
        images_mm = path_mm + 2 * np.subtract.outer(walls_mm, path_mm @ normal)[..., None] * normal
        steering = _compute_steering(images_mm, antennas_mm, wavelength_mm)
        highest = max(highest, float(_compute_coherence(steering, csi).max()))
    return highest


def _fit_scatterer(path_mm: FloatArray, wavelength_mm: float, csi: ComplexArray) -> float:
    """Return the highest coherence of a wave that reaches all antennas by way of one point."""
    points_mm = path_mm.mean(axis=0) + np.kron(_SEARCH_RANGES_MM[:, None], _SEARCH_DIRECTIONS)
    highest = 0.0
    for height_mm in _SEARCH_HEIGHTS_MM:
        scatterers_mm = np.insert(points_mm, 2, height_mm, axis=1)
        steering = _compute_steering(path_mm[None], scatterers_mm, wavelength_mm).T
        highest = max(highest, float(_compute_coherence(steering, csi).max()))
    return highest


def _compute_steering(
    paths_mm: FloatArray, antennas_mm: FloatArray, wavelength_mm: float
) -> ComplexArray:
    """Return exp(-j k d) as (paths, stops, antennas), for (paths, stops, 2) in the plane z = 0."""
    x, y, z = antennas_mm.T
    distances_mm = np.sqrt((paths_mm[..., :1] - x) ** 2 + (paths_mm[..., 1:] - y) ** 2 + z**2)
    phases = (2 * np.pi / wavelength_mm * distances_mm).astype(np.float32)
    return np.asarray(np.cos(phases) - 1j * np.sin(phases))


def _compute_coherence(steering: ComplexArray, csi: ComplexArray) -> FloatArray:
    """Return the coherence of (stops, antennas, bands) CSI with each steering array."""
    sums = steering.conj().transpose(2, 0, 1) @ csi.transpose(1, 0, 2) / len(csi)
    return np.asarray(np.vecdot(sums, sums).real.mean(axis=0))
