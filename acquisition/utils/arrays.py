"""Array type aliases, and splitting arrays along their first axis."""

from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
ComplexArray = NDArray[np.complex64]
FloatArray = NDArray[np.floating[Any]]
IndexArray = NDArray[np.integer[Any]]

EPSILON = 1e-20  # Added to a denominator that may be 0. Far below any CSI power, and a float32.

_Scalar = TypeVar("_Scalar", bound=np.generic)


def split_into_batches(values: NDArray[_Scalar], batch_size: int) -> list[NDArray[_Scalar]]:
    """Return views of at most `batch_size` rows. An empty array gives one empty batch."""
    return [values[start : start + batch_size] for start in range(0, len(values) or 1, batch_size)]


def split_into_runs(indices: IndexArray) -> list[IndexArray]:
    """Return the runs of consecutive integers in `indices`."""
    bounds = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [indices[start:end] for start, end in pairwise(bounds)]  # Faster than np.split.
