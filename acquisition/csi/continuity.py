"""Finding where the channel is discontinuous along a dense route, or between its rows.

No spatial frequency of the channel exceeds 1 / wavelength. Lost steps, a receiver's phase jump and
a change of the room each break that, between earlier and later samples. A discontinuity only
selects samples for the audit to measure again, so a false one costs time and no data.
"""

from dataclasses import dataclass

import numpy as np

from acquisition.utils.arrays import (
    EPSILON,
    BoolArray,
    ComplexArray,
    FloatArray,
    IndexArray,
    split_into_batches,
)

MAX_SPACING_WAVELENGTHS = (
    1 / 11
)  # Wavelengths. In simulation, a slip of 0.56 mm is found up to this pitch.
# Lattice offsets (along the row, across the rows).
_STENCIL = np.array([(a, b) for a in range(-3, 4) for b in range(-3, 4) if abs(a * b) <= 1])
_BANDWIDTH = 1.5  # Times the wavenumber; removing the common phase widens the spectrum.
_NUGGET = 1e-7  # Far below the noise, so that no part of a smooth channel leaks into a step.
# A fly scan's label errors alternate with the direction of its rows, which is no step.
_ALTERNATION = 1e-4
_MIN_OFFSET_MM = (0.33, 0.4)  # Along and across: above label errors, below a slip of 0.56 mm.
_MIN_DEVIATIONS, _MIN_POWER_RATIO = 5, 25  # Rarely exceeded in a simulated fault-free scan.
_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Discontinuities:
    """Scores for each sample, as multiples of the limit; 0 where the route allows no test.

    `along` is the step from the previous sample or, near the end of a row, from the previous row's
    sample alone. `across` is the step from the whole previous row, whose adjacent sample is
    `previous_row_sample`. `tested` marks where `along` was tested; `row_index` numbers the rows.
    """

    along: FloatArray
    across: FloatArray
    tested: BoolArray
    row_index: IndexArray
    previous_row_sample: IndexArray


def find_discontinuities(
    target_mm: FloatArray, position_mm: FloatArray, features: ComplexArray, wavelength_mm: float
) -> Discontinuities:
    """Test (samples, values) features, linear in CSI, in the order in which they were measured.

    `target_mm` and `position_mm` are (samples, 2) in the table's frame.
    """
    steps_mm = np.abs(np.diff(target_mm, axis=0)).T
    axes = np.argsort(-(steps_mm > 0.01).sum(axis=1))
    pitch_mm = np.array([np.median(s[s > 0.01]) if (s > 0.01).any() else 1e3 for s in steps_mm])
    cells = np.rint((target_mm - target_mm[0]) / pitch_mm).astype(np.int64)[:, axes]
    dense = pitch_mm[axes] <= MAX_SPACING_WAVELENGTHS * wavelength_mm
    stencil = _STENCIL[(dense | (_STENCIL == 0)).all(axis=1)]
    neighbours = _find_neighbours(cells, stencil)

    present, same_row = neighbours >= 0, stencil[:, 1] == 0
    later = neighbours >= np.arange(len(cells))[:, None]
    same_column, earlier = stencil[:, 0] == 0, present & ~later
    # A step needs two samples on each side of it, along one axis.
    in_row, in_column = (
        np.minimum((later & axis).sum(axis=1), (earlier & axis).sum(axis=1)) >= 2
        for axis in (same_row, same_column)
    )
    in_row &= (neighbours[:, same_row] == np.arange(len(cells))[:, None] - 1).any(axis=1)
    # Each of the two steps: the neighbours that it is fitted to, and those after it.
    used = np.stack([present & np.where(in_row[:, None], same_row, same_column), present], axis=1)
    after = np.stack([later, later | same_row], axis=1) & used
    testable = np.column_stack([in_row | in_column, in_column])
    scores, samples = np.zeros(testable.shape), np.flatnonzero(testable.any(axis=1))
    if len(samples):
        fits = []
        for batch in split_into_batches(samples, _BATCH_SIZE):
            offsets_mm = position_mm[neighbours[batch]] - position_mm[batch, None]
            offsets_mm *= present[batch, :, None]
            filters, precision = _design_filters(
                offsets_mm, used[batch], after[batch], wavelength_mm, stencil[:, 1]
            )
            power, score = _score_steps(filters, features[batch], features[neighbours[batch]])
            fits.append((power * precision, score))
        power, score = np.concatenate(fits, axis=1)
        limit = _MIN_POWER_RATIO * np.median(power[testable[samples]]) + EPSILON
        scores[samples] = np.maximum(score, np.sqrt(power / limit)) * testable[samples]
    previous = np.where(earlier & same_column, neighbours, 0).max(axis=1)
    return Discontinuities(scores[:, 0], scores[:, 1], testable[:, 0], cells[:, 1], previous)


def _find_neighbours(cells: IndexArray, stencil: IndexArray) -> IndexArray:
    """Return (samples, stencil) indices on a lattice; -1 where there is no sample."""
    strides = np.array([2**31, 1])
    keys = cells @ strides
    order, expected = keys.argsort(), keys[:, None] + stencil @ strides
    indices = order[keys[order].searchsorted(expected).clip(max=len(keys) - 1)]
    return np.where(keys[indices] == expected, indices, -1)


def _design_filters(
    offsets_mm: FloatArray,
    used: BoolArray,
    after: BoolArray,
    wavelength_mm: float,
    row_offsets: IndexArray,
) -> tuple[FloatArray, FloatArray]:
    """Return (samples, 4, neighbours) weights for two steps and a gradient, and their precision.

    The steps are generalised least-squares estimates under a sinc covariance.
    """
    points = offsets_mm @ np.array([1, 1j]) * (2 * _BANDWIDTH / wavelength_mm)
    covariance = np.sinc(np.abs(points[:, None] - points[..., None]))[:, None]
    covariance *= 1 + _ALTERNATION * (-1.0) ** (row_offsets[:, None] - row_offsets)
    covariance = covariance * (used[:, :, None] & used[..., None])
    covariance += _NUGGET * np.eye(used.shape[-1])
    weights = np.linalg.solve(covariance, after[..., None].astype(float))[..., 0]
    weights /= (weights * after).sum(axis=2, keepdims=True) + EPSILON
    gradient = np.linalg.solve(offsets_mm.mT @ offsets_mm + 1e-4 * np.eye(2), offsets_mm.mT)
    return np.concatenate([weights, gradient], axis=1), 1 / (np.vecdot(weights, weights) + EPSILON)


def _score_steps(
    filters: FloatArray, centre: ComplexArray, neighbours: ComplexArray
) -> tuple[FloatArray, FloatArray]:
    """Return each step's power, and the score of the position offset that explains it best.

    Both are (samples, 2), and invariant to each sample's common phase.
    """
    centre = centre[:, None]
    rotations = np.exp(1j * np.angle(np.vecdot(neighbours, centre)))
    filtered = (filters.astype(np.float32) * rotations[:, None]) @ neighbours
    filtered -= (np.vecdot(centre, filtered) / (np.vecdot(centre, centre) + EPSILON))[
        ..., None
    ] * centre
    real_parts = filtered.view(np.float32)
    gram = (real_parts @ real_parts.mT).astype(float)
    power, projections, normal_matrix = (
        gram.diagonal(0, 1, 2)[:, :2],
        gram[:, 2:, :2],
        gram[:, 2:, 2:],
    )
    normal_matrix += (1e-3 * np.trace(normal_matrix, 0, 1, 2) + EPSILON)[:, None, None] * np.eye(2)
    offset_mm = np.linalg.solve(normal_matrix, projections)
    explained = (offset_mm * projections).sum(axis=1).clip(0)
    deviations = np.sqrt(explained * real_parts.shape[-1] / (power - explained).clip(EPSILON))
    offset_score = np.linalg.norm(offset_mm, axis=1) / _MIN_OFFSET_MM
    return power, np.minimum(offset_score, deviations / _MIN_DEVIATIONS)
