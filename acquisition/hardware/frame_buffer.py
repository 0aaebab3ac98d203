"""Buffers the frames of one sweep, and validates them as they arrive."""

import math
import tempfile
from collections import deque

import numpy as np

from acquisition.csi import FrameFault, FrameStatistics
from acquisition.hardware.capture import Capture, CsiCapturer
from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray
from drivers.station.messages import Frame

_MAX_MEMORY_BYTES = 512 << 20  # A row of the paper's scan takes 320 MB. More goes to disk.
_BATCH_SIZE = 32


class FrameBuffer:
    """One buffer serves every sweep, since page faults in new memory cost more than validation.

    `user` arguments and `faults` are indexed like the capturer's tables.
    """

    def __init__(self, capturer: CsiCapturer, frame_period_s: float) -> None:
        self._capturer, self._frame_period_s = capturer, frame_period_s
        self._spool = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        self._subbands: ComplexArray = np.zeros((0, 0, 0), np.complex64)
        self._latest: deque[FrameStatistics] = deque(maxlen=2)
        self._shape: tuple[int, ...] = ()
        self._discontinuities: list[BoolArray] = []
        self.frame_numbers: list[int] = []
        self.faults: list[FrameFault | None] = []

    @property
    def times_s(self) -> FloatArray:
        """Each frame's time since the first, by the radio's frame numbers."""
        return np.asarray(
            np.subtract(self.frame_numbers, self.frame_numbers[0]) * self._frame_period_s
        )

    @property
    def testable(self) -> BoolArray:
        """False beside a long gap, where the CSI's own curvature resembles a discontinuity."""
        gaps = np.diff(self.times_s) / self._capturer.frame_interval_s
        return np.pad(gaps[:-1] * gaps[1:] < 4.5, 1, constant_values=True)

    @property
    def contiguous(self) -> BoolArray:
        """The frames with no long gap between them and one end. A gap can hide a timing jump."""
        accumulate_and = np.logical_and.accumulate
        return np.asarray(accumulate_and(self.testable) | accumulate_and(self.testable[::-1])[::-1])

    def start_sweep(self, stationary: Capture) -> None:
        """Clear the buffer, and store the frames that were captured before the move."""
        self._spool.seek(0)
        self.frame_numbers, self._discontinuities = [], [np.zeros(len(stationary.faults), bool)]
        self.faults = stationary.faults.copy()
        for frame, csi in zip(stationary.frames, stationary.csi, strict=True):
            self._store_frame(frame.number, csi, FrameStatistics.from_csi(csi))

    def add_frame(self, frame: Frame) -> None:
        """Store a frame and record its users' faults. One that is invalid for all is dropped."""
        statistics = FrameStatistics.from_csi(csi := frame.csi[self._capturer.users])
        faults = self._capturer.validator.validate_frame(csi, statistics)
        if np.any([*faults.values()], axis=0).all():
            return
        for fault, flags in faults.items():
            for user in np.flatnonzero(flags):
                self.faults[user] = self.faults[user] or fault
        self._store_frame(frame.number, csi, statistics)

    def get_subbands(self, user: int) -> ComplexArray:
        return self._subbands[: len(self.frame_numbers), user]

    def get_discontinuities(self, user: int) -> BoolArray:
        """Return a flag for each frame. Flags are expected wherever the carriage accelerates."""
        self._validate_batch()
        return np.asarray(
            np.append(np.array(self._discontinuities)[:, user], False) & self.testable
        )

    def read_csi(self, user: int, frames: list[int]) -> ComplexArray:
        """Return one user's (frames, antennas, subcarriers) CSI."""
        user_count, *shape = self._shape
        csi = np.empty((len(frames), *shape), np.complex64)
        for sample, frame in zip(csi, frames, strict=True):
            self._spool.seek((frame * user_count + user) * 8 * math.prod(shape))
            self._spool.readinto(sample.data)
        return csi

    def close(self) -> None:
        self._spool.close()

    def _store_frame(self, number: int, csi: ComplexArray, statistics: FrameStatistics) -> None:
        count = len(self.frame_numbers)
        self._latest.append(statistics)
        if count == len(self._subbands):
            self._subbands = np.resize(
                self._subbands, (2 * count + _BATCH_SIZE, *statistics.subbands.shape)
            )
        self._subbands[count], self._shape = statistics.subbands, csi.shape
        self._spool.write(csi.data)
        self.frame_numbers.append(number)
        if len(self.frame_numbers) > len(self._discontinuities) + _BATCH_SIZE:
            self._validate_batch()

    def _validate_batch(self) -> None:
        batch = slice(len(self._discontinuities) - 1, len(self.frame_numbers))
        times_s = (
            np.array(self.frame_numbers[batch], float) - self.frame_numbers[0]
        ) * self._frame_period_s
        if len(times_s) > 2:
            validator = self._capturer.validator
            self._discontinuities.extend(
                validator.detect_discontinuity(self._subbands[batch], times_s, self._latest)
            )
