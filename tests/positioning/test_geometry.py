"""The central subsets of an antenna array."""

import numpy as np
import pytest

from acquisition.errors import InputError
from acquisition.testbed import create_preset
from positioning.geometry import select_central_antennas


def list_grid_indices(rows, columns):
    return [8 * row + column for row in rows for column in columns]


@pytest.mark.parametrize(
    ("topology", "expected"),
    [
        ("ula", range(28, 36)),
        ("ula", range(16, 48)),
        ("dis", list_grid_indices(range(8), [3])),
        ("dis", list_grid_indices(range(8), [3, 4])),
        ("dis", list_grid_indices(range(8), range(2, 6))),
        ("ura", list_grid_indices([3, 4], range(2, 6))),
        ("ura", list_grid_indices(range(2, 6), range(2, 6))),
        ("ura", sorted(set(list_grid_indices(range(1, 7), range(1, 7))) - {9, 14, 49, 54})),
    ],
)
def test_central_antennas_match_the_subsets_of_table_one(topology, expected):
    assert select_central_antennas(
        np.array(create_preset(topology).antennas_mm), len(expected)
    ) == list(expected)


def test_central_antennas_require_antenna_positions():
    with pytest.raises(InputError, match="--testbed"):
        select_central_antennas(np.full((64, 3), np.nan), 8)
