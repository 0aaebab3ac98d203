"""A compact record of the samples that await an audit, and the selection of revisits."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from acquisition.csi import (
    MAX_SPACING_WAVELENGTHS,
    Discontinuities,
    average_subbands,
    find_discontinuities,
    find_silent_antennas,
    flatten_csi,
)
from acquisition.testbed import TableConfig
from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray, IndexArray

_SUBBAND_COUNT = 2  # Keeps half an hour of a fly scan within 120 MB.
# Samples whose median decides whether a row is offset from the previous one. In a fly scan, the
# mast oscillates over the first twenty points of a sweep.
_BLOCK_SIZE, _SWEPT_BLOCK_SIZE = 8, 32


@dataclass(frozen=True)
class Visits:
    """Successive positions of all tables: the stops of a step scan, or the points of a sweep.

    `rows` is (visits, tables), and -1 where a table has no sample. `position_mm` is (visits,
    tables, 2) in the room, for every table, since each carriage scatters the other users' signals.
    `swept` marks a visit that follows the previous one within a sweep, whose frames were checked.
    """

    rows: IndexArray
    position_mm: FloatArray
    swept: BoolArray
    silent: BoolArray  # (visits, antennas)
    features: ComplexArray  # (visits, tables, antennas, subbands)

    @classmethod
    def from_csi(
        cls,
        rows: IndexArray,
        position_mm: FloatArray,
        csi: ComplexArray,
        swept: bool = False,
        silent: BoolArray | None = None,
    ) -> "Visits":
        return cls(  # `csi` is raw, and (visits, tables, antennas, subcarriers).
            rows=rows,
            position_mm=position_mm,
            swept=swept & (np.arange(len(rows)) > 0),
            silent=find_silent_antennas(csi, rows >= 0) if silent is None else silent,
            features=average_subbands(csi, _SUBBAND_COUNT),
        )

    @classmethod
    def concatenate(cls, batches: Sequence["Visits"]) -> "Visits":
        return cls(*(np.concatenate([getattr(b, f.name) for b in batches]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.rows)

    def find_gaps(self, previous_mm: FloatArray, wavelength_mm: float) -> BoolArray:
        """Return the visits that are too far from the one before to test their continuity."""
        steps_mm = np.diff(self.position_mm, axis=0, prepend=previous_mm[None])
        distant = (
            np.linalg.norm(steps_mm, axis=2).max(axis=1) > MAX_SPACING_WAVELENGTHS * wavelength_mm
        )
        return np.asarray(distant & ~self.swept)

    def find_discontinuities(
        self,
        table: int,
        config: TableConfig,
        target_mm: FloatArray,
        wavelength_mm: float,
        *,
        antennas: BoolArray,
        end: int | None = None,
    ) -> list[IndexArray]:
        """Return sets of visits before `end`; measuring one of each settles a discontinuity.

        A stop whose continuity cannot be tested is a set of its own.

        `table` is an index into the tables, and `target_mm` the (rows, 2) of the whole route.
        """
        indices = np.flatnonzero(self.rows[:end, table] >= 0)
        if len(indices) < 4 or not antennas.any():
            return [*indices[~self.swept[indices], None]]
        scores = find_discontinuities(
            config.to_table(target_mm[self.rows[indices, table]]),
            config.to_table(self.position_mm[indices, table]),
            flatten_csi(self.features[indices, table].compress(antennas, axis=1)),
            wavelength_mm,
        )
        # Frame validation has tested each sweep, whose label errors would resemble steps here.
        in_sweep = self.swept[indices] | np.append(self.swept[indices[1:]], False)
        steps = np.flatnonzero(
            (scores.along > 1)
            & ~in_sweep
            # With `end`, the tests along columns are omitted: their false alarms would cost data.
            & ((end is None) | (np.roll(scores.row_index, 2) == np.roll(scores.row_index, -1)))
        )

        # With `end`, only lasting steps are sought, which the tests two stops away also detect.
        tested = scores.tested if end is None else np.convolve(scores.tested, [1] * 5)[2:-2] > 0
        points = np.unique([*(steps - 1), *steps, *np.flatnonzero(~tested & ~in_sweep)]).astype(
            np.intp
        )
        block_size = _SWEPT_BLOCK_SIZE if self.swept[indices].any() else _BLOCK_SIZE
        return [
            *indices[points, None],
            *(indices[each] for each in _find_offset_rows(scores, block_size)),
        ]


def select_nearest(candidates: Sequence[IndexArray], position_mm: FloatArray) -> list[int]:
    """Return a visit from each set, in order, such that the path through (visits, 2) is short."""
    selected = {int(candidate[0]) for candidate in candidates if len(candidate) == 1}
    previous = 0
    for candidate in sorted(candidates, key=lambda indices: indices[0]):
        if not (chosen := selected.intersection(candidate.tolist())):
            distances_mm = np.abs(position_mm[candidate] - position_mm[previous]).max(axis=1)
            chosen = {int(candidate[distances_mm.argmin()])}
        selected.add(previous := max(chosen))
    return sorted(selected)


def _find_offset_rows(scores: Discontinuities, block_size: int) -> list[IndexArray]:
    """Return the samples on each side of every step between two rows, where it is largest."""
    offset_rows = []
    for row in np.split(
        np.arange(len(scores.across)), np.flatnonzero(np.diff(scores.row_index)) + 1
    ):
        if scores.across[row].max() > 1:
            blocks = np.array_split(row, max(len(row) // block_size, 1))
            medians = np.array([np.median(scores.across[block]) for block in blocks])
            if medians.max() > 1:
                largest = np.flatnonzero(medians > 0.7 * medians.max())
                samples = np.concatenate([blocks[index] for index in largest])
                offset_rows += [samples, scores.previous_row_sample[samples]]
    return offset_rows
