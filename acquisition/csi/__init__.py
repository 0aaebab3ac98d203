"""Signal processing on CSI arrays, with no hardware or files."""

from acquisition.csi.antenna_health import find_gain_changes, find_silent_antennas, format_antennas
from acquisition.csi.calibration import (
    MAX_ROOM_CHANGE,
    PHASE_TOLERANCE_RAD,
    PhaseEstimate,
    apply_correction,
    estimate_phases,
    fill_unusable,
)
from acquisition.csi.continuity import (
    MAX_SPACING_WAVELENGTHS,
    Discontinuities,
    find_discontinuities,
)
from acquisition.csi.metrics import (
    FrameStatistics,
    average_frames,
    average_subbands,
    compute_csi_distance,
    compute_residual_power,
    estimate_displacement,
    estimate_signal_and_noise,
    find_dead_antennas,
    flatten_csi,
    project_orthogonal,
)
from acquisition.csi.validation import MIN_COHERENCE, FrameFault, FrameValidator, is_empty

__all__ = [
    "MAX_ROOM_CHANGE",
    "MAX_SPACING_WAVELENGTHS",
    "MIN_COHERENCE",
    "PHASE_TOLERANCE_RAD",
    "Discontinuities",
    "FrameFault",
    "FrameStatistics",
    "FrameValidator",
    "PhaseEstimate",
    "apply_correction",
    "average_frames",
    "average_subbands",
    "compute_csi_distance",
    "compute_residual_power",
    "estimate_displacement",
    "estimate_phases",
    "estimate_signal_and_noise",
    "fill_unusable",
    "find_dead_antennas",
    "find_discontinuities",
    "find_gain_changes",
    "find_silent_antennas",
    "flatten_csi",
    "format_antennas",
    "is_empty",
    "project_orthogonal",
]
