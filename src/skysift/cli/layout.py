"""Tables and fields for a terminal. Users' text is never taken for markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from skysift.wording import first_few, number_text, printable

_MOST_ROWS = 60


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Plain aligned columns, which no narrow terminal or log file cuts short."""
    lines = [list(header), *([_cell(value) for value in row] for row in rows)]
    if len(lines) > _MOST_ROWS:
        lines[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [["…"] * len(header)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, (first, *rest) in enumerate(lines):
        text = "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        click.secho(text, bold=not number)


def fields(values: Mapping[str, Any]) -> None:
    width = max(map(len, values), default=0)
    for name, value in values.items():
        click.echo(f"{name.replace('_', ' '):{width}}  {_cell(value)}")


def _cell(value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return {True: "yes", False: "no", None: "-"}[value]
    if isinstance(value, int | float):
        return number_text(value)
    if isinstance(value, dict):
        return (
            ", ".join(f"{key}={_cell(item)}" for key, item in value.items() if item not in (None, False, []))
            or "-"
        )
    if isinstance(value, list):
        return first_few(list(map(_cell, value[:13])), 12)
    return printable(value)
