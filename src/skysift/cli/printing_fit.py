"""The summary of a fit as people read it."""

from collections.abc import Mapping
from typing import Any

import click

from skysift.analysis.fitting.result import report


def fit(summary: Mapping[str, Any]) -> None:
    click.echo("\n".join(report(summary)))
