"""Durable dataset writes: a killed process or a power loss loses at most the last 0.5 s."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from zlib_ng.zlib_ng import crc32

from acquisition.dataset.layout import DatasetSpec, create_file
from acquisition.dataset.reader import open_hdf5
from acquisition.dataset.schema import COLUMNS, EVENT_BYTES, ArrayName, EventKind
from acquisition.dataset.storage import ArrayStorage
from acquisition.utils.arrays import ComplexArray, FloatArray, IndexArray
from acquisition.utils.files import lock_exclusively

_COMMIT_INTERVAL_S = 0.2
_MAX_QUEUED_BYTES = 24 << 20  # Bounds the memory, and the data that a crash can lose.


@dataclass(frozen=True)
class SampleBatch:
    """Rows to store: `csi` is (rows, antennas, subcarriers) and `position_mm` is (rows, 3).

    `time_s`, `frame` and `epoch` are scalars, or have one value for each row.
    """

    rows: IndexArray
    csi: ComplexArray
    position_mm: FloatArray
    time_s: ArrayLike = np.nan
    frame: ArrayLike = -1
    epoch: ArrayLike = 0
    audited: bool = False
    uncertainty_mm: float = np.nan


@contextmanager
def open_writer(path: Path, spec: DatasetSpec | None = None) -> Iterator["DatasetWriter"]:
    """Lock a dataset for writing, and create it if `spec` is given. All data is synced on exit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock_exclusively(Path(f"{path.resolve()}.lock"), f"writing {path}"):
        if spec:
            create_file(path, spec)
        with FileIO(path, "r+") as file, closing(DatasetWriter(path, file)) as writer:
            yield writer


class DatasetWriter:
    """Commits samples from a background thread, which syncs the data before it sets the flags."""

    def __init__(self, path: Path, file: FileIO) -> None:
        self._path = path
        with open_hdf5(path) as hdf5:
            self._storage = ArrayStorage(
                file, hdf5, ["csi", "events", "calibration", "reference_csi", *COLUMNS]
            )
            self._event_count = int(np.count_nonzero(hdf5["events"][:]))
        self._queue: list[SampleBatch] = []
        self._queued_bytes = 0
        self._failure: Exception | None = None
        self._is_closing = False
        self._queue_condition = threading.Condition()
        self._storage_lock = threading.RLock()
        self._thread = threading.Thread(target=self._commit_periodically, daemon=True)
        self._thread.start()

    def add_samples(self, *batches: SampleBatch) -> None:
        """Queue samples, and block while the queue is full. Their arrays must not change later."""
        with self._queue_condition:
            while self._queued_bytes >= _MAX_QUEUED_BYTES and not self._failure:
                self._queue_condition.notify_all()
                self._queue_condition.wait(_COMMIT_INTERVAL_S)
            self._raise_failure()
            self._queue += batches
            self._queued_bytes += sum(batch.csi.nbytes for batch in batches)

    def invalidate_rows(self, rows: IndexArray) -> None:
        """Clear `valid` and then the labels. The flags are synced before any data changes."""
        with self._storage_lock:
            self._update_rows("valid", rows, np.zeros(len(rows)))
            self._write_durably("position_mm", rows, np.full((len(rows), 3), np.nan))

    def mark_audited(self, rows: IndexArray) -> None:
        self._update_rows("audited", rows, np.ones(len(rows)))

    def store_calibration(self, epoch: int, corrections: ComplexArray) -> None:
        """Store an epoch's (tables, antennas) corrections. Call it before adding its samples."""
        self._write_durably("calibration", np.array([epoch]), corrections)

    def assign_epochs(self, rows: IndexArray, epochs: IndexArray) -> None:
        """Change the calibration epochs of rows that are not yet audited."""
        self._update_rows("epoch", rows, epochs)

    def store_reference(self, reference_csi: ComplexArray) -> None:
        """Replace the (tables, antennas, subcarriers) reference CSI, in the phases of epoch 0."""
        self._write_durably("reference_csi", np.arange(len(reference_csi)), reference_csi)

    def log_event(
        self, kind: EventKind | str, detail: str = "", **fields: float | list[int]
    ) -> None:
        """Append an event, and truncate `detail` to fit. In a full log it replaces the last event.

        The names in `fields` are stored, so each must be a `schema.EventField`.
        """
        event = {"time_s": round(time.time(), 3), "kind": kind, **fields}
        while len(text := json.dumps({**event, "detail": detail})) > EVENT_BYTES and detail:
            detail = detail[:-1]
        with self._storage_lock:
            index = min(self._event_count, self._storage.extents["events"].row_count - 1)
            self._write_rows("events", np.array([index]), [text.encode()])
            self._event_count = index + 1

    def commit_samples(self) -> None:
        with self._storage_lock:
            with self._queue_condition:
                self._raise_failure()
                batches, self._queue, self._queued_bytes = self._queue, [], 0
                self._queue_condition.notify_all()
            try:
                if batches:
                    self._store_batches(batches)
            except OSError as error:
                self._failure = error  # No row may be marked as audited after a lost batch.
                self._raise_failure()

    def close(self) -> None:
        with self._queue_condition:
            self._is_closing = True
            self._queue_condition.notify_all()
        self._thread.join()
        self.commit_samples()
        self._storage.sync_data()

    def _commit_periodically(self) -> None:
        deadline_s = time.monotonic() + _COMMIT_INTERVAL_S
        try:
            while not self._is_closing:
                with self._queue_condition:
                    if self._queued_bytes < _MAX_QUEUED_BYTES and not self._is_closing:
                        self._queue_condition.wait(deadline_s - time.monotonic())
                deadline_s = time.monotonic() + _COMMIT_INTERVAL_S
                self.commit_samples()
        except Exception as error:
            self._failure = error

    def _store_batches(self, batches: list[SampleBatch]) -> None:
        rows = np.concatenate([batch.rows for batch in batches])
        row_counts = [len(batch.rows) for batch in batches]
        checksums: list[int] = []
        for batch in batches:
            csi = np.ascontiguousarray(batch.csi, np.complex64)
            self._write_rows("csi", batch.rows, csi)
            checksums += map(crc32, csi)
        columns: dict[ArrayName, list[ArrayLike]] = {
            "time_s": [batch.time_s for batch in batches],
            "frame": [batch.frame for batch in batches],
            "epoch": [batch.epoch for batch in batches],
            "uncertainty_mm": [batch.uncertainty_mm for batch in batches],
        }
        for name in columns.keys() & self._storage.extents.keys():  # Older files lack some.
            values = list(map(np.full, row_counts, columns[name]))
            self._write_rows(name, rows, np.concatenate(values))
        self._write_durably("checksum", rows, checksums)
        # Labels are synced with the flags, as plain h5py must read NaN in every invalid row.
        self._write_rows("position_mm", rows, np.concatenate([b.position_mm for b in batches]))
        self._write_rows("valid", rows, np.ones(len(rows)))
        audited_rows = rows[np.repeat([batch.audited for batch in batches], row_counts)]
        self._write_durably("audited", audited_rows, np.ones(len(audited_rows)))

    def _update_rows(self, name: ArrayName, rows: IndexArray, values: ArrayLike) -> None:
        """Commit the queue first, since it may contain these rows."""
        with self._storage_lock:
            self.commit_samples()
            self._write_durably(name, rows, values)

    def _write_durably(self, name: ArrayName, rows: IndexArray, values: ArrayLike) -> None:
        with self._storage_lock:
            self._write_rows(name, rows, values)
            self._storage.sync_data()

    def _write_rows(self, name: ArrayName, rows: IndexArray, values: ArrayLike) -> None:
        self._storage.write_rows(name, rows, values)

    def _raise_failure(self) -> None:
        if isinstance(self._failure, OSError):
            raise OSError(self._failure.errno, self._failure.strerror, str(self._path))
        if self._failure:
            raise self._failure
