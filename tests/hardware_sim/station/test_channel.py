"""The simulated channel against the ranges measured on KU Leuven's captures."""

import numpy as np
import pytest

from acquisition.testbed import PRESETS, create_preset
from hardware_sim.station.channel import SPEED_OF_LIGHT_MM_S, Channel, _DelayBasis


def compute_correlation(a, b):
    norms = np.linalg.norm(a, axis=(-2, -1)) * np.linalg.norm(b, axis=(-2, -1))
    return np.abs((a * b.conj()).sum(axis=(-2, -1))) / norms


def draw_positions_mm(testbed, count, side_mm=1240):
    corners_mm = np.array([[*table.get_grid_frame()[0], 400] for table in testbed.tables])
    return corners_mm + np.random.default_rng(0).uniform(0, side_mm, (count, 4, 3)) * (1, 1, 0)


def measure_quantised(testbed, channel, users_mm):
    codec = testbed.create_codec()
    return np.array([codec.decode(codec.encode(channel.measure_csi(p))) for p in users_mm])


@pytest.mark.parametrize("name", PRESETS)
def test_magnitude_rank_and_spatial_correlation_match_measured_ranges(name):
    testbed = create_preset(name)
    users_mm = draw_positions_mm(testbed, 10)
    channels = [Channel(testbed, seed) for seed in range(4)]
    csi, csi_5_mm, csi_10_mm = (
        np.concatenate(
            [
                measure_quantised(testbed, channel, users_mm + np.array([0, y, 0]))
                for channel in channels
            ]
        )
        for y in (0, 5, 10)
    )
    energy = np.linalg.svd(csi, compute_uv=False) ** 2
    first, second, third = np.median(energy / energy.sum(axis=-1, keepdims=True), axis=(0, 1))[:3]
    levels_db = 20 * np.log10(np.abs(csi).mean(axis=-1))

    assert np.array_equal(csi * 256, np.round(csi * 256))
    assert 0.26 <= np.median(np.abs(csi).mean(axis=(-2, -1))) <= 0.62
    assert 0.86 <= first <= 0.96
    assert 0.04 <= second <= 0.12
    assert 0.006 <= third <= 0.015
    assert 2.7 <= np.median(levels_db.std(axis=-1)) <= 6.8
    assert 0.981 <= np.median(compute_correlation(csi, csi_5_mm)) <= 0.993
    assert 0.933 <= np.median(compute_correlation(csi, csi_10_mm)) <= 0.974


def test_static_user_noise_and_phase_jitter_match_measured_ranges():
    testbed = create_preset("ula")
    csi = measure_quantised(
        testbed, Channel(testbed, 0), draw_positions_mm(testbed, 1).repeat(120, axis=0)
    )
    mean = csi.mean(axis=0)
    noise = np.sqrt((np.abs(csi - mean) ** 2).mean())
    phases_deg = np.degrees(np.angle((csi * mean.conj()).sum(axis=(-2, -1))))

    assert 0.016 <= noise <= 0.020
    assert 24 <= 10 * np.log10((np.abs(mean) ** 2).mean() / noise**2) <= 32
    assert compute_correlation(csi, mean).min() >= 0.996
    assert 0.2 <= phases_deg.std() <= 0.5
    assert np.abs(phases_deg).max() <= 2.4


def test_phase_decreases_with_distance():
    testbed = create_preset("ura")
    channel, users_mm = Channel(testbed, 0), draw_positions_mm(testbed, 20)
    offset_mm = np.array([0, 5, 0])
    inner_product = sum(
        np.vdot(channel.compute_noiseless_csi(p), channel.compute_noiseless_csi(p + offset_mm))
        for p in users_mm
    )

    assert -2 * np.pi * 5 / 114.86 < np.angle(inner_product) < -0.1


def test_other_carriages_scatter_and_the_seed_determines_the_room():
    testbed = create_preset("dis")
    users_mm = draw_positions_mm(testbed, 1)[0]
    moved_mm = users_mm + np.array([[0], [1], [1], [1]]) * (50, 50, 0)
    csi = Channel(testbed, 1).compute_noiseless_csi(users_mm)

    assert (
        0.99
        < compute_correlation(csi[0], Channel(testbed, 1).compute_noiseless_csi(moved_mm)[0])
        < 0.9999
    )
    assert np.array_equal(csi, Channel(testbed, 1).compute_noiseless_csi(users_mm))
    assert compute_correlation(csi, Channel(testbed, 2).compute_noiseless_csi(users_mm)).max() < 0.5


def test_low_rank_path_sum_matches_the_direct_sum():
    rng = np.random.default_rng(0)
    offsets_hz = (np.arange(100) - 49.5) * 180e3
    lengths_mm = rng.uniform(1000, 40000, (1, 8, 20)).astype(np.float32)
    weights = rng.normal(size=(1, 8, 2, 20)).astype(np.float32)
    delays = np.exp(-2j * np.pi * (lengths_mm[..., None] - 4000) * offsets_hz / SPEED_OF_LIGHT_MM_S)
    expected = np.einsum("uap,uapf->uaf", weights[:, :, 0] + 1j * weights[:, :, 1], delays)

    actual = _DelayBasis(offsets_hz, 40000).sum_paths(weights, lengths_mm)

    assert np.linalg.norm(actual - expected) < 0.003 * np.linalg.norm(expected)
