"""Checks that datasets are compatible with each other, and with a pretrained model."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch

from acquisition.dataset import Dataset
from acquisition.errors import InputError
from positioning.geometry import compute_wavelength_mm, describe_array_difference
from positioning.maps import check_single_layer
from positioning.model import Model
from positioning.model_format import WEIGHTS_FILE, TrainingOptions, create_damage_error
from positioning.training.antenna_health import select_healthy
from positioning.training.architectures import PositioningNetwork
from positioning.training.phase_alignment import LabelledView, measure_rotation


def open_datasets(paths: Sequence[str | Path]) -> list[Dataset]:
    if not (datasets := [Dataset(path) for path in paths]):
        raise InputError("`data` is empty. Give a dataset to train on.")
    for first, second in itertools.combinations(datasets, 2):
        if difference := _compare_rigs(first, second):
            raise InputError(
                f"{second.path} cannot be trained on with {first.path}. It has {difference}. "
                "Train a model for each."
            )
    check_heights(datasets)
    return datasets


def check_heights(datasets: Sequence[Dataset]) -> None:
    check_single_layer(
        np.concatenate([dataset.position_mm[dataset.usable] for dataset in datasets]),
        np.concatenate([dataset.user[dataset.usable] for dataset in datasets]),
        compute_wavelength_mm(datasets[0].subcarrier_hz),
        " with ".join(str(dataset.path) for dataset in datasets),
    )


def find_test_conflict(data: Dataset, test: Dataset) -> str:
    """Return what `test` has that no model of `data` can be scored on; empty if nothing."""
    if difference := _compare_rigs(data, test):
        return difference
    check_heights([data, test])
    trained, tested = LabelledView.from_selection([data, test], select_healthy([data, test]))
    if not len(tested.rows):
        return "no audited labels"
    if len(trained.read_references().match_tables(tested.read_references())[0]):
        measure_rotation(trained, tested)  # Raises if the reference CSI cannot align them.
        return ""
    # Without reference CSI, `test` must be in the last or the first epoch of `data`.
    first_epoch = replace(trained, correction=np.abs(trained.correction).round().astype("c8"))
    rotations = (measure_rotation(view, tested) for view in (trained, first_epoch))
    if any(rotation is None or (rotation == 1).all() for rotation in rotations):
        return ""
    return "other phases at the same positions, as after a restart of the base station"


def check_transfer(source: Model, options: TrainingOptions, dataset: Dataset) -> None:
    source_options = source.metadata.options
    for name, source_value, value, remedy in (
        ("architecture", source_options.architecture, options.architecture, "Omit --model"),
        (
            "antennas",
            len(source_options.antennas),
            len(options.antennas),
            "Match them with --antennas",
        ),
        ("subcarriers", source.shape[1], len(dataset.subcarrier_hz), "Omit --from"),
    ):
        if source_value != value:
            raise InputError(
                f"{source.directory} has the {name} {source_value}, not {value}. {remedy}."
            )


def load_pretrained_weights(network: PositioningNetwork, source: Model) -> None:
    """Start `network` from the weights of `source`, which must have exactly its tensors."""
    path = source.directory / WEIGHTS_FILE
    try:
        weights = safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise create_damage_error(path, error) from None
    if names := sorted(weights.keys() ^ network.copy_weights().keys()):
        raise InputError(
            f"{path} and this version's network differ in {len(names)} tensor names, such as "
            f"{names[0]!r}. Omit --from."
        )
    try:
        network.load_pretrained(network.to_state_dict(weights))
    except RuntimeError as error:  # PyTorch reports wrong shapes with no narrower type.
        raise create_damage_error(path, str(error).splitlines()[-1].strip()) from None


def _compare_rigs(first: Dataset, second: Dataset) -> str:
    return describe_array_difference(
        (first.antenna_position_mm, first.subcarrier_hz),
        (second.antenna_position_mm, second.subcarrier_hz),
    )
