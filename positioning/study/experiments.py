"""The experiments of a study, one model each. All are validated before the first is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from acquisition.dataset import Dataset
from acquisition.errors import InputError
from acquisition.testbed import PRESETS, create_preset
from positioning.geometry import (
    compute_wavelength_mm,
    describe_array_difference,
    select_central_antennas,
)
from positioning.model_format import Subset
from positioning.splits import MIN_POSITIONS, split_samples
from positioning.study import paper
from positioning.training.antenna_health import select_healthy
from positioning.training.inputs import check_heights, find_test_conflict


@dataclass(frozen=True)
class Scenario:
    """A training and a test dataset. `name` is the paper's URA, ULA or DIS, or the file's stem."""

    name: str
    data: Dataset
    test: Dataset


@dataclass(frozen=True)
class Experiment:
    """One model. In Table II it has a `sample_count` and, for transfer learning, a `source`."""

    scenario: Scenario
    antenna_count: int
    sample_count: int | None = None
    source: "Experiment | None" = None

    @property
    def name(self) -> str:
        name = f"{self.scenario.name}-{self.antenna_count}-antennas"
        name += f"-{self.sample_count}-samples" if self.sample_count else ""
        return name + (f"-from-{self.source.scenario.name}" if self.source else "")


def open_scenarios(data: Sequence[str | Path], tests: Sequence[str | Path]) -> list[Scenario]:
    if not data:
        raise InputError("`data` is empty. Give a dataset for each topology.")
    if tests and len(tests) != len(data):
        raise InputError(f"Give --test once for each of the {len(data)} datasets, in their order.")
    datasets = [Dataset(path) for path in data]
    names = [_identify_topology(dataset) for dataset in datasets]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{number}-{dataset.path.stem}" for number, dataset in enumerate(datasets, 1)]
    scenarios = list(map(Scenario, names, datasets, map(Dataset, tests or data)))
    for scenario in scenarios:
        check_heights([scenario.data])
        if conflict := scenario.test.path != scenario.data.path and find_test_conflict(
            scenario.data, scenario.test
        ):
            raise InputError(
                f"{scenario.test.path} cannot test a model of {scenario.data.path}. "
                f"It has {conflict}."
            )
    return scenarios


def plan_antenna_experiments(
    scenarios: list[Scenario], antennas: Sequence[int] | None
) -> list[Experiment]:
    """Return Table I. By default it has the whole array and the paper's smaller antenna counts."""
    experiments = []
    for scenario in scenarios:
        position_mm = scenario.data.antenna_position_mm
        defaults = [*(n for n in paper.ANTENNA_COUNTS if n < len(position_mm)), len(position_mm)]
        experiments += [
            # The selection raises InputError for a count that the array cannot supply.
            Experiment(scenario, len(select_central_antennas(position_mm, count)))
            for count in sorted(set(antennas or defaults))
        ]
    return experiments


def plan_transfer_experiments(
    antenna_experiments: list[Experiment], samples: Sequence[int] | None
) -> list[Experiment]:
    """Return Table II: from the URA to the ULA, or else from the first dataset to the second.

    Both use their largest antenna count. The default sample counts are those of the paper that
    the target's training set can supply.
    """
    largest = {experiment.scenario.name: experiment for experiment in antenna_experiments}
    names = (
        paper.TRANSFER_TOPOLOGIES
        if set(paper.TRANSFER_TOPOLOGIES) <= largest.keys()
        else list(largest)[:2]
    )
    pair = [largest[name] for name in names]
    shapes = {
        (experiment.antenna_count, len(experiment.scenario.data.subcarrier_hz))
        for experiment in pair
    }
    if len(pair) < 2 or len(shapes) > 1:
        if samples:
            raise InputError("--samples needs two datasets with as many antennas and subcarriers.")
        return []
    source, target = pair
    data = target.scenario.data
    split = split_samples([data], "random", compute_wavelength_mm(data.subcarrier_hz), 0)
    split = split.exclude_other_rows(select_healthy([data]).healthy_rows)
    min_count, max_count = MIN_POSITIONS // 2, len(split.get_indices(Subset.TRAIN))
    if samples and not min_count <= min(samples) <= max(samples) <= max_count:
        raise InputError(f"--samples must be from {min_count} to the {max_count:,} of {data.path}.")
    counts = (
        [n for n in paper.SAMPLE_COUNTS if n <= max_count]
        if samples is None
        else sorted(set(samples))
    )
    return [
        Experiment(target.scenario, target.antenna_count, count, start)
        for count in counts
        for start in (source, None)
    ]


def _identify_topology(dataset: Dataset) -> str:
    array = dataset.antenna_position_mm, dataset.subcarrier_hz
    for preset in map(create_preset, PRESETS):
        if np.isfinite(array[0]).all() and not describe_array_difference(
            array, (preset.antennas_mm, preset.subcarrier_hz)
        ):
            return preset.name.upper()
    return dataset.path.stem
