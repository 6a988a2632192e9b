"""The commands, each built from the declared options of the function that it calls."""

import contextlib
import inspect
import json
import pkgutil
import sys
from dataclasses import dataclass
from typing import Any

import click

from skysift.errors import SkysiftError
from skysift.options import Option, declared, flag


@dataclass(frozen=True)
class Command:
    function: str
    purpose: str
    printer: str = "printing:totals"  # a function in this package
    computes: bool = True
    needs_output: bool = True


COMMANDS = {
    "demo": Command("skysift.demo:demo", "Simulate a sky, and say what was found in it.", "printing:demo"),
    "simulate": Command("skysift:simulate", "Make a cube of a simulated sky."),
    "ingest": Command("skysift:read_fits", "Make a cube from FITS images, HEALPix maps or .npy."),
    "bin": Command("skysift:bin_events", "Make a cube from event lists.", "printing_events:binned"),
    "scan": Command("skysift:scan", "Test each pixel's counts against the model.", "printing:scan"),
    "multiscale": Command("skysift:multiscale", "Find structure at every scale.", "printing:multiscale"),
    "ts-map": Command("skysift:ts_map", "Fit a point source at every pixel."),
    "detect": Command(
        "skysift:detect", "List the sources that the model lacks.", "printing:detect", needs_output=False
    ),
    "background": Command("skysift:background", "Estimate a model from the counts."),
    "fit": Command(
        "skysift.analysis.fitting:fit_command",
        "Fit the model to the counts.",
        "printing_fit:fit",
        needs_output=False,
    ),
    "moments": Command("skysift:moments", "Map the moments of a cube along one dimension."),
    "export": Command("skysift:to_fits", "Write a cube or a result as FITS.", computes=False),
    "report": Command("skysift:make_report", "Write one page that shows results.", "printing_report:report"),
    "run": Command(
        "skysift:run_workflow",
        "Bring a workflow's products up to date.",
        "printing_workflow:run",
        computes=False,
    ),
    "submit": Command(
        "skysift:submit_workflow",
        "Send a workflow to the batch system.",
        "printing_workflow:submit",
        computes=False,
    ),
    "info": Command("skysift:info", "Describe a cube or a result.", "printing:info", computes=False),
    "verify": Command("skysift:verify", "Name each damaged or missing chunk.", "printing:verify", False),
}


def build(name: str) -> click.Command:
    command = COMMANDS[name]
    function = pkgutil.resolve_name(command.function)
    options = declared(function)
    parameters = [
        _parameter(parameter, option, command.needs_output) for parameter, option in options.values()
    ]
    parameters += [
        click.Option(["--json", "as_json"], is_flag=True, help="Print the summary alone, as JSON."),
        click.Option(["--quiet", "-q"], is_flag=True, help="Show no progress and no table."),
    ]

    if command.computes:
        text = "A profile's name or YAML file, or a scheduler's address.  [default: laptop]"
        parameters.append(click.Option(["--cluster"], metavar="PROFILE|ADDRESS", help=text))

    def run(as_json: bool, quiet: bool, cluster: str | None = None, **given: Any) -> None:
        from skysift.cli import printing

        with contextlib.ExitStack() as stack:
            if cluster is not None:
                from skysift.cluster.connecting import connect

                stack.enter_context(connect(cluster))
            if not quiet and sys.stderr.isatty():
                stack.enter_context(printing.progress_bars())
            result = function(**{key: value for key, value in given.items() if value not in (None, ())})
        summary = printing.summary_of(result)
        for warning in summary.get("warnings", ()):
            click.echo(f"Warning: {warning}", err=True)
        if as_json:
            click.echo(json.dumps(printing.strict(summary), indent=2))
        elif not quiet:
            pkgutil.resolve_name(f"skysift.cli.{command.printer}")(summary)
            if given.get("output"):
                printing.written(given["output"])
        if summary.get("error"):
            raise SkysiftError(summary["error"])

    text = inspect.cleandoc(function.__doc__).split("\n\nReturns\n")[0]
    arguments = [
        f"{option.metavar}: {option.help}" for p, option in options.values() if _is_argument(p, option)
    ]
    return click.Command(name, callback=run, params=parameters, help="\n\n".join([text, *arguments]))


def _is_argument(parameter: inspect.Parameter, option: Option) -> bool:
    return parameter.kind != parameter.KEYWORD_ONLY and not option.named


def _parameter(parameter: inspect.Parameter, option: Option, needs_output: bool) -> click.Parameter:
    """Values stay text: the function parses them, as it does for Python."""
    required = parameter.default is parameter.empty
    if _is_argument(parameter, option):
        metavar = f"{option.metavar}{'...' * option.repeated}"
        count = -1 if option.repeated else 1
        return click.Argument(
            [parameter.name], required, nargs=count, metavar=metavar if required else f"[{metavar}]"
        )
    names = ["--" + parameter.name.replace("_", "-")]
    if option.parse is flag:
        return click.Option(names, is_flag=True, help=option.help)
    if parameter.name == "output":
        names, required = ["-o", *names], needs_output
    default = parameter.default
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
    text = option.help + ("" if shown in (None, "", parameter.empty) else f"  [default: {shown}]")
    # A second value must not silently replace the first.
    once = None if option.repeated else _only_one
    return click.Option(
        names, help=text, metavar=option.metavar, required=required, multiple=True, callback=once
    )


def _only_one(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(set(values)) > 1:
        raise click.BadParameter("it was given more than once.")
    return values[0] if values else None
