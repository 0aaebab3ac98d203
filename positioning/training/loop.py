"""The training loop of both networks, with early stopping and a checkpoint after each epoch."""

import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from acquisition.progress import Progress
from acquisition.utils.arrays import FloatArray
from acquisition.utils.files import write_atomically
from positioning.geometry import compute_position_error_mm
from positioning.model_format import BEST_WEIGHTS_GROUP, CURRENT_WEIGHTS_GROUP, HISTORY_GROUP
from positioning.training.architectures import PositioningNetwork, TrainingConfig
from positioning.training.distributed import DistributedContext


def fit_network(
    config: TrainingConfig,
    context: DistributedContext,
    checkpoint_path: Path,
    seed: int,
    elapsed_s: float,
    progress: Progress,
) -> list[tuple[float, float]]:
    """Train, and load the best epoch's weights. Returns each epoch's (seconds, error in mm)."""
    network = config.network.to(context.device)
    optimiser = torch.optim.Adam(
        network.parameters(), betas=config.adam_betas, eps=1e-7, fused=True
    )
    history: list[tuple[float, float]] = []
    best_weights = network.copy_weights()
    if checkpoint := context.broadcast_bytes(
        checkpoint_path.read_bytes()
        if context.is_main_process and checkpoint_path.exists()
        else b""
    ):
        history, best_weights = _restore_checkpoint(checkpoint, network, optimiser)
    loss: nn.Module = _LossModule(network)
    if context.world_size > 1:
        loss = nn.parallel.DistributedDataParallel(loss)
    started_s = time.monotonic() - (history[-1][0] if history else elapsed_s)

    steps = config.steps_per_epoch
    with progress("Training steps", config.max_epochs * steps, len(history) * steps) as advance:
        while (
            _count_epochs_since_best(history) < config.early_stopping_epochs
            and (epoch := len(history)) < config.max_epochs
        ):
            # Seeded by the epoch, so that resuming does not change the random draws.
            rng = np.random.default_rng([seed, epoch])
            torch.manual_seed(int(rng.integers(2**32)) + context.rank)
            network.train()
            for step, batch in enumerate(config.iterate_batches(rng, context), epoch * steps):
                optimiser.param_groups[0]["lr"] = config.get_learning_rate(step)
                optimiser.zero_grad()
                loss(*(_to_tensor(array, context) for array in batch)).backward()
                optimiser.step()
                advance(1)
            # Every process takes the main one's error, so that all stop after the same epoch.
            error_mm = float(
                context.broadcast_bytes(b"%r" % _compute_validation_error_mm(config, context))
            )
            history.append((round(time.monotonic() - started_s, 2), error_mm))
            if not _count_epochs_since_best(history):
                best_weights = network.copy_weights()
            if context.is_main_process:
                write_atomically(
                    checkpoint_path, _encode_checkpoint(network, optimiser, history, best_weights)
                )
    network.load_state_dict(network.to_state_dict(best_weights))
    network.cpu().eval()
    return history


class _LossModule(nn.Module):
    """Exposes the loss as `forward`, the only method that DistributedDataParallel hooks."""

    def __init__(self, network: PositioningNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Tensor, position_mm: Tensor) -> Tensor:
        return self.network.compute_loss(features, position_mm)


def _count_epochs_since_best(history: list[tuple[float, float]]) -> int:
    return int(np.argmin([error for _, error in reversed(history)])) if history else 0


@torch.no_grad()
def _compute_validation_error_mm(config: TrainingConfig, context: DistributedContext) -> float:
    config.network.eval()
    errors = [
        compute_position_error_mm(
            config.network(_to_tensor(features, context))[:, 0].cpu().numpy(), position_mm
        )
        for features, position_mm in config.iterate_validation()
    ]
    return float(np.nan_to_num(np.concatenate(errors).mean(), nan=np.inf))


def _to_tensor(array: FloatArray, context: DistributedContext) -> Tensor:
    return torch.from_numpy(array).float().to(context.device)


def _encode_checkpoint(
    network: PositioningNetwork,
    optimiser: torch.optim.Adam,
    history: list[tuple[float, float]],
    best_weights: dict[str, Tensor],
) -> bytes:
    groups = {
        CURRENT_WEIGHTS_GROUP: network.copy_weights(),
        BEST_WEIGHTS_GROUP: best_weights,
        HISTORY_GROUP: {"": torch.tensor(history, dtype=torch.double)},
        **optimiser.state_dict()["state"],
    }
    return safetensors.torch.save(
        {
            f"{group}/{name}": tensor.cpu()
            for group, tensors in groups.items()
            for name, tensor in tensors.items()
        }
    )


def _restore_checkpoint(
    checkpoint: bytes, network: PositioningNetwork, optimiser: torch.optim.Adam
) -> tuple[list[tuple[float, float]], dict[str, Tensor]]:
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in safetensors.torch.load(checkpoint).items():
        group, name = key.split("/")
        groups.setdefault(group, {})[name] = tensor
    network.load_state_dict(network.to_state_dict(groups[CURRENT_WEIGHTS_GROUP]))
    state = {int(group): tensors for group, tensors in groups.items() if group.isdecimal()}
    optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
    return list(map(tuple, groups[HISTORY_GROUP][""].tolist())), groups[BEST_WEIGHTS_GROUP]
