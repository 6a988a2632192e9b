"""Open a Zarr store of format 2 or 3, whoever wrote it."""

import contextlib
import dataclasses
import itertools
import json
import posixpath
import socket
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs.errors import UnknownCodecError
from numpy.typing import NDArray

from skysift.errors import DamageError, InputError, NotFoundError
from skysift.store import layout, manifest, versions
from skysift.store.arrays import Cache, ChunkedArray, regular_edges
from skysift.store.checksum import digest, digest_of_set
from skysift.store.decoding import Decoder
from skysift.store.folder import Folder
from skysift.store.layout import Index, Layout
from skysift.store.manifest import EMPTIED, MANIFEST, REMEDY, ROOT


class StoredArray(ChunkedArray):
    location: Folder

    def __init__(
        self, folder: Folder, name: str, form: Layout, ours: bool, run: str | None, lasting: bool = False
    ) -> None:
        """`lasting` is for a version of a product, which may share its chunks with other versions."""
        self._lasting = lasting and ours and form.checksummed
        self.location, self.name, self.layout = folder, name, form
        self.dims, self.shape, self.chunks = form.dims, form.shape, form.chunks
        self.edges = regular_edges(form.shape, form.chunks)
        self.strict = ours and form.checksummed  # we write every chunk, so none may be missing
        self._ours, self._run = ours, run
        self._decode = Decoder.of(form.attrs) if form.dtype.kind != "O" else np.asarray
        self.dtype = self._decode.dtype(form.dtype) if isinstance(self._decode, Decoder) else form.dtype

    @property
    def stored_itemsize(self) -> int:
        return self.layout.dtype.itemsize

    def key(self, index: Index) -> str:
        return f"{self.name}/{self.layout.key(index)}"

    def load(self, index: Index, cache: Cache) -> NDArray[Any]:
        if self.layout.codecs is None:
            if self._ours and self.location.stamp(self.key(index)) is None:
                raise self._damage(index, "missing")
            with contextlib.suppress(DamageError):
                return self._decoded(index, lambda: self._through_zarr(index))
            self.location.read(self.key(index))  # which waits for a server that is away, or says what failed
            return self._decoded(index, lambda: self._through_zarr(index))
        data = self.location.read(self.key(index))
        if data is not None:
            return self._decoded(index, lambda: self.layout.decode(data))
        if self.strict:
            raise self._damage(index, "missing")
        return self._decode(np.full(self.chunks, self.layout.fill, self.layout.dtype))

    def _decoded(self, index: Index, raw: Any) -> NDArray[Any]:
        try:
            values = raw()
        except (MemoryError, InputError):
            raise
        except UnknownCodecError as error:
            raise _not_read(f"{self.location}: {self.name}", f"the codec {error.codec_id}") from None
        except Exception as error:  # each codec has its own kinds
            raise self._damage(index, f"damaged ({error})") from None
        return self._decode(values)

    def _damage(self, index: Index, fault: str) -> DamageError:
        self.check_current()
        hint = f" {EMPTIED}" * (fault == "missing")
        return DamageError(f"{self.location}: chunk {self.key(index)} is {fault}. {REMEDY}{hint}")

    def _through_zarr(self, index: Index) -> NDArray[Any]:
        spans = zip(index, self.chunks, strict=True)
        return np.asarray(self._zarr[tuple(slice(i * size, (i + 1) * size) for i, size in spans)])

    @cached_property
    def _zarr(self) -> Any:
        import zarr

        place = (self.location / self.name).path
        try:
            return zarr.open_array(place if "://" in place else Path(place), mode="r")  # text is a URL to it
        except (ValueError, TypeError) as error:
            self.check_current()
            raise _not_read(f"{self.location}: {self.name}", f"an encoding ({error})") from None

    def stamp(self, index: Index) -> tuple[str, str | None]:
        key = self.key(index)
        return key, self.location.lasting_stamp(key) if self._lasting else self.location.stamp(key)

    @cached_property
    def signature(self) -> str:
        place = None if self._lasting else str(self.location)
        return digest(place, self.strict, dataclasses.replace(self.layout, shape=(), attrs={}), self._decode)

    @property
    def label(self) -> str:
        """Its name in a run log, which stays the same from one version to the next."""
        return f"{posixpath.dirname(str(self.location)) if self._lasting else self.location}/{self.name}"

    def identity(self) -> str:
        folder = self.location / self.name
        # Stored results hold this digest, so its spelling of the type must not change.
        layout = dataclasses.replace(self.layout, dtype=repr(self.layout.dtype))  # type: ignore[arg-type]
        files: Iterator[tuple[str, str | None]] = folder.lasting_files() if self._lasting else folder.files()
        if (first := next(files, None)) is None:  # not even its metadata: this server lists no folders
            return digest(layout, digest_of_set(self.stamp(index) for _, index in self.touches({})))
        files = (pair for pair in itertools.chain([first], files) if not self._lasting or pair[0] != ROOT)
        return digest(layout, digest_of_set(files))

    def __dask_tokenize__(self) -> Any:
        if not (self.location / self.name).names():  # a server that lists no folders: too costly to tell
            return uuid.uuid4().hex
        return super().__dask_tokenize__()

    def check_current(self) -> None:
        if self._run is not None:
            current = (manifest.read(self.location) or {}).get("run") == self._run
        else:  # else every chunk would count as missing, which means the fill value
            current = any(self.location.stamp(f"{self.name}/{file}") for file in (ROOT, ".zarray"))
        if not current:
            raise InputError(
                f"{self.location} was replaced or removed after it was opened, or cannot be seen from "
                f"{socket.gethostname()}. Open it again, on storage that every worker shares."
            )


@dataclass(frozen=True)
class Store:
    folder: Folder
    arrays: dict[str, StoredArray]
    attrs: dict[str, Any]


def open_store(folder: Folder) -> Store:
    """Read a store's metadata. Consolidated copies of it are ignored, since they go stale."""
    folder = versions.current(folder)
    is_version = folder.stamp(versions.FACTS) is not None
    if is_version and (file := versions.product_file(folder)):
        name = posixpath.basename(file.path)
        raise InputError(f"{folder} holds the file {name}, and no Zarr store. Name a step that makes maps.")
    listed = manifest.read(folder)
    files = listed["files"] if listed else {}

    def document(key: str) -> Any:
        data = folder.read(key)
        fault = manifest.fault(listed, key, data) if listed and key in files else None
        try:
            if fault is None:
                return data if data is None else json.loads(data)
        except (ValueError, RecursionError):
            fault = "damaged"
        raise DamageError(f"{folder}: {key} is {fault}. {REMEDY}")

    def metadata(prefix: str, old_name: str) -> Any:
        if (found := document(prefix + ROOT)) is not None:
            return found
        old = document(prefix + old_name)
        return old and {**old, "attributes": document(prefix + ".zattrs") or {}}

    if (root := metadata("", ".zgroup")) is None or root.get("node_type") == "array":
        raise _not_a_store(folder)
    with _parsing(folder, "its group"):
        layout.check_group(root)
    arrays = {}
    names = {key.split("/")[0] for key in files} | set(folder.names())
    if not names:  # this server lists no folders
        if not (copy := root.get("consolidated_metadata") or document(".zmetadata")):
            raise InputError(
                f"{folder} cannot be listed, and has no consolidated metadata to name its variables. Run "
                "zarr.consolidate_metadata on it, or let the server list folders."
            )
        names = {key.split("/")[0] for key in copy.get("metadata", ())}
    for name in sorted(name for name in names if name != ROOT and not name.startswith(".")):
        found = metadata(f"{name}/", ".zarray")
        if found is not None and found.get("node_type") != "group":
            with _parsing(folder, name):
                form = layout.parse(found)
                if found["zarr_format"] == 2 and not found.get("dimension_separator"):
                    _check_not_nested(folder / name, form)
                arrays[name] = StoredArray(
                    folder, name, form, f"{name}/{ROOT}" in files, (listed or {}).get("run"), is_version
                )
    if listed and (manifest.read(folder) or {}).get("run") != listed["run"]:
        raise InputError(f"{folder} was replaced while it was being opened. Open it again.")
    return Store(folder, arrays, root.get("attributes") or {})


@contextlib.contextmanager
def _parsing(folder: Folder, name: str) -> Iterator[None]:
    """Tell metadata that is valid, but beyond us, from metadata that is damaged."""
    try:
        yield
    except NotImplementedError as error:
        raise _not_read(f"{folder}: {name}", str(error)) from None
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamageError(f"{folder}: the metadata of {name} is not valid ({error!r}). {REMEDY}") from None


def _not_read(place: str, feature: str) -> InputError:
    return InputError(f"{place} has {feature}, which is not read. Write it with to_zarr's defaults.")


def _check_not_nested(array: Folder, form: Layout) -> None:
    """Early versions of zarr wrote the chunk 0.1 as 0/1 without saying so."""
    if len(form.shape) > 1 and any(name.isdigit() for name in array.names()):
        raise InputError(
            f'{array} keeps its chunks in folders, but does not say so. Add "dimension_separator": "/" to '
            "its .zarray."
        )


def _not_a_store(folder: Folder) -> InputError:
    if folder.is_file():
        return InputError(
            f"{folder} is a file, not a Zarr store. Make a cube from FITS with `skysift ingest`."
        )
    if not folder.names():
        return NotFoundError(f"{folder} does not exist, or is empty. Check the path.")
    return InputError(
        f"{folder} is not a Zarr store of variables: it has no group's {ROOT} or .zgroup, and no {MANIFEST}. "
        "Name the folder that xarray's to_zarr or `skysift ingest` wrote."
    )
