"""The datasets of a training, read in the phases of the radio's latest state."""

from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest

import numpy as np

from acquisition.dataset import Dataset, iterate_chunks
from acquisition.progress import Progress, no_progress
from acquisition.utils.arrays import ComplexArray, IndexArray
from positioning.features import TapBasis
from positioning.model_format import ExclusionReason
from positioning.phases import (
    ReferenceCsi,
    list_state_corrections,
    read_corrected,
    select_distinct_states,
)
from positioning.splits import Split
from positioning.training.antenna_health import HealthSelection
from positioning.training.mapping.radio_map_fit import RadioMapFit
from positioning.training.phase_alignment import order_by_recency
from positioning.training.pseudo_labels import align_recording

_MAX_UNLABELLED_SAMPLES = 10_000


@dataclass(frozen=True)
class TrainingData:
    """`corrections` is (datasets, users, antennas), and applies to `Dataset.channels`."""

    datasets: list[Dataset]
    selection: HealthSelection
    split: Split
    corrections: ComplexArray
    antennas: list[int]

    def read_csi(self, samples: IndexArray) -> ComplexArray:
        """Return corrected (samples, antennas, subcarriers) CSI, by index into the split."""
        rows, subcarrier_count = self.split.row[samples], self.datasets[0].csi.shape[2]
        csi = np.empty((len(samples), len(self.antennas), subcarrier_count), np.complex64)
        for index in range(len(self.datasets)):
            if (selected := self.split.dataset[samples] == index).all():  # Saves a copy.
                return self._read_rows(index, rows)
            csi[selected] = self._read_rows(index, rows[selected])
        return csi

    def list_labelled(self) -> list[tuple[Dataset, ComplexArray]]:
        """Return the datasets with labels and their corrections, latest first."""
        indices = [n for n in order_by_recency(self.datasets) if n in self.split.dataset]
        return [(self.datasets[index], self.corrections[index]) for index in indices]

    def list_earlier_states(self, uses_common_phase: bool) -> ComplexArray:
        """Return (states, antennas) corrections from the raw CSI of the datasets' epochs."""
        states = [list_state_corrections(*pair, self.antennas) for pair in self.list_labelled()]
        interleaved = (s for group in zip_longest(*states) for s in group if s is not None)
        return select_distinct_states(self.get_antenna_mask(), interleaved, uses_common_phase)

    def get_antenna_mask(self) -> ComplexArray:
        """Return the (antennas,) correction of the radio's latest state: 1, or 0 if unusable."""
        return np.asarray(self.corrections.all(axis=(0, 1)), np.complex64)

    def read_references(self) -> ReferenceCsi:
        return reduce(
            ReferenceCsi.merge_older,
            (ReferenceCsi.from_dataset(*pair, self.antennas) for pair in self.list_labelled()),
        )

    def count_excluded(self) -> dict[str, int]:
        """Return the number of valid rows that were excluded, for each reason that applies."""
        valid = sum(int(dataset.valid.sum()) for dataset in self.datasets)
        intact = sum(map(len, self.selection.intact_rows))
        healthy = sum(map(len, self.selection.healthy_rows))
        counts = {
            ExclusionReason.CHECKSUM: valid - intact,
            ExclusionReason.ANTENNA: intact - healthy,
        }
        return {reason.value: count for reason, count in counts.items() if count}

    def read_unlabelled(
        self, map_fit: RadioMapFit, validation_taps: ComplexArray, basis: TapBasis
    ) -> list[ComplexArray]:
        """Return each dataset's unlabelled taps in the model's phases, subsampled if many."""
        pairs = zip(self.datasets, self.selection.healthy_rows, strict=True)
        unlabelled_rows = [rows[~dataset.labelled[rows]] for dataset, rows in pairs]
        count, rng, all_taps = sum(map(len, unlabelled_rows)), np.random.default_rng(0), []
        states = np.vstack([self.get_antenna_mask(), self.list_earlier_states(False)])
        for index, (dataset, rows) in enumerate(zip(self.datasets, unlabelled_rows, strict=True)):
            if len(rows := rows[rng.random(len(rows)) * count < _MAX_UNLABELLED_SAMPLES]):
                chunks = iterate_chunks(rows, dataset.csi.shape)
                taps = np.concatenate(
                    [basis.project_csi(self._read_rows(index, c)) for c in chunks]
                )
                if index not in self.split.dataset:  # No labels have aligned its phases.
                    taps = align_recording(dataset, taps, states, map_fit, validation_taps, basis)
                all_taps.append(taps)
        return all_taps

    def _read_rows(self, index: int, rows: IndexArray) -> ComplexArray:
        return read_corrected(self.datasets[index], rows, self.corrections[index], self.antennas)

    def read_taps(
        self, samples: IndexArray, basis: TapBasis, progress: Progress = no_progress
    ) -> ComplexArray:
        taps = np.empty(
            (len(samples), len(self.antennas), len(basis.timing_derivative)), np.complex64
        )
        disk_order = np.lexsort((self.split.row[samples], self.split.dataset[samples]))
        with progress("Reading", len(samples), 0) as advance:
            for chunk in iterate_chunks(disk_order, self.datasets[0].csi.shape):
                taps[chunk] = basis.project_csi(self.read_csi(samples[chunk]))
                advance(len(chunk))
        return taps
