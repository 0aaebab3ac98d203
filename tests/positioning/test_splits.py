import numpy as np
import pytest
from scipy.spatial import KDTree

from acquisition.errors import InputError
from positioning.model_format import Subset
from positioning.splits import split_samples
from tests.support import create_testbed, store_dataset

TESTBED = create_testbed(antennas_mm=[(0, 0, 1000)], station={"subcarriers": 2})


def store_grid(path, side_count=100, frame_count=1):
    points = 5.0 * np.mgrid[0:side_count, 0:side_count, 0:1].reshape(3, -1).T.repeat(
        frame_count, axis=0
    )
    rng = np.random.default_rng(side_count)
    points += rng.uniform(-0.01, 0.01, points.shape)
    return store_dataset(path, TESTBED, rng.random((len(points), 1, 4), "f4").view("c8"), points)


def compute_distances_to_training_mm(split):
    return KDTree(split.position_mm[split.get_indices(Subset.TRAIN)]).query(
        split.position_mm[split.get_indices(Subset.TEST)]
    )[0]


def test_random_split_is_85_10_5_by_position(tmp_path):
    split = split_samples([store_grid(tmp_path / "a.h5", frame_count=3)], "random", 115, seed=0)

    assert np.bincount(split.subset).tolist() == pytest.approx([25_500, 3000, 1500], abs=6)
    assert compute_distances_to_training_mm(split).min() > 4


def test_patches_hold_whole_squares_out(tmp_path):
    split = split_samples([store_grid(tmp_path / "a.h5", side_count=250)], "patches", 115, seed=0)

    assert 0.05 <= len(split.get_indices(Subset.TEST)) / len(split.subset) < 0.07
    assert compute_distances_to_training_mm(split).max() > 50


def test_sample_keys_are_independent_of_file_and_row_order(tmp_path):
    first = store_grid(tmp_path / "a.h5", side_count=20)
    copy = store_dataset(tmp_path / "b.h5", TESTBED, first.csi[::-1], first.position_mm[::-1])
    remeasured = store_dataset(tmp_path / "c.h5", TESTBED, first.csi * 2, first.position_mm)
    split = split_samples([first], "random", 115, seed=0)

    assert np.array_equal(split.find_subsets(copy, 399 - split.row), split.subset)
    assert (split.find_subsets(remeasured, split.row) == Subset.NEW).all()


def test_transfer_keeps_source_training_samples_out_of_the_test_set(tmp_path):
    first, other = (
        store_grid(tmp_path / "a.h5", side_count=20),
        store_grid(tmp_path / "b.h5", side_count=21),
    )
    source_split = split_samples([first], "random", 115, seed=0)
    trained_rows = source_split.row[source_split.subset <= Subset.VALIDATION]

    for data in (first, other):
        transfer_split = split_samples([data], "random", 115, seed=1).inherit_subsets(source_split)
        assert (transfer_split.find_subsets(first, trained_rows) <= Subset.VALIDATION).all()


def test_too_few_positions_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"40 positions or more, .* has 9"):
        split_samples(
            [store_grid(tmp_path / "a.h5", side_count=3, frame_count=10)], "random", 115, seed=0
        )
