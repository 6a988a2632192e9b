"""Room for the files that a run unpacks or downloads."""

import contextlib
import os
import tempfile
from typing import Any

from skysift.store.folder import Folder
from skysift.store.local_folder import LocalFolder


class Scratch:
    """Room for unpacked files. It lies beside a local output, where workers can see it and a rerun tidies it.

    It is deleted on `close`, or when the last array that reads from it is gone.
    """

    def __init__(self, area: Folder | None = None) -> None:
        self._parent = area.path if isinstance(area, LocalFolder) else None
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_parent": None, "_folder": None}  # a worker's copy must not delete the files

    def __str__(self) -> str:
        return self._parent or f"{tempfile.gettempdir()} (TMPDIR)"

    def new_path(self) -> str:
        if self._folder is None:
            if self._parent:
                os.makedirs(self._parent, exist_ok=True)
            self._folder = tempfile.TemporaryDirectory(
                "", "skysift-", self._parent, ignore_cleanup_errors=True
            )
        handle, path = tempfile.mkstemp(dir=self._folder.name)
        os.close(handle)
        return path

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()
            with contextlib.suppress(OSError, TypeError):
                os.rmdir(self._parent)  # type: ignore[arg-type]
