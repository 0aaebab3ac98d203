"""Start the tracker and the HTTP server and, for a preset, the simulator."""

import logging
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import zmq

from acquisition.errors import InputError
from acquisition.simulation import START_TIMEOUT_S, run_child_process, simulate
from acquisition.testbed import Testbed, find_testbed, load_testbed
from drivers.errors import HardwareError
from drivers.station.endpoint import Context, Endpoint, is_loopback
from positioning.model import Model
from positioning.serving.connections import create_server
from positioning.serving.messages import Update
from positioning.serving.web import create_app

_MIN_TOKEN_LENGTH = 16

logger = logging.getLogger(__name__)


def serve(
    model: str | Path,
    *,
    testbed: str | Path | None = None,
    replay: str | Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    zmq_port: int = 5572,
    token: str | None = None,
) -> None:
    """Serve until Ctrl-C. The arguments are the options of `positioning serve`.

    The tracker has a process of its own, so that no HTTP request can delay it.
    """
    if (token or not is_loopback(host)) and not (
        token
        and token.isascii()
        and token.isprintable()
        and len(token.strip()) >= _MIN_TOKEN_LENGTH
    ):
        raise InputError(
            f"Serving on {host} needs a token of {_MIN_TOKEN_LENGTH} ASCII characters or more. "
            "Set POSITIONING_TOKEN."
        )
    loaded_model = Model(model)
    with ExitStack() as stack:
        listener = stack.enter_context(_create_listener(host, port))
        testbed_path = stack.enter_context(_open_testbed_file(loaded_model, testbed, replay))
        rig = load_testbed(testbed_path)
        loaded_model.check_rig(rig.antennas_mm, rig.subcarrier_hz, f"The testbed {rig.name}")
        tracker = stack.enter_context(
            _start_tracker(loaded_model.directory, testbed_path, zmq_port)
        )
        server = create_server(
            create_app(loaded_model, rig, tracker.get_latest_update, host, token)
        )

        def monitor_tracker() -> None:
            advice = ""
            while tracker.process.poll() is None and not stopped.wait(0.2):
                previous_advice, advice = advice, tracker.get_latest_update().advice
                if advice and not previous_advice:
                    logger.warning(advice)
            server.should_exit = True

        stopped, monitor = threading.Event(), threading.Thread(target=monitor_tracker, daemon=True)
        monitor.start()
        stack.callback(monitor.join)
        stack.callback(stopped.set)
        logger.info(
            "Serving %s%s on http://%s:%d and %s.",
            rig.name,
            " (SIMULATED)" * rig.simulated,
            host,
            listener.getsockname()[1],
            Endpoint().format_url(zmq_port),
        )
        server.run([listener])
        tracker.check_running()


class _TrackerProcess:
    """The tracker's process, and the latest update that it published."""

    def __init__(
        self, process: "subprocess.Popen[bytes]", updates: zmq.Socket[bytes], log_path: Path
    ) -> None:
        self.process, self._updates, self._log_path = process, updates, log_path
        self._update = Update(time_s=0, valid_s=0)
        self._lock = threading.Lock()  # A ZMQ socket is not thread-safe.

    def get_latest_update(self) -> Update:
        with self._lock:
            if self._updates.poll(0):
                self._update = Update.model_validate_json(self._updates.recv())
            update = self._update
        if time.time() - update.time_s <= update.valid_s:
            return update
        return Update(
            time_s=time.time(),
            valid_s=0,
            problem="Frames have stopped.",
            frames=update.frames,
            dropped=update.dropped,
        )

    def check_running(self) -> None:
        if self.process.poll() is not None:
            raise HardwareError(
                f"The tracker ended. {self._log_path.read_text(errors='replace')}".strip()
            )


@contextmanager
def _start_tracker(model: Path, testbed: Path, port: int) -> Iterator[_TrackerProcess]:
    # If the port were in use, the subscriber would receive another server's updates.
    _create_listener("127.0.0.1", port, "--zmq-port").close()
    arguments = "track", model, f"--testbed={testbed}", f"--zmq-port={port}"
    with (
        tempfile.TemporaryDirectory() as directory,
        run_child_process(
            "positioning", *arguments, log=(log_path := Path(directory, "tracker.log"))
        ) as process,
        Context() as context,
        context.socket(zmq.SUB) as updates,
    ):
        updates.conflate = 1
        updates.subscribe(b"")
        Endpoint().connect(updates, port)
        tracker, deadline = (
            _TrackerProcess(process, updates, log_path),
            time.monotonic() + START_TIMEOUT_S,
        )
        while not updates.poll(50) and time.monotonic() < deadline:
            tracker.check_running()
        yield tracker


def _create_listener(host: str, port: int, option: str = "--host or --port") -> socket.socket:
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        cause = (error.strerror or "").split(" (")[0]
        raise InputError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another {option}."
        ) from None
    # Accepted sockets inherit this. Without it a reply's body waits 40 ms behind its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _open_testbed_file(
    model: Model, name_or_path: str | Path | None, replay: str | Path | None
) -> Iterator[Path]:
    testbed, testbed_path = find_testbed(name_or_path, replay)
    if testbed_path:
        yield testbed_path
        return
    options = (
        [f"--replay={replay}"]
        if replay
        else [f"--area={_estimate_scanned_side_mm(model, testbed)}"]
    )
    with simulate(testbed, "--realtime", "--wander", *options) as testbed_path:
        yield testbed_path


def _estimate_scanned_side_mm(model: Model, testbed: Testbed) -> float:
    """Return the `--area` of the model's training scan, from its fingerprints' labels."""
    position_mm = model.fingerprints.position_mm
    corners_mm = np.array([table.get_grid_frame()[0] for table in testbed.tables])
    return round(
        float((position_mm - corners_mm[testbed.find_nearest_table(position_mm)[0]]).max()), 1
    )
