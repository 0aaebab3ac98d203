"""The names that format 1 and export.json store. A failure here means a change of format."""

import json
from pathlib import Path
from typing import get_args

import h5py
import numpy as np
import pytest

from acquisition.dataset import Dataset, schema
from acquisition.dataset.exchange import export_dataset, import_dataset
from acquisition.plan import plan_scan
from acquisition.record import record
from acquisition.scan import resume, scan
from tests.support import create_testbed, draw_phases, simulate_random_samples, store_scan

RELEASED_SCAN = Path(__file__).parents[2] / "formats" / "1" / "scan.h5"


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("datasets")
    scanned = scan(plan_scan("ura", area_mm=5, users=1), directory / "scan.h5")
    export_dataset(scanned.path, directory / "export")
    return [
        Dataset(RELEASED_SCAN),
        resume(scanned.path),
        record(0.05, directory / "recording.h5", testbed="ura", users=1),
        import_dataset(directory / "export", directory / "import.h5"),
    ]


def test_the_schema_lists_exactly_the_stored_arrays_and_attributes(datasets):
    array_names = set()
    for dataset in datasets:
        with h5py.File(dataset.path) as file:
            array_names.update(file)
            assert set(file.attrs) == set(get_args(schema.AttributeName))

    assert array_names == set(get_args(schema.ArrayName))


def test_the_schema_lists_every_stored_provenance_key_and_event_field(datasets):
    kinds = [dataset.provenance["kind"] for dataset in datasets]

    assert kinds == ["scan", "scan", "recording", "import"] and set(kinds) == {*schema.DatasetKind}
    for dataset in datasets:
        assert dataset.provenance.keys() <= schema.Provenance.__optional_keys__
        for event in dataset.events():
            assert event["kind"] in set(schema.EventKind)
            assert event.keys() <= set(get_args(schema.EventField))


def test_export_json_has_fixed_keys(tmp_path):
    testbed = create_testbed(tables=[{}], station={"subcarriers": 4})
    states = [1, draw_phases(0, testbed) * (np.arange(64) != 5)]
    csi, position_mm = simulate_random_samples(testbed, 4, 100)
    dataset = store_scan(tmp_path / "a.h5", testbed, csi, position_mm, states, [0, 0, 1, 1])

    export_dataset(dataset.path, tmp_path / "export")
    metadata = json.loads((tmp_path / "export" / "export.json").read_text())

    assert list(metadata) == [
        *("simulated", "replay", "samples_of_user", "subcarrier_hz", "positions_crc32"),
        *("unusable_antennas", "latest_correction"),
    ]
    assert metadata["unusable_antennas"] == [{"antennas": [5], "sample_ranges": [[2, 4]]}]
