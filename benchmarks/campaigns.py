"""Cheaper campaigns: fly scans, sparse routes, few labels, and recordings without any."""

from functools import partial
from pathlib import Path

import numpy as np

from acquisition.dataset import Dataset
from acquisition.plan import plan_scan
from acquisition.scan import scan
from acquisition.simulation import simulate
from acquisition.testbed import PRESETS, create_preset
from benchmarks.scan import count_alarms
from benchmarks.targets import check_at_least, check_at_most, measure_command, print_figure
from benchmarks.training import run_training
from positioning.evaluation import evaluate
from tests.support import (
    build_command,
    compute_label_errors_mm,
    store_dataset,
    store_traced_dataset,
)

ADVERSE_TIMING = "--usb-latency=0.016", "--latency=0.2", "--clock-error=0.005"
ROUTES = [
    *(("--fly", f"--rows={rows}mm") for rows in (62.5, 50)),
    *((f"--grid={pitch}mm",) for pitch in (83.3, 50, 35.7)),
]


def run_campaign(
    directory: Path, topology: str, route, simulator=()
) -> tuple[Dataset, float, np.ndarray]:
    """Scan through the command. Returns the dataset, the tables' minutes and the labels' errors.

    The minutes are the radio's, from its first frame to its last: with homing, checks and audits.
    """
    name = "".join([topology, *route, *simulator])
    out, truth = directory / f"{name}.h5", directory / f"{name}.csv"
    with simulate(create_preset(topology), "--truth", truth, *simulator) as testbed:
        measure_command(
            build_command("acquire", "scan", *route, "--testbed", testbed, "--out", out)
        )
    frames = np.loadtxt(truth.read_text().split("\n")[1:-1], delimiter=",", usecols=0)
    dataset = Dataset(out)
    return dataset, np.ptp(frames) / 6000, compute_label_errors_mm(dataset, truth)


def check_labels(name: str, dataset: Dataset, errors_mm: np.ndarray) -> None:
    refused = [event for event in dataset.events() if event["kind"] == "sweep refused"]
    within = np.mean(~(errors_mm > dataset.column("uncertainty_mm")))
    print_figure(f"{name}: samples; sweeps refused", f"{len(errors_mm):,}; {len(refused)}")
    check_at_least(f"{name}: labels within 0.3 mm, %", 100 * np.mean(errors_mm <= 0.3), 99.9)
    check_at_most(f"{name}: worst label, mm", errors_mm.max(), 1)
    check_at_least(f"{name}: labels within their uncertainty, %", 100 * within, 99)


def compute_sweep_period_s(dataset: Dataset) -> float:
    """Return the median time from one sweep to the next."""
    is_first_user = dataset.user == 0
    frames, x_mm = (
        dataset.column("frame")[is_first_user],
        dataset.column("target_mm")[is_first_user, 0],
    )
    starts = np.sort([frames[x_mm == x].min() for x in np.unique(x_mm)])
    return float(np.median(np.diff(starts))) / 100


def benchmark_full_fly(directory: Path) -> None:
    dataset, minutes, errors_mm = run_campaign(directory, "ura", ["--fly"])
    check_at_most("The full 5 mm fly scan, minutes of the tables' time", minutes, 72)
    print_figure("One row, s", compute_sweep_period_s(dataset))
    check_at_most("False alarms", count_alarms(dataset), 0)
    check_labels("Full", dataset, errors_mm)


def benchmark_fly(directory: Path) -> None:
    for name, route, simulator in (
        ("In real time", ["--area=250mm"], ["--realtime"]),
        ("Faster than real time", ["--area=250mm"], []),
        (
            "Adverse timing, in real time",
            ["--area=250mm", "--rows=25mm"],
            ["--realtime", *ADVERSE_TIMING],
        ),
        ("Adverse timing", ["--rows=50mm"], ADVERSE_TIMING),
    ):
        dataset, _, errors_mm = run_campaign(directory, "ura", ["--fly", *route], simulator)
        print_figure(f"{name}: one row, s", compute_sweep_period_s(dataset))
        check_labels(name, dataset, errors_mm)


def benchmark_sparse_routes(
    directory: Path, topologies=PRESETS, routes=(("--fly", "--rows=35.7mm"),)
) -> None:
    for topology in topologies:
        test = scan(plan_scan(topology, random=250, seed=0), directory / f"{topology}.h5")
        for route in routes:
            dataset, minutes, _ = run_campaign(directory, topology, route)
            model = run_training(dataset.path, dataset.path.with_suffix(".model"))[0]
            summary, name = (
                evaluate(model.directory, test.path).summary(),
                f"{topology} {' '.join(route)}",
            )
            if len(routes) == 1:
                check_at_most(f"{name}: minutes", minutes, 12)
                check_at_most(f"{name}: mean error, mm", summary["mean_mm"], 1)
            else:
                print_figure(name, f"{minutes:.1f} minutes, {summary['mean_mm']:.2f} mm")
            print_figure(f"{name}: flagged; in the radius", _format_reliability(summary))


def benchmark_few_labels(directory: Path) -> None:
    data, test = (store_traced_dataset(directory, "ula", part).path for part in ("train", "test"))
    for count, target_mm in ((1000, 7), (500, 20)):
        model = run_training(data, directory / str(count), f"--samples={count}")[0]
        check_at_most(
            f"{count:,} labels, mm", evaluate(model.directory, test).summary()["mean_mm"], target_mm
        )


def benchmark_unlabelled(directory: Path) -> None:
    """The traced room's first samples keep their labels, and the rest lose them."""
    for name, count in (("ula", 250), ("ula", 600)):
        testbed, run_directory = create_preset(name), directory / f"{name}{count}"
        data, test = (
            store_traced_dataset(run_directory, name, "train"),
            store_traced_dataset(run_directory, name, "test").path,
        )
        labelled = store_dataset(
            run_directory / "few.h5", testbed, data.csi[:count], data.position_mm[:count]
        ).path
        no_labels_mm = np.full_like(data.position_mm[count:], np.nan)
        recording = store_dataset(
            run_directory / "walk.h5", testbed, data.csi[count:], no_labels_mm
        ).path
        alone, both = (
            evaluate(
                run_training(labelled, run_directory / str(len(extra)), *extra)[0].directory, test
            ).summary()
            for extra in ([], [recording])
        )
        title = f"{name}, {count} labels: with the rest unlabelled, mm"
        check_at_most(title, both["mean_mm"], round(alone["mean_mm"], 2))
        print_figure(
            "Flagged; in the radius",
            f"{_format_reliability(both)} (labels alone: {_format_reliability(alone)})",
        )


def _format_reliability(summary) -> str:
    return f"{summary['flagged']:.1%}; {summary['within_radius'] or 0:.1%}"


PARTS = {
    "fly": benchmark_fly,
    "sparse": benchmark_sparse_routes,
    "few-labels": benchmark_few_labels,
}
LONG_PARTS = {
    "full-fly": benchmark_full_fly,
    "routes": partial(benchmark_sparse_routes, topologies=["ura"], routes=ROUTES),
    "unlabelled": benchmark_unlabelled,
}
