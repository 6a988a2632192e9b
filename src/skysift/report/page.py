"""`skysift report`: one page that shows results, and needs nothing but itself."""

import base64
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Annotated, Any, TypeAlias

import jinja2
import xarray as xr
from astropy.table import Table
from matplotlib.figure import Figure

from skysift.config.options import Option, Overwrite, PathLike, checked, path
from skysift.errors import InputError
from skysift.report import calibration_plot, tables
from skysift.report.calibration import TESTS, calibrate, origin_of
from skysift.report.findings import findings
from skysift.report.pictures import has_model
from skysift.report.products import Product, open_products
from skysift.report.scales import MASKED
from skysift.report.sources import STAMP
from skysift.report.viewer import data_uri, viewer_of
from skysift.store.locations import folder_at
from skysift.store.single_file import claimed_file
from skysift.version import __version__

Reported: TypeAlias = PathLike | xr.Dataset | Table


def _stores(value: Any) -> list[Any]:
    stores = list(value) if isinstance(value, list | tuple) else [value]
    if not stores or not all(isinstance(s, xr.Dataset | Table | str | os.PathLike) for s in stores):
        raise ValueError("one or more cubes, results or source tables, or their paths")
    return [store if isinstance(store, xr.Dataset | Table) else path(store) for store in stores]


@checked
def make_report(
    stores: Annotated[
        Reported | Sequence[Reported],
        Option("Cubes, results and source tables.", _stores, "STORE", repeated=True),
    ],
    *,
    output: Annotated[PathLike, Option("The page to write, such as report.html.", path, "FILE")],
    overwrite: Overwrite = False,
) -> dict[str, Any]:
    """Write one HTML page that shows results, and needs no network.

    It has the finding, maps to zoom into, the totals of each band, the model's calibration, the sources
    with cutouts, any fit, and the options and inputs of each run. Name the cube too, to see its counts.

    Returns
    -------
    dict
        The page's `path` and `bytes`, its `findings`, and `notes` on what was left out.
    """
    products = open_products(_stores(stores))
    inputs = [product.location for product in products if product.location]
    with claimed_file(output, "report", overwrite, inputs) as out:
        said, viewer, calibrations = findings(products), viewer_of(products), list(_calibrations(products))
        page = _rendered(
            seal=out.seal,
            findings=said,
            warnings=list(dict.fromkeys(text for p in products for text in p.summary.get("warnings", ()))),
            viewer=viewer,
            bands=[listing for product in products for listing in tables.band_tables(product)],
            calibrations=calibrations,
            sources=[(tables.source_table(table), cutouts) for table, cutouts in viewer.cutouts.items()],
            fits=[(p.name, tables.fit_table(p)) for p in products if p.command == "fit" and p.summary],
            provenance=[(product.name, tables.provenance(product)) for product in products],
        )
        with out.writing() as partial, open(partial, "wb") as file:
            size = file.write(page.encode(errors="replace"))
    notes = [*viewer.notes, *(entry["text"] for entry in calibrations if "image" not in entry)]
    return {"path": str(folder_at(output)), "bytes": size, "findings": said, "notes": notes}


def _calibrations(products: list[Product]) -> Iterator[dict[str, str]]:
    """One for each cube: with the bands and sums of the first result that was made from it."""
    done: set[Any] = set()
    results = [p for command in TESTS for p in products if p.command == command]
    cubes = [product for product in products if product.is_cube and has_model(product.data)]
    for product in [*results, *cubes]:
        data, options, remark = product.data, {}, ""
        if not product.is_cube:
            made_from = tuple(product.recorded("input").get("paths", ())[:1])
            if made_from in done or (cubes and not made_from):
                continue
            done.add(made_from)
            try:
                origin = origin_of(data)
            except InputError as error:
                yield {"title": product.name, "text": f"The calibration is left out. {error}"}
                continue
            data, options = origin.cube, origin.options
            remark = " The cube has been written again since this result was made." * origin.changed
            if (found := (data.encoding["source"],)) != made_from and found in done:
                continue  # results name different versions of one cube
            done.add(found)
        elif (data.encoding.get("source"),) in done:
            continue
        yield {"title": product.name, **_calibration(data, options, remark)}
    if not results and not cubes:
        yield {"title": "", "text": "The calibration is left out. It needs a cube with a model, or its scan."}


def _calibration(cube: xr.Dataset, options: dict[str, Any], remark: str) -> dict[str, str]:
    calibration = calibrate(cube, **options)
    figure, file = Figure(figsize=calibration_plot.SIZE, layout="constrained"), io.BytesIO()
    calibration_plot.draw_calibration(calibration, *calibration_plot.calibration_axes(figure))
    figure.savefig(file, format="png", dpi=150, metadata={"Software": None})
    basis = f"{'a seeded sample of' if calibration.sampled else 'all'} {calibration.tested:,} unmasked pixels"
    law = ", allowing for the model's uncertainty" if calibration.uncertain else ""
    return {
        "text": calibration.verdict(),
        "basis": f"From {basis}, each tested alone{law}.{remark}",
        "image": data_uri("image/png", file.getvalue()),
    }


def _rendered(**content: Any) -> str:
    folder = resources.files(__package__) / "assets"
    template, style, script = ((folder / f"page.{end}").read_text("utf-8") for end in ("html", "css", "js"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    # The browser then runs this script alone, whatever a name in the page may hold.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    fixed = {"version": __version__, "stamp": STAMP, "masked": MASKED, "script_hash": script_hash}
    return environment.from_string(template).render(style=style, script=script, **fixed, **content)
