"""The simulator and a bridge as child processes, so a preset is scanned like real hardware."""

import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from acquisition.testbed import Testbed, find_testbed, load_testbed, save_testbed
from drivers.errors import HardwareError

START_TIMEOUT_S = 120.0

logger = logging.getLogger(__name__)


def log_if_simulated(testbed: Testbed) -> None:
    if testbed.simulated:
        logger.info("Testbed %s is SIMULATED: no real hardware is used.", testbed.name)


@contextmanager
def simulate(testbed: Testbed | str | Path, *options: str | Path) -> Iterator[Path]:
    """Yield a testbed file that points at a running simulator and bridge.

    `testbed` may also be a file or a preset's name. `options` are those of `hardware-sim run`,
    such as "--realtime".
    """
    if not isinstance(testbed, Testbed):
        testbed = find_testbed(testbed)[0]
    with tempfile.TemporaryDirectory() as directory:
        input_file, running_file = (
            Path(directory, "requested.toml"),
            Path(directory, "testbed.toml"),
        )
        simulator_log, bridge_log = Path(directory, "simulator.log"), Path(directory, "bridge.log")
        save_testbed(testbed, input_file)
        arguments = "run", "--testbed", input_file, "--write-testbed", running_file, *options
        with run_child_process("hardware_sim.cli", *arguments, log=simulator_log) as simulator:
            deadline_s = time.monotonic() + START_TIMEOUT_S
            while not running_file.exists():
                if simulator.poll() is not None or time.monotonic() > deadline_s:
                    output = simulator_log.read_text(errors="replace").strip()
                    raise HardwareError(f"The simulator did not start. {output}")
                time.sleep(0.01)
            with run_child_process(
                "acquisition.cli", "bridge", "--testbed", running_file, log=bridge_log
            ):
                yield running_file


@contextmanager
def provide_hardware(testbed: Testbed, file: Path | None, *options: str) -> Iterator[Testbed]:
    """Yield `testbed` if it has a `file`. Otherwise start a simulator, and yield its testbed."""
    if file:
        yield testbed
    else:
        with simulate(testbed, *options) as running_file:
            yield load_testbed(running_file)


@contextmanager
def run_child_process(
    module: str, *arguments: str | Path, log: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a module in a process that ignores Ctrl-C and exits with this one, even after a kill."""
    # -P prevents a `drivers` package in the working directory from shadowing this project's.
    command = [sys.executable, "-P", "-m", module, *map(str, arguments), "--as-child"]
    with (
        log.open("ab") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
