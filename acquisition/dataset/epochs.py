"""Storage of calibration epochs. An epoch is one state of the receivers' phase offsets."""

import numpy as np

from acquisition.dataset.reader import Dataset
from acquisition.dataset.writer import DatasetWriter
from acquisition.errors import UnrecoverableError
from acquisition.utils.arrays import ComplexArray


class EpochTable:
    """Each epoch's (tables, antennas) phase corrections, for a subset of a dataset's tables."""

    def __init__(self, dataset: Dataset, writer: DatasetWriter, tables: list[int]) -> None:
        self._writer, self._tables = writer, tables
        self._capacity, *self._shape = dataset.calibration.shape
        self.corrections: list[ComplexArray] = list(
            dataset.calibration[: dataset.last_epoch + 1, tables]
        )

    @property
    def latest_epoch(self) -> int:
        return len(self.corrections) - 1

    def find_or_add_epoch(self, correction: ComplexArray) -> int:
        """Return the last epoch with this correction, storing a new one if there is none."""
        for epoch in range(self.latest_epoch, -1, -1):
            if np.array_equal(self.corrections[epoch], correction):
                return epoch
        return self.set_latest_correction(correction)

    def set_latest_correction(self, correction: ComplexArray) -> int:
        """Store `correction` as the last epoch, which readers treat as the current state."""
        if np.array_equal(self.corrections[-1], correction):
            return self.latest_epoch
        if len(self.corrections) == self._capacity:
            raise UnrecoverableError(
                f"The receivers' phases have changed {self.latest_epoch} times, which is the limit "
                "for one dataset. Check the base station's clock, and start a new scan."
            )
        all_tables = np.broadcast_to(correction[0], self._shape).astype(np.complex64)
        all_tables[self._tables] = correction
        self._writer.store_calibration(len(self.corrections), all_tables)
        self.corrections.append(all_tables[self._tables])
        return self.latest_epoch
