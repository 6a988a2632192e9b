"""The file that marks a store as ours, and lists the metadata that we wrote into it."""

from typing import Any

from skysift.errors import DamageError, InputError
from skysift.store.checksum import seal_json, trailer, unseal_json
from skysift.store.folder import Folder

FORMAT = 1
PRIVATE = ".skysift"
MANIFEST = f"{PRIVATE}/manifest"
RECORDS = f"{PRIVATE}/records"
ROOT = "zarr.json"
REMEDY = "Restore the store from a copy, or make it again."

EMPTIED = "zarr deletes a chunk that an edit masks entirely, unless it has write_empty_chunks=True."


def write(folder: Folder, recipe: str, run: str, metadata: dict[str, bytes]) -> None:
    files = {key: [len(data), trailer(data).hex()] for key, data in metadata.items()}
    folder.write(MANIFEST, seal_json({"format": FORMAT, "recipe": recipe, "run": run, "files": files}))


def read(folder: Folder) -> dict[str, Any] | None:
    """The manifest, or None for a store that we did not write."""
    data = folder.read(MANIFEST)
    if data is None and not is_ours(folder):
        return None
    if (manifest := unseal_json(data)) is None:
        raise DamageError(f"{folder}: {MANIFEST} is {'missing' if data is None else 'damaged'}. {REMEDY}")
    if manifest["format"] > FORMAT:
        raise InputError(
            f"{folder} is in store format {manifest['format']}, from a newer skysift. Upgrade it."
        )
    return manifest


def is_ours(folder: Folder) -> bool:
    return bool({"manifest", "records"} & set((folder / PRIVATE).names()))


def fault(manifest: dict[str, Any], key: str, data: bytes | None) -> str | None:
    """What is wrong with a metadata file that we wrote, if anything.

    zarr indents what it writes and we do not, so a file of another length was edited on purpose.
    """
    length, checksum = manifest["files"][key]
    if data is None:
        return "missing"
    return "damaged" if len(data) == length and trailer(data).hex() != checksum else None
