"""The paper's studies, on small simulated datasets."""

import json

import pytest

from acquisition.errors import InputError
from positioning.study.run import study
from tests.support import create_testbed, invoke_positioning, simulate_random_samples, store_dataset


def test_study_fills_both_tables_and_reuses_finished_models(tmp_path):
    for name in ("ula", "ura"):
        testbed = create_testbed(name, tables=[{}])
        store_dataset(tmp_path / f"{name}.h5", testbed, *simulate_random_samples(testbed, 300, 200))
    data, out = [tmp_path / "ula.h5", tmp_path / "ura.h5"], tmp_path / "study"
    study(data, out, antennas=[8], samples=[], epochs=1)
    first = out / "models" / "URA-8-antennas" / "model.json"
    trained_ns = first.stat().st_mtime_ns

    output = invoke_positioning(
        "study", *data, "--antennas=8", "--samples=50", "--epochs=1", "--out", out
    )

    entries = {entry["model"]: entry for entry in json.loads((out / "study.json").read_text())}
    assert first.stat().st_mtime_ns == trained_ns
    assert list(entries)[2:] == ["ULA-8-antennas-50-samples-from-URA", "ULA-8-antennas-50-samples"]
    assert {" ".join(entry) for entry in entries.values()} == {
        "model topology antennas training_samples start_from test"
    }
    assert {entry["test"]["samples"] for entry in entries.values()} == {15}
    assert f"{entries['URA-8-antennas']['test']['mean_mm']:.2f}" in output
    assert all(text in output for text in ("230.08", "SIMULATED", "other data"))
    assert {path.stem for path in out.glob("*.png")} == {
        *("cdf_topologies", "cdf_transfer", "lettering")
    }
    with pytest.raises(InputError, match="another --model, --epochs or --seed"):
        study(data, out, antennas=[8], epochs=3)
    with pytest.raises(InputError, match="--samples must be from 20 to the 255"):
        study(data, tmp_path / "other", samples=[1000])
