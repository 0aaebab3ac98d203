"""Base station dumps: concatenated feed payloads, one for each frame, with no header or labels."""

import re
from pathlib import Path

import numpy as np

from acquisition.dataset.layout import check_sample_count
from acquisition.dataset.source import SampleSource, compute_correlation, find_preset_in_name
from acquisition.errors import InputError
from acquisition.testbed import Testbed
from acquisition.utils.arrays import ComplexArray, IndexArray
from drivers.station.feed import Codec
from drivers.station.limits import MAX_USERS

# The numbers of antennas and of layers (users), as in ula_n64_l1_s11.bin.
_FRAME_SHAPE_PATTERN = re.compile(r"n(\d+)_l(\d+)")
# KU Leuven's users correlate at 0.93 or more with themselves 10 mm away, and at 0.3 with another.
_SAME_USER_CORRELATION, _OTHER_USER_CORRELATION = 0.9, 0.6


def read_dump(path: Path, testbed: Testbed | None, users: int | None) -> SampleSource:
    """Rows are ordered by frame and user. `users` defaults to the count in the name, or else 1."""
    if not (source_testbed := testbed or find_preset_in_name(path)):
        raise InputError(
            f"{path} is not a dataset, and a dump does not state its format or its frequencies. "
            "Specify --testbed: a testbed file, or ura, ula or dis for KU Leuven's data."
        )
    _, antenna_count, subcarrier_count = source_testbed.frame_shape
    name_match = _FRAME_SHAPE_PATTERN.search(path.name)
    is_user_count_known = bool(users or name_match)
    users = users or (int(name_match[2]) if name_match else 1)
    if not 1 <= users <= MAX_USERS:
        raise InputError(f"--users must be from 1 to {MAX_USERS} for a dump, not {users}.")
    if name_match and int(name_match[1]) != antenna_count:
        raise InputError(
            f"The name {path.name} states {name_match[1]} antennas, and the testbed has "
            f"{antenna_count}. Specify its testbed with --testbed."
        )
    codec = Codec(source_testbed.station.format, (users, antenna_count, subcarrier_count))
    frame_count, remainder_bytes = divmod(path.stat().st_size, 2 * codec.value_count)
    if remainder_bytes or not frame_count:
        raise InputError(
            f"{path} is neither a dataset nor a whole number of frames of {users} x "
            f"{antenna_count} x {subcarrier_count} ({2 * codec.value_count:,} bytes each). Check "
            "--users and --testbed, and that the file is not truncated."
        )
    check_sample_count(frame_count * users)
    payloads = np.memmap(path, np.uint8, "r", shape=(frame_count, 2 * codec.value_count))

    def read_csi(rows: IndexArray) -> ComplexArray:
        frames, frame_indices = np.unique(rows // users, return_inverse=True)
        csi = codec.decode_many(payloads[frames]).reshape(-1, antenna_count, subcarrier_count)
        return csi if len(rows) == len(csi) else csi[frame_indices * users + rows % users]

    if not is_user_count_known:
        _check_single_user(path, read_csi(np.arange(min(frame_count, 4 * MAX_USERS))))
    return SampleSource(
        path=path,
        format="dump",
        antenna_position_mm=np.array(source_testbed.antennas_mm),
        subcarrier_hz=source_testbed.subcarrier_hz,
        position_mm=np.full((frame_count * users, 3), np.nan),
        user=np.tile(np.arange(users), frame_count),
        valid=np.ones(frame_count * users, bool),
        read_csi=read_csi,
        calibration=np.ones((1, 1, antenna_count), np.complex64),
        epoch=np.zeros(frame_count * users, np.int16),
        source_index=np.repeat(np.arange(frame_count), users),
    )


def _check_single_user(path: Path, csi: ComplexArray) -> None:
    """Raise InputError if the correlation of successive samples shows interleaved users."""
    lags = range(1, min(len(csi) // 2, MAX_USERS) + 1)
    correlations = [np.median(compute_correlation(csi[:-lag], csi[lag:])) for lag in lags]
    for lag, correlation in zip(lags, correlations, strict=True):
        if correlation > _SAME_USER_CORRELATION and correlations[0] < _OTHER_USER_CORRELATION:
            raise InputError(
                f"The CSI in {path} alternates between {lag} users, and its name gives no count. "
                f"Import it with --users {lag}."
            )
