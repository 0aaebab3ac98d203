"""Scans on faulty hardware, checked against the simulator's truth."""

import random
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.targets import check_at_least, check_at_most, print_figure
from tests.soak import (
    ALL_FAULTS,
    BACKED_UP_GUARDS,
    CONTINUITY_GUARD,
    GUARDS,
    run_killed_scan,
    run_soak_scan,
)

WORKER_COUNT = 5  # They mostly wait for timeouts.


def run_in_temporary_directory(job, *arguments):
    with tempfile.TemporaryDirectory() as name:
        return job(Path(name), *arguments)


def run_all(job, argument_lists):
    with ProcessPoolExecutor(WORKER_COUNT, max_tasks_per_child=1) as pool:
        futures = [
            pool.submit(run_in_temporary_directory, job, *arguments) for arguments in argument_lists
        ]
        return [future.result() for future in futures]


def draw_faults(seed: int) -> list[str]:
    """Return twenty kinds, and three more slips."""
    return [*random.Random(seed).sample(ALL_FAULTS, 20), "slip", "slip", "cancelling-slips"]


def benchmark_faults(_: Path, fly: bool = False) -> None:
    count = 12 if fly else 46
    scans = [(seed, draw_faults(seed), None, fly) for seed in range(count)]
    results = run_all(run_soak_scan, scans)
    for (seed, *_), result in zip(scans, results, strict=True):
        if result.failure:
            print_figure(f"Seed {seed}", result.failure)
    injected = sum((Counter(result.injected) for result in results), Counter())
    print_figure("Samples", f"{sum(result.sample_count for result in results):,}")
    check_at_least("Faults", injected.total(), 0.95 * 23 * count)
    check_at_least("Kinds of fault", len(injected), len(ALL_FAULTS))
    check_at_most("Worst label, mm", max(result.max_label_error_mm for result in results), 0.5)
    check_at_most(
        "Worst calibrated phase, degrees", max(result.max_phase_error_deg for result in results), 5
    )
    print_figure("Resumes", sum(result.resume_count for result in results))
    check_at_most("Scans that failed", sum(bool(result.failure) for result in results), 0)


def benchmark_kills(_: Path) -> None:
    results = run_all(run_killed_scan, [(seed, 5) for seed in range(40)])
    print_figure("Kills that left no file", sum(result.absent_file_count for result in results))
    for result in filter(lambda result: result.failure, results):
        print_figure("A failure", result.failure)
    check_at_least("Kills", sum(result.kill_count for result in results), 200)
    check_at_most("Most seconds of samples lost", max(result.lost_s for result in results), 1)
    check_at_most("Scans that failed", sum(bool(result.failure) for result in results), 0)


def benchmark_guards(_: Path) -> None:
    """Each guard is patched out in a process of its own, under the faults that it is there for."""
    runs = [(seed, kinds, name) for name, (kinds, _) in GUARDS.items() for seed in (0, 1, 2)]
    failures = dict.fromkeys(GUARDS, "")
    for (_, _, name), result in zip(runs, run_all(run_soak_scan, runs), strict=True):
        failures[name] = failures[name] or result.failure
    for name, failure in failures.items():
        print_figure(f"Without {name}", failure[:110] or "NOTHING FAILS")
    check_at_most(
        "Guards that no fault needs", sum(not failure for failure in failures.values()), 0
    )
    # The control: the same faults, with only the test of continuity disabled.
    controls = [(seed, kinds, CONTINUITY_GUARD) for seed, kinds, n in runs if n in BACKED_UP_GUARDS]
    failed_count = sum(bool(result.failure) for result in run_all(run_soak_scan, controls))
    check_at_most("Control scans that failed", failed_count, 0)


PARTS = {"fly-faults": partial(benchmark_faults, fly=True)}
LONG_PARTS = {"faults": benchmark_faults, "kills": benchmark_kills, "guards": benchmark_guards}
