"""Inference of the labels' unit, order, user and height, which the published layout omits."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from acquisition.dataset.source import (
    compute_correlation,
    find_keyword_in_name,
    find_nonempty_samples,
)
from acquisition.errors import InputError
from acquisition.testbed import SPEED_OF_LIGHT_MM_S, Testbed
from acquisition.utils.arrays import ComplexArray, FloatArray, IndexArray
from acquisition.utils.units import MM_PER_UNIT

# A room in metres or centimetres stays below this range, and map coordinates exceed it.
_MIN_COORDINATE_MM, _MAX_COORDINATE_MM = 1e3, 1e6
_MIN_ANTENNA_PITCH_WAVELENGTHS = 0.1  # A pitch of half a wavelength in cm, read as mm, gives 0.05.
_TABLE_TOLERANCE_MM = 100  # The first release's labels are up to 60 mm outside the presets' areas.
_NOMADIC_USER_COUNT, _DENSE_SAMPLES_PER_USER = 4, 63_001
_MAX_NOMADIC_FRAMES = 500  # Third-party loaders read 240 for each scenario and user.
_MIN_STATIC_CORRELATION = 0.99  # KU Leuven's users keep 0.995 at rest, and 0.974 over 10 mm.


def convert_labels(directory: Path, labels: FloatArray, unit: str | None) -> FloatArray:
    """Return labels in millimetres. Without a `unit`, their range must be plausible in mm."""
    if unit:
        return np.asarray(labels * MM_PER_UNIT[unit]).round(9) if unit != "mm" else labels
    largest = np.abs(labels[np.isfinite(labels)]).max(initial=-np.inf)
    if 0 <= largest < _MIN_COORDINATE_MM or largest > _MAX_COORDINATE_MM:
        raise InputError(
            f"The largest coordinate of the labels in {directory} is {largest:g}, which is "
            "implausible in millimetres. State their unit: `acquire import --unit m`, cm or mm."
        )
    return labels


def convert_antennas(
    path: Path, positions: FloatArray, unit: str | None, carrier_hz: float
) -> FloatArray:
    """Return (antennas, 3) positions in mm. `unit` applies if their pitch is too small for mm."""
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    pitch = np.median(np.where(distances > 0, distances, np.inf).min(axis=1))
    if pitch >= _MIN_ANTENNA_PITCH_WAVELENGTHS * SPEED_OF_LIGHT_MM_S / carrier_hz:
        return positions
    if not unit:
        raise InputError(
            f"The antennas in {path} are {pitch:g} apart, which is implausible in millimetres. "
            "State their unit: `acquire import --unit m`, cm or mm."
        )
    return positions * MM_PER_UNIT[unit]


def select_labels(
    directory: Path,
    labels: FloatArray,
    indices: IndexArray,
    read_csi: Callable[[IndexArray], ComplexArray],
) -> FloatArray:
    dense_count = _NOMADIC_USER_COUNT * _DENSE_SAMPLES_PER_USER
    path, names = directory.resolve(), ("nomadic", "dense")
    name = find_keyword_in_name(path, names) or find_keyword_in_name(path.parent, names)
    if len(labels) == dense_count and _is_nomadic(directory, name, indices, read_csi):
        centres_mm = labels[_DENSE_SAMPLES_PER_USER // 2 :: _DENSE_SAMPLES_PER_USER]
        return centres_mm[indices // 1000 % 10]
    if len(labels) <= indices[-1]:
        raise InputError(
            f"{directory} has {len(labels):,} labels, which gives no position for sample "
            f"{indices[-1]}. Check that they belong to these samples."
        )
    if name == "nomadic" and len(labels) != dense_count and len(labels) != len(indices):
        raise InputError(
            f"{directory} is named as the nomadic dataset, which needs the dense dataset's "
            f"{dense_count:,} labels and not {len(labels):,}. Copy its user_positions.npy here."
        )
    return labels[indices]


def infer_users(position_mm: FloatArray, testbed: Testbed | None) -> IndexArray | None:
    """Return the table under each label, or None unless every label is on one of the tables."""
    if not testbed:
        return None
    labelled = np.isfinite(position_mm).all(axis=1)
    distances_mm = np.zeros((len(testbed.tables), len(position_mm)))
    distances_mm[:, labelled] = [
        table.compute_distance_outside_mm(position_mm[labelled, :2]) for table in testbed.tables
    ]
    if distances_mm.min(axis=0).max() > _TABLE_TOLERANCE_MM:
        return None
    return np.asarray(distances_mm.round(3).argmin(axis=0), np.int64)


def add_heights(directory: Path, position_mm: FloatArray, testbed: Testbed | None) -> FloatArray:
    """Return (samples, 3) positions. A missing z is the height of the testbed's table."""
    if position_mm.shape[1] == 3:
        return position_mm
    heights_mm = np.array([table.origin_mm[2] for table in testbed.tables] if testbed else [])
    tables = infer_users(position_mm, testbed)
    if tables is None and len(set(heights_mm)) != 1:
        raise InputError(
            f"The labels in {directory} have no height, and no table under them gives one. Add a "
            "third column, or specify their testbed with --testbed."
        )
    z_mm = np.full(len(position_mm), heights_mm[0]) if tables is None else heights_mm[tables]
    return np.column_stack([position_mm, z_mm])


def _is_nomadic(
    directory: Path,
    name: str | None,
    indices: IndexArray,
    read_csi: Callable[[IndexArray], ComplexArray],
) -> bool:
    """Return whether an index is scenario x 10,000 + user x 1,000 + frame, and not a dense row."""
    blocks, frames = np.divmod(indices, 1000)
    if name == "dense" or blocks.max() >= 100 or (blocks % 10).max() >= _NOMADIC_USER_COUNT:
        return False
    if name == "nomadic":
        return True
    if frames.max() >= _MAX_NOMADIC_FRAMES:
        return False
    if blocks.any():
        # Each of the nomadic dataset's recordings starts with frames 0 and 1.
        if np.count_nonzero(frames == 0) == np.count_nonzero(frames == 1) == len(set(blocks)) > 1:
            return True
    else:
        csi = read_csi(np.arange(min(len(indices), 10)))
        csi = csi[find_nonempty_samples(csi)]
        if (compute_correlation(csi[:1], csi) < _MIN_STATIC_CORRELATION).any():
            return False
    raise InputError(
        f"The samples {indices[0]} to {indices[-1]} in {directory} may be of KU Leuven's nomadic "
        "or dense dataset, whose labels differ. Add _nomadic or _dense to the directory's name."
    )
