"""Whole scans, against the simulator and the bridge as processes of their own."""

import json
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from acquisition.dataset import Dataset
from acquisition.errors import InputError
from acquisition.plan import plan_scan
from acquisition.record import record
from acquisition.scan import resume, scan
from acquisition.simulation import simulate
from acquisition.testbed import load_testbed, save_testbed
from tests.support import (
    TWELVE_TABLES,
    build_command,
    compute_label_errors_mm,
    create_testbed,
    run_acquire,
)

TRANSFORMED_TABLES = [
    {"user": 2, "rotation_deg": 90, "mirrored": True},
    {"user": 0, "rotation_deg": 31.5},
    {"user": 3, "homing": False, "margin_mm": (0, 0)},
]
SMALL_AREA = {"margin_mm": (0, 0), "area_mm": (5, 5)}  # No check of the axes, and short moves.
RIGS = {
    "preset": (create_testbed("dis"), []),
    "rotated, mirrored, switchless": (create_testbed(tables=TRANSFORMED_TABLES), []),
    "12 users, 128 antennas": (
        create_testbed(
            tables=TWELVE_TABLES,
            antennas_mm=[(70 * n, 0, 1000) for n in range(128)],
            station={"users": 12, "subcarriers": 37, "format": {"iq_order": "iq"}},
        ),
        [],
    ),
    "inches, work position, far switches": (
        create_testbed(),
        [f"--setting={s}" for s in ("13=1", "10=2", "23=0")],
    ),
    "pseudo-terminals": (create_testbed(), ["--pty"]),
    "slow feed": (create_testbed(station={"latency_s": 0.2}), ["--feed-rate=2", "--backlog=1"]),
}


def scan_with_truth(tmp_path, testbed, options, **plan):
    with simulate(testbed, "--truth", tmp_path / "truth.csv", *options) as file:
        dataset = scan(plan_scan(file, **plan), tmp_path / "scan.h5", at_origin=True)
    return dataset, compute_label_errors_mm(dataset, tmp_path / "truth.csv")


@pytest.mark.parametrize("name", RIGS)
def test_labels_match_the_true_positions(tmp_path, name):
    dataset, errors_mm = scan_with_truth(tmp_path, *RIGS[name], area_mm=15, frames=2)

    assert dataset.valid.sum() == len(dataset) == 32 * len(RIGS[name][0].tables)
    assert errors_mm.max() < 0.05
    assert np.abs(dataset.position_mm[:, :2] - dataset.column("target_mm")).max() < 0.02
    assert np.abs(dataset.csi).mean(axis=(1, 2)).min() > 0.1
    assert (dataset.simulated, dataset.events()[-1]["kind"]) == (True, "finished")


def test_in_real_time_with_two_frames_a_second_and_a_backlog(tmp_path):
    testbed = create_testbed(tables=[{"homing": False, **SMALL_AREA}], station={"latency_s": 0.2})
    options = ["--realtime", "--feed-rate=2", "--backlog=0.8"]

    dataset, errors_mm = scan_with_truth(tmp_path, testbed, options, area_mm=5)

    assert dataset.valid.all()
    assert errors_mm.max() < 0.05


def test_capture_before_settling_gives_label_errors(tmp_path, monkeypatch):
    monkeypatch.setattr("acquisition.scan.preflight.runner.measure_settling", lambda rig: None)
    monkeypatch.setattr("acquisition.hardware.capture.UNMEASURED_SETTLE_S", 0)
    _, errors_mm = scan_with_truth(tmp_path, create_testbed(), [], area_mm=15)
    assert errors_mm.max() > 0.1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_scan_resumes_and_keeps_its_samples(tmp_path, signal_number):
    out = tmp_path / "scan.h5"
    with simulate(create_testbed(), "--truth", tmp_path / "truth.csv") as file:
        arguments = build_command(
            "acquire", "scan", "--area", "80mm", "--testbed", file, "--out", out
        )
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not (out.exists() and Dataset(out).valid.any()):
                time.sleep(0.02)
            process.send_signal(signal_number)
            stderr = process.communicate()[1]
        before = Dataset(out)
        stored_csi = before.csi[before.valid]
        after = resume(out)

    assert 0 < before.valid.sum() < len(before)
    assert signal_number == signal.SIGKILL or f"acquire resume {out}" in stderr
    assert after.valid.all()
    assert np.array_equal(after.csi[before.valid], stored_csi)
    assert compute_label_errors_mm(after, tmp_path / "truth.csv").max() < 0.05
    assert "resumed" in [event["kind"] for event in after.events()]


def test_ctrl_c_stops_a_table_in_mid_move(tmp_path):
    (points := tmp_path / "far.csv").write_text("x,y\n-300,2300\n")
    truth, out = tmp_path / "truth.csv", tmp_path / "scan.h5"

    def read_latest_x_mm():
        return float(truth.read_text().split("\n")[-2].split(",")[2])

    with simulate(
        create_testbed(tables=[{"homing": False}]), "--realtime", "--truth", truth
    ) as file:
        options = "--points", points, "--testbed", file, "--out", out, "--at-origin"
        with subprocess.Popen(build_command("acquire", "scan", *options)) as process:
            while process.poll() is None and not (out.exists() and read_latest_x_mm() > -1450):
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
        stopped_x = read_latest_x_mm()
        time.sleep(0.5)
        assert read_latest_x_mm() == pytest.approx(stopped_x, abs=0.3)
        with pytest.raises(InputError, match="--at-origin"):
            resume(out)

    assert process.returncode == 130
    assert -1450 < stopped_x < -1200


def test_resume_refuses_a_changed_testbed_by_name(tmp_path):
    with simulate(create_testbed()) as file:
        dataset = scan(plan_scan(file, area_mm=0), tmp_path / "scan.h5")
        file.write_text(file.read_text().replace("-1462.0", "-1461.0", 1))

        with pytest.raises(
            InputError, match=r"tables\[0\].origin_mm\[0\] was -1462.0 and is -1461"
        ):
            resume(dataset.path)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        (["--setting=131=800"], lambda t: {}, "Table 0 .* beyond its travel of 5 to 795 mm"),
        (["--setting=22=0"], lambda t: {}, "Table 0 .* homing switched off"),
        (
            [],
            lambda t: {"tables": (t.tables[0].model_copy(update={"port": "no-such-port"}),)},
            r"Table 0 \(no-such-port\) cannot be opened",
        ),
        (
            [],
            lambda t: {"bridge": t.bridge.model_copy(update={"port": t.bridge.live_port})},
            "The bridge .* `acquire bridge`|takes no requests",
        ),
        ([], lambda t: {"antennas_mm": t.antennas_mm[:8]}, r"bridge has .* \(4, 64, 100\)"),
    ],
)
def test_misconfigured_hardware_is_refused_before_any_motion(tmp_path, options, change, message):
    truth, out = tmp_path / "truth.csv", tmp_path / "scan.h5"
    with simulate(create_testbed(), "--truth", truth, *options) as file:
        testbed = load_testbed(file)
        save_testbed(testbed.model_copy(update=change(testbed)), tmp_path / "testbed.toml")
        result = run_acquire("scan", "--grid", "50 MM", "--out", out, cwd=tmp_path)

    assert result.returncode == 1
    assert re.search(message, result.stderr.splitlines()[-1])
    assert "Traceback" not in result.stderr
    assert not out.exists()
    assert len({tuple(line.split(",")[1:4]) for line in truth.read_text().split("\n")[1:-1]}) <= 4


def test_the_commands_of_the_readme(tmp_path):
    dry_run = run_acquire(
        "scan", "--grid", "5mm", "--users", 4, "--dry-run", "--area", "0.5m", cwd=tmp_path
    )
    completed = run_acquire(
        "scan", "--grid", "0.5cm", "--area", "10mm", "--tables", "0,2,3", cwd=tmp_path
    )
    repeated = run_acquire("scan", "--area", "10mm", cwd=tmp_path)
    summary = json.loads(run_acquire("info", "dataset.h5", "--json", cwd=tmp_path).stdout)

    assert "10,201 stops, 40,804 samples, 2.1 GB" in dry_run.stdout
    assert "SIMULATED" in completed.stdout
    assert "Stops: 9/9" in completed.stderr
    assert (repeated.returncode, "never overwritten" in repeated.stderr) == (1, True)
    assert [(user["user"], user["valid"]) for user in summary["users"]] == [(0, 9), (2, 9), (3, 9)]
    assert summary["provenance"]["controllers"]["2"]["settings"]["$100"] == 57.143


def test_a_recording_has_frames_of_a_moving_user_and_no_labels(tmp_path):
    dataset = record(0.5, tmp_path / "walk.h5", testbed="ura", users=1)
    first, last = dataset.csi[dataset.valid][[0, -1]]

    assert len(dataset) == 50
    assert dataset.valid.sum() >= 25
    assert not dataset.labelled.any()
    assert np.linalg.norm(last - first) > 0.3 * np.linalg.norm(first)


def test_help_imports_no_large_dependency():
    code = "import sys, acquisition.cli; print({'torch', 'matplotlib', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
