"""The samples and the testbed of a replay, which the simulator and the scan planner share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from acquisition.dataset.exchange import open_source
from acquisition.dataset.layout import iterate_chunks
from acquisition.dataset.source import (
    POSITION_TOLERANCE_MM,
    PositionIndex,
    SampleSource,
    find_nonempty_samples,
    find_preset_in_name,
)
from acquisition.errors import InputError
from acquisition.testbed import Testbed
from acquisition.utils.arrays import BoolArray, ComplexArray, FloatArray, IndexArray


@dataclass(frozen=True)
class ReplayMetadata:
    """The metadata that a replay copies from its source, since the feed carries only raw CSI.

    `epoch` has one entry for each row of the route. The other arrays are as in a dataset.
    """

    labelled: bool
    antenna_position_mm: FloatArray
    calibration: ComplexArray
    epoch: IndexArray
    reference_csi: ComplexArray | None


class Replay:
    """A source's samples, assigned to a testbed's tables: `rows[table]` indexes the source.

    Labelled samples are selected by position. Unlabelled ones are played in order, one per move.
    A testbed that `is_default` was not chosen by the user, so it does not describe the source.
    """

    def __init__(self, path: Path, testbed: Testbed, *, is_default: bool = False) -> None:
        describes_source = not (testbed.simulated and (is_default or find_preset_in_name(path)))
        self.source = source = open_source(path, testbed if describes_source else None)
        self.is_labelled = bool(source.labelled.any())
        self.testbed = _adapt_testbed(source, testbed)
        self._antennas_mm = (
            np.array(self.testbed.antennas_mm) if describes_source else source.antenna_position_mm
        )
        playable = source.labelled if self.is_labelled else _find_nonempty_rows(source)
        if not playable.any():
            raise InputError(f"{path} has no valid samples to replay. Choose another source.")
        if (max_user := source.user[playable].max()) >= len(self.testbed.tables):
            raise InputError(
                f"{path} has samples of user {max_user}, and the testbed has only "
                f"{len(self.testbed.tables)} tables. Choose another with --testbed."
            )
        self.rows: list[IndexArray] = [
            np.flatnonzero(playable & (source.user == table))
            for table in range(len(self.testbed.tables))
        ]
        self._position_indices = [PositionIndex(source.position_mm[rows, :2]) for rows in self.rows]
        self._check_lossless_encoding(np.flatnonzero(playable)[:1])

    def get_points_mm(self, table: int) -> FloatArray:
        """Return the distinct (points, 2) positions of a table's samples, in recording order."""
        points_mm = self.source.position_mm[self.rows[table], :2]
        return points_mm[np.sort(np.unique(points_mm, axis=0, return_index=True)[1])]

    def find_nearest_row(self, table: int, x_mm: float, y_mm: float) -> int:
        return int(self.rows[table][self._position_indices[table].find_nearest(x_mm, y_mm)[0]])

    def create_metadata(
        self, user: IndexArray, stop: IndexArray, target_mm: FloatArray
    ) -> ReplayMetadata:
        """Return the metadata for a route's columns; raise InputError if no exact copy results."""
        source, source_rows = self.source, np.zeros(len(user), np.intp)
        tables = np.unique(user).tolist()
        for table in tables:
            table_mask = user == table
            if self.is_labelled:
                source_rows[table_mask] = [
                    self._find_row(table, *xy) for xy in target_mm[table_mask]
                ]
            else:
                source_rows[table_mask] = self.rows[table][stop[table_mask]]
        self._check_lossless_encoding(np.unique(source_rows))
        reference_csi = source.reference_csi
        if reference_csi is not None:
            reference_csi = reference_csi[np.unique(source.user).searchsorted(tables)]
        users = np.arange(len(self.testbed.tables)).clip(max=source.calibration.shape[1] - 1)
        return ReplayMetadata(
            labelled=self.is_labelled,
            antenna_position_mm=self._antennas_mm,
            calibration=source.calibration[:, users],
            epoch=source.epoch[source_rows],
            reference_csi=reference_csi,
        )

    def _find_row(self, table: int, x_mm: float, y_mm: float) -> int:
        """Return the row at a position, or raise InputError if it would be mislabelled."""
        if len(self.rows[table]):
            index, distance_mm = self._position_indices[table].find_nearest(x_mm, y_mm)
            if distance_mm <= POSITION_TOLERANCE_MM:
                return int(self.rows[table][index])
        raise InputError(
            f"{self.source.path} has no sample of user {table} at ({x_mm:g}, {y_mm:g}) mm. "
            "Omit the route options to scan the source's own positions."
        )

    def _check_lossless_encoding(self, rows: IndexArray) -> None:
        scale = self.testbed.station.format.scale
        for chunk in iterate_chunks(rows, self.source.shape):
            csi = self.source.read_csi(chunk)
            counts = csi[find_nonempty_samples(csi)].view(np.float32) / np.float32(scale)
            if np.abs(counts - counts.round().clip(-32768, 32767)).max(initial=0) > 0.01:
                raise InputError(
                    f"The feed cannot carry the values in {self.source.path} exactly: they are not "
                    f"16-bit multiples of {scale:g}. Set station.format.scale to their resolution."
                )


def _find_nonempty_rows(source: SampleSource) -> BoolArray:
    """Exclude empty samples: a scan would retry one, and the extra move would shift the rows."""
    nonempty = source.valid.copy()
    for chunk in iterate_chunks(np.flatnonzero(source.valid), source.shape):
        nonempty[chunk] = find_nonempty_samples(source.read_csi(chunk))
    return nonempty


def _adapt_testbed(source: SampleSource, testbed: Testbed) -> Testbed:
    """Return `testbed` with the source's antennas and subcarriers, and tables at its labels."""
    fields = testbed.model_dump()
    if recorded := source.provenance.get("testbed"):
        if len(recorded["tables"]) != len(fields["tables"]):
            fields["station"]["users"] = recorded["station"]["users"]
            fields["tables"] = recorded["tables"]
        for table, recorded_table in zip(fields["tables"], recorded["tables"], strict=True):
            table.update(
                {
                    key: recorded_table[key]
                    for key in recorded_table.keys() - {"port", "user", "homing"}
                }
            )
    if np.isfinite(source.antenna_position_mm).all():
        fields["antennas_mm"] = source.antenna_position_mm.tolist()
    elif len(source.antenna_position_mm) != len(testbed.antennas_mm):
        raise InputError(
            f"{source.path} has {len(source.antenna_position_mm)} antennas, and the testbed has "
            f"{len(testbed.antennas_mm)}. Specify its testbed with --testbed."
        )
    fields["station"]["subcarrier_hz"] = source.subcarrier_hz.tolist()
    for table_index, table in enumerate(_validate_testbed(source, fields).tables):
        if len(labels_mm := source.position_mm[source.labelled & (source.user == table_index)]):
            if np.ptp(heights_mm := labels_mm[:, 2]) > POSITION_TOLERANCE_MM:
                raise InputError(
                    f"{source.path} has labels of user {table_index} at heights from "
                    f"{heights_mm.min():g} to {heights_mm.max():g} mm, and a table replays only "
                    "one height. Use the data without a replay."
                )
            corner_mm = table.get_corners_mm().min(axis=0)
            inside = (
                table.compute_distance_outside_mm(labels_mm[:, :2]).max() <= POSITION_TOLERANCE_MM
            )
            shift_mm = np.zeros(2) if inside else labels_mm[:, :2].min(axis=0) - corner_mm
            origin_mm = [*(table.origin_mm[:2] + shift_mm).tolist(), float(labels_mm[0, 2])]
            fields["tables"][table_index]["origin_mm"] = origin_mm
    return _validate_testbed(source, {**fields, "replay": source.path.absolute()})


def _validate_testbed(source: SampleSource, fields: dict[str, Any]) -> Testbed:
    try:
        return Testbed.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = f"{'.'.join(map(str, first_error['loc']))} {first_error['msg']}".strip()
        raise InputError(f"No testbed can replay {source.path}: {reason}.") from None
