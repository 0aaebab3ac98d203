"""Atomic file writes, inter-process file locks, and checks of an output path."""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from acquisition.errors import InputError

_RESERVE_BYTES = 16 << 20  # Left free, for the provenance and the file system's metadata.


@contextmanager
def create_atomically(
    path: Path, temporary_name: str = "", overwrite: bool = False
) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success.

    The caller syncs the contents. On an exception the temporary path is removed. A caller that
    holds a lock can give a fixed `temporary_name`, to reclaim what a killed process left.
    Without `overwrite`, Windows refuses an existing `path`; elsewhere the caller must check it.
    """
    temporary = path.with_name(f".{temporary_name or uuid.uuid4().hex}.partial")
    try:
        _remove_path(temporary)
        yield temporary
        (temporary.replace if overwrite else temporary.rename)(path)
    finally:
        _remove_path(temporary)
    sync_directory(path.parent)


def write_atomically(path: Path, data: bytes) -> None:
    """Create or replace `path`, so that it holds either its old content or all of `data`.

    The data is on disk on return. A symbolic link is followed, and a replaced file keeps its
    permissions. An OSError names `path`, and leaves no temporary file.
    """
    target = path.resolve()
    try:
        with create_atomically(target, overwrite=True) as temporary, temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync_directory(directory: Path) -> None:
    """Put the directory's entries on disk, so that a creation or a rename in it is durable."""
    if sys.platform == "win32":  # os.open() cannot open a directory there.
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def lock_exclusively(lock_path: Path, activity: str, **options: Any) -> Iterator[None]:
    """Hold a lock file, or raise InputError that another process is doing `activity`."""
    import filelock  # Its import of asyncio would slow every command that only reads.

    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(lock_path, blocking=False, **options))
        except filelock.Timeout:
            raise InputError(f"Another process is {activity}. Wait for it, or stop it.") from None
        yield


def check_destination(path: Path, required_bytes: int) -> None:
    """Raise InputError if `path` exists, or its directory is read-only or lacks the space."""
    if os.path.lexists(path):
        raise InputError(
            f"{path} exists, and is never overwritten. Choose another name with --out."
        )
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write in {directory}. Choose another directory with --out.")
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes + _RESERVE_BYTES:
        raise InputError(
            f"{path} needs {(required_bytes + _RESERVE_BYTES) / 1e9:,.2f} GB of disk, and "
            f"{free_bytes / 1e9:,.2f} GB are free. Free some, or choose another disk with --out."
        )


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
