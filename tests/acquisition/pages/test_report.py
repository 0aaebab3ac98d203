import subprocess
import time

import numpy as np
import pytest
from playwright.sync_api import expect

from acquisition.dataset import Dataset
from acquisition.errors import InputError
from acquisition.pages.report import report
from acquisition.simulation import simulate
from tests.serving import needs_browser, open_browser
from tests.support import (
    build_command,
    create_testbed,
    run_acquire,
    simulate_random_samples,
    store_dataset,
)

MARKUP = "<script>throw 1</script> $x^$ & é"


@needs_browser
def test_report_escapes_markup_and_does_not_disturb_a_running_scan(tmp_path):
    out = tmp_path / "scan.h5"
    with simulate(
        create_testbed().model_copy(update={"name": MARKUP}), "--fault=restart@70"
    ) as file:
        arguments = build_command(
            "acquire", "scan", "--area", "150mm", "--testbed", file, "--out", out
        )
        with subprocess.Popen(arguments) as scan:
            while scan.poll() is None and not (out.exists() and Dataset(out).epoch.any()):
                time.sleep(0.05)
            path = report(out)

    assert scan.returncode == 0
    with open_browser(path.as_uri()) as page:
        expect(page.locator("section").first).to_contain_text(MARKUP)
        expect(page.locator("section").first).to_contain_text("To measure the remaining samples")
        expect(page.locator("table")).to_contain_text("The base station restarted")
        assert page.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 8


def test_report_of_unlabelled_dataset_lists_a_dead_antenna(tmp_path):
    csi, position_mm = simulate_random_samples(create_testbed(), 3, 100)
    csi[:, 9] = 0
    store_dataset(tmp_path / "walk.h5", create_testbed(), csi, position_mm * np.nan)

    assert run_acquire("report", tmp_path / "walk.h5").returncode == 0
    assert "No signal on: 9." in (tmp_path / "walk.html").read_text("utf-8")


def test_report_replaces_only_a_report(tmp_path):
    dataset = store_dataset(
        tmp_path / "a.h5", create_testbed(), *simulate_random_samples(create_testbed(), 1, 100)
    )
    first = report(dataset.path)

    assert report(dataset.path) == first
    with pytest.raises(InputError, match="is not a report"):
        report(dataset.path, dataset.path)
