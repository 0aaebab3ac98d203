"""The allow list of CURVE client keys, as a ZAP handler (ZeroMQ RFC 27)."""

from collections.abc import Iterable

import zmq
from zmq.utils import z85

from drivers.station.endpoint import Context


class Authenticator:
    """Admits only `allowed_keys` to a context's CURVE sockets. Its owner must poll `socket`.

    pyzmq's authenticators need asyncio's `add_reader`, which Windows' default event loop lacks.
    """

    def __init__(self, context: Context, allowed_keys: Iterable[str]) -> None:
        self._allowed_keys = {key.encode() for key in allowed_keys}
        self.socket = context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")

    def handle_request(self) -> None:
        version, request_id, _, _, _, mechanism, *credentials = self.socket.recv_multipart()
        allowed = mechanism == b"CURVE" and z85.encode(credentials[0]) in self._allowed_keys
        status = [b"200", b"OK"] if allowed else [b"400", b"Key not in allowed_keys"]
        self.socket.send_multipart([version, request_id, *status, b"", b""])
