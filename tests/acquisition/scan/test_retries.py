"""Retries under any sequence of failures, without hardware."""

from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acquisition.errors import RigError, UnrecoverableError
from acquisition.scan import retries
from drivers.errors import HardwareError
from drivers.grbl import AlarmError, LinkError, TableError
from drivers.station.client import StationError


def create_failure(kind):
    if isinstance(kind, int):
        alarm = AlarmError("Table 0", f"raised alarm {kind}", "Look")
        alarm.code = kind
        return alarm
    return kind("Table 0", "failed", "Look") if issubclass(kind, TableError) else kind("Failed.")


KINDS = st.sampled_from(
    [TableError] * 8 + [LinkError, StationError, RigError, UnrecoverableError, 1, 3, 9]
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(KINDS, max_size=40))
def test_retries_recover_first_are_bounded_and_stop_when_unrecoverable(kinds):
    steps, remaining = [], list(kinds)

    def fail_until_exhausted():
        steps.append("try")
        if remaining:
            raise create_failure(remaining.pop(0))
        return "done"

    rig = SimpleNamespace(
        testbed=SimpleNamespace(patience_s=100),
        tables=SimpleNamespace(recover_connections=lambda failure: steps.append("recover")),
        capturer=SimpleNamespace(elapsed_s=0, station=None),
    )
    fatal_attempts = [
        n
        for n, kind in enumerate(kinds, 1)
        if kind in (UnrecoverableError, 9)
        or kinds[:n].count(1) > 1
        or kinds[:n].count(RigError) > 2
        or n > 29
    ]
    with mock.patch.object(retries, "wait_for_station"), mock.patch("time.sleep"):
        handler = retries.RetryHandler(rig, lambda *_: None)
        if fatal_attempts:
            with pytest.raises(HardwareError):
                handler.run_with_retries(fail_until_exhausted)
        else:
            assert handler.run_with_retries(fail_until_exhausted) == "done"

    assert steps == ["try"] + ["recover", "try"] * (
        fatal_attempts[0] - 1 if fatal_attempts else len(kinds)
    )
