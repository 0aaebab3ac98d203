"""A trained model, which runs without PyTorch."""

from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from acquisition.csi import apply_correction, estimate_phases
from acquisition.dataset import Dataset, iterate_chunks
from acquisition.errors import InputError
from acquisition.progress import Progress, no_progress
from acquisition.utils.arrays import ComplexArray, IndexArray, split_into_batches
from positioning.features import TapBasis
from positioning.geometry import compute_wavelength_mm, describe_array_difference
from positioning.locator import Locations, Locator, concatenate_batches, load_onnx_network
from positioning.maps import CoverageMask, Fingerprints, LabelHeights, RadioMap, check_single_layer
from positioning.model_format import (
    COVERAGE_FILE,
    EARLIER_STATES_FILE,
    FINGERPRINTS_FILE,
    HEIGHTS_FILE,
    ONNX_FILE,
    RADIO_MAP_FILE,
    REFERENCES_FILE,
    SPLIT_FILE,
    TAP_BASIS_FILE,
    ExclusionReason,
    create_damage_error,
    load_metadata,
)
from positioning.phases import (
    EarlierStates,
    ReferenceCsi,
    get_epoch_correction,
    read_corrected,
    sample_evenly,
    select_antennas,
)
from positioning.splits import Split

_BATCH_SIZE = 64  # Larger batches exceed the CPU cache.
_PROBE_ROWS = 16  # For each user, to choose between a dataset's possible phase states.
_EXCLUSION_DESCRIPTIONS: dict[str, str] = {
    ExclusionReason.CHECKSUM: "a wrong checksum",
    ExclusionReason.ANTENNA: "an unusable antenna",
}


class Model:
    """The model in a directory that `train` wrote.

    `correction` is (antennas,), and leads from the radio's latest state to the phases that
    `locator` was trained with. Models of release 0.1.0 have no `earlier_states` or `references`.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self.metadata = metadata = load_metadata(self.directory)
        self.shape = len(metadata.antenna_position_mm), len(metadata.subcarrier_hz)
        try:
            network = load_onnx_network(
                (self.directory / ONNX_FILE).read_bytes(), metadata.options.architecture
            )
        except Exception as error:  # ONNX Runtime's errors have no other common base.
            raise create_damage_error(self.directory / ONNX_FILE, error) from None
        refined, self.antennas = metadata.calibration.refined, metadata.options.antennas
        self.wavelength_mm = compute_wavelength_mm(metadata.subcarrier_hz)
        self.usable_antennas = ~np.isin(self.antennas, metadata.unusable_antennas)
        self.correction = self.usable_antennas.astype(np.complex64)
        if recalibration := metadata.recalibration:
            self.correction *= np.exp(1j * np.array(recalibration.phases_rad)).astype(np.complex64)
            self.correction[np.isin(self.antennas, recalibration.unusable_antennas)] = 0
        self.earlier_states = earlier = EARLIER_STATES_FILE.load_optional_arrays(
            self.directory, EarlierStates
        )
        self.earlier_corrections = earlier.corrections if earlier else self.correction[None][:0]
        self.references = REFERENCES_FILE.load_optional_arrays(self.directory, ReferenceCsi)
        self.locator = Locator(
            basis=TAP_BASIS_FILE.load_arrays(self.directory, TapBasis),
            network=network,
            reference=RADIO_MAP_FILE.load_arrays(self.directory, RadioMap)
            if refined
            else self.fingerprints,
            coverage=COVERAGE_FILE.load_arrays(self.directory, CoverageMask),
            calibration=metadata.calibration,
            active_antennas=self.usable_antennas
            if earlier
            else self.fingerprints.find_active_antennas(),
        )

    @cached_property
    def split(self) -> Split:
        return SPLIT_FILE.load_arrays(self.directory, Split)

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return FINGERPRINTS_FILE.load_arrays(self.directory, Fingerprints)

    def locate(self, csi: ArrayLike, *, latest_state_only: bool = False) -> Locations:
        """Locate one (antennas, subcarriers) CSI matrix of the whole array, or a batch of them.

        It may have the radio's latest phases or, unless `latest_state_only`, those of an earlier
        state that the model stores.
        """
        csi = np.asarray(csi)
        if csi.shape[-2:] != self.shape or csi.ndim > 3 or not csi.size or csi.dtype.kind != "c":
            raise InputError(
                f"The model takes complex CSI of shape {self.shape} (antennas, subcarriers), or a "
                f"batch of it, and not {csi.dtype} of shape {csi.shape}."
            )
        csi = csi.reshape(-1, *self.shape)
        earlier = None if latest_state_only else self.earlier_states
        with np.errstate(over="ignore", invalid="ignore"):
            batches = (
                np.ascontiguousarray(select_antennas(batch, self.antennas), np.complex64)
                for batch in split_into_batches(csi, _BATCH_SIZE)
            )
            return concatenate_batches(
                self.locator.locate_batch(batch, self.correction, earlier) for batch in batches
            )

    def locate_rows(
        self, dataset: Dataset, rows: IndexArray, progress: Progress = no_progress
    ) -> Locations:
        """Locate samples of a dataset, which must be from the model's array and carrier."""
        correction, batches = self.find_correction(dataset, rows), []
        with progress("Locating", len(rows), 0) as advance:
            for chunk in iterate_chunks(rows, dataset.csi.shape, _BATCH_SIZE):
                csi = read_corrected(dataset, chunk, correction, self.antennas)
                batches.append(self.locator.locate_batch(csi))
                advance(len(chunk))
        return concatenate_batches(batches)

    def find_correction(self, dataset: Dataset, rows: IndexArray) -> ComplexArray:
        """Return the (users, antennas) correction from `dataset.channels` to the model's phases.

        Each user gets the candidate with the least median mismatch over _PROBE_ROWS of `rows`.
        """
        self.check_rig(dataset.antenna_position_mm, dataset.subcarrier_hz, str(dataset.path))
        candidates = self._list_corrections(dataset)
        correction = candidates[0].copy()
        for user in np.unique(dataset.user[rows]) if len(candidates) > 1 else ():
            probes = sample_evenly(rows[dataset.user[rows] == user], _PROBE_ROWS)
            csi = select_antennas(dataset.channels(probes), self.antennas)
            mismatches = [
                np.median(self.locator.estimate_positions(corrected)[0].mismatch)
                for corrected in (apply_correction(csi, c[user]) for c in candidates)
            ]
            correction[user] = candidates[np.argmin(mismatches)][user]
        return correction

    def check_heights(self, dataset: Dataset, rows: IndexArray) -> None:
        """Raise InputError for labels off the model's heights or, if it has none, at several."""
        position_mm, source = dataset.position_mm[rows], str(dataset.path)
        if heights := HEIGHTS_FILE.load_optional_arrays(self.directory, LabelHeights):
            covered = self.locator.coverage.contains_positions(position_mm[:, :2])
            heights.check_labels(position_mm[covered], self.wavelength_mm, source)
        else:
            check_single_layer(position_mm, dataset.user[rows], self.wavelength_mm, source)

    def _list_corrections(self, dataset: Dataset) -> list[ComplexArray]:
        """Assume that the first or the last epoch is a known state, or compare reference CSI."""
        last = get_epoch_correction(dataset, dataset.last_epoch)[:, self.antennas]
        ones = np.ones_like(last)
        candidates = [ones * self.correction]
        if dataset.last_epoch:
            candidates.append(last.conj() * self.correction)
        candidates += [ones * state for state in self.earlier_corrections]
        if self.references:
            references = ReferenceCsi.from_dataset(dataset, ones, self.antennas)
            model_tables, dataset_tables = self.references.match_tables(references)
            if len(model_tables):
                estimate = estimate_phases(
                    self.references.csi[model_tables], references.csi[dataset_tables]
                )
                if not estimate.room_changed and estimate.find_changed_receivers().any():
                    measured = ones * estimate.correction[0]
                    measured[references.table[dataset_tables]] = estimate.correction
                    candidates.append(measured * np.isfinite(estimate.standard_error_rad))
        return candidates

    def format_summary(self) -> str:
        metadata, errors_mm = self.metadata, self.metadata.validation_error_mm
        counts = ", ".join(f"{n:,} {subset}" for subset, n in metadata.sample_counts.items() if n)
        lines = [
            f"{self.directory}: the {metadata.options.architecture} CNN, "
            f"{metadata.parameter_count:,} parameters, {len(self.antennas)} antennas",
            f"{'SIMULATED samples' if metadata.simulated else 'Samples'}: {counts}",
            f"Mean error on validation: {errors_mm['network']:,.2f} mm for the CNN alone"
            + (f", {errors_mm['refined']:,.2f} mm refined" if "refined" in errors_mm else ""),
        ]
        if unusable := metadata.unusable_antennas:
            lines.append(f"Excluded antennas, which had no signal: {', '.join(map(str, unusable))}")
        for reason, count in metadata.excluded_samples.items():
            lines.append(f"Excluded samples: {count:,} with {_EXCLUSION_DESCRIPTIONS[reason]}")
        if not metadata.calibration.refined and metadata.options.architecture == "default":
            lines.append(
                "No radio map improves on the CNN with these samples, so it is used alone."
            )
        if metadata.calibration.widened:
            lines.append(
                "The rows are too far apart for validation to show the error between them, so the "
                f"radius is widened. Scan rows at most {self.wavelength_mm / 3:.0f} mm apart."
            )
        return "\n".join(lines)

    def check_rig(self, antennas_mm: ArrayLike, subcarrier_hz: ArrayLike, source: str) -> None:
        """Raise InputError if `source` has another antenna array or carrier than the model."""
        expected = np.array(self.metadata.antenna_position_mm, float), self.metadata.subcarrier_hz
        if difference := describe_array_difference(expected, (antennas_mm, subcarrier_hz)):
            raise InputError(
                f"{source} does not match the model {self.directory}. It has {difference}. "
                "Train a model on data from that rig."
            )
