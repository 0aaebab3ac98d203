"""Runs one sweep from rest to rest, and measures each table's departure and arrival times."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from acquisition.csi import FrameFault
from acquisition.hardware.rig import Rig
from acquisition.plan.kinematics import TrapezoidalMove
from acquisition.plan.sweep_lines import PRELOAD_MM
from acquisition.scan.fly.timing import compute_rest_duration_s, estimate_departure_s
from acquisition.utils.arrays import FloatArray

MAX_CLOCK_ERROR = 0.01  # Twice that of a ceramic resonator.
_RAPID_MM_S = 1000.0  # The controller limits it to $110 and $111.


@dataclass(frozen=True)
class SweepSegment:
    """One table's part of a sweep. `user` is its index in the frame buffer.

    `ends_mm` is the (2, 3) start and end in the room, from the controller's reports. `ends_s` is
    the (2,) departure and arrival time from the CSI, and `errors_s` their standard errors.
    """

    user: int
    fault: FrameFault | None
    move: TrapezoidalMove
    ends_mm: FloatArray
    ends_s: FloatArray
    errors_s: FloatArray

    def compute_distances_mm(self, times_s: FloatArray, ends_s: FloatArray) -> FloatArray:
        """Return the distance travelled at `times_s`, for a departure and arrival at `ends_s`."""
        return self.move.compute_distance_mm(np.interp(times_s, ends_s, (0, self.move.duration_s)))

    def project_mm(self, room_mm: FloatArray) -> FloatArray:
        """Return how far along the move (points, 2 or 3) room positions are, in controller mm."""
        start, end = self.ends_mm[:, :2]
        fractions = np.hypot(*(room_mm[:, :2] - start).T) / np.hypot(*(end - start))
        return np.asarray(fractions * self.move.length_mm)

    def compute_positions_mm(self, distances_mm: FloatArray) -> FloatArray:
        start, end = self.ends_mm
        return np.asarray(start + np.outer(distances_mm / self.move.length_mm, end - start))


@contextmanager
def run_sweep(
    rig: Rig,
    ends_mm: Mapping[int, FloatArray],
    speed_mm_s: float,
    rate: float,
    next_mm: Mapping[int, FloatArray] = {},
) -> Iterator[dict[int, SweepSegment]]:
    """Sweep between (2, 2) positions in each table's frame, and fill the rig's frame buffer.

    `rate` bounds the ratio of the true duration to the nominal one. While the block runs, the
    tables move on to `next_mm`.
    """
    tables, capturer, frame_buffer = rig.tables, rig.capturer, rig.frame_buffer
    before_s, after_s = (
        compute_rest_duration_s(capturer.frame_interval_s, arriving) for arriving in (False, True)
    )
    frame_count = math.ceil(round(before_s / capturer.frame_interval_s, 6))
    wait_s = max(
        capturer.settle_s - (frame_count - 1) * capturer.frame_interval_s, capturer.settle_s / 2
    )
    moves = {}
    for table, (start, end) in ends_mm.items():
        span_mm = np.abs(end - start)
        acceleration = tables.drivers[table].settings.acceleration_mm_s2[span_mm.argmax()]
        moves[table] = TrapezoidalMove(float(span_mm.max()), speed_mm_s, acceleration)
    longest_s = rate * max(move.duration_s for move in moves.values())

    _approach_starts(rig, ends_mm)
    starts_mm = tables.get_labels_mm()
    stationary = capturer.capture_frames(frame_count, starts_mm, wait_s)
    tables.verify_stationary()
    tables.start_moves({table: end for table, (_, end) in ends_mm.items()}, speed_mm_s)
    frame_buffer.start_sweep(stationary)
    with closing(capturer.stream_frames(longest_s + after_s - capturer.frame_interval_s)) as frames:
        for frame in frames:
            frame_buffer.add_frame(frame)
    tables.finish_moves(moves)
    positions_mm = np.stack([starts_mm, tables.get_labels_mm()], axis=1)
    tables.start_moves(next_mm, _RAPID_MM_S)

    segments, times_s = {}, frame_buffer.times_s
    for table, move in moves.items():
        user = tables.numbers.index(table)
        subbands = frame_buffer.get_subbands(user)
        probe = rig.probe_mm, capturer.validator.sensitivity[user] * rig.probe_mm**2
        departure_s, departure_error_s = estimate_departure_s(
            times_s, subbands, move, before_s, probe
        )
        reversed_arrival_s, arrival_error_s = estimate_departure_s(
            -times_s[::-1], subbands[::-1], move, after_s, probe
        )
        ends_s, errors_s = np.array(
            [(departure_s, -reversed_arrival_s), (departure_error_s, arrival_error_s)]
        )
        segments[table] = SweepSegment(
            user, frame_buffer.faults[user], move, positions_mm[user], ends_s, errors_s
        )
    yield segments
    tables.finish_moves(next_mm)


def _approach_starts(rig: Rig, ends_mm: Mapping[int, FloatArray]) -> None:
    """Bring each carriage to its start with the backlash taken up in its sweep's direction."""
    tables, preload_mm = rig.tables, {}
    current_mm = {table: tables.drivers[table].position_mm for table in ends_mm}
    tables.move_to({n: xy for n, (xy, _) in ends_mm.items() if math.dist(xy, current_mm[n]) > 0.02})
    for table, (start, end) in ends_mm.items():
        direction = (end - start) / math.dist(start, end)
        axis = int(np.abs(direction).argmax())
        if tables.drivers[table].get_direction(axis) * direction[axis] <= 0:
            preload_mm[table] = start - PRELOAD_MM * direction
    tables.move_to(preload_mm)
    tables.move_to({table: ends_mm[table][0] for table in preload_mm})
