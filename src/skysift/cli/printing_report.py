"""The summary of a report as people read it."""

from collections.abc import Mapping
from typing import Any

import click


def report(summary: Mapping[str, Any]) -> None:
    for line in (*summary["findings"], *summary["notes"]):
        click.echo("".join(letter if letter.isprintable() else "?" for letter in line))
