"""What `run` and `submit` print."""

from collections.abc import Mapping
from typing import Any

import click

from skysift.cli.printing import table


def run(summary: Mapping[str, Any]) -> None:
    steps, tiles = dict(summary["steps"]), summary.get("tiles", {})
    if tiles:
        own = {
            f"{tile}: {name}": step for tile, done in tiles.items() for name, step in done["steps"].items()
        }
        steps = own | {f"all tiles: {name}": step for name, step in steps.items()}
    header = ["step", "to compute", "to reuse"] if summary["dry_run"] else ["step", "computed", "reused"]
    table(header, ([name, step.get("computed"), step.get("reused")] for name, step in steps.items()))
    click.echo()
    for name, step in steps.items():
        if not tiles or step.get("changed", True) or name.startswith("all tiles: "):
            for line in _story(step):
                click.echo(f"{name}: {line}")
    if "log" in summary:
        click.echo(f"Log: {summary['log']}")


def _story(step: Mapping[str, Any]) -> list[str]:
    if "error" in step:
        return [f"failed. {step['error']}"]
    if "skipped" in step:
        return [f"skipped, since {step['skipped']}"]
    if not step["changed"]:
        return [f"up to date, in {step['path']}"]
    lines = ["; ".join(step["reasons"])]
    if "appeared" in step:
        lines.append(f"{len(step['appeared']):,} source(s) appeared, and {len(step['went']):,} went")
    return [*lines, f"published {step['path']}"] if step["path"] else lines


def submit(summary: Mapping[str, Any]) -> None:
    """The id stands alone on standard output, for a script to capture."""
    if summary["job_id"] is None:
        click.echo(summary["script"], nl=False)
    else:
        click.echo(summary["job_id"])
        click.echo(f"Submitted to {summary['batch']}. Its output will be in {summary['logs']}.", err=True)
