"""Training options, resuming, distributed training and sparse data."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from acquisition.errors import InputError
from acquisition.testbed import create_preset
from positioning.evaluation import evaluate
from positioning.model import Model
from positioning.predictions import predict
from positioning.recalibration import recalibrate
from positioning.training.train import train
from tests.support import create_testbed, run_command, simulate_random_samples, store_dataset

SMALL_TESTBED = create_testbed(
    tables=[{}], antennas_mm=create_preset("ula").antennas_mm[28:37], station={"subcarriers": 30}
)


@pytest.fixture
def data(tmp_path):
    return store_dataset(
        tmp_path / "data.h5", SMALL_TESTBED, *simulate_random_samples(SMALL_TESTBED, 300, 200)
    ).path


def create_interrupting_progress(step_count):
    @contextmanager
    def progress(title, total, done):
        counts = []

        def advance(count):
            counts.append(count)
            if len(counts) > step_count:
                raise KeyboardInterrupt

        yield advance

    return progress


def get_validation_errors_mm(model):
    return [error for _, error in model.metadata.history]


def test_resumed_training_matches_an_uninterrupted_one_and_transfers(data, tmp_path):
    uninterrupted = train(data, tmp_path / "whole", epochs=3)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "broken", epochs=3, progress=create_interrupting_progress(60))
    with pytest.raises(InputError, match="unfinished training with other seed: 0"):
        train(data, tmp_path / "broken", epochs=3, seed=1)

    resumed = train(data, tmp_path / "broken", epochs=3, progress=create_interrupting_progress(30))
    fine_tuned = train(data, tmp_path / "further", epochs=1, start_from=uninterrupted.directory)

    assert get_validation_errors_mm(resumed) == pytest.approx(
        get_validation_errors_mm(uninterrupted), rel=1e-4
    )
    assert get_validation_errors_mm(fine_tuned)[0] < get_validation_errors_mm(uninterrupted)[0] / 2
    with pytest.raises(InputError, match="its split must be kept"):
        train(data, tmp_path / "patches", start_from=uninterrupted.directory, split="patches")
    with pytest.raises(InputError, match="never overwritten"):
        train(data, uninterrupted.directory, epochs=3)


def test_second_training_in_one_directory_is_rejected_and_removes_nothing(data, tmp_path):
    def start_second_training(*_):
        with pytest.raises(InputError, match="Another process is training"):
            train(data, tmp_path / "model", epochs=1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "model", epochs=1, progress=start_second_training)
    assert (tmp_path / "model" / "checkpoint" / "recipe.json").exists()


def test_two_processes_train_one_model(data, tmp_path):
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "positioning"
    result = run_command(
        "torchrun", *options, "train", data, "--out", tmp_path / "m", "--epochs", 3
    )

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Mean error") == 1
    assert Model(tmp_path / "m").metadata.validation_error_mm["refined"] < 5


def test_sparse_samples_give_an_unrefined_model(tmp_path):
    antennas_mm = [(20 * n, 0, 1000) for n in range(32)]
    testbed = create_testbed(antennas_mm=antennas_mm, station={"carrier_hz": 10e9})
    data = store_dataset(tmp_path / "data.h5", testbed, *simulate_random_samples(testbed, 50, 1250))
    model = train(data.path, tmp_path / "model", epochs=1)
    csi, position_mm = simulate_random_samples(testbed, 100, 1250, seed=1)
    locations = model.locate(csi)
    errors_mm = np.hypot(*(locations.position_mm - position_mm[:, :2]).T)

    assert "so it is used alone" in model.format_summary()
    assert np.array_equal(locations.position_mm, locations.network_mm)
    assert (
        errors_mm.mean()
        < 0.75 * np.hypot(*(position_mm - position_mm.mean(axis=0))[:, :2].T).mean()
    )
    assert np.mean(errors_mm <= locations.radius_mm) > 0.85
    assert not model.locate(csi * np.exp(1j * np.arange(32)[:, None] ** 2)).recognised.any()


def test_paper_model_supports_subsets_transfer_and_patches(tmp_path):
    ura, ula = (create_testbed(name, tables=[{}]) for name in ("ura", "ula"))
    first = store_dataset(tmp_path / "ura.h5", ura, *simulate_random_samples(ura, 300, 500))
    second = store_dataset(tmp_path / "ula.h5", ula, *simulate_random_samples(ula, 300, 500))
    source = train(first.path, tmp_path / "a", model="paper", antennas=8, epochs=25)
    with pytest.raises(InputError, match="antennas 8, not 64"):
        train(second.path, tmp_path / "b", start_from=source.directory)

    options = {"antennas": 8, "samples": 100, "epochs": 1, "split": "patches"}
    transferred = train(second.path, tmp_path / "b", start_from=source.directory, **options)
    summary = evaluate(transferred.directory, second.path).summary()

    assert (transferred.metadata.parameter_count, transferred.metadata.sample_counts["train"]) == (
        45_346,
        100,
    )
    assert get_validation_errors_mm(transferred)[0] < get_validation_errors_mm(source)[0] / 2
    assert (summary["split"], list(summary["methods"])) == (
        "patches",
        ["network", "nearest_neighbour"],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 1000}, "--samples must be from 20 to the 255"),
        ({"antennas": 16}, "--antennas must be from 2 to the array's 9"),
        ({"model": "resnet"}, "--model is default or paper"),
        ({"start_from": "nowhere"}, "nowhere is not a finished model"),
    ],
)
def test_invalid_options_create_no_directory(data, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(data, tmp_path / "model", **options)
    assert not (tmp_path / "model").exists()


def test_datasets_of_two_rigs_are_refused(data, tmp_path):
    other = store_dataset(
        tmp_path / "other.h5", create_testbed(), *simulate_random_samples(create_testbed(), 2, 100)
    )

    with pytest.raises(InputError, match=r"other\.h5 cannot be trained on with .* another array"):
        train([data, other.path], tmp_path / "model")


def test_transfer_refuses_other_tensor_names(tmp_path):
    stored = Path(__file__).parents[2] / "formats" / "1"
    source = shutil.copytree(stored / "model", tmp_path / "source")
    weights = safetensors.numpy.load_file(path := source / "network.safetensors")
    weights["renamed.weight"] = weights.pop("dense.weight")
    safetensors.numpy.save_file(weights, path)

    with pytest.raises(InputError, match=r"differ in 2 tensor names, such as 'dense\.weight'"):
        train(stored / "scan.h5", tmp_path / "model", start_from=source, epochs=1)
    assert not (tmp_path / "model").exists()


def test_every_output_file_is_synced_under_a_temporary_name(data, tmp_path, monkeypatch):
    synced, fsync, out = set(), os.fsync, tmp_path / "out"

    def record_fsync(descriptor):
        inode = os.fstat(descriptor).st_ino
        if not any(path.stat().st_ino == inode for path in out.glob("[!.]*/[!.]*")):
            synced.add(inode)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    model = train(data, out / "model", epochs=1)
    recalibrate(model.directory, data, out / "restored")
    predict(model.directory, data, out / "predictions" / "a.csv")

    paths = list(out.glob("*/*"))
    assert len(paths) > 20
    assert [path for path in paths if path.stat().st_ino not in synced] == []
