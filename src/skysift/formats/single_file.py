"""Publish one file, such as a FITS export or a catalogue, under the rules of a store."""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator

from skysift.errors import OutputError
from skysift.options import PathLike
from skysift.store.folder import PARTIAL, Folder
from skysift.store.local_folder import LocalFolder
from skysift.store.locations import folder_at
from skysift.store.remote_folder import RemoteFolder
from skysift.version import CREATOR

_HEAD = 1 << 16


def check_replaceable(output: PathLike, overwrite: bool, inputs: Iterable[Folder] = ()) -> None:
    target = folder_at(output)
    for source in inputs:
        if source.holds(target):
            raise OutputError(f"{target} would change the input {source}. Choose another output.")
    if not target.is_file():
        if target.names() or os.path.isdir(target.path):
            raise OutputError(f"{target} is a folder. Name the file to write.")
    elif not _is_ours(target):
        raise OutputError(
            f"{target} exists and skysift did not write it, so it is never replaced, even with --overwrite. "
            "Choose another output, or remove it yourself."
        )
    elif not overwrite:
        raise OutputError(
            f"{target} exists. Add --overwrite (overwrite=True) to replace it, or choose another output."
        )


@contextlib.contextmanager
def writing_file(output: PathLike, overwrite: bool, inputs: Iterable[Folder] = ()) -> Iterator[str]:
    """Give a local path to write to, and put that file in the output's place once it is whole."""
    check_replaceable(output, overwrite, inputs)
    target = folder_at(output)
    parent, name = os.path.split(target.path)
    local = isinstance(target, LocalFolder)
    if local:
        os.makedirs(parent, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, f".{name}.", parent if local else None) as folder:
        yield (partial := os.path.join(folder, name))
        if local:
            if target.is_file():  # a power cut must not cost both files
                with open(partial, "rb") as file:
                    os.fsync(file.fileno())
            os.replace(partial, target.path)
        else:
            RemoteFolder(target.path).take_file(partial)


def _is_ours(target: Folder) -> bool:
    """Our files name their creator near the start. A CSV table is known by its columns."""
    with target.open() as file:
        head = file.read(_HEAD)
    with contextlib.suppress(zlib.error):
        head = zlib.decompressobj(wbits=31).decompress(head, _HEAD)
    return any(
        mark.format(CREATOR).encode() in head
        for mark in ("CREATOR = '{}", "creator: {}", 'name="creator" value="{}', ",model,excess,significance")
    )
