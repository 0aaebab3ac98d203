"""The training procedure: from datasets to a model directory."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import safetensors.torch
import torch

from acquisition import __version__
from acquisition.dataset import Dataset, iterate_chunks
from acquisition.errors import InputError
from acquisition.progress import Progress, no_progress
from acquisition.utils.files import write_atomically
from positioning import model_format
from positioning.features import MAX_TAPS, TapBasis
from positioning.geometry import compute_wavelength_mm, select_central_antennas
from positioning.locator import Locator, load_onnx_network
from positioning.maps import MAX_FINGERPRINTS, Fingerprints, LabelHeights
from positioning.model import Model
from positioning.model_format import Architecture, ModelMetadata, SplitKind, Subset, TrainingOptions
from positioning.splits import MIN_POSITIONS, Split, split_samples
from positioning.training.antenna_health import HealthSelection, select_healthy
from positioning.training.architectures.default import create_default_config
from positioning.training.architectures.paper import create_paper_config
from positioning.training.data import TrainingData
from positioning.training.distributed import DistributedContext, open_distributed_context
from positioning.training.export import export_onnx
from positioning.training.inputs import check_transfer, load_pretrained_weights, open_datasets
from positioning.training.loop import fit_network
from positioning.training.mapping.coverage_fit import fit_coverage_mask
from positioning.training.mapping.radio_map_fit import fit_radio_map
from positioning.training.phase_alignment import LabelledView, align_datasets
from positioning.training.pseudo_labels import add_pseudo_labels
from positioning.training.uncertainty import (
    UNCALIBRATED,
    calibrate_uncertainty,
    cross_validate_radio_map,
)
from positioning.training.workspace import check_output_directory, open_workspace

# The default model holds its samples in memory, and a map gains nothing from more of them.
_MAX_TAP_BYTES, _MAX_TRAINING_SAMPLES, _MAX_VALIDATION_SAMPLES = 1200 << 20, 250_000, 5000

logger = logging.getLogger(__name__)


def train(
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    model: Architecture | None = None,
    antennas: int | None = None,
    samples: int | None = None,
    start_from: str | Path | None = None,
    split: SplitKind = "random",
    epochs: int | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Model | None:
    """Train a model in the directory `out`, or resume. The arguments are the command's options.

    Under torchrun, every process but the first returns None.
    """
    out = Path(out)
    datasets = open_datasets([data] if isinstance(data, str | Path) else data)
    source = Model(start_from) if start_from else None
    for option, value, allowed in (("model", model, Architecture), ("split", split, SplitKind)):
        if value is not None and value not in get_args(allowed):
            raise InputError(f"--{option} is {' or '.join(get_args(allowed))}, not {value!r}.")
    if epochs is not None and epochs < 1:
        raise InputError(f"--epochs must be 1 or more, not {epochs}.")
    options = TrainingOptions(
        architecture=model or (source.metadata.options.architecture if source else "default"),
        datasets=[dataset.path.name for dataset in datasets],
        antennas=select_central_antennas(datasets[0].antenna_position_mm, antennas),
        sample_count=samples,
        start_from=source and source.directory.resolve().name,
        split=split,
        max_epochs=epochs,
        seed=seed,
    )
    if source:
        check_transfer(source, options, datasets[0])
    with open_distributed_context() as context:
        if context.is_main_process:
            check_output_directory(out, model_format.CHECKPOINT_DIRECTORY)
        selection = select_healthy(datasets)
        corrections = align_datasets(
            LabelledView.from_selection(datasets, selection), options.architecture == "paper"
        )[..., options.antennas]
        with open_workspace(
            out,
            options,
            datasets,
            lambda: _create_split(datasets, selection, options, source),
            corrections,
            context,
        ) as saved:
            training_data = TrainingData(datasets, selection, *saved, options.antennas)
            _build_model(
                training_data,
                options,
                source,
                context,
                out,
                progress if context.is_main_process else no_progress,
            )
    return Model(out) if context.is_main_process else None


def _build_model(
    data: TrainingData,
    options: TrainingOptions,
    source: Model | None,
    context: DistributedContext,
    out: Path,
    progress: Progress,
) -> None:
    started_s, split, first_dataset = time.monotonic(), data.split, data.datasets[0]
    wavelength_mm = compute_wavelength_mm(first_dataset.subcarrier_hz)
    training, validation = split.get_indices(Subset.TRAIN), split.get_indices(Subset.VALIDATION)
    coverage = fit_coverage_mask(split.position_mm[training], wavelength_mm)
    basis = TapBasis.from_csi(np.nan_to_num(data.read_csi(training[:256])))
    loaded = training[:MAX_FINGERPRINTS] if options.architecture == "paper" else training
    taps, position_mm = data.read_taps(loaded, basis, progress), split.position_mm[loaded]

    torch.manual_seed(options.seed)
    map_fit = None
    if options.architecture == "paper":
        config = create_paper_config(
            split, data.read_csi, options.max_epochs, transfer=bool(source)
        )
    else:
        map_fit = fit_radio_map(position_mm, taps, basis, wavelength_mm, progress)
        validation_set = data.read_taps(validation, basis), split.position_mm[validation]
        if map_fit and (unlabelled := data.read_unlabelled(map_fit, validation_set[0], basis)):
            (taps, position_mm), map_fit = add_pseudo_labels(
                (taps, position_mm),
                map_fit,
                np.concatenate(unlabelled),
                validation_set,
                basis,
                coverage,
                wavelength_mm,
                progress,
            )
        config = create_default_config(
            (taps, position_mm),
            validation_set,
            map_fit,
            coverage,
            wavelength_mm,
            options.max_epochs,
        )
    if len(taps) == len(loaded) and any((d.valid & ~d.labelled).any() for d in data.datasets):
        logger.warning("The samples without labels do not help this model, and are not used.")
    if source:
        load_pretrained_weights(config.network, source)
    history = fit_network(
        config,
        context,
        out / model_format.CHECKPOINT_DIRECTORY / model_format.CHECKPOINT_FILE,
        options.seed,
        time.monotonic() - started_s,
        progress,
    )
    if not context.is_main_process:
        return

    logger.info("Exporting and calibrating.")
    graph = export_onnx(config.network, next(config.iterate_validation())[0][:3])
    fingerprints = Fingerprints.from_taps(taps[: len(loaded)], position_mm[: len(loaded)])
    network, usable = load_onnx_network(graph, options.architecture), data.get_antenna_mask() != 0
    locator, errors_mm = calibrate_uncertainty(
        Locator(basis, network, fingerprints, coverage, UNCALIBRATED, usable),
        map_fit,
        lambda: map(data.read_csi, iterate_chunks(validation, first_dataset.csi.shape)),
        split.position_mm[validation],
        # Pseudo-labels depend on every true label, so they would leak into a held-out fold.
        lambda: (
            cross_validate_radio_map(taps, position_mm, basis, wavelength_mm)
            if len(taps) == len(loaded)
            else []
        ),
    )
    metadata = ModelMetadata(
        software=__version__,
        options=options,
        simulated=any(dataset.simulated for dataset in data.datasets),
        antenna_position_mm=first_dataset.antenna_position_mm.tolist(),
        subcarrier_hz=first_dataset.subcarrier_hz.tolist(),
        parameter_count=sum(parameter.numel() for parameter in config.network.parameters()),
        sample_counts={
            name: len(split.get_indices(subset))
            for subset, name in enumerate(model_format.SUBSET_NAMES[:-1])
        }
        | {model_format.PSEUDO_LABELLED_KEY: len(taps) - len(loaded)},
        calibration=locator.calibration,
        validation_error_mm=errors_mm,
        history=history,
        unusable_antennas=np.compress(~usable, options.antennas).tolist(),
        excluded_samples=data.count_excluded(),
    )
    earlier_states = data.list_earlier_states(options.architecture == "paper")
    labels_mm = np.concatenate([dataset.position_mm[dataset.usable] for dataset in data.datasets])
    for file, arrays in (
        (model_format.TAP_BASIS_FILE, basis),
        (model_format.COVERAGE_FILE, coverage),
        (model_format.FINGERPRINTS_FILE, fingerprints),
        (model_format.HEIGHTS_FILE, LabelHeights.from_labels(labels_mm, wavelength_mm)),
        (
            model_format.EARLIER_STATES_FILE,
            locator.calibrate_earlier_states(earlier_states, data.read_csi(validation[:32])),
        ),
        (model_format.REFERENCES_FILE, data.read_references()),
    ):
        file.save_arrays(out, arrays)
    if locator.calibration.refined:
        model_format.RADIO_MAP_FILE.save_arrays(out, locator.reference)
    split.write_csv(out / model_format.SPLIT_CSV_FILE)
    write_atomically(
        out / model_format.WEIGHTS_FILE, safetensors.torch.save(config.network.copy_weights())
    )
    write_atomically(out / model_format.ONNX_FILE, graph)
    model_format.save_metadata(out, metadata)


def _create_split(
    datasets: list[Dataset],
    selection: HealthSelection,
    options: TrainingOptions,
    source: Model | None,
) -> Split:
    split = split_samples(
        datasets, options.split, compute_wavelength_mm(datasets[0].subcarrier_hz), options.seed
    )
    if source:
        kind = source.metadata.options.split
        if kind != options.split and np.isin(split.key, source.split.key).any():
            raise InputError(
                f"{source.directory} was trained on these samples, and its split must be kept. "
                f"Give --split {kind}."
            )
        split = split.inherit_subsets(source.split)
    split = split.exclude_other_rows(selection.healthy_rows)
    available_count = len(split.get_indices(Subset.TRAIN))
    if available_count < MIN_POSITIONS // 2 or not len(split.get_indices(Subset.VALIDATION)):
        raise InputError(
            f"Only {available_count} training and {len(split.get_indices(Subset.VALIDATION))} "
            "validation samples have a signal on all usable antennas. See `acquire report`."
        )
    count = available_count if options.sample_count is None else options.sample_count
    if options.sample_count is not None and not MIN_POSITIONS // 2 <= count <= available_count:
        raise InputError(
            f"--samples must be from {MIN_POSITIONS // 2} to the {available_count:,} that the "
            f"split leaves for training, not {count:,}."
        )
    if options.architecture == "default":
        memory_limit = _MAX_TAP_BYTES // (8 * len(options.antennas) * MAX_TAPS)
        count = min(count, memory_limit, _MAX_TRAINING_SAMPLES)
        split = split.limit_subset(Subset.VALIDATION, _MAX_VALIDATION_SAMPLES)
    return split.limit_subset(Subset.TRAIN, count)
