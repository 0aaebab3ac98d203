"""The dataset report. It only reads the dataset, so it does not disturb a running scan."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from acquisition import pages
from acquisition.csi import estimate_signal_and_noise, find_dead_antennas
from acquisition.dataset import Dataset, iterate_chunks, quality
from acquisition.dataset.summary import format_summary, summarise
from acquisition.progress import Progress, no_progress
from acquisition.utils.arrays import FloatArray, IndexArray

MAX_PLOTTED_SAMPLES = 30_000
_MAX_EVENTS = 300


@dataclass(frozen=True)
class _PowerLevels:
    """The (rows, antennas) signal and noise power of the dataset's `rows`."""

    rows: IndexArray
    signal: FloatArray
    noise: FloatArray


def report(
    path: str | Path, out: str | Path | None = None, *, progress: Progress = no_progress
) -> Path:
    """Write the page, by default beside the dataset, and return its path."""
    dataset = Dataset(path)
    out = Path(out or f"{dataset.path.with_suffix('')}.html")
    pages.check_replaceable(out)
    summary = summarise(dataset)
    levels, damaged_count = _measure_power(dataset, progress)
    html = pages.render_page(
        "acquisition.pages",
        "dataset.html",
        title=dataset.path.name,
        summary_lines=format_summary(summary).splitlines(),
        coverage=_plot_coverage(dataset),
        damaged_count=damaged_count,
        power=levels and _build_power_section(dataset, levels),
        antennas=levels and _build_antenna_section(dataset, levels),
        sample=levels and _build_sample_section(dataset, levels),
        timeline=summary["events"] and _build_timeline_section(dataset, summary["events"]),
        provenance=dataset.provenance,
        provenance_json=json.dumps(dataset.provenance, indent=2, ensure_ascii=False),
    )
    return pages.save_page(out, html, figures={})


def _subsample_rows(rows: IndexArray, position_mm: FloatArray) -> IndexArray:
    """Thin `rows` to about MAX_PLOTTED_SAMPLES, evenly in space or, if unlabelled, in time."""
    if len(rows) <= MAX_PLOTTED_SAMPLES or np.isnan(position_mm[rows]).any():
        return rows[:: max(1, -(-len(rows) // MAX_PLOTTED_SAMPLES))]
    cell_mm = max(np.ptp(position_mm[rows], axis=0).max(), 1) / MAX_PLOTTED_SAMPLES**0.5
    cells = ((position_mm[rows] - position_mm[rows].min(axis=0)) // cell_mm).astype(int) @ [1, 1000]
    return np.sort(rows[np.unique(cells, return_index=True)[1]])


def _measure_power(dataset: Dataset, progress: Progress) -> tuple[_PowerLevels | None, int]:
    """Return the levels of intact samples, and the count of those that fail their checksum."""
    valid = dataset.labelled if dataset.labelled.any() else dataset.valid
    sampled = _subsample_rows(np.flatnonzero(valid), dataset.position_mm[:, :2])
    rows, batches = dataset.select_intact(sampled), []
    if not len(rows):
        return None, len(sampled)
    with progress("Reading", len(rows), 0) as advance:
        for chunk in iterate_chunks(rows, dataset.csi.shape):
            batches.append(estimate_signal_and_noise(dataset.csi[chunk]))
            advance(len(chunk))
    signal, noise = np.nan_to_num(np.concatenate(batches, axis=1))
    return _PowerLevels(rows, signal, noise), len(sampled) - len(rows)


def _plot_positions(axes: Axes, position_mm: FloatArray, point_count: int, **style: Any) -> Any:
    axes.set(aspect="equal", xlabel="x (mm)", ylabel="y (mm)")
    axes.locator_params(nbins=6)
    size = np.clip(70_000 / min(point_count, MAX_PLOTTED_SAMPLES), 4, 30)
    return axes.scatter(
        position_mm[:, 0], position_mm[:, 1], size, marker="s", linewidths=0, **style
    )


def _plot_coverage(dataset: Dataset) -> Figure | None:
    planned_mm = dataset.column("target_mm") if dataset.has_array("target_mm") else np.nan
    position_mm = np.where(dataset.labelled[:, None], dataset.position_mm[:, :2], planned_mm)
    if not (has_position := np.isfinite(position_mm).all(axis=1)).any():
        return None
    figure, axes = pages.create_figure()
    for label, colour, selected in (
        ("audited", "#2f7ed8", dataset.usable),
        ("awaiting an audit", "#f0a830", dataset.labelled & ~dataset.audited),
        ("missing", "#555555", has_position & ~dataset.labelled),
    ):
        plotted_mm = position_mm[_subsample_rows(np.flatnonzero(selected), position_mm)]
        _plot_positions(
            axes, plotted_mm, has_position.sum(), color=colour, label=f"{selected.sum():,} {label}"
        )
    for handle in figure.legend(loc="outside lower center", ncols=3).legend_handles:
        handle.set_sizes([40])  # type: ignore[union-attr]
    return figure


def _convert_to_db(signal: FloatArray, noise: FloatArray) -> dict[str, FloatArray]:
    """Return the signal power and the SNR in dB, by axis label."""
    signal_db, noise_db = 10 * np.log10(np.maximum([signal, noise], 1e-12))
    return {"Power (dB)": signal_db, "SNR (dB)": signal_db - noise_db}


def _build_power_section(dataset: Dataset, levels: _PowerLevels) -> dict[str, Any]:
    figures = {}
    for name, values in _convert_to_db(levels.signal.mean(1), levels.noise.mean(1)).items():
        figures[name], axes = pages.create_figure()
        if dataset.labelled.any():
            points = _plot_positions(axes, dataset.position_mm[levels.rows], len(values), c=values)
            figures[name].colorbar(points, label=name)
        else:
            axes.plot(levels.rows, values, ".", markersize=3)
            axes.set(xlabel="Sample", ylabel=name)
    return {"sample_count": len(levels.rows), "figures": figures}


def _build_antenna_section(dataset: Dataset, levels: _PowerLevels) -> dict[str, Any]:
    signal, noise = levels.signal.mean(axis=0), levels.noise.mean(axis=0)
    marked, figures = quality.find_antenna_outages(dataset), {}
    outages = marked + quality.find_unmarked_outages(dataset)
    dead = sorted(
        set(find_dead_antennas(signal, noise)).union(*(outage.antennas for outage in outages))
    )
    for name, values in _convert_to_db(signal, noise).items():
        figures[f"{name} by antenna"], axes = pages.create_figure(height_in=2.6)
        axes.plot(values, "o", color="#2f7ed8", markersize=4)
        axes.plot(dead, values[dead], "X", color="#c0392b", markersize=8)
        axes.set(xlabel="Antenna", ylabel=name)
        axes.grid(alpha=0.3)
    return {
        "dead": dead,
        "outages": [quality.describe_outage(outage.to_json()) for outage in marked],
        "figures": figures,
    }


def _build_sample_section(dataset: Dataset, levels: _PowerLevels) -> dict[str, Any]:
    row = levels.rows[len(levels.rows) // 2]
    figures = {}
    for name, values, colormap in (
        ("Magnitude", np.abs(dataset.csi[row]), "viridis"),
        ("Phase (degrees)", np.angle(dataset.csi[row], deg=True), "twilight"),
    ):
        figures[name], axes = pages.create_figure(height_in=3.6)
        image = axes.imshow(values, colormap, aspect="auto", interpolation="nearest")
        figures[name].colorbar(image, label=name)
        axes.set(xlabel="Subcarrier", ylabel="Antenna")
    return {"row": row, "user": dataset.user[row], "figures": figures}


def _build_timeline_section(dataset: Dataset, events: list[dict[str, Any]]) -> dict[str, Any]:
    figure, axes = pages.create_figure(10, 3.2)
    started_s, kinds = events[0]["time_s"], list(dict.fromkeys(event["kind"] for event in events))
    stored_s = np.sort(dataset.column("time_s")[dataset.valid])
    for line, kind in enumerate(kinds):
        minutes = [(event["time_s"] - started_s) / 60 for event in events if event["kind"] == kind]
        axes.plot(minutes, [line] * len(minutes), "o", alpha=0.7)
    if np.isfinite(stored_s).any():
        minutes = (stored_s[:: 1 + len(stored_s) // 3000] - started_s) / 60
        axes.plot(minutes, [len(kinds)] * len(minutes), "|", color="#555555")
        kinds.append("samples")
    axes.set_yticks(range(len(kinds)), kinds, parse_math=False)
    axes.set(xlabel="Minutes from the start", ylim=(len(kinds) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    rows = [["Time (UTC)", "Event", "Details"]]
    for event in events[-_MAX_EVENTS:]:
        details = [f"{k} {v}" for k, v in event.items() if k not in ("time_s", "kind", "detail")]
        timestamp = datetime.fromtimestamp(event["time_s"], UTC).strftime("%Y-%m-%d %H:%M:%S")
        rows.append([timestamp, event["kind"], f"{event.get('detail', '')} {', '.join(details)}"])
    return {"figure": figure, "event_count": len(events), "rows": rows}
