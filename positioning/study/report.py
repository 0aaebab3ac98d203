"""A study's results as tables, figures, an HTML page and JSON."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from acquisition import pages
from acquisition.errors import InputError
from acquisition.utils.files import write_atomically
from positioning.evaluation import Evaluation
from positioning.model_format import STUDY_FILE, Architecture, create_study_entry, is_study_file
from positioning.report import plot_error_cdf
from positioning.study import paper
from positioning.study.experiments import Experiment
from positioning.study.lettering import plot_lettering

_METRIC_HEADINGS = ["Mean mm", "Wavelengths", "CNN alone mm", "Test samples", "Paper mm"]
_FIGURE_NAMES = ("cdf_topologies", "cdf_transfer", "lettering")


@dataclass(frozen=True)
class StudyResults:
    model: Architecture
    evaluations: dict[Experiment, Evaluation]

    def summary(self) -> list[dict[str, Any]]:
        """Return each experiment's settings, with the metrics of `positioning evaluate --json`."""
        return [
            create_study_entry(
                experiment.name,
                experiment.scenario.name,
                experiment.antenna_count,
                experiment.sample_count,
                experiment.source.name if experiment.source else None,
                evaluation.summary(),
            )
            for experiment, evaluation in self.evaluations.items()
        ]

    def tables(self) -> dict[str, list[list[str]]]:
        """Return the tables by title. The first row of each is its header."""
        antenna_rows, transfer_rows = (
            [["Topology", "Antennas", *_METRIC_HEADINGS]],
            [["Start", "Samples", *_METRIC_HEADINGS]],
        )
        tables = {"Table I: topology by antennas": antenna_rows}
        for experiment, evaluation in self.evaluations.items():
            name, source = (
                experiment.scenario.name,
                experiment.source and experiment.source.scenario.name,
            )
            if not experiment.sample_count:
                paper_mm = paper.TABLE_I_MM.get(name, {}).get(experiment.antenna_count)
                antenna_rows.append(
                    [name, str(experiment.antenna_count), *_format_metrics(evaluation, paper_mm)]
                )
                continue
            comparable = (
                experiment.antenna_count == paper.ANTENNA_COUNTS[-1]
                and (source, name) == paper.TRANSFER_TOPOLOGIES
            )
            paper_mm = paper.TABLE_II_MM.get(experiment.sample_count) if comparable else None
            transfer_rows.append(
                [
                    source or "scratch",
                    f"{experiment.sample_count:,}",
                    *_format_metrics(evaluation, paper_mm),
                ]
            )
            tables[f"Table II: transfer to {name}, {experiment.antenna_count} antennas"] = (
                transfer_rows
            )
        return tables

    def format_notes(self) -> list[str]:
        simulated = any(evaluation.dataset.simulated for evaluation in self.evaluations.values())
        architecture = "The paper's" if self.model == "paper" else "The default"
        return [
            f"{architecture} CNN on {'SIMULATED' if simulated else 'these'} samples, scored on "
            "held-out samples.",
            '"Paper" is arXiv 1911.11523: its CNN on its own measured data, which is other data.',
        ]

    def plot_figures(self) -> dict[str, Figure]:
        largest = {e.scenario.name: e for e in self.evaluations if not e.sample_count}
        by_topology = {f"{name}, {e.antenna_count} antennas": e for name, e in largest.items()}
        by_transfer = {f"{e.sample_count:,} samples": e for e in self.evaluations if e.source}
        figures = {
            name: plot_error_cdf(
                {label: self.evaluations[e].primary_errors_mm for label, e in experiments.items()},
                title + ", simulated" * any(e.dataset.simulated for e in self.evaluations.values()),
            )
            for name, title, experiments in (
                ("cdf_topologies", "By topology", by_topology),
                ("cdf_transfer", "After transfer", by_transfer),
            )
            if experiments
        }
        *_, best = (by_transfer or by_topology).values()  # The paper plots its best transfer.
        return {**figures, "lettering": plot_lettering(self.evaluations[best], best.name)}


def check_study_replaceable(output_directory: Path) -> None:
    pages.check_replaceable(output_directory / "report.html", "<title>Study: ")
    pages.check_figures_replaceable(output_directory / "report.html", _FIGURE_NAMES)
    if (path := output_directory / STUDY_FILE).exists() and not is_study_file(path):
        raise InputError(f"{path} exists and is not a study summary. Choose another --out.")


def save_study(results: StudyResults, output_directory: Path) -> None:
    check_study_replaceable(output_directory)
    figures = results.plot_figures()
    html = pages.render_page(
        "positioning",
        "study.html",
        title=f"Study: {output_directory.resolve().name}",
        notes=results.format_notes(),
        tables=results.tables(),
        figures=figures,
    )
    pages.save_page(output_directory / "report.html", html, figures)
    write_atomically(
        output_directory / STUDY_FILE, json.dumps(results.summary(), indent=1).encode()
    )


def _format_metrics(evaluation: Evaluation, paper_mm: float | None) -> list[str]:
    summary = evaluation.summary()
    return [
        f"{summary['mean_mm']:,.2f}",
        f"{summary['mean_wavelengths']:.4f}",
        f"{summary['methods']['network']['mean_mm']:,.2f}",
        f"{summary['samples']:,}",
        f"{paper_mm:.2f}" if paper_mm else "",
    ]
