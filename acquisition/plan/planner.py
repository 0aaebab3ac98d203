"""Turns the options of `acquire scan` into a plan, which is validated without any hardware."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from acquisition.dataset import Dataset, SampleBatch
from acquisition.dataset.layout import check_sample_count, estimate_file_bytes
from acquisition.dataset.replay import Replay, ReplayMetadata
from acquisition.errors import InputError
from acquisition.plan.cost import estimate_fly_duration_s, estimate_step_duration_s
from acquisition.plan.kinematics import (
    MIN_LINE_MM,
)
from acquisition.plan.points import read_points
from acquisition.plan.route import Route, generate_grid_points, generate_random_points
from acquisition.testbed import Testbed, find_testbed
from acquisition.utils.arrays import BoolArray
from acquisition.utils.units import format_bytes
from drivers.station.messages import MAX_FRAMES

DEFAULT_PITCH_MM = 5.0  # The paper's grid.


@dataclass(frozen=True)
class Plan:
    """A route on a testbed. Without a `testbed_file`, the testbed is a simulated preset.

    `options` holds the route's arguments to `plan_scan`, and is stored as the provenance's "plan".
    """

    testbed: Testbed
    testbed_file: Path | None
    route: Route
    options: dict[str, Any]
    replay: ReplayMetadata | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """(samples, antennas, subcarriers)."""
        return len(self.route.user), *self.testbed.frame_shape[1:]

    @property
    def disk_bytes(self) -> int:
        return estimate_file_bytes(self.shape)

    @property
    def fly(self) -> bool:
        return bool(self.options.get("fly"))

    @property
    def labelled(self) -> bool:
        """Whether the rows get positions. Those of a replay without labels do not."""
        return self.replay is None or self.replay.labelled

    def find_stored_rows(self, dataset: Dataset) -> BoolArray:
        """Return a mask of the rows that the scan has completely written, audited or not."""
        return dataset.labelled if self.labelled else dataset.valid.copy()

    def apply_replay_metadata(self, samples: SampleBatch) -> SampleBatch:
        """Return samples as they are stored: in a replay, with the source's epochs and labels."""
        if self.replay is None:
            return samples
        position_mm = np.where(self.labelled, samples.position_mm, np.nan)
        return replace(samples, position_mm=position_mm, epoch=self.replay.epoch[samples.rows])

    def duration_s(self) -> float:
        """Return the estimated duration on real tables with OpenBuilds' default settings."""
        estimate_s = estimate_fly_duration_s if self.fly else estimate_step_duration_s
        return estimate_s(self.route, self.testbed, self.options)


def plan_scan(
    testbed: str | Path | None = None,
    *,
    grid_mm: float | None = None,
    rows_mm: float | None = None,
    area_mm: float | None = None,
    points: str | Path | None = None,
    random: int | None = None,
    seed: int | None = None,
    users: int | None = None,
    tables: Sequence[int] | None = None,
    frames: int = 1,
    fly: bool = False,
    replay: str | Path | None = None,
) -> Plan:
    """Plan a scan. The arguments are the options of `acquire scan`, with lengths in millimetres."""
    description, file = find_testbed(testbed, replay)
    if sum(points_by_table is not None for points_by_table in (grid_mm, points, random)) > 1:
        raise InputError("--grid, --points and --random each define a route. Give one of them.")
    if points is not None and area_mm is not None:
        raise InputError("--area does not apply to --points. Leave it out.")
    if rows_mm is not None and (points is not None or random is not None):
        raise InputError("--rows applies only to --grid. Leave it out.")
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(f"--frames must be from 1 to {MAX_FRAMES}, not {frames}.")
    source, is_default = replay or description.replay, testbed is None and file is None
    recording = Replay(Path(source), description, is_default=is_default) if source else None
    if recording and not file:
        description = recording.testbed
    numbers = select_tables(description, users, tables)

    if points is not None:
        points_by_table = read_points(Path(points), description)
        points_by_table = {
            table: points_by_table[table] for table in numbers if table in points_by_table
        }
    elif random is not None:
        check_sample_count(random * len(numbers) * frames)
        # A fixed default would give a test set the very points of the training set.
        seed = secrets.randbelow(2**32) if seed is None else seed
        generators = {table: np.random.default_rng([seed, table]) for table in numbers}
        points_by_table = {
            t: generate_random_points(description.tables[t], random, area_mm, generators[t])
            for t in numbers
        }
    elif recording and recording.is_labelled and grid_mm is rows_mm is area_mm is None:
        points_by_table = {t: recording.get_points_mm(t) for t in numbers if len(recording.rows[t])}
    else:
        grid_mm = DEFAULT_PITCH_MM if grid_mm is None else grid_mm
        points_by_table = {
            t: generate_grid_points(description.tables[t], grid_mm, area_mm, rows_mm)
            for t in numbers
        }
    if recording and not recording.is_labelled:
        counts = {table: len(recording.rows[table]) for table in points_by_table}
        points_by_table = {
            table: points_by_table[table][:count] for table, count in counts.items() if count
        }
    if not points_by_table:
        raise InputError(f"The route has no point on tables {numbers}. Check --users and --tables.")

    lengths = {"grid_mm": grid_mm, "rows_mm": rows_mm, "area_mm": area_mm}
    arguments = {**lengths, "random": random, "seed": seed, "frames": frames, "fly": fly or None}
    options: dict[str, Any] = {key: value for key, value in arguments.items() if value is not None}
    options |= {"points": Path(points).name} if points else {}
    route = Route.from_points(points_by_table, frames)
    metadata = (
        recording.create_metadata(route.user, route.stop, route.target_mm) if recording else None
    )
    plan = Plan(description, file, route, options, metadata)
    if fly and plan.duration_s() == math.inf:
        raise InputError(
            f"--fly needs a --grid whose rows are {MIN_LINE_MM:g} mm or longer, and neither "
            "--frames nor --replay. Scan without --fly."
        )
    return plan


def select_tables(testbed: Testbed, users: int | None, tables: Sequence[int] | None) -> list[int]:
    count = len(testbed.tables)
    if users is not None and not 1 <= users <= count:
        raise InputError(f"--users must be from 1 to {count}, the testbed's tables, not {users}.")
    if tables is None:
        return list(range(users or count))
    if not tables or len(set(tables)) < len(tables) or not set(tables) <= set(range(count)):
        raise InputError(
            f"--tables must name tables from 0 to {count - 1}, each once, not {tables}."
        )
    if users is not None and users != len(tables) and max(tables) >= users:
        raise InputError(f"--users {users} contradicts --tables {tables}. Give only --tables.")
    return sorted(tables)


def describe_plan(plan: Plan) -> str:
    route = plan.route
    step_s = estimate_step_duration_s(route, plan.testbed, plan.options)
    fly_s = estimate_fly_duration_s(route, plan.testbed, plan.options)
    lines = [
        f"{len(route):,} stop{'s' * (len(route) > 1)}, {plan.shape[0]:,} samples, "
        f"{format_bytes(plan.disk_bytes)} of disk",
        f"On real tables: about {_format_duration(step_s)} stopping at each point"
        + (f", or {_format_duration(fly_s)} with --fly" if fly_s < math.inf else ""),
    ]
    for table in route.tables:
        targets_mm = route.get_targets_mm(table)
        (min_x, min_y), (max_x, max_y) = targets_mm.min(axis=0), targets_mm.max(axis=0)
        lines.append(
            f"Table {table}: {len(targets_mm) // plan.options['frames']:,} points, "
            f"x {min_x:g} to {max_x:g} mm, y {min_y:g} to {max_y:g} mm"
        )
    return "\n".join(lines)


def _format_duration(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds > 100 else f"{seconds:.0f} s"
