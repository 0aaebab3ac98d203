"""The paper architecture: De Bast, Guevara and Pollin's CNN, as in its published weights.

Its 3-D convolutions with eight filters are slow in PyTorch. Here each is a product with a banded
matrix. Activations are (subcarriers, channels, features, samples x antennas), a layout in which
neither a convolution along subcarriers nor one along features needs a copy.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from acquisition.utils.arrays import ComplexArray, FloatArray, IndexArray, split_into_batches
from positioning.features import compute_paper_features
from positioning.model_format import Subset
from positioning.splits import Split
from positioning.training.architectures import PositioningNetwork, TrainingConfig
from positioning.training.distributed import DistributedContext

_FEATURE_COUNT, _FILTER_COUNT, _SUBCARRIER_KERNEL, _STRIDE, _ANTENNA_KERNEL = 6, 8, 23, 5, 8
_LEAKY_SLOPE, _L2_WEIGHT, _L2_LAYERS = 0.3, 0.01, (3, 6, 10)
_CPU_BATCH_COLUMNS = 1024  # Samples x antennas at a time, so that activations fit the CPU cache.


class PaperNetwork(PositioningNetwork):
    """Maps (samples, antennas, subcarriers, 6) features to (samples, 1, 2) positions in mm.

    `kernels` and `biases` are in Keras's layer order and axis order.
    """

    def __init__(self, antenna_count: int, subcarrier_count: int) -> None:
        super().__init__()
        subcarrier_shape, feature_shape = (
            (1, _SUBCARRIER_KERNEL, 1, _FILTER_COUNT),
            (1, 1, _FEATURE_COUNT, 2 * _FILTER_COUNT),
        )
        inputs = [
            (1, _SUBCARRIER_KERNEL, _FEATURE_COUNT, 1),
            subcarrier_shape,
            feature_shape,
            *[subcarrier_shape, subcarrier_shape, feature_shape] * 2,
        ]
        inputs += [(_ANTENNA_KERNEL, 1, 1, _FILTER_COUNT * count) for count in range(1, 6)]
        self._lengths = [math.ceil(subcarrier_count / _STRIDE**level) for level in range(4)]
        flat_size = antenna_count * self._lengths[-1] * _FEATURE_COUNT * _FILTER_COUNT
        shapes = [
            *((*shape, _FILTER_COUNT) for shape in inputs),
            (flat_size, 64),
            (64, 32),
            (32, 2),
        ]
        self.kernels = nn.ParameterList(_initialise_glorot(shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(shape[-1]) for shape in shapes)
        self.bands = nn.ModuleList(self._create_banded_matrix(layer) for layer in range(9))

    def forward(self, features: Tensor) -> Tensor:
        matrices = [band(self.kernels[layer]) for layer, band in enumerate(self.bands)]
        batches = [features]
        if self.training and features.is_cpu:
            batches = list(torch.split(features, max(1, _CPU_BATCH_COLUMNS // features.shape[1])))
        x = torch.cat(
            [self._apply_per_antenna_layers(batch, matrices) for batch in batches], dim=-1
        )
        # To (samples, channels, antennas, subcarriers x features), with channels last in memory.
        x = (
            x.permute(3, 0, 2, 1)
            .reshape(*features.shape[:2], -1, _FILTER_COUNT)
            .permute(0, 3, 1, 2)
        )
        for layer in range(9, 14):
            padded = functional.pad(
                x, (0, 0, *_compute_same_padding(x.shape[2], _ANTENNA_KERNEL, 1))
            )
            weight = self.kernels[layer][:, 0].permute(3, 2, 0, 1)
            y = functional.conv2d(padded, weight, self.biases[layer])
            y = self._apply_dropout(functional.leaky_relu_(y, _LEAKY_SLOPE))
            x = torch.cat([y, x], dim=1) if layer < 13 else y
        x = x.permute(0, 2, 3, 1).flatten(1)
        for layer in (14, 15, 16):
            x = torch.addmm(self.biases[layer], x, self.kernels[layer])
            x = x.relu() if layer < 16 else x
        return x[:, None]

    def compute_loss(self, features: Tensor, position_mm: Tensor) -> Tensor:
        penalty = sum(self.kernels[layer].square().sum() for layer in _L2_LAYERS)
        return functional.mse_loss(self(features)[:, 0], position_mm) + _L2_WEIGHT * penalty

    def _apply_per_antenna_layers(self, features: Tensor, matrices: list[Tensor]) -> Tensor:
        """Apply layers 0 to 8. Returns (subcarriers, channels, features, samples x antennas)."""

        def convolve_subcarriers(layer: int, x: Tensor) -> Tensor:
            bias = self.biases[layer].repeat(len(matrices[layer]) // _FILTER_COUNT)[:, None]
            y = torch.addmm(bias, matrices[layer], x.reshape(matrices[layer].shape[1], -1))
            return functional.leaky_relu_(y, _LEAKY_SLOPE).view(
                -1, _FILTER_COUNT * _FEATURE_COUNT, x.shape[-1]
            )

        def convolve_features(layer: int, *inputs: Tensor) -> Tensor:
            y = self.biases[layer].repeat_interleave(_FEATURE_COUNT)[:, None]
            for matrix, x in zip(matrices[layer].chunk(len(inputs), dim=1), inputs, strict=True):
                y = torch.baddbmm(y, matrix.expand(x.shape[0], -1, -1), x)
            return functional.leaky_relu_(y, _LEAKY_SLOPE)

        x = features.flatten(0, 1).permute(1, 2, 0)
        x = functional.pad(
            x, (0, 0, 0, 0, *_compute_same_padding(self._lengths[0], _SUBCARRIER_KERNEL, _STRIDE))
        )
        windows = (
            x.contiguous()
            .flatten(0, 1)
            .unfold(0, _SUBCARRIER_KERNEL * _FEATURE_COUNT, _STRIDE * _FEATURE_COUNT)
        )
        x = self._apply_dropout(convolve_features(0, windows.mT))
        x = self._apply_dropout(
            convolve_subcarriers(3, convolve_features(2, x, convolve_subcarriers(1, x)))
        )
        x = self._apply_dropout(
            convolve_subcarriers(6, convolve_features(5, x, convolve_subcarriers(4, x)))
        )
        return torch.unflatten(
            convolve_features(8, convolve_subcarriers(7, x), x), 1, (_FILTER_COUNT, _FEATURE_COUNT)
        )

    def _apply_dropout(self, x: Tensor) -> Tensor:
        """Drop 1/4 of the values. One random byte for each is faster than PyTorch's CPU dropout."""
        if not self.training or not x.is_cpu:
            return functional.dropout(x, 0.25, self.training)
        words = torch.empty(x.numel() // 8, dtype=torch.int64).random_()
        mask = words.view(torch.uint8).bitwise_and_(3).clamp_(max=1).float().mul_(4 / 3)
        return x * mask.as_strided(x.shape, x.stride())

    def _create_banded_matrix(self, layer: int) -> "_BandedMatrix":
        """Return the map from each entry of a layer's matrix to a weight of its kernel."""
        shape = self.kernels[layer].shape
        weight_numbers = np.arange(1, shape.numel() + 1).reshape(shape[1:])
        level = layer // 3 + 1
        if layer % 3 == 2 or layer == 0:
            index = np.einsum(
                "gfk,skio->ogsif",
                _build_connectivity(_FEATURE_COUNT, _FEATURE_COUNT, 1),
                weight_numbers,
            )
            return _BandedMatrix(index.reshape(_FILTER_COUNT * _FEATURE_COUNT, -1))
        length, stride = (level - 1, _STRIDE) if layer % 3 == 0 else (level, 1)
        connectivity = _build_connectivity(self._lengths[length], _SUBCARRIER_KERNEL, stride)
        index = np.einsum("tsk,kio->tosi", connectivity, weight_numbers[:, 0])
        return _BandedMatrix(index.reshape(len(connectivity) * _FILTER_COUNT, -1))


def create_paper_config(
    split: Split,
    read_csi: Callable[[IndexArray], ComplexArray],
    max_epochs: int | None,
    transfer: bool,
) -> TrainingConfig:
    """Return the published hyperparameters: Keras's Adam, and batches of 128 (32 in transfer)."""
    train, validation, batch_size = (
        split.get_indices(Subset.TRAIN),
        split.get_indices(Subset.VALIDATION),
        32 if transfer else 128,
    )

    def iterate_batches(
        rng: np.random.Generator, context: DistributedContext
    ) -> Iterator[tuple[FloatArray, FloatArray]]:
        for batch in split_into_batches(rng.permutation(train), batch_size):
            shard = np.resize(batch, max(len(batch), context.world_size))[
                context.rank :: context.world_size
            ]
            yield compute_paper_features(read_csi(shard)), split.position_mm[shard]

    return TrainingConfig(
        network=PaperNetwork(*read_csi(train[:1]).shape[1:]),
        iterate_batches=iterate_batches,
        iterate_validation=lambda: (
            (compute_paper_features(read_csi(rows)), split.position_mm[rows])
            for rows in split_into_batches(validation, 32)
        ),
        steps_per_epoch=math.ceil(len(train) / batch_size),
        max_epochs=max_epochs or 200,
        early_stopping_epochs=20,
        get_learning_rate=lambda step: 1e-3,
        adam_betas=(0.9, 0.999),
    )


class _BandedMatrix(nn.Module):
    """Expands a kernel to a matrix. `index` numbers its weights from 1, and 0 gives a zero."""

    index: Tensor

    def __init__(self, index: IndexArray) -> None:
        super().__init__()
        self.register_buffer("index", torch.tensor(index), persistent=False)

    def forward(self, kernel: Tensor) -> Tensor:
        weights = functional.pad(kernel.flatten(), (1, 0))
        return weights.index_select(0, self.index.flatten()).view(self.index.shape)


def _compute_same_padding(length: int, kernel_size: int, stride: int) -> tuple[int, int]:
    """Return TensorFlow's "same" padding, which puts the odd element at the end."""
    total = (math.ceil(length / stride) - 1) * stride + kernel_size - length
    return total // 2, total - total // 2


def _build_connectivity(length: int, kernel_size: int, stride: int) -> IndexArray:
    """Return (outputs, inputs, kernel_size): 1 where a weight connects an input and an output."""
    starts = np.arange(0, length, stride) - _compute_same_padding(length, kernel_size, stride)[0]
    connected = np.arange(length)[:, None] == starts[:, None, None] + np.arange(kernel_size)
    return np.asarray(connected, np.int64)


def _initialise_glorot(shape: tuple[int, ...]) -> Tensor:
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
    return torch.empty(shape).uniform_(-limit, limit)
