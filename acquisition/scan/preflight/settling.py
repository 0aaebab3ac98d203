"""Measures the settling time of the antenna masts, and the thresholds of frame validation."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from acquisition.csi import (
    FrameFault,
    FrameStatistics,
    average_frames,
    compute_csi_distance,
    flatten_csi,
    project_orthogonal,
)
from acquisition.errors import RigError
from acquisition.hardware.rig import Rig
from acquisition.utils.arrays import EPSILON, BoolArray, ComplexArray, FloatArray

_MAX_SETTLED_AMPLITUDE_MM = 0.022  # With the backlash error, keeps simulated labels within 0.05 mm.
_WINDOW_S, _MAX_WINDOWS = 0.6, 8  # Successive windows after a stop, until one ends at rest.


@dataclass(frozen=True)
class Settling:
    """Times from a stop until the frames show the antenna at rest, and show it arrived."""

    settle_s: float
    moving_s: float


def measure_settling(rig: Rig) -> Settling:
    """Move around a small square, and set the capturer's settling time and validation thresholds.

    Each frame after a stop is projected on the chord between the CSI at both ends of the move,
    which resolves the antenna's oscillation to hundredths of a millimetre.
    """
    capturer, starts_mm = rig.capturer, rig.tables.get_start_positions_mm()
    count = capturer.get_frame_count(_WINDOW_S, 3, 100)
    for window in range(_MAX_WINDOWS):
        after_s = window * count * capturer.frame_interval_s
        previous = _capture_at_rest(rig, {n: xy + rig.probe_mm for n, xy in starts_mm.items()})
        oscillations, noises, static_changes, sensitivities = [], [], [], []
        for corner in np.array([(0, 1), (0, 0), (1, 0), (1, 1)]):
            rig.tables.move_to({n: xy + corner * rig.probe_mm for n, xy in starts_mm.items()})
            frames, stationary = _capture_transient(rig, after_s, count), _capture_at_rest(rig, {})
            # The chord and the rest position use different frames, as shared noise is a bias.
            current, rest, earlier = (
                flatten_csi(average_frames(h))
                for h in (stationary[::2], stationary[1::2], previous)
            )
            chord = project_orthogonal(current, earlier)
            oscillations.append(_project_on_chord(flatten_csi(frames), rest, chord) * rig.probe_mm)
            noises.append(
                _project_on_chord(flatten_csi(stationary[1::2]), rest, chord).var(axis=0, ddof=1)
            )
            statistics = [FrameStatistics.from_csi(frame) for frame in (previous[-1], *stationary)]
            move_change, *static = (
                compute_csi_distance(*pair)[0] for pair in itertools.pairwise(statistics)
            )
            sensitivities.append(move_change / rig.probe_mm**2)
            static_changes.append(np.median(static, axis=0))
            previous = stationary
        # The median of four stops and the mean of two frames leave under half of a frame's noise.
        median_mm = np.median(oscillations, axis=0)
        amplitude_mm = np.abs(median_mm[:-1] + median_mm[1:]) / 2  # (frames, tables)
        noise_mm = 0.45 * rig.probe_mm * np.sqrt(np.mean(noises, axis=0))
        detectable_mm = np.maximum(6 * noise_mm, _MAX_SETTLED_AMPLITUDE_MM)
        oscillating_count = _count_until_last((amplitude_mm > detectable_mm).any(axis=1))
        if oscillating_count < 0.75 * count:
            break
    else:
        raise RigError(
            f"The CSI still changes {after_s:.0f} s after the tables stop. Stiffen the antennas' "
            "masts, and keep the room still."
        )
    # The oscillation decays exponentially, so the part below the noise is extrapolated.
    halving_count = math.log2(detectable_mm.min() / _MAX_SETTLED_AMPLITUDE_MM)
    settle_s = after_s + 1.5 * oscillating_count * capturer.frame_interval_s + 0.06 * halving_count
    capturer.settle_s = max(settle_s, rig.testbed.settle_s)
    capturer.validator.static_change = np.min(static_changes, axis=0).clip(0)
    # Each axis has moved twice, and a stale frame can only reduce a move's CSI distance.
    capturer.validator.sensitivity = np.maximum(sensitivities[:2], sensitivities[2:]).min(axis=0)
    capturer.validator.probe_mm = rig.probe_mm
    moving_count = _count_until_last(
        (amplitude_mm > np.maximum(detectable_mm, rig.probe_mm / 4)).any(axis=1)
    )
    return Settling(
        settle_s, after_s + moving_count * capturer.frame_interval_s if moving_count else 0.0
    )


def _capture_at_rest(rig: Rig, positions_mm: dict[int, FloatArray]) -> ComplexArray:
    capture = rig.capture_at(positions_mm, min_frames=4)
    rig.capturer.require_valid(capture.faults)
    return np.array(capture.csi)


def _capture_transient(rig: Rig, after_s: float, count: int) -> ComplexArray:
    """Return (frames, tables, antennas, subcarriers) CSI that is valid but may be changing."""
    capturer = rig.capturer
    csi = [frame.csi[capturer.users] for frame in capturer.read_frames(after_s, count)]
    statistics = list(map(FrameStatistics.from_csi, csi))
    for fault, flags in capturer.find_faults(csi, statistics).items():
        if fault is not FrameFault.CHANGING:
            capturer.require_valid([fault if flag else None for flag in flags])
    return np.array(csi)


def _project_on_chord(frames: ComplexArray, rest: ComplexArray, chord: ComplexArray) -> FloatArray:
    """Return each frame's (frames, tables) displacement from `rest`, in units of `chord`."""
    projections = np.vecdot(chord, project_orthogonal(rest, frames)).real
    return np.asarray(projections / (np.vecdot(chord, chord).real + EPSILON))


def _count_until_last(flags: BoolArray) -> int:
    return int(np.flatnonzero(flags).max(initial=-1)) + 1
