"""The network architectures, one module each, and the interface that training needs of them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from numpy.random import Generator
from torch import Tensor, nn

from acquisition.utils.arrays import FloatArray
from positioning.model_format import to_weight_name
from positioning.training.distributed import DistributedContext


class PositioningNetwork(nn.Module):
    """Maps features to (samples, candidates, 2) positions in mm, the most likely first."""

    @abstractmethod
    def compute_loss(self, features: Tensor, position_mm: Tensor) -> Tensor: ...

    def load_pretrained(self, state_dict: dict[str, Tensor]) -> None:
        self.load_state_dict(state_dict)

    def copy_weights(self) -> dict[str, Tensor]:
        """Return a copy of the weights on the CPU, under the names of the model format."""
        return {to_weight_name(key): t.cpu().clone() for key, t in self.state_dict().items()}

    def to_state_dict(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return weights that have the names of the model format under this network's keys."""
        return {key: weights[to_weight_name(key)] for key in self.state_dict()}


@dataclass(frozen=True)
class TrainingConfig:
    """A network, its data and its hyperparameters.

    A batch is (features, (samples, 2) labels in mm). `iterate_batches` yields this process's shard
    of each batch of one epoch. `get_learning_rate` takes the index of the step in the whole run.
    """

    network: PositioningNetwork
    iterate_batches: Callable[
        [Generator, DistributedContext], Iterator[tuple[FloatArray, FloatArray]]
    ]
    iterate_validation: Callable[[], Iterator[tuple[FloatArray, FloatArray]]]
    steps_per_epoch: int
    max_epochs: int
    early_stopping_epochs: int
    get_learning_rate: Callable[[int], float]
    adam_betas: tuple[float, float]
