"""The state of a scan's rows (missing, pending an audit or audited), and their calibration."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from acquisition.csi import fill_unusable
from acquisition.dataset import Dataset, DatasetWriter, EventKind, SampleBatch, iterate_chunks
from acquisition.dataset.epochs import EpochTable
from acquisition.hardware.capture import Capture
from acquisition.plan import Plan
from acquisition.plan.route import Stop
from acquisition.scan.antenna_monitor import AntennaMonitor
from acquisition.scan.visits import Visits
from acquisition.testbed import SourceCapabilities
from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray, IndexArray


class ScanState:
    """`correction` is (tables, antennas) for the receivers' present phases, dead ones included.

    `isolated_visit_count` counts the pending visits that only a revisit of their own can verify.
    """

    def __init__(self, path: Path, plan: Plan, writer: DatasetWriter) -> None:
        self._plan, self.route, self._writer = plan, plan.route, writer
        self.log_event, self.store_reference = writer.log_event, writer.store_reference
        self._tables, self._dataset = plan.route.tables, Dataset(path)
        dataset, testbed = self._dataset, plan.testbed
        self.missing = ~plan.find_stored_rows(dataset)
        self._pending = ~self.missing & ~dataset.audited
        self._epochs, self._row_epochs = EpochTable(dataset, writer, self._tables), dataset.epoch
        self.epoch = self._epochs.latest_epoch
        self.correction = fill_unusable(self._epochs.corrections[-1])
        self._antenna_monitor = AntennaMonitor(
            len(testbed.antennas_mm), testbed.wavelength_mm, self.log_event
        )
        self.invalidation_count = self.isolated_visit_count = self._visit_count = 0
        self._visits: list[Visits] = []
        self._row_visits = np.zeros(len(dataset), np.int32)
        self._skipped_tables: set[int] = set()
        partially_written = self.missing & np.isfinite(dataset.column("position_mm")[:, 0])
        writer.invalidate_rows(np.flatnonzero(partially_written))
        self._keeps_visits = SourceCapabilities.from_testbed(testbed).follows_tables
        if self._pending.any() and self._keeps_visits:
            self._restore_visits()

    @property
    def has_audited_rows(self) -> bool:
        return not (self.missing | self._pending).all()

    def record_stop(self, stop: Stop, labels_mm: FloatArray, capture: Capture) -> None:
        """Store a stop's valid samples. `labels_mm` and `capture` cover all the scan's tables."""
        table_indices = np.searchsorted(self._tables, stop.tables)
        valid, batch = capture.valid[table_indices], []
        newest_rows = np.full((1, len(self._tables)), -1)
        for rows, frame, csi in zip(stop.rows, capture.frames, capture.csi, strict=True):
            selected = self.missing[rows] & valid
            rows, stored_tables = rows[selected], table_indices[selected]
            newest_rows[0, stored_tables] = rows
            batch.append(
                SampleBatch(
                    rows, csi[stored_tables], labels_mm[stored_tables], time.time(), frame.number
                )
            )
        if (newest_rows >= 0).any():
            csi, silent = capture.csi[-1][None], capture.silent[None]
            visits = Visits.from_csi(newest_rows, labels_mm[None, :, :2], csi, silent=silent)
            self._row_visits[stop.rows] = np.where(
                self.missing[stop.rows], self._visit_count, self._row_visits[stop.rows]
            )
            self.add_samples(batch, visits)
        if capture.retried_faults and valid.all():
            self.log_event(
                EventKind.RETAKEN, f"The CSI {capture.retried_faults[0]}.", stop=stop.number
            )
        skipped_tables = {
            table for table, is_valid in zip(stop.tables, valid, strict=True) if not is_valid
        }
        for table in skipped_tables - self._skipped_tables:
            fault = capture.faults[self._tables.index(table)]
            self.log_event(EventKind.SKIPPED, f"The CSI {fault}.", stop=stop.number, table=table)
        self._skipped_tables = skipped_tables

    def add_samples(self, batch: list[SampleBatch], visits: Visits) -> None:
        """Store samples in the present epoch, and keep their visits for the next audit."""
        user_counts = np.count_nonzero(visits.rows >= 0, axis=1)
        position_mm = visits.position_mm[:, (visits.rows >= 0).any(axis=0).argmax()]
        if self._antenna_monitor.update_status(visits.silent, position_mm, user_counts):
            self.set_receivers(self.correction, self._antenna_monitor.failed)
        batch = [replace(samples, epoch=self.epoch) for samples in batch]
        self._writer.add_samples(*map(self._plan.apply_replay_metadata, batch))
        for rows in (samples.rows for samples in batch):
            self.missing[rows], self._pending[rows] = False, True
            self._row_epochs[rows] = self.epoch
        if self._keeps_visits:
            self._append_visits(visits)

    def find_pending_tables(self) -> set[int]:
        return set(np.unique(self.route.user[self._pending]).tolist())

    def get_pending_visits(self) -> Visits:
        """Return the visits since the last audit, without the rows that were invalidated."""
        self._writer.commit_samples()
        self._visits = [visits := Visits.concatenate(self._visits)]
        return replace(visits, rows=np.where(self._pending[visits.rows], visits.rows, -1))

    def get_newest_position_mm(self) -> FloatArray:
        """Return the (tables, 2) room positions of the last pending visit."""
        return np.asarray(self._visits[-1].position_mm[-1])

    def read_csi(self, rows: IndexArray) -> ComplexArray:
        """Return the raw CSI of committed rows, and zeros for a row of -1."""
        return np.where((rows >= 0)[..., None, None], self._dataset.csi[rows], 0)

    def get_correction(self, row: int) -> ComplexArray:
        return self._epochs.corrections[int(self._row_epochs[row])]

    def set_receivers(self, correction: ComplexArray, dead: BoolArray) -> None:
        """Begin an epoch, unless this is the receivers' present state."""
        previous_epoch, self.epoch = (
            self.epoch,
            self._epochs.set_latest_correction(correction * ~dead),
        )
        if self.epoch != previous_epoch and not np.array_equal(correction, self.correction):
            self.log_event(EventKind.CALIBRATED, epoch=self.epoch)
        self.correction = correction

    def calibrate_visits(
        self, corrections: list[ComplexArray], index: IndexArray, unusable: BoolArray
    ) -> None:
        """Give each pending visit's rows `corrections[index]`, without its unusable antennas."""
        states, state_index = np.unique(
            np.column_stack([index, unusable]), axis=0, return_inverse=True
        )
        rows = np.flatnonzero(self._pending)
        row_states, epochs = state_index[self._row_visits[rows]], np.zeros(len(states), np.int16)
        for used in np.unique(row_states):
            number, *masked = states[used]
            epochs[used] = self._epochs.find_or_add_epoch(
                corrections[number] * np.logical_not(masked)
            )
        changed = epochs[row_states] != self._row_epochs[rows]
        self._row_epochs[rows] = epochs[row_states]
        self._writer.assign_epochs(rows[changed], self._row_epochs[rows[changed]])

    def mark_audited(self, tables: set[int], evidence: str) -> None:
        if len(rows := np.flatnonzero(self._pending & np.isin(self.route.user, list(tables)))):
            self._writer.mark_audited(rows)
            self._clear_pending(rows)
            self.log_event(EventKind.AUDITED, evidence, samples=len(rows), tables=sorted(tables))

    def invalidate_table(self, table: int, reason: str) -> None:
        self._invalidate_rows(self.route.user == table, reason, table=table)

    def invalidate_visits(self, visits: BoolArray, reason: str) -> None:
        self._invalidate_rows(visits[np.where(self._pending, self._row_visits, 0)], reason)

    def _invalidate_rows(self, selected: BoolArray, reason: str, **fields: int) -> None:
        if len(rows := np.flatnonzero(self._pending & selected)):
            self._writer.invalidate_rows(rows)
            self.missing[rows] = True
            self._clear_pending(rows)
            self.invalidation_count += 1
            self.log_event(EventKind.INVALIDATED, reason, samples=len(rows), **fields)

    def _clear_pending(self, rows: IndexArray) -> None:
        self._pending[rows] = False
        if not self._pending.any():
            self._visits, self.isolated_visit_count, self._visit_count = [], 0, 0

    def _append_visits(self, visits: Visits) -> None:
        previous_mm = self._visits[-1].position_mm[-1] if self._visits else visits.position_mm[0]
        self.isolated_visit_count += int(
            visits.find_gaps(previous_mm, self._plan.testbed.wavelength_mm).sum()
        )
        index, table = np.nonzero(visits.rows >= 0)
        self._row_visits[visits.rows[index, table]] = self._visit_count + index
        self._visits.append(visits)
        self._visit_count += len(visits)

    def _restore_visits(self) -> None:
        """Rebuild the visits of an interrupted scan: one for each stop, in the order measured."""
        dataset, route, rows = self._dataset, self.route, np.flatnonzero(self._pending)
        rows = rows[np.lexsort((dataset.column("frame")[rows], dataset.column("time_s")[rows]))]
        stops, first, stop_index = np.unique(route.stop[rows], True, True)
        self._row_visits[rows] = first.argsort().argsort()[stop_index]
        stops = stops[first.argsort()]
        visit_rows = np.full((len(stops), len(self._tables)), -1)
        visit_rows[self._row_visits[rows], np.searchsorted(self._tables, route.user[rows])] = rows
        position_mm = dataset.position_mm[visit_rows, :2]
        for index, table in enumerate(self._tables):
            table_rows, absent = np.flatnonzero(route.user == table), visit_rows[:, index] < 0
            planned = table_rows.take(
                route.stop[table_rows].searchsorted(stops[absent]), mode="clip"
            )
            position_mm[absent, index] = route.target_mm[planned]
        swept = np.isfinite(dataset.column("uncertainty_mm"))[visit_rows.max(axis=1)]
        intervals = np.abs(np.diff(dataset.column("frame")[visit_rows.max(axis=1)], prepend=-1e9))
        swept &= intervals < 3 * np.median(intervals)  # A turn between sweeps takes longer.
        for chunk in iterate_chunks(np.arange(len(stops)), dataset.csi.shape):
            csi = self.read_csi(visit_rows[chunk])
            visits = Visits.from_csi(visit_rows[chunk], position_mm[chunk], csi)
            self._append_visits(replace(visits, swept=swept[chunk]))
