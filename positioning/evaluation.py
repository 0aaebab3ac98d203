"""Position errors of a model, or of a CSV file of predictions, on held-out samples."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acquisition.dataset import Dataset, iterate_chunks
from acquisition.errors import InputError
from acquisition.progress import Progress, no_progress
from acquisition.utils.arrays import BoolArray, FloatArray, IndexArray
from positioning.geometry import compute_position_error_mm, compute_wavelength_mm
from positioning.locator import Locations
from positioning.maps import check_single_layer
from positioning.model import Model
from positioning.model_format import Subset
from positioning.phases import read_corrected
from positioning.predictions import read_predictions

_BASELINE_BATCH_SIZE = 256
METHOD_LABELS = {
    "refined": "CNN, refined on the map",
    "network": "CNN alone",
    "predictions": "Predictions",
    "nearest_neighbour": "Nearest neighbour",
}
_SPLIT_DESCRIPTIONS = {
    "random": "the test set of a random 85/10/5 split, which is optimistic on a dense grid",
    "patches": "square patches that were held out of training",
    "separate": "a separate test set, disjoint from the model's datasets",
    "unknown": "the samples in the file; whether they were trained on is not known",
}


@dataclass(frozen=True)
class Evaluation:
    """`estimates_mm` has (samples, 2) for each applicable method. The first is the primary one.

    Predictions with a z column are (samples, 3), and their errors are three-dimensional.
    """

    dataset: Dataset
    rows: IndexArray
    estimates_mm: dict[str, FloatArray]
    split: str  # Keys of _SPLIT_DESCRIPTIONS, joined by "+".
    excluded_count: int  # Samples that were trained or validated on.
    fingerprint_count: int = 0
    locations: Locations | None = None

    @property
    def truth_mm(self) -> FloatArray:
        return self.dataset.position_mm[self.rows, :2]

    @property
    def errors_mm(self) -> dict[str, FloatArray]:
        return {
            method: compute_position_error_mm(estimate_mm, self.dataset.position_mm[self.rows])
            for method, estimate_mm in self.estimates_mm.items()
        }

    @property
    def primary_errors_mm(self) -> FloatArray:
        return next(iter(self.errors_mm.values()))

    def summary(self) -> dict[str, Any]:
        """Return the metrics that `--json` prints. The top level describes the primary method."""
        primary_mm, users = self.primary_errors_mm, self.dataset.user[self.rows]
        metrics = {
            **self._compute_metrics(primary_mm),
            "simulated": self.dataset.simulated,
            "split": self.split,
            "left_out": self.excluded_count,
            "methods": {name: self._compute_metrics(mm) for name, mm in self.errors_mm.items()},
            "users": {
                str(u): self._compute_metrics(primary_mm[users == u]) for u in np.unique(users)
            },
            "fingerprints": self.fingerprint_count,
            "dimensions": next(iter(self.estimates_mm.values())).shape[1],
        }
        if self.locations:
            recognised = self.locations.recognised
            radius_mm = self.locations.radius_mm[recognised]
            metrics["flagged"] = float(1 - recognised.mean())
            metrics["within_radius"] = (
                float(np.mean(primary_mm[recognised] <= radius_mm)) if any(recognised) else None
            )
            metrics["median_radius_mm"] = float(np.median(radius_mm)) if any(recognised) else None
        return metrics

    def _compute_metrics(self, errors_mm: FloatArray) -> dict[str, float]:
        return {
            "samples": len(errors_mm),
            "mean_mm": float(errors_mm.mean()),
            "mean_wavelengths": float(errors_mm.mean())
            / compute_wavelength_mm(self.dataset.subcarrier_hz),
            "median_mm": float(np.median(errors_mm)),
            "p95_mm": float(np.quantile(errors_mm, 0.95)),
        }


def evaluate(
    source: str | Path,
    data: str | Path,
    *,
    like: str | Path | None = None,
    progress: Progress = no_progress,
) -> Evaluation:
    """Score a model directory, or a CSV file of predictions, against a dataset's labels.

    With the model `like`, a CSV file is scored on that model's test set, beside its baseline.
    """
    source, dataset = Path(source), Dataset(data)
    if not len(rows := dataset.select_intact(np.flatnonzero(dataset.usable))):
        raise InputError(
            f"{data} has no audited labels to score against. Use `positioning predict`."
        )
    if source.is_file() or source.suffix.lower() == ".csv":
        return _evaluate_csv(source, dataset, rows, Model(like) if like else None)
    if like:
        raise InputError(f"--like {like} applies only to a CSV file, not to a model. Omit it.")
    model = Model(source)
    baseline = _evaluate_baseline(model, dataset, rows)
    locations = model.locate_rows(dataset, baseline.rows, progress)
    refined = {"refined": locations.position_mm} if model.metadata.calibration.refined else {}
    estimates = {**refined, "network": locations.network_mm, **baseline.estimates_mm}
    return replace(baseline, estimates_mm=estimates, locations=locations)


def format_notes(summary: dict[str, Any]) -> list[str]:
    """Return sentences on the test set, the out-of-distribution rate and the radius's coverage."""
    description = ", and ".join(_SPLIT_DESCRIPTIONS[kind] for kind in summary["split"].split("+"))
    lines = [f"{summary['samples']:,} {'SIMULATED ' * summary['simulated']}samples: {description}."]
    if summary["left_out"]:
        lines.append(f"Excluded: {summary['left_out']:,} training or validation samples.")
    if summary["dimensions"] == 3:
        lines.append("The predictions have a z column, so their errors include the height.")
    if summary["fingerprints"]:
        lines.append(
            f"The nearest neighbour is one of {summary['fingerprints']:,} training samples."
        )
    if "flagged" in summary:
        lines.append(
            f"Not recognised (out of distribution): {summary['flagged']:.1%}. "
            "The errors include them."
        )
    if summary.get("within_radius") is not None:
        lines.append(
            f"Of the others, {summary['within_radius']:.1%} lie within their 95% radius, "
            f"whose median is {summary['median_radius_mm']:.2f} mm."
        )
    return lines


def format_table(summary: dict[str, Any]) -> list[list[str]]:
    """Return a header row, then the error metrics by method and by user."""
    labelled_metrics = [
        (METHOD_LABELS[name], metrics) for name, metrics in summary["methods"].items()
    ]
    labelled_metrics += [(f"User {user}", metrics) for user, metrics in summary["users"].items()]
    return [["", "Samples", "Mean mm", "Wavelengths", "Median mm", "95% mm"]] + [
        [
            name,
            f"{metrics['samples']:,}",
            f"{metrics['mean_mm']:,.2f}",
            f"{metrics['mean_wavelengths']:.4f}",
            f"{metrics['median_mm']:,.2f}",
            f"{metrics['p95_mm']:,.2f}",
        ]
        for name, metrics in labelled_metrics
    ]


def _evaluate_baseline(model: Model, dataset: Dataset, rows: IndexArray) -> Evaluation:
    """Evaluate nearest-neighbour fingerprinting on those `rows` that are held out of `model`."""
    model.check_rig(dataset.antenna_position_mm, dataset.subcarrier_hz, str(dataset.path))
    model.check_heights(dataset, rows)
    subsets = model.split.find_subsets(dataset, rows)
    rows = rows[_select_held_out(subsets, dataset)]
    basis, correction = model.locator.basis, model.find_correction(dataset, rows)
    nearest_mm = [
        model.fingerprints.locate_nearest_neighbour(
            basis.project_csi(read_corrected(dataset, chunk, correction, model.antennas))
        )
        for chunk in iterate_chunks(rows, dataset.csi.shape, _BASELINE_BATCH_SIZE)
    ]
    kinds = [
        name
        for name, subset in ((model.metadata.options.split, Subset.TEST), ("separate", Subset.NEW))
        if subset in subsets
    ]
    return Evaluation(
        dataset=dataset,
        rows=rows,
        estimates_mm={"nearest_neighbour": np.concatenate(nearest_mm)},
        split="+".join(kinds),
        excluded_count=int(np.count_nonzero(subsets <= Subset.VALIDATION)),
        fingerprint_count=len(model.fingerprints.quantised_taps),
    )


def _evaluate_csv(path: Path, dataset: Dataset, rows: IndexArray, like: Model | None) -> Evaluation:
    predictions = read_predictions(path, dataset)
    if like:
        evaluation = _evaluate_baseline(like, dataset, rows)
        if len(missing := np.setdiff1d(evaluation.rows, predictions.rows)):
            raise InputError(
                f"{path} lacks {len(missing):,} of the {len(evaluation.rows):,} test samples of "
                f"{like.directory}, such as {missing[0]}. They are listed in its split.csv."
            )
    else:
        labelled = np.isin(predictions.rows, rows)
        if not labelled.any():
            raise InputError(
                f"No sample in {path} has a label in {dataset.path}. Check both paths."
            )
        subsets = predictions.subset[labelled]
        excluded_count = int(np.count_nonzero(subsets <= Subset.VALIDATION))
        held_out = predictions.rows[labelled][_select_held_out(subsets, dataset)]
        evaluation = Evaluation(dataset, held_out, {}, "unknown", excluded_count)
    position_mm = predictions.position_mm[predictions.rows.searchsorted(evaluation.rows)]
    if position_mm.shape[1] == 2:
        check_single_layer(
            dataset.position_mm[evaluation.rows],
            dataset.user[evaluation.rows],
            compute_wavelength_mm(dataset.subcarrier_hz),
            f"{path} has no z_mm column, and {dataset.path}",
        )
    return replace(evaluation, estimates_mm={"predictions": position_mm, **evaluation.estimates_mm})


def _select_held_out(subsets: NDArray[np.uint8], dataset: Dataset) -> BoolArray:
    """Mask TEST and NEW. UNUSED is omitted, so that the test set is independent of `--samples`."""
    if not (held_out := np.isin(subsets, (Subset.TEST, Subset.NEW))).any():
        raise InputError(
            f"The model's training used all these samples of {dataset.path}, so they are no "
            "test set. Measure one with `acquire scan --random 500`."
        )
    return held_out
