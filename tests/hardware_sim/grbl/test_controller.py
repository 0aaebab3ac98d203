"""The simulated controller against transcripts of real firmware."""

import json
import re

import pytest

from hardware_sim.grbl.controller import Controller
from tests.support import TRANSCRIPTS, load_transcript

INDEX = json.loads((TRANSCRIPTS / "index.json").read_text())
NOT_MODELLED = {"ob11g_boot_blank_eeprom", "ob11g_stalled_motor"}
TRANSCRIPT_NAMES = sorted(
    {path.stem for path in TRANSCRIPTS.glob("*.jsonl") if path.stem.startswith(("ob11g_", "grbl"))}
    - NOT_MODELLED
)
BYTE_DURATION_S = 10 / 115200
POSITION = re.compile(r"(?<=Pos:)[^|]*")


def replay_transcript(name):
    """Send the host's bytes at their recorded times. Return the controller and (time, line)s."""
    entry = INDEX[f"{name}.jsonl"]
    start = entry["true_table_mm"][0]
    controller = Controller(complex(start["x"], start["y"]))
    offset_s = 0
    if entry["unlogged_preamble"]:
        controller.advance_to(offset_s := 1)
        controller.receive_bytes(b"$X\n")
        controller.output.clear()
    external_events = {"limit 1": controller.trigger_hard_limit, "reset": controller.power_up}
    for event in entry["true_table_mm"]:
        if event["event"] in external_events:
            controller.schedule_event(offset_s + event["t"], external_events[event["event"]])
    # Real firmware blends the queued moves of this one; the simulator stops between them.
    time_scale = 2 if name == "ob11g_rx_overflow" else 1
    previous = ""
    for step in load_transcript(name):
        if step["dir"] == "tx":
            controller.advance_to(
                offset_s + time_scale * step["t"] + len(step["data"]) * BYTE_DURATION_S
            )
            if previous == "ok\r\n" and controller.resume_s < controller.time_s + 0.02:
                controller.advance_to(controller.resume_s)  # The host had waited for that "ok".
            controller.receive_bytes(step["data"].encode("latin-1"))
        previous = step["data"]
    controller.advance_to(controller.time_s + 1)
    return controller, [
        ((time_s - offset_s) / time_scale, line)
        for time_s, data in controller.output
        for line in data.decode().split("\r\n")[:-1]
    ]


def normalise_line(line):
    line = line.replace("1.1h.20190825", "1.1g.20181112").replace("1.1h", "1.1g")
    return re.sub(r"FS:[\d.]+", "FS:", POSITION.sub("", line))


@pytest.mark.parametrize("name", TRANSCRIPT_NAMES)
def test_replies_and_timing_match_the_firmware_transcript(name):
    recorded = [(s["t"], s["data"].strip()) for s in load_transcript(name) if s["dir"] == "rx"]
    controller, simulated = replay_transcript(name)
    is_interrupted = re.search("hold|reset|limit_during|jog|move_sync", name)

    assert [normalise_line(line) for _, line in simulated] == [
        normalise_line(line) for _, line in recorded
    ]
    for (simulated_s, simulated_line), (recorded_s, recorded_line) in zip(
        simulated, recorded, strict=True
    ):
        if position := POSITION.search(recorded_line):
            expected = [float(mm) for mm in position[0].split(",")]
            actual = [float(mm) for mm in POSITION.search(simulated_line)[0].split(",")]
            assert actual == pytest.approx(expected, abs=0.8 if is_interrupted else 0)
        if name != "ob11g_rx_overflow":
            assert simulated_s == pytest.approx(
                recorded_s, abs=0.06, rel=0.2 if "homing" in name else 0
            )
    end = INDEX[f"{name}.jsonl"]["true_table_mm"][-1]
    assert controller.carriage.end_mm == pytest.approx(
        complex(end["x"], end["y"]), abs=0.8 if is_interrupted else 0.002
    )


def test_antenna_oscillation_decays_after_a_move():
    controller = Controller(100 + 100j, {22: 0})
    controller.advance_to(1)
    controller.receive_bytes(b"G0X5\n")
    carriage = controller.carriage

    amplitudes_mm = [
        abs(carriage.get_antenna_position_mm(carriage.end_s + s) - carriage.end_mm)
        for s in (0.02, 0.22)
    ]

    assert amplitudes_mm[0] > 0.15
    assert amplitudes_mm[1] < 0.01


def test_hard_limit_alarm_stops_the_carriage_at_the_switch():
    controller = Controller(20 + 15j)
    controller.advance_to(1)
    controller.receive_bytes(b"$X\nG0X-50\n")
    controller.advance_to(3)

    assert b"ALARM:1\r\n" in [line for _, line in controller.output]
    assert controller.carriage.end_mm == pytest.approx(15j, abs=0.01)
