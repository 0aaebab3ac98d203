"""The real bridge and client, with a fake LabVIEW written from docs/feed.md."""

import socket
import struct
import threading
import time
from contextlib import closing, contextmanager, suppress

import pytest
from pydantic import ValidationError

from drivers.station import client
from drivers.station.bridge import serve
from drivers.station.client import Station, StationError
from drivers.station.endpoint import Endpoint, create_key
from drivers.station.feed import Codec, FeedFormat
from tests.support import find_free_port


class FakeLabView:
    """Sends a frame every 10 ms, whose one value is its own frame number."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.number, self.is_echoing, self.is_running, self.value_count = 0, True, True, 2

    def send_frames(self):
        token = 0
        with self.listener, self.listener.accept()[0] as feed, suppress(OSError):
            feed.setblocking(False)
            while self.is_running:
                with suppress(BlockingIOError):
                    while self.is_echoing and (request := feed.recv(12)):
                        token = struct.unpack(">III", request)[0]
                self.number += 1
                header = b"CSI1" + struct.pack(">IIi", self.number, token, self.value_count)
                feed.sendall(header + struct.pack(">hh", 0, self.number))
                time.sleep(0.01)


@contextmanager
def run_bridge(**security):
    labview = FakeLabView()
    endpoint = Endpoint(port=find_free_port(), live_port=find_free_port(), **security)
    arguments = endpoint, labview.listener.getsockname(), Codec(FeedFormat(scale=1), (1, 1, 1))
    timing = {"frame_period_s": 0.01, "latency_s": 0.02, "running": lambda: labview.is_running}
    threads = [
        threading.Thread(target=labview.send_frames),
        threading.Thread(target=serve, args=arguments, kwargs=timing),
    ]
    for thread in threads:
        thread.start()
    try:
        yield labview, endpoint
    finally:
        labview.is_running = False
        for thread in threads:
            thread.join()


def test_captures_respect_the_delay_and_live_frames_are_consecutive():
    with run_bridge() as (labview, endpoint), closing(Station(endpoint)) as station:
        station.wait_until_ready()
        number_before = labview.number
        frames = station.capture(after_s=0.05, frames=3)
        with closing(station.live()) as live:
            first, second = next(live), next(live)

    assert frames[0].number >= number_before + 7
    assert [frame.csi.item() for frame in frames] == [frames[0].number + n for n in range(3)]
    assert second.csi.item() == first.number + 1


def test_follow_returns_history_and_new_frames_without_gaps():
    with run_bridge() as (labview, endpoint), closing(Station(endpoint)) as station:
        station.wait_until_ready()
        since = station.capture()[0].number
        time.sleep(0.1)
        number_before = labview.number
        numbers = [frame.number for frame in station.follow(since, 0.2)]

    assert numbers == list(range(since + 1, numbers[-1] + 1))
    assert numbers[-1] >= number_before + 22


def test_capture_ignores_a_stale_reply():
    with run_bridge() as (labview, endpoint), closing(Station(endpoint)) as station:
        station.wait_until_ready()
        station._send_request("capture")
        time.sleep(0.3)  # Its reply now waits in the socket.
        number_before = labview.number

        assert station.capture()[0].number > number_before


def test_frame_number_reset_restarts_an_open_capture():
    with run_bridge() as (labview, endpoint), closing(Station(endpoint, timeout_s=3)) as station:
        labview.number = 20_000
        station.wait_until_ready()
        threading.Timer(0.1, setattr, (labview, "number", 0)).start()

        assert 100 <= station.capture(after_s=1)[0].number < 400


def test_timeout_reports_a_missing_token_echo_or_a_wrong_frame_size():
    with run_bridge() as (labview, endpoint), closing(Station(endpoint, timeout_s=3.2)) as station:
        station.wait_until_ready()
        labview.is_echoing = False
        with pytest.raises(StationError, match="echoes its token"):
            station.capture()
        labview.value_count = 4
        with pytest.raises(StationError, match="4 values where 2"):
            station.capture()


def test_only_clients_in_allowed_keys_receive_frames(tmp_path, monkeypatch):
    public_keys = {name: create_key(tmp_path / name) for name in ("bridge", "allowed", "rejected")}
    with run_bridge(
        public_key=public_keys["bridge"],
        allowed_keys=[public_keys["allowed"]],
        secret_key_file=tmp_path / "bridge",
        client_key_file=tmp_path / "allowed",
    ) as (_, endpoint):
        with closing(Station(endpoint)) as allowed_client:
            assert allowed_client.wait_until_ready().shape == (1, 1, 1)
        monkeypatch.setattr(client, "STATUS_TIMEOUT_S", 0.5)
        for change in ({"client_key_file": tmp_path / "rejected"}, {"public_key": None}):
            with closing(Station(endpoint.model_copy(update=change), 0.5)) as rejected_client:
                with pytest.raises(StationError):
                    rejected_client.status()
                with pytest.raises(StationError):
                    next(rejected_client.live())


def test_non_loopback_host_requires_keys():
    with pytest.raises(ValidationError, match="needs public_key and allowed_keys"):
        Endpoint(host="0.0.0.0")
