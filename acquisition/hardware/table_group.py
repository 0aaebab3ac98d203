"""Drives several XY-tables concurrently. Each is identified by its number in the testbed."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from acquisition.errors import InputError, UnrecoverableError
from acquisition.testbed import TableConfig, Testbed
from acquisition.utils.arrays import FloatArray
from acquisition.utils.files import lock_exclusively
from drivers.grbl import (
    AlarmError,
    Coroutine,
    FeedHoldError,
    LinkError,
    ResetError,
    Table,
    TableError,
    protocol,
    run_concurrently,
)

# Directions, the homing corner, pull-off and steps; grblHAL's backlash and dual-axis offsets.
LABEL_SETTINGS = (3, 23, 27, 100, 101, 160, 161, 170, 171)


class TableGroup:
    """`reopened` holds the tables whose port was reopened, and may now lead to another table."""

    def __init__(self, testbed: Testbed, drivers: dict[int, Table]) -> None:
        self.configs, self.drivers, self.numbers = testbed.tables, drivers, list(drivers)
        self.reopened: set[int] = set()
        self._origin_set: set[int] = set()  # Tables without switches whose origin is set.
        self._unpowered: set[str] = set()  # Names of tables that were reset or did not answer.

    def describe_controllers(self) -> dict[str, Any]:
        return {
            str(number): {
                "firmware": driver.firmware,
                "settings": {f"${key}": value for key, value in driver.setting_values.items()},
            }
            for number, driver in self.drivers.items()
        }

    def check_travel(self, number: int, room_mm: FloatArray) -> None:
        """Raise InputError if the controller's settings exclude any of (points, 2) in the room."""
        config, driver = self.configs[number], self.drivers[number]
        if config.homing and not driver.settings.homing:
            raise InputError(
                f"{driver.link.name} has homing switched off. Set $22=1 on it (with grblHAL, "
                "list X and Y in $44 to $49) or, if it has no switches, homing = false in the "
                "testbed."
            )
        low, high = driver.get_travel_limits_mm(config.homing)
        targets = config.to_table(room_mm).round(6)
        for axis, name in enumerate("XY"):
            min_mm, max_mm = targets[:, axis].min(), targets[:, axis].max()
            if min_mm < low[axis] or max_mm > high[axis]:
                raise InputError(
                    f"{driver.link.name} would go from {min_mm:g} to {max_mm:g} mm along {name}, "
                    f"beyond its travel of {low[axis]:g} to {high[axis]:g} mm (${130 + axis}). "
                    "Give a smaller --area, or correct its area_mm and margin_mm."
                )

    def get_travel_limits_mm(self, number: int) -> FloatArray:
        """Return the (2, 2) lowest and highest corners in the table's frame."""
        return np.array(self.drivers[number].get_travel_limits_mm(self.configs[number].homing))

    def get_start_positions_mm(self) -> dict[int, FloatArray]:
        """Return each table's position after homing, which is its lowest corner."""
        return {number: self.get_travel_limits_mm(number)[0] for number in self.numbers}

    def to_table(self, room_mm: FloatArray) -> dict[int, FloatArray]:
        """Convert (tables, 2) room positions to each table's frame, clipped to its travel."""
        return {
            number: self.configs[number].to_table(xy).clip(*self.get_travel_limits_mm(number))
            for number, xy in zip(self.numbers, room_mm, strict=True)
        }

    def find_lost_tables(self) -> list[int]:
        return [number for number, driver in self.drivers.items() if driver.position_lost]

    def run_homing(self, numbers: Iterable[int]) -> None:
        """Home the tables. One without switches takes its first position for its origin."""
        run_concurrently([self._home_table(number) for number in numbers])

    def move_to(self, targets_mm: Mapping[int, ArrayLike]) -> None:
        """Move to positions in each table's own frame, and wait for arrival."""
        run_concurrently(
            self.drivers[n].move_to(_to_point(target)) for n, target in targets_mm.items()
        )

    def start_moves(self, targets_mm: Mapping[int, ArrayLike], speed_mm_s: float) -> None:
        """Start moves at a given speed, without waiting. `finish_moves` must follow."""
        run_concurrently(
            self.drivers[n].start_move(_to_point(xy), speed_mm_s) for n, xy in targets_mm.items()
        )

    def finish_moves(self, numbers: Iterable[int]) -> None:
        run_concurrently(self.drivers[number].finish_move() for number in numbers)

    def move_in_room(self, numbers: list[int], room_mm: FloatArray) -> FloatArray:
        """Move to (tables, 2) room positions, and return `get_labels_mm()`."""
        self.move_to(
            {n: self.configs[n].to_table(xy) for n, xy in zip(numbers, room_mm, strict=True)}
        )
        return self.get_labels_mm()

    def get_labels_mm(self) -> FloatArray:
        """Return the (tables, 3) room positions of the users, from the controllers' reports."""
        return np.array(
            [
                (*self.configs[n].to_room(driver.position_mm), self.configs[n].origin_mm[2])
                for n, driver in self.drivers.items()
            ]
        )

    def verify_stationary(self) -> None:
        run_concurrently(driver.verify_stationary() for driver in self.drivers.values())

    def park_switchless_tables(self) -> None:
        """Return each table without switches to its origin, where its next scan must begin."""
        starts_mm = self.get_start_positions_mm()
        self.move_to({n: xy for n, xy in starts_mm.items() if not self.configs[n].homing})

    def can_probe_switches(self, number: int) -> bool:
        return self.configs[number].homing and self.drivers[number].settings.can_probe_switches

    def probe_switches(self, numbers: list[int]) -> list[bool]:
        return run_concurrently(self.drivers[number].probe_switches() for number in numbers)

    def recover_connections(self, failure: Exception) -> bool:
        """Wait for every table to stop, and reconnect those that failed. Some may need homing.

        Returns whether a power loss is likely: several tables, or the only one, were reset or did
        not answer.
        """
        errors = run_concurrently(map(_resynchronise_table, self.drivers.values()))
        for driver, error in zip(self.drivers.values(), errors, strict=True):
            if error and not driver.position_lost and not isinstance(error, FeedHoldError):
                self._unpowered.add(error.name)
        self._unpowered |= {
            e.name for e in (failure, *errors) if isinstance(e, LinkError | ResetError)
        }
        for error in errors:
            if isinstance(error, AlarmError) and error.code in protocol.UNRECOVERABLE_ALARMS:
                raise error
        for number, error in zip(self.numbers, errors, strict=True):
            driver, switchless = self.drivers[number], not self.configs[number].homing
            if switchless and number in self._origin_set and driver.position_lost:
                raise self.create_position_lost_error(
                    number, "was reset, disconnected or stopped by an alarm"
                )
            if error and (
                isinstance(error, FeedHoldError) or (switchless and not driver.position_lost)
            ):
                raise error
            if error:
                self._reopen_port(number)
        unpowered_count, self._unpowered = len(self._unpowered), set()
        return unpowered_count >= min(2, len(self.numbers))

    def create_position_lost_error(self, number: int, cause: str) -> UnrecoverableError:
        return UnrecoverableError(
            f"{self.drivers[number].link.name} {cause}, and has no switches to home on. "
            "Put its carriage at its origin_mm, and continue with --at-origin."
        )

    def _home_table(self, number: int) -> Coroutine[None]:
        if self.configs[number].homing:
            yield from self.drivers[number].run_homing()
        elif number not in self._origin_set:
            yield from self.drivers[number].set_origin()
            self._origin_set.add(number)

    def _reopen_port(self, number: int) -> None:
        old_driver = self.drivers[number]
        run_concurrently([old_driver.stop_motion()])
        old_driver.close()
        new_driver = _open_table(number, self.configs[number])
        new_driver.set_backlash(old_driver.backlash_mm)
        self.reopened.add(number)
        try:
            run_concurrently([new_driver.connect()])
            for key in LABEL_SETTINGS:
                if new_driver.setting_values.get(key) != old_driver.setting_values.get(key):
                    raise UnrecoverableError(
                        f"{new_driver.link.name} reconnected with another ${key}, which shifts "
                        "the labels. "
                        f"Set it back to {old_driver.setting_values.get(key)}."
                    )
        except BaseException:
            new_driver.close()
            raise
        self.drivers[number] = new_driver


@contextmanager
def connect_tables(testbed: Testbed, numbers: list[int]) -> Iterator[TableGroup]:
    """Connect without moving. An exception or Ctrl-C in the block stops all tables."""
    drivers: dict[int, Table] = {}
    with ExitStack() as stack:
        for number in numbers:
            stack.enter_context(_lock_port(number, testbed.tables[number].port))
        stack.callback(_close_tables, drivers)
        for number in numbers:
            drivers[number] = _open_table(number, testbed.tables[number])
        run_concurrently(driver.connect() for driver in drivers.values())
        try:
            yield TableGroup(testbed, drivers)
        except BaseException:
            run_concurrently(driver.stop_motion() for driver in drivers.values())
            raise


def _to_point(target_mm: ArrayLike) -> protocol.Point:
    x, y = np.round(np.asarray(target_mm), 6).tolist()
    return x, y


def _open_table(number: int, config: TableConfig) -> Table:
    return Table(f"Table {number}", config.port, config.baud)


def _close_tables(drivers: dict[int, Table]) -> None:
    with ThreadPoolExecutor(len(drivers) or 1) as pool:  # pyserial sleeps in each socket's close.
        list(pool.map(Table.close, drivers.values()))


def _lock_port(number: int, port: str) -> AbstractContextManager[None]:
    """Lock a port before it is opened: opening resets the board, and pyserial locks no URL."""
    name = str(Path(port).resolve()) if Path(port).exists() else port.casefold()
    port_hash = hashlib.sha256(name.replace("localhost", "127.0.0.1").encode()).hexdigest()[:16]
    lock_path = Path(tempfile.gettempdir(), f"table-{port_hash}.lock")
    return lock_exclusively(lock_path, f"driving table {number} ({port})", mode=0o666)


def _resynchronise_table(driver: Table) -> Coroutine[TableError | None]:
    try:
        yield from driver.resynchronise()
    except TableError as error:
        driver.position_lost |= isinstance(error, LinkError)
        return error
    return None
