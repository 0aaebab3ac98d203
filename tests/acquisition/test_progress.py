"""The progress bar's log lines, which replace it when standard error is not a terminal."""

from acquisition.progress import progress_bar


def test_log_lines_are_periodic_and_exclude_resumed_work_from_the_rate(monkeypatch, capsys):
    now_s = 0.0
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr("time.monotonic", lambda: now_s)
    monkeypatch.setattr("rich.console.monotonic", lambda: now_s)

    with progress_bar("Stops", 400, 200) as advance:
        for _ in range(70):
            now_s += 1
            advance(2)

    assert capsys.readouterr().err.rstrip().splitlines() == [
        "Stops: 262/400 2.0/s 0:01:09 left",
        "Stops: 324/400 2.0/s 0:00:38 left",
        "Stops: 340/400 2.0/s 0:00:30 left",
    ]
