"""`acquire move`: manual positioning of one table."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from acquisition.errors import InputError
from acquisition.hardware.table_group import TableGroup, connect_tables
from acquisition.plan import select_tables
from acquisition.scan.preflight.mechanics import MAX_BACKLASH_MM
from acquisition.simulation import provide_hardware
from acquisition.testbed import find_testbed
from acquisition.utils.arrays import FloatArray


class ManualControl:
    """Manual control of a homed table. Positions are millimetres in the table's frame.

    Without limit switches, the origin is the position at connection, and the operator is
    responsible for staying within the travel.
    """

    def __init__(self, tables: TableGroup, number: int) -> None:
        self._tables, self._number = tables, number
        self._driver, self._config = tables.drivers[number], tables.configs[number]
        self._offset_mm = np.zeros(2)
        if not self._config.homing:
            self._offset_mm = np.array(self._driver.settings.travel_mm) / 2
            self._driver.set_position((self._offset_mm[0], self._offset_mm[1]))

    @property
    def position_mm(self) -> FloatArray:
        return np.asarray(self._driver.position_mm - self._offset_mm)

    def to(self, position_mm: ArrayLike) -> None:
        min_mm, max_mm = self._tables.get_travel_limits_mm(self._number) - self._offset_mm
        target_mm = np.asarray(position_mm, float)
        if not ((min_mm - 0.02 <= target_mm) & (target_mm <= max_mm + 0.02)).all():
            raise InputError(
                f"Table {self._number} moves from ({min_mm[0]:g}, {min_mm[1]:g}) to "
                f"({max_mm[0]:g}, {max_mm[1]:g}) mm, and not to "
                f"({target_mm[0]:g}, {target_mm[1]:g})."
            )
        if self._config.homing:
            # Approach from the same side as homing, so that backlash does not bias a survey.
            self._tables.move_to({self._number: (target_mm + MAX_BACKLASH_MM).clip(min_mm, max_mm)})
        self._tables.move_to({self._number: target_mm.clip(min_mm, max_mm) + self._offset_mm})

    def by(self, step_mm: ArrayLike) -> None:
        self.to(self.position_mm + np.asarray(step_mm, float))

    def park(self) -> None:
        """Return to the start position, which is the lower travel limit."""
        self.to(self._tables.get_travel_limits_mm(self._number)[0])

    def describe_position(self) -> str:
        (x, y), (room_x, room_y) = self.position_mm, self._config.to_room(self.position_mm)
        room_text = f", which is ({room_x:.2f}, {room_y:.2f}) in the room" * self._config.homing
        return f"Table {self._number} is at ({x:.2f}, {y:.2f}) mm{room_text}."


@contextmanager
def open_table(number: int, testbed: str | Path | None = None) -> Iterator[ManualControl]:
    """Connect to a table and home it. The base station is not required."""
    configured_testbed, file = find_testbed(testbed)
    numbers = select_tables(configured_testbed, None, [number])
    with (
        provide_hardware(configured_testbed, file) as running_testbed,
        connect_tables(running_testbed, numbers) as tables,
    ):
        tables.run_homing(numbers)
        yield ManualControl(tables, number)
