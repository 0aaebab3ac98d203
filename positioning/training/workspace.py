"""The directory of an unfinished model, from which the same command resumes training."""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import safetensors.numpy

from acquisition.dataset import Dataset
from acquisition.errors import InputError
from acquisition.utils.arrays import ComplexArray
from acquisition.utils.files import lock_exclusively, write_atomically
from positioning.model_format import (
    CHECKPOINT_DIRECTORY,
    CHECKPOINT_FILE,
    CORRECTIONS_FILE,
    CORRECTIONS_TENSOR,
    OPTIONS_FILE,
    SPLIT_FILE,
    TrainingOptions,
)
from positioning.splits import Split, compute_sample_keys
from positioning.training.distributed import DistributedContext

logger = logging.getLogger(__name__)


def check_output_directory(out: Path, marker_directory: str) -> None:
    """Raise InputError unless `out` is absent, empty, or resumable: it has `marker_directory`."""
    if (
        out.exists()
        and not (out / marker_directory).is_dir()
        and (out.is_file() or any(out.iterdir()))
    ):
        raise InputError(f"{out} exists, and is never overwritten. Choose another name with --out.")


@contextmanager
def open_workspace(
    out: Path,
    options: TrainingOptions,
    datasets: Sequence[Dataset],
    create_split: Callable[[], Split],
    corrections: ComplexArray,
    context: DistributedContext,
) -> Iterator[tuple[Split, ComplexArray]]:
    """Lock the checkpoint directory, and yield the split and the datasets' phase corrections.

    A scan may grow between runs and between processes, so all use the split and the corrections
    that were saved first. Without those, they use `create_split()` and `corrections`.
    """
    if not context.is_main_process:
        yield _broadcast_inputs(context, b"", b"")
        return
    directory = out / CHECKPOINT_DIRECTORY
    options_path, corrections_path = directory / OPTIONS_FILE, directory / CORRECTIONS_FILE
    if resuming := options_path.exists():
        _check_same_options(
            TrainingOptions.model_validate_json(options_path.read_bytes()), options, out
        )
    split = SPLIT_FILE.load_arrays(out, Split) if resuming else create_split()
    if resuming and corrections_path.exists():
        corrections = safetensors.numpy.load_file(corrections_path)[CORRECTIONS_TENSOR]
    encoded = safetensors.numpy.save({CORRECTIONS_TENSOR: np.ascontiguousarray(corrections)})
    created = not out.exists()
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.enter_context(lock_exclusively(directory / "lock", f"training {out}"))
        if resuming:
            _check_datasets_unchanged(split, datasets, out)
            logger.info("Resuming the training in %s.", out)
        SPLIT_FILE.save_arrays(out, split)
        write_atomically(corrections_path, encoded)
        write_atomically(options_path, options.model_dump_json(by_alias=True).encode())
        try:
            yield _broadcast_inputs(context, SPLIT_FILE.encode_arrays(split), encoded)
        except InputError:
            stack.close()  # Windows cannot delete a lock file that is held.
            # Remove a training that never began, so that a corrected command can use `out`.
            if not resuming and not (directory / CHECKPOINT_FILE).exists():
                shutil.rmtree(directory)
                (out / SPLIT_FILE.name).unlink()
                if created:
                    out.rmdir()
            raise
    shutil.rmtree(directory)


def _broadcast_inputs(
    context: DistributedContext, split: bytes, corrections: bytes
) -> tuple[Split, ComplexArray]:
    """Return the main process's split and corrections, decoded, in every process."""
    return (
        SPLIT_FILE.from_tensors(safetensors.numpy.load(context.broadcast_bytes(split)), Split),
        safetensors.numpy.load(context.broadcast_bytes(corrections))[CORRECTIONS_TENSOR],
    )


def _check_same_options(saved: TrainingOptions, options: TrainingOptions, out: Path) -> None:
    for name, value in saved.model_dump(by_alias=True).items():
        if value != options.model_dump(by_alias=True)[name]:
            raise InputError(
                f"{out} holds an unfinished training with other {name}: {value}. "
                "Repeat that command to resume it, or choose another --out."
            )


def _check_datasets_unchanged(split: Split, datasets: Sequence[Dataset], out: Path) -> None:
    for index, dataset in enumerate(datasets):
        rows, keys = split.row[split.dataset == index], split.key[split.dataset == index]
        if (rows >= len(dataset)).any() or not np.array_equal(
            compute_sample_keys(dataset, rows), keys
        ):
            raise InputError(
                f"{dataset.path} has changed since the training in {out} began. "
                "Choose another --out."
            )
