import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drivers.grbl import protocol
from tests.support import TRANSCRIPTS, load_transcript


def load_replies(name):
    return [step["data"].strip() for step in load_transcript(name) if step["dir"] == "rx"]


def test_every_recorded_status_report_and_banner_is_parsed():
    lines = [line for path in TRANSCRIPTS.glob("*.jsonl") for line in load_replies(path.stem)]

    for line in lines:
        assert (protocol.parse_status(line, False) is not None) == line.startswith("<"), line
        assert protocol.is_banner(line) == line.startswith("Grbl"), line
    assert len(lines) > 800


def test_inch_reports_are_converted():
    status = protocol.parse_status("<Idle|MPos:0.1970,0.9839,0.0000|FS:0,0>", inches=True)
    assert status.position_mm == pytest.approx((5.004, 24.991), abs=1e-3)


@pytest.mark.parametrize(
    "line",
    [
        "<Idle|MPos:5.005,0.000,0.000|FS:0,0",
        "<Idle|MPos:5005,0.000,0.000|FS:0,0>",
        "<Idle|MPos:5.005,0.0",
        "<Idle|MPos:5.005,1.000<Idle|MPos:9.000,0.000,0.000>",
        "<Idle,MPos:5.005,0.000,0.000,WPos:5.005,0.000,0.000>",
    ],
)
def test_corrupt_status_report_parses_to_none(line):
    assert protocol.parse_status(line, False) is None


@settings(derandomize=True, max_examples=300, database=None)
@given(st.text(alphabet="<>|:,.-$=[]0159GMWPosIdleCOAL \u0663\u00b2"))
def test_parsers_do_not_raise_on_arbitrary_lines(line):
    protocol.parse_status(f"<Idle|MPos:{line}", False)
    protocol.parse_settings([f"${line}"])
    protocol.parse_work_offset([f"[GC:{line}", f"[G54:{line}"], True)
    assert protocol.parse_alarm_code(f"ALARM:{line}") >= 0


@pytest.mark.parametrize("name", ["ob11g_offsets", "hal_offsets"])
def test_the_work_offset_is_the_sum_that_the_controller_reports(name):
    lines = load_replies(name)
    first_reply = lines[: next(i for i, line in enumerate(lines) if line.startswith("[PRB"))]

    assert protocol.parse_work_offset(["[GC:G0 G54 G17]", *first_reply], False) == (-100, -200)
    assert protocol.parse_work_offset(first_reply, False) is None


def test_settings_give_move_durations_and_omit_passwords():
    values = protocol.parse_settings(
        [*load_replies("ob11g_boot_identify"), "$75=12345678", "$300=name"]
    )
    table_settings = protocol.Settings.from_values(values)

    assert 75 not in values
    assert table_settings.compute_move_duration_s((0, 0), (5, 0)) == pytest.approx(0.200)
    assert table_settings.compute_move_duration_s((5, 0), (30, 0)) == pytest.approx(0.467, abs=1e-3)
    with pytest.raises(ValueError, match=r"\$100"):
        protocol.Settings.from_values(values | {100: 0})
