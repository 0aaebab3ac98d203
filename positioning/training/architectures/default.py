"""The default architecture: a CNN that classifies a grid cell, then regresses a position in it."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from acquisition.utils.arrays import ComplexArray, FloatArray, IndexArray
from positioning.features import PRODUCT_CHANNELS, compute_tap_products, normalise_samples
from positioning.maps import CoverageMask
from positioning.training.architectures import PositioningNetwork, TrainingConfig
from positioning.training.distributed import DistributedContext
from positioning.training.mapping.coverage_fit import estimate_spacing_mm
from positioning.training.mapping.radio_map_fit import RadioMapFit

_CANDIDATE_COUNT = 3
_FILTER_COUNT, _HIDDEN_SIZE, _BLOCK_COUNT = 16, 256, 2
_BATCH_SIZE, _DEFAULT_EPOCHS, _PEAK_LEARNING_RATE, _WARM_UP_STEPS = 512, 20, 2e-3, 50
_MIN_CELLS, _MAX_CELLS = 100, 4000


class CellNetwork(PositioningNetwork):
    """Maps (samples, antennas, channels) tap products to (samples, candidates, 2) mm.

    The classifier uses the slowly varying features. Each cell's own linear head can then use the
    rapidly varying ones, which repeat from cell to cell.
    """

    mean: Tensor
    scale: Tensor
    centres_mm: Tensor

    def __init__(self, examples: Tensor, centres_mm: Tensor, cell_mm: float) -> None:
        super().__init__()
        antenna_count, cell_count = examples.shape[1], len(centres_mm)
        self.cell_mm = cell_mm
        self.register_buffer("mean", examples.mean(dim=0))
        self.register_buffer("scale", 1 / (examples.std(dim=(0, 1)) + 1e-4))
        self.register_buffer("centres_mm", centres_mm)
        # A convolution along the array with kernel size 2 and stride 2, as a matrix product.
        self.convolution = nn.Linear(2 * PRODUCT_CHANNELS, _FILTER_COUNT)
        self.dense = nn.Linear((antenna_count + 1) // 2 * _FILTER_COUNT, _HIDDEN_SIZE)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(_HIDDEN_SIZE),
                nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
                nn.SiLU(),
                nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
            )
            for _ in range(_BLOCK_COUNT)
        )
        self.norm = nn.LayerNorm(_HIDDEN_SIZE)
        self.cells = nn.Linear(_HIDDEN_SIZE, cell_count)
        self.offset_weight = nn.Parameter(torch.zeros(cell_count, 2, _HIDDEN_SIZE))
        self.offset_bias = nn.Parameter(torch.zeros(cell_count, 2))

    def forward(self, features: Tensor) -> Tensor:
        hidden = self._encode_features(features)
        top_cells = self.cells(hidden).topk(min(_CANDIDATE_COUNT, len(self.centres_mm))).indices
        return self._regress_positions(hidden, top_cells)

    def compute_loss(self, features: Tensor, position_mm: Tensor) -> Tensor:
        # Jitter trains each head slightly beyond its cell, where the classifier may select it.
        jittered_mm = position_mm + 0.1 * self.cell_mm * torch.randn_like(position_mm)
        cell = torch.cdist(jittered_mm, self.centres_mm).min(dim=1).indices
        hidden = self._encode_features(features)
        error = (self._regress_positions(hidden, cell[:, None])[:, 0] - position_mm) / self.cell_mm
        distance = (error.square().sum(dim=1) + 1e-4).sqrt().mean()
        return 0.3 * functional.cross_entropy(self.cells(hidden), cell) + 10 * distance

    def load_pretrained(self, state_dict: dict[str, Tensor]) -> None:
        """Load all but the input normalisation, and the cell layers only if the cells are equal."""
        same_cells = torch.equal(state_dict["centres_mm"], self.centres_mm)
        prefixes = ("mean", "scale", *(() if same_cells else ("centres_mm", "cells", "offset")))
        retained = {key: t for key, t in self.state_dict().items() if key.startswith(prefixes)}
        self.load_state_dict(state_dict | retained)

    def _encode_features(self, features: Tensor) -> Tensor:
        x = (features - self.mean) * self.scale
        if x.shape[1] % 2:
            x = functional.pad(x, (0, 0, 0, 1))
        pairs = x.reshape(x.shape[0], -1, 2 * PRODUCT_CHANNELS)
        hidden = self.dense(functional.silu(self.convolution(pairs)).flatten(1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return torch.as_tensor(self.norm(hidden))

    def _regress_positions(self, hidden: Tensor, cells: Tensor) -> Tensor:
        """Return (samples, candidates, 2) mm from the heads of (samples, candidates) `cells`."""
        weight = torch.unflatten(
            self.offset_weight.index_select(0, cells.flatten()), 0, cells.shape
        )
        offset = 0.1 * (weight * hidden[:, None, None]).sum(dim=-1) + self.offset_bias[cells]
        return self.centres_mm[cells] + self.cell_mm * offset


def create_default_config(
    train: tuple[ComplexArray, FloatArray],
    validation: tuple[ComplexArray, FloatArray],
    map_fit: RadioMapFit | None,
    coverage: CoverageMask,
    wavelength_mm: float,
    max_epochs: int | None,
) -> TrainingConfig:
    """Train on samples synthesised from the radio map, and on more real ones the worse it fits.

    `train` and `validation` are (taps, (samples, 2) labels in mm).
    """
    taps, position_mm = train
    residual_power = (
        float(np.median(np.linalg.norm(map_fit.residuals, axis=1) ** 2)) if map_fit else 1.0
    )
    synthetic_fraction = float(np.clip(1 - residual_power**2, 0, 0.98))
    cell_mm = max(
        min(wavelength_mm, math.sqrt(coverage.area_mm2 / _MIN_CELLS)),
        math.sqrt(coverage.area_mm2 / _MAX_CELLS),
        3 * estimate_spacing_mm(position_mm),
    )
    pixels_mm = coverage.corner_mm + np.argwhere(coverage.mask) * coverage.pixel_mm
    centres_mm = (np.unique(pixels_mm // cell_mm, axis=0) + 0.5) * cell_mm
    network = CellNetwork(
        torch.from_numpy(compute_tap_products(taps[:5000])),
        torch.tensor(centres_mm).float(),
        cell_mm,
    )
    steps_per_epoch = int(np.clip(coverage.area_mm2 / wavelength_mm**2 / 4, 24, 400))
    total_steps = steps_per_epoch * (max_epochs or _DEFAULT_EPOCHS)

    def iterate_batches(
        rng: np.random.Generator, context: DistributedContext
    ) -> Iterator[tuple[FloatArray, FloatArray]]:
        rng, batch_size = (
            rng.spawn(context.world_size)[context.rank],
            math.ceil(_BATCH_SIZE / context.world_size),
        )
        for synthetic_mm in np.split(
            coverage.draw_positions(steps_per_epoch * round(synthetic_fraction * batch_size), rng),
            steps_per_epoch,
        ):
            rows = rng.integers(len(taps), size=batch_size - len(synthetic_mm))
            batch = (
                _augment_with_interference(taps, rows, rng) if residual_power > 0.5 else taps[rows]
            )
            if map_fit and len(synthetic_mm):
                batch = np.concatenate(
                    [batch, _synthesise_taps(map_fit, synthetic_mm, rng, taps.shape[1])]
                )
            yield compute_tap_products(batch), np.concatenate([position_mm[rows], synthetic_mm])

    return TrainingConfig(
        network=network,
        iterate_batches=iterate_batches,
        iterate_validation=lambda: iter([(compute_tap_products(validation[0]), validation[1])]),
        steps_per_epoch=steps_per_epoch,
        max_epochs=max_epochs or _DEFAULT_EPOCHS,
        early_stopping_epochs=8,
        get_learning_rate=lambda step: (
            _PEAK_LEARNING_RATE * min((step + 1) / _WARM_UP_STEPS, 1 - step / total_steps)
        ),
        adam_betas=(0.9, 0.99),
    )


def _augment_with_interference(
    taps: ComplexArray, rows: IndexArray, rng: np.random.Generator
) -> ComplexArray:
    """Add another sample with random antenna phases to each of `rows`, against overfitting."""
    phasors = np.exp(2j * np.pi * rng.random((len(rows), taps.shape[1], 1))).astype(np.complex64)
    return normalise_samples(taps[rows] + phasors * taps[rng.integers(len(taps), size=len(rows))])


def _synthesise_taps(
    map_fit: RadioMapFit, synthetic_mm: FloatArray, rng: np.random.Generator, antenna_count: int
) -> ComplexArray:
    """Return the map's taps at these positions, plus random residuals of real samples."""
    errors = map_fit.residuals[rng.integers(len(map_fit.residuals), size=len(synthetic_mm))]
    errors *= np.exp(2j * np.pi * rng.random((len(errors), 1))).astype(np.complex64)
    return normalise_samples(map_fit.radio_map.predict_taps(synthetic_mm) + errors).reshape(
        len(errors), antenna_count, -1
    )
