"""Records unlabelled frames, such as those of a hand-held user. No table is used."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from acquisition.csi import FrameStatistics, FrameValidator
from acquisition.dataset import (
    Dataset,
    DatasetKind,
    EventKind,
    SampleBatch,
    check_sample_count,
    open_writer,
)
from acquisition.errors import InputError
from acquisition.hardware.rig import connect_station
from acquisition.plan import select_tables
from acquisition.progress import Progress, no_progress
from acquisition.scan.provenance import create_dataset_spec
from acquisition.simulation import log_if_simulated, provide_hardware
from acquisition.testbed import SourceCapabilities, find_testbed
from acquisition.utils.files import check_destination
from drivers.station.client import StationError

MAX_DURATION_S = 7 * 86400


def record(
    seconds: float,
    out: str | Path,
    *,
    testbed: str | Path | None = None,
    users: int | None = None,
    tables: Sequence[int] | None = None,
    progress: Progress = no_progress,
) -> Dataset:
    """Store the live frames of the next `seconds`. A dropped frame leaves invalid rows."""
    out = Path(out)
    if not 0 < seconds <= MAX_DURATION_S:
        raise InputError(
            f"--seconds must be more than 0 and at most {MAX_DURATION_S:,}, not {seconds:g}."
        )
    check_destination(out, 0)
    description, file = find_testbed(testbed)
    numbers = select_tables(description, users, tables)
    station_users = [description.tables[number].user for number in numbers]
    log_if_simulated(description)
    with (
        provide_hardware(description, file, "--wander") as connected,
        connect_station(connected) as station,
    ):
        stride = station.status().stride
        frame_count = math.ceil(round(seconds / (stride * description.station.frame_period_s), 6))
        check_sample_count(frame_count * len(numbers))
        columns = {"user": np.tile(numbers, frame_count)}
        spec = create_dataset_spec(
            description, columns, {"kind": DatasetKind.RECORDING, "plan": {"seconds": seconds}}
        )
        validator = FrameValidator(len(numbers), SourceCapabilities.from_testbed(description))
        no_labels = np.full((len(numbers), 3), np.nan)
        with open_writer(out, spec) as writer, progress("Frames", frame_count, 0) as advance:
            writer.log_event(EventKind.STARTED)
            # A capture returns only after the feed's backlog, so later frames are current.
            first_expected = station.capture()[0].number + stride
            first_number, last_index = None, -1
            with closing(station.live()) as live:
                for frame in live:
                    if frame.number < first_expected - stride:
                        raise StationError("The base station restarted. Record again.")
                    first_number = frame.number if first_number is None else first_number
                    index = round((frame.number - first_number) / stride)
                    if last_index < index < frame_count:
                        csi = frame.csi[station_users]
                        faults = validator.validate_frame(csi, FrameStatistics.from_csi(csi))
                        valid = ~np.any([*faults.values()], axis=0)
                        rows = index * len(numbers) + np.flatnonzero(valid)
                        writer.add_samples(
                            SampleBatch(
                                rows, csi[valid], no_labels[valid], time.time(), frame.number
                            )
                        )
                        advance(index - last_index)
                        last_index = index
                    if index >= frame_count - 1:
                        break
            writer.commit_samples()
            writer.log_event(EventKind.FINISHED)
    return Dataset(out)
