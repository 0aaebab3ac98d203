"""The JSON messages that the server sends over ZMQ and HTTP."""

import math

from pydantic import BaseModel, Field

from positioning.locator import Locations


class Position(BaseModel):
    x_mm: float
    y_mm: float
    radius_mm: float | None = Field(description="95% error radius; null if not recognised")
    recognised: bool = Field(description="If false, do not use the position")


class UserPosition(Position):
    user: int = Field(description="Its table's number")


class Update(BaseModel):
    """The users' positions in one frame. If `users` is empty, `problem` gives the reason."""

    time_s: float = Field(description="Unix time at which the bridge received the frame")
    valid_s: float = Field(description="For how long after `time_s` this is current")
    frame: int | None = None
    users: list[UserPosition] = []
    problem: str = ""
    advice: str = Field("", description="Set while the model seems to need recalibrating")
    latency_ms: float | None = Field(None, description="From the bridge to these positions")
    rate_hz: float = 0
    frames: int = Field(0, description="Frames located since the start")
    dropped: int = Field(0, description="Frames that were too old, invalid or lost")


def serialise_locations(locations: Locations) -> list[dict[str, float | bool | None]]:
    """Return the fields of a `Position` for each sample."""
    columns = (
        locations.position_mm.tolist(),
        locations.radius_mm.tolist(),
        locations.recognised.tolist(),
    )
    return [
        {
            "x_mm": x,
            "y_mm": y,
            "radius_mm": r if math.isfinite(r) else None,
            "recognised": recognised,
        }
        for (x, y), r, recognised in zip(*columns, strict=True)
    ]
