"""The models of a testbed file, and their derived geometry. Lengths are millimetres.

The field names are the keys of the file and of a dataset's provenance, so they are fixed.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field
from pydantic.functional_validators import ModelWrapValidatorHandler, model_validator

from acquisition.utils.arrays import FloatArray, IndexArray
from drivers.station.endpoint import Endpoint, Port
from drivers.station.feed import Codec, FeedFormat
from drivers.station.limits import MAX_ANTENNAS, MAX_SUBCARRIERS, MAX_USERS

Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]
Length = Annotated[float, Field(ge=0, le=1e5)]
Scale = Annotated[float, Field(ge=0.9, le=1.1)]  # A larger error is a wrong $100 or $101.
Frequencies = Annotated[
    tuple[Annotated[float, Field(ge=1e7, le=1e12)], ...],
    Field(min_length=1, max_length=MAX_SUBCARRIERS),
]
SPEED_OF_LIGHT_MM_S = 299_792_458e3
AREA_TOLERANCE_MM = 0.02  # A label lies up to half a motor step outside the area that was scanned.


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class TableConfig(_Section):
    """One XY-table. Its frame starts at the switches and points into the travel.

    That frame, `margin_mm` and `area_mm` are in the controller's millimetres, so the area stays
    within the travel at any `scale`. The room's frame is in true millimetres.
    """

    port: str = Field(min_length=1, description="COM3, /dev/serial/by-id/... or socket://host:port")
    baud: int = Field(115200, gt=0)
    user: int = Field(ge=0, description="Its user's number at the base station, from 0")
    origin_mm: tuple[Coordinate, Coordinate, Coordinate] = Field(
        description="The user's antenna in the room when the carriage touches both switches"
    )
    rotation_deg: float = Field(0, description="From the room's x axis to the table's, towards y")
    mirrored: bool = Field(False, description="Whether the table's y is clockwise of its x")
    scale: tuple[Scale, Scale] = Field((1, 1), description="True mm per controller mm, in x and y")
    skew_deg: float = Field(
        0, ge=-5, le=5, description="90 degrees minus the angle between the table's x and y"
    )
    survey_points: int | None = Field(
        None, ge=3, description="The number of surveyed points; absent for nominal geometry"
    )
    survey_residual_mm: Length | None = Field(
        None, description="The survey's largest residual; absent with three points"
    )
    homing: bool = Field(True, description="false for a table without switches")
    margin_mm: tuple[Length, Length] = Field((25, 25), description="From the origin to the area")
    area_mm: tuple[Length, Length] = Field((1250, 1250), description="Along the table's x and y")

    @property
    def _axes(self) -> FloatArray:
        """Rows are the room displacements for 1 controller mm along the table's x and y."""
        angle, skew = math.radians(self.rotation_deg), math.radians(self.skew_deg)
        cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)
        x_axis = np.array([cos, sin])
        normal = np.array([sin, -cos] if self.mirrored else [-sin, cos])
        y_axis = math.sin(skew) * x_axis + math.cos(skew) * normal
        return np.array([self.scale[0] * x_axis, self.scale[1] * y_axis])

    def to_room(self, table_mm: ArrayLike) -> FloatArray:
        """Transform (..., 2) positions from the table's frame to the room's."""
        return np.asarray(np.dot(table_mm, self._axes) + self.origin_mm[:2])

    def to_table(self, room_mm: ArrayLike) -> FloatArray:
        """Transform (..., 2) positions from the room's frame to the table's."""
        return np.asarray(np.subtract(room_mm, self.origin_mm[:2]) @ np.linalg.inv(self._axes))

    def compute_distance_outside_mm(self, room_mm: ArrayLike) -> FloatArray:
        """Return the distance of (..., 2) room positions from the scan area, which is 0 inside."""
        area_position_mm = self.to_table(room_mm) - self.margin_mm
        excess_mm = (area_position_mm - area_position_mm.clip(0, self.area_mm)) @ self._axes
        return np.asarray(np.linalg.norm(excess_mm, axis=-1))

    def get_corners_mm(self) -> FloatArray:
        """Return the area's (4, 2) corners in the room's frame, in order along its perimeter."""
        unit_square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        return self.to_room(unit_square * self.area_mm + self.margin_mm)

    def get_grid_frame(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the area's lowest corner, the unit vectors of its sides and their true lengths.

        The sides are ordered and signed to lie nearest the room's x and y, so a grid in the room
        does not depend on the table's orientation. Each follows one controller axis, so with
        `skew_deg` they are not orthogonal.
        """
        axes, size = self._axes / np.c_[list(self.scale)], np.multiply(self.area_mm, self.scale)
        if abs(axes[0, 0]) < abs(axes[0, 1]):
            axes, size = axes[::-1], size[::-1]
        axes = axes * np.sign(axes.diagonal())[:, None]
        corners = self.get_corners_mm()
        return corners[(corners @ axes.sum(axis=0)).argmin()], axes, size


class StationConfig(_Section):
    """The base station's OFDM parameters, and its LabVIEW CSI feed."""

    feed_host: str = Field("127.0.0.1", description="Where the bridge finds LabVIEW")
    feed_port: Port = 5569
    users: int = Field(ge=1, le=MAX_USERS, description="The users in each frame")
    subcarriers: int = Field(100, ge=1, le=MAX_SUBCARRIERS)
    carrier_hz: float = Field(2.61e9, ge=1e8, le=1e12)
    subcarrier_spacing_hz: float = Field(180e3, ge=1e3, le=1e8)
    subcarrier_hz: Frequencies | None = Field(
        None, description="Any spacing; replaces subcarriers, carrier_hz and subcarrier_spacing_hz"
    )
    frame_period_s: float = Field(0.01, ge=1e-4, le=1, description="Of the radio's frame numbers")
    latency_s: float = Field(
        0.25, ge=0, le=5, description="The longest from measuring a frame to stamping its token"
    )
    timeout_s: float = Field(10, gt=0, le=600, description="How long a frame may be overdue")
    format: FeedFormat = FeedFormat()

    @model_validator(mode="wrap")
    @classmethod
    def _derive_band(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        station = validate(fields)
        if frequencies_hz := station.subcarrier_hz:
            band = {
                "subcarriers": len(frequencies_hz),
                "carrier_hz": (min(frequencies_hz) + max(frequencies_hz)) / 2,
            }
            return validate(station.model_dump() | band)
        return station


class Testbed(_Section):
    """A complete rig. Tables are numbered from 0, in the order given."""

    __test__ = False  # Prevents pytest from collecting this class because of its name.

    name: str = Field("testbed", max_length=200)
    simulated: bool = Field(False, description="Set by hardware-sim")
    replay: Path | None = Field(None, description="What the simulator plays back")
    settle_s: float = Field(
        0, ge=0, le=30, description="The least wait after a stop; a scan measures what it needs"
    )
    patience_s: float = Field(
        120, ge=0, le=86400, description="How long a scan keeps trying after a failure"
    )
    power_loss_delay_s: float = Field(
        30, ge=0, le=3600, description="The announced delay before homing after a power loss"
    )
    antennas_mm: tuple[tuple[Coordinate, Coordinate, Coordinate], ...] = Field(
        min_length=1, max_length=MAX_ANTENNAS, description="x, y, z, in the feed's order"
    )
    station: StationConfig
    bridge: Endpoint = Endpoint()
    tables: tuple[TableConfig, ...] = Field(min_length=1, max_length=MAX_USERS)

    @model_validator(mode="after")
    def _check_tables_distinct(self) -> Self:
        for number, table in enumerate(self.tables):
            if table.user >= self.station.users:
                raise ValueError(
                    f"table {number} has user = {table.user}, but the station's "
                    f"{self.station.users} users are numbered from 0"
                )
            for other_number, other in enumerate(self.tables[:number]):
                for key in ("user", "port", "origin_mm"):
                    if getattr(table, key) == getattr(other, key):
                        raise ValueError(f"tables {other_number} and {number} have the same {key}")
        return self

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        """(users, antennas, subcarriers)."""
        return self.station.users, len(self.antennas_mm), self.station.subcarriers

    @property
    def subcarrier_hz(self) -> FloatArray:
        station = self.station
        if station.subcarrier_hz:
            return np.array(station.subcarrier_hz)
        steps = np.arange(station.subcarriers) - (station.subcarriers - 1) / 2
        return station.carrier_hz + steps * station.subcarrier_spacing_hz

    @property
    def wavelength_mm(self) -> float:
        return SPEED_OF_LIGHT_MM_S / self.station.carrier_hz

    def create_codec(self) -> Codec:
        return Codec(self.station.format, self.frame_shape)

    def find_nearest_table(self, room_mm: FloatArray) -> tuple[IndexArray, FloatArray]:
        """Return the nearest table to each of (points, 2) positions, and its area's distance."""
        distances = np.array([table.compute_distance_outside_mm(room_mm) for table in self.tables])
        return distances.argmin(axis=0), distances.min(axis=0)
