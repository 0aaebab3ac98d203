"""Runs one scan under faults or kills, and checks it against the simulator's truth.

The tests and the soak benchmark share it.
"""

import errno
import logging
import random
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from unittest import mock

import h5py
import numpy as np
import psutil

from acquisition import scan
from acquisition.csi import validation
from acquisition.csi.calibration import PhaseEstimate
from acquisition.dataset import Dataset, DatasetWriter
from acquisition.errors import RigError, UnrecoverableError
from acquisition.hardware import capture
from acquisition.hardware.rig import Displacement, connect_station
from acquisition.hardware.table_group import TableGroup, connect_tables
from acquisition.plan import plan_scan
from acquisition.scan import state, visits
from acquisition.scan.audit import revisit
from acquisition.scan.preflight import runner as preflight
from acquisition.scan.retries import RetryHandler
from acquisition.simulation import run_child_process
from acquisition.testbed import load_testbed, save_testbed
from drivers.grbl import LinkError
from drivers.station import client
from hardware_sim.faults import FAULTS
from tests.support import compare_with_truth, create_testbed
from tests.truth import compute_phase_errors_deg, simulate_with_truth

HOST_FAULTS = ("bridge killed", "disk full", "NaN from the bridge")
# No sample after "furniture" matches the truth, as that change is permanent. It has its own test.
ALL_FAULTS = (*(kind for kind in FAULTS if kind != "furniture"), *HOST_FAULTS)
MAX_CORRUPTION = 0.01  # Fraction of power; KU Leuven's static users reach it with noise.
SCAN_TIMEOUT_S = 300


def detect_nothing(*arguments):
    return np.zeros(4, bool)


def return_nothing(*arguments, **options):
    return {}


def find_no_silent_antennas(csi, present):
    return np.zeros((*csi.shape[:-3], csi.shape[-2]), bool)


# Each safeguard's name: (the faults that it detects, the patch that disables it)
GUARDS = {
    "the check for empty frames": (["silent"], (validation, "is_empty", detect_nothing)),
    "the check for clipping": (["clipped"] * 2, (validation, "is_clipped", detect_nothing)),
    "the check for repeats": (
        ["repeated"] * 2,
        (validation.FrameValidator, "is_repeated", detect_nothing),
    ),
    # On a coarser grid, the check for stale frames sees a walker too.
    "the check for change": (
        ["walker", "fine grid"],
        (validation.FrameValidator, "is_changing", detect_nothing),
    ),
    "the check for stale frames": (
        ["lagging"] * 4,
        (validation.FrameValidator, "is_stale", detect_nothing),
    ),
    "the confirmation of rest": (["jog"], (TableGroup, "verify_stationary", lambda _: None)),
    # At this noise, the radio cannot resolve a slip.
    "the audit at the switches": (
        ["slip", "noisy"],
        (TableGroup, "probe_switches", lambda _, n: [1] * len(n)),
    ),
    "the audit by radio": (
        [*["slip"] * 4, *["reset-moving"] * 6],
        (Displacement, "distance_mm", 0.0),
    ),
    "the test of continuity": (
        ["cancelling-slips"],
        (visits.Visits, "find_discontinuities", lambda *_, **__: []),
    ),
    "calibration": (["restart"], (PhaseEstimate, "update_correction", lambda _, c, **__: c)),
    "the check of a sample's epoch": (
        ["relock"],
        (revisit.Revisitor, "_matches_correction", lambda *_: True),
    ),
    "the check of the room": (
        ["reflector"],
        (state.ScanState, "invalidate_visits", return_nothing),
    ),
    "antenna health": (
        ["receiver-dropout"] * 3,
        (capture, "find_silent_antennas", find_no_silent_antennas),
    ),
    "backlash compensation": (["loose belts"], (preflight, "measure_backlash", return_nothing)),
    "the check of the wiring": (["swapped"], (preflight, "check_wiring", return_nothing)),
    "recovery": (
        ["garbled"] * 4,
        (RetryHandler, "run_with_retries", lambda _, action, **__: action()),
    ),
}


# The audit's test of continuity also detects these guards' faults, so it is disabled with them.
CONTINUITY_GUARD = "the test of continuity"
BACKED_UP_GUARDS = (
    "the check for empty frames",
    "the check for clipping",
    "the check for stale frames",
    "the confirmation of rest",
)


@dataclass
class SoakResult:
    failure: str = ""
    injected: list[str] = field(default_factory=list)
    sample_count: int = 0
    max_label_error_mm: float = 0
    max_phase_error_deg: float = 0
    resume_count: int = 0
    kill_count: int = 0
    absent_file_count: int = 0
    lost_s: float = 0


def run_soak_scan(directory, seed, kinds, disabled_guard=None, fly=False):
    """Scan with these faults, and resume as an operator would.

    Every third seed has a table without switches. `disabled_guard` is a key of GUARDS.
    """
    rng, result, out, truth = (
        random.Random(seed),
        SoakResult(),
        directory / "scan.h5",
        directory / "truth.csv",
    )
    switchless = {"homing": False} if seed % 3 == 2 and not disabled_guard else {}
    topology = ["ura", "ula", "dis"][seed // 3 % 3]
    surveyed = {"scale": (1.015, 0.99), "skew_deg": 0.3} if seed % 4 == 1 else {}
    tables = [surveyed, {}, {}, switchless]
    testbed = create_testbed(
        topology, tables=tables, station={"timeout_s": 2}, power_loss_delay_s=0.1
    )
    # In a long list, some faults occur during the preflight, and some during the first audit.
    captures = range(2, 240) if len(kinds) > 10 else range(60, 170)
    captures = range(40, 170) if fly else captures
    options = [f"--fault={kind}@{rng.choice(captures)}" for kind in kinds if kind in FAULTS]
    options += ["--hysteresis=2mm"] * (seed % 2) + ["--noise=0.1"] * ("noisy" in kinds)
    options += ["--backlash=0.8mm"] * (seed % 4 == 3 or "loose belts" in kinds)
    with ExitStack() as stack:
        file = stack.enter_context(
            simulate_with_truth(testbed, directory, f"--seed={seed}", *options)
        )
        if disabled_guard:
            stack.enter_context(mock.patch.object(*GUARDS[disabled_guard][1]))
        if disabled_guard in BACKED_UP_GUARDS:
            stack.enter_context(mock.patch.object(*GUARDS[CONTINUITY_GUARD][1]))
        if "swapped" in kinds:
            _swap_users(file)
        pitch_mm = 0.125 if "fine grid" in kinds else 5
        route = {"grid_mm": pitch_mm, "area_mm": 12 * pitch_mm}
        route |= {"area_mm": 100, "rows_mm": 2.5, "fly": True} if fly else {}
        inject_host_faults = _create_host_fault_injector(
            stack, file, kinds, rng, result, 40 if fly else 150
        )
        worker = threading.Thread(
            target=_scan_until_complete,
            args=(file, out, truth, route, inject_host_faults, result),
            daemon=True,
        )
        worker.start()
        worker.join(SCAN_TIMEOUT_S)
        log = (file.parent / "simulator.log").read_text()
    result.injected += re.findall(r"Fault: (\S+)", log)
    result.failure = "it timed out" if worker.is_alive() else result.failure
    if "swapped" in kinds:
        result.failure = "swapped users made a dataset" * out.exists()
    elif not result.failure:
        _check_against_truth(out, truth, result)
    return result


def run_killed_scan(directory, seed, kill_count):
    """Kill a scan and its resumes at random times, and then complete it."""
    rng, result, out, truth = (
        random.Random(seed),
        SoakResult(),
        directory / "scan.h5",
        directory / "truth.csv",
    )
    with simulate_with_truth(create_testbed(), directory) as file:
        while result.kill_count < kill_count and not result.failure:
            before = Dataset(out) if out.exists() else None
            audited_csi = before and before.csi[before.usable]
            stop_log = _run_and_kill(file, out, rng)
            result.kill_count += 1
            if not out.exists():
                result.absent_file_count += 1
                continue
            with h5py.File(out) as hdf5:
                valid, stops = hdf5["valid"][:], hdf5["stop"][:]
                if before and not np.array_equal(hdf5["csi"][:][before.usable], audited_csi):
                    result.failure = "an audited sample changed"
            lost = [taken_s for taken_s, stop in stop_log[:-1] if not valid[stops == stop].all()]
            result.lost_s = max(result.lost_s, stop_log[-1][0] - min(lost, default=stop_log[-1][0]))
        dataset = scan.resume(out) if out.exists() else scan.scan(plan_scan(file, area_mm=200), out)
    if len(np.unique(dataset.position_mm.round(1), axis=0)) != len(dataset):
        result.failure = "a stop is duplicated"
    _check_against_truth(out, truth, result)
    return result


_LOGGING_SCAN_SCRIPT = """
import os, sys, time
from acquisition import plan
from acquisition.scan import runner as scan, state
record, open_writer = state.ScanState.record_stop, scan.open_writer
def record_and_print(self, stop, *rest):
    record(self, stop, *rest)
    print(time.time(), stop.number, flush=True)
state.ScanState.record_stop = record_and_print
scan.open_writer = lambda *arguments: print("opening", flush=True) or open_writer(*arguments)
file, out = sys.argv[1:]
scan.resume(out) if os.path.exists(out) else scan.scan(plan.plan_scan(file, area_mm=200), out)
"""


def _run_and_kill(file, out, rng):
    """Return the (time, stop) of each recorded stop, followed by the time of the kill."""
    with subprocess.Popen(
        [sys.executable, "-c", _LOGGING_SCAN_SCRIPT, file, out], stdout=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        # Creating the file takes some hundredths of a second, and a resume's audit about two.
        creating = not out.exists() and rng.random() < 0.5
        time.sleep(rng.uniform(0, 0.03 if creating else 4 if out.exists() else 1.5))
        process.kill()
        killed_s = time.time()
        lines = [line.split() for line in process.stdout if line.endswith("\n")]
    return [*((float(taken_s), int(stop)) for taken_s, stop in lines), (killed_s, -1)]


def _scan_until_complete(file, out, truth, route, progress, result):
    logging.disable(logging.WARNING)
    for result.resume_count in range(8):
        try:
            if out.exists():
                dataset = scan.resume(out, at_origin=True, progress=progress)
            else:
                plan = plan_scan(file, **route)
                dataset = scan.scan(plan, out, at_origin=True, progress=progress)
            if dataset.usable.all():
                result.failure = ""
                break
            result.failure = "it left samples invalid"
        except Exception as error:
            result.failure = f"it stopped: {error!r}"
            # A resume may find a port still disconnected. Any other stop must need an operator.
            is_disconnected = result.resume_count and isinstance(error, LinkError)
            if not is_disconnected and not isinstance(
                error, UnrecoverableError | RigError | OSError
            ):
                break
        _move_to_origins(file, truth)
    logging.disable(logging.NOTSET)


def _move_to_origins(file, truth):
    """Move each table without switches to its origin, as an operator would by sight."""
    testbed = load_testbed(file)
    for number, config in enumerate(testbed.tables):
        for _ in range(0 if config.homing else 10):
            time.sleep(0.5)
            with suppress(Exception), connect_tables(testbed, [number]) as tables:
                tables.run_homing([number])
                for _ in range(6):  # Any move may slip, so the last step is a measurement.
                    with connect_station(testbed) as station:
                        station.capture(0.5, 3)
                    last = truth.read_text().split("\n")[-12:-1]
                    room_mm = [row for row in np.loadtxt(last, delimiter=",") if row[1] == number]
                    position_mm = config.to_table(room_mm[-1][2:4])
                    if np.hypot(*position_mm) < 0.05:
                        break
                    tables.drivers[number].set_position(position_mm)
                    tables.move_to({number: (0, 0)})
                break


def _create_host_fault_injector(stack, file, kinds, rng, result, step_count):
    """Return a progress callback that injects each of the HOST_FAULTS at a random stop."""
    fault_by_step, count = (
        {rng.randrange(step_count): kind for kind in kinds if kind in HOST_FAULTS},
        [0],
    )
    write_rows = DatasetWriter._write_rows

    def raise_disk_full_once(self, *arguments):
        DatasetWriter._write_rows = write_rows
        raise OSError(errno.ENOSPC, "No space left on device")

    def corrupt_frames():
        frame, remaining = client._parse_frame, iter(range(rng.randrange(1, 6)))

        def add_nan(*arguments):
            intact = frame(*arguments)
            if next(remaining, None) is None:
                return intact
            csi = intact.csi.copy()
            csi[rng.randrange(len(csi)), 3, 7] = rng.choice([np.nan, np.inf])
            return replace(intact, csi=csi)

        stack.enter_context(mock.patch.object(client, "_parse_frame", add_nan))

    def kill_bridge():
        for process in psutil.Process().children():
            with suppress(psutil.Error):
                if {"bridge", str(file)} <= set(process.cmdline()):
                    process.kill()
                    process.wait()
        log = file.parent / "bridge.log"
        stack.enter_context(
            run_child_process("acquisition.cli", "bridge", "--testbed", file, log=log)
        )

    def inject_due_fault(_):
        kind, count[0] = fault_by_step.get(count[0]), count[0] + 1
        if kind == "bridge killed":
            threading.Timer(rng.uniform(0, 0.01), kill_bridge).start()
        elif kind == "disk full":
            DatasetWriter._write_rows = raise_disk_full_once
        elif kind:
            corrupt_frames()
        result.injected += [kind] * bool(kind)

    return contextmanager(lambda *_: (yield inject_due_fault))


def _swap_users(file):
    testbed = load_testbed(file)
    tables = [table.model_copy(update={"user": table.user ^ 1}) for table in testbed.tables]
    save_testbed(testbed.model_copy(update={"tables": tuple(tables)}), file)


def _check_against_truth(out, truth, result):
    dataset = Dataset(out)
    errors_mm, corruption = compare_with_truth(dataset, truth)
    result.sample_count, result.max_label_error_mm = len(errors_mm), errors_mm.max()
    result.max_phase_error_deg = phase_error_deg = compute_phase_errors_deg(dataset, truth).max()
    for failure, has_failed in {
        "it is incomplete": not dataset.usable.all(),
        f"a label is {result.max_label_error_mm:.2f} mm off": result.max_label_error_mm > 0.5,
        f"a sample is corrupted by {corruption.max():.3f}": corruption.max() > MAX_CORRUPTION,
        f"a calibrated phase is {phase_error_deg:.1f} degrees off": phase_error_deg > 5,
    }.items():
        result.failure = result.failure or failure * bool(has_failed)
