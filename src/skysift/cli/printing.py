"""Summaries as people read them. Users' text is never taken for markup."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

from skysift.store.folder import without_credentials

_MOST_ROWS = 60


def summary_of(result: Any) -> dict[str, Any]:
    """Of a Dataset, of a source table, or given as it is."""
    if not hasattr(result, "colnames"):
        return result if isinstance(result, dict) else result.skysift.summary()
    from skysift.schema import POSITION_COLUMNS

    wanted = ("time", *POSITION_COLUMNS, "excess", "significance", "match_name", "match_distance")
    names = [name for name in wanted if name in result.colnames]
    strongest = [{name: row[name].item() for name in names} for row in result[:20]]
    return {**result.meta["summary"], "strongest": strongest}


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def progress_bars() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    from skysift.blocks.progress import watching

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "blocks", TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task("starting", total=None)

        def show(state: Any) -> None:
            if not (done := state.computed + state.reused):
                bars.reset(bar, description=state.title, total=state.total)
            bars.update(bar, completed=done)

        with watching(show):
            yield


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
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.1f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, dict):
        return (
            ", ".join(f"{key}={_cell(item)}" for key, item in value.items() if item not in (None, False, []))
            or "-"
        )
    if isinstance(value, list):
        return ", ".join(map(_cell, value[:12])) + (", …" if len(value) > 12 else "")
    return "".join(c if c.isprintable() else "?" for c in str(value))


def written(output: str) -> None:
    click.echo(f"Result: {without_credentials(output)}")


def totals(summary: Mapping[str, Any]) -> None:
    fields(
        {
            k: v
            for k, v in summary.items()
            if k != "warnings" and not (isinstance(v, list) and (not v or isinstance(v[0], dict | list)))
        }
    )


def scan(summary: Mapping[str, Any]) -> None:
    columns = [
        "tested",
        "masked",
        "rejected",
        "excess",
        "deficit",
        "unmodelled",
        "counts_total",
        "model_total",
    ]
    rows = [(_plane(row), row) for row in (*summary["bands"], *summary["epochs"])] + [("all", summary)]
    table(
        ["", *(c.removesuffix("_total") for c in columns)],
        ([name, *(row[c] for c in columns)] for name, row in rows),
    )
    counted = f"{summary['rejected']:,} of {summary['tested']:,}"
    click.echo(f"{counted} pixels reject the model, with p below {summary['p_cut']:.3g}.")
    if "expected_false" in summary:
        click.echo(f"A true model would give {summary['expected_false']:,.4g} on average.")


def _plane(row: Mapping[str, Any]) -> str:
    if "epoch" in row:
        return f"epoch {row['epoch']}"
    if row.get("energy_min") is None or row.get("energy_max") is None:
        return f"band {row['band']}"
    return "band {band}: {energy_min:.4g} to {energy_max:.4g} ".format(**row) + row.get("energy_units", "")


def multiscale(summary: Mapping[str, Any]) -> None:
    rows = [(f"level {row['level']}", row) for row in summary["levels"]] + [("smooth", summary["smooth"])]
    columns = ("scale_pixels", "scale_deg", "tested", "kept")
    table(
        ["", "pixels", "degrees", "tested", "kept"],
        ([name, *(row[c] for c in columns)] for name, row in rows),
    )
    chance = summary["tested"] * summary["alpha"]
    click.echo(
        f"{summary['kept']:,} coefficients were kept; a true model gives at most {chance:,.3g} on average."
    )


def detect(summary: Mapping[str, Any]) -> None:
    if rows := summary["strongest"]:
        table(
            list(rows[0]),
            ([f"{v:.4f}" if k in ("ra", "dec", "glon", "glat") else v for k, v in r.items()] for r in rows),
        )
    click.echo(
        f"{summary['sources']:,} sources. A true model gives at most {summary['expected_false']:.2g} on "
        "average."
    )


def info(described: Mapping[str, Any]) -> None:
    shown = {key: value for key, value in described.items() if key not in ("variables", "summary", "energy")}
    if energy := described.get("energy"):
        span = f"{min(energy['energy_min']):.6g} to {max(energy['energy_max']):.6g} {energy['units'] or ''}"
        shown["energy"] = f"{span.strip()} in {len(energy['energy_min'])} band(s)"
    fields(shown)
    click.echo()
    rows = (
        [
            name,
            ",".join(v["dims"]),
            "×".join(map(str, v["shape"])),
            "×".join(map(str, v["chunks"])),
            v["dtype"],
        ]
        for name, v in described["variables"].items()
    )
    table(["variable", "dimensions", "shape", "chunks", "type"], rows)
    if "summary" in described:
        click.echo()
        totals(described["summary"])


def verify(report: Mapping[str, Any]) -> None:
    for fault in ("damaged", "missing"):
        for key in report[fault]:
            click.echo(f"{fault}: {key}")
    if report["ok"]:
        unsure = f" {report['without_checksum']:,} have no checksum, and were only decoded." * bool(
            report["without_checksum"]
        )
        click.echo(f"{report['path']}: all {report['chunks']:,} chunks are sound.{unsure}")


def demo(story: Mapping[str, Any]) -> None:
    scan(story["scan"])
    click.echo()
    for line in story["findings"]:
        click.echo(line)
