"""The step scan: against bluesky, in real time, and at full size."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from acquisition.dataset import Dataset
from acquisition.simulation import simulate
from acquisition.testbed import create_preset
from benchmarks.targets import check_at_least, check_at_most, measure_command, print_figure
from tests.support import build_command, compute_label_errors_mm


def run_scan(directory: Path, area: str, *simulator_options: str) -> tuple[Dataset, float]:
    """Scan through the command. Returns the dataset, and the largest process's peak in MB."""
    out, peak_bytes = directory / "scan.h5", 0
    out.unlink(missing_ok=True)
    with simulate(create_preset("ura"), *simulator_options) as testbed:
        options = "--grid", "5mm", "--users", 4, "--area", area, "--testbed", testbed, "--out", out
        with subprocess.Popen(
            build_command("acquire", "scan", *options), stdout=subprocess.DEVNULL
        ) as scan:
            processes = psutil.Process().children()
            while scan.poll() is None:
                peak_bytes = max(peak_bytes, *(p.memory_info().rss for p in processes))
                time.sleep(0.2)
    assert scan.returncode == 0
    return Dataset(out), peak_bytes / 1e6


def count_alarms(dataset: Dataset) -> int:
    """Count the events that a fault-free scan should not have, and its further epochs."""
    routine = "started", "timed", "audited", "finished"
    alarms = [event for event in dataset.events() if event["kind"] not in routine]
    for event in alarms[:10]:
        print_figure("An alarm", event)
    return len(alarms) + dataset.last_epoch


def get_stop_times_s(dataset: Dataset) -> np.ndarray:
    return dataset.column("time_s")[dataset.user == 0]


def benchmark_against_bluesky(directory: Path) -> None:
    from benchmarks import bluesky_scan  # Only this part needs the extra `bench`.

    our_times_s, bluesky_times_s = [], []
    for _ in range(3):
        bluesky_times_s.append(bluesky_scan.measure_stop_duration_s(1000, directory / "bluesky.h5"))
        our_times_s.append(np.diff(get_stop_times_s(run_scan(directory, "250mm")[0])).mean())
    our_s, bluesky_s = statistics.median(our_times_s), statistics.median(bluesky_times_s)
    check_at_most(
        f"A stop ({our_s * 1e3:.2f} ms) / bluesky's ({bluesky_s * 1e3:.2f} ms)",
        our_s / bluesky_s,
        1,
    )


def benchmark_real_time(directory: Path) -> None:
    testbed = create_preset("ura")
    dataset = run_scan(directory, "45mm", "--realtime")[0]
    times_s, settle_s = get_stop_times_s(dataset), dataset.events()[0]["settle_s"]
    motion_s = 2 * (5 / 500) ** 0.5
    # The move line, its last "ok", and two status queries with their reports, at 115200 baud.
    serial_s = (37 + 4 + 2 * (1 + 48)) * 10 / 115200
    # Half a frame until the first echo, and the radio's latency.
    frames_s = testbed.station.frame_period_s / 2 + testbed.station.latency_s
    floor_s, stop_s = motion_s + serial_s + settle_s + frames_s, np.diff(times_s).mean()
    check_at_most(
        f"A real-time stop ({stop_s:.3f} s) / its floor ({floor_s:.3f} s)", stop_s / floor_s, 1.05
    )


def benchmark_full_scan(directory: Path) -> None:
    dataset, peak_mb = run_scan(directory, "1250mm", "--truth", str(directory / "truth.csv"))
    stops_s = np.diff(get_stop_times_s(dataset))
    print_figure("The full 5 mm scan, s", stops_s.sum())
    check_at_least("Audited samples", dataset.usable.sum(), 252_004)
    check_at_most(
        "Worst label, mm", compute_label_errors_mm(dataset, directory / "truth.csv").max(), 0.05
    )
    check_at_most("False alarms", count_alarms(dataset), 0)
    # Frame numbers give the time that real tables would take. Only audits make a stop seconds long.
    frames = np.diff(dataset.column("frame")[dataset.user == 0])
    audits = frames[frames > 5 * np.median(frames)]
    last_audit = audits.max()  # It follows the last frame, and is counted as the longest.
    check_at_most(
        "Audits, % of the tables' time", 100 * (audits.sum() + last_audit) / frames.sum(), 3
    )
    check_at_most("Largest process, MB", peak_mb, 300)
    check_at_most(
        "Last 1,000 stops / first 1,000",
        np.median(stops_s[-1000:]) / np.median(stops_s[:1000]),
        1.1,
    )
    path = dataset.path
    del dataset
    if sys.platform == "linux":  # As after a night's scan, it is no longer in memory.
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    seconds, peak_gb = measure_command(build_command("acquire", "report", path))
    check_at_most("Its report, s", seconds, 30)
    check_at_most("Its report, private GB", peak_gb, 1)
    print_figure("Verifying it, s", measure_command(build_command("acquire", "verify", path))[0])


PARTS = {"bluesky": benchmark_against_bluesky, "real-time": benchmark_real_time}
LONG_PARTS = {"full-scan": benchmark_full_scan}
