"""Subscribe to the bridge's live frames, and publish each user's position."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
import zmq

from acquisition.csi import FrameStatistics, is_empty
from acquisition.errors import InputError
from acquisition.testbed import Testbed
from acquisition.utils.arrays import ComplexArray
from drivers.station.client import Station, Subscription
from drivers.station.endpoint import Context, Endpoint
from drivers.station.messages import Frame
from positioning.model import Model
from positioning.serving.backlog import BacklogProbe
from positioning.serving.messages import Update, UserPosition, serialise_locations

_MAX_FRAME_AGE_S = 0.1  # An older frame is dropped, with all but the newest queued behind it.
_HEARTBEAT_S, _MIN_VALID_S = 0.25, 0.5
_ADVICE_DELAY_S = 1.0
_RECALIBRATION_ADVICE = (
    "Users have a signal, and none is recognised. If they are in the scanned area, the base "
    "station's phases have changed: run `acquire scan --random 5`, then `positioning recalibrate`."
)
_NON_FINITE_PROBLEM = (
    "The base station sends NaN, infinity or values that overflow. Run `acquire check`."
)


def publish_updates(model: Model, testbed: Testbed, port: int) -> None:
    """Send every update as JSON from a PUB socket on loopback, until interrupted."""
    with (
        Context() as context,
        context.socket(zmq.PUB) as socket,
        closing(Station(testbed.bridge)) as station,
        closing(station.subscribe()) as frames,
    ):
        socket.sndhwm = 100
        Endpoint().bind(socket, port)
        for update in track_users(model, testbed, frames, BacklogProbe(testbed).get_backlog_s):
            socket.send(update.model_dump_json().encode())


def track_users(
    model: Model,
    testbed: Testbed,
    frames: Subscription,
    get_backlog_s: Callable[[], float] = lambda: 0.0,
) -> Iterator[Update]:
    """Yield an update for each frame, and a heartbeat every _HEARTBEAT_S while none arrives."""
    station_users = [table.user for table in testbed.tables]
    arrivals_s: deque[float] = deque(maxlen=50)
    located_count = skipped_count = 0
    previous_csi = np.zeros(0, np.complex64)
    heartbeat_s, unrecognised_since_s = 0.0, math.inf
    valid_s, problem = _MIN_VALID_S, "No frames have come yet. Is `acquire bridge` running?"
    while True:
        frame, stale_count = _receive_fresh_frame(frames)
        skipped_count += stale_count
        if frame and frame.csi.shape != testbed.frame_shape:
            problem = (
                f"The bridge sends {frame.csi.shape}, and the testbed is {testbed.frame_shape}."
            )
            frame = None
        if frame and not testbed.replay and np.array_equal(frame.csi, previous_csi):
            frame, skipped_count, problem = (
                None,
                skipped_count + 1,
                "The base station repeats one frame.",
            )
        if frame and (backlog_s := get_backlog_s()) > valid_s:
            problem = (
                f"Frames queue for {backlog_s:.1f} s before the bridge. Send fewer from LabVIEW."
            )
            frame, skipped_count = None, skipped_count + 1
        if frame and not (positions := _locate_users(model, csi := frame.csi[station_users])):
            frame, skipped_count, problem = None, skipped_count + 1, _NON_FINITE_PROBLEM
        if frame:
            previous_csi = frame.csi
            is_plausible = (
                any(p["recognised"] for p in positions)
                or is_empty(csi, FrameStatistics.from_csi(csi)).all()
            )
            unrecognised_since_s = (
                math.inf if is_plausible else min(unrecognised_since_s, frame.received_s)
            )
            arrivals_s.append(frame.received_s)
            located_count, span_s = located_count + 1, arrivals_s[-1] - arrivals_s[0]
            rate_hz = (len(arrivals_s) - 1) / span_s if span_s > 0 else 0
            valid_s = min(max(3 / (rate_hz or 2), _MIN_VALID_S), 2)
            problem = "Frames have stopped. Check the bridge and LabVIEW."
            yield Update(
                time_s=frame.received_s,
                valid_s=valid_s,
                frame=frame.number,
                users=[
                    UserPosition.model_validate({"user": n, **p}) for n, p in enumerate(positions)
                ],
                advice=_RECALIBRATION_ADVICE
                * (frame.received_s - unrecognised_since_s > _ADVICE_DELAY_S),
                latency_ms=1e3 * (time.time() - frame.received_s),
                rate_hz=rate_hz,
                frames=located_count,
                dropped=skipped_count + frames.dropped_count,
            )
        elif time.time() > max([heartbeat_s + _HEARTBEAT_S, *(s + valid_s for s in arrivals_s)]):
            heartbeat_s = time.time()
            arrivals_s.clear()
            yield Update(
                time_s=time.time(),
                valid_s=2,
                problem=problem,
                frames=located_count,
                dropped=skipped_count + frames.dropped_count,
            )


def _locate_users(model: Model, csi: ComplexArray) -> list[dict[str, float | bool | None]]:
    """Return each user's position, or no positions if any value of the frame is not finite."""
    if not np.isfinite(csi).all():
        return []
    try:
        locations = model.locate(csi, latest_state_only=True)
        # The users of a frame share one state, so one unknown user must not delay the others.
        if len(model.earlier_corrections) and not locations.recognised.any():
            locations = model.locate(csi)
        return serialise_locations(locations)
    except InputError:  # The power of finite values can still overflow.
        return []


def _receive_fresh_frame(frames: Subscription) -> tuple[Frame | None, int]:
    """Return the next frame within _MAX_FRAME_AGE_S, and the number dropped before it."""
    frame, dropped_count = frames.receive_frame(_HEARTBEAT_S), 0
    if frame and time.time() - frame.received_s > _MAX_FRAME_AGE_S:
        while newer := frames.receive_frame(0):
            frame, dropped_count = newer, dropped_count + 1
        if time.time() - frame.received_s > _MAX_FRAME_AGE_S:
            return None, dropped_count + 1
    return frame, dropped_count
