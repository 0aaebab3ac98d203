"""Model format 1: every file name, tensor name and JSON key that positioning stores.

Each is a string literal here, so renaming a Python class or attribute cannot change the format.
A model is a directory of JSON, CSV, ONNX and safetensors files. Nothing is pickled.
"""

import json
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Field, ValidationError

from acquisition.errors import InputError
from acquisition.utils.files import write_atomically

FORMAT_VERSION = 1
METADATA_FILE, WEIGHTS_FILE, STUDY_FILE = "model.json", "network.safetensors", "study.json"
ONNX_FILE, ONNX_INPUT, ONNX_OUTPUT = "network.onnx", "features", "position_mm"
SPLIT_CSV_FILE, SPLIT_CSV_COLUMNS = "split.csv", ("dataset", "sample", "part")

# An unfinished training has these files in a subdirectory. The tensors of CHECKPOINT_FILE are named
# GROUP/NAME, where the group of an optimiser state is the index of its parameter.
CHECKPOINT_DIRECTORY, CHECKPOINT_FILE = "checkpoint", "state.safetensors"
OPTIONS_FILE = "recipe.json"
CURRENT_WEIGHTS_GROUP, BEST_WEIGHTS_GROUP, HISTORY_GROUP = "now", "best", "history"
CORRECTIONS_FILE, CORRECTIONS_TENSOR = "corrections.safetensors", "corrections"

# From a network's attribute to the first component of its names in WEIGHTS_FILE and in checkpoints.
# The other components are list indices and PyTorch's own "weight" and "bias".
_WEIGHT_PREFIXES = {
    # The default architecture.
    "mean": "mean",
    "scale": "scale",
    "centres_mm": "centres_mm",
    "convolution": "convolution",
    "dense": "dense",
    "blocks": "blocks",
    "norm": "norm",
    "cells": "cells",
    "offset_weight": "offset_weight",
    "offset_bias": "offset_bias",
    # The paper's architecture.
    "kernels": "kernels",
    "biases": "biases",
}

SUBSET_NAMES = ("train", "validation", "test", "unused", "new")  # Indexed by `Subset`.
PSEUDO_LABELLED_KEY = "model-labelled"  # Beside SUBSET_NAMES in `ModelMetadata.sample_counts`.

Architecture = Literal["default", "paper"]
SplitKind = Literal["random", "patches"]
_Arrays = TypeVar("_Arrays")


class Subset(IntEnum):
    """A sample's role in the train/validation/test split. NEW is a sample outside the split."""

    TRAIN, VALIDATION, TEST, UNUSED, NEW = 0, 1, 2, 3, 4


class ExclusionReason(StrEnum):
    CHECKSUM, ANTENNA = "checksum", "antenna"


@dataclass(frozen=True)
class TensorFile:
    """A safetensors file of one dataclass. `attributes` maps each tensor name to its field."""

    name: str
    attributes: dict[str, str]

    def encode_arrays(self, arrays: object) -> bytes:
        return safetensors.numpy.save(
            {
                name: np.asarray(getattr(arrays, attribute), order="C")
                for name, attribute in self.attributes.items()
            }
        )

    def from_tensors(self, tensors: dict[str, Any], cls: type[_Arrays]) -> _Arrays:
        return cls(**{self.attributes[name]: tensor for name, tensor in tensors.items()})

    def save_arrays(self, directory: Path, arrays: object) -> None:
        write_atomically(directory / self.name, self.encode_arrays(arrays))

    def load_arrays(self, directory: Path, cls: type[_Arrays]) -> _Arrays:
        try:
            return self.from_tensors(safetensors.numpy.load_file(directory / self.name), cls)
        except (safetensors.SafetensorError, KeyError, TypeError, FileNotFoundError) as error:
            raise create_damage_error(directory / self.name, error) from None

    def load_optional_arrays(self, directory: Path, cls: type[_Arrays]) -> _Arrays | None:
        """Return None if the file is absent, as it is from a model of release 0.1.0."""
        return self.load_arrays(directory, cls) if (directory / self.name).exists() else None


TAP_BASIS_FILE = TensorFile("tapbasis.safetensors", {"shapes": "components"})
COVERAGE_FILE = TensorFile(
    "floor.safetensors", {"inside": "mask", "corner_mm": "corner_mm", "pixel_mm": "pixel_mm"}
)
FINGERPRINTS_FILE = TensorFile(
    "fingerprints.safetensors", {"counts": "quantised_taps", "position_mm": "position_mm"}
)
RADIO_MAP_FILE = TensorFile(
    "radiomap.safetensors",
    {
        "nodes": "nodes",
        "whitener": "whitener",
        "pitch_mm": "pitch_mm",
        "first_node_mm": "first_node_mm",
        "grid": "tile_shape",
    },
)
SPLIT_FILE = TensorFile(
    "split.safetensors",
    {
        "dataset": "dataset",
        "row": "row",
        "key": "key",
        "position_mm": "position_mm",
        "part": "subset",
        "inherited": "inherited_keys",
    },
)
HEIGHTS_FILE = TensorFile("heights.safetensors", {"position_mm": "position_mm"})
EARLIER_STATES_FILE = TensorFile(
    "earlierstates.safetensors", {"corrections": "corrections", "max_mismatch": "max_mismatch"}
)
REFERENCES_FILE = TensorFile(
    "references.safetensors", {"table": "table", "origin_mm": "origin_mm", "csi": "csi"}
)


class _JsonRecord(BaseModel, frozen=True, populate_by_name=True):
    """A JSON object whose keys are the aliases of its fields. Dump it with `by_alias=True`."""


class TrainingOptions(_JsonRecord, frozen=True):
    """The options of `train`. A checkpoint resumes only with equal options."""

    architecture: Architecture = Field(alias="architecture")
    datasets: list[str] = Field(alias="datasets")
    antennas: list[int] = Field(alias="antennas")
    sample_count: int | None = Field(alias="samples")
    start_from: str | None = Field(alias="start_from")
    split: SplitKind = Field(alias="split")
    max_epochs: int | None = Field(alias="epochs")
    seed: int = Field(alias="seed")


class UncertaintyCalibration(_JsonRecord, frozen=True):
    """The 95% radius and the out-of-distribution threshold, calibrated on the validation set.

    The radius is `radius_factor` times a sample's standard error. It is `widened` on a grid so
    coarse that validation cannot measure the error between its points.
    """

    refined: bool = Field(alias="refined")
    radius_factor: float = Field(alias="radius_factor")
    mismatch_limit: float = Field(alias="mismatch_limit")
    widened: bool = Field(default=False, alias="widened")


class Recalibration(_JsonRecord, frozen=True):
    """The phase correction that restores each of the model's antennas to its training phase.

    `unusable_antennas` holds the array indices of those whose phase could not be measured.
    """

    dataset: str = Field(alias="dataset")
    sample_count: int = Field(alias="samples")
    phases_rad: list[float] = Field(alias="turns_rad")
    unusable_antennas: list[int] = Field(default=[], alias="unusable_antennas")


class ModelMetadata(_JsonRecord, frozen=True):
    """The content of METADATA_FILE.

    `history` has the elapsed seconds and the validation error in mm after each epoch.
    `unusable_antennas` holds the array indices of the antennas whose CSI the model sets to 0.
    """

    format_version: int = Field(default=FORMAT_VERSION, alias="format_version")
    software: str = Field(alias="software")
    options: TrainingOptions = Field(alias="recipe")
    simulated: bool = Field(alias="simulated")
    antenna_position_mm: list[list[float | None]] = Field(alias="antenna_position_mm")
    subcarrier_hz: list[float] = Field(alias="subcarrier_hz")
    parameter_count: int = Field(alias="parameters")
    sample_counts: dict[str, int] = Field(alias="samples")
    calibration: UncertaintyCalibration = Field(alias="calibration")
    validation_error_mm: dict[str, float] = Field(alias="validation_error_mm")
    history: list[tuple[float, float]] = Field(alias="history")
    recalibration: Recalibration | None = Field(default=None, alias="recalibration")
    unusable_antennas: list[int] = Field(default=[], alias="unusable_antennas")
    excluded_samples: dict[str, int] = Field(default={}, alias="excluded_samples")


def to_weight_name(state_dict_key: str) -> str:
    attribute, dot, suffix = state_dict_key.partition(".")
    return _WEIGHT_PREFIXES[attribute] + dot + suffix


def create_study_entry(
    name: str,
    topology: str,
    antenna_count: int,
    sample_count: int | None,
    source_name: str | None,
    test_summary: dict[str, Any],
) -> dict[str, Any]:
    """Return one model's element of the list in STUDY_FILE."""
    return {
        "model": name,
        "topology": topology,
        "antennas": antenna_count,
        "training_samples": sample_count,
        "start_from": source_name,
        "test": test_summary,
    }


def is_study_file(path: Path) -> bool:
    try:
        return {"model", "topology", "training_samples"} <= set(json.loads(path.read_bytes())[0])
    except (ValueError, LookupError, TypeError):
        return False


def load_metadata(directory: Path) -> ModelMetadata:
    if not (path := directory / METADATA_FILE).is_file():
        raise InputError(
            f"{directory} is not a finished model: it has no {METADATA_FILE}. "
            "Give a directory that `positioning train` completed."
        )
    try:
        stored = json.loads(path.read_text("utf-8-sig"))
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{directory} has format {stored['format_version']}, and this version reads up to "
                f"{FORMAT_VERSION}. Upgrade the software."
            )
        return ModelMetadata.model_validate(stored)
    except ValidationError as error:
        detail = error.errors()[0]
        raise create_damage_error(
            path, f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise create_damage_error(path, error) from None


def save_metadata(directory: Path, metadata: ModelMetadata) -> None:
    write_atomically(
        directory / METADATA_FILE, metadata.model_dump_json(indent=1, by_alias=True).encode()
    )


def create_damage_error(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is missing or damaged ({cause}). Copy the model directory again.")
