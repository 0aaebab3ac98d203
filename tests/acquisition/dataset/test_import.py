"""An import takes labels, users, frequencies and units from its source or testbed, or fails."""

import json

import numpy as np
import pytest

from acquisition.dataset.exchange import export_dataset, import_dataset
from acquisition.errors import InputError
from acquisition.plan import plan_scan
from acquisition.plan.route import generate_grid_points
from acquisition.testbed import create_preset, save_testbed
from drivers.station.feed import Codec, FeedFormat
from tests.support import SHARED_DATA, create_testbed, needs_data, run_acquire, store_dataset

CSI = np.random.default_rng(0).integers(-300, 300, (16, 64, 100, 2)) @ [1 / 256, 1j / 256]
LABELS_MM = np.array([[-1437, 1155, 400], [-1437, 1160, 400], [200, 1155, 400]], float)
FOREIGN_LABELS_MM = np.array([[5000, 1000, 900], [6000, 2000, 900], [5000, 7000, 900]], float)
ANTENNAS_MM = np.array(create_preset("ura").antennas_mm)
AREA_CENTRES_MM = np.array([[x, y, 400] for y in (1780, 3404) for x in (-812, 732)])


def write_directory(directory, labels, indices=range(3), csi=CSI, **arrays):
    (directory / "samples").mkdir(parents=True)
    for index, sample in zip(indices, csi, strict=False):
        np.save(directory / "samples" / f"channel_measurement_{index:06d}.npy", sample)
    for name, array in {"user_positions": labels, **arrays}.items():
        np.save(directory / f"{name}.npy", array)
    return directory


@pytest.fixture(scope="module")
def dense_labels_mm():
    points_mm = np.concatenate(
        [generate_grid_points(table, 5, None) for table in create_preset("ula").tables]
    )
    return np.insert(points_mm, 2, 400, axis=1)


@pytest.mark.parametrize(("unit", "antenna_scale"), [("m", 1), ("m", 1000), ("cm", 10)])
def test_another_unit_is_rejected_or_converted_on_request(tmp_path, unit, antenna_scale):
    labels, antennas = LABELS_MM / {"m": 1000, "cm": 10}[unit], ANTENNAS_MM / antenna_scale
    directory = write_directory(tmp_path / "URA_lab_LoS", labels, antenna_positions=antennas)

    with pytest.raises(InputError, match="--unit"):
        import_dataset(directory, tmp_path / "a.h5")
    dataset = import_dataset(directory, tmp_path / "a.h5", unit=unit)

    assert np.array_equal(dataset.position_mm, LABELS_MM)
    assert np.allclose(dataset.antenna_position_mm, ANTENNAS_MM)
    assert dataset.user.tolist() == [0, 0, 1]


def test_the_command_takes_a_unit(tmp_path):
    directory = write_directory(tmp_path / "URA", LABELS_MM / 1000)

    result = run_acquire("import", directory, "--out", tmp_path / "a.h5", "--unit", "M")

    assert "x -1437.0 to -1437.0 mm, y 1155.0 to 1160.0 mm" in result.stdout
    with pytest.raises(InputError, match="--unit must be one of"):
        import_dataset(directory, tmp_path / "b.h5", unit="ft")


def test_an_export_is_in_millimetres_until_its_labels_change(tmp_path):
    source = store_dataset(tmp_path / "a.h5", create_testbed(), CSI[:3], LABELS_MM / 100)
    export_dataset(source.path, directory := tmp_path / "out")

    imported = import_dataset(directory, tmp_path / "b.h5")
    np.save(directory / "user_positions.npy", LABELS_MM / 1000)

    assert np.array_equal(imported.position_mm, source.position_mm)
    with pytest.raises(InputError, match="--unit"):
        import_dataset(directory, tmp_path / "c.h5")


@pytest.mark.parametrize(
    ("name", "indices"),
    [
        (
            "ULA_lab_LoS",
            [s * 10_000 + u * 1000 + f for s in (0, 5) for u in range(4) for f in (0, 1)],
        ),
        ("nomadic_dataset/ULA_lab_LoS", [7, 2100, 13_239]),
    ],
)
def test_nomadic_samples_get_their_users_centre(tmp_path, dense_labels_mm, name, indices):
    directory = write_directory(tmp_path / name, dense_labels_mm, indices)
    users = np.array(indices) // 1000 % 10

    dataset = import_dataset(directory, tmp_path / "a.h5")

    assert np.array_equal(dataset.position_mm, AREA_CENTRES_MM[users])
    assert np.array_equal(dataset.user, users)
    assert dataset.column("source_index").tolist() == indices


@pytest.mark.parametrize(
    ("indices", "csi"), [(range(4), CSI[0] + CSI / 50), ([7, 2100, 13_239], CSI)]
)
def test_ambiguous_sample_indices_require_a_directory_name(tmp_path, dense_labels_mm, indices, csi):
    directory = write_directory(tmp_path / "ULA", dense_labels_mm, indices, csi)

    with pytest.raises(InputError, match="Add _nomadic or _dense"):
        import_dataset(directory, tmp_path / "a.h5")
    dataset = import_dataset(directory.rename(tmp_path / "ULA_dense"), tmp_path / "a.h5")

    assert np.array_equal(dataset.position_mm, dense_labels_mm[indices])


@needs_data
@pytest.mark.parametrize("topology", ["URA", "ULA", "DIS"])
def test_the_first_dense_samples_are_not_nomadic(tmp_path, dense_labels_mm, topology):
    paths = sorted((SHARED_DATA / "measured" / f"{topology}_lab_LoS" / "samples").iterdir())
    directory = write_directory(tmp_path / topology, dense_labels_mm, csi=map(np.load, paths))

    dataset = import_dataset(directory, tmp_path / "a.h5")

    assert np.array_equal(dataset.position_mm, dense_labels_mm[:3])


@pytest.mark.parametrize("name", ["campaign", "our_ura"])
def test_a_foreign_directory_gets_no_default_frequencies_or_users(tmp_path, name):
    directory = write_directory(
        tmp_path / name, FOREIGN_LABELS_MM, antenna_positions=ANTENNAS_MM / 2
    )
    save_testbed(create_testbed(station={"carrier_hz": 3.5e9}), testbed := tmp_path / "lab.toml")

    with pytest.raises(InputError, match="--testbed"):
        import_dataset(directory, tmp_path / "a.h5")
    with pytest.raises(InputError, match="--testbed"):
        plan_scan(replay=directory)
    dataset = import_dataset(directory, tmp_path / "a.h5", testbed=testbed)

    assert dataset.subcarrier_hz.mean() == 3.5e9
    assert dataset.user.tolist() == [0, 0, 0]
    assert np.array_equal(dataset.position_mm, FOREIGN_LABELS_MM)


def test_labels_without_a_height_get_only_a_tables_height(tmp_path):
    directory = write_directory(tmp_path / "campaign", FOREIGN_LABELS_MM[:, :2])
    (directory / "export.json").write_text(json.dumps({"subcarrier_hz": [5e9] * 100}))
    tables = [{"origin_mm": (0, 0, 300)}, {"origin_mm": (2000, 0, 500)}]
    save_testbed(create_testbed(tables=tables), two_heights := tmp_path / "two.toml")
    save_testbed(create_testbed(tables=tables[:1]), one_height := tmp_path / "one.toml")

    for testbed in (None, two_heights):
        with pytest.raises(InputError, match="no height"):
            import_dataset(directory, tmp_path / "a.h5", testbed=testbed)
    dataset = import_dataset(directory, tmp_path / "a.h5", testbed=one_height)

    assert dataset.position_mm[:, 2].tolist() == [300] * 3


def test_a_dump_gets_no_default_frequencies_or_users(tmp_path):
    payload = Codec(FeedFormat(), (2, 64, 100)).encode(CSI[:2])
    (dump := tmp_path / "capture.bin").write_bytes(payload * 4)

    with pytest.raises(InputError, match="--testbed"):
        import_dataset(dump, tmp_path / "a.h5", users=2)
    with pytest.raises(InputError, match="--testbed"):
        plan_scan(replay=dump)
    with pytest.raises(InputError, match="--users 2"):
        import_dataset(dump, tmp_path / "a.h5", testbed="ula")
    dataset = import_dataset(dump, tmp_path / "a.h5", testbed="ula", users=2)

    assert dataset.user.tolist() == [0, 1] * 4


@pytest.mark.parametrize(
    "content",
    [
        b'{"simulated": true, "samples_of',
        b"",
        b"[]",
        b"\xff\xfe",
        b'{"subcarrier_hz": [2.61, null]}',
        b'{"samples_of_user": {"first": 3}}',
        b'{"samples_of_user": {"0": 4}}',
        b'{"unusable_antennas": [{"antennas": [64], "sample_ranges": [[0, 1]]}]}',
        b'{"latest_correction": [[[1, 0]]]}',
        b'{"latest_correction": [[[1, 0]], [[1, 0], [1, 0]]]}',
    ],
)
def test_a_corrupt_export_json_is_rejected(tmp_path, content):
    directory = write_directory(tmp_path / "URA", LABELS_MM)
    (directory / "export.json").write_bytes(content)

    with pytest.raises(InputError, match=r"export\.json is corrupt"):
        import_dataset(directory, tmp_path / "a.h5")


@pytest.mark.parametrize("labels", [LABELS_MM.astype(str), LABELS_MM * 1j, LABELS_MM[0], 5.0])
def test_labels_of_the_wrong_dtype_or_shape_are_rejected(tmp_path, labels):
    with pytest.raises(InputError, match=r"user_positions\.npy"):
        import_dataset(write_directory(tmp_path / "URA", labels), tmp_path / "a.h5")
