import h5py
import numpy as np
import pytest

from acquisition.dataset import Dataset
from acquisition.dataset.exchange import import_dataset
from acquisition.dataset.verify import verify
from acquisition.errors import InputError
from acquisition.plan.route import generate_grid_points
from hardware_sim.station.channel import Channel
from tests.support import SHARED_DATA, create_testbed, needs_data, run_acquire, store_dataset

TESTBED = create_testbed(tables=[{}])


@pytest.fixture
def samples():
    position_mm = np.insert(generate_grid_points(TESTBED.tables[0], 5, 100), 2, 400, axis=1)
    channel = Channel(TESTBED, 0)
    return np.concatenate(
        [channel.measure_csi(label_mm[None]) for label_mm in position_mm]
    ), position_mm


def test_a_valid_dataset_passes(tmp_path, samples):
    result = run_acquire("verify", store_dataset(tmp_path / "a.h5", TESTBED, *samples).path)

    assert (result.returncode, "No problem" in result.stdout) == (0, True)


def test_faulty_rows_are_reported_and_their_neighbours_are_not(tmp_path, samples):
    csi, position_mm = samples
    csi[[0, 200]] = csi[[200, 0]]
    csi[100] = csi[103]
    dataset = store_dataset(tmp_path / "a.h5", TESTBED, csi, position_mm)
    with h5py.File(dataset.path, "r+") as file:
        file["csi"][300, 5, 5] += 1 / 256
        file["valid"][400] = file["audited"][410] = False

    result = verify(dataset.path)

    assert result.inconsistent_rows.tolist() == [0, 100, 200]
    assert [result.corrupt_rows, result.invalid_rows, result.unaudited_rows] == [
        [300],
        [400],
        [410],
    ]
    assert run_acquire("verify", dataset.path).returncode == 1


@needs_data
def test_measured_samples_agree_with_their_neighbours(tmp_path):
    dataset = import_dataset(SHARED_DATA / "measured" / "ULA_lab_LoS", tmp_path / "a.h5")
    result = verify(dataset.path)

    assert (result.problems, result.compared_count) == ({}, 9)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("csi", (441, 10**6, 100), "1,000,000 antennas"),
        ("events", (10**12,), "events, which exceeds the file's size"),
    ],
)
def test_oversized_array_shapes_are_rejected_before_reading(
    tmp_path, samples, name, shape, message
):
    path = store_dataset(tmp_path / "a.h5", TESTBED, *samples).path
    with h5py.File(path, "r+") as file:
        file.create_dataset(name, shape, file.pop(name).dtype)

    with pytest.raises(InputError, match=message):
        Dataset(path).events()
