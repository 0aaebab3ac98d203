"""Writing a model's predictions as CSV, and reading those of any method."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from acquisition.dataset import Dataset
from acquisition.errors import InputError
from acquisition.progress import Progress, no_progress
from acquisition.utils.arrays import FloatArray, IndexArray
from acquisition.utils.csv_io import read_rows, write_columns
from acquisition.utils.files import check_destination
from positioning.locator import Locations
from positioning.model import Model
from positioning.model_format import SUBSET_NAMES, Subset


@dataclass(frozen=True)
class Predictions:
    """Ascending dataset rows, the (x, y) or (x, y, z) of each, and its subset (NEW if absent)."""

    rows: IndexArray
    position_mm: FloatArray
    subset: NDArray[np.uint8]


def predict(
    model: str | Path, data: str | Path, out: str | Path, *, progress: Progress = no_progress
) -> Locations:
    """Locate every valid sample, labelled or not, and write a new CSV file with a row for each."""
    loaded_model, dataset, out = Model(model), Dataset(data), Path(out)
    if not len(rows := dataset.select_intact(np.flatnonzero(dataset.valid))):
        raise InputError(f"{data} has no valid samples. See `acquire info`.")
    check_destination(out, 80 * len(rows))
    locations = loaded_model.locate_rows(dataset, rows, progress)
    columns = {
        "sample": rows,
        "x_mm": locations.position_mm[:, 0].round(3),
        "y_mm": locations.position_mm[:, 1].round(3),
        "radius_mm": locations.radius_mm.round(3),
        "recognised": locations.recognised.astype(int),
        "user": dataset.user[rows],
        "part": np.array(SUBSET_NAMES)[loaded_model.split.find_subsets(dataset, rows)],
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    write_columns(out, columns, "x")
    return locations


def read_predictions(path: Path, dataset: Dataset) -> Predictions:
    """Read a CSV file with the columns sample, x_mm and y_mm, and optionally z_mm and part."""
    records: dict[int, tuple[float, float, float, int]] = {}
    for line in read_rows(path, ("sample", "x", "y"), ("z",)):
        sample = line.get_integer("sample")
        if sample >= len(dataset):
            raise InputError(
                f"{line.location}: {dataset.path} has no sample {sample}. "
                f"They are numbered from 0 to {len(dataset) - 1}."
            )
        if sample in records:
            raise InputError(f"{line.location}: sample {sample} is a duplicate. Remove one row.")
        subset_name = line.cells.get("part", "").lower()
        subset = SUBSET_NAMES.index(subset_name) if subset_name in SUBSET_NAMES else Subset.NEW
        z_mm = line.get_length_mm("z") if line.cells.get("z") else np.nan
        records[sample] = line.get_length_mm("x"), line.get_length_mm("y"), z_mm, subset
    if not records:
        raise InputError(f"{path} has no predictions under its header.")
    rows = np.array(sorted(records))
    table = np.array([records[row] for row in rows.tolist()])
    has_z = np.isfinite(table[:, 2])
    if has_z.any() and not has_z.all():
        raise InputError(
            f"{path}: sample {rows[~has_z][0]} has no z. Give it for all, or for none."
        )
    return Predictions(rows, table[:, : 3 if has_z.all() else 2], table[:, 3].astype(np.uint8))
