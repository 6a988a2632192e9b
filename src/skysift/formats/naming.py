"""`SRC`: a path or a glob, with an optional `[HDU]`, and for a HEALPix table a `[COLUMN]` after that."""

import glob
import os
import re
from dataclasses import dataclass
from typing import Any

from skysift.config.options import path
from skysift.errors import NotFoundError
from skysift.store.folder import without_credentials
from skysift.store.locations import folder_at
from skysift.store.remote_folder import RemoteFolder
from skysift.store.versions import current, is_store, product_file


@dataclass(frozen=True)
class Src:
    path: str
    hdu: str | None = None
    column: str | None = None

    def __str__(self) -> str:
        return without_credentials(self.path) + "".join(
            f"[{part}]" for part in (self.hdu, self.column) if part
        )


def src_list(value: Any) -> list[str]:
    """Parse an option that takes one SRC or several."""
    return [path(item) for item in (value if isinstance(value, list | tuple) else [value])]


def expand(text: str, stores: bool = False) -> list[Src]:
    """The files that a SRC names, in natural order: band2 comes before band10.

    A workflow's product that is one file stands for its current version. `stores` admits Zarr stores.
    """
    # Brackets may be part of a name, so each reading is tried against the files that exist.
    rest = text.strip()
    readings: list[tuple[str, list[str]]] = [(text, [])]
    while len(readings) < 3 and (match := re.fullmatch(r"(.+?)\s*\[([^\[\]]+)\]", rest)):
        rest = match[1]
        readings.append((rest, [match[2].strip(" '\""), *readings[-1][1]]))
    for name, parts in readings:
        if os.path.isfile(os.path.expanduser(name)):
            return [Src(os.path.expanduser(name), *parts)]
        if stores and os.path.isdir(folder := os.path.expanduser(name)) and names_store(folder):
            return [Src(folder, *parts)]
    for name, parts in reversed(readings):
        if found := _matches(name, stores):
            return [Src(file, *parts) for file in sorted(found, key=natural_key)]
    name = readings[-1][0]
    if os.path.isdir(name):
        raise NotFoundError(
            f"{name} is a folder{', and no Zarr store' * stores}. Name a file in it, or several with a "
            "quoted glob such as '*.fits'."
        )
    problem = f"matches no file{' or store' * stores}" if glob.has_magic(name) else "does not exist"
    raise NotFoundError(f"{without_credentials(name)} {problem}. Check the path.")


def names_store(path: str) -> bool:
    """Whether a path is that of a Zarr store, or of a workflow's product that is one."""
    folder = folder_at(path)
    return not folder.is_file() and is_store(current(folder)) and product_file(folder) is None


def natural_key(name: str) -> list[Any]:
    return [[float(part) if i % 2 else part.lower() for i, part in enumerate(_NUMBER.split(name))], name]


# A number may have decimals, as in 0.5keV, but the parts of a date or a version are whole.
_NUMBER = re.compile(r"((?<![\d.])\d+\.\d+(?!\.?\d)|\d+)")


def _may_be_folder(name: str) -> bool:
    if "://" in name:
        return not glob.has_magic(name) and not folder_at(name).is_file()
    return os.path.isdir(os.path.expanduser(name))


def _matches(pattern: str, stores: bool) -> list[str]:
    if _may_be_folder(pattern):
        if file := product_file(folder_at(pattern)):
            return [file.path]
        if stores and names_store(pattern):
            return [pattern]
    if "://" in pattern:
        return RemoteFolder(pattern).matches()
    found = glob.glob(os.path.expanduser(pattern), recursive=True)
    return [name for name in found if os.path.isfile(name) or (stores and names_store(name))]
