"""Training: accuracy in the ray-traced room, speed relative to Keras, and the long runs."""

from pathlib import Path

import numpy as np

from acquisition.plan import plan_scan
from acquisition.scan import scan
from acquisition.simulation import simulate
from acquisition.testbed import create_preset
from benchmarks.targets import (
    check_at_least,
    check_at_most,
    measure_command,
    measure_keras_rates,
    print_figure,
)
from positioning.evaluation import evaluate
from positioning.model import Model
from tests.support import build_command, store_traced_dataset

TARGETS_MM = {"ura": (8, 2, 3), "ula": (6, 0.8, 1.2), "dis": (7, 0.6, 1)}


def run_training(data: Path, out: Path, *options: object) -> tuple[Model, float, float]:
    """Run the command. Returns the model, the duration in s and the peak private memory in GB."""
    duration_s, peak_gb = measure_command(
        build_command("positioning", "train", data, "--out", out, *options)
    )
    return Model(out), duration_s, peak_gb


def benchmark_traced_room(directory: Path) -> None:
    for name, (network_mm, refined_mm, drifted_mm) in TARGETS_MM.items():
        model, duration_s, _ = run_training(
            store_traced_dataset(directory, name, "train").path, directory / name
        )
        test, drifted, restarted = (
            evaluate(model.directory, store_traced_dataset(directory, name, part).path).summary()
            for part in ("test", "drifted", "restarted")
        )
        print_figure(
            f"{name}: nearest neighbour, mm", test["methods"]["nearest_neighbour"]["mean_mm"]
        )
        check_at_most(f"{name}: training, s", duration_s, 180)
        check_at_most(f"{name}: CNN alone, mm", test["methods"]["network"]["mean_mm"], network_mm)
        check_at_most(f"{name}: refined, mm", test["mean_mm"], refined_mm)
        check_at_most(f"{name}: refined on drifted, mm", drifted["mean_mm"], drifted_mm)
        check_at_least(f"{name}: within the radius, %", 100 * test["within_radius"], 93)
        check_at_most(f"{name}: within the radius, %", 100 * test["within_radius"], 97)
        check_at_most(f"{name}: test flagged, %", 100 * test["flagged"], 1)
        check_at_least(f"{name}: restarted flagged, %", 100 * restarted["flagged"], 99)
        calibration_path, recalibrated_directory = (
            store_traced_dataset(directory, name, "restarted-labelled").path,
            directory / f"{name}-again",
        )
        duration_s, _ = measure_command(
            build_command(
                "positioning",
                "recalibrate",
                model.directory,
                calibration_path,
                "--out",
                recalibrated_directory,
            )
        )
        recalibrated = evaluate(
            recalibrated_directory, directory / f"{name}-restarted.h5"
        ).summary()
        check_at_most(f"{name}: recalibrating, s", duration_s, 10)
        check_at_most(
            f"{name}: restarted and recalibrated, mm", recalibrated["mean_mm"], 2 * test["mean_mm"]
        )


def compare_with_keras(directory: Path) -> None:
    data = store_traced_dataset(directory, "ura", "train").path
    metadata = run_training(data, directory / "model", "--model=paper", "--epochs=2")[0].metadata
    (first_s, _), (second_s, _) = metadata.history
    torch_rate, keras_rate = (
        metadata.sample_counts["train"] / (second_s - first_s),
        measure_keras_rates("train")["train"],
    )
    check_at_least(
        f"The paper's CNN ({torch_rate:.0f} samples/s) / Keras ({keras_rate:.0f})",
        torch_rate / keras_rate,
        2,
    )


def compare_with_paper_model(directory: Path) -> None:
    data = store_traced_dataset(directory, "ura", "train").path
    paper_history = np.array(
        run_training(data, directory / "paper", "--model=paper")[0].metadata.history
    )
    default_history = np.array(run_training(data, directory / "default")[0].metadata.history)
    paper_s, paper_mm = paper_history[-1, 0], paper_history[:, 1].min()
    default_s = default_history[default_history[:, 1] <= paper_mm, 0].min(initial=np.inf)
    print_figure(f"The paper's CNN after {len(paper_history)} epochs, mm", paper_mm)
    check_at_most(
        f"Time to that error ({default_s:.0f} s) / its own ({paper_s:.0f} s)",
        default_s / paper_s,
        0.05,
    )


def benchmark_full_scan(directory: Path) -> None:
    full = scan(plan_scan("ura", grid_mm=5), directory / "full.h5")
    off_grid = scan(plan_scan("ura", random=500, seed=0), directory / "random.h5")
    model, duration_s, peak_gb = run_training(full.path, directory / "model")
    test = evaluate(model.directory, off_grid.path).summary()
    print_figure(
        "Flagged; within the radius", f"{test['flagged']:.1%}; {test['within_radius']:.1%}"
    )
    check_at_most("The full scan: training, s", duration_s, 600)
    check_at_most("The full scan: private memory, GB", peak_gb, 4)
    check_at_most("The full scan: error off the grid, mm", test["mean_mm"], 1)


def benchmark_restarted_scan(directory: Path) -> None:
    test = scan(plan_scan("ura", random=250, area_mm=400, seed=0), directory / "test.h5")
    errors_mm = []
    for name, faults in (("steady", []), ("restarted", ["--fault=restart@860"])):
        with simulate(create_preset("ura"), *faults) as testbed:
            data = scan(plan_scan(testbed, grid_mm=10, area_mm=400), directory / f"{name}.h5")
        assert data.epoch.any() == bool(faults)
        model = run_training(data.path, directory / name)[0]
        errors_mm.append(evaluate(model.directory, test.path).summary()["mean_mm"])
    baseline_mm, restarted_mm = errors_mm
    check_at_most(
        f"Restarted halfway ({restarted_mm:.3f} mm) / not ({baseline_mm:.3f})",
        restarted_mm / baseline_mm,
        1.1,
    )


PARTS = {"traced": benchmark_traced_room, "keras-training": compare_with_keras}
LONG_PARTS = {
    "restart": benchmark_restarted_scan,
    "paper": compare_with_paper_model,
    "full-model": benchmark_full_scan,
}
