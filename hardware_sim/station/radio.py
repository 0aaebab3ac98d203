"""The base station's CSI measurement at one instant, and the ground-truth logs."""

import zlib
from collections.abc import Sequence
from typing import TextIO

import numpy as np

from acquisition.dataset.replay import Replay
from acquisition.testbed import Testbed
from acquisition.utils.arrays import FloatArray
from hardware_sim.grbl.table import SimulatedTable
from hardware_sim.station.channel import Channel
from hardware_sim.station.impairments import Impairment, Measurement

WANDER_SPEED_MM_S = 150.0  # Assumed, for an antenna that is carried by hand.


class Radio:
    """Measures a channel or a replay at the antennas' true positions.

    With `wander`, users follow a Lissajous trajectory in a square of at most `area_mm`, and not the
    tables. A replay without positions starts at snapshot `skip_count`.
    """

    def __init__(
        self,
        testbed: Testbed,
        tables: Sequence[SimulatedTable],
        source: Channel | Replay,
        *,
        position_log: TextIO | None,
        phase_log: TextIO | None,
        wander: bool,
        area_mm: float,
        skip_count: int,
    ) -> None:
        self._testbed, self._tables, self.source = testbed, tables, source
        self._position_log, self._wander, self._skip_count = position_log, wander, skip_count
        self._sizes_mm = np.minimum([table.area_mm for table in testbed.tables], area_mm)
        self._margins_mm = np.array([table.margin_mm for table in testbed.tables])
        self._codec = testbed.create_codec()
        self._users = [table.user for table in testbed.tables]
        self._origins_mm = np.array([table.origin_mm for table in testbed.tables])
        self._table_to_room = np.array(
            [
                config.to_room(table.controller.stage.errors.distortion) - config.origin_mm[:2]
                for config, table in zip(testbed.tables, tables, strict=True)
            ]
        )
        self._phase_log, self._frame_count, self._logged_phases = phase_log, 0, b""
        self.impairments: list[Impairment] = []
        if position_log:
            position_log.write("frame,table,x_mm,y_mm,z_mm,checksum,spoilt\n")

    def create_payload(self, number: int, time_s: float) -> bytes:
        """Measure, impair and encode one frame, and log its ground truth."""
        measurement = self.measure_unimpaired(number, time_s)
        for impairment in self.impairments:
            measurement = impairment(measurement)
        frame = np.zeros(self._codec.shape, np.complex64)
        frame[self._users] = measurement.csi
        payload = self._codec.encode(frame)
        if self._position_log:
            quantised_csi = self._codec.decode(payload)
            for table_index, (x, y, z) in enumerate(measurement.users_mm.tolist()):
                self._position_log.write(
                    f"{number},{table_index},{x:.4f},{y:.4f},{z:.4f},"
                    f"{zlib.crc32(quantised_csi[self._users[table_index]])},"
                    f"{measurement.error_fraction[table_index]:.3g}\n"
                )
            self._position_log.flush()
        if self._phase_log and isinstance(self.source, Channel):
            self._log_phases(self._phase_log, self.source)
        self._frame_count += 1
        return payload

    def measure_unimpaired(self, number: int, time_s: float) -> Measurement:
        users_mm = self._compute_users_mm(number, time_s)
        if isinstance(self.source, Channel):
            self.source.set_time(time_s)
            csi = self.source.measure_csi(users_mm)
        else:
            csi = np.zeros((len(users_mm), *self._codec.shape[1:]), np.complex64)
            for table_index, user_mm in enumerate(users_mm):
                if len(self.source.rows[table_index]):
                    row = self._select_replay_row(self.source, table_index, user_mm, number)
                    csi[table_index] = self.source.source.read_sample(row)
        return Measurement(number, time_s, users_mm, csi, np.zeros(len(csi)))

    def _log_phases(self, file: TextIO, channel: Channel) -> None:
        phases_rad = np.concatenate([channel.receivers.user_phase_rad, channel.phase_rad])
        if phases_rad.tobytes() != self._logged_phases:
            self._logged_phases = phases_rad.tobytes()
            phases_deg = np.degrees(phases_rad).round(2)
            print(self._frame_count, *phases_deg, sep=",", file=file, flush=True)

    def _compute_users_mm(self, number: int, time_s: float) -> FloatArray:
        if self._wander:
            table_mm = self._compute_wander_mm(number * self._testbed.station.frame_period_s)
        else:
            points_mm = [
                t.controller.carriage.get_antenna_position_mm(time_s) for t in self._tables
            ]
            table_mm = np.array(points_mm).view(float).reshape(-1, 2)
        users_mm = self._origins_mm.copy()
        users_mm[:, :2] += (table_mm[:, None] @ self._table_to_room)[:, 0]
        return users_mm

    def _compute_wander_mm(self, time_s: float) -> FloatArray:
        angles_rad = time_s * 2 * WANDER_SPEED_MM_S / self._sizes_mm.clip(100) * (1, 0.618)
        fractions = 0.5 + 0.47 * np.sin(angles_rad + np.c_[: len(self._tables)])
        return np.asarray(self._margins_mm + self._sizes_mm * fractions)

    def _select_replay_row(
        self, replay: Replay, table_index: int, user_mm: FloatArray, number: int
    ) -> int:
        if replay.is_labelled and not self._wander:
            return replay.find_nearest_row(table_index, *user_mm[:2])
        rows, controller = replay.rows[table_index], self._tables[table_index].controller
        offset = number if self._wander else max(controller.move_count - 1, 0)
        return int(rows[(self._skip_count + offset) % len(rows)])
