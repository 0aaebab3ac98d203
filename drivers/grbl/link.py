"""Line-based serial I/O with several controllers in one thread.

An exchange with a controller is a generator, `Coroutine`, that yields its link whenever it must
wait. `run_concurrently` multiplexes any number of them, so the first failure is raised at once.
"""

import io
import select
import time
from collections import deque
from collections.abc import Generator, Iterable
from typing import TypeVar

import serial

from drivers.errors import HardwareError

T = TypeVar("T")
Coroutine = Generator["SerialLink", None, T]

_MAX_LINE_BYTES = 1024  # Bounds the buffer if a port never sends a newline.
_MAX_RECEIVE_BYTES = 1 << 20  # For each call, so that a flooding port cannot block the others.


class TableError(HardwareError):
    """A table failed. `cause` is the predicate of a sentence whose subject is `name`."""

    def __init__(self, name: str, cause: str, remedy: str) -> None:
        super().__init__(f"{name} {cause}. {remedy}.")
        self.name = name


class AlarmError(TableError):
    """The controller reported `ALARM:<code>`, which `protocol.describe_alarm` explains."""

    code = 0


class FeedHoldError(TableError):
    """A feed hold is active: the hold button was pressed, or the safety door is open."""


class ResetError(TableError):
    """The controller sent its banner unexpectedly: it was reset, and its position is invalid."""


class LinkError(TableError):
    """The serial port cannot be opened, or was disconnected."""


class SerialLink:
    """A serial port, given as a device name or a pyserial URL, with non-blocking reads."""

    def __init__(self, name: str, port: str, baud: int) -> None:
        self.name = name
        self.lines: deque[str] = deque()
        self.is_readable = False  # Set by `run_concurrently` when data may be available.
        self._partial_line = b""
        # pyserial's RFC 2217 client rejects write_timeout. Its socket has a timeout of 5 s.
        write_timeout_s = None if port.lower().startswith("rfc2217://") else 2
        try:
            self._port = serial.serial_for_url(
                port, baudrate=baud, timeout=0, write_timeout=write_timeout_s, exclusive=True
            )
        except Exception as error:  # pyserial also passes on termios.error and re.error.
            raise LinkError(
                name,
                f"cannot be opened: {error}",
                "Check its cable and its `port` in the testbed, and close other programs on it",
            ) from error
        try:
            self.descriptor: int | None = self._port.fileno()
        except io.UnsupportedOperation:  # COM ports and rfc2217:// do not support select().
            self.descriptor = None

    def send_bytes(self, data: bytes) -> None:
        try:
            self._port.write(data)
        except OSError as error:
            raise self._create_disconnect_error(error) from error

    def receive_lines(self) -> None:
        data = bytearray()
        try:
            # One read can leave a backlog: rfc2217:// returns a single byte when timeout=0.
            while len(data) < _MAX_RECEIVE_BYTES and (chunk := self._port.read(4096)):
                data += chunk
        except OSError as error:
            raise self._create_disconnect_error(error) from error
        *complete_lines, partial_line = (self._partial_line + data).split(b"\n")
        self._partial_line = partial_line[-_MAX_LINE_BYTES:]
        for line in complete_lines:
            if text := line.decode("ascii", "replace").strip():
                self.lines.append(text)

    def read_line(self, deadline: float) -> Coroutine[str | None]:
        """Return the next line, or None once `time.monotonic()` has passed `deadline`."""
        while not self.lines:
            if time.monotonic() > deadline:
                self.receive_lines()  # The host may have stalled while the reply arrived.
                return self.lines.popleft() if self.lines else None
            yield self
            if self.is_readable:
                self.is_readable = False
                self.receive_lines()
        return self.lines.popleft()

    def close(self) -> None:
        self._port.close()

    def _create_disconnect_error(self, error: OSError) -> TableError:
        return LinkError(self.name, f"lost its connection: {error}", "Check its cable and power")


def run_concurrently(coroutines: Iterable[Coroutine[T]]) -> list[T]:
    """Run `coroutines` to completion, and return their results in order. An error closes all."""
    pending = dict(enumerate(coroutines))
    results: dict[int, T] = {}
    try:
        while True:
            waiting_links = []
            for index, coroutine in list(pending.items()):
                try:
                    waiting_links.append(next(coroutine))
                except StopIteration as stop:
                    results[index] = stop.value
                    del pending[index]
            if not pending:
                return [results[index] for index in range(len(results))]
            for link in _select_readable(waiting_links):
                link.is_readable = True
    finally:
        for coroutine in pending.values():
            coroutine.close()


def _select_readable(links: list[SerialLink]) -> list[SerialLink]:
    descriptors = [link.descriptor for link in links if link.descriptor is not None]
    if len(descriptors) < len(links):
        time.sleep(0.0005)
        return links
    readable_descriptors, _, _ = select.select(descriptors, [], [], 0.05)
    return [link for link in links if link.descriptor in readable_descriptors]
