"""Device selection, and distributed data-parallel training under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is the one process that writes files."""
        return self.rank == 0

    def broadcast_bytes(self, data: bytes) -> bytes:
        """Return the main process's `data` in every process, so that no shared disk is needed."""
        if self.world_size == 1:
            return data
        length = torch.tensor([len(data)], device=self.device)
        distributed.broadcast(length, 0)
        padded = bytearray(data if self.is_main_process else int(length)) + b"\0"
        buffer = torch.frombuffer(padded, dtype=torch.uint8).to(self.device)
        distributed.broadcast(buffer, 0)
        return buffer.cpu().numpy().tobytes()[:-1]


@contextmanager
def open_distributed_context() -> Iterator[DistributedContext]:
    """Select CUDA, Apple's MPS or the CPU. Under torchrun, also join the process group."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    else:
        device = torch.device(
            "mps" if world_size == 1 and torch.backends.mps.is_available() else "cpu"
        )
    if world_size == 1:
        yield DistributedContext(device)
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(hours=1))
    try:
        yield DistributedContext(device, distributed.get_rank(), world_size)
    finally:
        distributed.destroy_process_group()
