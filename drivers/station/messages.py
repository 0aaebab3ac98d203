"""The ZMQ messages of the bridge: a JSON header and, for a frame, little-endian complex64."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from drivers.station.feed import FeedFormat
from drivers.station.limits import MAX_ANTENNAS, MAX_SUBCARRIERS, MAX_USERS

MAX_MESSAGE_BYTES = 8 * MAX_USERS * MAX_ANTENNAS * MAX_SUBCARRIERS + 4096
MAX_FRAMES = 1000  # The maximum that a scan stores at one stop.
MAX_REQUEST_FRAMES = 1024  # A scan requests additional frames to validate those it stores.
MAX_DELAY_S = 3600.0


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()


class Request(Message):
    """A request, which cancels any capture that the same client still has open.

    A capture with `since` also returns every earlier frame whose number is above `since`.
    """

    id: int
    kind: Literal["status", "capture"]
    after_s: float = Field(0, ge=0, le=MAX_DELAY_S)
    frames: int = Field(1, ge=1, le=MAX_REQUEST_FRAMES)
    since: int | None = Field(None, ge=0)


class StationStatus(Message):
    """The state of the bridge's feed. `problem` is empty while frames arrive."""

    id: int
    shape: tuple[int, int, int]
    format: FeedFormat
    frame_period_s: float
    latency_s: float
    stride: int  # The step in frame number between delivered frames; 0 until two have arrived.
    problem: str


class FrameHeader(Message):
    id: int | None  # The request's id, or None for a live frame.
    number: int
    shape: tuple[int, int, int]
    received_s: float  # Unix time on the bridge's computer.
    count: int  # The number of frames that this bridge has received.
    early: bool = False  # Sent only because of the request's `since`.


@dataclass(frozen=True)
class Frame:
    """One CSI estimate for all users. `csi` has shape (users, antennas, subcarriers)."""

    number: int
    csi: NDArray[np.complex64]
    received_s: float
