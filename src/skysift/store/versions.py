"""The numbered versions of a product. None is ever changed, and the newest whole one is current."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from skysift.errors import OutputError
from skysift.store.checksum import digest_of_set, seal_json, unseal_json
from skysift.store.folder import Folder
from skysift.store.local_folder import LocalFolder
from skysift.store.manifest import PRIVATE, ROOT

FACTS = f"{PRIVATE}/version"  # written last and deleted first, so it marks a version as whole
_RECIPE = f"{PRIVATE}/recipe"
_VERSION = re.compile(r"v([0-9]{6})")
_MARK = ".versions"  # also holds the state of the newest version's files when they were last known good


@dataclass(frozen=True)
class Version:
    folder: Folder
    facts: dict[str, Any]  # what it was made from; empty if that record is damaged


class VersionedFolder:
    """The folder of one product."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.area = folder, folder / ".work"

    def check(self) -> None:
        """Refuse a folder that holds anything else, since pruning deletes."""
        names = [name for name in self.folder.names() if not name.startswith(f"{_MARK}.")]
        if self.folder.is_file() or (names and _MARK not in names):
            raise OutputError(
                f"{self.folder} exists and no workflow made it, so it is left alone. Rename the step, choose "
                "another output, or remove it yourself."
            )

    def begin(self) -> None:
        if self.folder.stamp(_MARK) is None:
            self.folder.write(_MARK, b"")

    def newest(self) -> Version | None:
        for number in self._numbers():
            if (data := self._version(number).read(FACTS)) is not None:
                return Version(self._version(number), unseal_json(data) or {})
        return None

    def draft(self, recipe: str) -> Folder:
        """Where the next version is made. It keeps what a killed run of the same recipe left."""
        # A server cannot rename, so there the draft is the next version, without its facts.
        folder = self.area / "draft" if isinstance(self.folder, LocalFolder) else self._next()
        if folder.read(_RECIPE) != recipe.encode():
            discard(folder)
            folder.write(_RECIPE, recipe.encode())
        return folder

    def publish(self, draft: Folder, facts: dict[str, Any], sync: bool) -> Version:
        """With `sync`, wait until the disk has it, as it must before the last other version goes."""
        target = self._next()
        draft.write(FACTS, seal_json(facts))
        if isinstance(draft, LocalFolder):
            draft.settle(sync)
            discard(target)  # what is left of a version that lost its facts
            os.rename(draft.path, target.path)
        return Version(target, facts)

    def prune(self, keep: int) -> bool:
        """Delete all work, and all but the newest whole versions. Says whether anything went."""
        kept = self._whole()[:keep]
        gone = [self._version(number) for number in self._numbers() if number not in kept]
        gone += [self.area] if self.area.names() else []
        for folder in gone:
            discard(folder)
        self.area.clear()
        return bool(gone)

    def vouch(self, version: Version) -> None:
        """Make a sound version read-only, and note its files' state, which linking and pruning change."""
        self.folder.write(_MARK, _state(version, version.folder.protected_files()))

    def is_untouched(self, version: Version) -> bool:
        return self.folder.read(_MARK) == _state(version, version.folder.files())

    def _numbers(self) -> list[int]:
        found = (_VERSION.fullmatch(name) for name in self.folder.names())
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def _whole(self) -> list[int]:
        return [number for number in self._numbers() if self._version(number).stamp(FACTS) is not None]

    def _version(self, number: int) -> Folder:
        return self.folder / f"v{number:06}"

    def _next(self) -> Folder:
        return self._version(max(self._whole(), default=0) + 1)


def current(folder: Folder) -> Folder:
    """The newest whole version of a product's folder, or any other folder as it is."""
    newest = VersionedFolder(folder).newest() if is_product(folder) else None
    return newest.folder if newest else folder


def product_file(folder: Folder) -> Folder | None:
    """The file in a product or a version that is one file, such as a source table."""
    version = current(folder)
    shown = [name for name in version.names() if not name.startswith(".")]
    return version / shown[0] if len(shown) == 1 and version.stamp(FACTS) is not None else None


def is_store(folder: Folder) -> bool:
    """Whether it is a Zarr group or a workflow's product, whatever its name."""
    return any(folder.stamp(key) for key in (ROOT, ".zgroup", _MARK))


def is_product(folder: Folder) -> bool:
    return _MARK in folder.names()


def successor(version: Folder) -> Folder | None:
    """The current version of the same product, if this is an older one, which may have been pruned."""
    product = version.beside("")
    if not _VERSION.fullmatch(os.path.basename(version.path)) or not is_product(product):
        return None
    newest = VersionedFolder(product).newest()
    return newest.folder if newest and newest.folder.path != version.path else None


def discard(folder: Folder) -> None:
    for parent in (folder, folder / PRIVATE):
        parent.unprotect()
    for key in (FACTS, ROOT):  # first, so that a part is never taken for the whole
        folder.remove(key)
    folder.clear()


def _state(version: Version, files: Iterable[tuple[str, str]]) -> bytes:
    return f"{os.path.basename(version.folder.path)} {digest_of_set(files)}".encode()
