"""The train/test split of the labelled samples of one or more datasets, with a validation set."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from acquisition.dataset import Dataset, iterate_chunks
from acquisition.errors import InputError
from acquisition.utils.arrays import BoolArray, FloatArray, IndexArray
from acquisition.utils.csv_io import write_columns
from positioning.model_format import SPLIT_CSV_COLUMNS, SUBSET_NAMES, SplitKind, Subset

MIN_POSITIONS = 40
_TEST_FRACTION, _VALIDATION_FRACTION = 0.05, 0.10


@dataclass(frozen=True)
class Split:
    """For each sample: its dataset index, row, key, (x, y) label and `Subset`.

    The samples are shuffled, so any prefix of a subset is a uniform random sample of it. `key` is
    from `compute_sample_keys`. `inherited_keys` identifies the samples that this model's
    predecessors were trained or validated on, and those that recalibrated it.
    """

    dataset: NDArray[np.int32]
    row: IndexArray
    key: NDArray[np.uint64]
    position_mm: FloatArray
    subset: NDArray[np.uint8]
    inherited_keys: NDArray[np.uint64]

    def get_indices(self, subset: int) -> IndexArray:
        return np.flatnonzero(self.subset == subset)

    def limit_subset(self, subset: int, count: int) -> "Split":
        """Return a split in which all but the first `count` samples of `subset` are UNUSED."""
        subsets = self.subset.copy()
        subsets[self.get_indices(subset)[count:]] = Subset.UNUSED
        return replace(self, subset=subsets)

    def exclude_other_rows(self, rows: Sequence[IndexArray]) -> "Split":
        """Return a split in which only these rows of each dataset are used."""
        subsets = self.subset.copy()
        for index, dataset_rows in enumerate(rows):
            subsets[(self.dataset == index) & ~np.isin(self.row, dataset_rows)] = Subset.UNUSED
        return replace(self, subset=subsets)

    def inherit_subsets(self, source: "Split") -> "Split":
        """Return a split for transfer learning, in which samples of `source` keep their subsets."""
        subsets = source._find_subsets_by_key(self.key)
        inherited = np.concatenate(
            [source.inherited_keys, source.key[source.subset <= Subset.VALIDATION]]
        )
        return replace(
            self,
            subset=np.where(subsets <= Subset.TEST, subsets, self.subset),
            inherited_keys=inherited,
        )

    def find_subsets(self, dataset: Dataset, rows: IndexArray) -> NDArray[np.uint8]:
        """Return each row's subset, by its key, so that renaming or reordering a file is harmless.

        A row that fails its checksum is UNUSED.
        """
        subsets = np.full(len(rows), Subset.UNUSED, np.uint8)
        intact = np.isin(rows, dataset.select_intact(rows))
        subsets[intact] = self._find_subsets_by_key(compute_sample_keys(dataset, rows[intact]))
        return subsets

    def write_csv(self, path: Path) -> None:
        order = np.lexsort((self.row, self.dataset))
        columns = self.dataset[order], self.row[order], np.array(SUBSET_NAMES)[self.subset[order]]
        write_columns(path, dict(zip(SPLIT_CSV_COLUMNS, columns, strict=True)), "w")

    def _find_subsets_by_key(self, keys: NDArray[np.uint64]) -> NDArray[np.uint8]:
        order = np.lexsort((self.subset, self.key))
        matches = order[self.key[order].searchsorted(keys).clip(max=len(order) - 1)]
        subsets = np.where(self.key[matches] == keys, self.subset[matches], Subset.NEW).astype(
            np.uint8
        )
        subsets[(subsets > Subset.TEST) & np.isin(keys, self.inherited_keys)] = Subset.TRAIN
        return subsets


def split_samples(
    datasets: Sequence[Dataset], kind: SplitKind, wavelength_mm: float, seed: int
) -> Split:
    """Split 85/10/5 as the paper does, but by position, so that no stop spans two subsets.

    With "patches", the test set consists of whole squares, up to a wavelength wide.
    """
    rows = [dataset.select_intact(np.flatnonzero(dataset.usable)) for dataset in datasets]
    pairs = list(zip(datasets, rows, strict=True))
    position_mm = np.concatenate(
        [dataset.position_mm[dataset_rows, :2] for dataset, dataset_rows in pairs]
    )
    rng = np.random.default_rng(seed)
    position_groups = _group_by_square(position_mm + 0.05, 0.1, rng)
    if (count := position_groups.max(initial=-1) + 1) < MIN_POSITIONS:
        raise InputError(
            f"Training needs audited samples at {MIN_POSITIONS} positions or more, and "
            f"{', '.join(str(dataset.path) for dataset in datasets)} has {count}. "
            "See `acquire info`."
        )
    test_groups, side_mm = position_groups, 2 * wavelength_mm
    while kind == "patches" and (
        test_groups is position_groups or test_groups.max() < MIN_POSITIONS - 1
    ):
        test_groups = _group_by_square(
            (position_mm + 0.05) // 0.1 * 0.1, side_mm := side_mm / 2, rng
        )
    subset = np.full(len(position_mm), Subset.TRAIN, np.uint8)
    subset[_select_first_groups(test_groups, _TEST_FRACTION)] = Subset.TEST
    remaining = np.flatnonzero(subset == Subset.TRAIN)
    fraction = _VALIDATION_FRACTION / (1 - _TEST_FRACTION)
    subset[remaining[_select_first_groups(position_groups[remaining], fraction)]] = (
        Subset.VALIDATION
    )
    order = rng.permutation(len(position_mm))
    return Split(
        dataset=np.repeat(np.arange(len(rows), dtype=np.int32), list(map(len, rows)))[order],
        row=np.concatenate(rows)[order],
        key=np.concatenate([compute_sample_keys(*pair) for pair in pairs])[order],
        position_mm=position_mm[order],
        subset=subset[order],
        inherited_keys=np.zeros(0, np.uint64),
    )


def compute_sample_keys(dataset: Dataset, rows: IndexArray) -> NDArray[np.uint64]:
    """Return file-independent identifiers: the CSI's CRC-32, and the label's 10 mm grid cell."""
    stored = dataset.has_array("checksum")
    checksums = dataset.column("checksum")[rows] if stored else np.zeros(len(rows), np.uint32)
    # An export holds calibrated CSI, and must give the same key as its source.
    corrected = (dataset.epoch[rows] > 0) | (not stored) | (not dataset.calibration[0].all())
    for indices in iterate_chunks(np.flatnonzero(corrected), dataset.csi.shape):
        checksums[indices] = [zlib.crc32(csi.data) for csi in dataset.channels(rows[indices])]
    # The offset keeps grids of whole millimetres away from the cell boundaries.
    x, y = ((np.nan_to_num(dataset.position_mm[rows, :2]) + 0.37) // 10 % 2**16).T
    return np.asarray(checksums.astype(np.uint64) << 32 | (x * 2**16 + y).astype(np.uint64))


def _group_by_square(
    position_mm: FloatArray, side_mm: float, rng: np.random.Generator
) -> IndexArray:
    """Return the index of each position's square, with the squares numbered in random order."""
    squares, square = np.unique((position_mm // side_mm) @ [1, 1j], return_inverse=True)
    return rng.permutation(len(squares))[square]


def _select_first_groups(groups: IndexArray, fraction: float) -> BoolArray:
    """Return a mask of the lowest-numbered groups that together hold `fraction` of the samples."""
    return np.asarray(groups <= np.sort(groups)[max(round(fraction * len(groups)) - 1, 0)])
