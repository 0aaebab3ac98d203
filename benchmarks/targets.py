"""Prints each figure beside its target as a Markdown table row, and measures commands."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

missed_targets: list[str] = []


def check_at_most(name: str, value: float, target: float) -> None:
    _record_result(name, value, f"at most {target:,g}", value <= target)


def check_at_least(name: str, value: float, target: float) -> None:
    _record_result(name, value, f"at least {target:,g}", value >= target)


def print_figure(name: str, value: object, target: str = "") -> None:
    if isinstance(value, float):
        value = f"{value:,.0f}" if value >= 1000 else f"{value:.{5 if 99 < value < 100 else 3}g}"
    print(f"| {name} | {value} | {target} |", flush=True)


def measure_command(command: list[str]) -> tuple[float, float]:
    """Run a command. Returns its seconds, and the peak of its private memory in GB."""
    started, peak = time.monotonic(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            memory = psutil.Process(child.pid).memory_info()
            peak = max(peak, memory.rss - memory.shared)
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.02)
    assert child.returncode == 0, command
    return time.monotonic() - started, peak / 1e9


def measure_keras_rates(job: str) -> dict[str, float]:
    """Samples a second of the paper's CNN in Keras, with oneDNN and without: the better of each."""
    command = Path(sys.prefix, "keras/bin/python"), Path(__file__).with_name("keras_cnn.py"), job
    runs = [
        json.loads(
            subprocess.check_output(
                command, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": on}, stderr=subprocess.DEVNULL
            )
        )
        for on in "01"
    ]
    return {name: max(run[name] for run in runs) for name in runs[0]}


def _record_result(name: str, value: float, target: str, met: bool) -> None:
    print_figure(name, float(value), target if met else f"{target}: **missed**")
    if not met:
        missed_targets.append(name)
