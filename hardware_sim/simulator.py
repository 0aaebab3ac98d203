"""Assembles the simulated devices, and runs them in one event loop."""

import logging
import random
import selectors
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from acquisition.dataset.replay import Replay
from acquisition.errors import InputError
from acquisition.testbed import Testbed, save_testbed
from hardware_sim.faults import FaultInjector
from hardware_sim.grbl.controller import Controller
from hardware_sim.grbl.reports import OPENBUILDS_SETTINGS
from hardware_sim.grbl.stage import MechanicalErrors
from hardware_sim.grbl.table import SimulatedTable
from hardware_sim.station.channel import Channel
from hardware_sim.station.labview import LabView
from hardware_sim.station.radio import Radio

TESTBED_HEADER = "# Written by hardware-sim, which replaces it on its next run."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SimulatorOptions:
    """The parsed options of `hardware-sim run`, whose help describes them."""

    realtime: bool
    seed: int
    replay_path: Path | None
    skip_count: int
    position_log_path: Path | None
    phase_log_path: Path | None
    mechanical_errors: MechanicalErrors
    pty: bool
    wander: bool
    area_mm: float
    feed_rate_hz: float | None
    backlog_s: float
    latency_s: float | None
    usb_latency_s: float
    clock_error: float
    noise_rms: float
    fault_specs: Sequence[str]
    grbl_settings: Mapping[int, float]


def run_simulator(testbed: Testbed, output_path: Path, options: SimulatorOptions) -> None:
    """Simulate `testbed` until interrupted. Once ready, write its addresses to `output_path`."""
    _remove_previous_testbed(output_path)
    _validate_settings(options.grbl_settings)
    if options.latency_s is not None:
        station = testbed.station.model_copy(update={"latency_s": options.latency_s})
        testbed = testbed.model_copy(update={"station": station})
    source: Channel | Replay
    if replay_path := options.replay_path or testbed.replay:
        source = Replay(replay_path, testbed)
        testbed = source.testbed
        # The recorded CSI does not depend on these tables' errors.
        options = replace(options, mechanical_errors=MechanicalErrors())
    else:
        source = Channel(testbed, options.seed, options.noise_rms)
    start_s = time.perf_counter()

    def get_wall_time_s() -> float:
        return time.perf_counter() - start_s

    with ExitStack() as stack:
        # select() waits to the microsecond, whereas epoll rounds up to a millisecond.
        selector = stack.enter_context(selectors.SelectSelector())
        position_log, phase_log = (
            stack.enter_context(path.open("x")) if path else None
            for path in (options.position_log_path, options.phase_log_path)
        )
        draw_usb_delay_s = partial(random.Random(options.seed).uniform, 0, options.usb_latency_s)
        tables = [
            SimulatedTable(
                controller,
                selector,
                get_wall_time_s,
                realtime=options.realtime,
                pty=options.pty,
                draw_usb_delay_s=draw_usb_delay_s,
            )
            for controller in _create_controllers(testbed, options)
        ]
        radio = Radio(
            testbed,
            tables,
            source,
            position_log=position_log,
            phase_log=phase_log,
            wander=options.wander,
            area_mm=options.area_mm,
            skip_count=options.skip_count,
        )
        period_s, rate_hz = testbed.station.frame_period_s, options.feed_rate_hz
        labview = LabView(
            testbed.station,
            radio.create_payload,
            tables,
            selector,
            get_wall_time_s,
            realtime=options.realtime,
            stride=max(1, round(1 / (rate_hz * period_s))) if rate_hz else 1,
            backlog_s=options.backlog_s,
        )
        FaultInjector(options.fault_specs, options.seed, testbed, tables, radio, labview)
        save_testbed(_replace_addresses(testbed, tables, labview), output_path, TESTBED_HEADER)
        logger.info(
            "Simulating %s. Run `acquire bridge --testbed %s`, and then scan with that testbed.",
            testbed.name,
            output_path,
        )
        devices: list[SimulatedTable | LabView] = [*tables, labview]
        while True:
            timeout_s = min(device.next_wall_time_s for device in devices) - get_wall_time_s()
            for key, _ in selector.select(min(timeout_s, 0.5)):
                key.data()
            for device in devices:
                if device.next_wall_time_s <= get_wall_time_s():
                    device.process_events()


def _remove_previous_testbed(path: Path) -> None:
    if path.exists():
        if not path.read_bytes().startswith(TESTBED_HEADER.encode()):
            raise InputError(
                f"--write-testbed={path} exists and was not written by hardware-sim. "
                "Choose another path."
            )
        path.unlink()  # The file's existence signals that the simulator is ready.


def _validate_settings(settings: Mapping[int, float]) -> None:
    for key, value in settings.items():
        must_be_positive = key in (24, 25, *range(100, 133))
        if key not in OPENBUILDS_SETTINGS or value < 0 or (must_be_positive and not value):
            raise InputError(
                f"--setting={key}={value:g} is invalid. Use a setting number of GRBL 1.1 and a "
                "value of at least 0, or above 0 for $24, $25 and $100 to $132."
            )


def _create_controllers(testbed: Testbed, options: SimulatorOptions) -> list[Controller]:
    rng = np.random.default_rng(options.seed)
    clock_rates = 1 + options.clock_error * (-1) ** np.arange(len(testbed.tables))
    return [
        Controller(
            complex(*rng.uniform(10, 40, 2)) if table.homing else 0j,
            options.grbl_settings if table.homing else {21: 0, 22: 0, **options.grbl_settings},
            has_switches=table.homing,
            clock_rate=clock_rate,
            errors=options.mechanical_errors,
        )
        for table, clock_rate in zip(testbed.tables, clock_rates.tolist(), strict=True)
    ]


def _replace_addresses(testbed: Testbed, tables: list[SimulatedTable], labview: LabView) -> Testbed:
    fields = testbed.model_dump()
    for config, table in zip(fields["tables"], tables, strict=True):
        config["port"] = table.transport.name
    fields["station"].update(feed_host="127.0.0.1", feed_port=labview.transport.port)
    with (
        socket.create_server(("127.0.0.1", 0)) as request_probe,
        socket.create_server(("127.0.0.1", 0)) as live_probe,
    ):
        fields["bridge"].update(
            host="127.0.0.1",
            port=request_probe.getsockname()[1],
            live_port=live_probe.getsockname()[1],
        )
    return Testbed.model_validate({**fields, "simulated": True})
