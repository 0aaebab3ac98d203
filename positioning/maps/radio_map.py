"""The radio map: predicts the taps at any covered position, and fits a position to taps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from acquisition.utils.arrays import EPSILON, ComplexArray, FloatArray, IndexArray

NODES_PER_WAVELENGTH = 5
_MAX_STEPS = 8
_SEARCH_RADIUS_NODES = 7  # On each side of a candidate position.
_CONVERGED_STEP_NODES = 0.03  # The error that remains after such a step is of second order.
_SPLINE_OFFSETS = np.arange(-1, 3)
# Columns: a cubic B-spline's four weights, then their derivatives. Rows: powers 0-3 of the offset.
_SPLINE_COEFFICIENTS = np.array(
    [
        [1, 4, 1, 0, -3, 0, 3, 0],
        [-3, 0, 3, 0, 6, -12, 6, 0],
        [3, -6, 3, 0, -3, 9, -9, 3],
        [-1, 3, -3, 1, 0, 0, 0, 0],
    ],
    np.float32,
) / np.float32(6)


@dataclass(frozen=True)
class PositionEstimate:
    """(samples, 2) positions, with their (samples,) uncalibrated standard errors and mismatches.

    `mismatch` is the fraction of a sample's power that the fit leaves unexplained. It is the
    out-of-distribution score.
    """

    position_mm: FloatArray
    standard_error_mm: FloatArray
    mismatch: FloatArray


@dataclass(frozen=True)
class RadioMap:
    """Bicubic B-splines of the taps over rectangular tiles. Each tile has its own common phase.

    `nodes` is (nodes, antennas x taps): the tiles' grids in order, y fastest, times `whitener`.
    """

    nodes: ComplexArray
    whitener: ComplexArray
    pitch_mm: FloatArray
    first_node_mm: FloatArray  # (tiles, 2)
    tile_shape: IndexArray  # (tiles, 2) nodes along x and y

    def apply_whitening(self, residuals: ComplexArray) -> "RadioMap":
        """Return this unwhitened map, whitened by the shrunk covariance of its residuals.

        `residuals` is (samples, antennas x taps). Directions with larger errors get less weight.
        """
        power, eigenvectors = np.linalg.eigh(residuals.conj().T.astype(np.complex128) @ residuals)
        shrinkage = power.mean() * max(0.1, len(power) / len(residuals))
        whitener = (eigenvectors / np.sqrt(power / shrinkage + 1)).astype(np.complex64)
        return replace(self, nodes=self.nodes @ whitener, whitener=whitener)

    def predict_taps(self, position_mm: FloatArray) -> ComplexArray:
        """Return the whitened (samples, antennas x taps) taps at (samples, 2) positions."""
        return self._interpolate_spline(
            *self._to_tile_coordinates(position_mm), with_gradient=False
        )[:, 0]

    def refine_positions(
        self, taps: ComplexArray, timing_derivative: ComplexArray, start_mm: FloatArray
    ) -> PositionEstimate:
        """Fit positions by Gauss-Newton, with complex gain and timing as nuisance parameters.

        `taps` is (samples, antennas, taps), and `timing_derivative` is that of their `TapBasis`.
        """
        count, _, tap_count = taps.shape
        pairs = np.stack(
            [taps, (taps.reshape(-1, tap_count) @ timing_derivative).reshape(taps.shape)], 1
        )
        measured = (pairs.reshape(2 * count, -1) @ self.whitener).reshape(count, 2, -1)
        tile, coordinates = self._to_tile_coordinates(start_mm)
        standard_error, mismatch, active = np.empty(count), np.empty(count), np.arange(count)
        for _ in range(_MAX_STEPS):
            vectors = np.concatenate(
                [
                    self._interpolate_spline(tile[active], coordinates[active], with_gradient=True),
                    measured[active],
                ],
                1,
            )
            step, standard_error[active], mismatch[active] = _solve_gauss_newton_step(vectors)
            length = np.hypot(*step.T)
            updated = coordinates[active] + step / np.maximum(length, 1)[:, None]
            coordinates[active] = self._clip_to_tile(tile[active], updated)
            if not len(active := active[length > _CONVERGED_STEP_NODES]):
                break
        position_mm = self.first_node_mm[tile] + coordinates * self.pitch_mm
        return PositionEstimate(position_mm, standard_error * self.pitch_mm, mismatch)

    def search_locally(self, taps: ComplexArray, candidates_mm: FloatArray) -> FloatArray:
        """Return each sample's best-correlated node in mm, near its (candidates, 2) positions."""
        measured = (taps.reshape(len(taps), -1) @ self.whitener).conj()
        tiles, node_xy = self._to_tile_coordinates(candidates_mm.reshape(-1, 2))
        scores = np.empty(len(tiles))
        for index, (tile, coordinates) in enumerate(zip(tiles, node_xy.astype(int), strict=True)):
            (x, y), width = (
                np.maximum(coordinates - _SEARCH_RADIUS_NODES, 0),
                2 * _SEARCH_RADIUS_NODES + 1,
            )
            window = np.s_[x : x + width, y : y + width]
            nodes, norms = self._tiles[tile]
            score = (
                np.abs(nodes[window] @ measured[index // candidates_mm.shape[1]]) / norms[window]
            )
            scores[index] = score.max()
            node_xy[index] = np.add((x, y), divmod(score.argmax(), score.shape[1]))
        best = scores.reshape(len(taps), -1).argmax(axis=1)
        best_mm = (self.first_node_mm[tiles] + node_xy * self.pitch_mm).reshape(candidates_mm.shape)
        return np.asarray(best_mm[np.arange(len(taps)), best])

    def search_globally(self, taps: ComplexArray) -> FloatArray:
        """Return the (samples, 2) positions in mm of the best-correlated nodes of all tiles."""
        measured = (taps.reshape(len(taps), -1) @ self.whitener).conj()
        scores, best_mm = np.full(len(taps), -1.0), np.zeros((len(taps), 2))
        for (nodes, norms), first_mm in zip(self._tiles, self.first_node_mm, strict=True):
            score = np.abs(measured @ nodes.reshape(norms.size, -1).T) / norms.ravel()
            better = score.max(axis=1) > scores
            node_xy = np.column_stack(np.unravel_index(score.argmax(axis=1), norms.shape))
            scores[better] = score.max(axis=1)[better]
            best_mm[better] = first_mm + node_xy[better] * self.pitch_mm
        return best_mm

    @cached_property
    def inverse_whitener(self) -> ComplexArray:
        return np.asarray(np.linalg.inv(self.whitener), np.complex64)

    @cached_property
    def _tiles(self) -> list[tuple[ComplexArray, FloatArray]]:
        """Each tile's (x, y, values) nodes, and their norms."""
        tiles = np.split(self.nodes, self.tile_shape.prod(axis=1).cumsum()[:-1])
        grids = [
            tile.reshape(*shape, -1) for tile, shape in zip(tiles, self.tile_shape, strict=True)
        ]
        return [(nodes, np.sqrt(np.vecdot(nodes, nodes).real) + EPSILON) for nodes in grids]

    def _to_tile_coordinates(self, position_mm: FloatArray) -> tuple[IndexArray, FloatArray]:
        """Return the tile that each position is farthest inside, and its node coordinates there."""
        node_xy = (position_mm[:, None] - self.first_node_mm) / self.pitch_mm
        tile = np.minimum(node_xy, self.tile_shape - 1 - node_xy).min(axis=2).argmax(axis=1)
        return tile, self._clip_to_tile(tile, node_xy[np.arange(len(tile)), tile])

    def _clip_to_tile(self, tile: IndexArray, coordinates: FloatArray) -> FloatArray:
        return np.asarray(np.minimum(np.maximum(coordinates, 1), self.tile_shape[tile] - 2.001))

    def _interpolate_spline(
        self, tile: IndexArray, coordinates: FloatArray, with_gradient: bool
    ) -> ComplexArray:
        """Return (samples, 1 or 3, values): the taps and, optionally, their x and y derivatives."""
        cell = coordinates.astype(np.intp)
        sizes = self.tile_shape[:, 0] * self.tile_shape[:, 1]
        rows = (sizes.cumsum() - sizes)[tile, None] + (
            cell[:, :1] + _SPLINE_OFFSETS
        ) * self.tile_shape[tile, 1:]
        index = (rows[:, :, None] + (cell[:, 1:] + _SPLINE_OFFSETS)[:, None]).reshape(-1, 16)
        powers = (coordinates - cell).astype(np.float32)[..., None] ** np.arange(
            4, dtype=np.float32
        )
        # The axes are (samples, x or y, value or derivative, node).
        weights = (powers @ _SPLINE_COEFFICIENTS).reshape(-1, 2, 2, 4)
        x, y = ([0, 1, 0], [0, 0, 1]) if with_gradient else ([0], [0])
        node_weights = (weights[:, 0, x, :, None] * weights[:, 1, y, None, :]).reshape(
            -1, len(x), 16
        )
        values: FloatArray = self.nodes.view(np.float32).take(index, axis=0)
        return np.asarray(node_weights @ values).view(np.complex64)


def _solve_gauss_newton_step(vectors: ComplexArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Solve h + t dh/dt = gain (m + dx dm/dx + dy dm/dy) by least squares, for each sample.

    `vectors` is (samples, 5, values): the map m, its two derivatives, the sample h and its timing
    derivative. Returns (dx, dy) and its standard error, in node pitches, and the mismatch.
    """
    # The residual is far smaller than the sample. Projecting out the map first avoids cancellation
    # in single precision.
    channel = vectors[:, 0]
    projections = np.vecdot(channel[:, None], vectors)
    channel_power = projections[:, :1].real + np.float32(1e-30)
    orthogonal = vectors[:, 1:] - (projections[:, 1:] / channel_power)[..., None] * channel[:, None]
    gain = projections[:, 3] / channel_power[:, 0]
    factors = np.ones((len(gain), 4), np.complex128)
    factors[:, :2], factors[:, 3] = gain[:, None], -1
    gram = np.vecdot(orthogonal[:, :, None], orthogonal[:, None]) * (
        factors.conj()[:, :, None] * factors[:, None]
    )
    unknowns = [0, 1, 3]
    # Diagonal loading keeps the Hessian invertible where the map is constant in one direction.
    hessian = gram.real[:, unknowns][:, :, unknowns] * (1 + 1e-5 * np.eye(3))
    inverse = np.linalg.inv(hessian + 1e-12 * np.eye(3))
    gradient = gram.real[:, unknowns, 2]
    solution = np.vecdot(inverse, gradient[:, None])
    residual = gram.real[:, 2, 2]
    unexplained_power = np.maximum(residual - np.vecdot(solution, gradient), 1e-12)
    variance = unexplained_power / (2 * vectors.shape[-1]) * (inverse[:, 0, 0] + inverse[:, 1, 1])
    power = residual + np.abs(gain) ** 2 * channel_power[:, 0]
    return solution[:, :2], np.sqrt(variance), unexplained_power / np.maximum(power, 1e-12)
