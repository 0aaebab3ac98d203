"""The `positioning` command. Subcommands import lazily, so that --help is fast."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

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

app = create_app("Locate users from their channel state information (CSI).")

_RESUME_HINT = "Repeat the command to resume from the last epoch."

ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A model directory.")]
ZmqPortOption = Annotated[int, Option(min=1, max=65535, help="For positions, on loopback.")]
DataArgument = Annotated[Path, Argument(metavar="DATA", help="A dataset.")]
EpochsOption = Annotated[int | None, Option(help="At most. Default: 20; for the paper's, 200.")]
SeedOption = Annotated[int, Option(min=0, max=2**32, help="For the split and the weights.")]


@app.command()
def train(
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Datasets of one rig.")],
    out: Annotated[Path, Option(help="A new directory, or an unfinished training to resume.")],
    model: Annotated[Literal["default", "paper"] | None, Option(help="Which CNN.")] = None,
    antennas: Annotated[int | None, Option(help="Use only the N central antennas.")] = None,
    samples: Annotated[int | None, Option(help="Train on only N samples.")] = None,
    start_from: Annotated[
        Path | None, Option("--from", metavar="MODEL", help="Start from this model's weights.")
    ] = None,
    split: Annotated[
        Literal["random", "patches"], Option(help="Test on random samples, or square patches.")
    ] = "random",
    epochs: EpochsOption = None,
    seed: SeedOption = 0,
) -> None:
    """Train a model on labelled samples. Recordings without labels may be added."""
    with _require_extra("train"):
        from positioning.training import train as training

    with handle_keyboard_interrupt(_RESUME_HINT):
        trained = training.train(
            data,
            out,
            model=model,
            antennas=antennas,
            samples=samples,
            start_from=start_from,
            split=split,
            epochs=epochs,
            seed=seed,
            progress=progress_bar,
        )
    if trained:
        typer.echo(trained.format_summary())


@app.command()
def evaluate(
    source: Annotated[Path, Argument(metavar="MODEL|PREDICTIONS.csv")],
    data: DataArgument,
    out: Annotated[
        Path | None, Option(help="The report's directory. Default: evaluation/SOURCE-on-DATA.")
    ] = None,
    like: Annotated[
        Path | None, Option(metavar="MODEL", help="Score a CSV on this model's test samples.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the metrics as JSON.")] = False,
) -> None:
    """Score a model, or a CSV file of predictions, on held-out samples."""
    with _require_extra("serve"):
        from positioning import evaluation
        from positioning.report import save_report

    result = evaluation.evaluate(source, data, like=like, progress=progress_bar)
    summary = result.summary()
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        _print_table(evaluation.format_table(summary))
        typer.echo("\n".join(["", *evaluation.format_notes(summary)]))
    output_directory = out or Path("evaluation", f"{source.resolve().stem}-on-{data.stem}")
    page_path = save_report(result, f"{source.resolve().name} on {data.name}", output_directory)
    typer.echo(f"Wrote {page_path}, with cdf.png and error_map.png beside it.", err=True)


@app.command()
def predict(
    model: ModelArgument, data: DataArgument, out: Annotated[Path, Option(help="A new CSV file.")]
) -> None:
    """Write the position, 95% radius and out-of-distribution flag of every valid sample."""
    with _require_extra("serve"):
        from positioning.predictions import predict

    recognised = predict(model, data, out, progress=progress_bar).recognised
    typer.echo(
        f"Wrote {len(recognised):,} positions to {out}; {(~recognised).sum():,} are not recognised."
    )


@app.command()
def recalibrate(
    model: ModelArgument,
    data: Annotated[Path, Argument(metavar="DATA", help="A few labelled samples, taken now.")],
    out: Annotated[Path, Option(help="A new directory.")],
) -> None:
    """Recalibrate a model's receiver phases after a power cycle of the base station."""
    with _require_extra("serve"):
        from positioning.recalibration import recalibrate

    typer.echo(recalibrate(model, data, out).format_summary())


@app.command()
def study(
    data: Annotated[list[Path], Argument(metavar="DATA...", help="A dataset for each topology.")],
    out: Annotated[Path, Option(help="A new directory, or a study to resume.")] = Path("study"),
    test: Annotated[
        list[Path] | None, Option(metavar="DATA", help="One for each. Default: 5% of its own.")
    ] = None,
    model: Annotated[Literal["default", "paper"], Option(help="Which CNN.")] = "default",
    antennas: Annotated[str | None, Option(metavar="8,16,32,64", help="For Table I.")] = None,
    samples: Annotated[
        str | None, Option(metavar="500,1000|none", help="For Table II. Default: the paper's.")
    ] = None,
    epochs: EpochsOption = None,
    seed: SeedOption = 0,
) -> None:
    """Reproduce the paper's two tables and its figures, on any data."""
    with _require_extra("train"):
        from positioning.study.run import study

    with handle_keyboard_interrupt(_RESUME_HINT):
        results = study(
            data,
            out,
            tests=test or (),
            model=model,
            antennas=parse_integer_list("--antennas", antennas),
            samples=[] if samples == "none" else parse_integer_list("--samples", samples),
            epochs=epochs,
            seed=seed,
            progress=progress_bar,
        )
    for title, rows in results.tables().items():
        typer.echo(title)
        _print_table(rows)
        typer.echo()
    typer.echo("\n".join(results.format_notes()))
    typer.echo(f"Wrote {out / 'report.html'}, with study.json and figures beside it.", err=True)


@app.command()
def serve(
    model: ModelArgument,
    testbed: TestbedOption = None,
    replay: Annotated[Path | None, Option(help="Play a recording on the simulator.")] = None,
    host: Annotated[str, Option(help="For HTTP. All but loopback need a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="For HTTP.")] = 8000,
    zmq_port: ZmqPortOption = 5572,
    token: Annotated[
        str | None, Option(envvar="POSITIONING_TOKEN", help="Required of HTTP clients.")
    ] = None,
) -> None:
    """Publish live positions over ZMQ and HTTP, until Ctrl-C."""
    limit_blas_threads()
    with _require_extra("serve"):
        from positioning.serving.serve import serve

    with suppress(KeyboardInterrupt):
        serve(
            model,
            testbed=testbed,
            replay=replay,
            host=host,
            port=port,
            zmq_port=zmq_port,
            token=token,
        )


@app.command(hidden=True)
def track(
    model: ModelArgument,
    testbed: Annotated[Path, Option()],
    zmq_port: ZmqPortOption,
    as_child: ChildOption = False,
) -> None:
    """Run the child process of `serve` that locates the bridge's frames."""
    limit_blas_threads()
    from acquisition.testbed import load_testbed
    from positioning.model import Model
    from positioning.serving.tracker import publish_updates

    if as_child:
        exit_with_parent()
    publish_updates(Model(model), load_testbed(testbed), zmq_port)


def _print_table(rows: list[list[str]]) -> None:
    width = max(len(name) for name, *_ in rows)
    for name, *cells in rows:
        typer.echo((name.ljust(width) + "".join(f"{cell:>14}" for cell in cells)).rstrip())


@contextmanager
def _require_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, from the extra `{name}`. "
            f'In the project directory, run: pip install ".[{name}]"'
        ) from None


def main() -> None:
    run_app(app)
