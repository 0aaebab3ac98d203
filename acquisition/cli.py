"""The `acquire` command. Each subcommand imports its own dependencies, to keep --help fast."""

import json
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from acquisition.errors import InputError
from acquisition.progress import progress_bar
from acquisition.utils.command_line import (
    ChildOption,
    TestbedOption,
    create_app,
    exit_with_parent,
    handle_keyboard_interrupt,
    limit_blas_threads,
    parse_integer_list,
    run_app,
)
from acquisition.utils.units import parse_length_mm, parse_pair_mm

if TYPE_CHECKING:
    from acquisition.dataset import Dataset

app = create_app("Measure position-labelled channel state information (CSI).")

DatasetArgument = Annotated[Path, Argument(metavar="FILE", help="A dataset (HDF5 file).")]
OutOption = Annotated[Path, Option(help="The output file. An existing file is never overwritten.")]
UsersOption = Annotated[int | None, Option(help="Use the first N tables. Default: all.")]
TablesOption = Annotated[str | None, Option(metavar="0,2,3", help="Use only these tables.")]
AtOriginOption = Annotated[
    bool,
    Option("--at-origin", help="Confirm that tables without limit switches are at their origin."),
]


@app.command("scan")
def run_scan(
    grid: Annotated[
        str | None, Option(metavar="LENGTH", help="The grid pitch. Default: 5mm.")
    ] = None,
    rows: Annotated[
        str | None, Option(metavar="LENGTH", help="The row spacing. Default: the grid pitch.")
    ] = None,
    fly: Annotated[
        bool, Option("--fly", help="Fly scan: sweep each row without stopping.")
    ] = False,
    users: UsersOption = None,
    testbed: TestbedOption = None,
    out: OutOption = Path("dataset.h5"),
    area: Annotated[
        str | None,
        Option(
            metavar="LENGTH", help="Scan a square of this side, from each area's lowest corner."
        ),
    ] = None,
    points: Annotated[
        Path | None, Option(dir_okay=False, help="A CSV file of x_mm, y_mm in the room's frame.")
    ] = None,
    random: Annotated[int | None, Option(help="Visit N random points with each table.")] = None,
    seed: Annotated[
        int | None, Option(min=0, help="The seed of --random. Default: a random seed.")
    ] = None,
    tables: TablesOption = None,
    frames: Annotated[int, Option(help="The number of CSI frames to store at each stop.")] = 1,
    replay: Annotated[
        Path | None, Option(help="Replay a dataset or a dump on the simulator.")
    ] = None,
    at_origin: AtOriginOption = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the stop count, duration and file size.")
    ] = False,
) -> None:
    """Measure each user's CSI and position along a route."""
    from acquisition.plan import describe_plan, plan_scan
    from acquisition.scan import scan
    from acquisition.utils.files import check_destination

    plan = plan_scan(
        testbed,
        grid_mm=None if grid is None else parse_length_mm(grid),
        rows_mm=None if rows is None else parse_length_mm(rows),
        area_mm=None if area is None else parse_length_mm(area),
        points=points,
        random=random,
        seed=seed,
        users=users,
        tables=parse_integer_list("--tables", tables),
        frames=frames,
        fly=fly,
        replay=replay,
    )
    if dry_run:
        simulated = " (SIMULATED)" if plan.testbed.simulated else ""
        typer.echo(f"Testbed {plan.testbed.name}{simulated}\n{describe_plan(plan)}")
        check_destination(out, plan.disk_bytes)
        return
    with handle_keyboard_interrupt():
        dataset = scan(plan, out, at_origin=at_origin, progress=progress_bar)
    _print_scan_result(dataset)


@app.command("resume")
def resume_scan(
    file: DatasetArgument,
    testbed: Annotated[Path | None, Option(help="Its testbed file, if that has moved.")] = None,
    at_origin: AtOriginOption = False,
) -> None:
    """Measure the missing samples of an interrupted scan."""
    from acquisition.scan import resume

    with handle_keyboard_interrupt():
        dataset = resume(file, testbed=testbed, at_origin=at_origin, progress=progress_bar)
    _print_scan_result(dataset)


@app.command("record")
def record_frames(
    seconds: Annotated[float, Option(help="The duration of the recording.")],
    testbed: TestbedOption = None,
    out: OutOption = Path("recording.h5"),
    users: UsersOption = None,
    tables: TablesOption = None,
) -> None:
    """Record unlabelled CSI frames, as from a handheld user."""
    from acquisition.record import record

    table_numbers = parse_integer_list("--tables", tables)
    _print_summary(
        record(
            seconds, out, testbed=testbed, users=users, tables=table_numbers, progress=progress_bar
        )
    )


@app.command("init")
def create_testbed_file(
    out: OutOption = Path("testbed.toml"),
    topology: Annotated[
        str, Option(metavar="ura|ula|dis", help="The initial antenna topology.")
    ] = "ura",
) -> None:
    """Write a testbed file and the bridge's keys. List the serial ports."""
    from acquisition.init import init_testbed, list_serial_ports

    init_testbed(out, topology)
    typer.echo(f"Wrote {out} and its keys. Set each table's port and origin_mm, and antennas_mm.")
    typer.echo("\n".join(["Serial ports:", *(list_serial_ports() or ["none found"])]))


@app.command("check")
def check_rig(
    testbed: TestbedOption = None, tables: TablesOption = None, at_origin: AtOriginOption = False
) -> None:
    """Test the tables, the CSI feed and the antennas in a few minutes. The tables move."""
    from acquisition.check import check

    table_numbers = parse_integer_list("--tables", tables)
    with handle_keyboard_interrupt():
        findings = check(testbed, tables=table_numbers, at_origin=at_origin, progress=progress_bar)
    for finding in findings:
        status = finding.verdict if finding.verdict == "ok" else finding.verdict.upper()
        prefix = f"{finding.subject:<10}{status:<9}"
        typer.echo(
            textwrap.fill(finding.text, 100, initial_indent=prefix, subsequent_indent=" " * 19)
        )
    if any(finding.verdict == "fault" for finding in findings):
        raise typer.Exit(1)


@app.command("move")
def move_table(
    table: Annotated[int, Argument(help="The table's number in the testbed.")] = 0,
    testbed: TestbedOption = None,
    to: Annotated[
        str | None, Option(metavar="X,Y", help="The target, in the table's frame.")
    ] = None,
    jog: Annotated[bool, Option("--jog", help="Prompt for relative moves, such as 10,-5.")] = False,
    park: Annotated[bool, Option("--park", help="Finally return to the start position.")] = False,
    fit: Annotated[
        Path | None, Option(help="Fit the table's placement to this survey CSV, without moving.")
    ] = None,
) -> None:
    """Home a table, and move it manually."""
    from acquisition.move import open_table
    from acquisition.placement import fit_placement, format_survey
    from acquisition.plan import select_tables
    from acquisition.testbed import find_testbed

    if fit:
        configured_testbed, _ = find_testbed(testbed)
        [number] = select_tables(configured_testbed, None, [table])
        typer.echo("\n".join(format_survey(fit_placement(fit, configured_testbed.tables[number]))))
        return
    target_mm = to and parse_pair_mm(to)
    with handle_keyboard_interrupt(), open_table(table, testbed) as control:
        if target_mm:
            control.to(target_mm)
        typer.echo(control.describe_position())
        while jog and (step := _prompt_line("Step in x,y (Enter ends): ")):
            try:
                control.by(parse_pair_mm(step))
            except InputError as error:
                typer.echo(error, err=True)
            typer.echo(control.describe_position())
        if park:
            control.park()
            typer.echo(control.describe_position())


@app.command("bridge")
def run_bridge(
    testbed: Annotated[Path, Option(help="The testbed file.")] = Path("testbed.toml"),
    as_child: ChildOption = False,
) -> None:
    """Serve LabVIEW's CSI feed over ZeroMQ. Runs until Ctrl-C."""
    from acquisition.testbed import load_testbed
    from drivers.station.bridge import serve

    if as_child:
        exit_with_parent()
    config = load_testbed(testbed)
    serve(
        config.bridge,
        (config.station.feed_host, config.station.feed_port),
        config.create_codec(),
        frame_period_s=config.station.frame_period_s,
        latency_s=config.station.latency_s,
    )


@app.command("info")
def print_info(
    file: DatasetArgument,
    as_json: Annotated[
        bool, Option("--json", help="Print JSON, with the provenance and the events.")
    ] = False,
) -> None:
    """Summarise a dataset's samples, antennas and OFDM subcarriers."""
    from acquisition.dataset import Dataset
    from acquisition.dataset.summary import summarise

    if as_json:
        typer.echo(json.dumps(summarise(Dataset(file)), indent=2))
    else:
        _print_summary(Dataset(file))


@app.command("verify")
def verify_dataset(file: DatasetArgument) -> None:
    """Check a dataset's checksums, coverage and labels."""
    from acquisition.dataset.verify import verify

    result = verify(file, progress=progress_bar)
    typer.echo(result.format_problems())
    if result.problems:
        raise typer.Exit(1)


@app.command("report")
def write_report(
    file: DatasetArgument,
    out: Annotated[Path | None, Option(help="The HTML file. Default: next to the dataset.")] = None,
) -> None:
    """Write an HTML report of a dataset, also during its scan."""
    from acquisition.pages.report import report

    typer.echo(f"Wrote {report(file, out, progress=progress_bar)}")


@app.command("import")
def run_import(
    source: Annotated[Path, Argument(help="A directory in the published layout, or a dump.")],
    out: OutOption,
    testbed: Annotated[
        str | None,
        Option(metavar="FILE|ura|ula|dis", help="Its testbed. Default: the topology in its name."),
    ] = None,
    users: Annotated[
        int | None, Option(help="The number of users in each frame of a dump.")
    ] = None,
    unit: Annotated[
        str | None,
        Option(metavar="mm|cm|m", help="The unit of its positions. Default: mm, where plausible."),
    ] = None,
) -> None:
    """Convert published CSI or a base station dump to a dataset."""
    from acquisition.dataset.exchange import import_dataset

    _print_summary(
        import_dataset(source, out, testbed=testbed, users=users, unit=unit, progress=progress_bar)
    )


@app.command("export")
def run_export(
    file: DatasetArgument, out: Annotated[Path, Option(help="A new directory.")]
) -> None:
    """Write calibrated CSI and labels in the published layout."""
    from acquisition.dataset.exchange import export_dataset

    typer.echo(f"Wrote {export_dataset(file, out, progress=progress_bar):,} samples to {out}")


def _prompt_line(prompt: str) -> str:
    typer.echo(prompt, nl=False, err=True)
    return sys.stdin.readline().strip()


def _print_summary(dataset: "Dataset") -> None:
    from acquisition.dataset.summary import format_summary, summarise

    typer.echo(format_summary(summarise(dataset)))


def _print_scan_result(dataset: "Dataset") -> None:
    _print_summary(dataset)
    if not (dataset.valid & dataset.audited).all():
        raise typer.Exit(1)


def main() -> None:
    limit_blas_threads()
    run_app(app)


if __name__ == "__main__":
    main()
