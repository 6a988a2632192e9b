"""Fill a folder with a store of ours. Nothing opens it until `finish` has written the root."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from skysift.schema import Variable
from skysift.store import layout, manifest
from skysift.store.coords import coordinate_files, json_attrs, to_json
from skysift.store.folder import Folder
from skysift.store.layout import Index
from skysift.store.manifest import ROOT


def write_chunk(
    folder: Folder,
    name: str,
    index: Index,
    chunks: Index,
    values: NDArray[Any],
    variable: Variable,
    previous: Folder | None = None,
) -> tuple[str, str]:
    """Write one whole chunk, padded at the array's edge. Return its key and checksum."""
    if values.shape != chunks:
        padded = np.full(chunks, variable.fill, values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        values = padded
    key = "/".join((name, "c", *map(str, index)))
    data, checksum = layout.encode(values, variable.shuffle)
    folder.write_like(previous, key, data, checksum)
    return key, checksum.hex()


def describe_variable(
    variable: Variable, sizes: Mapping[str, int], chunks: Index, coords: Mapping[Any, xr.Variable]
) -> dict[str, Any]:
    attrs = json_attrs(variable.attrs)
    if np.dtype(variable.dtype).kind == "i":
        attrs["_FillValue"] = variable.fill
    if attached := [n for n, v in coords.items() if v.dims != (n,) and set(v.dims) <= set(sizes)]:
        attrs["coordinates"] = " ".join(map(str, attached))
    return layout.describe(sizes, chunks, variable, attrs)


def finish(
    folder: Folder,
    recipe: str,
    variables: Mapping[str, dict[str, Any]],
    coords: xr.Dataset,
    attrs: dict[str, Any],
) -> None:
    """Add the coordinates and all metadata to the chunks that the blocks wrote."""
    metadata = {f"{name}/{ROOT}": to_json(described) for name, described in variables.items()}
    for name, variable in coords.variables.items():
        for key, data in coordinate_files(str(name), variable):
            if key.endswith(ROOT):
                metadata[key] = data
            else:
                folder.write(key, data)
    # With a consolidated copy, xarray opens the store in one request and without a warning.
    inline = {key.removesuffix(f"/{ROOT}"): json.loads(data) for key, data in metadata.items()}
    metadata[ROOT] = to_json(
        {
            "zarr_format": 3,
            "node_type": "group",
            "attributes": json_attrs(attrs),
            "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": inline},
        }
    )
    manifest.write(folder, recipe, uuid.uuid4().hex, metadata)
    for key, data in metadata.items():  # the root comes last
        folder.write(key, data)
