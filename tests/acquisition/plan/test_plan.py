import numpy as np
import pytest

from acquisition.errors import InputError
from acquisition.plan import plan_scan
from acquisition.plan.route import generate_grid_points
from acquisition.testbed import save_testbed
from acquisition.utils.units import parse_length_mm
from tests.support import create_testbed


@pytest.mark.parametrize("text", ["5mm", "5 mm", " 0.5cm", "5MM", "0,5 cm", ".005m", "5", "5000µm"])
def test_length_formats_are_parsed(text):
    assert parse_length_mm(text) == 5


@pytest.mark.parametrize("text", ["", "mm", "5 furlongs", "nan", "1,250mm", "5.5.5mm"])
def test_invalid_or_ambiguous_length_is_refused(text):
    with pytest.raises(InputError):
        parse_length_mm(text)


def test_plan_of_the_papers_scan():
    plan = plan_scan("ura", grid_mm=5, users=4)
    first = plan.route.get_targets_mm(0)

    assert (len(plan.route), plan.shape) == (63_001, (252_004, 64, 100))
    assert plan.disk_bytes == pytest.approx(12.9e9, rel=0.005)
    assert plan.duration_s() == pytest.approx(63_001 * 0.4, rel=0.01)
    assert first[[0, 1, 250, 251, -1]].tolist() == [
        *([-1437, 1155], [-1437, 1160], [-1437, 2405], [-1432, 2405], [-187, 2405])
    ]


def test_a_pitch_that_does_not_divide_the_area_stops_short():
    points = plan_scan("ura", grid_mm=7, area_mm=20, users=1).route.target_mm
    assert np.unique(points[:, 0]).tolist() == [-1437, -1430, -1423]
    assert len(plan_scan("ura", grid_mm=0.1, area_mm=0.3, users=1).route) == 16


def test_grid_is_independent_of_the_table_orientation():
    rotated = {"origin_mm": (-162, 2430, 400), "rotation_deg": 270, "mirrored": True}
    tables = (create_testbed(tables=[change]).tables[0] for change in ({}, rotated))

    assert np.allclose(*(generate_grid_points(table, 5, 20) for table in tables))


def test_random_points_are_new_each_time_and_independent_for_each_table():
    first, second = (plan_scan("ura", random=50) for _ in range(2))
    repeated = plan_scan("ura", random=50, seed=first.options["seed"])
    table_points_mm = [
        first.testbed.tables[t].to_table(first.route.get_targets_mm(t)) for t in (0, 1)
    ]

    assert np.array_equal(first.route.target_mm, repeated.route.target_mm)
    assert not np.isin(first.route.target_mm, second.route.target_mm).any()
    assert np.abs(table_points_mm[0] - table_points_mm[1]).min() > 0
    assert table_points_mm[0].min() >= 25
    assert table_points_mm[0].max() <= 1275


@pytest.mark.parametrize(
    "text",
    [
        "x_mm,y_mm\n-1000.5,1200\n200,1300\n-900,1250\n",
        "\ufeffX (mm);Y (mm)\r\n-1000,5;1200\r\n\r\n;\r\n200;1300\r\n-900;1250\r\n",
        "id,x,y\n# A remark, in words\n#1,-1000.5,1200\n#2,200,1300\n#3,-900,1250\n",
        "My route\n\nnote, y_cm, x_cm\na, 120, -100.05\nb, 130, 20\nc, 125, -90\n",
        'Table\tx\ty\n0\t"-1000,5"\t1.2 m\n1\t200\t1300\n0\t-900\t1250',
    ],
)
def test_points_as_spreadsheets_save_them(tmp_path, text):
    (path := tmp_path / "points.csv").write_bytes(text.encode())
    route = plan_scan("ura", points=path, frames=2).route

    assert route.stop.tolist() == [0, 0, 0, 0, 1, 1]
    assert route.user.tolist() == [0, 1, 0, 1, 0, 0]
    assert route.target_mm[[0, 1, 4]].tolist() == [[-1000.5, 1200], [200, 1300], [-900, 1250]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-1000,1200\n", "no header"),
        ("x,y\n", "no points"),
        ("x,y\n0,0\n", r"line 2: \(0, 0\) mm is beyond the travel"),
        ("x,y\n-1000,5,1200,5\n", "line 2 has more cells"),
        ('x,y,note\n-1000,1200,"5 inch\n-900,1250,\n', "line 2: .* quotes"),
        ("x,y\n#REF!,1200\n", "line 2, column x"),
        ("x,y\n-1000,\n", "line 2, column y"),
        ("x,y,table\n-1000,1200,1\n", "beyond the travel of table 1"),
    ],
)
def test_invalid_point_error_includes_the_line_number(tmp_path, text, message):
    (path := tmp_path / "points.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        plan_scan("ura", points=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"area_mm": 1400}, "beyond the 1250 x 1250 mm"),
        ({"grid_mm": 0}, "pitch"),
        ({"grid_mm": 0.1}, "20,000,000 at most"),
        ({"random": 10**12}, "20,000,000 at most"),
        ({"users": 5}, "--users"),
        ({"tables": [0, 4]}, "--tables"),
        ({"users": 1, "tables": [2, 3]}, "contradicts"),
        ({"frames": 0}, "--frames"),
        ({"rows_mm": 0}, "--rows must be"),
        ({"rows_mm": 9, "random": 3}, "--rows applies only"),
        ({"fly": True, "random": 3}, "--fly needs"),
        ({"fly": True, "frames": 2}, "--fly needs"),
        ({"fly": True, "area_mm": 0}, "--fly needs"),
        ({"grid_mm": 5, "random": 3}, "one of them"),
    ],
)
def test_impossible_plans_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        plan_scan("ura", **options)


@pytest.mark.parametrize(
    "row", ['x,y\n"-1,000.5","1,200.0"', "x;y\n-1.000,5;1.200,0", "x;y\n-1\xa0000,5;1 200"]
)
def test_points_with_thousands_separators(tmp_path, row):
    (path := tmp_path / "points é.csv").write_text(row, "utf-8")
    assert plan_scan("ura", points=path).route.target_mm.tolist() == [[-1000.5, 1200]]
    path.write_text("x;y\n-1000,5;1.200")
    with pytest.raises(InputError, match=r"ambiguous\. Write 1200 or 1,200"):
        plan_scan("ura", points=path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z_mm\n-1000,1200,400\n-900,1200,700\n", "line 3: z is 700 mm, .* z = 400 mm"),
        ("x,y,Height (m)\n-1000,1200,1.5\n", "height is 1500 mm"),
        ("x,y,z_mm,z_cm\n-1000,1200,700,40\n", "named twice"),
    ],
)
def test_points_at_another_height_are_refused(tmp_path, text, message):
    (path := tmp_path / "points.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        plan_scan("ura", points=path)


def test_a_points_height_selects_between_stacked_tables(tmp_path):
    stacked = create_testbed(tables=[{"origin_mm": (0, 0, 400)}, {"origin_mm": (0, 0, 900)}])
    save_testbed(stacked, testbed := tmp_path / "testbed.toml")
    (path := tmp_path / "points.csv").write_text("x,y,z_cm\n100,100,90\n200,200,40\n300,300,\n")

    route = plan_scan(testbed, points=path).route

    assert route.get_targets_mm(0).tolist() == [[200, 200], [300, 300]]
    assert route.get_targets_mm(1).tolist() == [[100, 100]]


def test_a_sparse_routes_duration_includes_its_revisits():
    dense, sparse = (plan_scan("ura", grid_mm=pitch, area_mm=40 * pitch) for pitch in (10, 11))

    assert 3 < sparse.duration_s() / dense.duration_s() < 4.5
