"""Phase recalibration of a model after a power cycle, from a few labelled samples.

A power cycle gives each receiver a new phase offset and does not change the propagation channel.
The offsets are estimated between the measured CSI and the CSI that the model predicts at its label.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from acquisition.csi import estimate_phases
from acquisition.dataset import Dataset
from acquisition.errors import InputError
from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray, IndexArray
from acquisition.utils.files import check_destination, create_atomically, write_atomically
from positioning.geometry import compute_position_error_mm
from positioning.locator import concatenate_batches
from positioning.maps import RadioMap
from positioning.model import Model
from positioning.model_format import (
    EARLIER_STATES_FILE,
    REFERENCES_FILE,
    SPLIT_FILE,
    Recalibration,
    save_metadata,
)
from positioning.phases import (
    ReferenceCsi,
    get_epoch_correction,
    list_state_corrections,
    read_corrected,
    sample_evenly,
    select_distinct_states,
)
from positioning.splits import compute_sample_keys

_MIN_POSITIONS, _MAX_SAMPLES, _FOLD_COUNT = 4, 1000, 5
_MIN_RESTORED_FRACTION = 0.7
_NEAR_WAVELENGTHS = 1 / 8  # The most from a label to a fingerprint, for a model without a map.
_SHIFT_SAMPLES = 16
_SHIFTS_WAVELENGTHS = np.outer(
    2.0 ** np.arange(-6, 0), np.exp(0.25j * np.pi * np.arange(8))
).ravel()
_MAX_SHIFTED_RESIDUAL = 0.7  # Of the residual at the labels.


@dataclass(frozen=True)
class RecalibrationResult:
    """The new model, and each sample's position error. `after_mm` is cross-validated."""

    model: Model
    simulated: bool
    before_mm: FloatArray
    after_mm: FloatArray

    def format_summary(self) -> str:
        return (
            f"{self.model.directory}: recalibrated on {len(self.after_mm):,} "
            f"{'SIMULATED ' * self.simulated}samples. Their mean error was "
            f"{self.before_mm.mean():,.2f} mm and is {self.after_mm.mean():,.2f} mm, "
            "cross-validated."
        )


def recalibrate(model: str | Path, data: str | Path, out: str | Path) -> RecalibrationResult:
    """Copy a model to the new directory `out`, with the receiver phases of the dataset `data`."""
    source, dataset, out = Model(model), Dataset(data), Path(out)
    check_destination(out, sum(path.stat().st_size for path in source.directory.iterdir()))
    source.check_rig(dataset.antenna_position_mm, dataset.subcarrier_hz, str(dataset.path))
    rows: IndexArray = np.flatnonzero(dataset.usable)
    rows = rows[source.locator.coverage.contains_positions(dataset.position_mm[rows, :2])]
    rows = dataset.select_intact(rows[:: len(rows) // _MAX_SAMPLES + 1])
    source.check_heights(dataset, rows)
    expected, predictable = _predict_csi(source, dataset.position_mm[rows, :2])
    rows, expected = rows[predictable], expected[predictable]
    truth_mm = dataset.position_mm[rows, :2]
    positions, position_index = np.unique(truth_mm.round() @ [1, 1j], return_inverse=True)
    if len(positions) < _MIN_POSITIONS:
        raise InputError(
            f"Recalibrating needs audited samples at {_MIN_POSITIONS} or more positions that the "
            f"model covers, and {data} has {len(positions)}. Take them with `acquire scan --random "
            "5`, and the --area and --tables that the model was made with."
        )
    to_latest = get_epoch_correction(dataset, dataset.last_epoch)[:, source.antennas].conj()
    to_latest *= source.usable_antennas
    csi = read_corrected(dataset, rows, to_latest, source.antennas)
    measured = source.locator.basis.expand_taps(source.locator.basis.project_csi(csi))
    _check_table_shifts(source, dataset, rows, measured)
    correction = _estimate_correction(expected, measured)
    failed_antennas = np.compress(
        source.usable_antennas & (correction == 0), source.antennas
    ).tolist()

    folds = [
        position_index % _FOLD_COUNT == fold for fold in range(min(_FOLD_COUNT, len(positions)))
    ]
    locations = concatenate_batches(
        source.locator.locate_batch(
            csi[held_out], _estimate_correction(expected[~held_out], measured[~held_out])
        )
        for held_out in folds
    )
    order = np.concatenate([np.flatnonzero(held_out) for held_out in folds])
    after_mm = compute_position_error_mm(locations.position_mm, truth_mm[order])
    inliers = after_mm < 3 * locations.radius_mm
    if (fraction := np.mean(locations.recognised & inliers)) < _MIN_RESTORED_FRACTION:
        raise InputError(
            f"New phases restore only {fraction:.0%} of the samples in {data}. Take more of them; "
            "if the room, the antennas or the tables have moved, scan and train again."
            + (
                f" The antennas {failed_antennas} are unusable in it: repair them."
                if failed_antennas
                else ""
            )
        )
    before_mm = compute_position_error_mm(
        source.locator.locate_batch(csi, source.correction).position_mm, truth_mm
    )

    recalibration = Recalibration(
        dataset=dataset.path.name,
        sample_count=len(rows),
        phases_rad=np.angle(correction).tolist(),
        unusable_antennas=failed_antennas,
    )
    # Phase estimation adds to the position error. For a circular Gaussian error, the 95% radius is
    # sqrt(-ln 0.05) = 1.73 times the RMS.
    ratios = (after_mm / locations.radius_mm)[inliers]
    factor = source.locator.calibration.radius_factor * max(1.73 * np.sqrt(np.mean(ratios**2)), 1)
    calibration = source.locator.calibration.model_copy(update={"radius_factor": float(factor)})
    metadata = source.metadata.model_copy(
        update={"recalibration": recalibration, "calibration": calibration}
    )
    inherited = np.concatenate([source.split.inherited_keys, compute_sample_keys(dataset, rows)])
    to_model = to_latest * correction
    states = [
        *list_state_corrections(dataset, to_model, source.antennas),
        source.correction,
        *source.earlier_corrections,
    ]
    references = ReferenceCsi.from_dataset(dataset, to_model, source.antennas)
    distinct = select_distinct_states(correction, states, metadata.options.architecture == "paper")
    earlier_states = source.locator.calibrate_earlier_states(distinct, csi)
    out.parent.mkdir(parents=True, exist_ok=True)
    with create_atomically(out) as copy:
        copy.mkdir()
        for path in filter(Path.is_file, source.directory.iterdir()):
            write_atomically(copy / path.name, path.read_bytes())
        SPLIT_FILE.save_arrays(copy, replace(source.split, inherited_keys=inherited))
        EARLIER_STATES_FILE.save_arrays(copy, earlier_states)
        REFERENCES_FILE.save_arrays(
            copy, source.references.merge_older(references) if source.references else references
        )
        save_metadata(copy, metadata)
    return RecalibrationResult(Model(out), dataset.simulated, before_mm, after_mm)


def _predict_csi(model: Model, position_mm: FloatArray) -> tuple[ComplexArray, BoolArray]:
    """Return the (samples, antennas, subcarriers) CSI that the model predicts, and where it can."""
    reference, basis = model.locator.reference, model.locator.basis
    shape = len(position_mm), len(model.antennas), len(basis.timing_derivative)
    if not len(position_mm):
        return basis.expand_taps(np.zeros(shape, np.complex64)), np.zeros(0, bool)
    if isinstance(reference, RadioMap):
        taps = (reference.predict_taps(position_mm) @ reference.inverse_whitener).reshape(shape)
        return basis.expand_taps(taps), np.ones(len(taps), bool)
    nearest, distances_mm = reference.find_nearest_taps(position_mm)
    return basis.expand_taps(nearest), distances_mm < _NEAR_WAVELENGTHS * model.wavelength_mm


def _estimate_correction(expected: ComplexArray, measured: ComplexArray) -> ComplexArray:
    """Return the (antennas,) correction, with the circular mean of the samples' common phases."""
    estimate = estimate_phases(expected, measured)
    phases = np.exp(1j * np.angle(estimate.correction.sum(axis=0)))
    return np.asarray(phases * np.isfinite(estimate.standard_error_rad), np.complex64)


def _check_table_shifts(
    model: Model, dataset: Dataset, rows: IndexArray, measured: ComplexArray
) -> None:
    """Raise InputError if a user's samples fit the map better with all its labels shifted.

    Receiver phases absorb the effect of a shift on the direct path, but not on the reflections.
    """
    if not isinstance(model.locator.reference, RadioMap):
        return
    shifts_mm = np.append(0, _SHIFTS_WAVELENGTHS * model.wavelength_mm).view(float).reshape(-1, 2)
    for user in np.unique(dataset.user[rows]):
        indices = sample_evenly(np.flatnonzero(dataset.user[rows] == user), _SHIFT_SAMPLES)
        labels_mm = dataset.position_mm[rows[indices], :2]
        if len(np.unique(labels_mm.round(), axis=0)) < _MIN_POSITIONS:
            continue
        shifted = _predict_csi(model, (shifts_mm[:, None] + labels_mm).reshape(-1, 2))[0]
        residuals = [
            estimate_phases(expected, measured[indices]).room_change.mean()
            for expected in np.split(shifted, len(shifts_mm))
        ]
        if min(residuals) < _MAX_SHIFTED_RESIDUAL * residuals[0]:
            x_mm, y_mm = shifts_mm[np.argmin(residuals)]
            raise InputError(
                f"The samples of user {user} in {dataset.path} fit the model about ({x_mm:z.0f}, "
                f"{y_mm:z.0f}) mm from their labels, so its table has moved. Correct its placement "
                "with `acquire move --fit`, or scan and train again."
            )
