"""Semi-supervised learning: densifying a sparse radio map with pseudo-labelled samples.

The unlabelled samples that fit best lie near labelled ones, and are located accurately. A map that
includes them is accurate over a larger area, so each round accepts a larger fraction of the rest.
"""

from dataclasses import replace

import numpy as np

from acquisition.csi import apply_correction
from acquisition.dataset import Dataset
from acquisition.errors import InputError
from acquisition.progress import Progress, no_progress
from acquisition.utils.arrays import ComplexArray, FloatArray, split_into_batches
from positioning.features import TapBasis
from positioning.geometry import compute_position_error_mm
from positioning.locator import concatenate_batches
from positioning.maps import CoverageMask, PositionEstimate, RadioMap
from positioning.phases import draw_random_phases, fits_better, sample_evenly
from positioning.training.mapping.radio_map_fit import RadioMapFit, fit_radio_map
from positioning.training.uncertainty import MAX_MISMATCH_LIMIT

_MAX_VALIDATION_SAMPLES, _PROBE_SAMPLES, _BATCH_SIZE = 1000, 128, 256
_ACCEPTED_FRACTIONS = (0.3, 0.5, 0.7, 0.85, 0.95, 0.95)  # One for each round.


def align_recording(
    dataset: Dataset,
    taps: ComplexArray,
    states: ComplexArray,
    map_fit: RadioMapFit,
    validation_taps: ComplexArray,
    basis: TapBasis,
) -> ComplexArray:
    """Return a recording's taps with the one of the (states, antennas) that fits the map best.

    Without labels no other phases can be measured: a phase gradient is a change of position. So
    the recording is refused if it fits no better than with random phases, while validation does.
    """
    radio_map = map_fit.get_whitened_map()

    def compute_mismatch(samples: ComplexArray, correction: ComplexArray) -> FloatArray:
        probes = samples[sample_evenly(np.arange(len(samples)), _PROBE_SAMPLES)]
        estimate = _locate_on_map(radio_map, apply_correction(probes, correction), basis)
        return np.asarray(np.quantile(estimate.mismatch, 0.25))  # Many samples may be uncovered.

    mismatches = [compute_mismatch(taps, state) for state in states]
    chance = compute_mismatch(taps, draw_random_phases(states.shape[1]))
    expected = compute_mismatch(validation_taps, np.ones_like(states[0]))
    best = int(np.argmin(mismatches))
    if fits_better(expected, chance) and not fits_better(mismatches[best], chance):
        raise InputError(
            f"{dataset.path} does not fit the radio map of the labels. It has other receiver "
            "phases, as after a restart, or was recorded off the scanned area. Add a few labelled "
            "samples from its power-up (`acquire scan --random 20`), or omit it."
        )
    return apply_correction(taps, states[best])


def add_pseudo_labels(
    labelled: tuple[ComplexArray, FloatArray],
    map_fit: RadioMapFit,
    unlabelled: ComplexArray,
    validation: tuple[ComplexArray, FloatArray],
    basis: TapBasis,
    coverage: CoverageMask,
    wavelength_mm: float,
    progress: Progress,
) -> tuple[tuple[ComplexArray, FloatArray], RadioMapFit]:
    """Return the (taps, labels in mm) and the map of the round with the least validation error.

    The pseudo-labelled samples follow the `labelled` ones.
    """
    unlabelled = np.random.default_rng(0).permutation(unlabelled)
    validation_taps, truth_mm = validation[0][:_MAX_VALIDATION_SAMPLES], validation[1]

    def score_map(map_fit: RadioMapFit) -> tuple[RadioMap, float]:
        radio_map = map_fit.get_whitened_map()
        errors_mm = compute_position_error_mm(
            _locate_on_map(radio_map, validation_taps, basis).position_mm,
            truth_mm[:_MAX_VALIDATION_SAMPLES],
        )
        # The square root limits the weight of the few outliers that are a wavelength off.
        return radio_map, float(np.sqrt(errors_mm).mean())

    best, (radio_map, best_score) = (labelled, map_fit), score_map(map_fit)
    with progress("Labelling", len(_ACCEPTED_FRACTIONS), 0) as advance:
        for fraction in _ACCEPTED_FRACTIONS:
            estimate = _locate_on_map(radio_map, unlabelled, basis)
            fits = estimate.mismatch <= np.quantile(estimate.mismatch, fraction).clip(
                max=MAX_MISMATCH_LIMIT
            )
            rows = np.flatnonzero(fits & coverage.contains_positions(estimate.position_mm))
            # One sample per cell, so that a stationary user does not outweigh the true labels.
            cells = (estimate.position_mm[rows] // (wavelength_mm / 8)) @ [1, 1j]
            rows = rows[np.sort(np.unique(cells, return_index=True)[1])]
            taps = np.concatenate([labelled[0], unlabelled[rows]])
            position_mm = np.concatenate([labelled[1], estimate.position_mm[rows]])
            if not (
                denser_fit := fit_radio_map(position_mm, taps, basis, wavelength_mm, no_progress)
            ):
                break
            radio_map, score = score_map(denser_fit)
            advance(1)
            if score >= best_score:
                break
            best, best_score = (
                ((taps, position_mm), replace(denser_fit, aliased=map_fit.aliased)),
                score,
            )
    return best


def _locate_on_map(radio_map: RadioMap, taps: ComplexArray, basis: TapBasis) -> PositionEstimate:
    return concatenate_batches(
        radio_map.refine_positions(batch, basis.timing_derivative, radio_map.search_globally(batch))
        for batch in split_into_batches(taps, _BATCH_SIZE)
    )
