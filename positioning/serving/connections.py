"""Limits on the number of HTTP connections, and on how long a client may stall one."""

import asyncio

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 128  # Half of macOS's default limit on open files.
CLIENT_TIMEOUT_S = 20


def create_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app, http=_BoundedProtocol, ws="none", log_level="warning", timeout_graceful_shutdown=1
    )
    return uvicorn.Server(config)


class _BoundedProtocol(H11Protocol):
    """Closes a connection whose client does not send its headers, or read its response, in time.

    uvicorn has no such timeout, and its `limit_concurrency` applies only after the headers.
    """

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(CLIENT_TIMEOUT_S, self._abort_if_stalled)
        if len(self.connections) > MAX_CONNECTIONS:
            # Evicting the longest wait keeps stalled clients from locking out new ones. This
            # connection is a candidate too, and is chosen if all others have a request in progress.
            candidates = [
                connection
                for connection in self.connections
                if isinstance(connection, _BoundedProtocol) and connection._is_waiting_for_client()
            ]
            min(candidates, key=lambda connection: connection._timer.when())._abort_if_stalled()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._restart_timer()
        super().pause_writing()

    def _restart_timer(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(CLIENT_TIMEOUT_S, self._abort_if_stalled)

    def _is_waiting_for_client(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.flow.write_paused

    def _abort_if_stalled(self) -> None:
        if self._is_waiting_for_client():
            self.connections.discard(self)  # connection_lost runs only in a later iteration.
            self.transport.abort()
