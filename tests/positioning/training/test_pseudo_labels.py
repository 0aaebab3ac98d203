"""Semi-supervised training with an unlabelled recording."""

import numpy as np

from positioning.evaluation import evaluate
from positioning.training.train import train
from tests.support import create_testbed, simulate_random_samples, store_dataset


def test_pseudo_labels_reduce_the_error_of_sparse_labels(tmp_path):
    testbed = create_testbed("dis", tables=[{}])
    sparse = store_dataset(
        tmp_path / "few.h5", testbed, *simulate_random_samples(testbed, 70, 600)
    ).path
    test = store_dataset(
        tmp_path / "test.h5", testbed, *simulate_random_samples(testbed, 300, 600, seed=1)
    ).path
    csi, position_mm = simulate_random_samples(testbed, 800, 600, seed=2)
    recording = store_dataset(
        tmp_path / "walk.h5", testbed, csi, np.full_like(position_mm, np.nan)
    ).path

    supervised, semi_supervised = (
        train(sparse, tmp_path / "a", epochs=4),
        train([recording, sparse], tmp_path / "b", epochs=4),
    )

    assert semi_supervised.metadata.sample_counts["model-labelled"] > 300
    supervised_mm, semi_supervised_mm = (
        evaluate(m.directory, test).summary()["median_mm"] for m in (supervised, semi_supervised)
    )
    assert semi_supervised_mm < 0.85 * supervised_mm
