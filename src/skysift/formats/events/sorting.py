"""The pass that turns event files into lists of sorted voxel numbers.

A list is named by its file's stamp and the rules, and by no other file. So files are sorted in parallel,
and one that is added, reissued or removed leaves the lists of the others good.
"""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skysift.engine.grid import Block, Grid
from skysift.engine.passes import BlockOutput, Pass, PassResult, Summary
from skysift.engine.scheduling import execute
from skysift.engine.tasks import Maps, Sink
from skysift.errors import InputError
from skysift.formats.events.placing import Placer, Rules
from skysift.formats.events.voxel_lists import ListFolder
from skysift.formats.files import FITS_START, InputFile
from skysift.formats.fits.hdus import read_hdus
from skysift.formats.fits.tables import BATCH, event_table
from skysift.formats.naming import Src
from skysift.kernels.voxels import pack
from skysift.store.arrays import Cache, WholeFile
from skysift.store.checksum import digest, is_sealed, seal_json, unseal_json
from skysift.store.folder import Folder
from skysift.store.local_folder import LocalFolder
from skysift.store.locations import folder_at
from skysift.store.scratch import Scratch

LIST_LENGTH = 1 << 22
SMALLEST_PART, LARGEST_PART = 48 << 20, 384 << 20  # bytes of a file that one block reads
_HEADERS = threading.Lock()  # reading them changes the warning filters, which threads share


class ListedFile(WholeFile):
    """An event list, which only a task opens."""

    def __init__(self, src: Src) -> None:
        self.hdu, self.location = src.hdu, folder_at(src.path)
        self.path, self.label = self.location.path, str(src)
        self.listed = self.identity()

    def identity(self) -> str:
        return f"{self.hdu} {folder_at(self.path).own_stamp()}"

    def check_current(self) -> None:
        if self.identity() != self.listed:
            raise InputError(
                f"{self.label} changed after it was listed, or a worker cannot see it. Run the command again "
                "once it is whole, on storage that every worker shares."
            )

    def parts(self) -> int:
        """How many blocks share it. A compressed or remote file is one, so that it is unpacked once."""
        if (
            not isinstance(self.location, LocalFolder)
            or (size := os.path.getsize(self.path)) < 2 * SMALLEST_PART
        ):
            return 1
        with open(self.path, "rb") as file:
            is_plain = file.read(len(FITS_START)) == FITS_START
        return max(min(size // SMALLEST_PART, 4), -(-size // LARGEST_PART)) if is_plain else 1


@dataclass(frozen=True)
class _Part:
    file: ListedFile
    number: int
    of: int
    name: str


def sort_events(files: Sequence[ListedFile], rules: Rules, lists: ListFolder, area: Folder | None) -> Summary:
    """Make the lists that are not there yet.

    Gives `tally`, `lists` with their blocks, a file for each of the `clocks` and `places` that times refer
    to, the files that have `no_good_time`, and with epochs the `coverage` of each file's parts.
    """
    recipe = digest(rules, lists.numbering)
    parts = [
        _Part(file, number, count, digest(recipe, file.path, file.listed, number, count))
        for file in files
        for count in [file.parts()]
        for number in range(count)
    ]
    sorting = _Sort(Grid(("part",), (len(parts),), (1,), (1,)), parts, rules, lists, area)
    lists.begin()
    try:
        found = execute(sorting, _Records(sorting), "bin: events").summary
    except InputError:
        lists.discard_if_empty()  # the lists of sound files serve the run after the bad one is mended
        raise
    if lists.scratch is None:  # a temporary folder has no old lists
        lists.keep_only({part.name for part in parts})
    return found


@dataclass(frozen=True, eq=False)
class _Sort(Pass):
    grid: Grid
    parts: list[_Part]
    rules: Rules
    lists: ListFolder
    area: Folder | None  # in which compressed files are unpacked

    nanoseconds = 3e8
    working_bytes = 16 * LIST_LENGTH + (32 << 20)

    def run(self, block: Block, cache: Cache, out: BlockOutput) -> Summary:
        part, tally = self.parts[block.index[0]], Counter[str]()
        part.file.check_current()
        with contextlib.closing(Scratch(self.area)) as scratch:
            file = InputFile.open(part.file.path, scratch)
            with _HEADERS:
                table = event_table(read_hdus(file), part.file.hdu)
                placer = Placer(table, self.rules, self.lists.numbering)
            batches = (
                voxels
                for rows in table.batches(part.number, part.of)
                for voxels in placer.voxels(rows, tally)
            )
            spans = {
                (name := f"{part.name}.{i}"): self.lists.write(name, voxels)
                for i, voxels in enumerate(self._gathered(batches, tally))
            }
            if not spans:  # only then, so that sound lists pay nothing for it
                with _HEADERS:
                    placer.check_own_times()
        part.file.check_current()
        return {
            "tally": dict(tally),
            "lists": spans,
            "clocks": {placer.clock: part.file.label},
            "places": {placer.place: part.file.label},
            "no_good_time": {part.file.label: 1} if placer.lacks_good_time else {},
            "coverage": {part.file.label: {str(part.number): placer.coverage.record()}}
            if placer.coverage
            else {},
        }

    def merge(self, total: Summary, part: Summary) -> Summary:
        # One file for each clock and place is enough.
        examples = {key: part.get(key, {}) | total.get(key, {}) for key in ("clocks", "places")}
        coverage = total.pop("coverage", {})
        for label, records in part.get("coverage", {}).items():
            coverage[label] = coverage.get(label, {}) | records
        added = super().merge(total, {**part, "clocks": {}, "places": {}, "coverage": {}})
        return added | examples | {"coverage": coverage}

    def _gathered(self, batches: Iterator[Any], tally: Counter[str]) -> Iterator[Any]:
        buffer, used = np.empty(LIST_LENGTH + BATCH, self.lists.numbering.dtype), 0
        for voxels in batches:
            added = pack(voxels, buffer[used:])
            used, tally["counts"] = used + added, tally["counts"] + added
            if used >= LIST_LENGTH:
                yield buffer[:used]
                used = 0
        if used:
            yield buffer[:used]


class _Records(Sink):
    """A part is done once its record is there, which is written after its lists."""

    def __init__(self, sorting: _Sort) -> None:
        self._parts, self._lists = sorting.parts, sorting.lists

    def check(self) -> None:
        self._lists.check()

    def recall(self, block: Block, stamps: Any) -> PassResult | None:
        folder = self._lists.folder
        summary = unseal_json(folder.read(self._parts[block.index[0]].name))
        if summary and all(is_sealed(folder.read(name) or b"") for name in summary["lists"]):
            return PassResult(summary, reused=1)
        return None

    def keep(self, block: Block, stamps: Any, maps: Maps, result: PassResult) -> None:
        self._lists.folder.write(self._parts[block.index[0]].name, seal_json(result.summary))
