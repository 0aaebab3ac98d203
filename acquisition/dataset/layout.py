"""Creation of a format 1 file, which is the only time that the HDF5 library writes to it.

Every array is contiguous and allocated at its full size. The HDF5 metadata never changes
afterwards, so a crash cannot leave it partly written.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from acquisition import __version__
from acquisition.dataset.schema import (
    COLUMNS,
    EVENT_BYTES,
    FORMAT_VERSION,
    MAX_SAMPLES,
    ArrayName,
    AttributeName,
    Provenance,
)
from acquisition.errors import InputError
from acquisition.utils.arrays import FloatArray, IndexArray, split_into_batches
from acquisition.utils.files import check_destination, create_atomically

_CHUNK_BYTES = 2 << 20  # Bounds the memory of a pass over a dataset of any size.


@dataclass(frozen=True)
class DatasetSpec:
    """The contents of a dataset before its first sample. `columns` must include "user"."""

    antenna_position_mm: FloatArray
    subcarrier_hz: FloatArray
    simulated: bool
    provenance: Provenance | Mapping[str, Any]
    columns: Mapping[str, NDArray[Any]]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.columns["user"]), len(self.antenna_position_mm), len(self.subcarrier_hz)


def check_sample_count(sample_count: float) -> None:
    if sample_count > MAX_SAMPLES:
        raise InputError(
            f"{sample_count:,.0f} samples were requested, and a dataset holds {MAX_SAMPLES:,} at "
            "most. Request fewer, or split them over several files."
        )


def estimate_file_bytes(shape: tuple[int, int, int]) -> int:
    """Return the file size for (samples, antennas, subcarriers), without the provenance."""
    sample_count, antenna_count, subcarrier_count = shape
    column_bytes = sum(np.dtype(column[:2]).itemsize for column in COLUMNS.values())
    row_bytes = 8 * antenna_count * subcarrier_count + column_bytes
    return sample_count * row_bytes + _compute_event_capacity(sample_count) * EVENT_BYTES


def iterate_chunks(
    rows: IndexArray, shape: tuple[int, ...], min_row_count: int = 1
) -> Iterator[IndexArray]:
    """Yield non-empty batches of `rows` with about 2 MB of CSI, in a dataset of this `shape`."""
    batch_size = max(min_row_count, _CHUNK_BYTES // (8 * shape[1] * shape[2]))
    return filter(len, split_into_batches(rows, batch_size))


def describe_repack(path: object) -> str:
    """Return the remedy for a dataset whose arrays were chunked or compressed."""
    return f"Restore its layout with `h5repack -f NONE -l CONTI {path} restored.h5`"


def create_file(path: Path, spec: DatasetSpec) -> None:
    """Create an empty dataset atomically, and never overwrite. The caller must hold its lock."""
    with create_atomically(path, temporary_name=path.name) as temporary:
        check_destination(path, estimate_file_bytes(spec.shape))
        with h5py.File(temporary, "w", locking=False) as hdf5:
            _create_arrays(hdf5, spec)
        with temporary.open("r+b") as file:
            if sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, temporary.stat().st_size)
            os.fsync(file.fileno())
        check_destination(path, 0)  # Another program may have created `path` in the meantime.


def _create_arrays(hdf5: h5py.File, spec: DatasetSpec) -> None:
    sample_count = spec.shape[0]
    attributes: dict[AttributeName, Any] = {
        "format_version": FORMAT_VERSION,
        "simulated": spec.simulated,
    }
    arrays: dict[ArrayName, Any] = {
        "provenance": json.dumps({"software": __version__, **spec.provenance}),
        "antenna_position_mm": spec.antenna_position_mm,
        "subcarrier_hz": spec.subcarrier_hz,
        "events": np.zeros(_compute_event_capacity(sample_count), f"S{EVENT_BYTES}"),
    }
    hdf5.attrs.update(attributes)
    hdf5.update(arrays)
    for name, (dtype, row_shape, fill_value) in COLUMNS.items():
        hdf5[name] = np.full((sample_count, *row_shape), spec.columns.get(name, fill_value), dtype)
    hdf5.update({name: array for name, array in spec.columns.items() if name not in COLUMNS})
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    hdf5.create_dataset("csi", spec.shape, "<c8", dcpl=properties, fill_time="never")


def _compute_event_capacity(sample_count: int) -> int:
    return min(1024 + sample_count // 8, 65536)
