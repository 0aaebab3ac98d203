"""export.json: the metadata of a dataset that the published layout cannot hold.

The models' field names are the file's keys, so renaming a field changes the format.
"""

from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, model_validator
from zlib_ng.zlib_ng import crc32

from acquisition.dataset.reader import Dataset
from acquisition.dataset.schema import MAX_SAMPLES
from acquisition.errors import InputError
from acquisition.testbed.model import Frequencies
from acquisition.utils.arrays import ComplexArray, FloatArray, IndexArray
from drivers.station.limits import MAX_USERS

FILE_NAME = "export.json"

_User = Annotated[int, Field(ge=0, lt=MAX_USERS)]
_Count = Annotated[int, Field(ge=0, le=MAX_SAMPLES)]


class UnusableAntennas(BaseModel, frozen=True):
    """`antennas` are zero in the samples of the half-open (start, stop) `sample_ranges`."""

    antennas: list[NonNegativeInt]
    sample_ranges: list[tuple[_Count, _Count]]


class ExportMetadata(BaseModel, frozen=True, allow_inf_nan=False):
    """`latest_correction` is (users, antennas, 2): real and imaginary parts.

    `positions_crc32` proves that the labels are still the exported ones, and so in millimetres.
    """

    simulated: bool = False
    replay: str | None = None
    samples_of_user: dict[_User, _Count] | None = None
    subcarrier_hz: Frequencies | None = None
    positions_crc32: int | None = None
    unusable_antennas: list[UnusableAntennas] = []
    latest_correction: list[list[tuple[float, float]]] | None = None

    @model_validator(mode="after")
    def _check_latest_correction(self) -> Self:
        if self.latest_correction is not None and not np.any(self.latest_correction):
            raise ValueError("latest_correction has no usable antenna")
        return self


def compute_positions_crc32(position_mm: FloatArray) -> int:
    return crc32(position_mm.astype("<f8").tobytes())


def create_metadata(dataset: Dataset, rows: IndexArray) -> ExportMetadata:
    """Describe an export whose samples are `rows`, which are sorted by user."""
    users, counts = np.unique(dataset.user[rows], return_counts=True)
    latest = dataset.calibration[dataset.last_epoch]
    return ExportMetadata.model_construct(
        simulated=dataset.simulated,
        replay=dataset.provenance.get("replay"),
        samples_of_user=dict(zip(users.tolist(), counts.tolist(), strict=True)),
        subcarrier_hz=tuple(dataset.subcarrier_hz.tolist()),
        positions_crc32=compute_positions_crc32(dataset.position_mm[rows]),
        unusable_antennas=_find_unusable_antennas(dataset, rows),
        latest_correction=None
        if (latest == 1).all()
        else [[(value.real, value.imag) for value in user] for user in latest.tolist()],
    )


def read_metadata(directory: Path, label_count: int) -> ExportMetadata:
    """Return the directory's validated metadata, which are empty if it has no such file."""
    if not (path := directory / FILE_NAME).exists():
        return ExportMetadata()
    try:
        metadata = ExportMetadata.model_validate_json(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise _create_error(directory, "it is not UTF-8 text") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        raise _create_error(
            directory, ": ".join(map(str, [*first_error["loc"], first_error["msg"]]))
        ) from None
    user_counts = metadata.samples_of_user
    if user_counts is not None and (count := sum(user_counts.values())) != label_count:
        raise _create_error(directory, f"it counts {count:,} samples for {label_count:,} labels")
    return metadata


def restore_calibration(
    directory: Path, metadata: ExportMetadata, indices: IndexArray, antenna_count: int
) -> tuple[ComplexArray, IndexArray]:
    """Return the (epochs, users, antennas) calibration, and the epoch of each of sorted `indices`.

    Exported CSI is calibrated already, so each sample's epoch only masks its unusable antennas.
    The last epoch has no samples, and holds the latest correction.
    """
    groups, latest = metadata.unusable_antennas, np.array(metadata.latest_correction or [])
    user_count = max(len(latest), max(metadata.samples_of_user or [0]) + 1)
    epoch_count = 1 + len(groups) + bool(groups or len(latest))
    calibration = np.ones((epoch_count, user_count, antenna_count), np.complex64)
    epochs = np.zeros(len(indices), np.int16)
    try:
        for epoch, group in enumerate(groups, 1):
            calibration[epoch, :, group.antennas] = 0
            for sample_range in group.sample_ranges:
                epochs[slice(*indices.searchsorted(sample_range))] = epoch
        if len(latest):
            calibration[-1] = (latest @ [1, 1j]).reshape(len(latest), antenna_count)
    except (IndexError, ValueError, OverflowError):
        raise _create_error(
            directory, f"its calibration does not match {antenna_count} antennas"
        ) from None
    return calibration, epochs


def _find_unusable_antennas(dataset: Dataset, rows: IndexArray) -> list[UnusableAntennas]:
    epochs, users = dataset.epoch[rows], dataset.user[rows]
    starts = np.flatnonzero(np.r_[True, (np.diff(epochs) != 0) | (np.diff(users) != 0)])
    bounds = [*starts.tolist(), len(rows)]
    ranges: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for index, correction in enumerate(dataset.get_corrections(rows[starts])):
        if antennas := tuple(np.flatnonzero(correction == 0).tolist()):
            ranges.setdefault(antennas, []).append((bounds[index], bounds[index + 1]))
    return [UnusableAntennas(antennas=list(key), sample_ranges=ranges[key]) for key in ranges]


def _create_error(directory: Path, reason: str) -> InputError:
    return InputError(f"{directory / FILE_NAME} is corrupt: {reason}. Copy or export it again.")
