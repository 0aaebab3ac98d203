"""Starting and resuming a scan: connect the rig, run the preflight, then run the scan loop."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from acquisition.dataset import Dataset, EventKind, open_writer
from acquisition.errors import FlyScanUnsupportedError
from acquisition.hardware.rig import Rig, check_origin_known, connect_rig
from acquisition.plan import Plan
from acquisition.progress import Progress, no_progress
from acquisition.scan.audit.auditor import Auditor
from acquisition.scan.fly.scanner import FlyScanner, check_run_up_clearance, log_step_scan_fallback
from acquisition.scan.loop import ScanLoop
from acquisition.scan.preflight.runner import run_preflight
from acquisition.scan.provenance import create_scan_spec, find_changed_settings, load_plan
from acquisition.scan.retries import RetryHandler
from acquisition.scan.state import ScanState
from acquisition.simulation import log_if_simulated, provide_hardware
from acquisition.utils.files import check_destination
from drivers.errors import HardwareError


def scan(
    plan: Plan, out: str | Path, *, at_origin: bool = False, progress: Progress = no_progress
) -> Dataset:
    """Execute `plan`, and store its samples in the new dataset `out`.

    `at_origin` confirms that tables without limit switches stand at their origin.
    """
    out, preflight_events = Path(out), list[tuple[EventKind, str]]()
    check_destination(out, plan.disk_bytes)
    with _connect_for_plan(plan, at_origin) as rig:
        if plan.fly:
            check_run_up_clearance(rig, plan)
        retries = RetryHandler(rig, lambda *event: preflight_events.append(event))
        preflight = run_preflight(rig, retries)
        fly_scanner = _create_fly_scanner(plan, retries)
        spec = create_scan_spec(plan, rig.tables.describe_controllers(), preflight)
        with _add_resume_note(out), open_writer(out, spec) as writer:
            writer.log_event(EventKind.STARTED, settle_s=round(rig.capturer.settle_s, 3))
            for event in preflight_events:  # They occurred before the dataset existed.
                writer.log_event(*event)
            retries.log_event, state = writer.log_event, ScanState(out, plan, writer)
            auditor = Auditor(rig, state, preflight.reference, resumed=False, fly=plan.fly)
            ScanLoop(rig, state, auditor, retries, progress).run_to_completion(fly_scanner)
    return Dataset(out)


def resume(
    path: str | Path,
    *,
    testbed: str | Path | None = None,
    at_origin: bool = False,
    progress: Progress = no_progress,
) -> Dataset:
    """Measure the samples that a scan still lacks. `testbed` is its file, if that has moved."""
    path = Path(path)
    plan = load_plan(Dataset(path), testbed)
    with _add_resume_note(path), open_writer(path) as writer:
        dataset = Dataset(path)  # Read again under the lock, when no other scan can change it.
        complete = plan.find_stored_rows(dataset) & dataset.audited
        if complete.all():
            return dataset
        first_stop = int(plan.route.stop[complete.argmin()])
        with _connect_for_plan(plan, at_origin, first_stop) as rig:
            writer.log_event(EventKind.RESUMED, stop=first_stop)
            for change in find_changed_settings(dataset, rig.tables.describe_controllers()):
                writer.log_event(EventKind.CONTROLLER_CHANGED, change)
            retries, state = RetryHandler(rig, writer.log_event), ScanState(path, plan, writer)
            for number, backlash in run_preflight(rig, retries, resumed=True).backlash.items():
                writer.log_event(EventKind.BACKLASH_MEASURED, table=number, **backlash.to_json())
            has_reference = rig.capturer.capabilities.follows_tables
            reference = dataset.column("reference_csi") if has_reference else None
            auditor, fly_scanner = Auditor(rig, state, reference, resumed=True, fly=plan.fly), None
            try:
                fly_scanner = _create_fly_scanner(plan, retries)
            except FlyScanUnsupportedError as error:
                log_step_scan_fallback(error)
            ScanLoop(rig, state, auditor, retries, progress).run_to_completion(fly_scanner)
    return Dataset(path)


def _create_fly_scanner(plan: Plan, retries: RetryHandler) -> FlyScanner | None:
    """Run the timing trial of a fly scan. Return None for a step scan."""
    create = partial(FlyScanner, plan=plan, log_event=retries.log_event)
    return retries.run_after_homing(create) if plan.fly else None


@contextmanager
def _connect_for_plan(plan: Plan, at_origin: bool, first_stop: int = 0) -> Iterator[Rig]:
    """Connect the plan's tables and base station, and check its route against their travel."""
    check_origin_known(plan.testbed, plan.route.tables, at_origin)
    log_if_simulated(plan.testbed)
    with (
        provide_hardware(plan.testbed, plan.testbed_file, f"--skip={first_stop}") as testbed,
        connect_rig(testbed, plan.route.tables) as rig,
    ):
        for number in plan.route.tables:
            rig.tables.check_travel(number, plan.route.get_targets_mm(number))
        yield rig


@contextmanager
def _add_resume_note(path: Path) -> Iterator[None]:
    """Add the count of stored samples, and the command to resume, to an interruption."""
    try:
        yield
    except (HardwareError, OSError, KeyboardInterrupt) as error:
        if path.exists():
            dataset = Dataset(path)
            audited, pending = dataset.valid & dataset.audited, dataset.valid & ~dataset.audited
            error.add_note(
                f"{audited.sum():,} of {len(dataset):,} samples are audited and stored"
                + f"; {pending.sum():,} more await an audit, which may retake them"
                * bool(pending.any())
                + f". To continue, run: acquire resume {shlex.quote(str(path))}"
            )
        raise
