"""Bounds on the HTTP server's memory and connections."""

import select
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from acquisition.testbed import create_preset
from positioning.model import Model
from positioning.serving import connections, request_body
from positioning.serving.messages import Update
from positioning.serving.web import create_app
from tests.support import encode_npy

HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def server_address():
    model = Model(Path(__file__).parents[2] / "formats" / "1" / "model")
    app = create_app(
        model, create_preset("ura"), lambda: Update(time_s=0, valid_s=0), "127.0.0.1", None
    )
    server = connections.create_server(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield listener.getsockname()
        server.should_exit = True
        thread.join()


@pytest.fixture
def open_connection(server_address):
    with ExitStack() as stack:

        def connect_and_send(data):
            connection = stack.enter_context(socket.create_connection(server_address, 20))
            connection.sendall(data)
            return connection

        yield connect_and_send


def format_upload_header(body_bytes):
    return b"POST /locate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % body_bytes


def read_status_code(connection):
    return int(connection.recv(4096).split()[1])


def wait_for_close(connection):
    """Return the byte count received before the server closed. Raises TimeoutError otherwise."""
    byte_count = 0
    with suppress(ConnectionResetError):
        while data := connection.recv(1 << 20):
            byte_count += len(data)
    return byte_count


def test_concurrent_uploads_need_the_memory_of_one(open_connection):
    body = encode_npy(np.zeros(20 << 20, np.uint8))

    def send_body(connection):
        connection.sendall(body)
        return read_status_code(connection)

    clients = [open_connection(format_upload_header(len(body))) for _ in range(8)]
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(8) as pool:
            status_codes = list(pool.map(send_body, clients))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert status_codes == [422] * 8
    assert peak_bytes < 4 * len(body)


def test_slow_large_upload_times_out_and_does_not_delay_small_ones(open_connection, monkeypatch):
    monkeypatch.setattr(request_body, "BODY_TIMEOUT_S", 1.5)
    slow = open_connection(format_upload_header(10 << 20) + bytes(2 << 20))

    assert read_status_code(open_connection(format_upload_header(1) + b"x")) == 422
    byte_count = 0
    while not select.select([slow], [], [], 0.1)[0] and byte_count < 100:
        byte_count += slow.send(b"x")
    assert 0 < byte_count < 100
    assert read_status_code(slow) == 408


@pytest.mark.parametrize("data", [b"", b"GET /hea", HEALTH_REQUEST])
def test_client_that_stalls_in_its_headers_is_disconnected(open_connection, monkeypatch, data):
    monkeypatch.setattr(connections, "CLIENT_TIMEOUT_S", 0.3)
    connection = open_connection(data)
    if data == HEALTH_REQUEST:
        assert read_status_code(connection) == 200
        connection.sendall(b"GET /hea")  # This cancels uvicorn's keep-alive timeout.

    wait_for_close(connection)


def test_client_that_does_not_read_is_disconnected(open_connection, monkeypatch):
    monkeypatch.setattr(connections, "CLIENT_TIMEOUT_S", 0.2)
    request = HEALTH_REQUEST.replace(b"/health", b"/static-offline-docs/swagger-ui-bundle.js")
    connection = open_connection(request * 40)  # Each response has over 1 MB.
    time.sleep(1.5)

    assert 0 < wait_for_close(connection) < 40e6


def test_stalled_clients_are_evicted_at_the_limit_but_uploads_are_not(open_connection, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 5)
    upload = open_connection(format_upload_header(2) + b"x")
    assert read_status_code(open_connection(HEALTH_REQUEST)) == 200
    stalled = [open_connection(b"GET /hea") for _ in range(20)]

    assert read_status_code(open_connection(HEALTH_REQUEST)) == 200
    assert len(select.select(stalled, [], [], 0)[0]) >= 16
    upload.sendall(b"x")
    assert read_status_code(upload) == 422
