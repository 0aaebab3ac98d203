"""Fly scans, checked against the simulator's truth."""

import gc
import itertools
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest

from acquisition.csi.metrics import FrameStatistics
from acquisition.csi.validation import FrameValidator
from acquisition.dataset import Dataset
from acquisition.dataset.verify import verify
from acquisition.errors import FlyScanUnsupportedError, InputError
from acquisition.hardware.capture import CsiCapturer
from acquisition.plan import plan_scan
from acquisition.plan.kinematics import TrapezoidalMove
from acquisition.scan import resume, scan
from acquisition.scan.fly import trial
from acquisition.scan.fly.clock import SweepClock
from acquisition.scan.fly.scanner import FlyScanner, TimingFault
from acquisition.scan.fly.sweep import SweepSegment
from acquisition.simulation import simulate
from acquisition.testbed import SourceCapabilities
from hardware_sim.grbl.carriage import Carriage
from hardware_sim.station.channel import Channel
from tests.soak import run_soak_scan
from tests.support import compute_label_errors_mm, create_testbed, run_acquire

MOVE = TrapezoidalMove(1264, 5000 / 60, 500)


def run_fly_scan(tmp_path, testbed, *options, **plan):
    with simulate(testbed, "--truth", tmp_path / "truth.csv", *options) as file:
        dataset = scan(plan_scan(file, fly=True, **plan), tmp_path / "a.h5")
    assert dataset.usable.all()
    return dataset, compute_label_errors_mm(dataset, tmp_path / "truth.csv")


def get_sweep_speed_mm_s(dataset):
    return float(next(e for e in dataset.events() if e["kind"] == "timed")["detail"].split()[3])


def test_labels_hold_under_latency_and_clock_error(tmp_path):
    rotated = {"rotation_deg": 75, "mirrored": True, "area_mm": (400, 30)}
    testbed = create_testbed("dis", tables=[{"area_mm": (50, 300)}, rotated])
    timing_options = "--usb-latency=0.016", "--latency=0.2", "--clock-error=0.005"

    dataset, errors_mm = run_fly_scan(tmp_path, testbed, *timing_options, rows_mm=10)

    off_grid_mm = np.hypot(*(dataset.position_mm[:, :2] - dataset.column("target_mm")).T)
    uncertainty_mm = dataset.column("uncertainty_mm")
    assert get_sweep_speed_mm_s(dataset) == 83.3
    assert errors_mm.max() < 0.3
    assert 0.3 < off_grid_mm.max() < 0.43
    assert uncertainty_mm.max() <= 0.3
    assert np.mean(errors_mm < uncertainty_mm) > 0.98
    assert not verify(dataset.path).problems


@pytest.mark.parametrize(
    ("option", "max_speed_mm_s"), [("--feed-rate=33", 28), ("--noise=0.06", 42)]
)
def test_a_slow_or_noisy_feed_slows_the_sweep(tmp_path, option, max_speed_mm_s):
    dataset, errors_mm = run_fly_scan(
        tmp_path, create_testbed(tables=[{}]), option, area_mm=80, rows_mm=40
    )

    assert get_sweep_speed_mm_s(dataset) < max_speed_mm_s
    assert errors_mm.max() < 0.3


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({}, ["--feed-rate=10"], "10 frames a second.*a step scan is faster"),
        ({"margin_mm": (25, 7)}, [], "Table 0 has 2.0 mm for its run-up"),
    ],
)
def test_unsupported_fly_scan_is_refused_before_a_file_is_created(
    tmp_path, table, options, message
):
    with pytest.raises(InputError, match=message):
        run_fly_scan(tmp_path, create_testbed(tables=[table]), *options, area_mm=100)
    assert not (tmp_path / "a.h5").exists()


def test_resume_sweeps_and_falls_back_to_stops_for_rejected_sweeps(tmp_path, monkeypatch):
    @contextmanager
    def interrupt_at_first_unit(title, total, done):
        yield lambda count: (_ for _ in ()).throw(KeyboardInterrupt)

    label_frames = FlyScanner._label_frames
    with simulate(create_testbed(tables=[{}]), "--truth", tmp_path / "truth.csv") as file:
        with pytest.raises(KeyboardInterrupt):
            plan = plan_scan(file, fly=True, area_mm=60, rows_mm=20)
            scan(plan, tmp_path / "a.h5", progress=interrupt_at_first_unit)
        assert Dataset(tmp_path / "a.h5").valid.sum() == 13
        monkeypatch.setattr(
            FlyScanner,
            "_label_frames",
            lambda *a: TimingFault.INCONSISTENT if 51 in a[2].rows else label_frames(*a),
        )
        dataset = resume(tmp_path / "a.h5")

    assert dataset.usable.all()
    assert np.isnan(dataset.column("uncertainty_mm")).tolist() == [False] * 39 + [True] * 13
    assert compute_label_errors_mm(dataset, tmp_path / "truth.csv").max() < 0.3


@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")
def test_fly_scan_survives_faults(tmp_path):
    kinds = ["walker", "lagging", "missing", "slip", "reset-moving", "restart", "zeros", "late"]
    result = run_soak_scan(tmp_path, 0, kinds, fly=True)
    gc.collect()

    assert not result.failure
    assert sorted(result.injected) == sorted(kinds)


def test_trapezoidal_move_matches_the_simulator():
    carriage = Carriage(0j)
    end_s = carriage.queue_move(0, MOVE.length_mm, MOVE.speed_mm_s, MOVE.acceleration_mm_s2).end_s
    times_s = np.r_[np.linspace(0, 0.3, 20), np.linspace(end_s - 0.3, end_s + 0.1, 20)]

    assert MOVE.compute_distance_mm(times_s) == pytest.approx(
        [carriage.get_motor_position_mm(t) for t in times_s]
    )
    assert MOVE.compute_distance_mm(
        [MOVE.compute_time_s(3), MOVE.compute_time_s(30)]
    ) == pytest.approx([3, 30])


def test_frame_number_error_of_one_is_a_discontinuity():
    testbed, steps = create_testbed(), np.r_[:20, 21:40]
    channel, origins_mm = Channel(testbed, 0), np.array([t.origin_mm for t in testbed.tables])
    statistics = [
        FrameStatistics.from_csi(channel.measure_csi(origins_mm + np.array([99, n / 1.2, 0])))
        for n in steps
    ]
    subbands, validator = (
        np.array([frame.subbands for frame in statistics]),
        FrameValidator(4, SourceCapabilities.from_testbed(testbed)),
    )
    validator.static_change[:] = 0

    assert not validator.detect_discontinuity(subbands, steps / 100, statistics[:2]).any()
    discontinuities = validator.detect_discontinuity(subbands, np.arange(39) / 100, statistics[:2])
    assert discontinuities[18:20].any(axis=0).all()
    assert not np.delete(discontinuities, [18, 19], axis=0).any()


def test_changed_clock_rate_rejects_sweeps_until_the_filter_converges():
    clock = SweepClock(1, 1e-5, np.zeros(2), np.full(2, 2e-4), 0.1)

    def estimate_uncertainty_mm(late_s):
        ends_s = np.array([1, 1 + MOVE.duration_s + late_s])
        return clock.estimate_times(
            SweepSegment(0, None, MOVE, np.zeros((2, 3)), ends_s, np.full(2, 6e-4))
        )[1]

    assert estimate_uncertainty_mm(0) < 0.2
    late = [estimate_uncertainty_mm(0.01) for _ in range(12)]
    assert late[0] == np.inf
    assert late[-1] < 0.3
    assert all(mm == np.inf for mm in late[:3])
    assert clock.rate == pytest.approx(1 + 0.01 / MOVE.duration_s, abs=2e-5)


def test_imprecise_clock_rate_validates_no_sweep():
    clock = SweepClock(1, 3e-4, np.zeros(2), np.full(2, 2e-4), 0.1)
    segment = SweepSegment(
        0, None, MOVE, np.zeros((2, 3)), np.array([0, MOVE.duration_s]), np.full(2, 6e-4)
    )

    assert [clock.estimate_times(segment)[1] < 0.3 for _ in range(2)] == [False, True]


def test_frames_between_gaps_are_skipped_and_empty_frames_are_dropped(tmp_path, monkeypatch):
    stream_frames, sweeps = CsiCapturer.stream_frames, itertools.count()

    def stream_corrupted_frames(self, seconds):
        late = next(sweeps) == 8
        for index, frame in enumerate(stream_frames(self, seconds)):
            if late and 50 <= index < 104:
                yield from [replace(frame, number=frame.number + 3)] * (54 <= index < 97)
            else:
                yield replace(frame, csi=frame.csi * (index % 40 != 9))

    monkeypatch.setattr(CsiCapturer, "stream_frames", stream_corrupted_frames)
    dataset, errors_mm = run_fly_scan(
        tmp_path, create_testbed("dis", tables=[{}]), area_mm=100, rows_mm=20
    )

    assert errors_mm.max() < 0.3
    assert next(sweeps) > 9
    assert np.isnan(dataset.column("uncertainty_mm")).mean() < 0.2


def test_labels_that_grow_uncertain_halve_the_speed(tmp_path, monkeypatch):
    time = SweepClock.estimate_times
    monkeypatch.setattr(
        SweepClock,
        "estimate_times",
        lambda self, segment: (time(self, segment)[0], segment.move.speed_mm_s / 200),
    )
    dataset, _ = run_fly_scan(tmp_path, create_testbed("dis", tables=[{}]), area_mm=100, rows_mm=20)

    assert dataset.column("uncertainty_mm") == pytest.approx(5000 / 120 / 200, abs=1e-3)


@pytest.mark.parametrize(
    "first_result", [None, FlyScanUnsupportedError("A sweep takes 0.96 times its nominal time.")]
)
def test_one_failed_trial_neither_slows_nor_ends_the_scan(tmp_path, monkeypatch, first_result):
    clock = Mock(wraps=trial._fit_clock, side_effect=[first_result, DEFAULT])
    monkeypatch.setattr(trial, "_fit_clock", clock)
    dataset, _ = run_fly_scan(tmp_path, create_testbed("dis", tables=[{}]), area_mm=50, rows_mm=50)

    assert get_sweep_speed_mm_s(dataset) == 83.3


def test_a_dry_run_compares_the_two_modes():
    stdout = run_acquire("scan", "--testbed=ura", "--fly", "--dry-run", "--rows", "5cm").stdout

    assert "6,526 stops, 26,104 samples" in stdout
    assert "about 44 minutes stopping at each point, or 7 minutes with --fly" in stdout
