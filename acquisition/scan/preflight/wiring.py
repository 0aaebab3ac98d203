"""Checks that the feed's format and the tables' users are those that the testbed describes."""

import itertools
import json

import numpy as np

from acquisition.csi import MIN_COHERENCE, FrameStatistics, average_frames, compute_csi_distance
from acquisition.errors import RigError
from acquisition.hardware.rig import Rig
from acquisition.testbed import Testbed
from acquisition.utils.arrays import EPSILON, ComplexArray, FloatArray
from drivers.station.feed import Codec, FeedFormat


def check_format(testbed: Testbed, frame: ComplexArray) -> None:
    """Raise RigError if the frame is much smoother over its subcarriers in another axis order."""
    configured, payload = testbed.station.format, testbed.create_codec().encode(frame)

    def compute_roughness(feed_format: FeedFormat) -> float:
        csi = Codec(feed_format, testbed.frame_shape).decode(payload)
        return float(np.linalg.norm(np.diff(csi)) ** 2 / (np.linalg.norm(csi) ** 2 + EPSILON))

    candidates = [
        configured.model_copy(update={"axes": axes, "subcarrier_order": order})
        for axes in itertools.permutations(configured.axes)
        for order in ("even_first", "ascending")
    ]
    best = min(candidates, key=compute_roughness)
    if compute_roughness(best) < 0.75 * compute_roughness(configured) - 1e-3:
        raise RigError(
            f"The feed is not in the order that [station.format] gives. It decodes best with "
            f'axes = {json.dumps(best.axes)} and subcarrier_order = "{best.subcarrier_order}".'
        )


def check_wiring(rig: Rig, numbers: list[int] | None = None) -> None:
    """Move each table in turn, and raise RigError unless only its own user's CSI changes.

    `numbers` defaults to all tables.
    """
    users, numbers = rig.capturer.users, numbers or rig.tables.numbers

    def measure_all_users(positions_mm: dict[int, FloatArray]) -> FrameStatistics:
        capture = rig.capture_at(positions_mm, min_frames=1, max_frames=4)
        rig.capturer.require_valid(capture.faults, numbers)
        return FrameStatistics.from_csi(average_frames(np.array([f.csi for f in capture.frames])))

    starts_mm = rig.tables.get_start_positions_mm()
    before, messages = measure_all_users(starts_mm), []
    for number in numbers:
        user = rig.testbed.tables[number].user
        after = measure_all_users({number: starts_mm[number] + rig.probe_mm})
        distance, error = compute_csi_distance(before, after)
        has_signal = np.minimum(before.coherence, after.coherence) > MIN_COHERENCE
        has_signal[user] = True
        distance = np.where((distance > 10 * error + 2e-4) & has_signal, distance, 0)
        crosstalk = max((distance[other] for other in users if other != user), default=0)
        if not distance[user] > 3 * crosstalk:
            strongest = int(distance.argmax())
            changed = f"user {strongest}" if distance[strongest] else "no user"
            changed = "other users also" if strongest == user and distance[user] else changed
            messages.append(
                f"Table {number} (user = {user}) moved, and the CSI of {changed} changed."
            )
        before = after
    if messages:
        raise RigError(
            f"{' '.join(messages)} Correct `user` or `port` in the testbed, or check the cables "
            "and that the motors turn."
        )
