"""The simulator's server ends of its connections: a loopback TCP port or a pseudo-terminal."""

import os
import selectors
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from acquisition.errors import InputError

Selector = selectors.BaseSelector


class TcpTransport:
    """A non-blocking server for one client at a time. Further connections are closed at once."""

    def __init__(
        self, selector: Selector, on_data: Callable[[bytes], None], on_connect: Callable[[], None]
    ) -> None:
        self._selector, self._on_data, self._on_connect = selector, on_data, on_connect
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._client: socket.socket | None = None
        self.port: int = self._listener.getsockname()[1]
        self.name = f"socket://127.0.0.1:{self.port}"
        self.send_buffer = bytearray()
        self._offline_until_s = 0.0
        selector.register(self._listener, selectors.EVENT_READ, self._accept_client)

    @property
    def is_connected(self) -> bool:
        return self._client is not None

    def send_bytes(self, data: bytes) -> None:
        if not self._client:
            return
        self.send_buffer += data
        try:
            del self.send_buffer[: self._client.send(self.send_buffer)]
        except BlockingIOError:
            pass
        except OSError:
            self.close_client()
            return
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self.send_buffer else 0)
        self._selector.modify(self._client, events, self._serve_client)

    def close_client(self) -> None:
        if self._client:
            self._selector.unregister(self._client)
            self._client.close()
        self._client = None
        self.send_buffer.clear()

    def disconnect_for(self, duration_s: float) -> None:
        self.close_client()
        self._offline_until_s = time.monotonic() + duration_s

    def _accept_client(self) -> None:
        self._serve_client()  # The previous client may just have disconnected.
        client, _ = self._listener.accept()
        if self._client or time.monotonic() < self._offline_until_s:
            client.close()
            return
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.setblocking(False)
        self._client = client
        self._selector.register(client, selectors.EVENT_READ, self._serve_client)
        self._on_connect()

    def _serve_client(self) -> None:
        if self.send_buffer:
            self.send_bytes(b"")
        try:
            data = self._client.recv(4096) if self._client else b""
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._on_data(data)
        else:
            self.close_client()


class PtyTransport:
    """A pseudo-terminal. Opening it is not observable, so it does not reset the controller."""

    def __init__(self, selector: Selector, on_data: Callable[[bytes], None]) -> None:
        if sys.platform == "win32":
            raise InputError("--pty needs pseudo-terminals, which Windows lacks. Omit it.")
        import tty

        self._master_fd, slave_fd = os.openpty()
        tty.setraw(slave_fd)
        os.set_blocking(self._master_fd, False)
        self.name: str = os.ttyname(slave_fd)
        selector.register(
            self._master_fd, selectors.EVENT_READ, lambda: on_data(os.read(self._master_fd, 4096))
        )

    def send_bytes(self, data: bytes) -> None:
        with suppress(BlockingIOError):  # Without a reader, the bytes are discarded.
            os.write(self._master_fd, data)
