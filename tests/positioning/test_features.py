"""The tap basis, on measured CSI."""

import numpy as np

from positioning.features import TapBasis
from tests.support import SHARED_DATA, needs_data


@needs_data
def test_taps_retain_99_percent_of_measured_csi():
    files = sorted((SHARED_DATA / "measured" / "ULA_lab_LoS" / "samples").iterdir())
    csi = np.stack([np.load(file) for file in files]).astype(np.complex64)
    components = TapBasis.from_csi(csi).components

    assert 5 <= components.shape[1] <= 10
    assert np.linalg.norm(csi @ components) / np.linalg.norm(csi) > 0.99
