"""The ways in which a field may write a number, in patterns that both `re` and Arrow take."""

from __future__ import annotations

import re
from collections.abc import Collection

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "nan", "NaN", "?")
MINUS = "\N{MINUS SIGN}"
# Spreadsheets part thousands by these in some countries.
GROUPING_SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"

_EXPONENT, _FIRST_GROUP = "(?:[eE][-+]?[0-9]+)?", "[1-9][0-9]{0,2}"
# The first that matches counts. "1.234" and "1,234" are a decimal in some countries, and
# thousands in others. Each of the next four shows which mark is the decimal one.
_NUMBERS = {
    "integer": "[0-9]+",
    "1.234": _FIRST_GROUP + r"\.[0-9]{3}",
    "1,234": _FIRST_GROUP + ",[0-9]{3}",
    "1.5": rf"(?:[0-9]+\.[0-9]*|\.[0-9]+){_EXPONENT}",
    "1,5": f"(?:[0-9]+,[0-9]*|,[0-9]+){_EXPONENT}",
    "1,234.5": _FIRST_GROUP + r"(?:,[0-9]{3})+(?:\.[0-9]*)?",
    "1.234,5": _FIRST_GROUP + r"(?:\.[0-9]{3})+(?:,[0-9]*)?",
    "float": f"[0-9]+{_EXPONENT}|(?i:inf|infinity|nan)",
}
_KINDS = {"missing": "|".join(map(re.escape, MISSING))} | {
    kind: f"[-+]?(?:{pattern})" for kind, pattern in _NUMBERS.items()
}
_ANY = re.compile("|".join(f"({pattern})" for pattern in _KINDS.values()))
_NAMES = ["text", *_KINDS]
_TO_ASCII = str.maketrans(MINUS, "-", GROUPING_SPACES)


def in_ascii(field: str) -> str:
    return field.translate(_TO_ASCII)


def kind_of(field: str) -> str:
    """A key of `_KINDS`, or "text"."""
    match = _ANY.fullmatch(in_ascii(field))
    return _NAMES[(match and match.lastindex) or 0]


def is_text(field: str) -> bool:
    return kind_of(field) == "text"


def is_number(field: str) -> bool:
    return kind_of(field) in _NUMBERS


def pattern(kinds: Collection[str]) -> str:
    """Matches a field of any of these kinds."""
    return "^(?:" + "|".join(x for kind, x in _KINDS.items() if kind in kinds) + ")$"
