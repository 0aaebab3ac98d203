"""Files that releases stored load in this version, and new files use the same names.

The files in formats/ never change. Format 1 is simulated: a fly scan of 8 antennas by 12
subcarriers during which the base station restarted, a recalibrated default model of it, a paper
model of its 2 central antennas, and the answers of both models.
"""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

from acquisition.dataset import Dataset
from acquisition.dataset.verify import verify
from acquisition.pages.report import report
from acquisition.scan.provenance import load_plan
from positioning.evaluation import evaluate
from positioning.model import Model
from positioning.recalibration import recalibrate
from positioning.training.train import train

FORMAT_1 = Path(__file__).parent / "formats" / "1"
DATASET_PATH = FORMAT_1 / "scan.h5"
TENSOR_NAMES = {
    "earlierstates.safetensors": "corrections max_mismatch",
    "fingerprints.safetensors": "counts position_mm",
    "floor.safetensors": "inside corner_mm pixel_mm",
    "heights.safetensors": "position_mm",
    "radiomap.safetensors": "nodes whitener pitch_mm first_node_mm grid",
    "references.safetensors": "table origin_mm csi",
    "split.safetensors": "dataset row key position_mm part inherited",
    "tapbasis.safetensors": "shapes",
}
DEFAULT_LAYERS = ["convolution", "dense", "norm", "cells"] + [
    f"blocks.{block}.{layer}" for block in (0, 1) for layer in (0, 1, 3)
]
WEIGHT_NAMES = {
    "default": {"mean", "scale", "centres_mm", "offset_weight", "offset_bias"}
    | {f"{layer}.{kind}" for layer in DEFAULT_LAYERS for kind in ("weight", "bias")},
    "paper": {f"{kind}.{layer}" for kind in ("kernels", "biases") for layer in range(17)},
}
METADATA_KEYS = (
    "format_version software recipe simulated antenna_position_mm subcarrier_hz parameters samples "
    "calibration validation_error_mm history recalibration unusable_antennas excluded_samples"
)
OPTION_KEYS = "architecture datasets antennas samples start_from split epochs seed"


def read_json(path):
    return json.loads(path.read_text())


def read_tensor_names(directory):
    return {path.name: set(load_file(path)) for path in directory.glob("*.safetensors")}


@pytest.fixture(
    scope="module",
    params=[("default", "model", 8), ("paper", "paper_model", 2)],
    ids=lambda p: p[0],
)
def fine_tuned(request, tmp_path_factory):
    """A stored model after one more epoch, and the names in that epoch's checkpoint."""
    architecture, name, antenna_count = request.param
    directory = tmp_path_factory.mktemp(architecture) / "model"
    result = SimpleNamespace(architecture=architecture, source=FORMAT_1 / name, directory=directory)

    @contextmanager
    def record_checkpoint(*_):
        yield lambda count: None
        result.checkpoint_tensors = read_tensor_names(directory / "checkpoint")
        result.checkpoint_options = read_json(directory / "checkpoint" / "recipe.json")

    # With the stored models' seed of 0, a new network would begin with weights close to theirs.
    options = {"antennas": antenna_count, "epochs": 1, "seed": 1, "progress": record_checkpoint}
    train(DATASET_PATH, directory, start_from=result.source, **options)
    return result


def test_stored_dataset_loads_and_verifies(tmp_path):
    dataset = Dataset(DATASET_PATH)
    plan = load_plan(dataset, None)

    assert (dataset.format_version, dataset.csi.shape) == (1, (169, 8, 12))
    assert dataset.usable.all() and dataset.simulated and dataset.epoch.any()
    assert not verify(DATASET_PATH).problems
    assert (plan.fly, plan.testbed.frame_shape, len(plan.route)) == (True, (1, 8, 12), 169)
    assert 0 < np.nanmax(dataset.column("uncertainty_mm")) <= 0.3
    assert dataset.events()[-1]["kind"] == "finished"
    assert report(DATASET_PATH, tmp_path / "scan.html").exists()


@pytest.mark.parametrize("prefix", ["", "paper_"], ids=["default", "paper"])
def test_stored_model_reproduces_its_answers(prefix):
    directory, expected = FORMAT_1 / f"{prefix}model", read_json(FORMAT_1 / f"{prefix}answers.json")
    locations = Model(directory).locate_rows(Dataset(DATASET_PATH), np.array(expected["rows"]))

    assert locations.recognised.tolist() == np.isfinite(expected["radius_mm"]).tolist()
    # The paper model's answers are a float32 network's own, which no refinement makes exact.
    tolerance = {"abs": 0.01, "rel": 1e-4 if prefix else 0}
    for name in ("position_mm", "network_mm", "radius_mm"):
        assert getattr(locations, name) == pytest.approx(np.array(expected[name]), **tolerance)
    assert evaluate(directory, DATASET_PATH).rows.tolist() == expected["rows"]


def test_training_continues_from_the_stored_weights(fine_tuned):
    stored, trained = (
        load_file(directory / "network.safetensors")
        for directory in (fine_tuned.source, fine_tuned.directory)
    )
    # Transfer learning recomputes the input normalisation.
    changes = [np.abs(trained[n] - stored[n]).max() for n in stored.keys() - {"mean", "scale"}]
    options = read_json(fine_tuned.directory / "model.json")["recipe"]

    assert 0 < max(changes) < 0.02  # Random weights would differ by over 0.1.
    assert options["start_from"] == fine_tuned.source.name


def test_new_model_has_the_file_and_tensor_names_of_format_1(fine_tuned):
    directory = fine_tuned.directory
    expected = {file: set(names.split()) for file, names in TENSOR_NAMES.items()}
    expected["network.safetensors"] = WEIGHT_NAMES[fine_tuned.architecture]
    if fine_tuned.architecture == "paper":
        del expected["radiomap.safetensors"]
    graph = onnx.load(directory / "network.onnx").graph

    assert read_tensor_names(directory) == expected
    assert {path.name for path in directory.iterdir()} - expected.keys() == {
        *("model.json", "network.onnx", "split.csv")
    }
    assert [value.name for value in (*graph.input, *graph.output)] == ["features", "position_mm"]
    assert (directory / "split.csv").read_text().split()[0] == "dataset,sample,part"


def test_new_model_has_the_json_keys_of_format_1(fine_tuned):
    metadata = read_json(fine_tuned.directory / "model.json")

    assert " ".join(metadata) == METADATA_KEYS
    assert " ".join(metadata["recipe"]) == " ".join(fine_tuned.checkpoint_options) == OPTION_KEYS
    assert " ".join(metadata["samples"]) == "train validation test unused model-labelled"
    assert " ".join(metadata["calibration"]) == "refined radius_factor mismatch_limit widened"


def test_checkpoint_has_the_tensor_names_of_format_1(fine_tuned):
    tensors, weight_names = fine_tuned.checkpoint_tensors, WEIGHT_NAMES[fine_tuned.architecture]
    expected = {f"{group}/{name}" for group in ("now", "best") for name in weight_names}

    assert tensors.keys() == {"corrections.safetensors", "state.safetensors"}
    assert tensors["corrections.safetensors"] == {"corrections"}
    # The names that begin with a parameter's index are PyTorch's own, for the optimiser.
    assert {n for n in tensors["state.safetensors"] if n[0].isalpha()} == {"history/", *expected}


def test_recalibration_has_the_json_keys_of_format_1(tmp_path):
    recalibrate(FORMAT_1 / "model", DATASET_PATH, tmp_path / "model")
    recalibration = read_json(tmp_path / "model" / "model.json")["recalibration"]

    assert " ".join(recalibration) == "dataset samples turns_rad unusable_antennas"
