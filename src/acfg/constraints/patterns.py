"""Writes regular expressions in the syntax of outlines-core: from a Python pattern, or for a range of numbers.

Each may accept fewer texts than it should, but never more.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, floor
from re import _parser  # type: ignore[attr-defined]
from typing import Any

DIGITS, DECIMALS = 15, 6  # the most in a number with bounds. A float64 holds 15 digits exactly
# Dialects disagree on \d, \s and \w. The first set is what all accept, and the second is what any accepts.
CATEGORIES = {
    "DIGIT": ("0-9", r"\d"),
    "SPACE": (r"\x20\t-\r", r"\s\x1c-\x1f\x{feff}"),
    "WORD": ("0-9A-Za-z_", r"0-9A-Za-z_\x80-\x{10ffff}"),
}
NEEDS_ESCAPE = r'"\\\x00-\x1f'  # in a JSON string
UNSUPPORTED = {
    "ASSERT": "a look-ahead or look-behind",
    "ASSERT_NOT": "a look-ahead or look-behind",
    "AT": r"\b, or ^ or $ in the middle",
    "GROUPREF": "a back-reference",
    "SUBPATTERN": "flags",
}


def literal(text: str) -> str:
    return "".join(char if char.isascii() and char.isalnum() else rf"\x{{{ord(char):x}}}" for char in text)


def either(choices: list[str]) -> str:
    return f"(?:{'|'.join(choices)})"


def parse(pattern: str) -> Any:
    try:
        parsed = _parser.parse(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"the pattern {pattern!r:.80} is not valid: {error}") from None
    if parsed.state.flags & ~(re.UNICODE | re.ASCII | re.DOTALL | re.VERBOSE):
        raise ValueError(f"the pattern {pattern!r:.80} has the flag i or m, which acfg cannot enforce")
    return parsed


@dataclass
class Translation:
    """Of one Python pattern. In a JSON string it may match anywhere, unless it is anchored."""

    pattern: str
    in_json: bool = False
    min_length: int = 0
    max_length: int | None = None

    def __str__(self) -> str:
        parsed, padding = parse(self.pattern), f"[^{NEEDS_ESCAPE}]*" if self.in_json else ""
        self.any_char = r"[\x00-\x{10ffff}]" if parsed.state.flags & re.DOTALL else r"[^\n]"
        if self.min_length or self.max_length is not None:
            self._fit_length(parsed)
        return self._sequence(parsed, padding, padding)

    def _fit_length(self, parsed: Any) -> None:
        """Enforce the lengths, if the pattern keeps within them, or has only one part of varying length."""
        low, high, (shortest, longest) = self.min_length, self.max_length, parsed.getwidth()
        is_anchored = len(parsed) > 1 and parsed[0][0].name == parsed[-1][0].name == "AT"
        if low <= shortest and (high is None or (is_anchored and longest <= high)):
            return
        varying = [i for i in range(len(parsed)) if len(set(parsed[i : i + 1].getwidth())) > 1]
        if is_anchored and len(varying) == 1 and "REPEAT" in parsed[varying[0]][0].name:
            kind, (fewest, most, repeated) = parsed[varying[0]]
            rest = shortest - fewest
            fewest, most = max(fewest, low - rest), most if high is None else min(most, high - rest)
            if repeated.getwidth() == (1, 1) and fewest <= most:
                parsed[varying[0]] = kind, (fewest, most, repeated)
                return
        raise ValueError(f"minLength and maxLength are not enforced beside {self.pattern!r:.80}: put them in a pattern")

    def _sequence(self, nodes: Any, before: str | None = None, after: str | None = None) -> str:
        """`before` and `after` are what may stand at the pattern's two ends. They are None in its middle."""
        parts = [] if len(nodes) else [before or after or ""]
        for i, (kind, value) in enumerate(nodes):
            left, right = before if i == 0 else None, after if i == len(nodes) - 1 else None
            if kind.name == "AT" and "BEGINNING" in value.name and left is not None:
                parts.append(right or "")
            elif kind.name == "AT" and "END" in value.name and right is not None:
                parts.append(left or "")
            elif kind.name == "BRANCH":
                parts.append(either([self._sequence(each, left, right) for each in value[1]]))
            elif kind.name == "SUBPATTERN" and not value[1] and not value[2]:
                parts.append(self._sequence(value[3], left, right))
            else:
                parts += [left or "", self._node(kind.name, value), right or ""]
        return "".join(parts)

    def _node(self, kind: str, value: Any) -> str:
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            low, high, repeated = value
            return f"(?:{self._sequence(repeated)}){{{low},{'' if high is _parser.MAXREPEAT else high}}}"
        if kind == "LITERAL":
            return literal(json.dumps(chr(value), ensure_ascii=False)[1:-1] if self.in_json else chr(value))
        if kind == "NOT_LITERAL":
            chars = f"[^{literal(chr(value))}]"
        elif kind == "ANY":
            chars = self.any_char
        elif kind == "IN":
            chars = _char_set(value)
        else:
            cause = UNSUPPORTED.get(kind, kind.lower().replace("_", " "))
            raise ValueError(f"the pattern {self.pattern!r:.80} has {cause}, which acfg cannot enforce")
        return f"[{chars}--[{NEEDS_ESCAPE}]]" if self.in_json else chars


def _char_set(members: list[tuple[Any, Any]]) -> str:
    is_negated, parts = members[0][0].name == "NEGATE", []
    for kind, value in members[is_negated:]:
        if kind.name == "CATEGORY":
            is_complement = "_NOT_" in value.name
            chars = CATEGORIES[value.name.rpartition("_")[2]][is_negated != is_complement]
            parts.append(f"[{'^' * is_complement}{chars}]")
        else:
            low, high = value if kind.name == "RANGE" else (value, value)
            parts.append(f"{literal(chr(low))}-{literal(chr(high))}")
    return f"[{'^' * is_negated}{''.join(parts)}]"


def numbers(lows: list[tuple[float, bool]], highs: list[tuple[float, bool]], decimals: int) -> list[str]:
    """Patterns for the numbers within these bounds. Each bound is a value, and whether it is exclusive."""
    patterns = []
    for places in range(decimals + 1):
        # Count in units of the last decimal place.
        low, high = 1 - 10**DIGITS, 10**DIGITS - 1
        for value, is_exclusive in lows:
            units = Fraction(str(value)) * 10**places
            low = max(low, floor(units) + 1 if is_exclusive else ceil(units))
        for value, is_exclusive in highs:
            units = Fraction(str(value)) * 10**places
            high = min(high, ceil(units) - 1 if is_exclusive else floor(units))
        for sign, first, last in (("", max(low, 0), high), ("-", max(-high, 1), -low)):
            for size in range(places + 1, DIGITS + 1):
                start, stop = max(first, 10 ** (size - 1) if size > places + 1 else 0), min(last, 10**size - 1)
                for digits in _between(f"{start:0{size}}", f"{stop:0{size}}") if start <= stop else ():
                    whole, fraction = "".join(digits[: size - places]), "".join(digits[size - places :])
                    patterns.append(rf"{sign}{whole}\.{fraction}" if places else sign + whole)
    return patterns


def _between(low: str, high: str) -> Iterator[list[str]]:
    """Lists of digit patterns that together match the digit strings from `low` to `high`, which have equal lengths."""
    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    if (low[1:], high[1:]) == (zeros, nines):
        yield [f"[{low[0]}-{high[0]}]", *["[0-9]"] * len(zeros)]
    elif low[0] == high[0]:
        yield from ([low[0], *rest] for rest in _between(low[1:], high[1:]))
    elif low[1:] != zeros:
        yield from _between(low, low[0] + nines)
        yield from _between(f"{int(low[0]) + 1}{zeros}", high)
    else:
        yield from _between(low, f"{int(high[0]) - 1}{nines}")
        yield from _between(high[0] + zeros, high)
