"""Import from and export to foreign file formats."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from acquisition.dataset.formats.dump import read_dump
from acquisition.dataset.formats.published import read_published, write_published
from acquisition.dataset.layout import DatasetSpec, iterate_chunks
from acquisition.dataset.reader import Dataset
from acquisition.dataset.schema import DatasetKind, EventKind, Provenance
from acquisition.dataset.source import SampleSource, find_nonempty_samples
from acquisition.dataset.writer import SampleBatch, open_writer
from acquisition.errors import InputError
from acquisition.progress import Progress, no_progress
from acquisition.testbed import Testbed, find_testbed
from acquisition.utils.units import MM_PER_UNIT


def open_source(
    path: Path, testbed: Testbed | None = None, users: int | None = None, unit: str | None = None
) -> SampleSource:
    """Open a dataset, a directory in the published layout, or a dump.

    A dataset's rows are invalid if they await an audit or fail their checksum.
    """
    if path.is_dir():
        return read_published(path, testbed, unit)
    if not path.exists():
        raise InputError(f"There is no file or directory {path}. Check the path.")
    if not h5py.is_hdf5(path):
        return read_dump(path, testbed, users)
    dataset = Dataset(path)
    rows = np.flatnonzero(dataset.valid & (dataset.audited | ~dataset.labelled))
    valid = np.zeros(len(dataset), bool)
    valid[dataset.select_intact(rows)] = True
    return SampleSource(
        path=path,
        format="dataset",
        antenna_position_mm=dataset.antenna_position_mm,
        subcarrier_hz=dataset.subcarrier_hz,
        position_mm=dataset.position_mm,
        user=dataset.user,
        valid=valid,
        read_csi=dataset.read_raw,
        calibration=dataset.calibration[: dataset.last_epoch + 1],
        epoch=dataset.epoch,
        reference_csi=dataset.read_optional_array("reference_csi"),
        simulated=dataset.simulated,
        provenance=dataset.provenance,
    )


def import_dataset(
    source: str | Path,
    out: str | Path,
    *,
    testbed: str | Path | None = None,
    users: int | None = None,
    unit: str | None = None,
    progress: Progress = no_progress,
) -> Dataset:
    """Copy a directory in the published layout, or a dump, into a new dataset.

    Corrupt samples stay invalid. `unit` is that of the source's positions: "mm", "cm" or "m".
    """
    if unit and (unit := unit.strip().casefold()) not in MM_PER_UNIT:
        raise InputError(f"--unit must be one of {', '.join(MM_PER_UNIT)}, not {unit!r}.")
    sample_source = open_source(
        Path(source), find_testbed(testbed)[0] if testbed else None, users, unit
    )
    if sample_source.source_index is None:
        raise InputError(f"{source} is already a dataset. Use it without an import.")
    columns: dict[str, NDArray[Any]] = {
        "user": sample_source.user,
        "source_index": sample_source.source_index,
    }
    if len(sample_source.calibration) > 1:
        columns["calibration"] = sample_source.calibration
    spec = DatasetSpec(
        antenna_position_mm=sample_source.antenna_position_mm,
        subcarrier_hz=sample_source.subcarrier_hz,
        simulated=sample_source.simulated,
        provenance=Provenance(
            kind=DatasetKind.IMPORT,
            source=sample_source.path.resolve().name,
            source_format=sample_source.format,
        )
        | sample_source.provenance,
        columns=columns,
    )
    rows = np.flatnonzero(sample_source.valid)
    with open_writer(Path(out), spec) as writer, progress("Importing", len(rows), 0) as advance:
        for chunk in iterate_chunks(rows, spec.shape):
            nonempty = find_nonempty_samples(csi := sample_source.read_csi(chunk))
            stored, csi = (chunk, csi) if nonempty.all() else (chunk[nonempty], csi[nonempty])
            position_mm, epoch = sample_source.position_mm[stored], sample_source.epoch[stored]
            writer.add_samples(SampleBatch(stored, csi, position_mm, epoch=epoch, audited=True))
            advance(len(chunk))
        writer.commit_samples()
        writer.log_event(EventKind.FINISHED)
    return Dataset(out)


def export_dataset(path: str | Path, out: str | Path, *, progress: Progress = no_progress) -> int:
    """Write the labelled, audited, intact samples in the published layout. Return their count."""
    dataset = Dataset(path)
    if not len(rows := dataset.select_intact(np.flatnonzero(dataset.usable))):
        raise InputError(
            f"{path} has no labelled, audited samples to export. Run `acquire verify` on it."
        )
    with progress("Exporting", len(rows), 0) as advance:
        write_published(dataset, rows, Path(out), advance)
    return len(rows)
