"""The summary of `skysift bin`."""

from collections.abc import Mapping
from typing import Any

import click

from skysift.cli.printing import table

_REASONS = {
    "no_position": "without a sky position",
    "sky": "outside the map",
    "time": "outside the epochs",
    "energy": "outside the bands",
}


def binned(summary: Mapping[str, Any]) -> None:
    rows = [(f"read from {summary['files']:,} file{'s' * (summary['files'] != 1)}", summary["events"])]
    rows += [(f"dropped by {cut}", count) for cut, count in summary["dropped"].items()]
    rows += [(_REASONS[key], count) for key, count in summary["outside_by"].items() if count or key == "sky"]
    table(["", "events"], [*rows, ("binned", summary["binned"])])
    if summary["counts_total"] != summary["binned"]:
        click.echo(f"Bands or epochs overlap, so the cube holds {summary['counts_total']:,} counts.")
