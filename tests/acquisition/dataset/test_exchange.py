"""Import, export and replay."""

import numpy as np
import pytest

from acquisition.dataset import open_writer
from acquisition.dataset.exchange import export_dataset, import_dataset
from acquisition.errors import InputError
from acquisition.plan import plan_scan
from acquisition.scan import resume, scan
from acquisition.testbed import create_preset
from drivers.station.feed import Codec, FeedFormat
from tests.support import SHARED_DATA, needs_data

MOTOR_STEP_MM = 1 / 57.143
CSI = np.random.default_rng(0).integers(-300, 300, (6, 64, 100, 2)) @ [1 / 256, 1j / 256]
LABELS = np.array([[x, y, 400] for x in (-1437, 200) for y in (1155, 1160, 1165)])


def write_published_directory(directory, samples="samples", present=range(6), **arrays):
    (directory / samples).mkdir(parents=True)
    for index in present:
        np.save(directory / samples / f"channel_measurement_{index:06d}.npy", CSI[index])
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)
    return directory


def test_a_partial_download_keeps_each_sample_with_its_own_label(tmp_path):
    directory = write_published_directory(
        tmp_path / "DIS_lab_LoS", present=[0, 1, 4, 5], user_positions=LABELS
    )
    last = directory / "samples" / "channel_measurement_000005.npy"
    last.write_bytes(last.read_bytes()[:5000])

    dataset = import_dataset(directory, tmp_path / "a.h5")

    assert dataset.valid.tolist() == dataset.audited.tolist() == [True, True, True, False]
    assert np.array_equal(dataset.csi[:3], CSI[[0, 1, 4]])
    assert np.array_equal(dataset.position_mm[:3], LABELS[[0, 1, 4]])
    assert dataset.user.tolist() == [0, 0, 1, 1]
    assert np.array_equal(dataset.antenna_position_mm, create_preset("dis").antennas_mm)


def test_the_first_release_imports_with_shared_labels_and_bad_channels(tmp_path):
    directory = write_published_directory(
        tmp_path / "boardroom", "CSI_samples", bad_channels=[1, 70_000]
    )
    np.save(tmp_path / "labels.npy", LABELS[:, :2] - (25, 55))

    dataset = import_dataset(directory, tmp_path / "a.h5", testbed="ura")
    replayed = scan(plan_scan("ura", replay=dataset.path), tmp_path / "b.h5")

    assert dataset.valid.tolist() == [True, False, True, True, True, True]
    assert dataset.position_mm[0].tolist() == [-1462, 1100, 400]
    assert np.array_equal(replayed.csi, CSI[[0, 3, 2, 4, 5]])
    assert np.allclose(replayed.position_mm, dataset.position_mm[[0, 3, 2, 4, 5]], 0, MOTOR_STEP_MM)
    assert replayed.provenance["replay"] == "a.h5"
    with pytest.raises(InputError, match="no sample of user 0"):
        plan_scan("ura", replay=dataset.path, grid_mm=5, area_mm=10)


def test_labels_that_do_not_cover_the_samples_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no position for sample 5"):
        import_dataset(
            write_published_directory(tmp_path / "URA", user_positions=LABELS[:5]),
            tmp_path / "a.h5",
        )


def test_an_export_is_sorted_by_user_and_round_trips(tmp_path):
    scanned = scan(plan_scan("ula", area_mm=5, tables=[1, 3]), tmp_path / "a.h5")
    order = [0, 2, 4, 6, 1, 3, 5, 7]

    assert export_dataset(scanned.path, tmp_path / "out") == 8
    reimported = import_dataset(tmp_path / "out", tmp_path / "b.h5")

    sample = np.load(tmp_path / "out/samples/channel_measurement_000004.npy")
    assert np.array_equal(sample, scanned.csi[1])
    assert np.array_equal(reimported.csi, scanned.csi[order])
    assert np.array_equal(reimported.position_mm, scanned.position_mm[order])
    assert np.array_equal(reimported.user, scanned.user[order])
    assert reimported.simulated
    with pytest.raises(InputError, match="never overwritten"):
        export_dataset(scanned.path, tmp_path / "out")


def test_a_dump_has_no_labels_and_replays_one_frame_for_each_move(tmp_path):
    codec = Codec(FeedFormat(), (2, 64, 100))
    payloads = [codec.encode(pair) for pair in CSI.reshape(3, 2, 64, 100)]
    (dump := tmp_path / "ura_n64_l2_s4.bin").write_bytes(b"".join([*payloads, bytes(51_200)]))

    dataset = import_dataset(dump, tmp_path / "a.h5")
    replayed = scan(plan_scan("ura", replay=dataset.path), tmp_path / "b.h5")
    with open_writer(replayed.path) as writer:
        writer.invalidate_rows(np.arange(2, 6))

    assert dataset.valid.tolist() == [True] * 6 + [False] * 2
    assert not dataset.labelled.any()
    resumed = resume(replayed.path)
    assert np.array_equal(resumed.csi, CSI)
    assert resumed.valid.all() and resumed.audited.all() and not resumed.labelled.any()
    with pytest.raises(InputError, match="whole number of frames"):
        import_dataset(dump, tmp_path / "c.h5", users=3)


@needs_data
@pytest.mark.parametrize("topology", ["URA", "ULA", "DIS"])
def test_measured_samples_round_trip_bit_for_bit(tmp_path, topology):
    directory = SHARED_DATA / "measured" / f"{topology}_lab_LoS"
    samples = np.array([np.load(path) for path in sorted((directory / "samples").iterdir())])

    imported = import_dataset(directory, tmp_path / "a.h5")
    replayed = scan(plan_scan("ura", replay=imported.path), tmp_path / "b.h5")

    assert np.array_equal(imported.csi, samples)
    assert replayed.csi.tobytes() == imported.csi.tobytes()
    assert np.allclose(
        replayed.position_mm, np.load(directory / "user_positions.npy"), 0, MOTOR_STEP_MM
    )
    assert np.array_equal(replayed.antenna_position_mm, imported.antenna_position_mm)


@needs_data
def test_the_measured_dump_equals_the_published_ula_samples(tmp_path):
    dump = import_dataset(SHARED_DATA / "measured/ula_n64_l1_s11.bin", tmp_path / "a.h5")
    directory = import_dataset(SHARED_DATA / "measured/ULA_lab_LoS", tmp_path / "b.h5")

    assert dump.csi.tobytes() == directory.csi.tobytes()
