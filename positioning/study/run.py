"""Train and evaluate a study's experiments. Each is an ordinary model, resumable at any epoch."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from acquisition.errors import InputError
from acquisition.progress import Progress, no_progress
from positioning.evaluation import evaluate
from positioning.model import Model
from positioning.model_format import METADATA_FILE, Architecture, Subset
from positioning.study.experiments import (
    Experiment,
    open_scenarios,
    plan_antenna_experiments,
    plan_transfer_experiments,
)
from positioning.study.report import StudyResults, check_study_replaceable, save_study
from positioning.training.train import train
from positioning.training.workspace import check_output_directory

logger = logging.getLogger(__name__)


def study(
    data: Sequence[str | Path],
    out: str | Path,
    *,
    tests: Sequence[str | Path] = (),
    model: Architecture = "default",
    antennas: Sequence[int] | None = None,
    samples: Sequence[int] | None = None,
    epochs: int | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> StudyResults:
    """Run or resume a study in the directory `out`. The arguments are the command's options."""
    out = Path(out)
    check_output_directory(out, "models")
    check_study_replaceable(out)
    experiments = plan_antenna_experiments(open_scenarios(data, tests), antennas)
    experiments += plan_transfer_experiments(experiments, samples)
    directories = {experiment: out / "models" / experiment.name for experiment in experiments}
    finished = {
        experiment
        for experiment in experiments
        if (directories[experiment] / METADATA_FILE).exists()
    }
    for experiment in finished:
        _check_same_options(Model(directories[experiment]), experiment, (model, epochs, seed))

    evaluations = {}
    for number, experiment in enumerate(experiments, 1):
        logger.info("Model %d of %d: %s.", number, len(experiments), experiment.name)
        if experiment not in finished:
            train(
                experiment.scenario.data.path,
                directories[experiment],
                model=model,
                antennas=experiment.antenna_count,
                samples=experiment.sample_count,
                start_from=directories[experiment.source] if experiment.source else None,
                epochs=epochs,
                seed=seed,
                progress=progress,
            )
        evaluations[experiment] = evaluate(directories[experiment], experiment.scenario.test.path)
    results = StudyResults(model, evaluations)
    save_study(results, out)
    return results


def _check_same_options(
    trained: Model, experiment: Experiment, expected: tuple[object, ...]
) -> None:
    options, data = trained.metadata.options, experiment.scenario.data
    if (options.architecture, options.max_epochs, options.seed) != expected:
        cause = "another --model, --epochs or --seed"
    elif Subset.NEW in trained.split.find_subsets(data, np.flatnonzero(data.usable)):
        cause = f"other samples than {data.path} has"
    else:
        return
    raise InputError(f"{trained.directory} was trained with {cause}. Choose another --out.")
