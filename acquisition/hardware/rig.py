"""A testbed's tables and base station, connected, and the measurements that need both."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from acquisition.csi import estimate_displacement, find_silent_antennas
from acquisition.errors import InputError
from acquisition.hardware.capture import Capture, CsiCapturer
from acquisition.hardware.frame_buffer import FrameBuffer
from acquisition.hardware.table_group import TableGroup, connect_tables
from acquisition.plan.kinematics import PROBES_PER_WAVELENGTH
from acquisition.testbed import Testbed
from acquisition.utils.arrays import ComplexArray, FloatArray
from drivers.station.client import Station

MIN_SLIP_MM = 0.25  # Under half of the smallest slip: four full steps at OpenBuilds' settings.
_MAX_LIMIT_MM = 2.5  # For a sample far from its position, the fit's limit exceeds 3 mm.
_MIN_STANDARD_ERRORS = 6  # KU Leuven's static users reach five.


@dataclass(frozen=True)
class Displacement:
    """The (2,) offset of an earlier sample from its table's present position, and its error."""

    offset_mm: FloatArray
    error_mm: float

    @property
    def distance_mm(self) -> float:
        return float(np.hypot(*self.offset_mm))

    @property
    def limit_mm(self) -> float:
        """The smallest offset that counts as lost steps."""
        return max(MIN_SLIP_MM, _MIN_STANDARD_ERRORS * self.error_mm)

    @property
    def is_conclusive(self) -> bool:
        return self.limit_mm < _MAX_LIMIT_MM

    @property
    def in_position(self) -> bool:
        return self.is_conclusive and self.distance_mm < self.limit_mm


@dataclass(frozen=True)
class Rig:
    testbed: Testbed
    tables: TableGroup
    capturer: CsiCapturer
    frame_buffer: FrameBuffer

    @property
    def probe_mm(self) -> float:
        """The length of a move over which the CSI changes measurably, and almost linearly."""
        return self.testbed.wavelength_mm / PROBES_PER_WAVELENGTH

    def capture_at(
        self, positions_mm: Mapping[int, FloatArray], min_frames: int = 2, max_frames: int = 16
    ) -> Capture:
        """Move tables to positions in their own frames, and capture about a second of frames."""
        self.tables.move_to(positions_mm)
        capture = self.capturer.capture_frames(
            self.capturer.get_frame_count(1, min_frames, max_frames), self.tables.get_labels_mm()
        )
        self.tables.verify_stationary()
        return capture

    def measure_displacements(
        self,
        positions_mm: Mapping[int, FloatArray],
        earlier: Mapping[int, ComplexArray],
        centre: Capture | None = None,
        frame_count: int = 16,
        recent: bool = False,
    ) -> dict[int, Displacement]:
        """Locate each table's `earlier` CSI by the CSI gradient at its position.

        The gradient comes from one probe move along each axis. Without a `centre` capture, the
        tables are also measured at their positions, and end there after a move towards their
        switches. A table with invalid frames is omitted. For `recent` CSI the receivers' phases
        are used too, unless they have changed.
        """
        steps_mm = {
            n: np.where(xy + self.probe_mm < self.tables.get_travel_limits_mm(n)[1], 1, -1)
            * self.probe_mm
            for n, xy in positions_mm.items()
        }
        frame_counts = frame_count // 4, frame_count
        captures = [
            self.capture_at(
                {n: xy + steps_mm[n] * axis_mask for n, xy in positions_mm.items()}, *frame_counts
            )
            for axis_mask in ((0, 1), (1, 0))
        ]
        captures.append(centre or self.capture_at(positions_mm, *frame_counts))
        stencils = np.array([capture.average_csi() for capture in reversed(captures)])
        silent = np.any([capture.silent for capture in captures], axis=0)
        has_subbands = stencils.shape[-1] > 2  # Or the antennas' free gains fit any CSI.
        displacements = {}
        for index, number in enumerate(self.tables.numbers):
            if number in earlier and all(capture.valid[index] for capture in captures):
                csi = earlier[number]
                if (usable := ~(silent | find_silent_antennas(csi[None], np.ones(1, bool)))).any():
                    fits = [
                        estimate_displacement(
                            csi[usable], stencils[:, index][:, usable], common_gain
                        )
                        for common_gain in {not has_subbands, recent or not has_subbands}
                    ]
                    shift, error = min(fits, key=lambda fit: fit[1])
                    displacements[number] = Displacement(
                        shift * steps_mm[number], error * self.probe_mm
                    )
        return displacements


@contextmanager
def connect_rig(testbed: Testbed, numbers: list[int]) -> Iterator[Rig]:
    with connect_tables(testbed, numbers) as tables, connect_station(testbed) as station:
        capturer = CsiCapturer(testbed, station, numbers)
        capturer.read_frames(0, 1)  # Proves that LabVIEW echoes tokens.
        with closing(FrameBuffer(capturer, testbed.station.frame_period_s)) as frame_buffer:
            yield Rig(testbed, tables, capturer, frame_buffer)


@contextmanager
def connect_station(testbed: Testbed) -> Iterator[Station]:
    with closing(Station(testbed.bridge, testbed.station.timeout_s)) as station:
        wait_for_station(station, testbed)
        yield station


def wait_for_station(station: Station, testbed: Testbed) -> None:
    """Wait until frames arrive, and raise InputError if the bridge has another testbed."""
    status = station.wait_until_ready()
    for name, actual, expected in (
        ("(users, antennas, subcarriers)", status.shape, testbed.frame_shape),
        ("frame_period_s", status.frame_period_s, testbed.station.frame_period_s),
        ("latency_s", status.latency_s, testbed.station.latency_s),
        ("station.format", status.format, testbed.station.format),
    ):
        if actual != expected:
            raise InputError(
                f"The bridge has {name} = {actual}, and the testbed {expected}. "
                "Restart the bridge with this testbed file."
            )


def check_origin_known(testbed: Testbed, numbers: list[int], at_origin: bool) -> None:
    switchless = [str(number) for number in numbers if not testbed.tables[number].homing]
    if switchless and not at_origin:
        raise InputError(
            f"Table {', '.join(switchless)} has no switches, so its position is unknown. "
            "Put each such carriage at its origin_mm, then add --at-origin."
        )
