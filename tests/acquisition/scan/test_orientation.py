"""Mirrored and rotated axes, detected from the CSI phases."""

from contextlib import contextmanager

import numpy as np
import pytest

from acquisition.errors import RigError
from acquisition.hardware.rig import connect_rig
from acquisition.scan.preflight.orientation import (
    STAGES,
    WHOLE_AREA,
    Hypothesis,
    Orientation,
    check_orientation,
    classify_orientation,
    normalise_frames,
    plan_path,
)
from acquisition.simulation import simulate
from acquisition.testbed import load_testbed
from hardware_sim.station.channel import Channel
from tests.support import create_testbed

TRAVEL_LIMITS_MM = np.array([(5, 5), (1295, 1295)])
MIRRORED_X = {"origin_mm": (1382, 1130, 400), "rotation_deg": 180, "mirrored": True}
EIGHT_ANTENNAS_MM = create_testbed("ula").antennas_mm[28:36]


@contextmanager
def connect_homed_rig(true_testbed, described_testbed):
    with simulate(true_testbed) as file:
        connected = load_testbed(file)
        tables = [
            table.model_copy(update={"port": simulated.port})
            for table, simulated in zip(described_testbed.tables, connected.tables, strict=True)
        ]
        numbers = list(range(len(tables)))
        with connect_rig(
            connected.model_copy(update={"tables": tuple(tables)}), numbers
        ) as hardware:
            hardware.tables.run_homing(numbers)
            hardware.capturer.settle_s = 0.15
            yield hardware


def classify_tables(testbed, channel, stage=WHOLE_AREA, *, true_testbed=None, impair=np.asarray):
    """Each table's result on four frames at each stop, without the time of a simulator."""
    paths_mm = [plan_path(testbed, table, TRAVEL_LIMITS_MM, stage) for table in testbed.tables]
    true_tables = (true_testbed or testbed).tables
    room_mm = np.stack([t.to_room(p) for t, p in zip(true_tables, paths_mm, strict=True)], axis=1)
    frames = np.array([channel.measure_csi(stop) for stop in np.insert(room_mm, 2, 400, axis=2)])
    csi = normalise_frames(impair(np.array([frames] * 4)))
    return [
        classify_orientation(testbed, table, paths_mm[index], csi[:, index])
        for index, table in enumerate(testbed.tables)
    ]


def test_correct_rig_is_confirmed_in_the_first_stage_and_a_small_area_is_unchecked():
    testbed = create_testbed("dis", tables=[{}, {"rotation_deg": 31.5}, {"area_mm": (20, 20)}])
    with connect_homed_rig(testbed, testbed) as hardware:
        orientations = check_orientation(hardware)

        assert orientations == {0: "confirmed", 1: "confirmed", 2: "unchecked"}
        assert hardware.capturer.elapsed_s < 25  # With homing. The second stage adds 26 s.
        for number, start_mm in hardware.tables.get_start_positions_mm().items():
            assert hardware.tables.drivers[number].position_mm == pytest.approx(start_mm, abs=0.02)


def test_a_mirrored_table_is_refused_with_its_true_placement():
    true_testbed, described = (
        create_testbed(tables=[{}, MIRRORED_X]),
        create_testbed(tables=[{}, {}]),
    )
    with connect_homed_rig(true_testbed, described) as hardware, pytest.raises(RigError) as caught:
        check_orientation(hardware)

    assert str(caught.value).startswith("Table 1: ")
    assert "[1382.0, 1130.0, 400.0], rotation_deg = 180, mirrored = true" in str(caught.value)


def test_swapped_i_and_q_are_not_reported_as_a_rotation():
    testbed = create_testbed(tables=[{}, {}])

    assert classify_tables(testbed, Channel(testbed, 0), impair=np.conj) == [
        Hypothesis(table, conjugate=True) for table in testbed.tables
    ]


@pytest.mark.parametrize("area_mm", [300, 1250])
def test_a_wall_reflection_without_line_of_sight_is_not_a_mirrored_table(area_mm):
    testbed = create_testbed(
        antennas_mm=EIGHT_ANTENNAS_MM, tables=[{"area_mm": (area_mm, area_mm)}] * 4
    )
    for wall_index in range(4):
        channel = Channel(testbed, wall_index)
        channel._path_gains *= np.arange(channel._path_gains.shape[-1]) == 1 + wall_index

        assert set(classify_tables(testbed, channel)) <= set(Orientation)


def test_a_scatterer_without_line_of_sight_is_not_a_rotated_table():
    testbed = create_testbed(antennas_mm=EIGHT_ANTENNAS_MM, tables=[{}])
    channel = Channel(testbed, 0)
    channel._path_gains *= np.arange(channel._path_gains.shape[-1]) == 15  # The first scatterer.
    channel._path_gains *= 10
    channel._scatterers_mm[0] = (-2200, 300, 900)

    assert classify_tables(testbed, channel) == [Orientation.UNCHECKED]


@pytest.mark.parametrize("stage", STAGES)
def test_a_random_common_phase_leaves_the_orientation_unchecked(stage):
    testbed, rng = create_testbed(antennas_mm=EIGHT_ANTENNAS_MM), np.random.default_rng(0)

    def rotate_frames(frames):
        return frames * np.exp(2j * np.pi * rng.random((*frames.shape[:3], 1, 1)))

    results = classify_tables(testbed, Channel(testbed, 0), stage, impair=rotate_frames)

    assert results == [Orientation.UNCHECKED] * 4


@pytest.mark.parametrize("true_table", [{}, MIRRORED_X])
def test_a_mirror_image_that_the_antennas_cannot_resolve_is_unchecked(true_table):
    on_the_axis_mm = [(732, 0, 800 + 70 * index) for index in range(8)]
    testbed = create_testbed(antennas_mm=on_the_axis_mm, tables=[{}, {}])
    true_testbed = create_testbed(antennas_mm=on_the_axis_mm, tables=[{}, true_table])

    results = classify_tables(testbed, Channel(true_testbed, 0), true_testbed=true_testbed)

    assert results == [Orientation.CONFIRMED, Orientation.UNCHECKED]


def test_path_stays_inside_the_area_and_the_travel_limits():
    testbed = create_testbed(tables=[{"margin_mm": (0, 40), "area_mm": (2000, 300)}])
    path_mm = plan_path(testbed, testbed.tables[0], TRAVEL_LIMITS_MM, WHOLE_AREA)

    assert (path_mm.min(axis=0).tolist(), path_mm.max(axis=0).tolist()) == ([5, 40], [1295, 340])
