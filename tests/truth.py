"""Compares a dataset with the simulator's ground-truth logs."""

import zlib

import numpy as np

from acquisition.simulation import simulate


def simulate_with_truth(testbed, directory, *options):
    """Run the simulator with truth.csv and truth.phases in that directory."""
    logs = "--truth", directory / "truth.csv", "--receiver-truth", directory / "truth.phases"
    return simulate(testbed, *logs, *options)


def read_log(path):
    return np.loadtxt(path.read_text().split("\n")[:-1], delimiter=",", comments="f", ndmin=2)


def match_truth(dataset, truth_file):
    """Return the truth log, each valid row's line in it, and whether that line is its own."""
    truth = read_log(truth_file)
    frame, table, checksum = truth[:, [0, 1, 5]].astype(np.uint64).T
    keys = (frame * 16 + table) << 32 | checksum
    rows = np.flatnonzero(dataset.valid)
    expected = (dataset.column("frame") * 16 + dataset.user)[rows].astype(np.uint64) << 32
    expected |= np.array([zlib.crc32(dataset.csi[row]) for row in rows], np.uint64)
    order = keys.argsort()
    lines = order[keys[order].searchsorted(expected).clip(max=len(keys) - 1)]
    return truth, lines, keys[lines] == expected


def compute_phase_errors_deg(dataset, truth_file):
    """Return (valid rows, antennas) errors of the calibrated phase, from each user's median.

    They are 0 on antennas that are marked unusable, and infinite on unmarked dead ones.
    """
    truth, lines, _ = match_truth(dataset, truth_file)
    states, table_count = read_log(truth_file.with_suffix(".phases")), int(truth[:, 1].max()) + 1
    rows = np.flatnonzero(dataset.valid)
    states = states[states[:, 0].searchsorted(lines // table_count, side="right") - 1, 1:]
    users, corrections = dataset.user[rows], dataset.get_corrections(rows)
    phase_deg = states[np.arange(len(rows)), users, None] + states[:, table_count:]
    calibrated = np.exp(1j * np.radians(np.nan_to_num(phase_deg))) * corrections
    errors_deg = np.zeros(calibrated.shape)
    for own in (users == user for user in np.unique(users)):
        relative_deg = np.angle(calibrated[own] * calibrated[own].sum(axis=0).conj(), deg=True)
        masked = np.ma.masked_where(corrections[own] == 0, relative_deg)
        errors_deg[own] = np.abs(masked - np.ma.median(masked, axis=0)).filled(0)
    return np.where(np.isnan(phase_deg) & (corrections != 0), np.inf, errors_deg)


def compute_phase_agreement(first, second):
    """Return 1 if the receivers have the same relative phases in both, and near 0 if not."""
    products = np.vecdot(first, second)
    return np.abs(products.sum(axis=-1)) / np.abs(products).sum(axis=-1)
