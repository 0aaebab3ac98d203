"""The layout of KU Leuven's published dataset: a directory with one .npy file for each sample."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from io import BufferedWriter, BytesIO, FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acquisition.dataset.formats import export_metadata, published_labels
from acquisition.dataset.layout import check_sample_count, iterate_chunks
from acquisition.dataset.reader import Dataset
from acquisition.dataset.source import SampleSource, find_preset_in_name
from acquisition.errors import InputError
from acquisition.testbed import Testbed
from acquisition.utils.arrays import ComplexArray, FloatArray, IndexArray
from acquisition.utils.files import check_destination, create_atomically, write_atomically

_SAMPLE_NAME_PATTERN = re.compile(r"channel_measurement_(\d+)\.npy")
_ANTENNA_TOLERANCE_MM = 10  # About a tenth of the presets' wavelength.


def read_published(
    directory: Path, testbed: Testbed | None, unit: str | None = None
) -> SampleSource:
    """Open a complete or partial copy of either release. `unit` is that of its positions.

    Metadata that the directory lacks comes from `testbed`, or else from the preset in its name.
    """
    files = _find_sample_files(directory)
    indices = np.array(sorted(files))
    shape = _infer_sample_shape(directory, [files[index] for index in indices[:10]])
    header = _encode_npy_header(shape)

    def read_csi(rows: IndexArray) -> ComplexArray:
        csi = np.empty((len(rows), *shape), np.complex64)
        for sample, index in zip(csi, indices[rows].tolist(), strict=True):
            # Parsing a header is slower than reading the data, and nearly all are identical.
            with FileIO(files[index]) as file:
                if file.read(len(header)) == header and file.readinto(sample) == sample.nbytes:
                    continue
            parsed_sample = _load_sample(files[index])
            sample[:] = (
                parsed_sample if parsed_sample is not None and parsed_sample.shape == shape else 0
            )
        return csi

    labels = _read_labels(directory)
    metadata = export_metadata.read_metadata(directory, len(labels))
    if metadata.positions_crc32 == export_metadata.compute_positions_crc32(labels):
        unit = "mm"
    source_testbed = testbed or find_preset_in_name(directory)
    if not metadata.subcarrier_hz and not source_testbed:
        raise InputError(
            f"{directory} does not state its subcarrier frequencies. Specify --testbed: "
            "a testbed file, or ura, ula or dis for KU Leuven's data."
        )
    subcarrier_hz = np.array(
        metadata.subcarrier_hz or (source_testbed.subcarrier_hz if source_testbed else ())
    )
    if (antennas_mm := _read_antennas(directory, unit, float(subcarrier_hz.mean()))) is None:
        antennas_mm = (
            np.array(source_testbed.antennas_mm)
            if source_testbed
            else np.full((shape[0], 3), np.nan)
        )
    elif source_testbed and not testbed and not metadata.subcarrier_hz:
        _check_preset_antennas(directory, antennas_mm, source_testbed)
    if (len(antennas_mm), len(subcarrier_hz)) != shape:
        raise InputError(
            f"The samples in {directory} are {shape[0]} x {shape[1]}, but {len(antennas_mm)} "
            f"antennas and {len(subcarrier_hz)} subcarriers are described. Specify their "
            "testbed with --testbed."
        )

    labels_mm = published_labels.convert_labels(directory, labels, unit)
    if (user_counts := metadata.samples_of_user) and indices[-1] < len(labels):
        position_mm = labels_mm[indices]
        user: IndexArray | None = np.repeat(list(user_counts), list(user_counts.values()))[indices]
    else:
        position_mm = published_labels.select_labels(directory, labels_mm, indices, read_csi)
        user = published_labels.infer_users(position_mm, source_testbed)
    position_mm = published_labels.add_heights(directory, position_mm, source_testbed)
    position_mm[~np.isfinite(position_mm).all(axis=1)] = np.nan
    calibration, epoch = export_metadata.restore_calibration(directory, metadata, indices, shape[0])
    return SampleSource(
        path=directory,
        format="published",
        antenna_position_mm=antennas_mm,
        subcarrier_hz=subcarrier_hz,
        position_mm=position_mm,
        user=np.zeros(len(indices), np.int64) if user is None else user,
        valid=~np.isin(indices, _read_bad_indices(directory)),
        read_csi=read_csi,
        calibration=calibration,
        epoch=epoch,
        simulated=metadata.simulated,
        source_index=indices,
        provenance={"labels_in_source": len(labels), "replay": metadata.replay},
    )


def write_published(
    dataset: Dataset, rows: IndexArray, directory: Path, advance: Callable[[int], None]
) -> None:
    """Create `directory` atomically, with the calibrated CSI of `rows` sorted by user."""
    rows = rows[np.argsort(dataset.user[rows], kind="stable")]
    check_destination(directory, len(rows) * (dataset.csi[0].nbytes + 4096))
    header = _encode_npy_header(dataset.csi.shape[1:])
    with create_atomically(directory, f"{directory.name}.{os.getpid()}") as temporary:
        (temporary / "samples").mkdir(parents=True)
        for chunk in iterate_chunks(np.arange(len(rows)), dataset.csi.shape):
            for index, csi in zip(chunk.tolist(), dataset.channels(rows[chunk]), strict=True):
                name = f"{temporary}/samples/channel_measurement_{index:06d}.npy"
                with BufferedWriter(FileIO(name, "x"), len(header) + csi.nbytes) as file:
                    file.writelines((header, csi))
            advance(len(chunk))
        if hasattr(os, "sync"):  # One fsync for each of 252,004 files would take many minutes.
            os.sync()
        _save_array(temporary / "user_positions.npy", dataset.position_mm[rows])
        _save_array(temporary / "antenna_positions.npy", dataset.antenna_position_mm)
        metadata = export_metadata.create_metadata(dataset, rows)
        write_atomically(temporary / export_metadata.FILE_NAME, metadata.model_dump_json().encode())


def _save_array(path: Path, array: NDArray[Any]) -> None:
    np.save(buffer := BytesIO(), array)
    write_atomically(path, buffer.getvalue())


def _encode_npy_header(shape: tuple[int, ...]) -> bytes:
    """Return the header that `np.save` writes for a complex64 array of this shape."""
    fields = {"descr": "<c8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header := BytesIO(), fields)
    return header.getvalue()


def _find_sample_files(directory: Path) -> dict[int, str]:
    for sample_directory in (directory / "samples", directory / "CSI_samples"):
        if sample_directory.is_dir():
            matches = (
                (_SAMPLE_NAME_PATTERN.fullmatch(f.name), f.path)
                for f in os.scandir(sample_directory)
            )
            if files := {int(match[1]): path for match, path in matches if match}:
                check_sample_count(len(files))
                return files
    raise InputError(
        f"{directory} has no samples/channel_measurement_000000.npy or similar file. Specify the "
        "directory of one topology, such as URA_lab_LoS."
    )


def _read_labels(directory: Path) -> FloatArray:
    candidates = [directory / "user_positions.npy", directory / "labels.npy"]
    if (directory / "CSI_samples").is_dir():  # The first release has one file for all topologies.
        candidates.append(directory.resolve().parent / "labels.npy")
    if path := next(filter(Path.exists, candidates), None):
        return _read_positions(path, (2, 3))
    raise InputError(f"{directory} has no user_positions.npy or labels.npy. Download that file.")


def _read_antennas(directory: Path, unit: str | None, carrier_hz: float) -> FloatArray | None:
    """Return the (antennas, 3) positions in millimetres, or None if the directory states none."""
    path = directory / "antenna_positions.npy"
    if path.exists() and np.isfinite(positions := _read_positions(path, (3,))).any():
        return published_labels.convert_antennas(path, positions, unit, carrier_hz)
    return None


def _read_positions(path: Path, column_counts: tuple[int, ...]) -> FloatArray:
    positions = _load_real_array(path)
    if positions.ndim != 2 or positions.shape[1] not in column_counts:
        raise InputError(f"{path} has the shape {positions.shape}. Expected rows of x, y and z.")
    return positions.astype(float)


def _check_preset_antennas(directory: Path, antennas_mm: FloatArray, preset: Testbed) -> None:
    """Refuse a preset whose name, such as "ula", is in another lab's directory name by chance."""
    expected_mm = np.array(preset.antennas_mm)
    if antennas_mm.shape != expected_mm.shape or not np.allclose(
        antennas_mm, expected_mm, rtol=0, atol=_ANTENNA_TOLERANCE_MM
    ):
        raise InputError(
            f"The antennas in {directory} are not those of the preset {preset.name}, so its "
            "subcarrier frequencies are unknown. Specify them with `acquire import --testbed`."
        )


def _read_bad_indices(directory: Path) -> NDArray[Any]:
    path = directory / "bad_channels.npy"
    bad_channels = _load_real_array(path) if path.exists() else np.array([])
    return np.flatnonzero(bad_channels) if bad_channels.dtype == bool else bad_channels


def _infer_sample_shape(directory: Path, first_files: list[str]) -> tuple[int, ...]:
    if not (shapes := [csi.shape for csi in map(_load_sample, first_files) if csi is not None]):
        raise InputError(
            f"The first samples in {directory} are not complex matrices. Download them again."
        )
    return max(shapes, key=shapes.count)


def _load_sample(path: str) -> NDArray[Any] | None:
    try:
        csi: NDArray[Any] = np.load(path)
    except (ValueError, EOFError):  # A truncated download.
        return None
    return csi if csi.ndim == 2 and csi.dtype.kind == "c" else None


def _load_real_array(path: Path) -> NDArray[Any]:
    with suppress(ValueError, EOFError):
        if (array := np.asarray(np.load(path))).dtype.kind in "biuf":
            return array
    raise InputError(f"{path} is not a complete array of real numbers. Download it again.")
