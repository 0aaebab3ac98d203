"""CSV input that accepts the dialects of spreadsheets and manual editing, and CSV output."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from acquisition.errors import InputError
from acquisition.utils.files import write_atomically
from acquisition.utils.units import MM_PER_UNIT, parse_length_mm

_MAX_TITLE_LINES = 20  # The lines that may precede the header.


@dataclass(frozen=True)
class CsvRow:
    """One line's cells by column name. A heading's unit, as in x_cm or "X (mm)", is in `units`."""

    location: str
    cells: dict[str, str]
    units: dict[str, str]
    decimal_comma: bool

    def get_length_mm(self, name: str) -> float:
        try:
            return parse_length_mm(self.cells[name], self.units[name], self.decimal_comma)
        except InputError as error:
            raise InputError(f"{self.location}, column {name}: {error}") from None

    def get_integer(self, name: str) -> int:
        if match := re.fullmatch(r"(\d+)(?:[.,]0{1,2})?", self.cells[name]):
            return int(match[1])
        raise InputError(f"{self.location}: {name} is {self.cells[name]!r}, not a whole number.")


def read_rows(
    path: Path, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> Iterator[CsvRow]:
    """Yield the rows below the header with the `required` columns, except blanks and comments.

    A `required` or `optional` column that occurs twice raises InputError.
    """
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    delimiter, header_line, header = _find_header(path, text, required)
    units, decimal_comma = dict(header), delimiter == ";" and bool(re.search(r"\d,\d", text))
    if any([name for name, _ in header].count(name) > 1 for name in required + optional):
        raise InputError(f"{path}, line {header_line}: a column is named twice. Keep one.")
    for line, cells in _parse_lines(path, text, delimiter, header_line):
        is_comment = cells[:1] and cells[0].startswith("#") and not any(map(_is_number, cells[1:]))
        if any(cells) and not is_comment:
            location = f"{path}, line {line}"
            if any(cells[len(header) :]):
                raise InputError(
                    f"{location} has more cells than the header. Write decimals with a point."
                )
            cells += [""] * len(header)
            cells_by_name = {name: cell for (name, _), cell in zip(header, cells, strict=False)}
            yield CsvRow(location, cells_by_name, units, decimal_comma)


def write_columns(path: Path, columns: Mapping[str, NDArray[Any]], mode: Literal["w", "x"]) -> None:
    """Write a CSV file atomically. With `mode` "x", an existing file raises InputError."""
    if mode == "x" and path.exists():
        raise InputError(
            f"{path} exists, and is never overwritten. Choose another name with --out."
        )
    writer = csv.writer(text := io.StringIO())
    writer.writerow(columns)
    writer.writerows(zip(*(column.tolist() for column in columns.values()), strict=True))
    write_atomically(path, text.getvalue().encode())


def _find_header(
    path: Path, text: str, required: tuple[str, ...]
) -> tuple[str, int, list[tuple[str, str]]]:
    for delimiter in ",;\t":
        for line, cells in _parse_lines(path, text, delimiter):
            header = [_parse_heading(cell) for cell in cells]
            if set(required) <= {name for name, _ in header}:
                return delimiter, line, header
            if line > _MAX_TITLE_LINES:
                break
    names = ",".join(f"{name}_mm" if name in "xyz" else name for name in required)
    raise InputError(f"{path} has no header. Start it with the line: {names}")


def _parse_lines(
    path: Path, text: str, delimiter: str, header_line: int | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yield (last line number, cells) for each row. Below a header, quotes must be balanced."""
    lines = io.StringIO(text).readlines()
    skipped_count = header_line or 0
    reader = csv.reader(
        lines[skipped_count:], delimiter=delimiter, skipinitialspace=True, strict=bool(header_line)
    )
    line = skipped_count
    try:
        for cells in reader:
            yield (line := skipped_count + reader.line_num), [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {line + 1}: {error}. Check its quotes.") from None


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]+ ?[a-z]{0,2}", cell, re.IGNORECASE))


def _parse_heading(heading: str) -> tuple[str, str]:
    words = re.findall(r"[^\W_]+", heading.casefold())
    if len(words) > 1 and words[-1] in MM_PER_UNIT:
        return "_".join(words[:-1]), words[-1]
    return "_".join(words), "mm"
