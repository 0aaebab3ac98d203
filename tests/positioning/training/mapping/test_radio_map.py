import numpy as np
import pytest

from acquisition.progress import no_progress
from positioning.features import TapBasis
from positioning.training.mapping.coverage_fit import fit_coverage_mask
from positioning.training.mapping.radio_map_fit import _is_aliased, fit_radio_map
from tests.support import create_testbed, simulate_random_samples

WAVELENGTH_MM = 114.86


def apply_random_offsets(csi, seed):
    """Give each sample a random common phase, gain and timing offset."""
    phase, gain, timing = np.random.default_rng(seed).standard_normal((3, len(csi), 1, 1))
    cycles = phase + 30e-9 * timing * 180e3 * np.arange(csi.shape[-1])
    return (csi * 10 ** (gain / 4) * np.exp(2j * np.pi * cycles)).astype(np.complex64)


def compute_refined_errors_mm(train, test):
    basis = TapBasis.from_csi(train[0][:256])
    map_fit = fit_radio_map(
        train[1][:, :2], basis.project_csi(train[0]), basis, WAVELENGTH_MM, no_progress
    )
    truth_mm = test[1][:, :2]
    estimate = map_fit.get_whitened_map().refine_positions(
        basis.project_csi(test[0]), basis.timing_derivative, truth_mm + np.array([9, -7])
    )
    return np.hypot(*(estimate.position_mm - truth_mm).T)


def test_map_and_refinement_are_invariant_to_phase_gain_and_timing():
    testbed = create_testbed(tables=[{}])
    train, test = (
        simulate_random_samples(testbed, 300, 400),
        simulate_random_samples(testbed, 100, 400, seed=1),
    )

    baseline_mm = compute_refined_errors_mm(train, test)
    impaired_mm = compute_refined_errors_mm(
        (apply_random_offsets(train[0], 0), train[1]), (apply_random_offsets(test[0], 1), test[1])
    )

    assert baseline_mm.mean() < 0.5
    assert impaired_mm.mean() == pytest.approx(baseline_mm.mean(), rel=0.1)


def test_long_dense_area_is_accurate_across_tile_boundaries():
    testbed = create_testbed("dis", tables=[{}])
    csi, position_mm = simulate_random_samples(testbed, 4000, np.array([1900, 150]))

    errors_mm = compute_refined_errors_mm(
        (csi[300:], position_mm[300:]), (csi[:300], position_mm[:300])
    )

    assert errors_mm.max() < 0.5


def test_sparse_samples_give_no_map():
    csi, position_mm = simulate_random_samples(create_testbed(tables=[{}]), 30, 3000)
    basis = TapBasis.from_csi(csi)

    assert (
        fit_radio_map(position_mm[:, :2], basis.project_csi(csi), basis, WAVELENGTH_MM, no_progress)
        is None
    )


def test_coverage_includes_small_holes_but_not_the_gap_between_areas():
    grid = np.mgrid[0:600:5, 0:600:5].reshape(2, -1).T.astype(float)
    with_hole = grid[np.abs(grid - 300).max(axis=1) > 60]
    coverage = fit_coverage_mask(
        np.concatenate([with_hole, grid + np.array([900, 0])]), WAVELENGTH_MM
    )

    assert coverage.contains_positions(np.array([[0, 0], [300, 300], [1495, 595.0]])).all()
    assert not coverage.contains_positions(
        np.array([[750, 300], [-40, 0], [1e7, 0], [-1e7, -1e7]])
    ).any()


def test_coverage_excludes_a_wide_hole():
    grid = np.mgrid[0:600:5, 0:600:5].reshape(2, -1).T.astype(float)
    with_hole = grid[np.abs(grid - 300).max(axis=1) > 100]
    coverage = fit_coverage_mask(with_hole, WAVELENGTH_MM)

    assert coverage.contains_positions(with_hole).all()
    assert not coverage.contains_positions(np.array([[300, 300], [300, 360.0]])).any()


@pytest.mark.parametrize(
    ("rows_mm", "pitch_mm", "angle", "aliased"),
    [
        (35, 10, 0, False),
        (50, 10, 0, True),
        (80, 10, 0.5, True),
        (50, 50, 0, True),
        (5, 5, 0, False),
    ],
)
def test_spatial_aliasing_is_detected(rows_mm, pitch_mm, angle, aliased):
    side_mm = 8 * rows_mm
    grid = np.add.outer(np.arange(0, side_mm, rows_mm), 1j * np.arange(0, side_mm, pitch_mm))
    position = (grid.ravel() * np.exp(1j * angle)).view(float).reshape(-1, 2) / 115

    assert _is_aliased(position) == aliased
    assert not _is_aliased(np.random.default_rng(0).random(position.shape) * side_mm / 115)
