"""Find every damaged or missing file of a store."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from dask.system import CPU_COUNT

from skysift.config.options import Option, PathLike, checked, path
from skysift.errors import DamageError
from skysift.store import layout, manifest, versions
from skysift.store.arrays import Cache
from skysift.store.checksum import is_sealed, unseal_json
from skysift.store.folder import Folder
from skysift.store.layout import Index
from skysift.store.local_folder import LocalFolder
from skysift.store.locations import folder_at
from skysift.store.manifest import MANIFEST, PRIVATE, RECORDS, REMEDY, ROOT
from skysift.store.reading import StoredArray, open_store
from skysift.store.remote_folder import REQUESTS
from skysift.store.threads import in_parallel


@checked
def verify(store: Annotated[PathLike, Option("A Zarr store.", path, "STORE")]) -> dict[str, Any]:
    """Check every chunk of a store, and name those that are damaged or missing.

    In a store that skysift did not write, a missing chunk is the fill value, and a chunk without a
    checksum can only be tested by decoding it.
    """
    folder = versions.current(folder_at(store))
    found = audit(folder)
    problem = f"{folder} has {len(found.faults):,} damaged or missing file(s). {REMEDY}"
    return {
        "path": str(folder),
        "ok": not found.faults,
        "error": problem if found.faults else None,
        "edited": found.edited,
        "chunks": found.chunks,
        "without_checksum": found.without_checksum,
        **{
            kind: sorted(k for k, fault in found.faults.items() if fault == kind)
            for kind in ("damaged", "missing")
        },
    }


@dataclass
class Audit:
    faults: dict[str, str] = field(default_factory=dict)  # a file's key to "missing" or "damaged"
    edited: bool = False  # another tool has made a sound change to what we wrote
    sealed: set[str] = field(default_factory=set)  # arrays as we described them: every chunk has a checksum
    chunks: int = 0
    without_checksum: int = 0


def audit(folder: Folder) -> Audit:
    found = Audit()
    try:
        listed = manifest.read(folder)
    except DamageError:
        return Audit({MANIFEST: "missing" if folder.stamp(MANIFEST) is None else "damaged"})
    arrays = _check_metadata(folder, listed, found) if listed else []
    if not found.faults:
        arrays = list(open_store(folder).arrays.values())  # with any that a user has added
    threads = CPU_COUNT if isinstance(folder, LocalFolder) else REQUESTS

    # What the records say was written, less what is there, as a sum of hashes that needs no list.
    recorded: dict[str, int] = {}
    for chunk, checksum in _written(folder, threads, found):
        name = chunk.split("/")[0]
        recorded[name] = recorded.get(name, 0) + hash((chunk, checksum))

    chunks = ((array, index) for array in arrays if all(array.shape) for _, index in array.touches({}))
    for (array, index), state in in_parallel(lambda chunk: _chunk_state(found, *chunk), chunks, threads):
        found.chunks += 1
        found.without_checksum += not (array.layout.checksummed or array.name in found.sealed)
        if state in ("missing", "damaged"):
            found.faults[array.key(index)] = state
        elif array.name in recorded:
            recorded[array.name] -= hash((array.key(index), state))
    # Damage must not hide an edit to another chunk, which making the store again would undo.
    for chunk, checksum in _written(folder, threads, found) if found.faults else ():
        recorded[chunk.split("/")[0]] -= hash((chunk, checksum)) * (chunk in found.faults)
    if not any(key.startswith(PRIVATE) for key in found.faults):
        unread = {key.split("/")[0] for key in found.faults if key.endswith(ROOT)}
        found.edited |= any(rest for name, rest in recorded.items() if name not in unread)
    return found


def _written(folder: Folder, threads: int, found: Audit) -> Iterator[tuple[str, str]]:
    """Each chunk that the records list, with its checksum."""
    keys = (f"{RECORDS}/{key}" for key, _ in (folder / RECORDS).files())
    for key, record in in_parallel(lambda key: unseal_json(folder.read(key)), keys, threads):
        if record is None:
            found.faults[key] = "damaged"
        else:
            yield from record["wrote"].items()


def _check_metadata(folder: Folder, listed: dict[str, Any], found: Audit) -> list[StoredArray]:
    arrays = []
    for key, (length, _) in listed["files"].items():
        data = folder.read(key)
        try:
            if fault := manifest.fault(listed, key, data):
                found.faults[key] = fault
            elif (metadata := json.loads(data or b"")) and key != ROOT:
                arrays.append(StoredArray(folder, key.split("/")[0], layout.parse(metadata), True, None))
        except NotImplementedError:  # an edit, which open_store refuses with its cause
            found.edited = True
        except (KeyError, TypeError, ValueError):
            found.faults[key] = "damaged"
        if key not in found.faults and len(data or b"") != length:
            found.edited = True
        else:
            found.sealed.add(key.split("/")[0])
    found.edited |= not set(folder.names()) <= {PRIVATE, *(key.split("/")[0] for key in listed["files"])}
    return arrays


def _chunk_state(found: Audit, array: StoredArray, index: Index) -> str:
    """The chunk's fault, or else its checksum if we gave it one."""
    if array.strict or array.name in found.sealed:
        data = array.location.read(array.key(index))
        return "missing" if data is None else data[-4:].hex() if is_sealed(data) else "damaged"
    try:
        array.load(index, Cache())
    except DamageError:
        return "damaged"
    return ""
