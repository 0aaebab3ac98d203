"""The wire format between LabVIEW and the bridge, which docs/feed.md specifies."""

import struct
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, field_validator

FRAME_MARKER = b"CSI1"
FRAME_HEADER = struct.Struct(">4sIIi")  # marker, frame number, token, count of int16 values
FEED_REQUEST = struct.Struct(">III")  # token, delay in microseconds, frame count (0: all)

Axis = Literal["user", "subcarrier", "antenna"]
_CSI_AXES: tuple[Axis, ...] = ("user", "antenna", "subcarrier")


class FeedFormat(BaseModel):
    """How LabVIEW orders and scales a frame's big-endian int16 values; KU Leuven's by default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    axes: tuple[Axis, Axis, Axis] = Field(
        ("user", "subcarrier", "antenna"),
        description="From the slowest-varying axis to the fastest",
    )
    iq_order: Literal["qi", "iq"] = Field("qi", description="qi: imaginary before real")
    scale: float = Field(1 / 256, gt=0, description="The CSI value of one int16 count")
    subcarrier_order: Literal["even_first", "ascending"] = Field(
        "even_first", description="even_first (0, 2, ..., 1, 3, ...) or ascending"
    )

    @field_validator("axes")
    @classmethod
    def _require_distinct_axes(cls, axes: tuple[Axis, Axis, Axis]) -> tuple[Axis, Axis, Axis]:
        if len(set(axes)) != 3:
            raise ValueError(f"{list(axes)} must list user, subcarrier and antenna once each")
        return axes


class Codec:
    """Converts between payloads and complex CSI of one `shape`, (users, antennas, subcarriers)."""

    def __init__(self, feed_format: FeedFormat, shape: tuple[int, int, int]) -> None:
        self.format, self.shape = feed_format, shape
        self.value_count = 2 * shape[0] * shape[1] * shape[2]
        self._scale = np.float32(feed_format.scale)
        self._is_imaginary_first = feed_format.iq_order == "qi"
        indices = np.arange(self.value_count // 2).reshape(shape)
        if feed_format.subcarrier_order == "even_first":
            indices = np.concatenate([indices[..., 0::2], indices[..., 1::2]], axis=-1)
        self._to_wire = indices.transpose(
            [_CSI_AXES.index(axis) for axis in feed_format.axes]
        ).ravel()
        self._from_wire = np.argsort(self._to_wire)

    def decode(self, payload: bytes | memoryview) -> NDArray[np.complex64]:
        return np.asarray(self.decode_many(np.frombuffer(payload, np.uint8)[None])[0])

    def decode_many(self, payloads: NDArray[np.uint8]) -> NDArray[np.complex64]:
        """Convert (frames, bytes) to (frames, users, antennas, subcarriers)."""
        counts = self._swap_bytes(payloads.view(np.uint32).take(self._from_wire, axis=1)).view(
            "<i2"
        )
        return np.asarray(counts * self._scale).view(np.complex64).reshape(-1, *self.shape)

    def encode(self, csi: NDArray[np.complex64]) -> bytes:
        """Quantise `csi` to int16 with saturation, as the base station does."""
        counts = np.ascontiguousarray(csi, np.complex64).view(np.float32).ravel() / self._scale
        np.rint(counts, out=counts).clip(-32768, 32767, out=counts)
        return self._swap_bytes(counts.astype("<i2").view(np.uint32).take(self._to_wire)).tobytes()

    def _swap_bytes(self, pairs: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Convert I/Q pairs between the wire order and little-endian (real, imaginary)."""
        # Reversing all four bytes changes the byte order and the order of the two values.
        return (
            pairs.byteswap()
            if self._is_imaginary_first
            else pairs.view(np.uint16).byteswap().view("u4")
        )


@dataclass(frozen=True)
class RawFrame:
    number: int
    token: int
    payload: bytes


def pack_frame(frame: RawFrame) -> bytes:
    header = FRAME_HEADER.pack(FRAME_MARKER, frame.number, frame.token, len(frame.payload) // 2)
    return header + frame.payload


class FrameSplitter:
    """Parses the TCP stream into frames. `problem` describes why bytes were last discarded."""

    def __init__(self, value_count: int) -> None:
        self.problem = ""
        self._value_count = value_count
        self._frame_bytes = FRAME_HEADER.size + 2 * value_count
        self._buffer = bytearray()

    def extract_frames(self, data: bytes | memoryview) -> list[RawFrame]:
        buffer = self._buffer
        buffer += data
        frames = []
        while len(buffer) >= FRAME_HEADER.size:
            marker, number, token, value_count = FRAME_HEADER.unpack_from(buffer)
            if marker != FRAME_MARKER:
                self.problem = self.problem or f"its frames do not start with {FRAME_MARKER!r}"
                self._skip_to_marker()
            elif value_count != self._value_count:
                self.problem = (
                    f"its frames hold {value_count} values where {self._value_count} are expected"
                )
                self._skip_to_marker()
            elif len(buffer) < self._frame_bytes:
                break
            elif (header_offset := self._find_embedded_header(buffer)) > 0:
                self.problem = "its frames are truncated"
                del buffer[:header_offset]
            else:
                with memoryview(buffer) as view:
                    payload = bytes(view[FRAME_HEADER.size : self._frame_bytes])
                frames.append(RawFrame(number, token, payload))
                del buffer[: self._frame_bytes]
                self.problem = ""
        return frames

    def _find_embedded_header(self, buffer: bytearray) -> int:
        """Return the offset of a header inside the first frame, which proves truncation, or -1."""
        start = buffer.find(
            FRAME_MARKER, FRAME_HEADER.size, self._frame_bytes + len(FRAME_MARKER) - 1
        )
        count_field = buffer[start + FRAME_HEADER.size - 4 : start + FRAME_HEADER.size]
        return start if self._value_count.to_bytes(4).startswith(count_field) else -1

    def _skip_to_marker(self) -> None:
        start = self._buffer.find(FRAME_MARKER, 1)
        del self._buffer[: start if start > 0 else 1 - len(FRAME_MARKER)]
