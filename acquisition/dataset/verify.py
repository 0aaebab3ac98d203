"""Verification of a dataset: checksums, coverage, and CSI consistency between neighbours."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from acquisition.csi import compute_residual_power
from acquisition.dataset import quality
from acquisition.dataset.layout import iterate_chunks
from acquisition.dataset.reader import Dataset
from acquisition.progress import Progress, no_progress
from acquisition.testbed import SPEED_OF_LIGHT_MM_S
from acquisition.utils.arrays import (
    EPSILON,
    BoolArray,
    ComplexArray,
    FloatArray,
    IndexArray,
    split_into_batches,
)

_MAX_FEATURE_ANTENNAS = 32  # Limits the features to 512 bytes for each sample.
_MAX_TASK_BYTES = 256 << 20  # The CSI that a reader thread processes between progress updates.
_NEIGHBOUR_RADIUS_WAVELENGTHS = 1 / 4  # Beyond it, the CSI correlates too weakly for a comparison.


@dataclass(frozen=True)
class VerificationResult:
    """The rows with each problem. `compared_count` samples have at least two neighbours."""

    sample_count: int
    invalid_rows: IndexArray
    unaudited_rows: IndexArray
    corrupt_rows: IndexArray
    inconsistent_rows: IndexArray
    compared_count: int
    off_target_rows: IndexArray
    outages: list[quality.AntennaOutage]
    room_changes: list[IndexArray]

    @property
    def problems(self) -> dict[str, IndexArray]:
        problems = {
            "are missing or invalid": self.invalid_rows,
            "await an audit; run `acquire resume`": self.unaudited_rows,
            "fail their checksum, or are not finite": self.corrupt_rows,
            "disagree with their neighbours": self.inconsistent_rows,
            "are not at their planned place": self.off_target_rows,
            **{
                f"have unusable antennas ({', '.join(map(str, outage.antennas))})": outage.rows
                for outage in self.outages
            },
            **{
                f"were measured after change {number} of the room": rows
                for number, rows in enumerate(self.room_changes, 1)
            },
        }
        return {text: rows for text, rows in problems.items() if len(rows)}

    def format_problems(self) -> str:
        lines = [
            f"{self.sample_count:,} samples, of which {self.compared_count:,} have near neighbours."
        ]
        for text, rows in self.problems.items():
            first_rows = ", ".join(map(str, rows[:10])) + ", ..." * (len(rows) > 10)
            lines.append(f"{len(rows):,} {text}: {first_rows}")
        return "\n".join(lines if self.problems else [*lines, "No problem was found."])


def verify(path: str | Path, *, progress: Progress = no_progress) -> VerificationResult:
    """Read every sample of a dataset and report its problems. The file is not modified."""
    dataset = Dataset(path)
    features, corrupt = _read_features(dataset, progress)
    inconsistent, compared = np.zeros((2, len(dataset)), bool)
    radius_mm = _NEIGHBOUR_RADIUS_WAVELENGTHS * SPEED_OF_LIGHT_MM_S / dataset.subcarrier_hz.mean()
    for user in np.unique(dataset.user):
        rows = np.flatnonzero(dataset.labelled & ~corrupt & (dataset.user == user))
        if len(rows) > 2:
            pairs = _find_neighbour_pairs(dataset.position_mm[rows, :2], radius_mm)
            outlier_counts, neighbour_counts = _count_outlier_pairs(features, rows, *pairs)
            compared[rows] = neighbour_counts >= 2
            inconsistent[rows] = 2 * outlier_counts > neighbour_counts
    target_mm = dataset.column("target_mm") if dataset.has_array("target_mm") else np.nan
    return VerificationResult(
        sample_count=len(dataset),
        invalid_rows=np.flatnonzero(~dataset.valid),
        unaudited_rows=np.flatnonzero(dataset.labelled & ~dataset.audited),
        corrupt_rows=np.flatnonzero(corrupt),
        inconsistent_rows=np.flatnonzero(compared & inconsistent),
        compared_count=int(compared.sum()),
        off_target_rows=np.flatnonzero(np.hypot(*(dataset.position_mm[:, :2] - target_mm).T) > 1),
        outages=quality.find_antenna_outages(dataset) + quality.find_unmarked_outages(dataset),
        room_changes=quality.find_room_changes(dataset, dataset.events()),
    )


def _read_features(dataset: Dataset, progress: Progress) -> tuple[ComplexArray, BoolArray]:
    """Return unit-norm (samples, features) vectors, and the mask of corrupt samples.

    The features are the calibrated CSI of a subset of antennas, summed over each half of the band.
    """
    sample_count, antenna_count, subcarrier_count = dataset.csi.shape
    antennas = slice(None, None, -(-antenna_count // _MAX_FEATURE_ANTENNAS))
    half_bands = np.eye(2, dtype=np.complex64)[np.arange(subcarrier_count) * 2 // subcarrier_count]
    band_sums = np.zeros((sample_count, len(range(antenna_count)[antennas]), 2), np.complex64)
    checksums, rows = np.zeros(sample_count, np.uint32), np.flatnonzero(dataset.valid)
    task_size = min(len(rows) // 2, _MAX_TASK_BYTES // dataset.csi[0].nbytes) + 1

    def read_rows(task_rows: IndexArray) -> int:
        for chunk, csi in dataset.stream_rows(task_rows):
            checksums[chunk] = list(map(crc32, csi))
            with np.errstate(all="ignore"):
                band_sums[chunk] = csi[:, antennas] @ half_bands
        return len(task_rows)

    with (
        progress("Verifying", len(rows), 0) as advance,
        ThreadPoolExecutor(2) as pool,
        np.errstate(all="ignore"),
    ):
        for row_count in pool.map(read_rows, split_into_batches(rows, task_size)):
            advance(row_count)
        calibration = dataset.calibration[: dataset.last_epoch + 1, :, antennas]
        if (calibration != 1).any():
            # Mask an antenna that is unusable in any epoch, or neighbours would differ by it.
            calibration = calibration * calibration.all(axis=(0, 1))
            users = np.minimum(dataset.user, calibration.shape[1] - 1)
            band_sums *= calibration[dataset.epoch, users, :, None]
        features = band_sums.reshape(sample_count, -1)
        norms = np.sqrt(np.vecdot(features, features).real)
        features /= norms[:, None] + EPSILON
    expected = dataset.column("checksum") if dataset.has_array("checksum") else checksums
    return features, dataset.valid & ((checksums != expected) | ~np.isfinite(norms))


def _find_neighbour_pairs(
    position_mm: FloatArray, radius_mm: float
) -> tuple[IndexArray, FloatArray]:
    """Return the (2, pairs) indices of neighbours among (samples, 2) positions, and distances.

    Neighbours are closer than `radius_mm`, and consecutive in a strip of one pitch along x or y.
    """
    position_mm = np.asfortranarray(position_mm)  # Speeds up the reductions along axis 0.
    count, points_mm = len(position_mm), position_mm @ [1, 1j]
    side_count = np.sqrt(len(_find_unique(points_mm.round(1))))
    pitch_mm = max(np.sqrt(np.ptp(position_mm, axis=0).prod()) / max(side_count - 1, 1), 0.1)
    strips = np.rint((position_mm - position_mm.min(axis=0)) / pitch_mm)
    orders = [np.lexsort((position_mm[:, 1 - axis], strips[:, axis])) for axis in (0, 1)]
    keys = [np.minimum(o[:-1], o[1:]) * count + np.maximum(o[:-1], o[1:]) for o in orders]
    pairs = np.array(np.divmod(_find_unique(np.concatenate(keys)), count))
    distance_mm = np.abs(points_mm[pairs[0]] - points_mm[pairs[1]])
    return pairs.compress(distance_mm < radius_mm, axis=1), distance_mm[distance_mm < radius_mm]


def _count_outlier_pairs(
    features: ComplexArray, rows: IndexArray, pairs: IndexArray, distance_mm: FloatArray
) -> tuple[IndexArray, IndexArray]:
    """Return, for each of `rows`, its number of outlier pairs and its number of pairs.

    A pair's residual is 1 - |<f1, f2>|^2. An outlier has about three times the median residual of
    the pairs whose distance is in the same half-octave bin.
    """
    residual = np.empty(len(distance_mm), np.float32)
    for chunk in iterate_chunks(np.arange(len(residual)), (*features.shape, 2)):
        residual[chunk] = compute_residual_power(*features.take(rows[pairs[:, chunk]], axis=0))
    distance_bins, expected = np.rint(2 * np.log2(distance_mm + 0.5)), np.empty(len(residual))
    for bin_mask in (distance_bins == value for value in np.unique(distance_bins)):
        expected[bin_mask] = max(np.median(residual[bin_mask]), 1e-4)
    ends, ratios = pairs.ravel(), np.tile(residual / expected, 2)
    pair_counts = np.bincount(ends, minlength=len(rows))
    # In a fade the channel changes faster, which also raises the other pairs at both ends.
    other_ratios = (np.bincount(ends, ratios)[ends] - ratios) / np.maximum(pair_counts[ends] - 1, 1)
    expected *= other_ratios.reshape(2, -1).min(axis=0).clip(1)
    is_outlier = residual > np.minimum(3 * expected, (2 + expected) / 3) + 0.015
    return np.bincount(ends[np.tile(is_outlier, 2)], minlength=len(rows)), pair_counts


def _find_unique(values: NDArray[Any]) -> NDArray[Any]:
    # With counts NumPy sorts, which for large arrays is much faster than its hash table.
    return np.unique_counts(values).values
