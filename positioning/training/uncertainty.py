"""Calibration on the validation set: the 95% radius and the out-of-distribution threshold."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from acquisition.progress import no_progress
from acquisition.utils.arrays import ComplexArray, FloatArray
from positioning.features import TapBasis
from positioning.geometry import compute_position_error_mm
from positioning.locator import Locator, concatenate_batches
from positioning.maps import PositionEstimate
from positioning.model_format import UncertaintyCalibration
from positioning.training.mapping.radio_map_fit import RadioMapFit, fit_radio_map

UNCALIBRATED = UncertaintyCalibration(refined=False, radius_factor=1, mismatch_limit=1)
_CONFIDENCE = 0.95
_ALIASED_RADIUS_FACTOR = 8  # The largest shortfall between simulated rows 50 to 83 mm apart.
_MIN_CALIBRATION_SAMPLES = 1200  # Gives the radius's coverage a standard error of 0.6%.
_MIN_MISMATCH_LIMIT = 0.05  # A person in the room, or a lower SNR, is still in distribution.
MAX_MISMATCH_LIMIT = 0.6  # Above this, CSI with random phases can fit by chance.


def calibrate_uncertainty(
    unrefined: Locator,
    map_fit: RadioMapFit | None,
    read_batches: Callable[[], Iterable[ComplexArray]],
    truth_mm: FloatArray,
    cross_validate: Callable[[], list[tuple[PositionEstimate, FloatArray]]],
) -> tuple[Locator, dict[str, float]]:
    """Return the better of the unrefined and refined locators, and each one's mean error in mm.

    The radius factor is the split conformal quantile of error over standard error. The mismatch
    limit is 1.25 times the odds of the mismatch's 99.5% quantile. `read_batches` and `truth_mm` are
    the validation set; if it is small, `cross_validate` supplies more (estimates, labels).
    """
    locators = {"network": unrefined}
    if map_fit:
        locators["refined"] = replace(unrefined, reference=map_fit.get_whitened_map())
    estimates = {
        method: concatenate_batches(locator.estimate_positions(csi)[0] for csi in read_batches())
        for method, locator in locators.items()
    }
    means_mm = {
        method: float(compute_position_error_mm(estimate.position_mm, truth_mm).mean())
        for method, estimate in estimates.items()
    }
    method = min(means_mm, key=means_mm.__getitem__)
    refined = method == "refined"
    trials = [
        (estimates[method], truth_mm),
        *(cross_validate() if refined and len(truth_mm) < _MIN_CALIBRATION_SAMPLES else []),
    ]
    estimate, truth_mm = (
        concatenate_batches(estimate for estimate, _ in trials),
        np.concatenate([labels_mm for _, labels_mm in trials]),
    )

    quantile = float(np.quantile(estimate.mismatch, 0.995, method="higher"))
    limit = float(
        np.clip(1.25 * quantile / (1 + 0.25 * quantile), _MIN_MISMATCH_LIMIT, MAX_MISMATCH_LIMIT)
    )
    in_distribution = estimate.mismatch <= max(limit, estimate.mismatch.min())
    ratios = np.sort(
        (compute_position_error_mm(estimate.position_mm, truth_mm) / estimate.standard_error_mm)[
            in_distribution
        ]
    )
    conformal_factor = ratios[min(math.ceil((len(ratios) + 1) * _CONFIDENCE), len(ratios)) - 1]
    widened = bool(refined and map_fit and map_fit.aliased)
    calibration = UncertaintyCalibration(
        refined=refined,
        radius_factor=conformal_factor * (_ALIASED_RADIUS_FACTOR if widened else 1),
        mismatch_limit=limit,
        widened=widened,
    )
    return replace(locators[method], calibration=calibration), means_mm


def cross_validate_radio_map(
    taps: ComplexArray, position_mm: FloatArray, basis: TapBasis, wavelength_mm: float
) -> list[tuple[PositionEstimate, FloatArray]]:
    """Hold out a fifth of the training positions, and return their estimates and labels.

    The estimates are refined on a map of the other positions. The list is empty without such a map.
    """
    held_out = np.unique(position_mm.round(1) @ [1, 1j], return_inverse=True)[1]
    held_out = np.random.default_rng(0).random(held_out.max() + 1)[held_out] < 0.2
    map_fit = fit_radio_map(
        position_mm[~held_out], taps[~held_out], basis, wavelength_mm, no_progress
    )
    if not map_fit or not held_out.any():
        return []
    radio_map = map_fit.get_whitened_map()
    return [
        (
            radio_map.refine_positions(
                taps[held_out], basis.timing_derivative, position_mm[held_out]
            ),
            position_mm[held_out],
        )
    ]
