"""`positioning serve`, as a process, with the simulator and the bridge."""

import itertools
import re
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

from acquisition.errors import InputError
from acquisition.simulation import run_child_process, simulate
from acquisition.testbed import create_preset
from drivers.station.messages import Frame
from positioning.serving.serve import serve
from positioning.serving.tracker import track_users
from positioning.training.train import train
from tests.serving import needs_browser, open_browser, run_server, wait_until
from tests.support import (
    create_testbed,
    encode_npy,
    run_positioning,
    simulate_random_samples,
    store_dataset,
)

MARKUP = '<img src=x onerror="throw 1"> & co'
TOKEN = "a-token-of-some-length"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    data = store_dataset(
        directory / "a.h5",
        create_preset("ura"),
        *simulate_random_samples(create_preset("ura"), 250, 200),
    )
    return train(data.path, directory / "model", epochs=6)


@pytest.fixture(scope="module")
def live_server(model):
    truth = model.directory.parent / "truth.csv"
    options = "--realtime", "--wander", "--area=200mm", "--truth", truth
    with (
        simulate(create_testbed().model_copy(update={"name": MARKUP}), *options) as file,
        run_server(model.directory, "--testbed", file) as server,
    ):
        wait_until(lambda: server.get_update()["users"])
        server.file, server.truth = file, truth
        yield server


def find_descendant(root, *arguments):
    [process] = [
        p for p in psutil.Process(root).children(True) if set(arguments) <= set(p.cmdline())
    ]
    return process


def test_published_positions_match_the_ground_truth(live_server):
    with live_server.subscribe_updates() as updates:
        received = list(itertools.islice((update for update in updates if update["users"]), 100))
    truth = np.loadtxt(live_server.truth.read_text().split("\n")[1:-1], delimiter=",")
    true_mm = [truth[truth[:, 0] == update["frame"], 2:4] for update in received]
    users = np.array(
        [[[u["x_mm"], u["y_mm"], u["recognised"]] for u in s["users"]] for s in received]
    )

    assert users[..., 2].mean() > 0.99
    assert np.linalg.norm(users[..., :2] - true_mm, axis=2).mean() < 1
    assert live_server.http.get("/health").json()["live"]


def test_npy_json_and_python_agree(live_server, model):
    csi, _ = simulate_random_samples(create_preset("ura"), 2, 200, seed=1)
    bodies = [
        {"content": encode_npy(np.asfortranarray(csi.astype(">c16")))},
        {"json": {"real": csi.real.tolist(), "imag": csi.imag.tolist()}},
    ]
    replies = [live_server.http.post("/locate", **body).json()["positions"] for body in bodies]
    replies.append(
        [
            live_server.http.post("/locate", content=encode_npy(sample)).json()["positions"][0]
            for sample in csi
        ]
    )

    for reply in replies:
        position_mm = [(position["x_mm"], position["y_mm"]) for position in reply]
        assert np.abs(position_mm - model.locate(csi).position_mm).max() < 0.05
    [zero_result] = live_server.http.post("/locate", content=encode_npy(0 * csi[0])).json()[
        "positions"
    ]
    assert (zero_result["recognised"], zero_result["radius_mm"]) == (False, None)


VALID_BODY = encode_npy(np.ones((64, 100), np.complex64))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"content": encode_npy(np.ones((100, 64), complex))}, r"shape \(64, 100\)"),
        ({"content": encode_npy(np.full((64, 100), np.nan, complex))}, "NaN"),
        ({"content": encode_npy(np.array([{}]))}, "Object arrays"),
        ({"content": VALID_BODY[:-8]}, "not a whole .npy"),
        (
            {"content": VALID_BODY.replace(b"(64, 100), }       ", b"(640000000, 10000)}")},
            "not a whole",
        ),
        ({"content": b""}, "not a whole .npy"),
        ({"json": {"real": [[1, 2], [3]], "imag": [[1, 2], [3]]}}, "one shape"),
        ({"json": [1, 2]}, '"real"'),
    ],
    ids=range(8),
)
def test_invalid_body_gets_422_with_a_reason(live_server, body, message):
    reply = live_server.http.post("/locate", **body)

    assert reply.status_code == 422
    assert re.search(message, reply.json()["detail"])


def test_oversized_body_gets_413_and_stalled_uploads_block_no_request(live_server):
    address = "127.0.0.1", live_server.http.base_url.port
    header = "POST /locate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n"
    stalled = [socket.create_connection(address, 10) for _ in range(50)]
    for connection in stalled:
        connection.sendall(header.format(1000).encode() + b"half")
    with socket.create_connection(address, 10) as connection:
        connection.sendall(header.format(10**10).encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")

    assert live_server.http.post("/locate", content=VALID_BODY, timeout=10).status_code == 200
    for connection in stalled:
        connection.close()


def test_untrusted_host_header_is_rejected(live_server):
    assert (
        live_server.http.get("/positions", headers={"Host": "elsewhere.example"}).status_code == 400
    )


def test_after_a_stall_old_frames_are_counted_and_never_served(live_server):
    tracker = find_descendant(live_server.process.pid, "track")
    before = live_server.get_update()
    tracker.suspend()
    time.sleep(2.2)
    during = live_server.get_update()
    with live_server.subscribe_updates() as updates:
        tracker.resume()
        after = list(itertools.islice((update for update in updates if update["users"]), 5))

    assert (during["users"], during["problem"]) == ([], "Frames have stopped.")
    assert after[-1]["frame"] > before["frame"] + 150
    assert after[-1]["dropped"] > before["dropped"] + 150


@needs_browser
def test_live_page_shows_users_and_escapes_markup(live_server):
    with open_browser(str(live_server.http.base_url)) as page:
        expect(page.locator("#status")).to_have_text("Live")
        expect(page.locator("#about")).to_contain_text(MARKUP)
        expect(page.locator(".radius")).to_have_count(4)
        expect(page.locator("#rates")).to_contain_text("frames a second")
        page.click("text=The HTTP interface")
        expect(page.locator(".opblock")).to_have_count(4, timeout=30_000)


def test_server_recovers_from_a_bridge_restart(live_server, tmp_path):
    find_descendant(None, "bridge", str(live_server.file)).kill()
    wait_until(lambda: "stopped" in live_server.get_update()["problem"])
    assert not live_server.http.get("/health").json()["live"]

    with run_child_process(
        "acquisition.cli", "bridge", "--testbed", live_server.file, log=tmp_path / "log"
    ):
        assert len(wait_until(lambda: live_server.get_update()["users"])) == 4


@needs_browser
def test_token_is_required_and_out_of_distribution_replay_advises_recalibration(model, tmp_path):
    csi, position_mm = simulate_random_samples(create_preset("ura"), 5, 200, room=1)
    other = store_dataset(
        tmp_path / "other.h5", create_preset("ura"), np.round(csi * 256) / 256, position_mm
    )
    with run_server(
        model.directory, "--testbed=ura", "--replay", other.path, token=TOKEN
    ) as server:
        for route in ("/positions", "/model", "/health"):
            assert server.http.get(route, headers={"Authorization": "Bearer x"}).status_code == 401
        assert server.http.post("/locate", content=VALID_BODY).status_code == 401
        with open_browser(str(server.http.base_url)) as page:
            expect(page.locator("#status")).to_contain_text("needs its token")
            page.goto(f"{server.http.base_url}#token={TOKEN}")
            expect(page.locator("#status")).to_contain_text("positioning recalibrate")
            server.process.terminate()
            expect(page.locator("#status")).to_contain_text("does not answer")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "needs a token"),
        ({"token": "short"}, "16 ASCII characters"),
        ({"testbed": "ula", "port": 0}, "another array"),
    ],
)
def test_invalid_options_are_rejected(model, options, message):
    with pytest.raises(InputError, match=message):
        serve(model.directory, **options)


def test_repeated_frame_is_not_served_as_live(model):
    csi, numbers = simulate_random_samples(create_preset("ura"), 1, 200)[0], itertools.count()
    frames = SimpleNamespace(
        dropped_count=0, receive_frame=lambda _: Frame(next(numbers), csi, time.time())
    )

    first, second = itertools.islice(track_users(model, create_preset("ura"), frames), 2)

    assert (len(first.users), second.users) == (4, [])
    assert second.problem == "The base station repeats one frame."


def test_frames_that_queued_inside_labview_are_not_served_as_current(model):
    with (
        simulate(create_testbed(), "--realtime", "--wander", "--backlog=1") as file,
        run_server(model.directory, "--testbed", file) as server,
    ):
        update = wait_until(lambda: "queue" in (now := server.get_update())["problem"] and now)

    assert update["users"] == []
    assert 0.9 < float(re.search(r"for ([\d.]+) s", update["problem"])[1]) < 3


def test_serving_needs_no_pytorch():
    code = "import sys, positioning.serving.serve, positioning.serving.tracker; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"torch", "scipy", "matplotlib"} & set(loaded)


@needs_browser
def test_evaluation_report_renders_its_table_and_figures(model, tmp_path):
    run_positioning("evaluate", model.directory, model.directory.parent / "a.h5", "--out", tmp_path)

    with open_browser((tmp_path / "report.html").as_uri()) as page:
        expect(page.locator("table")).to_contain_text("Nearest neighbour")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [704] * 2


@pytest.mark.parametrize(("level", "expects_advice"), [(1, True), (0, False)])
def test_recalibration_is_advised_for_new_phases_but_not_for_noise(
    model, monkeypatch, level, expects_advice
):
    rng, clock = np.random.default_rng(0), itertools.count(0, 0.3)
    csi = simulate_random_samples(create_preset("ura"), 1, 200)[0] * np.exp(
        2j * np.pi * rng.random((64, 1))
    )
    now = SimpleNamespace(s=0)

    def receive_frame(_):
        now.s = next(clock)
        return Frame(0, (level * csi + rng.normal(0, 0.01, csi.shape)).astype("c8"), now.s)

    monkeypatch.setattr("positioning.serving.tracker.time", SimpleNamespace(time=lambda: now.s))
    updates = track_users(
        model, create_preset("ura"), SimpleNamespace(receive_frame=receive_frame, dropped_count=0)
    )

    has_advice = [
        "positioning recalibrate" in update.advice for update in itertools.islice(updates, 6)
    ]
    assert has_advice == [False] * 4 + [expects_advice] * 2
