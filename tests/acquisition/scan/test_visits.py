"""The selection of revisits, on simulated CSI without a scan."""

from dataclasses import replace

import numpy as np
import pytest

from acquisition.plan.route import generate_grid_points
from acquisition.scan.visits import Visits, select_nearest
from hardware_sim.station.channel import Channel
from tests.support import create_testbed

TESTBED = create_testbed(tables=[{}])
ROOM_MM = generate_grid_points(TESTBED.tables[0], 5, 40)


def measure_visits(slip_mm):
    channel = Channel(TESTBED, 7)
    csi = np.array([channel.measure_csi(np.array([[*xy + slip_mm, 400]]))[:1] for xy in ROOM_MM])
    return Visits.from_csi(np.arange(len(csi))[:, None], ROOM_MM[:, None], csi)


def select_revisits(visits):
    candidates = visits.find_discontinuities(
        0, TESTBED.tables[0], ROOM_MM, TESTBED.wavelength_mm, antennas=np.ones(64, bool)
    )
    return set(select_nearest(candidates, ROOM_MM))


@pytest.mark.parametrize("slip_mm", [(0.56, 0), (0, 0.56)])
def test_cancelling_slips_are_revisited_wherever_they_start_and_end(slip_mm):
    exact, slipped = measure_visits(np.zeros(2)), measure_visits(np.array(slip_mm))
    missed = []
    for stop_count in (1, 2, 7, 9):  # A grid row has nine stops.
        for start in range(len(ROOM_MM) - stop_count + 1):
            stops, features = np.arange(start, start + stop_count), exact.features.copy()
            features[stops] = slipped.features[stops]
            if not select_revisits(replace(exact, features=features)).intersection(stops):
                missed.append((start, stop_count))

    assert not missed
    assert len(select_revisits(exact)) < 15


def test_label_errors_at_the_start_of_each_sweep_cause_no_revisit():
    exact, displaced = measure_visits(np.zeros(2)), measure_visits(np.array([0, 0.5]))
    swept = np.arange(len(ROOM_MM)) % 9 > 0
    features = np.where(swept[:, None, None, None], exact.features, displaced.features)

    assert not select_revisits(replace(exact, features=features, swept=swept))
