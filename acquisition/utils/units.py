"""Parsing of lengths with units, and formatting of byte counts."""

import re

from acquisition.errors import InputError

MM_PER_UNIT = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 0.001, "\u03bcm": 0.001, "in": 25.4}
_LENGTH_PATTERN = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d{1,2})?)\s*([^\d\s]*)")
# Unambiguous thousands separators: 1 250, 1,250.5 and 1.250,5.
_GROUPED_PATTERN = re.compile(
    r"^[-+]?\d{1,3}(?:(?:\s\d{3})+\b|(?:,\d{3})+(?=\.\d)|(?:\.\d{3})+(?=,\d))"
)
_AMBIGUOUS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")


def parse_length_mm(text: str, unit: str = "mm", decimal_comma: bool = False) -> float:
    """Parse "5mm", "5 MM", "0.5cm" or "0,5 cm". A bare number is in `unit`.

    "1,250" is refused as ambiguous or, where commas are known to be decimal, "1.250".
    """
    normalised = text.strip().casefold().replace("\u2212", "-")
    match = _LENGTH_PATTERN.fullmatch(
        _GROUPED_PATTERN.sub(lambda digits: re.sub(r"[\s.,]", "", digits[0]), normalised)
    )
    if not match or (match[2] or unit) not in MM_PER_UNIT:
        raise InputError(f"{text!r} is not a length. Write it like 5mm, 0.5cm or 1.25m.")
    ambiguity = _AMBIGUOUS_PATTERN.fullmatch(match[1])
    if ambiguity and ambiguity[1] == ",."[decimal_comma] and not _GROUPED_PATTERN.match(normalised):
        as_integer, as_decimal = (
            match[1].replace(ambiguity[1], mark) for mark in ("", ".,"[decimal_comma])
        )
        raise InputError(f"{text!r} is ambiguous. Write {as_integer} or {as_decimal}.")
    return round(float(match[1].replace(",", ".")) * MM_PER_UNIT[match[2] or unit], 9)


def parse_pair_mm(text: str) -> tuple[float, float]:
    """Parse two lengths, as in "10,-5", "1cm, 2cm" or "10 -5"."""
    parts = text.split(",") if "," in text else text.split()
    if len(parts) != 2:
        raise InputError(f"{text!r} is not two lengths. Write them as 10,-5.5.")
    return parse_length_mm(parts[0]), parse_length_mm(parts[1])


def format_bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
