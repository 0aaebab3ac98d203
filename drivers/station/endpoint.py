"""The bridge's ZMQ addresses, and the CURVE keys that any address but loopback requires."""

import ipaddress
from pathlib import Path
from typing import Annotated, Self

import zmq
from pydantic import BaseModel, ConfigDict, Field, model_validator

from drivers.errors import HardwareError

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]
Port = Annotated[int, Field(ge=1, le=65535)]
Key = Annotated[str, Field(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$")]

PEER_TIMEOUT_S = 10  # Windows always sends ten keepalive probes.


class Endpoint(BaseModel):
    """The testbed's [bridge] section. Each computer needs only its own secret key file."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str = Field(
        "127.0.0.1", description="The bridge's IPv4 address; keys are required except on loopback"
    )
    port: Port = Field(5570, description="The ZMQ port for capture requests")
    live_port: Port = Field(5571, description="The ZMQ port for live frames")
    public_key: Key | None = Field(None, description="The bridge's public key")
    allowed_keys: tuple[Key, ...] = Field((), description="The public keys of its clients")
    secret_key_file: Path | None = Field(
        None, description="The secret key on the bridge's computer"
    )
    client_key_file: Path | None = Field(
        None, description="The secret key on each client's computer"
    )

    @model_validator(mode="after")
    def _require_keys(self) -> Self:
        if self.public_key and not self.allowed_keys:
            raise ValueError("public_key is set, so list the clients' public keys in allowed_keys")
        if not self.public_key and (self.allowed_keys or not is_loopback(self.host)):
            raise ValueError(
                f"a bridge that is not on loopback (host = {self.host}), or has allowed_keys, "
                "needs public_key and allowed_keys, which `acquire init` generates"
            )
        return self

    def format_url(self, port: int) -> str:
        return f"tcp://{'127.0.0.1' if self.host == 'localhost' else self.host}:{port}"

    def connect(self, socket: Socket, port: int) -> None:
        _configure_tcp(socket)
        # Keepalive covers only an idle connection, not an unacknowledged request or handshake.
        socket.tcp_maxrt = socket.connect_timeout = 1000 * PEER_TIMEOUT_S
        if self.public_key:
            keys = _load_keys(self.client_key_file, "client_key_file")
            socket.curve_publickey, socket.curve_secretkey = keys
            socket.curve_serverkey = self.public_key.encode()
        try:
            socket.connect(self.format_url(port))
        except zmq.ZMQError as error:
            raise HardwareError(
                f"{self.format_url(port)} is not a valid address. Check bridge.host."
            ) from error

    def bind(self, socket: Socket, port: int) -> None:
        """Listen. With keys, create an `Authenticator` first, or any client key is admitted."""
        _configure_tcp(socket)
        socket.maxmsgsize = 4096
        if self.public_key:
            public_key, secret_key = _load_keys(self.secret_key_file, "secret_key_file")
            if public_key.decode() != self.public_key:
                raise HardwareError(
                    f"bridge.secret_key_file ({self.secret_key_file}) does not match "
                    "bridge.public_key. Use the key pair that `acquire init` generated."
                )
            socket.curve_secretkey, socket.curve_server = secret_key, True
            socket.zap_domain = b"bridge"
        try:
            socket.bind(self.format_url(port))
        except zmq.ZMQError as error:
            raise HardwareError(
                f"Cannot listen on {self.format_url(port)}: {zmq.strerror(error.errno or 0)}. "
                "Stop the program that uses that port, or change the host or port in the testbed."
            ) from error


def _configure_tcp(socket: Socket) -> None:
    """Detect a peer that lost power, which never closes its end, by TCP keepalive.

    ZMTP heartbeats must stay off: with a full receive queue they abort the process
    (zeromq/libzmq issues 3937, 4364 and 4767).
    """
    socket.linger = 0
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 1
    socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 1, PEER_TIMEOUT_S


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def create_key(path: Path) -> str:
    """Write a new key pair that only its owner can read, and return the public key."""
    public_key, secret_key = (key.decode() for key in zmq.curve_keypair())
    path.touch(mode=0o600, exist_ok=False)
    path.write_text(f'curve\n    public-key = "{public_key}"\n    secret-key = "{secret_key}"\n')
    return public_key


def _load_keys(path: Path | None, setting: str) -> tuple[bytes, bytes]:
    from zmq.auth import load_certificate

    try:
        public_key, secret_key = load_certificate(path or "")
    except (OSError, ValueError):
        secret_key = None
    if not secret_key:
        raise HardwareError(f"bridge.{setting} ({path}) must name a file that holds a secret key.")
    return public_key, secret_key
