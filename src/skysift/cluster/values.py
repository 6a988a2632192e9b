"""Parsers for the values of a profile. What goes into a job script unquoted is held to plain characters."""

import re
from collections.abc import Callable
from typing import Any

from dask.utils import parse_bytes

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_UNITS = r"s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?"


def matching(pattern: str, what: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value.strip()):
            raise ValueError(what)
        return value.strip()

    return parse


word = matching(r"(?a)\w[\w.,:@/+=-]*", "one word of letters, digits and . , : @ / + = - _")
line = matching(r"[^\x00-\x08\n-\x1f]+", "one line of text (in quotes, if it holds a colon and a space)")
endpoint = matching(r"(\[[\da-fA-F:]+\]|[\w.-]+):\d{1,5}", "a host and a port, such as 127.0.0.1:8787")
_address = matching(
    r"((tcp|tls)://)?(\[[\da-fA-F:]+\]|[\w.-]+):\d{1,5}/?", "an address with a port, such as tls://head:8786"
)


def address(value: Any) -> str:
    return _address(value).rstrip("/")


def lines(value: Any) -> tuple[str, ...]:
    """A list of lines, or a block of text."""
    parts = value if isinstance(value, list) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("a list of lines (each in quotes, if it holds a colon and a space)")
    return tuple(line(row) for part in parts for row in part.splitlines() if row.strip())


def words(value: Any) -> tuple[str, ...]:
    return tuple(map(word, value if isinstance(value, list) else [value]))


def pairs(key_pattern: str, value_pattern: str, what: str) -> Callable[[Any], dict[str, str]]:
    def parse(value: Any) -> dict[str, str]:
        if not isinstance(value, dict) or not all(
            re.fullmatch(key_pattern, key) and isinstance(text, str) and re.fullmatch(value_pattern, text)
            for key, text in value.items()
        ):
            raise ValueError(what)
        return dict(value)

    return parse


def size(value: Any) -> int:
    """Bytes. A bare number is refused, since batch systems disagree on its unit."""
    text = matching(r"(?i)\d+(\.\d+)?\s*[kmgt]i?b?", "a size with its unit, such as 4GB or 512MiB")(value)
    if (count := parse_bytes("".join(text.split()))) < 10**6:
        raise ValueError("at least 1MB")
    return count


def duration(value: Any) -> float:
    """Seconds. `30` and `30:00` are refused, since they mean different times to Slurm, PBS and LSF."""
    text, seconds = str(value).strip().lower(), 0.0
    if clock := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]\d):([0-5]\d)", text):
        seconds = sum(int(n or 0) * _SECONDS[unit] for n, unit in zip(clock.groups(), "dhms", strict=True))
    elif re.fullmatch(rf"(\d{{1,9}}(\.\d+)?\s*({_UNITS})\s*)+", text):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([\d.]+)\s*([smhd])", text))
    if not seconds:
        raise ValueError("a time with its unit, such as 90s, 30min, 2h or 01:30:00")
    return seconds
