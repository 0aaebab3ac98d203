"""Excluding the antennas or the rows in which a receiver gave no signal."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import binary_dilation, uniform_filter1d

from acquisition.csi import estimate_signal_and_noise, find_dead_antennas
from acquisition.dataset import Dataset
from acquisition.errors import InputError
from acquisition.utils.arrays import BoolArray, IndexArray
from positioning.phases import get_epoch_correction

# A fade affects single rows, and a failed receiver most of the rows in a window.
_WINDOW_ROWS, _MIN_WINDOW_FRACTION = 9, 0.75
_ROW_COST = 4  # Excluded rows leave a coverage hole; excluded antennas only lower the SNR.


@dataclass(frozen=True)
class HealthSelection:
    """For each dataset, its valid rows that pass their checksum, and those of them to train on."""

    intact_rows: list[IndexArray]
    healthy_rows: list[IndexArray]
    usable_antennas: BoolArray


def select_healthy(datasets: Sequence[Dataset]) -> HealthSelection:
    """Exclude the antennas that are unusable at the end of a dataset, then minimise the loss.

    Each other antenna that fails is either excluded, or the rows are in which it fails.
    """
    intact = [dataset.select_intact(np.flatnonzero(dataset.valid)) for dataset in datasets]
    failures = list(map(_find_unusable, datasets, intact))
    excluded = np.any(list(map(_find_finally_unusable, datasets, intact, failures)), axis=0)
    pooled = np.concatenate(failures)
    affected = pooled[(pooled & ~excluded).any(axis=1)] & ~excluded
    order = np.argsort(-affected.sum(axis=0), kind="stable")
    # Element k: the rows that still have a failure once the first k antennas are excluded.
    row_counts = np.logical_or.accumulate(affected[:, order[::-1]], axis=1).sum(axis=0)[::-1]
    costs = _ROW_COST * np.append(row_counts, 0) / max(len(pooled), 1)
    costs += np.arange(len(costs)) / len(order)
    excluded[order[: costs.argmin()]] = True
    if np.count_nonzero(~excluded) < min(2, len(excluded)):
        raise InputError(
            f"{np.count_nonzero(excluded)} of the {len(excluded)} antennas have no signal in much "
            f"of {', '.join(str(dataset.path) for dataset in datasets)}. See `acquire report`."
        )
    healthy = [
        rows[~failed[:, ~excluded].any(axis=1)]
        for rows, failed in zip(intact, failures, strict=True)
    ]
    return HealthSelection(intact, healthy, ~excluded)


def _find_unusable(dataset: Dataset, rows: IndexArray) -> BoolArray:
    """Return (rows, antennas): marked in the dataset, zero, not finite, or persistently dead."""
    marked = (dataset.calibration == 0)[
        dataset.epoch[rows], np.minimum(dataset.user[rows], dataset.calibration.shape[1] - 1)
    ]
    dead = np.zeros_like(marked)
    for chunk, csi in dataset.stream_rows(rows) if len(rows) else ():
        indices = rows.searchsorted(chunk)
        with np.errstate(all="ignore"):
            signal, noise = estimate_signal_and_noise(csi)
            power = (signal + noise).mean(axis=1, keepdims=True) + 1e-30
            marked[indices] |= ~np.isfinite(power) | (signal + noise == 0)
            signal, noise = np.nan_to_num([signal / power, noise / power]).reshape(2, -1)
        dead.flat[indices[0] * dead.shape[1] + find_dead_antennas(signal, noise)] = True
    for antenna in np.flatnonzero(dead.any(axis=0)):
        fraction = uniform_filter1d(dead[:, antenna].astype(np.float32), _WINDOW_ROWS)
        persistent = fraction > _MIN_WINDOW_FRACTION
        marked[:, antenna] |= binary_dilation(persistent, iterations=_WINDOW_ROWS // 2)
    return np.asarray(marked)


def _find_finally_unusable(dataset: Dataset, rows: IndexArray, failures: BoolArray) -> BoolArray:
    """Return (antennas,): marked in the last epoch, or unusable in each of the latest rows."""
    times_s = dataset.column("time_s")[rows] if dataset.has_array("time_s") else rows
    ordered = failures[np.argsort(times_s, kind="stable")]
    latest = ordered[~ordered.all(axis=1)][-_WINDOW_ROWS // 2 :]  # Not those of a silent user.
    marked = (get_epoch_correction(dataset, dataset.last_epoch) == 0).any(axis=0)
    return np.asarray(marked | (latest.all(axis=0) & bool(len(latest))))
