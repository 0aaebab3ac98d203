"""Scale and skew in a table's coordinate transform and in its routes."""

import json
from pathlib import Path

import numpy as np
import pytest

from acquisition.dataset import Dataset
from acquisition.dataset.quality import describe_survey
from acquisition.plan.route import generate_grid_points, generate_random_points
from acquisition.scan.provenance import load_plan
from acquisition.testbed import Testbed, save_testbed
from tests.support import create_testbed


def create_table(**fields):
    return create_testbed(tables=[fields]).tables[0]


@pytest.mark.parametrize(("mirrored", "sign"), [(False, 1), (True, -1)])
def test_scale_and_skew_apply_in_the_table_frame(mirrored, sign):
    table = create_table(origin_mm=(0, 0, 0), scale=(1.01, 0.98), skew_deg=1, mirrored=mirrored)
    expected_mm = np.array([[1010, 0], [17.103, sign * 979.851]])

    assert table.to_room(1000 * np.eye(2)) == pytest.approx(expected_mm, abs=1e-3)
    assert table.to_table(expected_mm) == pytest.approx(1000 * np.eye(2), abs=1e-3)
    assert table.compute_distance_outside_mm(table.to_room([1375, 500])) == pytest.approx(101)


@pytest.mark.parametrize("side_mm", [None, 1250])
@pytest.mark.parametrize("rotation_deg", [0, 100, 225])
def test_full_area_routes_keep_the_true_pitch_and_the_controller_axes(rotation_deg, side_mm):
    table = create_table(scale=(0.983, 1.017), skew_deg=0.3, rotation_deg=rotation_deg)
    grid_mm = generate_grid_points(table, 5, side_mm)
    random_mm = generate_random_points(table, 2000, side_mm, np.random.default_rng(0))

    assert np.allclose(np.linalg.norm(np.diff(grid_mm, axis=0), axis=1), 5)
    assert np.abs(np.diff(table.to_table(grid_mm), axis=0)).min(axis=1).max() < 1e-9
    for points_mm in (grid_mm, random_mm):
        assert table.compute_distance_outside_mm(points_mm).max() < 1e-9
        assert np.ptp(table.to_table(points_mm), axis=0).min() > 1220


def test_the_geometry_is_described_as_nominal_or_surveyed():
    surveys = [(None, None), (3, None), (5, 0.123)]

    assert [describe_survey(*survey) for survey in surveys] == [
        "nominal, not surveyed",
        "surveyed at 3 points, residual unknown",
        "surveyed, residual 0.12 mm",
    ]


def test_a_dataset_without_the_geometry_keys_resumes_on_its_testbed_file(tmp_path):
    dataset = Dataset(Path(__file__).parents[2] / "formats" / "1" / "scan.h5")
    stored = dataset.provenance["testbed"]
    assert "skew_deg" not in json.dumps(stored)
    testbed = Testbed.model_validate(stored | {"power_loss_delay_s": 5})
    save_testbed(testbed, tmp_path / "testbed.toml")

    assert load_plan(dataset, tmp_path / "testbed.toml").testbed == testbed
