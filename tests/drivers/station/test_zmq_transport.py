"""The bridge and its client against the platform-specific behaviour of pyzmq and libzmq."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
import zmq

from drivers.station import client
from drivers.station.client import Station, StationError
from drivers.station.endpoint import Endpoint, create_key
from drivers.station.messages import MAX_FRAMES, FrameHeader
from tests.drivers.station.test_bridge import run_bridge
from tests.support import find_free_port, run_acquire

SLOW_SUBSCRIBER = """
import sys
from drivers.station.client import Station
from drivers.station.endpoint import Endpoint

station = Station(Endpoint(port=int(sys.argv[1]), live_port=int(sys.argv[2])))
subscription = station.subscribe()
sys.stdin.readline()
while (frame := subscription.receive_frame(20)).number != 5000:
    pass
print(subscription.dropped_count)
"""


def test_curve_needs_no_add_reader_which_windows_event_loop_lacks(tmp_path, monkeypatch):
    monkeypatch.delattr(asyncio.selector_events.BaseSelectorEventLoop, "add_reader")
    keys = {name: create_key(tmp_path / name) for name in ("bridge", "client")}
    with (
        run_bridge(
            public_key=keys["bridge"],
            allowed_keys=[keys["client"]],
            secret_key_file=tmp_path / "bridge",
            client_key_file=tmp_path / "client",
        ) as (_, endpoint),
        closing(Station(endpoint)) as station,
    ):
        assert station.wait_until_ready().shape == (1, 1, 1)


def publish_frames(port, numbers, duration_s):
    """Publish to one subscriber, and close the connection after `duration_s`."""
    with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
        publisher.linger, publisher.rcvtimeo = 0, 30_000
        publisher.bind(f"tcp://127.0.0.1:{port}")
        publisher.recv()
        for number in numbers:
            header = FrameHeader(
                id=None, number=number, shape=(1, 1, 1), received_s=0, count=number
            )
            publisher.send_multipart([header.to_bytes(), bytes(8)])
        time.sleep(duration_s)


def test_a_subscriber_with_a_full_queue_drops_frames_and_survives_a_bridge_restart():
    port = find_free_port()
    arguments = [sys.executable, "-c", SLOW_SUBSCRIBER, str(find_free_port()), str(port)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            publish_frames(port, range(900), 0.3)
            # With heartbeats, the first one provokes a TCP reset and the second aborts the process.
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(2.5)
            process.stdin.write(b"\n")
            process.stdin.flush()
            publish_frames(port, [5000], 0.3)
            assert int(process.communicate(timeout=20)[0]) >= 4100
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP socket options")
def test_the_kernel_times_out_a_bridge_that_lost_power():
    with (
        run_bridge() as (_, endpoint),
        closing(Station(endpoint)) as station,
        closing(station.subscribe()) as subscription,
    ):
        assert station.wait_until_ready() and subscription.receive_frame(10)
        duplicates = [
            socket.socket(fileno=os.dup(connection.fd))
            for connection in psutil.Process().net_connections()
            if connection.raddr and connection.raddr.port in (endpoint.port, endpoint.live_port)
        ]

    assert len(duplicates) == 2
    for duplicate in duplicates:
        with duplicate:
            assert duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 1
            assert duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 10_000


def test_polls_are_short_since_ctrl_c_cannot_interrupt_them_on_windows(monkeypatch):
    timeouts_ms, poll = [], zmq.Socket.poll
    monkeypatch.setattr(
        zmq.Socket, "poll", lambda self, timeout: timeouts_ms.append(timeout) or poll(self, timeout)
    )
    monkeypatch.setattr(client, "STATUS_TIMEOUT_S", 0.3)
    with (
        socket.create_server(("127.0.0.1", 0)) as unresponsive,
        closing(Station(Endpoint(port=unresponsive.getsockname()[1]))) as station,
        pytest.raises(StationError, match="does not answer"),
    ):
        station.status()

    assert max(timeouts_ms) <= 100 < sum(timeouts_ms)


def test_a_scan_stores_the_maximum_frame_count(tmp_path):
    options = "--random=1", "--area=10mm", "--users=1", f"--frames={MAX_FRAMES}"
    result = run_acquire("scan", *options, "--out", tmp_path / "scan.h5")

    assert "1,000 of 1,000 samples valid" in result.stdout, result.stderr
