"""An output and its work folder: a reader finds the whole old result, the whole new one, or nothing."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from skysift.errors import DamageError, OutputError, SkysiftError, is_disk_full
from skysift.store import manifest
from skysift.store.claim import Claim
from skysift.store.folder import Folder
from skysift.store.local_folder import LocalFolder
from skysift.store.locations import folder_at
from skysift.store.manifest import EMPTIED, MANIFEST, PRIVATE, RECORDS, ROOT
from skysift.store.remote_folder import RemoteFolder
from skysift.store.verifying import audit

_CLAIMS = "claims"


class Destination:
    """Where a result goes. `.NAME.work` beside it holds the claims, and a work folder for each recipe."""

    def __init__(self, folder: Folder, inputs: Iterable[Folder]) -> None:
        self.folder, self.area = folder, folder.beside(".{}.work")
        for source in inputs:
            if folder.holds(source) or source.holds(folder):
                raise OutputError(
                    f"The output {folder} would change the input {source}, and an input is never changed. "
                    "Choose another output."
                )
        if isinstance(folder, LocalFolder) and os.path.ismount(folder.path):
            raise OutputError(
                f"{folder} is a mount point, which cannot be renamed. Choose a folder inside it."
            )
        if isinstance(folder, RemoteFolder) and "/" not in folder.path.split("://")[-1]:
            raise OutputError(
                f"{folder} is a whole bucket. Choose a name inside it, such as {folder}/maps.zarr."
            )
        self._claim = Claim(self.area / _CLAIMS, str(folder))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only run on this output."""
        try:
            with self._claim:
                yield
        except OSError as error:
            if isinstance(error, SkysiftError):
                raise
            if is_disk_full(error):
                raise OutputError(
                    f"The disk that holds {self.folder} is full. Free some space and run the same command "
                    f"again: it resumes from {self.area}."
                ) from error
            place = folder_at(error.filename) if isinstance(error.filename, str) else None
            if place and (self.area.holds(place) or place.holds(self.area) or place.path == self.folder.path):
                raise OutputError(
                    f"{self.folder} cannot be written: {error.strerror} ({error.filename}). "
                    "Choose an output in a folder that you may write to."
                ) from error
            raise
        finally:
            if isinstance(self.area, LocalFolder):
                for empty in (self.area / _CLAIMS, self.area):
                    with contextlib.suppress(OSError):
                        os.rmdir(empty.path)

    def is_done(self, recipe: str, overwrite: bool) -> bool:
        """Whether this very result is there, undamaged. Refuses to replace what must be kept."""
        if not self._is_taken():
            return False
        if self.folder.stamp(ROOT) is None and (self.work(recipe)).stamp(ROOT) is not None:
            return False  # this run was killed while it published
        with contextlib.suppress(DamageError):
            if (manifest.read(self.folder) or {}).get("recipe") == recipe:
                found = audit(self.folder)
                emptied = [
                    k for k, fault in found.faults.items() if fault == "missing" and not k.endswith(ROOT)
                ]
                if emptied and not (found.edited or overwrite):
                    raise OutputError(
                        f"{self.folder} lacks the chunk {emptied[0]}, by damage or by your edit: {EMPTIED} "
                        "Add --overwrite (overwrite=True) to make it again."
                    )
                if not found.edited:  # if it is only damaged, making it again loses nothing
                    return not found.faults
        if not overwrite:
            raise OutputError(
                f"{self.folder} holds another result: the options, the input or the store itself have "
                "changed. Add --overwrite (overwrite=True) to replace it, or choose another output."
            )
        return False

    def _is_taken(self) -> bool:
        """Whether a store of ours is there. Refuses anything else."""
        if not self.folder.is_file() and not self.folder.names():
            return False
        if not manifest.is_ours(self.folder):
            raise OutputError(
                f"{self.folder} exists and skysift did not write it, so it is never replaced, even with "
                "--overwrite. Choose another output, or remove it yourself."
            )
        return True

    def confirm_claim(self) -> None:
        self._claim.confirm()

    def work(self, recipe: str) -> Folder:
        return self.area / recipe

    def publish(self, recipe: str) -> None:
        """Put a finished work folder in the output's place."""
        work, replacing = self.work(recipe), self._is_taken()  # again, since the run may have taken days
        if isinstance(work, LocalFolder):
            work.settle(sync=replacing)  # a power cut must not cost both results
            self._claim.confirm()
            if replacing:
                old = self.area / "old"
                _discard(old)
                os.rename(self.folder.path, old.path)
            os.rename(work.path, self.folder.path)
        else:
            assert isinstance(work, RemoteFolder) and isinstance(self.folder, RemoteFolder)
            metadata = (manifest.read(work) or {})["files"]  # the root is the last
            self._claim.confirm()
            # The manifest stays throughout, so that the next run knows a half-copied output as ours.
            self.folder.remove(ROOT)
            self.folder.write(MANIFEST, work.read(MANIFEST) or b"")
            for name in self.folder.names():
                if name != PRIVATE:
                    _discard(self.folder / name)
                    self.folder.remove(name)
            (self.folder / RECORDS).clear()
            work.copy_to(self.folder, skip={MANIFEST, *metadata})  # zarr opens an array without its root
            self._claim.confirm()
            for key in metadata:
                self.folder.write(key, work.read(key) or b"")

    def tidy(self, *only: str) -> None:
        """Delete these work folders, or all."""
        self._claim.confirm()  # else they are another run's
        for name in only or self.area.names():
            if name != _CLAIMS:
                _discard(self.area / name)


def _discard(folder: Folder) -> None:
    folder.remove(ROOT)  # first, so that a part is never taken for the whole
    folder.clear()
