"""The table driver against a scripted port whose replies come from the firmware transcripts."""

import io
import re

import pytest
import serial

from drivers.grbl import FeedHoldError, Table, TableError, controller, run_concurrently
from tests.support import load_transcript


class ScriptedPort:
    """A port that answers each write from `replies`. Like a COM port, it lacks `fileno`."""

    def __init__(self, firmware):
        self.written, self.pending, self.replies = [], "", {}
        steps = load_transcript(f"{firmware}_boot_identify")
        for step in steps:
            if step["dir"] == "tx":
                request = step["data"]
                self.replies[request] = ""
            elif self.replies:
                self.replies[request] += step["data"]
        banner = next(step["data"] for step in steps if "for help" in step["data"])
        self.replies |= {"\x18": f"\r\n{banner}", "$H\n": "ok\r\n", "$X\n": "ok\r\n"}
        self.replies["$N\n"] = "$N0=G20\r\n$N1=\r\nok\r\n"

    def set_status_report(self, report):
        self.replies["?"] = f"{report}\r\n"

    def write(self, data):
        text = data.decode()
        self.written.append(text)
        self.pending += self.replies.get("move" if "G0" in text else text, "")

    def read(self, size):
        data, self.pending = self.pending[:7], self.pending[7:]
        return data.encode()

    def fileno(self):
        raise io.UnsupportedOperation


@pytest.fixture
def connect_table(monkeypatch):
    def create_table(
        firmware="ob11g", report="<Idle|MPos:-1294.997,-1294.997,0.000|FS:0,0>", **changes
    ):
        port = ScriptedPort(firmware)
        port.replies["move"] = "ok\r\nok\r\n"
        for key, value in changes.items():
            port.replies["$$\n"] = re.sub(
                rf"\${key[1:]}=.*", f"${key[1:]}={value}", port.replies["$$\n"]
            )
        monkeypatch.setattr(serial, "serial_for_url", lambda *_, **__: port)
        table = Table("Table 0", "COM3")
        run_concurrently([table.connect()])
        port.set_status_report(report)
        return table, port

    return create_table


def test_move_sends_the_exact_commands_and_returns_the_reported_position(connect_table):
    table, port = connect_table()
    run_concurrently([table.run_homing()])
    port.set_status_report("<Idle|MPos:-1289.992,-1289.992,0.000|FS:0,0>")

    [label] = run_concurrently([table.move_to((10, 10))])
    run_concurrently([table.verify_stationary()])

    assert label == pytest.approx((10.005, 10.005))
    assert port.written == [
        *("?", "\x18", "?", "$N\n", "$I\n", "$$\n", "$$\n"),
        *("$H\n", "$G\n", "$G\n", "$#\n", "$#\n", "?", "?"),
        *("G21G90G53G0X-1289.997Y-1289.997\nG4P0\n", "?", "?"),
    ]


def test_grblhal_work_position_in_inches_is_converted_without_a_wco_field(connect_table):
    table, port = connect_table("hal", "<Idle|WPos:1.0000,2.0000,0.0000|A:|H:0|TLR:0>", s13=1)
    port.replies["$#\n"] = port.replies["$#\n"].replace("G54:0.000,0.000", "G54:-1.0000,-2.0000")
    run_concurrently([table.set_origin()])
    port.set_status_report("<Idle|WPos:1.1969,2.3937,0.0000|Bf:100,1023>")

    assert run_concurrently([table.move_to((5, 10))]) == [pytest.approx((5, 10), abs=0.002)]
    assert "G21G90G53G0X5.000Y10.000\nG4P0\n" in port.written


def test_homing_in_the_positive_direction_inverts_the_axes(connect_table):
    table, port = connect_table(report="<Idle|MPos:-5.005,-5.005,0.000|FS:0,0>", s23=0)
    run_concurrently([table.run_homing()])
    port.set_status_report("<Idle|MPos:-25.007,-105.000,0.000|FS:0,0>")

    assert run_concurrently([table.move_to((25, 105))]) == [pytest.approx((25, 105), abs=0.009)]


@pytest.mark.parametrize(
    ("reply", "report", "cause"),
    [
        ("ok\r\nok\r\n", "<Idle|MPos:-1292.000,-1289.992,0.000>", r"stopped at \(7.997"),
        ("ok\r\nok\r\n", "<Hold:0|MPos:-1289.992,-1289.992,0.000>", "state Hold:0"),
        ("ok\r\nok\r\n\r\nGrbl 1.1g ['$' for help]\r\n", "", "was reset"),
        ("ok\r\nALARM:1\r\n", "", "hit a limit switch"),
        ("error:9\r\n", "", "rejected G21.* with error:9"),
        ("ok\r\n", "", r"sent no reply to G4P0 within 0\.6 s"),
        ("ok\r\nok\r\n", "<Idle|MPos:-1289.9", r"sent no status report within 0\.2 s"),
    ],
)
def test_failed_move_raises_and_returns_no_position(
    connect_table, monkeypatch, reply, report, cause
):
    table, port = connect_table()
    run_concurrently([table.run_homing()])
    monkeypatch.setattr(controller, "REPLY_TIMEOUT_S", 0.2)
    port.replies["move"] = reply
    port.set_status_report(report)

    with pytest.raises(TableError, match=rf"Table 0 \(COM3\) .*{cause}"):
        run_concurrently([table.move_to((10, 10))])


def test_reset_during_a_capture_is_detected_at_an_unchanged_position(connect_table):
    table, port = connect_table(report="<Idle|MPos:0.000,0.000,0.000|FS:0,0>", s22=0)
    run_concurrently([table.set_origin()])
    port.pending = "\r\nGrbl 1.1g ['$' for help]\r\n"

    with pytest.raises(TableError, match="was reset"):
        run_concurrently([table.verify_stationary()])
    with pytest.raises(TableError, match="has no valid position"):
        run_concurrently([table.move_to((1, 1))])


def test_homing_alarm_raises_despite_a_following_ok(connect_table):
    table, port = connect_table()
    port.replies["$H\n"] = "ALARM:9\r\nok\r\n"

    with pytest.raises(TableError, match="Z switch"):
        run_concurrently([table.run_homing()])


@pytest.mark.parametrize("target", [(4, 100), (100, 1296), (float("nan"), 100)])
def test_target_outside_the_travel_limits_is_rejected(connect_table, target):
    table, port = connect_table()
    run_concurrently([table.run_homing()])

    with pytest.raises(TableError, match="cannot reach"):
        run_concurrently([table.move_to(target)])
    assert not any("G0" in text for text in port.written)


def test_startup_line_with_a_move_is_rejected(monkeypatch):
    port = ScriptedPort("ob11g")
    port.replies["$N\n"] = "$N0=G91G0X10\r\n$N1=\r\nok\r\n"
    monkeypatch.setattr(serial, "serial_for_url", lambda *_, **__: port)

    with pytest.raises(TableError, match="start-up line"):
        run_concurrently([Table("Table 0", "COM3").connect()])


def test_feed_hold_raises_even_if_the_position_is_lost(connect_table):
    table, _ = connect_table(report="<Hold:0|MPos:-1294.997,-1294.997,0.000|FS:0,0>")

    with pytest.raises(FeedHoldError):
        run_concurrently([table.resynchronise()])
