"""Pages, figures and CSV files are written atomically, and never replace an unrelated file."""

import base64
import resource
from contextlib import contextmanager

import numpy as np
import pytest

from acquisition.errors import InputError
from acquisition.pages.report import report
from acquisition.utils.csv_io import write_columns
from positioning.evaluation import evaluate
from positioning.report import save_report
from positioning.study.run import study
from tests.support import create_testbed, simulate_random_samples, store_dataset


def format_old_page(title, body=""):
    """Return a page that begins as those of release 0.1.0 do."""
    prefix = '<!doctype html><html lang="en"><meta name="generator" content="mamimo-testbed">'
    return f"{prefix}<title>{title}</title>{body}</html>"


@contextmanager
def limit_file_size(byte_count):
    """Make larger writes fail with an OSError, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return store_dataset(
        tmp_path_factory.mktemp("data") / "a.h5",
        create_testbed(),
        *simulate_random_samples(create_testbed(), 1, 100),
    )


@pytest.fixture(scope="module")
def evaluation(dataset):
    x_mm, y_mm, _ = (dataset.position_mm + np.c_[1:5]).T
    path = dataset.path.with_suffix(".csv")
    write_columns(path, {"sample": np.arange(4), "x_mm": x_mm, "y_mm": y_mm}, "x")
    return evaluate(path, dataset.path)


def test_report_on_a_full_disk_fails_and_keeps_the_old_page(tmp_path, dataset):
    (path := tmp_path / "a.html").write_text(format_old_page("Old"))
    expected = read_files(tmp_path)

    with pytest.raises(OSError, match=r"a\.html"), limit_file_size(50_000):
        report(dataset.path, path)
    assert read_files(tmp_path) == expected


def test_csv_file_on_a_full_disk_is_absent(tmp_path):
    with pytest.raises(OSError, match="too large"), limit_file_size(50_000):
        write_columns(tmp_path / "a.csv", {"sample": np.arange(20_000)}, "x")
    assert not read_files(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cdf.png", "unrelated"),
        ("error_map.png", ""),
        ("report.html", format_old_page("Study: other")),
    ],
    ids=["cdf", "error_map", "page"],
)
def test_evaluation_keeps_foreign_files(tmp_path, evaluation, name, content):
    (tmp_path / name).write_text(content, "utf-8")

    with pytest.raises(InputError, match=f"{name} exists"):
        save_report(evaluation, "Title", tmp_path)
    assert read_files(tmp_path) == {name: content.encode()}


def test_evaluation_report_escapes_its_title(tmp_path, evaluation):
    html = save_report(evaluation, "<b> & é", tmp_path).read_text("utf-8")

    assert "<h1>&lt;b&gt; &amp; é</h1>" in html
    assert "<b>" not in html


def test_evaluation_replaces_only_generated_figures(tmp_path, evaluation):
    image = f'<img src="data:image/png;base64,{base64.b64encode(b"older version").decode()}">'
    (tmp_path / "report.html").write_text(format_old_page("Old", f"<h2>Errors</h2>{image}"))
    (tmp_path / "cdf.png").write_bytes(b"older version")

    save_report(evaluation, "First", tmp_path).unlink()
    assert "Second" in save_report(evaluation, "Second", tmp_path).read_text("utf-8")
    assert (tmp_path / "cdf.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "error_map.png").write_bytes(b"unrelated")
    expected = read_files(tmp_path)
    with pytest.raises(InputError, match=r"error_map\.png exists"):
        save_report(evaluation, "Third", tmp_path)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("study.json", '{"notes": 1}'),
        ("study.json", "[1]"),
        ("lettering.png", "unrelated"),
        ("report.html", format_old_page("An evaluation")),
    ],
    ids=["object", "list", "figure", "page"],
)
def test_study_refuses_foreign_files_before_it_trains(tmp_path, dataset, name, content):
    (tmp_path / "models").mkdir()
    (tmp_path / name).write_text(content, "utf-8")

    with pytest.raises(InputError, match=f"{name} exists"):
        study([dataset.path], tmp_path)
