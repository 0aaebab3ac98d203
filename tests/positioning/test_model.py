"""Evaluation, prediction and recalibration of one default model, trained through the command."""

import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from acquisition.dataset import Dataset
from acquisition.errors import InputError
from positioning.evaluation import evaluate
from positioning.model import Model
from positioning.model_format import Subset
from positioning.predictions import predict
from positioning.recalibration import recalibrate
from positioning.training.mapping.radio_map_fit import RadioMapFit
from positioning.training.uncertainty import calibrate_uncertainty
from tests.support import (
    create_testbed,
    draw_phases,
    invoke_positioning,
    run_positioning,
    simulate_random_samples,
    store_dataset,
    store_scan,
)

TESTBED = create_testbed("ula", tables=[{}, {}])
SIDE_MM, DEAD_ANTENNA = 350, 5


def simulate_samples(*arguments, **options):
    csi, position_mm = simulate_random_samples(TESTBED, *arguments, **options)
    csi[:, DEAD_ANTENNA] = 0
    return csi, position_mm


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    store_dataset(directory / "a.h5", TESTBED, *simulate_samples(400, SIDE_MM))
    store_dataset(directory / "b.h5", TESTBED, *simulate_samples(400, SIDE_MM, seed=1))
    store_dataset(directory / "test.h5", TESTBED, *simulate_samples(500, SIDE_MM, seed=2))
    output = invoke_positioning(
        "train", directory / "a.h5", directory / "b.h5", "--out", directory / "model", "--epochs", 8
    )
    assert "SIMULATED samples: 1,360 train, 160 validation, 80 test" in output
    return directory


@pytest.fixture(scope="module")
def model(directory):
    return Model(directory / "model")


def test_model_beats_the_baseline_with_a_calibrated_radius(directory):
    result = run_positioning("evaluate", "model", "test.h5", "--json", cwd=directory)
    summary = json.loads(result.stdout)
    means_mm = {name: metrics["mean_mm"] for name, metrics in summary["methods"].items()}

    assert means_mm["refined"] < 0.3 < means_mm["network"] < means_mm["nearest_neighbour"]
    assert 0.9 < summary["within_radius"] < 0.99
    assert summary["flagged"] < 0.01
    assert (summary["split"], summary["samples"], list(summary["users"])) == (
        "separate",
        1000,
        ["0", "1"],
    )
    for name in ("cdf.png", "error_map.png"):
        assert (directory / "evaluation" / "model-on-test" / name).stat().st_size > 10_000


def test_out_of_distribution_csi_is_flagged(model):
    rng = np.random.default_rng(0)
    out_of_distribution = {
        "another room": simulate_samples(50, SIDE_MM, room=1)[0],
        "outside the areas": simulate_samples(50, 300, shift_mm=SIDE_MM + 100)[0],
        "new receiver phases": simulate_samples(50, SIDE_MM)[0] * np.exp(7j * rng.random((64, 1))),
        "noise": rng.standard_normal((50, 64, 200)).view(complex),
        "silence": np.zeros((64, 100), complex),
    }
    for name, csi in out_of_distribution.items():
        locations = model.locate(csi)
        assert not locations.recognised.any(), name
        assert np.isinf(locations.radius_mm).all()
        assert np.isfinite(locations.position_mm).all()


def test_position_is_invariant_to_batching_phase_gain_and_timing(directory, model):
    csi = Dataset(directory / "test.h5").csi[:70]
    shifted = csi * 40 * np.exp(1j * (2 + 0.3 * np.arange(100)))
    single_mm = np.concatenate([model.locate(sample).position_mm for sample in shifted])

    assert np.abs(single_mm - model.locate(csi).position_mm).max() < 0.05


@pytest.mark.parametrize(
    ("csi", "message"),
    [
        (np.ones((100, 64), complex), r"\(64, 100\).* not complex128 of shape \(100, 64\)"),
        (np.ones((64, 100)), "not float64"),
        (np.full((64, 100), np.nan, complex), "NaN"),
        (np.full((64, 100), 1e200, complex), "overflow float32"),
    ],
)
def test_invalid_csi_is_rejected(model, csi, message):
    with pytest.raises(InputError, match=message):
        model.locate(csi)


def test_validation_rejects_a_map_that_increases_the_error(directory, model):
    test, locator = Dataset(directory / "test.h5"), model.locator
    shifted_map = replace(locator.reference, first_node_mm=locator.reference.first_node_mm + 25)
    shifted_map = replace(
        shifted_map, nodes=shifted_map.nodes @ np.linalg.inv(shifted_map.whitener)
    )
    unrefined = replace(locator, reference=model.fingerprints)
    residuals = np.eye(len(shifted_map.whitener), dtype=np.complex64)

    selected, errors_mm = calibrate_uncertainty(
        unrefined,
        RadioMapFit(shifted_map, residuals),
        lambda: [test.csi],
        test.position_mm[:, :2],
        list,
    )

    assert errors_mm["refined"] > errors_mm["network"]
    assert (selected.calibration.refined, selected.reference) == (False, model.fingerprints)


def test_evaluation_excludes_training_samples(directory, model, tmp_path):
    renamed = shutil.copy(directory / "b.h5", tmp_path / "other.h5")
    held_out = np.sort(
        model.split.row[(model.split.subset == Subset.TEST) & (model.split.dataset == 1)]
    )
    predict(model.directory, renamed, tmp_path / "all.csv")
    trained_rows = np.setdiff1d(np.arange(800), held_out)
    trained_only = store_dataset(
        tmp_path / "s.h5",
        TESTBED,
        *(a[trained_rows] for a in simulate_samples(400, SIDE_MM, seed=1)),
    )

    assert np.array_equal(evaluate(model.directory, renamed).rows, held_out)
    assert np.array_equal(evaluate(tmp_path / "all.csv", renamed).rows, held_out)
    assert len(model.fingerprints.quantised_taps) == 1360
    with pytest.raises(InputError, match="no test"):
        evaluate(model.directory, trained_only.path)


def test_predict_writes_rows_in_order_and_never_overwrites(directory):
    first, second = (
        run_positioning("predict", "model", "test.h5", "--out", "p.csv", cwd=directory)
        for _ in range(2)
    )
    rows = list(csv.DictReader((directory / "p.csv").read_text().splitlines()))
    evaluation = evaluate(directory / "p.csv", directory / "test.h5")

    assert (first.returncode, second.returncode) == (0, 1)
    assert [int(row["sample"]) for row in rows] == list(range(1000))
    assert evaluation.summary()["mean_mm"] < 0.3


def test_csv_with_other_locale_and_units_is_evaluated(directory, model, tmp_path):
    truth_mm, file = Dataset(directory / "test.h5").position_mm, tmp_path / "theirs.csv"
    lines = [f"{n};{(truth_mm[n, 0] + 3) / 10:.4f};{truth_mm[n, 1] - 4:.4f}" for n in (7, 2)]
    text = "\r\n".join(["My model", "Sample;X (cm);y_mm", *lines]).replace(".", ",")
    file.write_text(text, "utf-8-sig")

    assert evaluate(file, directory / "test.h5").summary()["mean_mm"] == pytest.approx(5, abs=0.01)
    with pytest.raises(InputError, match="lacks 998 of the 1,000 test samples"):
        evaluate(file, directory / "test.h5", like=model.directory)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (create_testbed("ura"), "another array: antenna"),
        (
            create_testbed("ula", antennas_mm=TESTBED.antennas_mm[:8]),
            "another array, of 8 antennas",
        ),
        (create_testbed("ula", station={"carrier_hz": 3.5e9}), "another carrier, .* 3,491.09"),
    ],
)
def test_another_rig_is_refused(model, tmp_path, other, message):
    data = store_dataset(tmp_path / "other.h5", other, *simulate_random_samples(other, 2, 100))

    with pytest.raises(InputError, match=message):
        predict(model.directory, data.path, tmp_path / "p.csv")
    assert not (tmp_path / "p.csv").exists()


@pytest.mark.parametrize("name", ["model.json", "network.onnx", "radiomap.safetensors"])
def test_error_names_a_truncated_file(model, tmp_path, name):
    copy = shutil.copytree(model.directory, tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:300])

    with pytest.raises(InputError, match=f"{name} is missing or damaged"):
        Model(copy)


def test_model_runs_without_pytorch_and_holds_no_paths(directory, model):
    code = (
        "import sys; sys.modules.update(torch=None, scipy=None);"
        "from positioning.evaluation import evaluate; evaluate('model', 'test.h5')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=directory, check=True)
    for file in model.directory.iterdir():
        assert file.suffix in (".json", ".safetensors", ".onnx", ".csv")
        assert b"site-packages" not in file.read_bytes()


def store_restarted_dataset(path, stop_count, seed, **options):
    csi, position_mm = simulate_samples(stop_count, SIDE_MM, seed=seed, **options)
    receivers = np.random.default_rng(0).random((64, 1))
    phasors = np.exp(
        2j * np.pi * (receivers + np.random.default_rng(seed).random((len(csi), 1, 1)))
    )
    return store_dataset(path, TESTBED, (csi * phasors).astype(np.complex64), position_mm).path


def test_recalibration_restores_a_model_after_a_power_cycle(directory, tmp_path):
    calibration_data, test = (
        store_restarted_dataset(tmp_path / "few.h5", 5, 3),
        store_restarted_dataset(tmp_path / "test.h5", 200, 4),
    )

    output = invoke_positioning(
        "recalibrate", directory / "model", calibration_data, "--out", tmp_path / "new"
    )

    assert "recalibrated on 10 SIMULATED samples" in output
    before, after = (evaluate(m, test).summary() for m in (directory / "model", tmp_path / "new"))
    assert (before["flagged"], after["flagged"] < 0.02, after["mean_mm"] < 0.4) == (1, True, True)
    assert after["methods"]["nearest_neighbour"]["mean_mm"] < 20
    with pytest.raises(InputError, match="they are no test"):
        evaluate(tmp_path / "new", calibration_data)
    reverted = recalibrate(tmp_path / "new", directory / "a.h5", tmp_path / "back").model
    assert evaluate(reverted.directory, directory / "test.h5").summary()["mean_mm"] < 0.3


@pytest.mark.parametrize(
    ("stop_count", "options", "message"),
    [
        (1, {}, "4 or more positions"),
        (9, {"shift_mm": 800}, "has 0"),
        (9, {"room": 1}, "have moved"),
    ],
)
def test_recalibration_rejects_too_few_positions_and_a_changed_room(
    directory, tmp_path, stop_count, options, message
):
    data = store_restarted_dataset(tmp_path / "few.h5", stop_count, 3, **options)
    with pytest.raises(InputError, match=message):
        recalibrate(directory / "model", data, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_labels_at_another_height_than_the_models_are_refused(model, tmp_path):
    csi, position_mm = simulate_samples(5, SIDE_MM, seed=3)
    raised = store_dataset(
        tmp_path / "raised.h5", TESTBED, csi, position_mm + np.array([0, 0, 30])
    ).path

    with pytest.raises(InputError, match=r"z = 430 mm, where the model was trained at z = 400"):
        evaluate(model.directory, raised)
    with pytest.raises(InputError, match="z = 430 mm"):
        recalibrate(model.directory, raised, tmp_path / "new")


def test_one_dead_receiver_of_64_does_not_prevent_recalibration(model, tmp_path):
    csi, position_mm = simulate_samples(60, SIDE_MM, seed=3)
    states = [draw_phases(0, TESTBED) * (np.arange(64) != 0)]
    calibration_data = store_scan(tmp_path / "few.h5", TESTBED, csi[:20], position_mm[:20], states)
    later = store_scan(tmp_path / "later.h5", TESTBED, csi[20:], position_mm[20:], states)

    restored = recalibrate(model.directory, calibration_data.path, tmp_path / "new").model

    locations = restored.locate(later.csi)
    errors_mm = np.hypot(*(locations.position_mm - later.position_mm[:, :2]).T)
    assert restored.metadata.recalibration.unusable_antennas == [0]
    assert np.mean(locations.recognised & (errors_mm < locations.radius_mm)) > 0.8


def test_recalibration_refuses_a_shifted_table(model, tmp_path):
    csi, position_mm = (array[::2] for array in simulate_samples(8, SIDE_MM, seed=3))
    calibration_data = store_dataset(
        tmp_path / "few.h5", TESTBED, csi, position_mm + np.array([0, 2, 0])
    )

    with pytest.raises(InputError, match=r"about \(0, -2\) mm from their labels"):
        recalibrate(model.directory, calibration_data.path, tmp_path / "new")
