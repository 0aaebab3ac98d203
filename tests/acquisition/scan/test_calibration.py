"""Receiver phases, antenna health and room changes, checked against the simulator's truth."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest

from acquisition.csi.antenna_health import find_gain_changes, find_silent_antennas
from acquisition.csi.calibration import apply_correction, estimate_phases
from acquisition.csi.metrics import FrameStatistics
from acquisition.csi.validation import FrameValidator
from acquisition.dataset import Dataset
from acquisition.dataset.summary import format_summary, summarise
from acquisition.dataset.verify import verify
from acquisition.errors import UnrecoverableError
from acquisition.hardware.capture import CsiCapturer
from acquisition.pages.report import report
from acquisition.plan import plan_scan
from acquisition.scan import resume, scan
from acquisition.scan.audit import auditor as audit
from acquisition.scan.audit import revisit
from acquisition.scan.state import ScanState
from acquisition.testbed import SourceCapabilities
from hardware_sim.station.channel import Channel
from tests.support import (
    SHARED_DATA,
    compare_with_truth,
    create_testbed,
    needs_data,
    run_acquire,
    simulate_random_samples,
    store_dataset,
)
from tests.truth import compute_phase_errors_deg, read_log, simulate_with_truth

TESTBED = create_testbed(tables=[{}, {}], patience_s=20)


def run_scan(directory, *faults, testbed=TESTBED, **route):
    """Return a scan of 81 stops, which begin at about capture 45, and its event kinds."""
    with simulate_with_truth(testbed, directory, *(f"--fault={each}" for each in faults)) as file:
        dataset = scan(plan_scan(file, **route or {"area_mm": 40}), directory / "a.h5")
    assert dataset.usable.all()
    return dataset, [event["kind"] for event in dataset.events()]


def interrupt_after(monkeypatch, audit_count):
    """Make a scan audit every few stops, and stop it after some audits."""
    run, remaining = audit.Auditor.run_audit, iter(range(audit_count))

    def run_or_interrupt(self):
        if next(remaining, None) is None:
            monkeypatch.undo()
            raise KeyboardInterrupt
        run(self)

    monkeypatch.setattr(audit, "FIRST_INTERVAL_S", 5)
    monkeypatch.setattr(audit.Auditor, "run_audit", run_or_interrupt)


def test_phase_jump_of_two_receivers_starts_an_epoch_at_its_row(tmp_path):
    dataset, kinds = run_scan(tmp_path, "relock@80", "relock@80")
    [event] = [event for event in dataset.events() if event["kind"] == "phase changed"]

    assert compute_phase_errors_deg(dataset, tmp_path / "truth.csv").max() < 2
    assert dataset.epoch.tolist() == [0] * event["row"] + [1] * (len(dataset) - event["row"])
    assert np.count_nonzero(dataset.calibration[1, 0] != 1) == 2
    assert (dataset.last_epoch, "withdrawn" in kinds) == (1, False)


def test_receiver_drift_is_tracked_on_a_sparse_route(tmp_path):
    dataset, _ = run_scan(tmp_path, "drift@50", random=40, area_mm=200, seed=0)
    true_deg = read_log(tmp_path / "truth.phases")[:, 1:]

    assert np.ptp(true_deg, axis=0).max() > 10
    assert compute_phase_errors_deg(dataset, tmp_path / "truth.csv").max() < 5
    assert dataset.get_corrections(np.arange(len(dataset))).all()


@pytest.mark.parametrize("capture", [1, 70])
def test_temporary_reflector_creates_no_epoch_and_corrupts_no_row(tmp_path, capture):
    dataset, _ = run_scan(tmp_path, f"reflector@{capture}", area_mm=60)

    assert read_log(tmp_path / "truth.csv")[:, 6].max() > 0.1
    assert compare_with_truth(dataset, tmp_path / "truth.csv")[1].max() < 0.01
    assert dataset.last_epoch == 0
    assert not verify(dataset.path).problems


def test_resume_waits_until_a_reflector_leaves(tmp_path, monkeypatch):
    interrupt_after(monkeypatch, 1)
    plan = plan_scan("ura", area_mm=40, users=2)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        scan(plan, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        audited, valid = file["audited"][:].sum(), file["valid"][:].sum()
    with simulate_with_truth(create_testbed(), tmp_path, "--fault=reflector@27") as file:
        dataset = resume(tmp_path / "a.h5", testbed=file)

    assert 0 < audited < valid
    assert f"{audited} of 162 samples are audited and stored; {valid - audited} more await" in str(
        interrupt.value.__notes__
    )
    assert "room disturbed" in [event["kind"] for event in dataset.events()]
    assert (dataset.usable.all(), dataset.last_epoch) == (True, 0)


def test_a_lasting_change_of_the_room_is_recorded_and_makes_no_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr("acquisition.scan.audit.auditor.FIRST_INTERVAL_S", 5)
    dataset, _ = run_scan(tmp_path, "furniture@85")
    changed = compare_with_truth(dataset, tmp_path / "truth.csv")[1] > 0.01

    assert 0 < changed.sum() < len(dataset)
    assert verify(dataset.path).room_changes[0].tolist() == np.flatnonzero(changed).tolist()
    assert f"{changed.sum()} samples were measured after it" in format_summary(summarise(dataset))
    assert dataset.last_epoch == 0


def test_a_restart_in_a_changed_room_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("acquisition.scan.audit.auditor.FIRST_INTERVAL_S", 5)
    with pytest.raises(
        UnrecoverableError, match="room and the receivers' phases have both changed"
    ):
        run_scan(tmp_path, "furniture@85", "restart@85")


def test_dead_receivers_are_detected_marked_and_reported(tmp_path):
    path = tmp_path / "a.h5"
    with simulate_with_truth(TESTBED, tmp_path, *["--fault=dead-receiver@80"] * 6) as file:
        result = run_acquire("scan", "--area=40mm", "--testbed", file, "--out", path)
    dead = np.flatnonzero(np.isnan(read_log(tmp_path / "truth.phases")[-1, 3:])).tolist()
    summary = json.loads(run_acquire("info", path, "--json").stdout)
    [outage] = summary["unusable_antennas"]
    [[first_row, last_row]] = outage["row_ranges"]
    dataset, listed = Dataset(path), ", ".join(map(str, dead))

    assert (outage["antennas"], 40 < first_row < 100, last_row) == (dead, True, 161)
    assert compute_phase_errors_deg(dataset, tmp_path / "truth.csv").max() < 2
    assert not dataset.channels(np.arange(first_row, 162))[:, dead].any()
    assert [event["kind"] for event in dataset.events()[:2]] == ["started", "antenna failed"]
    assert f"No signal on antennas {listed}" in result.stderr
    assert f"Unusable antennas {listed}" in result.stdout
    assert list(verify(path).problems) == [f"have unusable antennas ({listed})"]
    assert f"No signal on: {listed}." in report(path).read_text("utf-8")


def inject_by_stop(monkeypatch, modify_csi):
    """Pass each frame through `change(csi, stop_count)`, and return that count for each frame."""
    record, count_frame, stop_counts, recorded = (
        ScanState.record_stop,
        CsiCapturer._register_frame,
        {},
        [],
    )

    def change_frame(self, frame):
        stop_counts[frame.number] = len(recorded)
        csi = modify_csi(frame.csi.copy(), len(recorded)).astype(np.complex64)
        return count_frame(self, replace(frame, csi=csi))

    monkeypatch.setattr(
        ScanState, "record_stop", lambda *arguments: recorded.append(record(*arguments))
    )
    monkeypatch.setattr(CsiCapturer, "_register_frame", change_frame)
    return stop_counts


def is_due_once(self):
    return not self._state.has_audited_rows and len(self._state._visits) == 20


@pytest.mark.parametrize(
    ("jump_deg", "silent_stops", "room_amplitude", "route"),
    [
        (150, range(35, 40), 0, {"area_mm": 30}),
        (150, range(35, 999), 0, {"random": 40, "area_mm": 150, "seed": 0}),
        (15, (), 0.085, {"area_mm": 30, "users": 1}),
        (15, (), 0.13, {"area_mm": 30, "users": 1}),
    ],
    ids=["dropout", "death", "small room change", "large room change"],
)
def test_a_second_fault_does_not_hide_a_jump(
    tmp_path, monkeypatch, jump_deg, silent_stops, room_amplitude, route
):
    rng = np.random.default_rng(0)
    echo = room_amplitude * np.exp(2j * np.pi * (rng.random((64, 1)) + np.linspace(0, 1, 100)))

    def modify_csi(csi, stop_count):
        csi = csi * (1 + echo * (stop_count >= 22))
        csi[:, 20] *= np.exp(1j * np.radians(jump_deg) * (stop_count >= 30))
        if stop_count in silent_stops:
            csi[:, 20] = 0.012 * rng.standard_normal((len(csi), 200)).view(complex)
        return csi

    stop_counts = inject_by_stop(monkeypatch, modify_csi)
    if room_amplitude:  # One audit comes before the room changes.
        monkeypatch.setattr(audit.Auditor, "is_due", property(is_due_once))
    dataset, _ = run_scan(tmp_path, **route)
    jumped = np.array([stop_counts[frame] >= 30 for frame in dataset.column("frame")])
    corrections = dataset.get_corrections(np.arange(len(dataset)))
    relative = corrections[:, 20] * corrections[:, 0].conj()
    errors_deg = np.angle(relative * np.exp(1j * np.radians(jump_deg) * jumped), deg=True)

    assert np.abs(errors_deg[relative != 0]).max(initial=0) < 5
    assert np.count_nonzero(relative) >= (0 if 100 in silent_stops else 0.85 * len(dataset))


@pytest.mark.parametrize(
    ("noise_amplitude", "drift_deg"),
    [(0.15, 0.25 * np.arange(82)), (0, 12 * np.sin(np.linspace(0, np.pi, 82)) ** 2)],
    ids=["noisy antenna", "drift that reverses"],
)
def test_slow_drift_is_tracked_for_a_single_user(tmp_path, monkeypatch, noise_amplitude, drift_deg):
    rng = np.random.default_rng(0)

    def add_drift(csi, stop_count):
        noise = rng.standard_normal((len(csi), 200)).view(complex)
        csi[:, 20] += noise_amplitude * np.abs(csi[:, 20]).mean(axis=1, keepdims=True) * noise
        csi[:, 20] *= np.exp(1j * np.radians(drift_deg[stop_count]))
        return csi

    stop_counts = inject_by_stop(monkeypatch, add_drift)
    monkeypatch.setattr(revisit, "_MAX_SEGMENT_STOPS", 10)
    monkeypatch.setattr(revisit, "_RECENT_VISITS", 2)
    dataset, _ = run_scan(tmp_path, area_mm=40, users=1)
    true_rad = np.radians(drift_deg[[stop_counts[frame] for frame in dataset.column("frame")]])
    corrections = dataset.get_corrections(np.arange(len(dataset)))
    relative = corrections[:, 20] * corrections[:, 0].conj()

    assert relative.all()
    assert np.abs(np.angle(relative * np.exp(1j * true_rad), deg=True)).max() < 5


def test_a_users_phase_jump_during_an_audit_is_not_written_into_its_samples(tmp_path, monkeypatch):
    run, user_phases = revisit.Revisitor.run_revisits, np.ones((4, 1, 1), complex)

    def run_after_jump(self):
        user_phases[1] = 1j
        return run(self)

    monkeypatch.setattr(revisit.Revisitor, "run_revisits", run_after_jump)
    inject_by_stop(monkeypatch, lambda csi, _: csi * user_phases)
    dataset, _ = run_scan(tmp_path, area_mm=15)
    latest_deg = np.angle(dataset.calibration[dataset.last_epoch, :, 0], deg=True)

    assert not dataset.epoch.any()
    assert latest_deg == pytest.approx([0, -90], abs=4)


def test_unmarked_dead_receivers_and_damaged_rows_are_reported(tmp_path):
    csi, position_mm = simulate_random_samples(create_testbed(), 20, 100)
    csi[60:, 9] = 0.012 * np.random.default_rng(0).standard_normal((20, 200), "f4").view("c8")
    dataset = store_dataset(tmp_path / "a.h5", create_testbed(), csi, position_mm)
    with h5py.File(dataset.path, "r+") as file:
        file["csi"][:10, 3] = 0
    page = report(dataset.path).read_text("utf-8")

    assert "No signal on: 9." in page
    assert "10 of the samples read fail their checksum" in page
    assert verify(dataset.path).problems["have unusable antennas (9)"].tolist() == [*range(60, 80)]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize(("subcarriers", "fresh_frames"), [(100, True), (4, True), (100, False)])
def test_a_frame_that_is_not_finite_is_refused(value, subcarriers, fresh_frames):
    csi = simulate_random_samples(create_testbed(station={"subcarriers": subcarriers}), 1, 100)[0]
    csi[2, 5, 1] = value
    faults = FrameValidator(4, SourceCapabilities(128, fresh_frames)).validate_frame(
        csi, FrameStatistics.from_csi(csi)
    )

    assert np.any(list(faults.values()), axis=0).tolist() == [False, False, True, False]


@pytest.mark.parametrize("topology", ["ura", "ula", "dis"])
@pytest.mark.parametrize("user_count", [1, 4])
def test_reflector_is_distinguished_from_a_receiver_phase_jump(topology, user_count):
    channel = Channel(create_testbed(topology), 0)
    position_mm = np.array([table.origin_mm for table in create_testbed().tables])
    reference, now = channel.measure_csi(position_mm), channel.measure_csi(position_mm)
    echo = channel.compute_person_echo(position_mm, np.array([-700.0, 2500, 1100]))
    echo *= 0.5 * np.linalg.norm(now) / np.linalg.norm(echo)
    jump = np.where(np.isin(np.arange(64), (20, 21)), np.exp(1j * np.radians(150)), 1)

    reflected, jumped = (
        estimate_phases(reference[:user_count], csi[:user_count])
        for csi in (now + echo, apply_correction(now, jump))
    )

    assert (reflected.room_changed, jumped.room_changed) == (True, False)
    assert not reflected.find_changed_receivers().any()
    assert np.flatnonzero(jumped.find_changed_receivers()).tolist() == [20, 21]


def test_receiver_gain_step_is_distinguished_from_power_control():
    channel, position_mm = (
        Channel(create_testbed(), 0),
        np.array([t.origin_mm for t in create_testbed().tables]),
    )
    reference, csi = channel.measure_csi(position_mm), 3 * channel.measure_csi(position_mm)
    csi[:, 7] /= 2
    room_change = estimate_phases(reference, csi).room_change.max()

    assert np.flatnonzero(find_gain_changes(reference, csi, room_change)).tolist() == [7]


@needs_data
def test_measured_users_at_rest_raise_no_alarm():
    frames = np.load(SHARED_DATA / "measured" / "static_users.npz")["csi"].astype(np.complex64)
    samples = np.array(
        [np.load(path) for path in SHARED_DATA.glob("measured/*/samples/*.npy")], "c8"
    )

    for start in range(0, 120, 8):
        estimates = [estimate_phases(frames[start : start + 8].mean(axis=0), f) for f in frames]
        assert all(each.is_negligible(include_common=True) for each in estimates)
        assert max(each.room_change.max() for each in estimates) < 0.02
    assert not any(find_gain_changes(frames[0], frame, 0).any() for frame in frames)
    for csi in (frames, frames.reshape(480, 1, 16, 100), samples[:, None]):
        assert not find_silent_antennas(csi, np.ones(csi.shape[:2], bool)).any()
