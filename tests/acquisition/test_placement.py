"""`acquire move --fit`: scale, skew, residuals, and the rejection of invalid surveys."""

import re
import tomllib

import numpy as np
import pytest
from typer.testing import CliRunner

from acquisition.cli import app
from acquisition.errors import InputError
from acquisition.placement import fit_placement
from acquisition.plan import plan_scan
from acquisition.scan import scan
from acquisition.simulation import simulate
from acquisition.testbed import TableConfig, load_testbed, save_testbed
from tests.support import compute_label_errors_mm, create_testbed

POINTS_MM = np.array([(25, 25), (1275, 25), (25, 1275), (1275, 1275), (650, 650)])
TRUE_TESTBED = create_testbed(
    tables=[{"scale": (1.015, 0.985), "skew_deg": 0.3, "rotation_deg": 2}]
)
TRUE_TABLE, NOMINAL_TABLE = TRUE_TESTBED.tables[0], create_testbed().tables[0]


def measure_points(points_mm, table=TRUE_TABLE, error_mm=0.1):
    room_mm = np.insert(table.to_room(points_mm), 2, 400, axis=1)
    room_mm += np.random.default_rng(0).uniform(-error_mm, error_mm, room_mm.shape)
    return np.column_stack([points_mm, room_mm])


@pytest.fixture
def write_survey(tmp_path):
    def write_rows(rows):
        header = "table_x_mm,table_y_mm,x_mm,y_mm,z_mm"
        np.savetxt(tmp_path / "survey.csv", rows, "%.3f", ",", header=header, comments="")
        return tmp_path / "survey.csv"

    return write_rows


def run_fit(survey, testbed="ura"):
    result = CliRunner().invoke(app, ["move", f"--fit={survey}", f"--testbed={testbed}"])
    assert result.exit_code == 0, result.exception
    return tomllib.loads(result.stdout)


def test_five_points_give_labels_within_half_a_millimetre(tmp_path, write_survey):
    fields = run_fit(write_survey(measure_points(POINTS_MM)))
    with simulate(TRUE_TESTBED, "--truth", tmp_path / "truth.csv") as file:
        testbed = load_testbed(file)
        table = TableConfig(port=testbed.tables[0].port, user=0, **fields)
        save_testbed(testbed.model_copy(update={"tables": (table,)}), file)
        points = tmp_path / "points.csv"
        np.savetxt(points, table.to_room(POINTS_MM), "%.3f", ",", header="x,y", comments="")
        dataset = scan(plan_scan(file, points=points), tmp_path / "scan.h5")

    assert dataset.usable.sum() == 5
    assert compute_label_errors_mm(dataset, tmp_path / "truth.csv").max() < 0.5
    assert table.survey_points == 5 and 0 < table.survey_residual_mm < 0.2


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation_deg", [0, -135])
def test_scale_and_skew_are_recovered_in_any_orientation(write_survey, mirrored, rotation_deg):
    expected = TRUE_TABLE.model_copy(update={"mirrored": mirrored, "rotation_deg": rotation_deg})
    table = fit_placement(write_survey(measure_points(POINTS_MM[:4], expected, 0))).table

    assert table.scale == pytest.approx(expected.scale, abs=1e-5)
    assert table.skew_deg == pytest.approx(0.3, abs=1e-3)
    assert table.get_corners_mm() == pytest.approx(expected.get_corners_mm(), abs=0.02)


@pytest.mark.parametrize(
    ("point_count", "column", "error_mm"),
    [(4, 2, 270), (4, 3, -270), (4, 0, 270), (4, 2, 90), (4, 4, 4), (4, 4, 90), (5, 2, 90)],
)
def test_a_mistyped_point_is_rejected_and_named(write_survey, point_count, column, error_mm):
    for index in range(point_count):
        rows = measure_points(POINTS_MM[:point_count])
        rows[index, column] += error_mm

        with pytest.raises(InputError) as caught:
            fit_placement(write_survey(rows))
        assert re.findall(r"line (\d+)", str(caught.value)) == [str(index + 2)]


@pytest.mark.parametrize("point_count", [4, 5])
def test_a_centimetre_error_is_attributed_by_the_strain_it_implies(write_survey, point_count):
    rows = measure_points(POINTS_MM[:point_count], NOMINAL_TABLE)
    rows[3, 2] += 10

    with pytest.raises(InputError, match=r"fit best without point 4 \(.*line 5\)"):
        fit_placement(write_survey(rows))


def test_a_small_error_in_four_points_is_rejected_without_naming_one(write_survey):
    rows = measure_points(POINTS_MM[:4])
    rows[1, 2] += 4

    with pytest.raises(InputError, match="Any one point could be wrong"):
        fit_placement(write_survey(rows))


@pytest.mark.parametrize(("column", "error_mm"), [(2, 270), (3, 40)])
def test_three_points_with_implausible_scale_or_skew_are_rejected(write_survey, column, error_mm):
    rows = measure_points(POINTS_MM[:3], NOMINAL_TABLE)
    rows[1, column] += error_mm

    with pytest.raises(InputError, match=r"implausible.*(point 2|Any one point)"):
        fit_placement(write_survey(rows))


@pytest.mark.parametrize("indices", [[0, 1, 2], [0, 1, 2, 2], [0, 1, 2, 4]])
def test_no_residual_is_stated_if_a_point_is_not_checked_by_the_others(write_survey, indices):
    table = fit_placement(write_survey(measure_points(POINTS_MM[indices]))).table

    assert table.scale == pytest.approx(TRUE_TABLE.scale, abs=1e-3)
    assert (table.survey_points, table.survey_residual_mm) == (len(indices), None)


def test_the_documented_three_point_survey_of_the_first_release_fits(write_survey):
    rows = [(25, 25, -1437, 1155, 400), (1275, 25, -187, 1156, 400), (25, 1275, -1438, 2405, 401)]
    fields = run_fit(write_survey(rows))

    assert fields["origin_mm"] == pytest.approx([-1462, 1130, 400.5], abs=0.05)
    assert fields["survey_points"] == 3 and "survey_residual_mm" not in fields


@pytest.mark.parametrize("point_count", [3, 5])
def test_a_tilted_table_is_rejected(write_survey, point_count):
    rows = measure_points(POINTS_MM[:point_count])
    rows[:, 4] += rows[:, :2].sum(axis=1) * 1.5 / 1250

    with pytest.raises(InputError, match=r"z varies by [23]\.\d mm.*level the table"):
        fit_placement(write_survey(rows))


def test_scale_is_fitted_only_to_points_that_span_the_area(tmp_path, write_survey):
    points_mm = 25 + (POINTS_MM - 25) * 0.16
    fields = run_fit(write_survey(measure_points(points_mm, NOMINAL_TABLE, 0.4)))
    assert (fields["scale"], fields["skew_deg"]) == ([1, 1], 0)
    assert "survey_points" not in fields

    survey = write_survey(measure_points(points_mm))
    with pytest.raises(InputError, match="span too little"):
        fit_placement(survey)
    save_testbed(create_testbed(tables=[{"area_mm": (200, 200)}]), tmp_path / "small.toml")
    small = run_fit(survey, tmp_path / "small.toml")
    assert small["scale"] == pytest.approx(TRUE_TABLE.scale, abs=1e-3)
