"""From an instrument's files to a cube."""

import dataclasses
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import xarray as xr

from skysift.blocks.arrays import Sum, Usable
from skysift.blocks.drivers import Driver
from skysift.blocks.jobs import Job
from skysift.errors import OptionError
from skysift.formats.assembling import read_counts, read_like
from skysift.formats.axes import Axis
from skysift.formats.copying import Copy, copy_passes, with_counts_type
from skysift.formats.datasets import Datasets
from skysift.formats.derived import OnSky
from skysift.formats.edges import EnergyEdges
from skysift.formats.files import Scratch
from skysift.formats.maps import MapReader, SkyMap
from skysift.formats.matching import same_bins
from skysift.formats.naming import Src, expand, src_list
from skysift.formats.units import models_in_one_unit, unit_name
from skysift.options import A_PATH, Option, Ordering, Output, Overwrite, PathLike, checked, choice, path
from skysift.schema import COMPONENT, PLURAL, check_components
from skysift.sky.healpix import parse_frame
from skysift.sky.image import ImageGeometry
from skysift.store.arrays import Array

VERSION = 2

_NAMED = r"(?s)(?:(?P<name>[A-Za-z0-9][A-Za-z0-9_-]*)\s*=\s*)?(?P<path>.+)"
Sources = PathLike | Sequence[PathLike] | None
HealpixFrame = Annotated[
    str | None, Option("The frame of HEALPix maps that do not state theirs.", parse_frame, "galactic|icrs")
]


def _models(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{name}={text}" for name, texts in value.items() for text in src_list(texts)]
    return src_list(value)


@checked
def read_fits(
    dataset: Annotated[
        PathLike | None,
        Option("One file with the counts, and perhaps the rest.", path, "DATASET", paths=A_PATH),
    ] = None,
    *,
    counts: Annotated[Sources, Option("The counts.", src_list, "SRC", repeated=True, paths=A_PATH)] = None,
    model: Annotated[
        Sources | Mapping[str, Any],
        Option("Expected counts. Named ones add up.", _models, "[NAME=]SRC", repeated=True, paths=_NAMED),
    ] = None,
    mask: Annotated[
        Sources, Option("Keep the pixels that are not 0 here.", src_list, "SRC", repeated=True, paths=A_PATH)
    ] = None,
    exclude: Annotated[
        Sources, Option("Drop the pixels that are not 0 here.", src_list, "SRC", repeated=True, paths=A_PATH)
    ] = None,
    exposure: Annotated[
        Sources, Option("The exposure; 0 is masked.", src_list, "SRC", repeated=True, paths=A_PATH)
    ] = None,
    energy_edges: EnergyEdges = None,
    stack: Annotated[
        str, Option("What several files are: bands or epochs.", choice("energy", "time"), "energy|time")
    ] = "energy",
    ordering: Ordering = None,
    frame: HealpixFrame = None,
    output: Output = None,
    overwrite: Overwrite = False,
) -> xr.Dataset:
    """Make a cube from FITS images, FITS cubes, HEALPix maps or .npy arrays.

    SRC is a path, path[HDU] with a name or a number, or a quoted glob with one file for each band.
    Every value is checked, and all maps must be on the grid and the bands of the counts.

    Returns
    -------
    xarray.Dataset
        The cube. Without `output` it reads the files on demand.
    """
    given: dict[str, Any] = {
        "counts": counts,
        "model": model,
        "mask": mask,
        "exclude": exclude,
        "exposure": exposure,
    }
    reader = MapReader(Scratch(output), ordering, frame)
    try:
        cube, arrays = _variables(reader, dataset, given, stack, energy_edges)
        reader.check_options()

        options = {"dataset": dataset, **given, "stack": stack, "ordering": ordering, "frame": frame}
        options["energy_edges"] = energy_edges and str(energy_edges)
        job = Job("ingest", VERSION, options, cube.coords(), [found.array for found in arrays.values()])
        return with_counts_type(
            lambda dtype: job.run(lambda driver: _passes(arrays, output and dtype, driver), output, overwrite)
        )
    finally:
        if output is not None:
            reader.scratch.close()


def _counts_sources(dataset: PathLike | None, counts: list[str] | None) -> list[Src]:
    """--counts may choose among the HDUs of the dataset files."""
    named = [src for text in counts or () for src in expand(text)]
    files = [] if dataset is None else expand(os.fspath(dataset))
    if not (named or files):
        raise OptionError("There are no counts to read. Name a DATASET file, or use --counts.")
    if named and files and {src.path for src in named} != {src.path for src in files}:
        raise OptionError(
            f"Both the dataset {dataset} and --counts name counts. Give one of them; and put a glob in "
            "quotes, or the shell splits it."
        )
    return named or files


def _variables(
    reader: MapReader, dataset: PathLike | None, given: dict[str, Any], dim: str, edges: Axis | None
) -> tuple[SkyMap, dict[str, SkyMap]]:
    """The counts with their final bands, and every variable by name."""
    sources = _counts_sources(dataset, given["counts"])
    as_stored, sizes = read_counts(reader, sources, dim)
    planes = [(src.path, size) for src, size in zip(sources, sizes, strict=True)]
    datasets = Datasets(reader, [] if dataset is None else planes, dim)
    counts = _with_edges(as_stored, edges) if edges else as_stored
    # Other files of the same pipeline state the same bands, also where --energy-edges corrects them.
    like = (
        as_stored
        if (own := as_stored.axis("energy") or as_stored.band) and own.centres is not None
        else counts
    )
    if (bands := counts.axis("energy")) and bands.centres is None:
        warnings.warn(
            f"{counts.label} does not give its bands' energies. --energy-edges adds them.", stacklevel=2
        )
    variables = {
        "counts": counts,
        **_model_parts(reader, given["model"] or datasets.models(), like, dim, bool(given["model"])),
    }

    if given["exposure"]:
        variables["exposure"] = read_like(reader, given["exposure"], "exposure", counts, dim)
    elif exposure := datasets.exposure(counts):
        variables["exposure"] = exposure

    def maps(role: str, texts: list[str] | None) -> list[Array]:
        """Each applies to all planes, unless the counts were named in as many files, one by one."""
        per_plane = len(texts or ()) == len(given["counts"] or ()) == counts.array.sizes.get(dim)
        if per_plane and len(texts or ()) > 1:
            warnings.warn(
                f"Each --{role} applies to one of the {PLURAL[dim]}, in the order of --counts.", stacklevel=2
            )
        groups = [texts or []] if per_plane else [[text] for text in texts or ()]
        return [read_like(reader, group, role, like, dim).array for group in groups]

    keep = maps("mask", given["mask"])
    if own_masks := datasets.mask(like):
        keep.append(own_masks)
    drop = maps("exclude", given["exclude"])
    if isinstance(counts.geometry, ImageGeometry) and counts.geometry.has_rim():
        keep.append(OnSky(counts.geometry))
    if keep or drop:
        variables["mask"] = SkyMap("the mask", counts.geometry, array=Usable(keep, drop))
    return counts, variables


def _with_edges(counts: SkyMap, edges: Axis) -> SkyMap:
    own = counts.axis("energy")
    if edges.size != (own.size if own else 1):
        raise OptionError(
            f"energy_edges describes {edges.size} band(s), but {counts.label} has {own.size if own else 1}. "
            "Give one edge more than there are bands."
        )
    edges = dataclasses.replace(edges, units=edges.units or (own or counts.band or edges).units)
    if (stated := own or counts.band) and not same_bins(stated, edges):
        warnings.warn(f"--energy-edges overrules the bands of {counts.label}: {stated}.", stacklevel=2)
    if own is None:
        return dataclasses.replace(counts, band=edges)
    return dataclasses.replace(counts, axes=tuple(edges if axis is own else axis for axis in counts.axes))


def _model_parts(
    reader: MapReader, texts: list[str], counts: SkyMap, dim: str, by_user: bool
) -> dict[str, SkyMap]:
    groups: dict[str, list[str]] = {}
    for text in texts:
        match = None if os.path.exists(text) else re.fullmatch(_NAMED, text)
        name, src = (COMPONENT + match["name"], match["path"]) if match and match["name"] else ("model", text)
        groups.setdefault(name, []).append(src)
    if "model" in groups and len(groups) > 1 and by_user:
        raise OptionError("Some models have names and some do not. Name them all, as in --model iso=FILE.")
    parts = {name: read_like(reader, group, "model", counts, dim) for name, group in groups.items()}
    if parts:
        parts = dict(zip(parts, models_in_one_unit(list(parts.values())), strict=True))
    for part in parts.values():
        if re.search(r"(?i)(/|\bper )\s*\(?(s|sec|cm.*)\b|\bs\W*-1", str(part.units)):
            warnings.warn(
                f"{part.label} is in {part.units}, but a model is in counts per pixel.", stacklevel=2
            )
    if parts and "model" not in parts:
        check_components("--model", {name: part.array.dims for name, part in parts.items()})
        parts["model"] = SkyMap(
            "the sum of the models", counts.geometry, array=Sum([part.array for part in parts.values()])
        )
    return parts


def _passes(variables: dict[str, SkyMap], counts_type: Any, driver: Driver) -> list[Copy]:
    arrays, labels = (
        {name: getattr(found, key) for name, found in variables.items()} for key in ("array", "label")
    )
    units = unit_name(variables["exposure"].units) if "exposure" in variables else None
    steps = copy_passes(arrays, labels, units, counts_type)
    if counts_type is None:
        for step in steps:  # a bad file is refused now, not at some later use
            driver(step)
    return steps
