"""The coverage mask: the area that a model was trained on."""

from dataclasses import dataclass

import numpy as np

from acquisition.utils.arrays import BoolArray, FloatArray


@dataclass(frozen=True)
class CoverageMask:
    """An (x, y) raster that starts at `corner_mm`. Its border pixels are all False."""

    mask: BoolArray
    corner_mm: FloatArray
    pixel_mm: FloatArray

    @property
    def area_mm2(self) -> float:
        return float(self.mask.sum() * self.pixel_mm**2)

    def contains_positions(self, position_mm: FloatArray) -> BoolArray:
        pixels = ((position_mm - self.corner_mm) // self.pixel_mm).astype(np.intp)
        index = np.ravel_multi_index(pixels.T, self.mask.shape, mode="clip")
        return np.asarray(self.mask.take(index))

    def to_rectangles_mm(self) -> list[list[float]]:
        """Return the covered area as (x, y, width, depth) rectangles, each one pixel wide."""
        x, y = np.nonzero(np.diff(self.mask, axis=1))
        strips = np.column_stack([x[::2], y[::2] + 1, np.ones(len(x) // 2), y[1::2] - y[::2]])
        return list((strips * self.pixel_mm + [*self.corner_mm, 0, 0]).round(2).tolist())

    def draw_positions(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return (count, 2) positions in mm, uniformly distributed over the covered area."""
        pixels = rng.choice(np.argwhere(self.mask), count)
        return np.asarray(self.corner_mm + (pixels + rng.random((count, 2))) * self.pixel_mm)
