"""The peer for the scan: bluesky's list_scan over eight soft axes and one detector."""

import time
from pathlib import Path

import h5py
import numpy as np
from bluesky import RunEngine
from bluesky.plans import list_scan
from ophyd import Signal, SoftPositioner

FRAME_SHAPE = (4, 64, 100)


def measure_stop_duration_s(stop_count: int, out: Path) -> float:
    """Time a scan whose axes arrive at once and whose detector holds a ready-made frame."""
    axes = [SoftPositioner(name=f"axis{index}", init_pos=0.0) for index in range(8)]
    detector = Signal(name="csi", value=np.ones(FRAME_SHAPE, np.complex64))
    path = [5.0 * stop for stop in range(stop_count)]
    times = []
    with h5py.File(out, "w") as file:
        csi = file.create_dataset("csi", (stop_count, *FRAME_SHAPE), np.complex64)
        positions = file.create_dataset("position_mm", (stop_count, len(axes)), float)

        def store_event(name: str, document: dict) -> None:
            if name == "event":
                csi[len(times)] = document["data"]["csi"]
                positions[len(times)] = [document["data"][axis.name] for axis in axes]
                times.append(time.perf_counter())

        RunEngine()(list_scan([detector], *(x for axis in axes for x in (axis, path))), store_event)
    out.unlink()
    return (times[-1] - times[0]) / (stop_count - 1)
