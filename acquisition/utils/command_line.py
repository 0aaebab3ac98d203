"""Shared command-line code: the Typer application, error reporting and child process lifetime."""

import io
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from acquisition.errors import InputError
from drivers.errors import HardwareError

TestbedOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|ura|ula|dis",
        help="A testbed file, or a preset on the simulator. Default: ./testbed.toml, else ura.",
    ),
]
ChildOption = Annotated[bool, typer.Option("--as-child", hidden=True)]


def create_app(description: str) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback(help=description)(lambda: None)
    return app


def run_app(app: typer.Typer) -> None:
    """Run a command. An expected exception exits with its message and no traceback."""
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    for package in ("acquisition", "drivers", "hardware_sim", "positioning"):
        logging.getLogger(package).setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A Windows pipe cannot encode all Unicode.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except (InputError, HardwareError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.strerror:
            message = f"{error.strerror}: {error.filename}." if error.filename else error.strerror
        sys.exit("\n".join([message, *getattr(error, "__notes__", [])]))


def limit_blas_threads() -> None:
    """Call before importing NumPy. On small matrices, more threads only starve other processes."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def parse_integer_list(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    tokens = re.findall(r"[^\s,;]+", text)
    if not all(re.fullmatch(r"(?!000$)\d+", token) for token in tokens):  # Rejects "10,000".
        raise InputError(f"{option} takes comma-separated integers, not {text!r}.")
    return [int(token) for token in tokens]


@contextmanager
def handle_keyboard_interrupt(*hints: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        typer.echo(" ".join(["Stopped.", *getattr(interrupt, "__notes__", hints)]), err=True)
        raise typer.Exit(130) from None


def exit_with_parent() -> None:
    """Exit this process when its standard input closes, which happens when the parent exits."""

    def wait_for_eof() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent must still stop the tables.
    threading.Thread(target=wait_for_eof, daemon=True).start()
