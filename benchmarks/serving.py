"""Serving: inference speed relative to Keras, and live latency over 30 s or 10 minutes."""

import itertools
import socket
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from acquisition.simulation import simulate
from acquisition.testbed import create_preset
from benchmarks.targets import (
    check_at_least,
    check_at_most,
    measure_command,
    measure_keras_rates,
    print_figure,
)
from positioning.model import Model
from tests.serving import run_server, wait_until
from tests.support import (
    TWELVE_TABLES,
    build_command,
    create_testbed,
    encode_npy,
    simulate_random_samples,
    store_dataset,
)


def train_model(directory: Path, testbed, side_mm: float) -> Path:
    data = store_dataset(
        directory / "data.h5", testbed, *simulate_random_samples(testbed, 1250, side_mm)
    )
    measure_command(build_command("positioning", "train", data.path, "--out", directory / "model"))
    return directory / "model"


def measure_median_s(function, inputs) -> float:
    durations_s = []
    for argument in inputs:
        started_s = time.perf_counter()
        function(argument)
        durations_s.append(time.perf_counter() - started_s)
    return statistics.median(durations_s)


def compare_with_keras(directory: Path) -> None:
    directory = train_model(directory, create_preset("ura"), 1250)
    model, keras = Model(directory), measure_keras_rates("locate")
    csi = simulate_random_samples(create_preset("ura"), 640, 1250, seed=1)[0]
    batches = np.split(csi, 20)
    single_s, rate = (
        measure_median_s(model.locate, csi),
        128 / measure_median_s(model.locate, batches),
    )
    name = f"One sample ({single_s * 1e3:.2f} ms) / Keras ({1e3 / keras['single']:.2f} ms)"
    check_at_most(name, single_s * keras["single"], 0.5)
    check_at_least(
        f"Batches ({rate:,.0f}/s) / Keras ({keras['batch']:,.0f})", rate / keras["batch"], 5
    )
    with run_server(directory, "--testbed=ura") as server:
        single_s, batch_s = (
            measure_median_s(
                lambda body: server.http.post("/locate", content=body), map(encode_npy, inputs)
            )
            for inputs in (csi[:300], batches)
        )
    print_figure(
        "Over HTTP, while live",
        f"{single_s * 1e3:.2f} ms for one, {128 / batch_s:,.0f}/s in batches",
    )


def measure_live_serving(
    model: Path, testbed, side_mm: float, duration_s: int, max_latency_ms: float
) -> None:
    """Measure drops, latency and memory, after 50 HTTP clients have stalled in mid-request."""
    name = f"{len(testbed.tables)} users"
    with (
        simulate(testbed, "--realtime", "--wander", f"--area={side_mm}") as file,
        run_server(model, "--testbed", file) as server,
    ):
        wait_until(lambda: server.get_update()["frames"] > 100)
        processes = [parent := psutil.Process(server.process.pid), *parent.children()]
        stalled = [
            socket.create_connection(("127.0.0.1", server.http.base_url.port)) for _ in range(50)
        ]
        for connection in stalled:
            connection.sendall(
                b"POST /locate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n"
            )
        records, rss_bytes = [], []
        with server.subscribe_updates() as updates:
            for _ in range(10):
                for update in itertools.islice(updates, 10 * duration_s):
                    recognised = np.mean([user["recognised"] for user in update["users"]] or 0)
                    latencies_ms = 1e3 * (time.time() - update["time_s"])
                    records.append(
                        (update["frame"] or 0, update["dropped"], latencies_ms, recognised)
                    )
                rss_bytes.append(sum(process.memory_info().rss for process in processes))
    frames, dropped, latencies_ms, recognised = np.array(records).T
    print_figure(
        name,
        f"{len(records):,} frames, {recognised.mean():.1%} recognised, "
        f"{rss_bytes[-1] / 1e6:.0f} MB",
    )
    check_at_most(f"{name}: dropped", max(np.ptp(dropped), np.ptp(frames) + 1 - len(frames)), 0)
    check_at_most(
        f"{name}: bridge to subscriber, 99th percentile, ms",
        np.quantile(latencies_ms, 0.99),
        max_latency_ms,
    )
    check_at_most(f"{name}: memory at the end / early on", rss_bytes[-1] / rss_bytes[1], 1.05)


def benchmark_live_serving(directory: Path, duration_s: int = 30) -> None:
    measure_live_serving(
        train_model(directory / "four", create_preset("ura"), 1250),
        create_preset("ura"),
        1250,
        duration_s,
        5,
    )
    twelve_users = create_testbed(tables=TWELVE_TABLES, station={"users": 12})
    measure_live_serving(
        train_model(directory / "twelve", twelve_users, 300), twelve_users, 300, 30, 10
    )


PARTS = {"keras-serving": compare_with_keras, "live": benchmark_live_serving}
LONG_PARTS = {"ten-minutes": partial(benchmark_live_serving, duration_s=600)}
