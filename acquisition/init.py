"""`acquire init`: an initial testbed file for real hardware, and the bridge's key files."""

from pathlib import Path

from serial.tools.list_ports import comports

from acquisition.errors import InputError
from acquisition.testbed import PRESETS, StationConfig, Testbed, create_preset, save_testbed
from acquisition.utils.files import check_destination
from drivers.station.endpoint import Endpoint, create_key


def init_testbed(path: str | Path, topology: str = "ura") -> None:
    """Write a commented testbed file to edit, and two key files beside it."""
    path = Path(path)
    if topology.lower() not in PRESETS:
        raise InputError(f"--topology must be one of {', '.join(PRESETS)}, not {topology!r}.")
    bridge_key, client_key = (
        Path(f"{path.stem}-{role}.key_secret") for role in ("bridge", "client")
    )
    for file in (path, path.parent / bridge_key, path.parent / client_key):
        check_destination(file, 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    preset = create_preset(topology.lower())
    testbed = Testbed(
        name=path.stem,
        antennas_mm=preset.antennas_mm,
        station=StationConfig(users=preset.station.users),
        bridge=Endpoint(
            public_key=create_key(path.parent / bridge_key),
            allowed_keys=(create_key(path.parent / client_key),),
            secret_key_file=bridge_key,
            client_key_file=client_key,
        ),
        # Placeholders, because a guessed port would send G-code to an unknown device.
        tables=tuple(
            table.model_copy(update={"port": f"port-of-table-{number}"})
            for number, table in enumerate(preset.tables)
        ),
    )
    save_testbed(testbed, path)


def list_serial_ports() -> list[str]:
    return [f"{port.device}: {port.description} ({port.hwid})" for port in sorted(comports())]
