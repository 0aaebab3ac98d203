"""Row writes to an HDF5 file's contiguous arrays by byte offset, bypassing the HDF5 library."""

import mmap
import os
from collections.abc import Iterable
from dataclasses import dataclass
from io import FileIO
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike

from acquisition.dataset.layout import describe_repack
from acquisition.dataset.schema import ArrayName
from acquisition.errors import InputError
from acquisition.utils.arrays import IndexArray, split_into_runs


@dataclass(frozen=True)
class Extent:
    offset: int
    dtype: np.dtype[Any]
    row_count: int
    row_bytes: int


class ArrayStorage:
    """Not thread-safe. `extents` locates each array of `names` that the file contains."""

    def __init__(self, file: FileIO, hdf5: h5py.File, names: Iterable[ArrayName]) -> None:
        self._file = file
        self._mapping: mmap.mmap | None = None
        self.extents = {name: self._locate_array(hdf5, name) for name in names if name in hdf5}

    def write_rows(self, name: ArrayName, rows: IndexArray, values: ArrayLike) -> None:
        """Write one row of `values` for each index in `rows`. `sync_data` makes them durable."""
        extent = self.extents[name]
        data = np.ascontiguousarray(values, extent.dtype).reshape(-1).view(np.uint8).data
        if len(data) != len(rows) * extent.row_bytes:
            raise ValueError(
                f"{name} has rows of {extent.row_bytes} bytes, but got {len(data)} bytes for "
                f"{len(rows)} rows."
            )
        for run in filter(len, split_into_runs(rows)):
            first_row, run_bytes = int(run[0]), len(run) * extent.row_bytes
            if not 0 <= first_row <= extent.row_count - len(run):
                raise IndexError(
                    f"{name} has {extent.row_count} rows, but got {len(run)} from row {first_row}."
                )
            self._write_bytes(extent.offset + first_row * extent.row_bytes, data[:run_bytes])
            data = data[run_bytes:]

    def sync_data(self) -> None:
        if self._mapping is not None:
            with self._mapping as mapping:
                self._mapping = None
                mapping.flush()
        getattr(os, "fdatasync", os.fsync)(self._file.fileno())

    def _write_bytes(self, offset: int, data: memoryview) -> None:
        if self._mapping is None:
            try:
                self._file.seek(offset)
                remaining = data
                while remaining:
                    remaining = remaining[self._file.write(remaining) :]
                return
            except PermissionError:
                # On Windows, the shared lock (LockFileEx) of any HDF5 reader denies write(), but
                # not writes to a mapping. write() stays the default: it reports disk errors.
                self._mapping = mmap.mmap(self._file.fileno(), 0)
        self._mapping[offset : offset + len(data)] = data

    def _locate_array(self, hdf5: h5py.File, name: str) -> Extent:
        array = hdf5[name]
        offset = array.id.get_offset()
        if offset is None or array.id.get_storage_size() != array.nbytes:
            raise InputError(
                f"{self._file.name} cannot be written: its array {name} is not contiguous. "
                f"{describe_repack(self._file.name)}."
            )
        return Extent(offset, array.dtype, len(array), array.nbytes // len(array))
