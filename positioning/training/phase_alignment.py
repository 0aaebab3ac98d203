"""Phase calibration across datasets: aligning their receiver phases to the latest state."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from acquisition.csi import PHASE_TOLERANCE_RAD, PhaseEstimate, estimate_phases
from acquisition.dataset import Dataset
from acquisition.errors import InputError
from acquisition.progress import no_progress
from acquisition.utils.arrays import ComplexArray, FloatArray, IndexArray
from positioning.features import TapBasis
from positioning.geometry import compute_wavelength_mm
from positioning.phases import ReferenceCsi, get_epoch_correction, read_corrected, sample_evenly
from positioning.training.antenna_health import HealthSelection
from positioning.training.mapping.radio_map_fit import fit_radio_map

_MAX_PAIRS, _MAX_MAP_SAMPLES, _MAX_DIRECT_PATH_SAMPLES = 200, 700, 256
_SAME_POSITION_MM = 0.3  # Under 1 degree at 2.6 GHz.
_NEAR_WAVELENGTHS, _MAP_WAVELENGTHS = 1 / 8, 1.5
_CHANGED_ROOM_TOLERANCE_RAD = np.radians(30)  # Moved furniture biases each antenna's phase.
_MAX_CHANCE_PROBABILITY = 1e-3
# Of 105 simulated and ray-traced pairs of areas from one power-up, one exceeds both limits.
_OUTLIER_RMS, _OUTLIER_MEDIANS = 1.0, 6

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledView:
    """A dataset's labelled `rows`, with the (users, antennas) `correction` to its last epoch."""

    dataset: Dataset
    rows: IndexArray
    correction: ComplexArray

    @classmethod
    def from_selection(
        cls, datasets: Sequence[Dataset], selection: HealthSelection
    ) -> list["LabelledView"]:
        return [
            cls(
                dataset,
                rows[dataset.usable[rows]],
                get_epoch_correction(dataset, dataset.last_epoch).conj()
                * selection.usable_antennas,
            )
            for dataset, rows in zip(datasets, selection.healthy_rows, strict=True)
        ]

    @property
    def position_mm(self) -> FloatArray:
        return self.dataset.position_mm[self.rows, :2]

    def read_csi(self, indices: IndexArray) -> ComplexArray:
        antennas = list(range(self.correction.shape[1]))
        return read_corrected(self.dataset, self.rows[indices], self.correction, antennas)

    def read_references(self) -> ReferenceCsi:
        return ReferenceCsi.from_dataset(
            self.dataset, self.correction, list(range(self.correction.shape[1]))
        )


def order_by_recency(datasets: Sequence[Dataset]) -> list[int]:
    """Return indices, latest first: by `time_s` where known, else the last argument first."""
    times_s = [
        np.fmax.reduce(dataset.column("time_s"), initial=np.nan)
        if dataset.has_array("time_s")
        else np.nan
        for dataset in datasets
    ]
    order = np.arange(len(datasets))
    timed = np.flatnonzero(np.isfinite(times_s))
    order[timed] = timed[np.argsort(np.take(times_s, timed), kind="stable")]
    return list(order[::-1].tolist())


def align_datasets(views: Sequence[LabelledView], uses_common_phase: bool) -> ComplexArray:
    """Return (datasets, users, antennas) corrections to the latest labelled one's last epoch.

    Datasets are linked by measurements that they share. One without such a link must show, by its
    direct paths, that it is from the same power-up. Unlabelled ones keep their own last epoch.
    """
    pending = [n for n in order_by_recency([v.dataset for v in views]) if len(views[n].rows)]
    ones = np.ones(views[0].correction.shape[1], np.complex64)
    rotations = dict.fromkeys(pending[:1], ones)
    del pending[:1]
    while pending:
        aligned_index, index, rotation = _find_link(
            views, list(itertools.product(rotations, pending))
        )
        rotations[index] = rotations[aligned_index] * rotation
        pending.remove(index)
        if (rotations[index] != 1).any():
            first, second = (views[n].dataset.path for n in (index, next(iter(rotations))))
            if uses_common_phase:
                raise InputError(
                    f"{first} ends with other receiver phases than {second}, as after a restart. "
                    "The paper's CNN also depends on each user's common phase, which cannot be "
                    "aligned. Omit --model, or train on one of them."
                )
            logger.info("Aligned the receiver phases of %s to those of %s.", first, second)
    users = np.arange(max(len(view.correction) for view in views))
    corrections = np.array(
        [
            v.correction.take(users, 0, mode="clip") * rotations.get(n, ones)
            for n, v in enumerate(views)
        ]
    )
    return np.asarray(corrections * corrections.all(axis=(0, 1)))


def measure_rotation(target: LabelledView, view: LabelledView) -> ComplexArray | None:
    """Return the (antennas,) correction from `view` to `target`; None if they share no position.

    It is exactly 1 if no receiver changed. A change that cannot be measured raises InputError.
    """
    estimate = None
    for estimate in _estimate_from_shared_positions(target, view):
        if not estimate.room_changed:
            break
    if estimate is None:
        return None
    tolerance_rad = _CHANGED_ROOM_TOLERANCE_RAD if estimate.room_changed else PHASE_TOLERANCE_RAD
    measured = np.isfinite(estimate.standard_error_rad)
    changed = estimate.find_changed_receivers(tolerance_rad).any()
    # A large residual widens the standard errors until no single receiver is significant.
    if not changed and np.median(np.abs(estimate.receiver_rad[measured])) < tolerance_rad:
        return np.ones(len(measured), np.complex64)
    if estimate.room_changed:
        raise InputError(
            f"{view.dataset.path} has other receiver phases than {target.dataset.path} at the same "
            f"positions, and they cannot be aligned: {np.median(estimate.room_change):.0%} of the "
            "power differs in other ways. The room changed too, or the labels are too sparse. "
            "Train a model for each."
        )
    return np.asarray(np.exp(1j * estimate.receiver_rad) * measured, np.complex64)


def _estimate_from_shared_positions(
    target: LabelledView, view: LabelledView
) -> Iterator[PhaseEstimate]:
    """Yield estimates from reference CSI, from repeated labels, then from neighbouring labels."""
    target_references, view_references = target.read_references(), view.read_references()
    target_tables, view_tables = target_references.match_tables(view_references)
    if len(target_tables):
        yield estimate_phases(
            target_references.csi[target_tables], view_references.csi[view_tables]
        )
    distances_mm, nearest = KDTree(target.position_mm).query(view.position_mm)
    wavelength_mm = compute_wavelength_mm(target.dataset.subcarrier_hz)
    repeated, near = (
        sample_evenly(np.flatnonzero(distances_mm < limit_mm), _MAX_PAIRS)
        for limit_mm in (_SAME_POSITION_MM, _NEAR_WAVELENGTHS * wavelength_mm)
    )
    if len(repeated):
        yield estimate_phases(target.read_csi(nearest[repeated]), view.read_csi(repeated))
    if not len(near):
        return
    # The offset between neighbours would bias the phases, so the denser dataset is interpolated.
    centre_mm = view.position_mm[near[len(near) // 2]]
    target_count, view_count = (
        np.count_nonzero(np.hypot(*(candidate.position_mm - centre_mm).T) < 4 * wavelength_mm)
        for candidate in (target, view)
    )
    if target_count >= view_count:
        yield estimate_phases(*_interpolate_pairs(target, view, near))
    else:
        yield estimate_phases(*_interpolate_pairs(view, target, np.unique(nearest[near]))[::-1])


def _interpolate_pairs(
    dense: LabelledView, sparse: LabelledView, indices: IndexArray
) -> tuple[ComplexArray, ComplexArray]:
    """Return the CSI that `dense` predicts at labels of `sparse`, and the CSI measured there."""
    wavelength_mm = compute_wavelength_mm(dense.dataset.subcarrier_hz)
    distances_mm = np.hypot(*(sparse.position_mm[indices] - sparse.position_mm[indices[0]]).T)
    indices = indices[distances_mm < 6 * wavelength_mm]  # One tile of the map.
    position_mm = sparse.position_mm[indices]
    distances_mm = KDTree(position_mm).query(dense.position_mm)[0]
    neighbours = np.flatnonzero(distances_mm < _MAP_WAVELENGTHS * wavelength_mm)
    neighbours = np.random.default_rng(0).permutation(neighbours)[:_MAX_MAP_SAMPLES]
    csi, neighbours_mm = dense.read_csi(neighbours), dense.position_mm[neighbours]
    basis = TapBasis.from_csi(csi)
    taps = basis.project_csi(csi)
    if len(neighbours) > 1 and (
        map_fit := fit_radio_map(neighbours_mm, taps, basis, wavelength_mm, no_progress)
    ):
        predicted = map_fit.radio_map.predict_taps(position_mm).reshape(
            len(indices), *taps.shape[1:]
        )
    else:
        predicted = taps[KDTree(neighbours_mm).query(position_mm)[1]]
    return basis.expand_taps(predicted), basis.expand_taps(
        basis.project_csi(sparse.read_csi(indices))
    )


def _find_link(
    views: Sequence[LabelledView], pairs: list[tuple[int, int]]
) -> tuple[int, int, ComplexArray]:
    """Return the first (aligned, pending) pair that can be linked, and its correction."""
    errors = []
    for aligned_index, index in pairs:
        try:
            if (rotation := measure_rotation(views[aligned_index], views[index])) is not None:
                return aligned_index, index, rotation
        except InputError as error:
            errors.append(error)  # Another dataset may still link the two.
    if errors:
        raise errors[0]
    return _link_by_direct_paths(views, pairs)


def _link_by_direct_paths(
    views: Sequence[LabelledView], pairs: list[tuple[int, int]]
) -> tuple[int, int, ComplexArray]:
    """Return the first pair in which a first or last epoch is shared, and its correction."""
    for aligned_index, index in pairs:
        target, view = views[aligned_index], views[index]
        target_response, view_response = _estimate_array_responses(target, view)
        usable = target.correction[0] != 0
        target_first, view_first = (
            np.where(usable, candidate.correction[candidate.dataset.user[0]], 1)
            for candidate in (target, view)
        )
        # The likeliest comes first: that `target` began in the state in which `view` ended.
        for rotation in (
            target_first,
            view_first.conj(),
            np.ones_like(target_first),
            target_first * view_first.conj(),
        ):
            if _responses_agree(target_response[usable], (view_response * rotation)[usable]):
                logger.info(
                    "%s and %s share no position. Their direct paths show one power-up.",
                    *(view.dataset.path, target.dataset.path),
                )
                return aligned_index, index, rotation
    target, view = (views[index] for index in pairs[0])
    raise InputError(
        f"{view.dataset.path} cannot be trained on with {target.dataset.path}. They share no "
        "position at which to align the receiver phases, and their direct paths do not show the "
        "same phases, as after a restart. Add one scan of both areas, such as `acquire scan "
        "--random 20`, or train a model for each."
    )


def _estimate_array_responses(*views: LabelledView) -> list[ComplexArray]:
    """Return each view's (antennas,) receiver gains: its CSI over the free-space direct path.

    Averaged over an area, multipath leaves errors of 5 to 30 degrees. That distinguishes
    power-ups, but is too coarse to align them. Both sign conventions of the phase are tried.
    """
    responses, coherences = [], []
    for view in views:
        indices = sample_evenly(np.arange(len(view.rows)), _MAX_DIRECT_PATH_SAMPLES)
        csi, dataset = view.read_csi(indices), view.dataset
        taps = TapBasis(np.ones((csi.shape[-1], 1), np.complex64)).project_csi(csi)[..., 0]
        offsets_mm = dataset.position_mm[view.rows[indices], None] - dataset.antenna_position_mm
        cycles = np.linalg.norm(offsets_mm, axis=2) / compute_wavelength_mm(dataset.subcarrier_hz)
        steering = np.nan_to_num(np.exp(2j * np.pi * cycles))
        _, values, vectors = np.linalg.svd(taps * [steering, steering.conj()], full_matrices=False)
        responses.append(vectors[:, 0] * np.isfinite(cycles).all(axis=0))
        coherences.append(values[:, 0] ** 2)
    convention = np.sum(coherences, axis=0).argmax()
    return [response[convention] for response in responses]


def _responses_agree(first: ComplexArray, second: ComplexArray) -> bool:
    """Return whether two unit-norm responses agree beyond chance, with no outlying receiver."""
    products = (first * second.conj())[first * second != 0]
    count, resultant = len(products), abs(np.exp(1j * np.angle(products)).sum())
    # Rayleigh's test for uniform phases, in Zar's approximation.
    log_probability = math.sqrt(1 + 4 * count + 4 * (count**2 - resultant**2)) - 1 - 2 * count
    if log_probability > math.log(_MAX_CHANCE_PROBABILITY):
        return False
    errors = np.abs(first - second * np.exp(1j * np.angle(products.sum()))) * math.sqrt(count)
    return bool(errors.max() <= max(_OUTLIER_RMS, _OUTLIER_MEDIANS * np.median(errors)))
