"""Publish one file, such as a FITS export or a catalogue, under the claim and the rules of a store."""

import contextlib
import gzip
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator

from skysift.config.options import PathLike
from skysift.errors import OutputError, is_disk_full
from skysift.store import seals
from skysift.store.folder import PARTIAL, Folder
from skysift.store.locations import folder_at
from skysift.store.publishing import Destination
from skysift.store.remote_folder import RemoteFolder
from skysift.store.seals import Kind, Seal

_KINDS = {"maps": "exported maps", "sources": "a source table", "report": "a report", "picture": "a picture"}
_COMPRESSED = (".gz", ".ftz")


@contextlib.contextmanager
def claimed_file(
    output: PathLike, kind: Kind, overwrite: bool, inputs: Iterable[Folder] = (), identity: str | None = None
) -> Iterator["OutputFile"]:
    """Be the only run on a file, and refuse at once if what is there must be kept.

    `identity` is a digest of all that decides the content. A file that is ours, unchanged and of
    this identity is not refused: `is_done` is then true. Without an identity it never is.
    """
    destination = Destination(folder_at(output), inputs)
    with destination.claimed():
        for name in destination.area.names():
            if name.endswith(PARTIAL):
                _discard_draft(destination, name)
        yield OutputFile(destination, os.path.basename(output), kind, overwrite, identity)
        destination.tidy()


class OutputFile:
    """A file that this run has claimed.

    Attributes
    ----------
    name
        The name that the user gave, whose ending chooses the format.
    is_done
        Whether the file is there already, unchanged and of this run's identity.
    work
        A folder beside the output for this identity's records. It outlasts a kill or an error, and
        goes when any run on this output succeeds.
    seal
        The word to write near the start of the file. If the format has no room for it, as in CSV,
        leave it out, and the seal is kept beside the file.
    """

    def __init__(
        self, destination: Destination, name: str, kind: Kind, overwrite: bool, identity: str | None
    ) -> None:
        self._destination, self.name, self._overwrite = destination, name, overwrite
        self._target = destination.folder
        self._parent, self._seal_key = self._target.beside(""), f".{os.path.basename(self._target.path)}.seal"
        self._blank, self._has_identity = Seal.blank(kind, identity), identity is not None
        self.seal, self.work = str(self._blank), destination.work(self._blank.identity)
        self._check_target()

    @property
    def is_done(self) -> bool:
        return self._has_identity and self._old is not None and self._old.identity == self._blank.identity

    @contextlib.contextmanager
    def writing(self) -> Iterator[str]:
        """Give a local path to write to. That file is then sealed, compressed and put in place."""
        # A name of its own, so that a run which lost its claim cannot write into its successor's draft.
        name = uuid.uuid4().hex + PARTIAL
        local = _local_draft(self._destination, name)
        try:
            (self._destination.area / name).write("begun", b"")  # by which the next run finds `local`
            os.makedirs(local, 0o700, exist_ok=True)
            yield (draft := os.path.join(local, "draft"))
            seal, is_inside = seals.fill_in(draft, self._blank)
            if self.name.lower().endswith(_COMPRESSED):
                _compress(draft)
            self._publish(draft, self._destination.area / name, None if is_inside else seal)
        except OSError as error:
            self._destination.confirm_claim()  # a run that took over has deleted this draft
            if not is_disk_full(error):
                raise
            through = f", or {os.path.dirname(local)}," if isinstance(self._target, RemoteFolder) else ""
            raise OutputError(
                f"The disk that holds {self._target}{through} is full. Free some space and run the same "
                "command again."
            ) from error
        finally:
            _discard_draft(self._destination, name)

    def _publish(self, draft: str, staging: Folder, seal_beside: Seal | None) -> None:
        name = os.path.basename(self._target.path)
        if isinstance(staging, RemoteFolder):  # the slow upload comes before the last look at the output
            RemoteFolder((staging / name).path).take_file(draft)
        elif self._old is not None:  # a power cut must not cost both files
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
        if self._target.own_stamp() != self._stamp:
            self._check_target()
        self._destination.confirm_claim()
        if seal_beside is not None:  # with the old seal, so that a kill leaves either file sealed
            lines = (f"{seal}\n".encode() for seal in (seal_beside, self._old) if seal is not None)
            self._parent.write(self._seal_key, *lines)
        if isinstance(staging, RemoteFolder):
            if not self._parent.adopt(staging, name):
                raise OutputError(f"{staging} was deleted during the run. Run the same command again.")
        else:
            os.replace(draft, self._target.path)

    def _check_target(self) -> None:
        """Note what is at the output, and refuse if it must be kept."""
        self._stamp = self._target.own_stamp()
        self._old = self._seal_of_target()
        if self._old is not None and not (self._overwrite or self.is_done):
            raise OutputError(
                f"{self._target} exists. Add --overwrite (overwrite=True) to replace it, or choose another "
                "output."
            )

    def _seal_of_target(self) -> Seal | None:
        """None if nothing is there. Refuses all but an unchanged file of ours, of the kind to be written."""
        target = self._target
        if not target.is_file():
            if target.names() or os.path.exists(target.path):
                raise OutputError(f"{target} is a folder or a device. Name the file to write.")
            return None
        with target.open() as file:
            seal, is_unchanged = seals.examine(file, seals.seals_in(self._parent.read(self._seal_key) or b""))
        if seal is None:
            cause = "has no seal: skysift did not write it, or did before it sealed its files"
        elif not is_unchanged:
            cause = "has been changed since skysift wrote it"
        elif seal.kind != self._blank.kind:
            cause = f"holds {_KINDS.get(seal.kind, seal.kind)}, not {_KINDS[self._blank.kind]}"
        else:
            return seal
        raise OutputError(
            f"{target} exists and {cause}. It is never replaced, even with --overwrite. Choose another "
            "output, or remove it yourself."
        )


def _local_draft(destination: Destination, name: str) -> str:
    """The folder in which a file is written. One for a server is first written on this machine."""
    if isinstance(destination.area, RemoteFolder):
        return os.path.join(tempfile.gettempdir(), f"skysift-{name}")
    return (destination.area / name).path


def _discard_draft(destination: Destination, name: str) -> None:
    shutil.rmtree(_local_draft(destination, name), ignore_errors=True)  # it may be on another machine
    (destination.area / name).clear()


def _compress(path: str) -> None:
    with open(path, "rb") as plain:
        os.remove(path)
        with open(path, "wb") as file, gzip.GzipFile("", "wb", 4, file, mtime=0) as packed:
            shutil.copyfileobj(plain, packed, 1 << 20)
