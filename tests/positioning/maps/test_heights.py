"""Labels and predictions at several heights."""

import numpy as np
import pytest

from acquisition.errors import InputError
from positioning.evaluation import evaluate
from positioning.maps.heights import check_single_layer
from positioning.training.train import train
from tests.support import (
    SHARED_DATA,
    create_testbed,
    needs_data,
    simulate_random_samples,
    store_dataset,
)

TESTBED = create_testbed(tables=[{}, {}], antennas_mm=[(0, 0, 1000)], station={"subcarriers": 2})
CSI, LABELS_MM = simulate_random_samples(TESTBED, 50, 300)
USERS = np.arange(100) % 2


def offset_label_heights(offset_mm):
    return LABELS_MM + np.outer(offset_mm, [0, 0, 1])


@pytest.mark.parametrize(
    "offset_mm",
    [30 * (np.arange(100) < 50), np.linspace(0, 200, 100), 0.1 * LABELS_MM[:, 1]],
    ids=["two layers", "a volume", "a slope"],
)
def test_training_refuses_several_heights(tmp_path, offset_mm):
    dataset = store_dataset(tmp_path / "a.h5", TESTBED, CSI, offset_label_heights(offset_mm))

    with pytest.raises(InputError, match="several heights in one area"):
        train(dataset.path, tmp_path / "model")


@pytest.mark.parametrize("users", [USERS, 0 * USERS], ids=["two users", "one user"])
def test_tables_may_differ_in_height_unless_they_overlap(users):
    position_mm = offset_label_heights(200 * USERS)
    check_single_layer(position_mm, users, 115, "a.h5")

    position_mm[1::2, :2] = position_mm[::2, :2]
    with pytest.raises(InputError, match="from z = 400 to 600 mm"):
        check_single_layer(position_mm, users, 115, "a.h5")


@needs_data
def test_measured_plotter_heights_form_one_layer():
    runs = [np.load(path)["position_mm"] for path in (SHARED_DATA / "techtile").glob("*.npz")]
    position_mm = np.concatenate(runs)

    check_single_layer(position_mm, np.zeros(len(position_mm), int), 326, "techtile")


def test_predictions_are_scored_with_their_heights(tmp_path):
    position_mm = offset_label_heights(np.linspace(0, 200, 100))
    dataset, path = store_dataset(tmp_path / "a.h5", TESTBED, CSI, position_mm), tmp_path / "a.csv"
    table = np.column_stack([range(100), position_mm + np.array([3, 0, 4])])

    np.savetxt(path, table, "%g", ",", header="sample,x_mm,y_mm,z_mm", comments="")
    assert evaluate(path, dataset.path).summary()["mean_mm"] == pytest.approx(5, abs=0.02)
    np.savetxt(path, table[:, :3], "%g", ",", header="sample,x_mm,y_mm", comments="")
    with pytest.raises(InputError, match=r"no z_mm column, .* several heights"):
        evaluate(path, dataset.path)
