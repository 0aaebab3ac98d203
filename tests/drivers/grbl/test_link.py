"""Serial ports given as pyserial URLs."""

import socket
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
import serial
from serial import rfc2217

from drivers.grbl import LinkError, run_concurrently
from drivers.grbl.controller import Controller
from drivers.grbl.link import SerialLink
from tests.drivers.grbl.test_table import ScriptedPort


@contextmanager
def serve_rfc2217(port):
    """Yield the URL of a loopback server for one connection, which it closes at the line "EOF"."""

    def serve_connection():
        with listener.accept()[0] as connection, serial.serial_for_url("loop://") as settings:
            manager = rfc2217.PortManager(settings, SimpleNamespace(write=connection.sendall))
            while data := connection.recv(4096):
                if (request := b"".join(manager.filter(data))) == b"EOF\n":
                    return
                port.write(request)
                connection.sendall(port.pending.encode())
                port.pending = ""

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve_connection, daemon=True)
        thread.start()
        yield f"rfc2217://127.0.0.1:{listener.getsockname()[1]}"
        thread.join(10)


@pytest.mark.filterwarnings("ignore:set(Daemon|Name):DeprecationWarning")  # In pyserial 3.5.
def test_an_rfc2217_port_connects_and_reports_a_disconnection():
    with (
        serve_rfc2217(ScriptedPort("ob11g")) as url,
        closing(Controller("Table 0", url, 115200)) as driver,
    ):
        run_concurrently([driver.connect()])
        assert driver.settings.steps_per_mm == (57.143, 57.143)

        with pytest.raises(LinkError, match="lost its connection"):
            run_concurrently([driver.send_command("EOF")])


def test_an_invalid_url_is_a_link_error():
    with pytest.raises(LinkError, match="cannot be opened"):
        SerialLink("Table 0", "hwgrep://(", 115200)
