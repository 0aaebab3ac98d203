"""Scans on faulty hardware: a short version of benchmarks/soak.py, and unrecoverable faults."""

import gc
import subprocess
import time

import numpy as np
import pytest

from acquisition.dataset import Dataset
from acquisition.dataset.exchange import export_dataset, import_dataset
from acquisition.errors import InputError, RigError, UnrecoverableError
from acquisition.hardware.capture import CsiCapturer
from acquisition.plan import plan_scan
from acquisition.scan import resume, scan
from acquisition.simulation import simulate
from acquisition.testbed import load_testbed, save_testbed
from drivers.station.client import Station, StationError
from positioning.splits import compute_sample_keys
from tests.soak import ALL_FAULTS, run_killed_scan, run_soak_scan
from tests.support import build_command, compute_label_errors_mm, create_testbed
from tests.truth import compute_phase_agreement


def run_faulty_scan(tmp_path, testbed, *options, area_mm=40, **plan):
    with simulate(testbed, "--truth", tmp_path / "truth.csv", *options) as file:
        dataset = scan(plan_scan(file, area_mm=area_mm, **plan), tmp_path / "a.h5", at_origin=True)
    assert dataset.usable.all()
    assert compute_label_errors_mm(dataset, tmp_path / "truth.csv").max() < 0.5
    return dataset, [event["kind"] for event in dataset.events()]


# pyserial leaves a socket open if the other end has reset it.
@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")
def test_every_kind_of_fault_in_one_scan(tmp_path):
    result = run_soak_scan(tmp_path, 1, ALL_FAULTS)
    gc.collect()

    assert not result.failure
    assert set(result.injected) == set(ALL_FAULTS)


def test_soak_detects_a_disabled_guard(tmp_path):
    result = run_soak_scan(tmp_path, 0, ["loose belts"], disabled_guard="backlash compensation")

    assert "mm off" in result.failure or "failed 4 audits" in result.failure


def test_sigkill_loses_under_a_second_of_samples_and_no_stop(tmp_path):
    result = run_killed_scan(tmp_path, 0, kill_count=3)

    assert not result.failure
    assert result.lost_s < 1


@pytest.mark.parametrize(
    ("table", "options", "evidence"),
    [
        ({}, [], "switches were not at their expected position"),
        ({}, ["--setting=21=0"], "switches were not at their expected position"),
        ({}, ["--setting=20=1"], "By radio its sample"),
        ({"homing": False}, [], "By radio it is"),
    ],
)
def test_lost_steps_are_found_and_their_samples_retaken(tmp_path, table, options, evidence):
    dataset, kinds = run_faulty_scan(
        tmp_path, create_testbed(tables=[table]), "--fault=slip@70", *options
    )

    [invalidation] = [event for event in dataset.events() if event["kind"] == "withdrawn"]
    assert evidence in invalidation["detail"]
    assert kinds[-2:] == ["audited", "finished"]


def test_reset_without_lost_steps_invalidates_no_row(tmp_path):
    _, kinds = run_faulty_scan(tmp_path, create_testbed(), "--fault=reset-moving@80")

    assert "fault" in kinds
    assert "withdrawn" not in kinds


def test_after_a_restart_the_reader_gives_the_first_epochs_phases(tmp_path):
    dataset, kinds = run_faulty_scan(tmp_path, create_testbed(tables=[{}]), "--fault=restart@80")
    boundary_rows = dataset.epoch.argmax() + np.array([-1, 0])
    raw, corrected = dataset.csi[boundary_rows], dataset.channels(boundary_rows)
    export_dataset(dataset.path, tmp_path / "out")

    assert (dataset.epoch[0], dataset.epoch[-1], "withdrawn" in kinds) == (0, 1, False)
    assert compute_phase_agreement(*raw) < 0.5 < 0.95 < compute_phase_agreement(*corrected)
    exported = np.load(
        tmp_path / "out" / "samples" / f"channel_measurement_{boundary_rows[1]:06d}.npy"
    )
    assert np.array_equal(exported, corrected[1])
    reimported = import_dataset(tmp_path / "out", tmp_path / "again.h5")
    assert np.array_equal(
        compute_sample_keys(reimported, boundary_rows), compute_sample_keys(dataset, boundary_rows)
    )


def test_a_fine_grid_at_a_low_signal_scans_without_alarms(tmp_path):
    _, kinds = run_faulty_scan(
        tmp_path, create_testbed("ula"), "--noise=0.085", grid_mm=1, area_mm=15
    )

    assert kinds == ["started", "audited", "finished"]


@pytest.mark.parametrize(
    ("table", "faults", "message"),
    [
        ({}, ["limit@60", "limit@90"], "hit a limit switch again .* Free its carriage"),
        ({"homing": False}, ["reset-moving@60"], "no switches to home on. Put its"),
    ],
)
def test_unrecoverable_fault_stops_the_scan_with_a_remedy(tmp_path, table, faults, message):
    with pytest.raises(UnrecoverableError, match=message) as caught:
        run_faulty_scan(
            tmp_path,
            create_testbed(tables=[table], power_loss_delay_s=0),
            *(f"--fault={fault}" for fault in faults),
        )

    assert "acquire resume" in caught.value.__notes__[0]
    assert Dataset(tmp_path / "a.h5").events()[-1]["kind"] == "interrupted"


def test_unaudited_samples_are_not_exported(tmp_path):
    with pytest.raises(UnrecoverableError):
        run_faulty_scan(
            tmp_path, create_testbed(tables=[{"homing": False}]), "--fault=reset-moving@60"
        )

    assert Dataset(tmp_path / "a.h5").labelled.any()
    with pytest.raises(InputError, match="no labelled, audited samples"):
        export_dataset(tmp_path / "a.h5", tmp_path / "out")


def test_persistently_invalid_position_is_skipped(tmp_path, monkeypatch):
    faults = CsiCapturer.find_faults

    def find_faults_with_jammer(self, csi, statistics, positions_mm=None):
        is_jammed = (
            positions_mm is not None and np.hypot(*(positions_mm[:, :2] - (-1427, 1165)).T) < 1
        )
        return {"is jammed": np.zeros(len(csi[0]), bool) | is_jammed} | faults(
            self, csi, statistics, positions_mm
        )

    monkeypatch.setattr(CsiCapturer, "find_faults", find_faults_with_jammer)
    dataset = scan(plan_scan("ura", area_mm=20), tmp_path / "a.h5")

    assert dataset.column("target_mm")[~dataset.usable].tolist() == [[-1427, 1165]]
    assert dataset.events()[1]["detail"] == "The CSI is jammed."
    assert dataset.events()[-1]["invalid"] == 1


def test_unreachable_base_station_times_out(tmp_path, monkeypatch):
    capture, calls = Station.capture, iter(range(60))

    def capture_then_fail(*arguments):
        if next(calls, None) is None:
            raise StationError("No frames.")
        return capture(*arguments)

    monkeypatch.setattr(Station, "capture", capture_then_fail)
    with pytest.raises(StationError, match="No frames"):
        run_faulty_scan(tmp_path, create_testbed(patience_s=1))


def test_swapped_users_are_rejected_before_dataset_creation(tmp_path):
    with simulate(create_testbed()) as file:
        testbed = load_testbed(file)
        a, b, *rest = testbed.tables
        swapped = a.model_copy(update={"port": b.port}), b.model_copy(update={"port": a.port})
        save_testbed(testbed.model_copy(update={"tables": (*swapped, *rest)}), file)

        with pytest.raises(
            RigError, match=r"Table 0 \(user = 0\) moved, and the CSI of user 1 changed"
        ):
            scan(plan_scan(file, area_mm=10), tmp_path / "a.h5")
    assert not (tmp_path / "a.h5").exists()


def test_two_scans_share_neither_a_table_nor_a_file(tmp_path):
    out = tmp_path / "a.h5"
    with simulate(create_testbed()) as file:
        arguments = build_command(
            "acquire", "scan", "--area", "400mm", "--testbed", file, "--out", out
        )
        with subprocess.Popen(arguments) as first:
            while first.poll() is None and not out.exists():
                time.sleep(0.02)
            with pytest.raises(InputError, match="Another process is driving table 2"):
                scan(plan_scan(file, area_mm=10, tables=[2]), tmp_path / "b.h5")
            with pytest.raises(InputError, match="Another process is writing"):
                resume(out)
            first.kill()
