"""Seeded fault injection. The tables at the end map each `--fault` name to its effect."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from acquisition.errors import InputError
from acquisition.testbed import Testbed
from acquisition.utils.arrays import FloatArray
from hardware_sim.grbl.table import SimulatedTable
from hardware_sim.station import impairments
from hardware_sim.station.channel import Channel
from hardware_sim.station.labview import LabView
from hardware_sim.station.radio import Radio
from hardware_sim.transports import TcpTransport

SLIP_MM = 0.56  # Four full steps, at 1/8 microstepping.
WALKING_SPEED_MM_S = 1000.0

ByteFilter = Callable[[bytes], bytes]
logger = logging.getLogger(__name__)


class FaultInjector:
    """Injects each KIND@N at the Nth capture request, and a bare KIND at a random one."""

    def __init__(
        self,
        fault_specs: Sequence[str],
        seed: int,
        testbed: Testbed,
        tables: Sequence[SimulatedTable],
        radio: Radio,
        labview: LabView,
    ) -> None:
        self._rng = np.random.default_rng([seed, 1])
        self._testbed, self._tables, self._radio, self._labview = testbed, tables, radio, labview
        self._schedule = [self._parse_spec(spec) for spec in fault_specs]
        self._capture_count = 0
        self._deferred_actions: list[tuple[int, Callable[[], None]]] = []
        labview.on_token = self._handle_capture

    def _parse_spec(self, spec: str) -> tuple[int, str]:
        kind, separator, capture = spec.lower().partition("@")
        if kind not in FAULTS or (separator and not (capture.isdecimal() and int(capture))):
            raise InputError(
                f"--fault={spec} is invalid. Use KIND or KIND@N, with N of at least 1 and KIND "
                f"one of: {', '.join(FAULTS)}."
            )
        if kind == "unplugged" and not isinstance(self._tables[0].transport, TcpTransport):
            raise InputError(f"--fault={spec} cannot disconnect a pseudo-terminal. Omit --pty.")
        if kind in CHANNEL_FAULTS and not isinstance(self._radio.source, Channel):
            raise InputError(
                f"--fault={spec} needs the simulated channel. Omit the fault or the replay."
            )
        return int(capture or self._rng.integers(80, 140)), kind

    def _handle_capture(self) -> None:
        self._capture_count += 1
        for capture, action in self._deferred_actions:
            if capture == self._capture_count:
                action()
        for capture, kind in self._schedule:
            if capture == self._capture_count:
                logger.info("Fault: %s at capture %d.", kind, capture)
                table = self._tables[int(self._rng.integers(len(self._tables)))]
                if kind in TABLE_FAULTS:
                    TABLE_FAULTS[kind](self, table)
                else:
                    (CHANNEL_FAULTS | STATION_FAULTS)[kind](self)

    def _defer_action(self, capture_count: int | np.integer, action: Callable[[], None]) -> None:
        self._deferred_actions.append((self._capture_count + int(capture_count), action))

    def _create_one_shot_filter(self, corrupt: ByteFilter) -> ByteFilter:
        """Return a filter that applies `corrupt` to one of the next five lines or frames."""
        countdown = iter(range(self._rng.integers(5), -1, -1))
        return lambda data: corrupt(data) if next(countdown, None) == 0 else data

    # The tables

    def run_in_next_move(self, table: SimulatedTable, callback: Callable[[], None]) -> None:
        table.controller.next_move_events.append((self._rng.uniform(0.1, 0.9), callback))

    def reset_controller(self, table: SimulatedTable) -> None:
        table.controller.schedule_event(table.controller.time_s, table.controller.power_up)

    def hold_then_reset(self, table: SimulatedTable) -> None:
        def send_commands() -> None:
            send = table.controller.receive_bytes
            send(b"!")
            table.controller.schedule_event(table.controller.time_s + 0.5, partial(send, b"\x18"))

        self.run_in_next_move(table, send_commands)

    def add_slip(self, table: SimulatedTable) -> complex:
        direction = 1j ** self._rng.integers(4)
        slip_mm = complex(direction * SLIP_MM * self._rng.choice([1, 1, 2, 3]))
        table.controller.stage.pending_slip_mm += slip_mm
        return slip_mm

    def add_cancelling_slips(self, table: SimulatedTable) -> None:
        slip_mm = self.add_slip(table)

        def reverse_slip() -> None:
            table.controller.stage.pending_slip_mm -= slip_mm

        self._defer_action(self._rng.integers(2, 40), reverse_slip)

    def lose_steps(self, table: SimulatedTable) -> None:
        def add_lost_steps(step_count: int) -> None:
            stage = table.controller.stage
            stage.errors = replace(stage.errors, lost_steps=stage.errors.lost_steps + step_count)

        add_lost_steps(2)
        self._defer_action(self._rng.integers(30, 100), partial(add_lost_steps, -2))

    def corrupt_reply(self, table: SimulatedTable, corrupt: ByteFilter) -> None:
        table.reply_filter = self._create_one_shot_filter(corrupt)

    def garble_line(self, line: bytes) -> bytes:
        corrupted, index = bytearray(line), self._rng.integers(len(line))
        corrupted[index] = int(self._rng.choice(np.r_[48:58, self._rng.integers(256)]))
        return bytes(corrupted[: index if self._rng.random() < 0.3 else None])

    def suppress_replies(self, table: SimulatedTable) -> None:
        end_s = time.monotonic() + self._rng.uniform(0.5, 5)
        table.reply_filter = lambda line: line if time.monotonic() > end_s else b""

    def unplug_table(self, table: SimulatedTable, duration_s: float | None = None) -> None:
        if isinstance(table.transport, TcpTransport):
            table.transport.disconnect_for(duration_s or self._rng.uniform(0.1, 2))

    # The channel and the receivers

    @property
    def _channel(self) -> Channel:
        assert isinstance(self._radio.source, Channel)
        return self._radio.source

    def randomise_phases(self) -> None:
        if isinstance(self._radio.source, Channel):
            self._radio.source.randomise_phases()

    def add_phase_jump(self) -> None:
        jump_rad = np.radians(self._rng.uniform(10, 350))
        self._channel.receivers.phase_rad[self._choose_antenna()] += jump_rad

    def add_phase_drift(self) -> None:
        rate_rad_s = np.radians(self._rng.uniform(0.2, 1) * self._rng.choice([-1, 1]))
        duration_s, antenna = self._rng.uniform(20, 60), self._choose_antenna()
        self._channel.receivers.add_drift(antenna, self._labview.time_s, duration_s, rate_rad_s)

    def disable_receiver(self, duration_s: float | None = None) -> None:
        until_s = self._labview.time_s + (duration_s or self._rng.uniform(0.5, 20))
        self._channel.receivers.disable_until(self._choose_antenna(), until_s)

    def add_moving_scatterer(self) -> None:
        centre_mm, heading = self._choose_line()
        step_mm = heading * WALKING_SPEED_MM_S * self._testbed.station.frame_period_s
        self.add_impairment(
            impairments.create_moving_scatterer(self._channel, centre_mm - 3000 * heading, step_mm),
            6000 / WALKING_SPEED_MM_S,
        )

    def add_static_scatterer(self, duration_s: float | None = None) -> None:
        centre_mm, heading = self._choose_line()
        self.add_impairment(
            impairments.create_static_scatterer(self._channel, centre_mm + 2300 * heading, 0.5),
            duration_s or self._rng.uniform(5, 60),
        )

    def _choose_line(self) -> tuple[FloatArray, FloatArray]:
        """Return the tables' centre at a height of 1,100 mm, and a horizontal unit vector."""
        corners_mm = np.concatenate([table.get_corners_mm() for table in self._testbed.tables])
        angle_rad = self._rng.uniform(0, 2 * np.pi)
        heading = np.array([np.cos(angle_rad), np.sin(angle_rad), 0])
        return np.append(corners_mm.mean(axis=0), 1100), heading

    def _choose_antenna(self) -> int:
        antenna = int(self._rng.integers(len(self._testbed.antennas_mm)))
        logger.info("The fault affects antenna %d.", antenna)
        return antenna

    # The base station and its feed

    def add_impairment(
        self, impairment: impairments.Impairment, duration_s: float | None = None
    ) -> None:
        end_s = self._labview.time_s + (duration_s or self._rng.uniform(0.2, 2))
        self._radio.impairments.append(
            lambda frame: impairment(frame) if self._labview.time_s < end_s else frame
        )

    def drop_user(self) -> None:
        # The duration can exceed the time that a scan waits at one stop.
        user, duration_s = int(self._rng.integers(len(self._tables))), self._rng.uniform(0.1, 15)
        self.add_impairment(impairments.create_user_dropout(user, self._rng), duration_s)

    def send_stale_csi(self) -> None:
        """Measure each frame earlier than its frame number implies."""
        lag_s = self._rng.uniform(0.35, 0.9)
        self.add_impairment(
            lambda frame: self._radio.measure_unimpaired(frame.number, frame.time_s - lag_s)
        )

    def reorder_frames(self) -> None:
        delayed_frame, countdown = bytearray(), iter(range(self._rng.integers(2, 8), -1, -1))

        def delay_first(frame: bytes) -> bytes:
            if not delayed_frame:
                delayed_frame.extend(frame)
                return b""
            return frame + delayed_frame if next(countdown, None) == 0 else frame

        self._labview.frame_filter = delay_first

    def truncate_frame(self) -> None:
        self._labview.frame_filter = self._create_one_shot_filter(
            lambda frame: frame[: self._rng.integers(len(frame))]
        )

    def drop_frames(self) -> None:
        countdown = iter(range(self._rng.integers(1, 30)))
        self._labview.frame_filter = lambda frame: frame if next(countdown, None) is None else b""

    def restart_station(self) -> None:
        self._labview.restart_feed(self._rng.uniform(0.1, 1))
        self.randomise_phases()

    def cut_power(self) -> None:
        duration_s = self._rng.uniform(0.1, 1)
        for table in self._tables:
            self.reset_controller(table)
            self.unplug_table(table, duration_s)
        self.restart_station()


# docs/simulator.md describes each fault. Seeded tests sample from FAULTS, so its order matters.
TABLE_FAULTS: dict[str, Callable[[FaultInjector, SimulatedTable], object]] = {
    "reset-moving": lambda injector, table: injector.run_in_next_move(
        table, table.controller.power_up
    ),
    "reset-capturing": FaultInjector.reset_controller,
    "limit": lambda injector, table: injector.run_in_next_move(
        table, table.controller.trigger_hard_limit
    ),
    "hold-reset": FaultInjector.hold_then_reset,
    "jog": lambda _, table: table.controller.jog_externally(0.7),
    "slip": FaultInjector.add_slip,
    "cancelling-slips": FaultInjector.add_cancelling_slips,
    "lost-steps": FaultInjector.lose_steps,
    "garbled": lambda injector, table: injector.corrupt_reply(table, injector.garble_line),
    "lost": partial(FaultInjector.corrupt_reply, corrupt=lambda line: b""),
    "doubled": partial(FaultInjector.corrupt_reply, corrupt=lambda line: 2 * line),
    "mute": FaultInjector.suppress_replies,
    "unplugged": FaultInjector.unplug_table,
}
CHANNEL_FAULTS: dict[str, Callable[[FaultInjector], None]] = {
    "rephase": FaultInjector.randomise_phases,
    "relock": FaultInjector.add_phase_jump,
    "drift": FaultInjector.add_phase_drift,
    "dead-receiver": partial(FaultInjector.disable_receiver, duration_s=np.inf),
    "receiver-dropout": FaultInjector.disable_receiver,
    "walker": FaultInjector.add_moving_scatterer,
    "reflector": FaultInjector.add_static_scatterer,
    "furniture": partial(FaultInjector.add_static_scatterer, duration_s=np.inf),
}
STATION_FAULTS: dict[str, Callable[[FaultInjector], None]] = {
    "zeros": partial(FaultInjector.add_impairment, impairment=impairments.zero_csi),
    "clipped": partial(FaultInjector.add_impairment, impairment=impairments.clip_csi),
    "non-finite": partial(FaultInjector.add_impairment, impairment=impairments.add_non_finite),
    "repeated": lambda injector: injector.add_impairment(impairments.create_frame_repeater()),
    "late": FaultInjector.reorder_frames,
    "lagging": FaultInjector.send_stale_csi,
    "truncated": FaultInjector.truncate_frame,
    "missing": FaultInjector.drop_frames,
    "restart": FaultInjector.restart_station,
    "silent": FaultInjector.drop_user,
    "mains-cut": FaultInjector.cut_power,
}
FAULTS = (*TABLE_FAULTS, *CHANNEL_FAULTS, *STATION_FAULTS)
