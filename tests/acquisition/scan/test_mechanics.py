"""Scans on tables that are not ideal, checked against the simulator's truth."""

import time

import numpy as np
import pytest

from acquisition.dataset import Dataset
from acquisition.dataset.summary import format_summary, summarise
from acquisition.errors import RigError, UnrecoverableError
from acquisition.hardware.rig import connect_station
from acquisition.move import open_table
from acquisition.plan import plan_scan
from acquisition.scan import scan
from acquisition.testbed import load_testbed, save_testbed
from tests.support import compute_label_errors_mm, create_testbed
from tests.truth import read_log, simulate_with_truth

ONE_TABLE = create_testbed(tables=[{}])


def run_scan(directory, testbed, *options, **route):
    with simulate_with_truth(testbed, directory, *options) as file:
        dataset = scan(plan_scan(file, **route), directory / "a.h5", at_origin=True)
    assert dataset.usable.all()
    return dataset, compute_label_errors_mm(dataset, directory / "truth.csv")


def get_invalidation_details(dataset):
    return [event["detail"] for event in dataset.events() if event["kind"] == "withdrawn"]


@pytest.mark.parametrize(
    ("route", "limit_mm"),
    [({"area_mm": 20}, 0.05), ({"area_mm": 60, "rows_mm": 15, "fly": True}, 0.3)],
)
def test_backlash_is_compensated_and_switch_hysteresis_is_no_slip(tmp_path, route, limit_mm):
    distorted = {"scale": (1.015, 0.99), "skew_deg": 0.3, "survey_points": 3}
    testbed = create_testbed("dis", tables=[distorted, {"homing": False}])
    dataset, errors_mm = run_scan(tmp_path, testbed, "--backlash=0.8", "--hysteresis=2", **route)
    text = format_summary(summarise(dataset))

    assert errors_mm.max() < limit_mm
    assert not get_invalidation_details(dataset)
    assert np.isfinite(dataset.column("uncertainty_mm")).all() == ("fly" in route)
    for measured in dataset.provenance["mechanics"].values():
        assert measured["backlash_mm"] == pytest.approx([0.8, 0.8], abs=0.04)
    assert "Table 0: geometry surveyed at 3 points, residual unknown; repeatable to 0.0" in text
    assert "Table 1: geometry nominal, not surveyed" in text
    assert text.count("axes confirmed") == 2


def test_backlash_does_not_enter_a_survey(tmp_path):
    with simulate_with_truth(ONE_TABLE, tmp_path, "--backlash=0.8") as file:
        with open_table(0, file) as table:
            table.to((50, 60))
        with connect_station(load_testbed(file)) as station:
            station.capture(0.5)
        true_mm = read_log(tmp_path / "truth.csv")[-1, 2:4]

    assert ONE_TABLE.tables[0].to_table(true_mm) == pytest.approx((50, 60), abs=0.02)


@pytest.mark.parametrize(
    "route",
    [
        {"area_mm": 50},
        {"random": 60, "area_mm": 150, "seed": 0},
        {"random": 80, "area_mm": 25, "seed": 1},
    ],
)
def test_slips_that_cancel_before_an_audit_are_found_and_retaken(tmp_path, route):
    dataset, errors_mm = run_scan(tmp_path, ONE_TABLE, "--fault=cancelling-slips@45", **route)

    assert [text.split(" at stop")[0] for text in get_invalidation_details(dataset)] == [
        "By radio its sample"
    ]
    assert errors_mm.max() < 0.1


def test_steps_lost_in_every_move_are_found_though_they_cancel_along_a_serpentine(tmp_path):
    """Four rows of 21 points end at the switches' side, where the lost steps have cancelled."""
    with pytest.raises(UnrecoverableError, match="failed 4 audits in a row"):
        run_scan(tmp_path, create_testbed(tables=[{"area_mm": (15, 100)}]), "--lost-steps=2")
    dataset = Dataset(tmp_path / "a.h5")

    assert "By radio its sample" in get_invalidation_details(dataset)[0]
    assert not dataset.usable.any()


def test_samples_after_temporary_step_loss_are_retaken(tmp_path):
    """Along rows of 140 mm the lost steps add up to 1 mm, well above the audit's limit."""
    testbed = create_testbed(tables=[{"area_mm": (30, 140)}])
    dataset, errors_mm = run_scan(tmp_path, testbed, "--fault=lost-steps@60")

    assert get_invalidation_details(dataset)
    assert errors_mm.max() < 0.5


def test_the_simulator_distorts_a_table_that_is_scanned_as_nominal(tmp_path):
    options = "--scale-error=0.015", "--skew=0.3"
    _, errors_mm = run_scan(tmp_path, ONE_TABLE, *options, area_mm=0)

    assert errors_mm == pytest.approx(np.hypot(0.375 + 0.133, 0.375), abs=0.08)


def test_a_scan_refuses_mirrored_axes_by_itself(tmp_path):
    mirrored = {"origin_mm": (-162, 1130, 400), "rotation_deg": 180, "mirrored": True}
    with simulate_with_truth(create_testbed(tables=[mirrored]), tmp_path) as file:
        connected = load_testbed(file)
        table = ONE_TABLE.tables[0].model_copy(update={"port": connected.tables[0].port})
        save_testbed(connected.model_copy(update={"tables": (table,)}), file)

        with pytest.raises(RigError, match="rotation_deg = 180, mirrored = true"):
            scan(plan_scan(file, area_mm=10), tmp_path / "a.h5")
    assert not (tmp_path / "a.h5").exists()


# pyserial leaves a socket open if the other end has reset it.
@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")
def test_after_a_mains_cut_the_scan_announces_motion_and_waits(tmp_path, monkeypatch, caplog):
    sleep, delays = time.sleep, []

    def record_delay(seconds):
        if seconds >= 30:
            sleep(0.3)
            delays.append((seconds, caplog.text, read_log(tmp_path / "truth.csv")[-2:, 2:4]))
        sleep(min(seconds, 0.3))

    monkeypatch.setattr(time, "sleep", record_delay)
    dataset, errors_mm = run_scan(
        tmp_path, create_testbed(tables=[{}, {}]), "--fault=mains-cut@80", area_mm=40
    )
    [(delay_s, announced, position_mm)] = delays

    assert (delay_s, "They will home in 30 s" in announced) == (30, True)
    assert (position_mm - [table.origin_mm[:2] for table in create_testbed().tables[:2]]).min() > 24
    assert "power loss" in [event["kind"] for event in dataset.events()]
    assert errors_mm.max() < 0.1
