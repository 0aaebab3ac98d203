"""An export or a replay keeps its source's calibration and frequencies, and drops corrupt rows."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

from acquisition.dataset import Dataset, DatasetSpec, SampleBatch, open_writer
from acquisition.dataset.exchange import export_dataset, import_dataset, open_source
from acquisition.errors import InputError
from acquisition.plan import plan_scan
from acquisition.scan import resume, scan
from acquisition.testbed import create_preset
from drivers.station.feed import Codec, FeedFormat
from tests.support import create_testbed, run_acquire, store_dataset

RNG = np.random.default_rng(0)
CSI = (RNG.integers(-30, 30, (8, 64, 100, 2)) @ [1 / 256, 1j / 256]).astype(np.complex64)
LABELS_MM = np.array([[x, y, 400.0] for y in range(2800, 2820, 5) for x in (-1400, 200)])
USER_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
SPEC = DatasetSpec(
    np.array(create_preset("ura").antennas_mm),
    create_preset("ura").subcarrier_hz,
    False,
    {},
    {"user": [2, 3] * 4},
)


def write_dataset(path, spec, epochs=(0,) * 8):
    with open_writer(path, spec) as writer:
        for row, epoch in enumerate(epochs):
            rows = np.array([row])
            writer.add_samples(
                SampleBatch(rows, CSI[rows], LABELS_MM[rows], epoch=epoch, audited=True)
            )
    return Dataset(path)


def write_restarted_dataset(directory, unusable_antennas=()):
    """The antennas are unusable from epoch 2 on, and the latest epoch has no rows."""
    calibration = np.zeros((16, 4, 64), np.complex64)
    calibration[0], calibration[1:4] = 1, np.exp(2j * np.pi * RNG.random((3, 4, 64)))
    calibration[2:, :, list(unusable_antennas)] = 0
    columns = {**SPEC.columns, "calibration": calibration, "reference_csi": CSI[:2]}
    spec = replace(SPEC, columns=columns)
    return write_dataset(directory / "source.h5", spec, [0, 0, 2, 0, 1, 1, 2, 2])


def test_a_replay_calibrates_like_its_source_also_after_a_resume(tmp_path):
    restarted = write_restarted_dataset(tmp_path)
    copy = scan(plan_scan("ura", replay=restarted.path), tmp_path / "copy.h5")
    with open_writer(copy.path) as writer:
        writer.invalidate_rows(np.arange(4, 8))

    for dataset in (copy, resume(copy.path)):
        assert dataset.usable.all() and dataset.csi.tobytes() == CSI.tobytes()
        assert np.array_equal(dataset.channels(np.arange(8)), restarted.channels(np.arange(8)))
        assert np.array_equal(dataset.calibration[dataset.last_epoch], restarted.calibration[3])
        assert np.array_equal(dataset.column("reference_csi"), CSI[:2])


def test_a_replay_of_one_table_takes_its_epochs_and_reference(tmp_path):
    restarted = write_restarted_dataset(tmp_path, [5, 6])
    replay = plan_scan("ura", replay=restarted.path, tables=[3]).replay

    assert replay.epoch.tolist() == [0, 0, 1, 2]
    assert np.array_equal(replay.calibration, restarted.calibration[:4])
    assert np.array_equal(replay.reference_csi, CSI[1:2])


def test_an_export_keeps_unusable_antennas_and_the_latest_correction(tmp_path):
    restarted = write_restarted_dataset(tmp_path, [5, 6])
    export_dataset(restarted.path, tmp_path / "out")
    (tmp_path / "out" / "samples" / "channel_measurement_000000.npy").unlink()
    source_rows, rows = np.array(USER_ORDER[1:]), np.arange(7)

    imported = import_dataset(tmp_path / "out", tmp_path / "imported.h5")

    assert imported.channels(rows).tobytes() == restarted.channels(source_rows).tobytes()
    assert np.array_equal(
        imported.get_corrections(rows) == 0, restarted.get_corrections(source_rows) == 0
    )
    assert np.array_equal(imported.calibration[imported.last_epoch], restarted.calibration[3])


def test_rows_that_fail_their_checksum_are_neither_exported_nor_replayed(tmp_path, caplog):
    path = write_dataset(tmp_path / "a.h5", SPEC).path
    with h5py.File(path, "r+") as file:
        file["csi"][2:4, 7] = 0

    assert export_dataset(path, tmp_path / "out") == 6
    assert "2 samples" in caplog.text
    exported = import_dataset(tmp_path / "out", tmp_path / "b.h5")
    assert np.array_equal(exported.csi, CSI[[0, 4, 6, 1, 5, 7]])
    assert np.flatnonzero(~open_source(path).valid).tolist() == [2, 3]
    targets_mm = plan_scan("ura", replay=path).route.target_mm
    assert np.array_equal(targets_mm, np.delete(LABELS_MM, [2, 3], axis=0)[:, :2])


def test_a_replay_of_a_dump_has_no_labels(tmp_path):
    payloads = [Codec(FeedFormat(), (1, 64, 100)).encode(csi) for csi in CSI[:3, None]]
    (dump := tmp_path / "capture.bin").write_bytes(bytes(25_600).join(payloads))

    result = run_acquire("scan", "--replay", dump, "--testbed", "ula", "--out", tmp_path / "a.h5")
    dataset = Dataset(tmp_path / "a.h5")

    assert result.returncode == 0 and "resume" not in result.stdout
    assert dataset.valid.all() and np.isnan(dataset.column("position_mm")).all()
    assert np.array_equal(dataset.csi, CSI[:3])
    assert "resumed" not in [event["kind"] for event in resume(dataset.path).events()]
    with pytest.raises(InputError, match="no labelled"):
        export_dataset(dataset.path, tmp_path / "out")


def test_a_replay_keeps_uneven_subcarriers_and_unknown_antennas(tmp_path):
    subcarrier_hz = np.fft.ifftshift(5.2e9 + 312.5e3 * np.r_[-52:-2, 3:53])
    spec = replace(SPEC, subcarrier_hz=subcarrier_hz, antenna_position_mm=np.full((64, 3), np.nan))
    source = write_dataset(tmp_path / "a.h5", spec)

    copy = scan(plan_scan(replay=source.path), tmp_path / "b.h5")

    assert np.array_equal(copy.subcarrier_hz, subcarrier_hz)
    assert np.isnan(copy.antenna_position_mm).all()


def test_a_replay_of_labels_at_several_heights_is_rejected(tmp_path):
    labels_mm = LABELS_MM.copy()
    labels_mm[4, 2] = 430

    with pytest.raises(InputError, match="heights from 400 to 430 mm"):
        plan_scan(
            "ura", replay=store_dataset(tmp_path / "a.h5", create_testbed(), CSI, labels_mm).path
        )


def test_a_replay_that_would_round_a_later_sample_is_rejected(tmp_path):
    export_dataset(write_restarted_dataset(tmp_path).path, tmp_path / "out")

    with pytest.raises(InputError, match="cannot carry the values"):
        plan_scan("ura", replay=tmp_path / "out")
