"""grblHAL's differences from GRBL 1.1, as its source defines them."""

import time

import pytest
import serial

from drivers.grbl import AlarmError, TableError, controller, protocol, run_concurrently
from drivers.grbl.controller import Controller
from tests.drivers.grbl.test_table import ScriptedPort
from tests.support import load_transcript

BANNER = "\r\nGrblHAL 1.1f ['$' or '$HELP' for help]\r\n"


@pytest.fixture
def connect_controller(monkeypatch):
    def create_controller(port, banner_delay_s=0.0):
        monkeypatch.setattr(serial, "serial_for_url", lambda *_, **__: port)
        if banner_delay_s is not None:
            monkeypatch.setattr(controller, "BANNER_DELAY_S", banner_delay_s)
        driver = Controller("Table 0", "COM3", 115200)
        run_concurrently([driver.connect()])
        return driver

    return create_controller


def parse_recorded_settings(firmware, changes):
    lines = [step["data"].strip() for step in load_transcript(f"{firmware}_boot_identify")]
    return protocol.Settings.from_values(protocol.parse_settings(lines) | changes)


class UsbPort(ScriptedPort):
    """Sends an additional banner `delay_s` after it is opened."""

    def __init__(self, banner, delay_s):
        super().__init__("hal")
        self.replies["\x18"], self.pending_banner = banner, banner
        self.due_s = time.monotonic() + delay_s

    def read(self, size):
        if time.monotonic() >= self.due_s:
            self.pending, self.pending_banner = self.pending + self.pending_banner, ""
        return super().read(size)


@pytest.mark.parametrize("banner", [BANNER, "\r\nGrbl 1.1f ['$' for help]\r\n"])
def test_second_usb_banner_is_ignored_and_a_later_banner_is_a_reset(connect_controller, banner):
    driver = connect_controller(port := UsbPort(banner, delay_s=0.2), banner_delay_s=None)
    run_concurrently([driver.read_messages(0.25)])

    assert not port.pending_banner
    port.pending = banner
    with pytest.raises(TableError, match="was reset"):
        run_concurrently([driver.query_status()])


@pytest.mark.parametrize(
    ("firmware", "changes", "expected"),
    [
        ("ob11g", {}, True),
        ("ob11g", {21: 0}, True),
        ("ob11g", {20: 1}, False),
        ("hal", {21: 1, 22: 1}, True),
        ("hal", {21: 3, 22: 1}, False),  # Strict mode: $X gets error:45 on a switch.
        ("hal", {21: 1, 22: 5}, False),  # Homing lock: $X gets error:46.
        ("hal", {21: 1, 22: 69}, True),  # Bit 6 overrides that lock.
        ("hal", {21: 0, 22: 5}, True),
        ("hal", {21: 0, 22: 1, 10: 1}, False),  # No Pn field.
    ],
)
def test_bit_masks_determine_whether_switches_can_be_probed(firmware, changes, expected):
    settings = parse_recorded_settings(firmware, changes)

    assert settings.homing
    assert settings.hard_limits == (changes.get(21, 1) != 0)
    assert settings.can_probe_switches == expected


def test_homing_must_include_both_axes_and_may_have_a_speed_for_each():
    speeds = {22: 513, 180: 120, 181: 60, 190: 600, 191: 1200}
    settings = parse_recorded_settings("hal", speeds)

    assert (settings.locate_mm_s, settings.seek_mm_s) == (1, 10)
    assert not parse_recorded_settings("hal", {22: 1, 44: 4, 45: 1}).homing


@pytest.mark.parametrize(
    ("firmware", "code", "cause"),
    [
        ("grbl11h", 10, "second limit switch"),
        ("hal", 10, "emergency stop"),
        ("hal", 15, "second limit switch"),
        ("hal", 17, "motor fault"),
    ],
)
def test_alarms_have_their_firmwares_meaning_and_are_not_retried(
    connect_controller, firmware, code, cause
):
    driver = connect_controller(port := ScriptedPort(firmware))
    port.replies["$H\n"] = f"ALARM:{code}\r\nok\r\n"

    with pytest.raises(AlarmError, match=cause) as raised:
        run_concurrently([driver.send_command("$H")])
    assert raised.value.code in protocol.UNRECOVERABLE_ALARMS


@pytest.mark.parametrize(
    ("report", "cause"),
    [
        ("<Alarm|MPos:0.000,0.000,0.000|Pn:E>", "emergency stop"),
        ("<Alarm:17|MPos:0.000,0.000,0.000>", "motor fault"),
    ],
)
def test_connecting_does_not_acknowledge_an_interlock(connect_controller, report, cause):
    port = ScriptedPort("hal")
    port.set_status_report(report)

    with pytest.raises(AlarmError, match=cause):
        connect_controller(port)
    assert "\x18" not in port.written


def test_emergency_stop_that_blocks_the_reset_is_reported(connect_controller):
    port = ScriptedPort("hal")
    port.replies["\x18"] = "[MSG:Emergency stop - clear, then reset to continue]\r\n"

    with pytest.raises(AlarmError, match="emergency stop"):
        connect_controller(port)


def test_a_latched_error_is_cleared_before_the_next_command(connect_controller):
    driver = connect_controller(port := ScriptedPort("hal"))
    port.replies |= {"G4P0\n": "error:2\r\n", "\nG4P0\n": "ok\r\nok\r\n"}

    with pytest.raises(TableError, match="error:2"):
        run_concurrently([driver.send_command("G4P0")])
    assert run_concurrently([driver.send_command("G4P0")]) == [[]]


def test_a_backlog_of_automatic_reports_is_not_the_reply_to_a_query(connect_controller):
    driver = connect_controller(port := ScriptedPort("hal"))
    port.pending = "<Idle|MPos:1.000,1.000,0.000>\r\n" * 200
    port.set_status_report("<Idle|MPos:2.000,2.000,0.000>")

    assert run_concurrently([driver.query_status()])[0].position_mm == (2, 2)


def test_pending_feed_hold_is_reported_as_moving():
    assert protocol.parse_status("<Run:1|MPos:1.000,1.000,0.000>", False).is_moving
