"""Fitting a radio map to training samples, one tile at a time. Positions are in wavelengths."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from acquisition.progress import Progress
from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray, IndexArray
from positioning.features import TapBasis
from positioning.maps import NODES_PER_WAVELENGTH, RadioMap
from positioning.training.mapping.coverage_fit import estimate_spacing_mm
from positioning.training.mapping.plane_waves import (
    MAX_RELATIVE_WAVENUMBER,
    PlaneWaveField,
    fit_plane_waves,
)

# In wavelengths.
_MAX_TILE_SIDE, _MIN_TILE_GAP, _TILE_OVERLAP, _TILE_MARGIN, _MAX_SPACING = 12.0, 2.0, 1.5, 0.5, 3.0
_MAX_MAP_BYTES = 1 << 30


@dataclass(frozen=True)
class RadioMapFit:
    """An unwhitened radio map, and its (samples, antennas x taps) leave-one-out residuals.

    If the sampling is spatially `aliased`, they do not show the error between the samples.
    """

    radio_map: RadioMap
    residuals: ComplexArray
    aliased: bool = False

    def get_whitened_map(self) -> RadioMap:
        return self.radio_map.apply_whitening(self.residuals)


def fit_radio_map(
    position_mm: FloatArray,
    taps: ComplexArray,
    basis: TapBasis,
    wavelength_mm: float,
    progress: Progress,
) -> RadioMapFit | None:
    """Fit shuffled samples. Returns None if they are too sparse, or the map would be too large."""
    position = position_mm / wavelength_mm
    if (spacing := estimate_spacing_mm(position_mm) / wavelength_mm) > _MAX_SPACING:
        return None
    boxes = list(_split_into_tiles(position, max(_MIN_TILE_GAP, 2 * spacing)))
    corners = np.array([low - _TILE_MARGIN for low, _ in boxes]) - 1 / NODES_PER_WAVELENGTH
    sides = np.array([high - low for low, high in boxes])
    tile_shape = np.ceil((sides + 2 * _TILE_MARGIN) * NODES_PER_WAVELENGTH).astype(np.int64) + 3
    if tile_shape.prod(axis=1).sum() * taps[0].nbytes > _MAX_MAP_BYTES:
        return None
    nodes, residuals = [], []
    with progress("Radio map", len(boxes), 0) as advance:
        for (low, high), corner, shape in zip(boxes, corners, tile_shape, strict=True):
            rows = np.flatnonzero(_is_in_box(position, low - _TILE_OVERLAP, high + _TILE_OVERLAP))
            field = fit_plane_waves(position[rows] - corner, taps[rows], basis)
            nodes.append(_compute_spline_nodes(field, shape))
            in_tile = _is_in_box(position[rows[: len(field.residuals)]], low, high)
            residuals.append(field.residuals[in_tile])
            advance(1)
    radio_map = RadioMap(
        nodes=np.concatenate(nodes),
        whitener=np.eye(taps[0].size, dtype=np.complex64),
        pitch_mm=np.array(wavelength_mm / NODES_PER_WAVELENGTH),
        first_node_mm=corners * wavelength_mm,
        tile_shape=tile_shape,
    )
    aliased = any(_is_aliased(position[_is_in_box(position, *box)]) for box in boxes)
    return RadioMapFit(radio_map, np.concatenate(residuals), aliased)


def _is_aliased(position: FloatArray) -> bool:
    """Return whether two plane waves alias, as they do on rows over 0.38 wavelengths apart.

    Such a pair shows as a secondary peak in the spectrum of the sampling pattern.
    """
    pixels, density = (
        np.rint(16 * (position - position.min(axis=0))).astype(int),
        np.zeros((512, 512)),
    )
    np.add.at(density, tuple(pixels.T), 1 / len(pixels))
    cycles = np.stack(np.meshgrid(*[np.fft.fftfreq(512, 1 / 16)] * 2, indexing="ij"), axis=-1)
    distinct = (np.abs(cycles) * np.ptp(position, axis=0) > 0.9).any(axis=-1)
    possible = distinct & (np.linalg.norm(cycles, axis=-1) < 2 * MAX_RELATIVE_WAVENUMBER)
    return len(pixels) > 12 and bool((np.abs(np.fft.fft2(density))[possible] > 0.85).any())


def _split_into_tiles(position: FloatArray, gap: float) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield (low, high) bounding boxes, split recursively at gaps and where a side is too long."""
    low, high = position.min(axis=0), position.max(axis=0)
    ordered = np.sort(position, axis=0)
    gaps = np.diff(ordered, axis=0, append=ordered[-1:])
    row, axis = np.unravel_index(gaps.argmax(), gaps.shape)
    if gaps[row, axis] > gap:
        split_coordinate = ordered[row, axis]
    elif (side := (high - low).max()) > _MAX_TILE_SIDE:
        axis, tile_count = (high - low).argmax(), np.ceil(side / _MAX_TILE_SIDE)
        split_coordinate = low[axis] + side * (tile_count // 2) / tile_count
    else:
        yield low, high
        return
    yield from _split_into_tiles(position[position[:, axis] <= split_coordinate], gap)
    yield from _split_into_tiles(position[position[:, axis] > split_coordinate], gap)


def _is_in_box(position: FloatArray, low: FloatArray, high: FloatArray) -> BoolArray:
    return np.asarray(((low <= position) & (position <= high)).all(axis=1))


def _compute_spline_nodes(field: PlaneWaveField, shape: IndexArray) -> ComplexArray:
    step_rad = field.wave_vectors / NODES_PER_WAVELENGTH
    x, y = (np.exp(1j * np.outer(np.arange(shape[a]), step_rad[:, a])) for a in (0, 1))
    design = (x[:, None] * y).reshape(-1, len(step_rad)).astype(np.complex64)
    # The nodes are pre-compensated for the cubic B-spline's frequency response.
    response = (np.sinc(step_rad / (2 * np.pi)) ** 4).prod(axis=1, keepdims=True)
    return np.asarray(design @ (field.amplitudes / response).astype(np.complex64))
