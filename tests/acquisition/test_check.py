"""Commissioning: `acquire check`, `move` and the fit of a placement."""

import subprocess

import numpy as np
import pytest

from acquisition import check as checking
from acquisition.check import check
from acquisition.errors import InputError, RigError
from acquisition.placement import fit_placement
from acquisition.scan.preflight.wiring import check_format
from acquisition.simulation import simulate
from acquisition.testbed import load_testbed, save_testbed
from tests.support import build_command, create_testbed, run_acquire, simulate_random_samples


def collect_problems(true_rig, *options, **described):
    """Return the findings that are not ok, for a testbed that differs from the true rig."""
    with simulate(true_rig, *options) as file:
        testbed = load_testbed(file)
        tables = [
            table.model_copy(update=described.get(f"table{number}", {}))
            for number, table in enumerate(testbed.tables)
        ]
        save_testbed(testbed.model_copy(update={"tables": tuple(tables)}), file)
        return [f"{f.subject} {f.verdict}: {f.text}" for f in check(file) if f.verdict != "ok"]


def test_correct_rig_passes():
    result = run_acquire("check", "--testbed", "dis")

    assert result.returncode == 0
    assert "WARNING" not in result.stdout
    assert "A scan waits 0.1" in result.stdout


@pytest.mark.parametrize("topology", ["ura", "ula"])
def test_mirrored_axis_is_detected_with_its_true_placement(topology):
    truth = {"origin_mm": (1382, 1130, 400), "rotation_deg": 180, "mirrored": True}
    nominal = {"origin_mm": (82, 1130, 400), "rotation_deg": 0, "mirrored": False}

    [problems] = collect_problems(
        create_testbed(topology, tables=[{}, truth, {}, {}]), table1=nominal
    )

    assert problems.startswith("Table 1 fault")
    assert "origin_mm = [1382.0, 1130.0, 400.0], rotation_deg = 180, mirrored = true" in problems


def test_swapped_cables_and_dangerous_settings_are_named():
    problems = collect_problems(
        create_testbed(tables=[{}, {}]), "--setting=1=25", table0={"user": 1}, table1={"user": 0}
    )

    assert [text.split(":")[0] for text in problems] == [
        *("Table 0 warning", "Table 1 warning", "Wiring fault")
    ]
    assert "$1=255" in problems[0]


def test_a_dead_antenna_is_named():
    csi, _ = simulate_random_samples(create_testbed(), 1, 100)
    csi[:, 7] = np.random.default_rng(0).normal(0, 0.012, (4, 200)).view(complex)

    assert "No signal on 7." in checking._check_antennas(csi).text


@pytest.mark.parametrize(
    "sent", [{"subcarrier_order": "ascending"}, {"axes": ("user", "antenna", "subcarrier")}]
)
def test_wrong_feed_format_reports_the_true_order(sent):
    csi, _ = simulate_random_samples(create_testbed(), 1, 100)
    [(key, value)] = sent.items()
    check_format(create_testbed(), csi)

    with pytest.raises(RigError) as caught:
        check_format(
            create_testbed(),
            create_testbed()
            .create_codec()
            .decode(create_testbed(station={"format": sent}).create_codec().encode(csi)),
        )
    assert str(caught.value).count(key) == 1
    assert str(list(value) if key == "axes" else value).replace("'", '"') in str(caught.value)


def test_a_table_is_homed_jogged_and_parked_inside_its_travel():
    arguments = build_command(
        "acquire", "move", 1, "--testbed=ura", "--to=20,3cm", "--jog", "--park"
    )
    result = subprocess.run(arguments, input="10 5\n-100,0\n\n", capture_output=True, text=True)

    assert [line.split("(")[1][:4] for line in result.stdout.splitlines()] == [
        *("20.0", "29.9", "29.9", "5.00")
    ]
    assert "and not to (-70" in result.stderr


def test_three_surveyed_points_give_the_placement_and_reveal_an_outlier(tmp_path):
    table = create_testbed(tables=[{"rotation_deg": -31.5, "mirrored": True}]).tables[0]
    points = np.array([(25, 25), (1275, 25), (25, 1275)])
    survey = np.column_stack([points, table.to_room(points), [400] * 3])

    def fit_rows(rows):
        header = "table_x_mm,table_y_mm,x_mm,y_mm,z_mm"
        np.savetxt(tmp_path / "s.csv", rows, "%.3f", ",", header=header, comments="")
        return fit_placement(tmp_path / "s.csv")

    exact = fit_rows(survey)
    survey[1, 2] += 10

    assert exact.table.origin_mm == pytest.approx(table.origin_mm, abs=0.01)
    assert (exact.table.rotation_deg, exact.table.mirrored) == (pytest.approx(-31.5), True)
    assert exact.residuals_mm.max() < 0.01 < 3 < fit_rows(survey).residuals_mm.max()
    with pytest.raises(InputError, match="nearly on a line"):
        fit_rows(survey[[0, 1, 1]])
