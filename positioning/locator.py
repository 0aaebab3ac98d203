"""Inference: from CSI to a position, a 95% radius and an out-of-distribution (OOD) flag.

Validation, prediction and serving all use this one code path.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import TypeVar

import numpy as np
import onnxruntime

from acquisition.csi import FrameStatistics, apply_correction, is_empty
from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray
from positioning.features import TapBasis, compute_paper_features, compute_tap_products
from positioning.maps import CoverageMask, Fingerprints, PositionEstimate, RadioMap
from positioning.model_format import ONNX_INPUT, Architecture, UncertaintyCalibration
from positioning.phases import EarlierStates, draw_random_phases, fits_better

_SEARCH_MISMATCH = 0.02  # A fit that is one wavelength off can have a mismatch of a few percent.
_MAX_MISSING_FRACTION = 0.02  # The radius holds with 1 of 64 antennas missing, but not 1 of 16.
_RANDOM_PHASE_BATCHES, _RANDOM_PHASE_BATCH_SIZE, _RANDOM_PHASE_MARGIN = 8, 32, 0.5


@dataclass(frozen=True)
class Locations:
    """Each sample's (x, y), and the radius that contains the true position with 95% probability.

    A sample that is not `recognised` is out of distribution, and has an infinite radius.
    `network_mm` is the CNN's estimate, before refinement on the radio map.
    """

    position_mm: FloatArray
    radius_mm: FloatArray
    recognised: BoolArray
    network_mm: FloatArray


_Batch = TypeVar("_Batch", Locations, PositionEstimate)


def concatenate_batches(batches: Iterable[_Batch]) -> _Batch:
    first, *_ = batch_list = list(batches)
    return type(first)(
        *(np.concatenate([getattr(batch, f.name) for batch in batch_list]) for f in fields(first))
    )


@dataclass(frozen=True)
class Locator:
    """A network and its calibration. With a radio map as `reference`, estimates are refined.

    `network` maps CSI and its taps to (samples, candidates, 2) positions, the most likely first.
    `active_antennas` marks the antennas that had a signal in training.
    """

    basis: TapBasis
    network: Callable[[ComplexArray, ComplexArray], FloatArray]
    reference: RadioMap | Fingerprints
    coverage: CoverageMask
    calibration: UncertaintyCalibration
    active_antennas: BoolArray

    def locate_batch(
        self,
        csi: ComplexArray,
        correction: ComplexArray | None = None,
        earlier: EarlierStates | None = None,
    ) -> Locations:
        """Locate (samples, antennas, subcarriers) CSI, after an (antennas,) phase `correction`.

        A sample that fits poorly is fitted again in each `earlier` state, and takes the best of
        those fits if it is significantly better.
        """
        estimate, network_mm = self.estimate_positions(
            csi
            if correction is None or (correction == 1).all()
            else apply_correction(csi, correction)
        )
        if earlier and len(earlier.corrections):
            estimate, network_mm = self._try_earlier_states(csi, earlier, estimate, network_mm)
        recognised = ~self.detect_out_of_distribution(estimate)
        radius_mm = np.where(
            recognised, estimate.standard_error_mm * self.calibration.radius_factor, np.inf
        )
        return Locations(estimate.position_mm, radius_mm, recognised, network_mm)

    def detect_out_of_distribution(self, estimate: PositionEstimate) -> BoolArray:
        """Flag a mismatch over the calibrated limit, or a position outside the coverage mask."""
        return ~(
            (estimate.mismatch <= self.calibration.mismatch_limit)
            & self.coverage.contains_positions(estimate.position_mm)
        )

    def calibrate_earlier_states(
        self, corrections: ComplexArray, csi: ComplexArray
    ) -> EarlierStates:
        """Return `corrections`, limited to half of the mismatch that random phases reach."""
        csi = np.resize(csi, (_RANDOM_PHASE_BATCH_SIZE, *csi.shape[1:]))
        mismatches = [
            self.estimate_positions(apply_correction(csi, phases))[0].mismatch.min()
            for phases in draw_random_phases(_RANDOM_PHASE_BATCHES, *csi.shape[:2])
            if len(corrections)
        ]
        return EarlierStates(corrections, np.array(_RANDOM_PHASE_MARGIN * min([1.0, *mismatches])))

    def estimate_positions(self, csi: ComplexArray) -> tuple[PositionEstimate, FloatArray]:
        """Return the best fits to (samples, antennas, subcarriers) CSI, and the CNN's estimates.

        Missing antennas bias the fit, so a sample with too many zeros gets a mismatch of 1.
        """
        taps = self.basis.project_csi(csi)
        estimate, network_mm = self._fit_taps(csi, taps)
        missing_counts = (self.active_antennas & (taps[..., 0] == 0)).sum(axis=1)
        estimate.mismatch[missing_counts > _MAX_MISSING_FRACTION * len(self.active_antennas)] = 1
        return estimate, network_mm

    def _try_earlier_states(
        self,
        csi: ComplexArray,
        earlier: EarlierStates,
        estimate: PositionEstimate,
        network_mm: FloatArray,
    ) -> tuple[PositionEstimate, FloatArray]:
        # A fit with wrong phases that passes by chance lies just under the limit.
        high_mismatch_rows = np.flatnonzero(estimate.mismatch > self.calibration.mismatch_limit / 2)
        if not len(high_mismatch_rows) or not len(
            high_mismatch_rows := high_mismatch_rows[
                ~is_empty(
                    csi[high_mismatch_rows], FrameStatistics.from_csi(csi[high_mismatch_rows])
                )
            ]
        ):
            return estimate, network_mm
        alternative, alternative_network_mm = self.estimate_positions(
            apply_correction(csi[high_mismatch_rows, None], earlier.corrections).reshape(
                -1, *csi.shape[1:]
            )
        )
        best = alternative.mismatch.reshape(len(high_mismatch_rows), -1).argmin(axis=1)
        best += np.arange(len(high_mismatch_rows)) * len(earlier.corrections)
        better = fits_better(alternative.mismatch[best], estimate.mismatch[high_mismatch_rows])
        alternative.mismatch[alternative.mismatch > earlier.max_mismatch] = 1
        selected = np.arange(len(csi))
        selected[high_mismatch_rows[better]] = len(csi) + best[better]
        combined = concatenate_batches([estimate, alternative])
        return (
            PositionEstimate(*(values[selected] for values in vars(combined).values())),
            np.concatenate([network_mm, alternative_network_mm])[selected],
        )

    def _fit_taps(
        self, csi: ComplexArray, taps: ComplexArray
    ) -> tuple[PositionEstimate, FloatArray]:
        candidates_mm = self.network(csi, taps)
        network_mm = candidates_mm[:, 0]
        if isinstance(self.reference, Fingerprints):
            mismatch = self.reference.compute_mismatch(taps, network_mm)
            return PositionEstimate(network_mm, np.sqrt(mismatch), mismatch), network_mm
        estimate = self.reference.refine_positions(taps, self.basis.timing_derivative, network_mm)
        if len(high_mismatch_rows := np.flatnonzero(estimate.mismatch > _SEARCH_MISMATCH)):
            start_mm = self.reference.search_locally(
                taps[high_mismatch_rows], candidates_mm[high_mismatch_rows]
            )
            refit = self.reference.refine_positions(
                taps[high_mismatch_rows], self.basis.timing_derivative, start_mm
            )
            better = refit.mismatch < estimate.mismatch[high_mismatch_rows]
            for name, values in vars(refit).items():
                getattr(estimate, name)[high_mismatch_rows[better]] = values[better]
        return estimate, network_mm


def load_onnx_network(
    graph: bytes, architecture: Architecture
) -> Callable[[ComplexArray, ComplexArray], FloatArray]:
    options = onnxruntime.SessionOptions()
    # Idle worker threads spin, and would take CPU time from NumPy and from the server.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if architecture == "default":
        options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def run_network(csi: ComplexArray, taps: ComplexArray) -> FloatArray:
        features = (
            compute_paper_features(csi) if architecture == "paper" else compute_tap_products(taps)
        )
        return np.asarray(session.run(None, {ONNX_INPUT: features})[0], float)

    return run_network
