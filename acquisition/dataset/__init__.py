"""The dataset: one HDF5 file of CSI samples and position labels. See docs/dataset.md."""

from acquisition.dataset.layout import DatasetSpec, check_sample_count, iterate_chunks
from acquisition.dataset.reader import Dataset
from acquisition.dataset.schema import MAX_EPOCHS, DatasetKind, EventKind, EventLogger, Provenance
from acquisition.dataset.writer import DatasetWriter, SampleBatch, open_writer

__all__ = [
    "MAX_EPOCHS",
    "Dataset",
    "DatasetKind",
    "DatasetSpec",
    "DatasetWriter",
    "EventKind",
    "EventLogger",
    "Provenance",
    "SampleBatch",
    "check_sample_count",
    "iterate_chunks",
    "open_writer",
]
