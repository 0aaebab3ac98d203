"""Read access to a dataset, also while a scan is writing it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from acquisition.csi import apply_correction
from acquisition.dataset.layout import describe_repack, iterate_chunks
from acquisition.dataset.schema import FORMAT_VERSION, MAX_SAMPLES, ArrayName, Provenance
from acquisition.errors import InputError
from acquisition.utils.arrays import (
    BoolArray,
    ComplexArray,
    FloatArray,
    IndexArray,
    split_into_runs,
)
from drivers.station.limits import MAX_ANTENNAS, MAX_SUBCARRIERS

logger = logging.getLogger(__name__)


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a file for reading, with no lock and no cache shared with other handles.

    Given a file name, HDF5 locks the file, or with locking=False refuses one that the same process
    has open with the default. A Python file object avoids both.
    """
    if not path.is_file():
        raise InputError(f"There is no dataset file {path}. Check the path.")
    with path.open("rb") as stream:
        try:
            file = h5py.File(stream, "r")
        except (OSError, OverflowError, ValueError) as error:
            raise InputError(
                f"{path} does not open as HDF5 ({error}). If it is a copy, copy it again; "
                "other formats need `acquire import`."
            ) from None
        with file:
            yield file


class Dataset:
    """A dataset's state when it was opened. It holds no lock, and is safe in worker processes.

    `csi` is a read-only memory map of raw (samples, antennas, subcarriers) CSI, and `channels`
    returns it with the phase calibration applied. The other arrays are in memory.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        with open_hdf5(self.path) as file:
            try:
                self._load_arrays(file)
            except (KeyError, IndexError, ValueError, TypeError) as error:
                raise InputError(f"{path} is not a valid dataset: {error.args[0]}.") from None

    def __len__(self) -> int:
        return len(self.valid)

    def __reduce__(self) -> tuple[type["Dataset"], tuple[Path]]:
        return Dataset, (self.path,)  # Pickling the memory map would copy all of the CSI.

    @property
    def labelled(self) -> BoolArray:
        """The mask of samples that are valid and have a position."""
        return np.asarray(np.isfinite(self.position_mm.T, order="C").all(axis=0))

    @property
    def usable(self) -> BoolArray:
        """The mask of samples that are labelled and audited, and so fit for training and export."""
        return self.labelled & self.audited

    @property
    def last_epoch(self) -> int:
        """The epoch of the receivers' latest known state. Earlier epochs are in no fixed order."""
        return int(np.flatnonzero(self.calibration.any(axis=(1, 2)))[-1])

    def channels(self, rows: IndexArray) -> ComplexArray:
        """Return calibrated (rows, antennas, subcarriers) CSI, with 0 on unusable antennas.

        The phases are those of epoch 0. A row that fails its checksum raises InputError.
        """
        csi = self.read_raw(rows)
        if self.epoch[rows].any() or not self.calibration[0].all():
            corrections = self.get_corrections(rows)
            calibrated = apply_correction(csi, corrections)
            # A product can flip a zero's sign, and an imported export must give the same bytes.
            calibrated[corrections == 1], calibrated[corrections == 0] = csi[corrections == 1], 0
            return calibrated
        return csi

    def read_raw(self, rows: IndexArray) -> ComplexArray:
        """Return uncalibrated CSI. A row that fails its checksum raises InputError."""
        rows = np.asarray(rows)
        csi = self.csi.take(rows, axis=0)
        if (
            not self._verified[rows].all()
            and not (intact := self._verify_checksums(rows, csi)).all()
        ):
            raise InputError(
                f"Row {rows[~intact][0]} of {self.path} fails its checksum. Copy the file again; "
                "`acquire verify` lists all such rows."
            )
        return csi

    def get_corrections(self, rows: IndexArray) -> ComplexArray:
        """Return the (rows, antennas) phase corrections, which are 0 for unusable antennas."""
        users = np.minimum(self.user[rows], self.calibration.shape[1] - 1)
        return np.asarray(self.calibration[self.epoch[rows], users])

    def select_intact(self, rows: IndexArray) -> IndexArray:
        """Return the rows that pass their checksum, in order, and log a warning about the rest."""
        for chunk, csi in self.stream_rows(np.sort(rows[~self._verified[rows]])):
            self._verify_checksums(chunk, csi)
        if len(corrupt_rows := rows[~self._verified[rows]]):
            logger.warning(
                "%d samples of %s fail their checksum and are excluded, such as row %d. "
                "`acquire verify` lists them.",
                *(len(corrupt_rows), self.path, corrupt_rows[0]),
            )
        return rows[self._verified[rows]]

    def stream_rows(self, rows: IndexArray) -> Iterator[tuple[IndexArray, ComplexArray]]:
        """Yield chunks of the ascending `rows` with their raw CSI, in one reused buffer.

        From a disk, this is nearly twice as fast as the memory map.
        """
        buffer = np.empty(0, np.complex64)
        with self.path.open("rb") as file:
            for run in split_into_runs(rows):
                for chunk in iterate_chunks(run, self.csi.shape):
                    if len(chunk) > len(buffer):
                        buffer = np.empty((len(chunk), *self.csi.shape[1:]), np.complex64)
                    file.seek(self._csi_offset + int(chunk[0]) * buffer[0].nbytes)
                    file.readinto(buffer[: len(chunk)].data)
                    yield chunk, buffer[: len(chunk)]

    def has_array(self, name: str) -> bool:
        with open_hdf5(self.path) as file:
            return name in file

    def column(self, name: str) -> NDArray[Any]:
        """Return any array of the file, such as `time_s` or `frame`."""
        if (array := self.read_optional_array(name)) is None:
            raise InputError(f"{self.path} has no array named {name}.")
        return array

    def read_optional_array(self, name: str) -> NDArray[Any] | None:
        with open_hdf5(self.path) as file:
            return self._read_array(file, name) if name in file else None

    def events(self) -> list[dict[str, Any]]:
        """Return the event log, oldest first. Each event has `time_s` and `kind`."""
        entries = [] if (array := self.read_optional_array("events")) is None else array.tolist()
        return [json.loads(entry) for entry in entries if entry.endswith(b"}")]

    @cached_property
    def _checksums(self) -> NDArray[np.uint32] | None:
        return self.read_optional_array("checksum")

    def _verify_checksums(self, rows: IndexArray, csi: ComplexArray) -> BoolArray:
        self._verified[rows] |= self._checksums is None or (
            self._checksums[rows] == np.fromiter(map(crc32, csi), np.uint32, len(csi))
        )
        return np.asarray(self._verified[rows])

    def _read_array(self, file: h5py.File, name: str) -> NDArray[Any]:
        if file[name].nbytes > self.path.stat().st_size:
            raise InputError(
                f"{self.path} declares {file[name].nbytes:,} bytes for the array {name}, which "
                "exceeds the file's size. Copy it again."
            )
        return np.asarray(file[name])

    def _load_arrays(self, file: h5py.File) -> None:
        if "format_version" not in file.attrs:
            raise ValueError("it has no format_version")
        self.format_version = int(file.attrs["format_version"])
        if self.format_version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {self.format_version}, and this version reads up to "
                f"{FORMAT_VERSION}. Upgrade the software."
            )
        csi = file["csi"]
        sample_count, antenna_count, subcarrier_count = csi.shape
        if sample_count > MAX_SAMPLES:
            raise ValueError(f"csi has {sample_count:,} samples, and the limit is {MAX_SAMPLES:,}")
        if not 0 < antenna_count <= MAX_ANTENNAS or not 0 < subcarrier_count <= MAX_SUBCARRIERS:
            raise ValueError(
                f"csi has {antenna_count:,} antennas and {subcarrier_count:,} subcarriers, and the "
                f"limits are {MAX_ANTENNAS} and {MAX_SUBCARRIERS:,}"
            )
        if csi.dtype != np.complex64:
            raise ValueError(f"csi must be little-endian complex64, not {csi.dtype}")
        if csi.id.get_offset() is None or csi.id.get_storage_size() != csi.nbytes:
            raise ValueError(f"csi is not contiguous. {describe_repack(self.path)}")

        def read_with_shape(name: ArrayName, *shape: int) -> NDArray[Any]:
            if file[name].shape != shape:
                raise ValueError(f"{name} has the shape {file[name].shape}, not {shape}")
            return np.asarray(file[name])

        self.simulated = bool(file.attrs["simulated"])
        # A running scan writes the flags last, so they are read first.
        self.audited: BoolArray = read_with_shape("audited", sample_count).astype(bool)
        self.valid: BoolArray = read_with_shape("valid", sample_count).astype(bool)
        self.position_mm: FloatArray = np.asarray(
            read_with_shape("position_mm", sample_count, 3), float
        )
        self.position_mm[~self.valid] = np.nan
        self._verified = ~self.valid  # Invalid rows have no checksum.
        self.user: IndexArray = read_with_shape("user", sample_count).astype(np.int64)
        self.antenna_position_mm: FloatArray = read_with_shape(
            "antenna_position_mm", antenna_count, 3
        )
        self.subcarrier_hz: FloatArray = read_with_shape("subcarrier_hz", subcarrier_count)
        self.epoch: IndexArray = np.zeros(sample_count, np.int16)
        self.calibration: ComplexArray = np.ones((1, 1, antenna_count), np.complex64)
        if "calibration" in file:
            self.epoch = read_with_shape("epoch", sample_count) * self.valid
            self.calibration = self._read_array(file, "calibration")
            if not self.calibration[np.unique(self.epoch)].any(axis=(1, 2)).all():
                raise ValueError("a sample's epoch has no calibration")
        self.provenance: Provenance = (
            json.loads(file["provenance"][()]) if "provenance" in file else {}
        )
        self._csi_offset: int = csi.id.get_offset()
        self.csi: ComplexArray = np.asarray(
            np.memmap(self.path, np.complex64, "r", self._csi_offset, csi.shape)
        )
