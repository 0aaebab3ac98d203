"""Stores a scan's plan and rig in its dataset, and restores them for a resume."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acquisition.dataset import MAX_EPOCHS, Dataset, DatasetKind, DatasetSpec, Provenance
from acquisition.dataset.replay import ReplayMetadata
from acquisition.errors import InputError
from acquisition.hardware.table_group import LABEL_SETTINGS
from acquisition.plan import Plan
from acquisition.plan.route import Route
from acquisition.scan.preflight.runner import PreflightResult
from acquisition.testbed import Testbed, find_testbed

# The connections to the hardware may change between runs, but nothing that affects the samples.
_MUTABLE_KEYS = {
    *("name", "bridge", "port", "baud", "feed_host", "feed_port", "timeout_s", "patience_s"),
    "power_loss_delay_s",
}


def create_dataset_spec(
    testbed: Testbed, columns: dict[str, NDArray[Any]], provenance: Provenance
) -> DatasetSpec:

    return DatasetSpec(
        antenna_position_mm=np.array(testbed.antennas_mm),
        subcarrier_hz=testbed.subcarrier_hz,
        simulated=testbed.simulated,
        provenance={
            **provenance,
            "replay": testbed.replay.name if testbed.replay else None,
            "testbed": testbed.model_dump(mode="json", exclude={"bridge"}),
        },
        columns=columns,
    )


def create_scan_spec(
    plan: Plan, controllers: dict[str, Any], preflight: PreflightResult
) -> DatasetSpec:
    """Return a scan's specification. A replay has its source's calibration and reference."""
    route, testbed, replay, reference = plan.route, plan.testbed, plan.replay, preflight.reference
    calibration = np.zeros((MAX_EPOCHS, len(testbed.tables), len(testbed.antennas_mm)), "<c8")
    calibration[0] = 1
    columns: dict[str, NDArray[Any]] = {
        "user": route.user,
        "stop": route.stop,
        "target_mm": route.target_mm,
    }
    if replay:
        calibration = np.concatenate([replay.calibration, calibration[len(replay.calibration) :]])
        reference = replay.reference_csi
        columns["epoch"] = replay.epoch  # A resume reads the missing rows' epochs from here.
    references = {} if reference is None else {"reference_csi": reference.astype("<c8")}
    spec = create_dataset_spec(
        testbed,
        {**columns, **references, "calibration": calibration},
        {
            "kind": DatasetKind.SCAN,
            "plan": plan.options,
            "labelled": plan.labelled,
            "testbed_file": str(plan.testbed_file) if plan.testbed_file else None,
            "controllers": controllers,
            "mechanics": preflight.to_provenance(),
        },
    )
    return replace(spec, antenna_position_mm=replay.antenna_position_mm) if replay else spec


def load_plan(dataset: Dataset, testbed_choice: str | Path | None) -> Plan:
    """Return a dataset's plan on the present testbed file. A changed rig raises InputError."""
    provenance = dataset.provenance
    if provenance.get("kind") != DatasetKind.SCAN:
        raise InputError(f"{dataset.path} is not a scan, so there is nothing to resume.")
    testbed, file = Testbed.model_validate(provenance["testbed"]), None
    if source := testbed_choice or provenance["testbed_file"]:
        stored = testbed.model_dump(mode="json")
        testbed, file = find_testbed(source)
        if change := next(_find_differences(stored, testbed.model_dump(mode="json"), ""), None):
            raise InputError(
                f"The testbed has changed since {dataset.path} was started: {change}. "
                "Change it back, or start a new scan."
            )
    route = Route(dataset.column("stop"), dataset.user, dataset.column("target_mm"))
    replay = _read_replay_metadata(dataset) if testbed.replay else None
    return Plan(testbed, file, route, provenance["plan"], replay)


def find_changed_settings(dataset: Dataset, controllers: dict[str, Any]) -> list[str]:
    """Describe the controllers' changes. One that shifts the labels raises InputError."""
    changes = list(_find_differences(dataset.provenance["controllers"], controllers, "controllers"))
    for change in changes:
        if any(f".${setting} " in change for setting in LABEL_SETTINGS):
            raise InputError(
                f"A setting that shifts the labels has changed since {dataset.path} was started: "
                f"{change}. Set it back, or start a new scan."
            )
    return changes


def _read_replay_metadata(dataset: Dataset) -> ReplayMetadata:
    return ReplayMetadata(
        labelled=dataset.provenance.get("labelled", True),
        antenna_position_mm=dataset.antenna_position_mm,
        calibration=dataset.calibration,
        epoch=dataset.column("epoch"),
        reference_csi=dataset.read_optional_array("reference_csi"),
    )


def _find_differences(stored: Any, current: Any, key_path: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(current, dict):
        for key in sorted((stored.keys() | current.keys()) - _MUTABLE_KEYS):
            yield from _find_differences(
                stored.get(key), current.get(key), f"{key_path}.{key}".lstrip(".")
            )
    elif isinstance(stored, list) and isinstance(current, list):
        if len(stored) != len(current):
            yield f"{key_path} had {len(stored)} entries and has {len(current)}"
        for index, pair in enumerate(zip(stored, current, strict=False)):
            yield from _find_differences(*pair, f"{key_path}[{index}]")
    elif stored != current:
        yield f"{key_path} was {stored} and is {current}"
