"""Helpers for tests and benchmarks: transcripts, testbeds, datasets and simulator ground truth."""

import io
import json
import runpy
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from acquisition.dataset import Dataset, DatasetSpec, SampleBatch, open_writer
from acquisition.testbed import Testbed, create_preset
from hardware_sim.station.channel import Channel
from positioning.cli import app as positioning_app
from tests.truth import match_truth

TRANSCRIPTS = Path(__file__).parent / "transcripts"
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="../shared/data is absent")
TWELVE_TABLES = [
    {"user": n, "port": f"p{n}", "origin_mm": (1500 * (n % 4), 1000 + 1500 * (n // 4), 300)}
    for n in range(12)
]


def load_transcript(name):
    return [json.loads(line) for line in (TRANSCRIPTS / f"{name}.jsonl").read_text().splitlines()]


def create_testbed(name="ura", *, tables=None, station=None, **changes):
    """Return a preset with `changes`. `tables` has a dict of changes for each table to include."""
    fields = create_preset(name).model_dump() | changes
    if tables is not None:
        fields["tables"] = [fields["tables"][n % 4] | table for n, table in enumerate(tables)]
    fields["station"] |= station or {}
    return Testbed.model_validate(fields)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def encode_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def build_command(name, *arguments):
    return [str(Path(sys.executable).parent / name), *map(str, arguments)]


def run_command(name, *arguments, cwd=None):
    return subprocess.run(
        build_command(name, *arguments), capture_output=True, text=True, cwd=cwd, timeout=300
    )


run_acquire, run_positioning = partial(run_command, "acquire"), partial(run_command, "positioning")


def invoke_positioning(*arguments):
    """Run a command in this process, to avoid importing PyTorch again, and return its output."""
    result = CliRunner().invoke(positioning_app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def store_dataset(path, testbed, csi, position_mm):
    """Store these samples as a simulated, audited dataset."""
    users = testbed.find_nearest_table(np.nan_to_num(position_mm[:, :2]))[0]
    spec = DatasetSpec(
        np.array(testbed.antennas_mm), testbed.subcarrier_hz, True, {}, {"user": users}
    )
    with open_writer(path, spec) as writer:
        writer.add_samples(SampleBatch(np.arange(len(csi)), csi, position_mm, audited=True))
    return Dataset(path)


def draw_phases(seed, testbed):
    """Return (users, antennas) unit phasors: the receivers' and users' phases after a restart."""
    rng = np.random.default_rng([seed, 11])
    cycles = rng.random(len(testbed.antennas_mm)) + rng.random((len(testbed.tables), 1))
    return np.exp(2j * np.pi * cycles).astype(np.complex64)


def store_scan(
    path, testbed, csi, position_mm, states, epoch=0, *, time_s=np.nan, reference=True, room=0
):
    """Store `csi` as a scan in which the receivers had the phase offsets `states`.

    `states` has a (users, antennas) array for each epoch, and `epoch` is that of each row. An
    antenna whose state is 0 gives only noise, and is marked. With `reference`, the file has the
    `reference_csi` of the simulated `room`.
    """
    users = testbed.find_nearest_table(np.nan_to_num(position_mm[:, :2]))[0]
    states = np.array([np.broadcast_to(s, draw_phases(0, testbed).shape) for s in states], "c8")
    epoch, rng = np.broadcast_to(epoch, len(csi)), np.random.default_rng(len(csi))
    noise = 0.012 * rng.standard_normal((*csi.shape[:2], 2 * csi.shape[2]), "f4").view("c8")
    row_states = states[epoch, users, :, None]
    raw = np.where(row_states == 0, noise, csi * row_states)
    calibration = np.zeros((len(states) + 1, *states.shape[1:]), np.complex64)
    calibration[:-1] = states[0] * states.conj()
    calibration[0] = states[0] != 0
    columns = {"user": users, "calibration": calibration}
    if reference:
        channel, starts_mm = Channel(testbed, room), np.array([t.origin_mm for t in testbed.tables])
        frames = [channel.measure_csi(starts_mm) for _ in range(2 + len(csi) % 7)][-2:]
        columns["reference_csi"] = (np.mean(frames, axis=0) * states[0, ..., None])[
            np.unique(users)
        ]
    spec = DatasetSpec(
        np.array(testbed.antennas_mm),
        testbed.subcarrier_hz,
        True,
        {"testbed": testbed.model_dump(mode="json")},
        columns,
    )
    with open_writer(path, spec) as writer:
        for number in np.unique(epoch):
            rows = np.flatnonzero(epoch == number)
            writer.add_samples(
                SampleBatch(rows, raw[rows], position_mm[rows], time_s, -1, number, True)
            )
    return Dataset(path)


def simulate_random_samples(testbed, stop_count, side_mm, *, room=0, seed=0, shift_mm=0, **channel):
    """Return CSI and positions at random points of a square on each table, without a scan."""
    model, rng = Channel(testbed, room, **channel), np.random.default_rng(seed)
    positions_mm = np.array([table.origin_mm for table in testbed.tables]) + np.zeros(
        (stop_count, 1, 1)
    )
    positions_mm[..., :2] += 25 + shift_mm + side_mm * rng.random((*positions_mm.shape[:2], 2))
    return np.concatenate([model.measure_csi(stop) for stop in positions_mm]), positions_mm.reshape(
        -1, 3
    )


def store_traced_dataset(directory, topology, part):
    """Store one part of the ray-traced room as a dataset."""
    measure = runpy.run_path(str(SHARED_DATA / "traced" / "expand.py"))["measure"]
    csi, position_mm, _ = measure(SHARED_DATA / "traced" / f"{topology}.npz", part)
    return store_dataset(
        directory / f"{topology}-{part}.h5", create_preset(topology), csi, position_mm
    )


def compare_with_truth(dataset, truth_file):
    """Return each valid sample's label error in mm, and the fraction of its CSI from faults.

    Both are infinite for CSI that the simulator never generated.
    """
    truth, lines, matched = match_truth(dataset, truth_file)
    unmatched_penalty = np.where(matched, 0, np.inf)
    errors_mm = np.linalg.norm(truth[lines, 2:5] - dataset.position_mm[dataset.valid], axis=1)
    return errors_mm + unmatched_penalty, truth[lines, 6] + unmatched_penalty


def compute_label_errors_mm(dataset, truth_file):
    return compare_with_truth(dataset, truth_file)[0]
