import errno
import io
import pickle
import shutil
import time
import zlib

import h5py
import numpy as np
import pytest

from acquisition.dataset import Dataset, DatasetSpec, SampleBatch, open_writer
from acquisition.dataset.storage import ArrayStorage
from acquisition.errors import InputError

SPEC = DatasetSpec(np.zeros((2, 3)), np.arange(3.0), True, {}, {"user": np.arange(6) % 2})
CSI = (np.arange(18).reshape(3, 2, 3) * (1 + 2j)).astype(np.complex64)
SAMPLES = SampleBatch(np.array([0, 1, 4]), CSI, np.ones((3, 3)), time_s=5.0, frame=9)


def test_plain_h5py_reads_samples_while_they_are_written(tmp_path):
    with open_writer(path := tmp_path / "a.h5", SPEC) as writer:
        writer.add_samples(SAMPLES)
        deadline = time.monotonic() + 10
        while not Dataset(path).valid.any() and time.monotonic() < deadline:
            time.sleep(0.05)
        with h5py.File(path) as file:
            assert file["valid"][:].tolist() == [True, True, False, False, True, False]
            assert np.array_equal(file["csi"][[0, 1, 4]], CSI)
            assert np.isnan(file["position_mm"][[2, 3, 5]]).all()
            assert file["checksum"][4] == zlib.crc32(CSI[2])
            assert file["frame"][4] == 9
            assert all(array.chunks is None for array in file.values())
            assert dict(file.attrs) == {"format_version": 1, "simulated": True}


def test_valid_is_set_after_the_data_sync_and_cleared_before_the_label(tmp_path, monkeypatch):
    operations = []
    with open_writer(tmp_path / "a.h5", SPEC) as writer:
        monkeypatch.setattr(writer, "_write_rows", lambda name, *_: operations.append(name))
        monkeypatch.setattr(ArrayStorage, "sync_data", lambda _: operations.append("sync"))
        writer.add_samples(SAMPLES)
        writer.invalidate_rows(SAMPLES.rows)

    assert operations.index("csi") < operations.index("sync") < operations.index("valid")
    assert operations[-5:-1] == ["valid", "sync", "position_mm", "sync"]


def test_a_sync_error_propagates_and_leaves_all_rows_invalid(tmp_path, monkeypatch):
    def fail_sync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ArrayStorage, "sync_data", fail_sync)
    path = tmp_path / "a.h5"
    with pytest.raises(OSError, match="No space"), open_writer(path, SPEC) as writer:
        writer.add_samples(SAMPLES)
    assert not Dataset(path).valid.any()


def test_a_second_writer_and_an_existing_destination_are_rejected(tmp_path):
    with (
        open_writer(path := tmp_path / "a.h5", SPEC),
        pytest.raises(InputError, match="Another process"),
        open_writer(path),
    ):
        pass
    with pytest.raises(InputError, match="never overwritten"), open_writer(path, SPEC):
        pass


def test_creation_replaces_a_stale_temporary_file_but_no_new_destination(tmp_path, monkeypatch):
    (stale := tmp_path / ".a.h5.partial").write_bytes(b"left by a killed process")
    path = tmp_path / "a.h5"
    monkeypatch.setattr("os.fsync", lambda _: path.write_bytes(b"created concurrently"))

    with pytest.raises(InputError, match="never overwritten"), open_writer(path, SPEC):
        pass
    assert path.read_bytes() == b"created concurrently" and not stale.exists()


def test_insufficient_disk_space_is_rejected_and_leaves_no_dataset(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))

    with pytest.raises(InputError, match="of disk"), open_writer(tmp_path / "a.h5", SPEC):
        pass
    assert not (tmp_path / "a.h5").exists()


def test_long_events_are_truncated_and_a_full_log_keeps_the_latest(tmp_path):
    with open_writer(path := tmp_path / "a.h5", SPEC) as writer:
        writer.log_event("first", "é" * 500)
        for stop in range(1100):
            writer.log_event("retake", stop=stop)
    events = Dataset(path).events()

    assert events[0]["detail"].startswith("éé")
    assert events[-1]["stop"] == 1099


def test_a_dataset_is_pickled_as_its_path(tmp_path):
    with open_writer(path := tmp_path / "a.h5", SPEC) as writer:
        writer.add_samples(SAMPLES)
    pickled = pickle.dumps(Dataset(path))

    assert len(pickled) < 400
    assert np.array_equal(pickle.loads(pickled).csi[4], CSI[2])


def test_invalid_files_raise_specific_errors(tmp_path):
    with open_writer(path := tmp_path / "a.h5", SPEC):
        pass
    (truncated := tmp_path / "cut.h5").write_bytes(path.read_bytes()[:-100])
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 2
    h5py.File(other := tmp_path / "other.h5", "w").close()

    for file, message in (
        (truncated, "copy it again"),
        (path, "Upgrade"),
        (other, "no format_version"),
        (tmp_path / "absent.h5", "no dataset file"),
    ):
        with pytest.raises(InputError, match=message):
            Dataset(file)


def test_a_readers_mandatory_lock_does_not_stop_the_writer(tmp_path, monkeypatch):
    """On Windows, write() fails with EACCES while any HDF5 reader has the file open."""

    class LockableFile(io.FileIO):
        locked = False

        def write(self, data):
            if self.locked:
                raise PermissionError(errno.EACCES, "Permission denied")
            return super().write(data)

    monkeypatch.setattr("acquisition.dataset.writer.FileIO", LockableFile)
    with open_writer(path := tmp_path / "a.h5", SPEC) as writer:
        LockableFile.locked = True
        writer.add_samples(SAMPLES)
        writer.mark_audited(SAMPLES.rows)
        LockableFile.locked = False
        writer.invalidate_rows(SAMPLES.rows[:1])
        LockableFile.locked = True
        writer.log_event("finished")
    dataset = Dataset(path)

    assert np.flatnonzero(dataset.usable).tolist() == [1, 4]
    assert np.array_equal(dataset.channels(np.array([1, 4])), CSI[1:])
    assert dataset.events()[0]["kind"] == "finished"


@pytest.mark.parametrize("locking", [None, True, False])
def test_a_dataset_opens_concurrently_with_any_h5py_handle(tmp_path, locking):
    with (
        open_writer(path := tmp_path / "a.h5", SPEC) as writer,
        h5py.File(path, locking=locking) as file,
    ):
        assert not file["valid"][:].any()
        writer.add_samples(SAMPLES)
        writer.commit_samples()

        assert Dataset(path).valid.sum() == 3


def repack_dataset(directory, chunked_name=None):
    """Return an empty dataset whose arrays were moved, as by h5repack with a user block."""
    with open_writer(directory / "a.h5", SPEC):
        pass
    path = directory / "repacked.h5"
    with h5py.File(directory / "a.h5") as source, h5py.File(path, "w", userblock_size=512) as copy:
        copy.attrs.update(source.attrs)
        for name in sorted(source, reverse=True):
            copy.create_dataset(name, data=source[name][()], chunks=name == chunked_name or None)
    return path


def test_a_repacked_dataset_is_written_at_its_new_offsets(tmp_path):
    with open_writer(path := repack_dataset(tmp_path)) as writer:
        writer.add_samples(SAMPLES)

    assert np.array_equal(Dataset(path).channels(SAMPLES.rows), CSI)
    with h5py.File(path) as file:
        assert np.array_equal(file["csi"][SAMPLES.rows], CSI)
        assert np.flatnonzero(file["valid"]).tolist() == [0, 1, 4]


@pytest.mark.parametrize("name", ["csi", "valid", "events"])
def test_a_chunked_array_is_rejected_before_any_write(tmp_path, name):
    original = (path := repack_dataset(tmp_path, name)).read_bytes()

    with pytest.raises(InputError, match=f"{name} is not contiguous.*h5repack"), open_writer(path):
        pass
    assert path.read_bytes() == original


@pytest.mark.parametrize(("rows", "error"), [([5, 6], IndexError), ([0], ValueError)])
def test_a_write_outside_its_array_is_rejected(tmp_path, rows, error):
    with open_writer(tmp_path / "a.h5", SPEC) as writer, pytest.raises(error, match="epoch"):
        writer.assign_epochs(np.array(rows), np.ones(2, np.int16))
