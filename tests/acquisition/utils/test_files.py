import errno
import os
import stat

import pytest

from acquisition.utils.files import write_atomically


def test_data_is_synced_before_the_rename_and_the_directory_after_it(tmp_path, monkeypatch):
    path, syncs = tmp_path / "file", []
    path.write_bytes(b"old")

    def record_sync(descriptor):
        status = os.fstat(descriptor)
        syncs.append(
            ("directory" if stat.S_ISDIR(status.st_mode) else status.st_size, path.read_bytes())
        )

    monkeypatch.setattr(os, "fsync", record_sync)
    write_atomically(path, b"newer")
    assert syncs == [(5, b"old"), ("directory", b"newer")]


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path, monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(OSError, match="No space") as failure:
        write_atomically(path, b"new")
    assert failure.value.filename == str(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_replaced_file_keeps_its_links_and_permissions(tmp_path):
    (target := tmp_path / "target").write_bytes(b"old")
    target.chmod(0o640)
    (link := tmp_path / "link").symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
