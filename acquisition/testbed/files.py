"""Loading of testbed files with tomllib, and saving of commented ones with tomlkit."""

import difflib
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from acquisition.errors import InputError
from acquisition.testbed.model import StationConfig, TableConfig, Testbed
from acquisition.testbed.presets import PRESETS, create_preset
from acquisition.utils.files import write_atomically
from drivers.station.endpoint import Endpoint
from drivers.station.feed import FeedFormat

DEFAULT_FILE = Path("testbed.toml")
_TOML_HINT = (
    "Start titles and notes with #, write decimals with a point, true and false in lower case, "
    "and text with a backslash in single quotes."
)
_SECTIONS: dict[str, type[BaseModel]] = {
    "station": StationConfig,
    "format": FeedFormat,
    "bridge": Endpoint,
    "tables": TableConfig,
}


def find_testbed(
    choice: str | Path | None = None, replay: str | Path | None = None
) -> tuple[Testbed, Path | None]:
    """Resolve `--testbed` to a testbed and its file. A preset has no file, and allows a replay."""
    if choice is None:
        # A link whose target is missing still means that real hardware was intended.
        choice = DEFAULT_FILE if DEFAULT_FILE.is_symlink() or DEFAULT_FILE.exists() else "ura"
    if isinstance(choice, str) and choice.lower() in PRESETS:
        return create_preset(choice.lower()), None
    if replay:
        raise InputError(
            f"--replay needs the simulator, and {Path(choice).name} describes other hardware. "
            "Use --testbed ura, or start `hardware-sim run --replay` yourself."
        )
    return load_testbed(Path(choice)), Path(choice).absolute()


def load_testbed(path: str | Path) -> Testbed:
    """Read a testbed file. Paths in it are relative to its directory."""
    path = Path(path)
    try:
        fields = _convert_to_lower_case(tomllib.loads(path.read_text("utf-8-sig")), path)
        testbed = Testbed.model_validate(fields)
    except FileNotFoundError:
        raise InputError(
            f"There is no testbed file {path}. Specify a file, or one of: {', '.join(PRESETS)}."
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_TOML_HINT}") from None
    except ValidationError as error:
        # A misspelt key also causes a "missing" error, so report unknown keys first.
        first_error = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise InputError(f"{path}: {_format_validation_error(first_error)}") from None
    directory = path.absolute().parent
    key_files = {key: directory / value for key, value in testbed.bridge if isinstance(value, Path)}
    return testbed.model_copy(
        update={
            "bridge": testbed.bridge.model_copy(update=key_files),
            "replay": testbed.replay and directory / testbed.replay,
        }
    )


def save_testbed(
    testbed: Testbed, path: str | Path, header: str = "# Lengths are millimetres."
) -> None:
    import tomlkit  # Imported here, so that commands which only read do not load it.

    def add_fields(table: Any, section: BaseModel) -> Any:
        values = section.model_dump(mode="json", exclude_none=True, exclude=set(_SECTIONS))
        for key, value in values.items():
            if description := type(section).model_fields[key].description:
                table.add(tomlkit.comment(description))
            table.add(key, tomlkit.item(value).multiline(True) if key == "antennas_mm" else value)
        for key, child in section:
            if isinstance(child, BaseModel):
                table.add(key, add_fields(tomlkit.table(), child))
            elif key in _SECTIONS:
                table.add(key, tomlkit.items.AoT([add_fields(tomlkit.table(), t) for t in child]))
        return table

    document = add_fields(tomlkit.document(), testbed)
    write_atomically(Path(path), f"{header}\n\n{tomlkit.dumps(document)}".encode())


def format_placement(table: TableConfig) -> list[str]:
    """Return the testbed lines of a table's position and orientation."""
    return [
        f"origin_mm = {[round(float(value), 2) for value in table.origin_mm]}",
        f"rotation_deg = {table.rotation_deg:.7g}",
        f"mirrored = {str(table.mirrored).lower()}",
    ]


def _convert_to_lower_case(value: Any, path: Path, include_values: bool = False) -> Any:
    """Return `value` with lower-case keys, and lower-case strings in the section `format`."""
    if isinstance(value, list):
        return [_convert_to_lower_case(item, path, include_values) for item in value]
    if not isinstance(value, dict):
        return value.lower() if include_values and isinstance(value, str) else value
    [(key, count)] = Counter(map(str.lower, value)).most_common(1) or [("", 0)]
    if count > 1:
        raise InputError(f"{path} has {key} twice, in different letter case. Keep one.")
    return {
        key.lower(): _convert_to_lower_case(item, path, include_values or key.lower() == "format")
        for key, item in value.items()
    }


def _format_validation_error(details: ErrorDetails) -> str:
    key_path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in details["loc"])[1:]
    if details["type"] == "missing":
        return f"{key_path} is missing. Add it."
    if details["type"] != "extra_forbidden":
        return (
            f"{key_path}{': ' if key_path else ''}{details['msg'].removeprefix('Value error, ')}."
        )
    *sections, key = (part for part in details["loc"] if isinstance(part, str))
    known_keys = list((_SECTIONS[sections[-1]] if sections else Testbed).model_fields)
    if close_matches := difflib.get_close_matches(key, known_keys, n=1):
        return f"{key_path} is not a known key. Did you mean {close_matches[0]}?"
    return f"{key_path} is not a known key. The keys there are: {', '.join(known_keys)}."
