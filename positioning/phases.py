"""Phase calibration states of a base station: those that a dataset or a model stores.

A correction is as in `acquisition.csi.calibration`: complex (..., antennas), and 0 for an unusable
antenna.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from acquisition.csi import PHASE_TOLERANCE_RAD, apply_correction
from acquisition.dataset import Dataset
from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray, IndexArray

MAX_EARLIER_STATES = 12  # Each costs one more fit of a sample that is not recognised.
_MAX_ORIGIN_SHIFT_MM = 0.5  # The accuracy of a label.


@dataclass(frozen=True)
class ReferenceCsi:
    """(tables, antennas, subcarriers) CSI at the tables' start positions, and the table numbers.

    `origin_mm` is (tables, 3), and NaN if the dataset stores no testbed.
    """

    table: IndexArray
    origin_mm: FloatArray
    csi: ComplexArray

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, correction: ComplexArray, antennas: list[int]
    ) -> "ReferenceCsi":
        """Return a scan's `reference_csi` times a (users, antennas) correction; it may be empty."""
        tables = np.unique(dataset.user)
        csi = np.zeros((0, *dataset.csi.shape[1:]), np.complex64)
        if dataset.has_array("reference_csi"):
            csi = dataset.column("reference_csi")
        if len(csi) != len(tables) or not np.isfinite(csi).all():
            tables, csi = tables[:0], csi[:0]
        configs = dataset.provenance.get("testbed", {}).get("tables", [])
        origins_mm = [configs[n]["origin_mm"] if n < len(configs) else [np.nan] * 3 for n in tables]
        csi = apply_correction(select_antennas(csi, antennas), correction[tables])
        return cls(tables, np.array(origins_mm, float).reshape(-1, 3), csi)

    def match_tables(self, other: "ReferenceCsi") -> tuple[IndexArray, ...]:
        """Return the indices, here and in `other`, of the tables that both have at one origin."""
        shifts_mm = np.linalg.norm(self.origin_mm[:, None] - other.origin_mm, axis=2)
        return np.nonzero(
            (self.table[:, None] == other.table) & ~(shifts_mm > _MAX_ORIGIN_SHIFT_MM)
        )

    def merge_older(self, older: "ReferenceCsi") -> "ReferenceCsi":
        """Return these tables, and those of `older` that they do not supersede."""
        retained = np.delete(np.arange(len(older.table)), self.match_tables(older)[1])
        return ReferenceCsi(
            np.concatenate([self.table, older.table[retained]]),
            np.concatenate([self.origin_mm, older.origin_mm[retained]]),
            np.concatenate([self.csi, older.csi[retained]]),
        )


@dataclass(frozen=True)
class EarlierStates:
    """(states, antennas) corrections from the radio's earlier states to a model's phases.

    Each state is another chance for a wrong fit, so a sample is recognised in one only under
    `max_mismatch`, which CSI with random phases does not reach.
    """

    corrections: ComplexArray
    max_mismatch: FloatArray


def select_distinct_states(
    latest: ComplexArray, candidates: Iterable[ComplexArray], uses_common_phase: bool
) -> ComplexArray:
    """Return the first (antennas,) candidates that differ from `latest` and from each other."""
    states = latest[None]
    for candidate in candidates:
        overlap = np.vecdot(states, candidate)
        common_phase = 1 if uses_common_phase else np.exp(1j * np.angle(overlap))[:, None]
        distances = np.sqrt(np.mean(np.abs(states * common_phase - candidate) ** 2, axis=1))
        if distances.min() > PHASE_TOLERANCE_RAD and len(states) <= MAX_EARLIER_STATES:
            states = np.concatenate([states, candidate[None]])
    return states[1:].astype(np.complex64)


def draw_random_phases(*shape: int) -> ComplexArray:
    """Return reproducible unit phasors, as a control for a fit."""
    return np.asarray(np.exp(2j * np.pi * np.random.default_rng(0).random(shape)), np.complex64)


def get_epoch_correction(dataset: Dataset, epoch: int) -> ComplexArray:
    """Return the (users, antennas) correction from an epoch's raw CSI to `Dataset.channels`.

    A user that was not calibrated in that epoch gets the receiver phases of one that was.
    """
    users = np.arange(dataset.user.max(initial=0) + 1)
    correction = dataset.calibration[epoch, np.minimum(users, dataset.calibration.shape[1] - 1)]
    antenna_counts = np.count_nonzero(correction, axis=1) * np.isin(users, dataset.user)
    correction[antenna_counts == 0] = correction[antenna_counts.argmax()]
    return np.asarray(correction)


def list_state_corrections(
    dataset: Dataset, correction: ComplexArray, antennas: list[int]
) -> ComplexArray:
    """Return (states, antennas) corrections from raw CSI to the target phases of `correction`.

    `correction` is (users, antennas) and applies to `Dataset.channels`. The result has each user
    in epoch 0, in the last epoch, then in the others by descending row count.
    """
    epochs, row_counts = np.unique(dataset.epoch[dataset.valid], return_counts=True)
    ordered = dict.fromkeys([0, dataset.last_epoch, *epochs[np.argsort(-row_counts)].tolist()])
    users = np.unique(dataset.user)
    return np.concatenate(
        [(get_epoch_correction(dataset, e)[:, antennas] * correction)[users] for e in ordered]
    )


def read_corrected(
    dataset: Dataset, rows: IndexArray, correction: ComplexArray, antennas: list[int]
) -> ComplexArray:
    """Return `Dataset.channels` of these antennas, times a (users, antennas) correction."""
    csi = select_antennas(dataset.channels(rows), antennas)
    return csi if (correction == 1).all() else apply_correction(csi, correction[dataset.user[rows]])


def select_antennas(csi: ComplexArray, antennas: list[int]) -> ComplexArray:
    return csi if len(antennas) == csi.shape[1] else csi.take(antennas, axis=1)


def sample_evenly(rows: IndexArray, max_count: int) -> IndexArray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), max_count)).astype(np.intp)]


def fits_better(mismatch: FloatArray, other_mismatch: FloatArray) -> BoolArray:
    """Return where the ratio of unexplained to explained power is under half of the other's.

    Fits with wrong phases differ from each other by less than that.
    """
    return np.asarray(2 * mismatch * (1 - other_mismatch) < other_mismatch * (1 - mismatch))
