"""Tracks which receivers have failed during a scan."""

import logging

import numpy as np

from acquisition.csi import format_antennas
from acquisition.dataset import EventKind, EventLogger
from acquisition.utils.arrays import BoolArray, FloatArray, IndexArray

_MIN_SILENT_VISITS = 3  # About a second of a step scan.
_MAX_FADE_WAVELENGTHS = 1 / 4  # A fade to the noise floor is several times narrower.

logger = logging.getLogger(__name__)


class AntennaMonitor:
    """Reports each antenna that stays silent for longer than a fade, and its recovery."""

    def __init__(self, antenna_count: int, wavelength_mm: float, log_event: EventLogger) -> None:
        self.failed = np.zeros(antenna_count, bool)
        self._max_fade_mm, self._log_event = _MAX_FADE_WAVELENGTHS * wavelength_mm, log_event
        self._silent_visits = np.zeros(antenna_count, int)
        self._first_silent_mm = np.zeros((antenna_count, 2))

    def update_status(
        self, silent: BoolArray, position_mm: FloatArray, user_counts: IndexArray
    ) -> bool:
        """Take (visits, antennas) flags at one table's (visits, 2); return whether any changed."""
        if not silent.any() and not self._silent_visits.any():
            return False
        previously_failed = self.failed.copy()
        for visit in np.flatnonzero(user_counts):
            flags, visit_mm, user_count = silent[visit], position_mm[visit], user_counts[visit]
            self._first_silent_mm[self._silent_visits == 0] = visit_mm
            self._silent_visits = (self._silent_visits + 1) * flags
            no_fade = np.hypot(*(self._first_silent_mm - visit_mm).T) > self._max_fade_mm
            persistent = (self._silent_visits >= _MIN_SILENT_VISITS) & (no_fade | (user_count > 1))
            if (newly_failed := persistent & ~self.failed).any():
                logger.warning(
                    "No signal on %s. Continuing with the rest.", format_antennas(newly_failed)
                )
                self._log_event(
                    EventKind.ANTENNA_FAILED, f"No signal on {format_antennas(newly_failed)}."
                )
            if (recovered := self.failed & ~flags).any():
                self._log_event(
                    EventKind.ANTENNA_RECOVERED, f"Signal on {format_antennas(recovered)}."
                )
            self.failed = (self.failed | persistent) & flags
        return not np.array_equal(previously_failed, self.failed)
