"""Frame validation and displacement estimation, on measured and simulated CSI."""

import numpy as np
import pytest

from acquisition.csi.calibration import apply_correction, estimate_phases
from acquisition.csi.metrics import FrameStatistics, average_frames, estimate_displacement
from acquisition.csi.validation import FrameValidator
from acquisition.hardware.rig import Displacement
from acquisition.testbed import SourceCapabilities
from hardware_sim.station.channel import Channel
from tests.support import SHARED_DATA, create_testbed, needs_data
from tests.truth import compute_phase_agreement

CAPABILITIES = SourceCapabilities.from_testbed(create_testbed())


def load_measured_csi(topology):
    files = sorted((SHARED_DATA / "measured" / f"{topology}_lab_LoS" / "samples").iterdir())
    return np.stack([np.load(file) for file in files]).astype(np.complex64)


def load_static_users():
    return np.load(SHARED_DATA / "measured" / "static_users.npz")["csi"].astype(np.complex64)


def fit_displacement(earlier, stencil, probe_mm=5):
    shift, error = estimate_displacement(earlier, stencil)
    return Displacement(shift * probe_mm, error * probe_mm)


@needs_data
def test_no_measured_frame_is_rejected():
    frames = [
        *load_static_users(),
        *(csi[None] for t in ("URA", "ULA", "DIS") for csi in load_measured_csi(t)),
    ]
    validator = FrameValidator(4, CAPABILITIES)
    validator.static_change[:] = 0

    for csi in frames:
        assert not np.any(
            list(validator.validate_frame(csi, FrameStatistics.from_csi(csi)).values())
        )
    assert not validator.is_changing(
        [FrameStatistics.from_csi(csi) for csi in load_static_users()], 0.5
    ).any()


@needs_data
def test_a_measured_move_of_five_millimetres_is_a_change():
    for first, second in zip(load_measured_csi("ULA"), load_measured_csi("ULA")[1:], strict=False):
        assert FrameValidator(1, CAPABILITIES).is_changing(
            [FrameStatistics.from_csi(first), FrameStatistics.from_csi(second)], 0.5
        )


@needs_data
def test_the_drift_of_users_at_rest_is_no_slip():
    """The gradients are those of measured 5 mm steps on the same array, at another position."""
    steps = np.diff(load_measured_csi("ULA"), axis=0)
    for frames in load_static_users().swapaxes(0, 1):
        centre = average_frames(frames[:16])
        stencil = np.stack([centre, centre + steps[0, :16], centre + steps[5, 16:32]])

        assert all(fit_displacement(frame, stencil).in_position for frame in frames[16:])


@pytest.mark.parametrize("topology", ["ura", "ula", "dis"])
def test_half_a_millimetre_is_detected_in_any_direction_after_a_restart(topology):
    channel = Channel(create_testbed(topology), seed=2)
    positions_mm = np.array([table.origin_mm for table in create_testbed().tables]) + np.array(
        [600, 700, 0]
    )
    angles_rad = np.linspace(0, 2 * np.pi, 8, endpoint=False)
    slips_mm = 0.5 * np.column_stack([np.cos(angles_rad), np.sin(angles_rad), 0 * angles_rad])
    stationary, slipped = (
        channel.measure_csi(positions_mm),
        [channel.measure_csi(positions_mm + slip) for slip in slips_mm],
    )
    channel.randomise_phases()
    stencils = np.array(
        [
            average_frames(np.array([channel.measure_csi(positions_mm + step) for _ in range(16)]))
            for step in ((0, 0, 0), (5, 0, 0), (0, 5, 0))
        ]
    )

    for user in range(4):
        assert fit_displacement(stationary[user], stencils[:, user]).in_position
        assert not any(
            fit_displacement(csi[user], stencils[:, user]).in_position for csi in slipped
        )


def test_a_user_who_is_silent_during_calibration_still_gets_the_receivers_corrections():
    channel, positions_mm = (
        Channel(create_testbed(), seed=0),
        np.array([t.origin_mm for t in create_testbed().tables]),
    )
    reference = channel.measure_csi(positions_mm)
    channel.randomise_phases()
    current = channel.measure_csi(positions_mm)

    silent = apply_correction(current, np.array([[1], [1], [1], [0]]))
    correction = estimate_phases(reference, silent).correction

    assert compute_phase_agreement(reference, apply_correction(current, correction)).min() > 0.999
