"""Receiving an HTTP request's body within size and time limits, and parsing CSI from it."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from tokenize import TokenError

import numpy as np
from fastapi import HTTPException, Request
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from acquisition.errors import InputError

_MAX_NPY_BYTES, _MAX_JSON_BYTES = 128 << 20, 16 << 20
BODY_TIMEOUT_S = 20
_SMALL_BODY_BYTES = 512 << 10  # One frame of four users as complex128 is 400 KiB.
_MIN_BYTES_PER_S = 50_000


class JsonCsi(BaseModel, strict=True):
    """One (antennas, subcarriers) CSI matrix, or a batch of them."""

    real: list[list[float]] | list[list[list[float]]]
    imag: list[list[float]] | list[list[list[float]]]


def is_json(request: Request) -> bool:
    return "json" in request.headers.get("content-type", "").lower()


@asynccontextmanager
async def receive_body(request: Request, large_body_lock: asyncio.Lock) -> AsyncIterator[bytes]:
    """Yield the body. An oversized one is refused by its header, or as soon as it is detected.

    A body over _SMALL_BODY_BYTES holds `large_body_lock` until the block ends. That bounds memory:
    other large bodies wait in their senders' TCP buffers, while small ones are still served.
    """
    max_bytes = _MAX_JSON_BYTES if is_json(request) else _MAX_NPY_BYTES
    too_large = f"The body is over {max_bytes >> 20} MiB. Send smaller batches."
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(413, too_large)
    async with AsyncExitStack() as stack:
        body, stream = stack.enter_context(io.BytesIO()), request.stream()
        if not await _read_until_size(stream, body, _SMALL_BODY_BYTES):
            await stack.enter_async_context(large_body_lock)
            if not await _read_until_size(stream, body, max_bytes):
                raise HTTPException(413, too_large)
        yield body.getvalue()


async def _read_until_size(stream: AsyncIterator[bytes], body: io.BytesIO, max_bytes: int) -> bool:
    """Append to `body`. Returns True at the end of the stream, and False beyond `max_bytes`."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + BODY_TIMEOUT_S
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            while chunk := await anext(stream, b""):
                body.write(chunk)
                if body.tell() > max_bytes:
                    return False
                deadline = min(
                    deadline + len(chunk) / _MIN_BYTES_PER_S, loop.time() + BODY_TIMEOUT_S
                )
                timeout.reschedule(deadline)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(
            408,
            f"The body stopped for {BODY_TIMEOUT_S} s, or arrived at under "
            f"{_MIN_BYTES_PER_S // 1000} kB/s.",
        ) from None
    return True


def parse_npy(body: bytes) -> NDArray[np.generic]:
    try:
        return np.lib.format.read_array(io.BytesIO(body), allow_pickle=False)
    except (ValueError, MemoryError, OverflowError, SyntaxError, TokenError, TypeError) as error:
        raise InputError(
            f"The body is not a whole .npy array of numbers ({error}). Send what numpy.save "
            "writes, or JSON with Content-Type: application/json."
        ) from None


def parse_json(body: bytes) -> NDArray[np.generic]:
    try:
        parts = JsonCsi.model_validate_json(body)
        real, imag = np.array([parts.real, parts.imag])
    except (ValidationError, ValueError):
        raise InputError(
            'The JSON must be {"real": ..., "imag": ...}: two arrays of numbers of one shape.'
        ) from None
    return np.stack([real, imag], axis=-1).view(complex)[..., 0]
