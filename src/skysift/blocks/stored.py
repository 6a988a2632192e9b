"""The stored driver's sink: a block writes its chunks into the work folder, and then its record."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from skysift.blocks.grid import Block
from skysift.blocks.passes import Maps, Pass, Summary
from skysift.blocks.tasks import Chunks, Sink
from skysift.store.checksum import digest, is_sealed, seal_json, unseal_json
from skysift.store.folder import Folder
from skysift.store.manifest import PRIVATE, RECORDS
from skysift.store.writing import write_chunk

BEGUN = f"{PRIVATE}/begun"


@dataclass(frozen=True)
class Lineage:
    """What lets a block of one version of a product serve the next."""

    settings: str  # hashes the algorithm, the options and the sky's coordinates
    planes: str  # hashes the coordinates of the epochs and bands
    previous: Folder | None
    sound: bool  # the previous version's chunks need no check

    def within(self, key: str) -> "Lineage":
        return dataclasses.replace(self, previous=self.previous and self.previous / key)


class StoreSink(Sink):
    """A block whose record matches its input and its chunks is not computed again.

    Records are sought under `name`: with `resuming` in the work folder, and then in the previous version.
    """

    def __init__(
        self, work: Folder, step: Pass, name: str, resuming: bool, write_maps: bool, lineage: Lineage | None
    ) -> None:
        self.work, self._step, self._resuming, self._lineage = work, step, resuming, lineage
        self._records = f"{RECORDS}/{name}"
        self._previous = lineage.previous if lineage else None
        self._variables = step.maps if write_maps else {}

    def check(self) -> None:
        self.work.check_shared(BEGUN)

    def stamps(self, block: Block, chunks: Chunks) -> Any:
        return block_stamps(self._step, block, chunks, self._lineage)

    def recall(self, block: Block, stamps: Any) -> Summary | None:
        key = record_key(self._records, block)
        # A power cut can keep a record and lose its chunk, so a work folder is never taken on trust.
        if self._resuming and (record := matching_record(self.work, key, stamps, False)):
            return record["summary"]
        if self._previous is None or self._lineage is None:
            return None
        record = matching_record(self._previous, key, stamps, self._lineage.sound)
        if record and all(self.work.adopt(self._previous, file) for file in (*record["wrote"], key)):
            return record["summary"]
        return None

    def keep(self, block: Block, stamps: Any, maps: Maps, summary: Summary) -> None:
        chunks = self._step.grid.block_shape
        wrote = dict(
            write_chunk(self.work, name, block.index, chunks, maps[name], variable, self._previous)
            for name, variable in self._variables.items()
        )
        record = {"read": stamps, "wrote": wrote, "summary": summary}
        self.work.write(record_key(self._records, block), seal_json(record))


def block_stamps(step: Pass, block: Block, chunks: Chunks, lineage: Lineage | None) -> dict[str, str | None]:
    """The stamps of a block's input. Between versions, how those chunks are read may differ as well."""
    stamps: dict[str, str | None] = {}
    for name, stamp in (array.stamp(index) for array, index in chunks):
        stamps[name] = f"{stamps[name]} {stamp}" if name in stamps else stamp  # a staged map may share a name
    if (context := step.context(block)) is not None:
        stamps[".context"] = digest(context)
    if lineage is None:
        return stamps
    forms = [array.form(region) for region in step.regions(block) for array in step.arrays]
    planes = None if step.extensible else lineage.planes
    return stamps | {".form": digest(lineage.settings, planes, block.shape, forms, list(stamps))}


def record_key(records: str, block: Block) -> str:
    return f"{records}/{'.'.join(map(str, block.index)) or 0}"


def matching_record(folder: Folder, key: str, stamps: Any, sound: bool) -> dict[str, Any] | None:
    record = unseal_json(folder.read(key))
    if record is None or record["read"] != stamps:
        return None
    for chunk, checksum in () if sound else record["wrote"].items():
        data = folder.read(chunk) or b""
        if data[-4:].hex() != checksum or not is_sealed(data):
            return None
    return record
