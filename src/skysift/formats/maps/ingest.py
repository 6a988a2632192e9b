"""From an instrument's files to a cube."""

import dataclasses
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, cast

from skysift.config.options import A_PATH, Option, Ordering, Overwrite, PathLike, choice, path
from skysift.cube.arrays import Sum, Usable
from skysift.engine.copying import copy_passes
from skysift.engine.plans import Inputs, MapPlan
from skysift.engine.runners import Runner
from skysift.engine.targets import Output, analysis, target_for
from skysift.errors import OptionError
from skysift.formats.fits.axes import Axis
from skysift.formats.maps.assembling import read_counts, read_like
from skysift.formats.maps.datasets import Datasets
from skysift.formats.maps.derived import OnSky
from skysift.formats.maps.edges import EnergyEdges
from skysift.formats.maps.matching import same_bins
from skysift.formats.maps.reader import MapReader, SkyMap
from skysift.formats.maps.units import models_in_one_unit, unit_name
from skysift.formats.naming import Src, expand, src_list
from skysift.schema import COMPONENT, PLURAL, check_components
from skysift.sky.healpix import parse_frame
from skysift.sky.image import ImageGeometry
from skysift.store.arrays import Array

_NAMED = r"(?s)(?:(?P<name>[A-Za-z0-9][A-Za-z0-9_-]*)\s*=\s*)?(?P<path>.+)"
Sources = PathLike | Sequence[PathLike] | None
HealpixFrame = Annotated[
    str | None, Option("The frame of HEALPix maps that do not state theirs.", parse_frame, "galactic|icrs")
]


def _models(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{name}={text}" for name, texts in value.items() for text in src_list(texts)]
    return src_list(value)


def _check(options: Mapping[str, Any]) -> None:
    if options.get("dataset") is None and not options.get("counts"):
        raise OptionError("There are no counts to read. Name a dataset file, or give `counts` (--counts).")


@analysis(version=2, name="ingest", check=_check)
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
) -> MapPlan:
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
    reader = MapReader(target_for(output).scratch, ordering, frame)
    cube, variables = _variables(reader, dataset, given, stack, cast(Axis | None, energy_edges))
    reader.check_options()
    arrays = {name: found.array for name, found in variables.items()}
    labels = {name: found.label for name, found in variables.items()}
    units = unit_name(variables["exposure"].units) if "exposure" in variables else None
    copies = copy_passes(arrays, labels, units, is_stored=output is not None)
    if output is None:
        for copy in copies:  # a bad file is refused now, not at some later use
            Runner("ingest").run(copy)
    options = {"dataset": dataset, **given, "energy_edges": energy_edges and str(energy_edges)}
    return MapPlan(Inputs(cube.coords(), list(arrays.values())), copies, options=options)


def _counts_sources(dataset: PathLike | None, counts: list[str] | None) -> list[Src]:
    """--counts may choose among the HDUs of the dataset files."""
    named = [src for text in counts or () for src in expand(text)]
    files = [] if dataset is None else expand(os.fspath(dataset))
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
