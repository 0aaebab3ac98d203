"""Captures the CSI of the tables' users, and retries until it passes frame validation."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from acquisition.csi import (
    MAX_ROOM_CHANGE,
    FrameFault,
    FrameStatistics,
    FrameValidator,
    average_frames,
    find_silent_antennas,
    flatten_csi,
)
from acquisition.testbed import SourceCapabilities, Testbed
from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray
from drivers.station.client import Station, StationError
from drivers.station.messages import Frame

UNMEASURED_SETTLE_S = 1.0  # Until the preflight has measured the settling time.
_RETRY_DELAYS_S = (0.1, 0.2, 0.5, 1.0, 2.0, 4.0)  # In all, the time for a person to pass.
_MAX_SILENT_RETRY_DELAY_S = 1.0  # After this delay, a capture continues without a silent antenna.


@dataclass(frozen=True)
class Capture:
    """`csi` holds each frame as (tables, antennas, subcarriers), and `faults` is by table."""

    frames: list[Frame]
    csi: list[ComplexArray]
    faults: list[FrameFault | None]
    retried_faults: list[FrameFault]  # Those of earlier attempts.
    silent: BoolArray  # The antennas that lack a signal in at least one frame.

    @property
    def valid(self) -> BoolArray:
        return np.array([not fault for fault in self.faults])

    def average_csi(self) -> ComplexArray:
        return average_frames(np.array(self.csi))


class CsiCapturer:
    """`users` are the base station's user indices, in the order of `tables`.

    `elapsed_s` is the radio's time, from its frame numbers. `restarted` is set when they decrease.
    """

    def __init__(self, testbed: Testbed, station: Station, tables: Sequence[int]) -> None:
        self.station, self.tables = station, list(tables)
        self.users = [testbed.tables[number].user for number in tables]
        self.capabilities = SourceCapabilities.from_testbed(testbed)
        self.validator = FrameValidator(len(tables), self.capabilities)
        self.settle_s = max(testbed.settle_s, UNMEASURED_SETTLE_S)
        self.frame_interval_s = station.status().stride * testbed.station.frame_period_s
        self.elapsed_s, self.restarted = 0.0, False
        self._frame_period_s = testbed.station.frame_period_s
        self._last_frame_number: int | None = None
        self._persistently_invalid = np.zeros(len(tables), bool)
        self._ever_silent = np.zeros(len(testbed.antennas_mm), bool)

    @property
    def room_change_limits(self) -> FloatArray:
        """The (users,) limits on `PhaseEstimate.room_change`; with few subcarriers it has noise."""
        return np.asarray(MAX_ROOM_CHANGE + 3 * self.validator.static_change)

    def get_frame_count(self, duration_s: float, min_count: int, max_count: int) -> int:
        return int(np.clip(round(duration_s / self.frame_interval_s), min_count, max_count))

    def read_frames(self, after_s: float, count: int) -> list[Frame]:
        """Return `count` unvalidated frames, measured at least `after_s` from now."""
        return [self._register_frame(frame) for frame in self.station.capture(after_s, count)]

    def stream_frames(self, duration_s: float) -> Generator[Frame, None, None]:
        """Yield every frame since the last one read, up to that measured `duration_s` from now."""
        with closing(self.station.follow(self._last_frame_number or 0, duration_s)) as frames:
            yield from map(self._register_frame, frames)

    def capture_frames(
        self, count: int, positions_mm: FloatArray, settle_s: float | None = None
    ) -> Capture:
        """Return `count` frames of tables that have just stopped at (tables, 3) positions.

        A user whose CSI is invalid in every attempt causes no more retries until it is valid again.
        """
        retried_faults: list[FrameFault] = []
        unsettled: list[FrameStatistics] = []
        # One preceding frame shows whether the CSI has stopped changing.
        extra_count = int(self.capabilities.fresh_frames)
        first_delay_s = max((settle_s or self.settle_s) - extra_count * self.frame_interval_s, 0)
        for attempt, delay_s in enumerate((first_delay_s, *_RETRY_DELAYS_S)):
            frames = self.read_frames(delay_s, count + extra_count)
            csi = [frame.csi[self.users] for frame in frames]
            statistics = list(map(FrameStatistics.from_csi, csi))
            flags_by_fault = self.find_faults(csi, statistics, positions_mm)
            if unsettled:  # A slowly walking person changes little between successive frames.
                pair = [*unsettled, statistics[-1]]
                flags_by_fault[FrameFault.CHANGING] |= self.validator.is_changing(pair, delay_s)
            faults = [
                next((fault for fault, flags in flags_by_fault.items() if flags[index]), None)
                for index in range(len(self.users))
            ]
            silent, csi = np.zeros_like(self._ever_silent), csi[extra_count:]
            capture = Capture(frames[extra_count:], csi, faults, retried_faults.copy(), silent)
            valid = capture.valid
            for frame_csi in csi if self.capabilities.fresh_frames else ():
                silent |= find_silent_antennas(frame_csi, valid)
            moving = FrameFault.CHANGING in faults or FrameFault.STALE in faults
            retry_silent = (silent & ~self._ever_silent).any() and (
                not attempt or delay_s < _MAX_SILENT_RETRY_DELAY_S
            )
            settled = unsettled or not moving
            if (valid | self._persistently_invalid).all() and settled and not retry_silent:
                break
            retried_faults += [f for f in faults if f and f not in retried_faults][:1]
            unsettled = statistics[-1:] if moving else []
        self._persistently_invalid, self._ever_silent = ~valid, self._ever_silent | silent
        self.validator.record_stop(statistics[-1], positions_mm, valid)
        return capture

    def find_faults(
        self,
        csi: list[ComplexArray],
        statistics: list[FrameStatistics],
        positions_mm: FloatArray | None = None,
    ) -> dict[FrameFault, BoolArray]:
        """Return, for each fault, the (users,) that show it in these successive frames."""
        validator, interval_s = self.validator, self.frame_interval_s
        results = list(map(validator.validate_frame, csi, statistics))
        flags = {fault: np.logical_or.reduce([r[fault] for r in results]) for fault in results[0]}
        if self.capabilities.fresh_frames:
            flags[FrameFault.CHANGING] = validator.is_changing(statistics, interval_s)
            if positions_mm is not None:
                flags[FrameFault.STALE] = validator.is_stale(
                    statistics[-2], statistics[-1], interval_s, positions_mm
                )
        return flags

    def require_valid(
        self, faults: list[FrameFault | None], required_tables: Sequence[int] | None = None
    ) -> None:
        for table, user, fault in zip(self.tables, self.users, faults, strict=True):
            if fault and (required_tables is None or table in required_tables):
                raise StationError(
                    f"The CSI of table {table} (user {user}) {fault}. Run `acquire check`, "
                    "or leave the table out with --tables."
                )

    def _register_frame(self, frame: Frame) -> Frame:
        previous, self._last_frame_number = self._last_frame_number, frame.number
        if previous is not None and frame.number <= previous:
            self.restarted = True
            raise StationError(
                f"The base station restarted: frame {frame.number} followed {previous}. "
                "Check LabVIEW."
            )
        self.elapsed_s += (
            0 if previous is None else (frame.number - previous) * self._frame_period_s
        )
        # Non-finite CSI becomes zeros, which fail validation and are safe in arithmetic.
        with np.errstate(invalid="ignore", over="ignore"):
            finite = np.isfinite(np.vecdot(flatten_csi(frame.csi), flatten_csi(frame.csi)))
        if finite.all():
            return frame
        return replace(frame, csi=np.where(finite[:, None, None], frame.csi, 0))
