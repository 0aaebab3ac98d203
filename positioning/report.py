"""The evaluation report: an HTML page, the error CDF and the error map."""

from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogFormatter, PercentFormatter

from acquisition import pages
from acquisition.utils.arrays import FloatArray
from positioning.evaluation import METHOD_LABELS, Evaluation, format_notes, format_table

_MIN_ERROR_MM = 1e-3
_DECIMAL_FORMATTER = FuncFormatter(lambda value, _: f"{value:g}")


def save_report(evaluation: Evaluation, title: str, output_directory: Path) -> Path:
    """Write report.html, cdf.png and error_map.png, and return the page's path."""
    summary = evaluation.summary()
    curves = {METHOD_LABELS[method]: errors for method, errors in evaluation.errors_mm.items()}
    figures = {
        "cdf": plot_error_cdf(curves, format_sample_count(evaluation, len(evaluation.rows))),
        "error_map": _plot_error_map(evaluation),
    }
    html = pages.render_page(
        "positioning",
        "evaluation.html",
        title=title,
        notes=format_notes(summary),
        rows=format_table(summary),
        figures=figures,
    )
    return pages.save_page(output_directory / "report.html", html, figures, "<h2>Errors</h2>")


def plot_error_cdf(curves: dict[str, FloatArray], title: str) -> Figure:
    figure, axes = pages.create_figure()
    for name, errors_mm in curves.items():
        label = f"{name}: mean {errors_mm.mean():,.2f} mm".replace("$", r"\$")
        axes.ecdf(np.maximum(errors_mm, _MIN_ERROR_MM), label=label)
    axes.set(xscale="log", xlabel="Error (mm)", ylabel="Samples within it", title=title)
    axes.xaxis.set_major_formatter(_DECIMAL_FORMATTER)
    axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0.9, 0.4)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center")
    return figure


def _plot_error_map(evaluation: Evaluation) -> Figure:
    method, errors_mm = next(iter(evaluation.errors_mm.items()))
    errors_mm = np.maximum(errors_mm, _MIN_ERROR_MM)
    order = errors_mm.argsort()
    figure, axes = pages.create_figure()
    points = axes.scatter(
        evaluation.truth_mm[order, 0],
        evaluation.truth_mm[order, 1],
        c=errors_mm[order],
        s=np.clip(30_000 / len(errors_mm), 2, 16),
        norm=LogNorm(float(np.quantile(errors_mm, 0.02)), errors_mm.max()),
        linewidths=0,
    )
    axes.set(
        aspect="equal",
        xlabel="x (mm)",
        ylabel="y (mm)",
        title=format_sample_count(evaluation, len(errors_mm)),
    )
    figure.colorbar(points, label=f"Error (mm): {METHOD_LABELS[method]}", format=_DECIMAL_FORMATTER)
    return figure


def format_sample_count(evaluation: Evaluation, count: int) -> str:
    return f"{count:,} {'simulated ' * evaluation.dataset.simulated}test samples"
