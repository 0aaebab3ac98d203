"""The progress callback of long-running functions, and the commands' progress bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

# progress(title, total, completed) returns a context manager that yields advance(count).
Progress = Callable[[str, int, int], AbstractContextManager[Callable[[int], None]]]
# `advance` only counts between updates, because a scan calls it at every stop.
_UPDATE_INTERVAL_S, _LOG_INTERVAL_S = 0.2, 30.0


@contextmanager
def no_progress(title: str, total: int, completed: int) -> Iterator[Callable[[int], None]]:
    yield lambda count: None


@contextmanager
def progress_bar(title: str, total: int, completed: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on standard error or, without a terminal, a periodic log line."""
    from rich import progress  # Imported here to keep --help fast.
    from rich.console import Console

    class RateColumn(progress.ProgressColumn):
        def render(self, task: progress.Task) -> str:
            return f"{task.speed or 0:,.1f}/s"

    console = Console(stderr=True, highlight=False, markup=False)
    columns = progress.MofNCompleteColumn(), RateColumn(), progress.TimeRemainingColumn()
    updated_s = logged_s = time.monotonic()

    def update_bar(is_log_due: bool) -> None:
        nonlocal updated_s, logged_s
        bar.advance(task_id, completed - bar.tasks[0].completed)
        updated_s = time.monotonic()
        if is_log_due and not console.is_terminal:
            logged_s = updated_s
            cells = (column.render(bar.tasks[0]) for column in columns)
            console.print(f"{title}:", *cells, "left", soft_wrap=True)

    def advance_count(count: int) -> None:
        nonlocal completed
        completed += count
        if (now_s := time.monotonic()) - updated_s > _UPDATE_INTERVAL_S:
            update_bar(is_log_due=now_s - logged_s > _LOG_INTERVAL_S)

    with progress.Progress(
        *(progress.TextColumn(title), progress.BarColumn(), *columns, "left"),
        console=console,
        refresh_per_second=4,
        speed_estimate_period=600,  # In seconds. The rate needs two updates within this period.
        disable=not console.is_terminal,
    ) as bar:
        task_id = bar.add_task(title, total=total, completed=completed)
        update_bar(is_log_due=False)  # The first sample of the rate estimate.
        yield advance_count
        update_bar(is_log_due=True)
