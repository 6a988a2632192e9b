"""The stored driver's sink: a block writes its chunks into the work folder, and then its record."""

import socket
from typing import Any

from skysift.blocks.grid import Block
from skysift.blocks.passes import Maps, Pass, Summary
from skysift.blocks.tasks import Chunks, Sink
from skysift.errors import OutputError
from skysift.store.checksum import is_sealed, seal_json, unseal_json
from skysift.store.folder import Folder
from skysift.store.manifest import PRIVATE, RECORDS
from skysift.store.writing import write_chunk

BEGUN = f"{PRIVATE}/begun"


class StoreSink(Sink):
    """With `resuming`, a block whose record matches its input and its chunks is not computed again."""

    def __init__(self, work: Folder, step: Pass, resuming: bool, write_maps: bool = True) -> None:
        self.work, self._resuming = work, resuming
        # A pass may run for its summary and later for its maps, and the first must not stand for the second.
        self._records = f"{RECORDS}/{step.fingerprint()}{'' if write_maps else '-summary'}"
        self._chunks = step.grid.block_shape
        self._variables = step.maps if write_maps else {}

    def check(self) -> None:
        # Else a worker without the shared storage would quietly fill a folder of its own.
        if self.work.stamp(BEGUN) is None:
            raise OutputError(
                f"The work folder {self.work} cannot be seen from {socket.gethostname()}. "
                "Put the output on storage that every worker shares."
            )

    def stamps(self, chunks: Chunks) -> Any:
        return dict(array.stamp(index) for array, index in chunks)

    def recall(self, block: Block, stamps: Any) -> Summary | None:
        record = unseal_json(self.work.read(self._record(block))) if self._resuming else None
        if record is None or record["read"] != stamps:
            return None
        for key, checksum in record["wrote"].items():  # a power cut can keep a record and lose its chunk
            data = self.work.read(key) or b""
            if data[-4:].hex() != checksum or not is_sealed(data):
                return None
        return record["summary"]

    def keep(self, block: Block, stamps: Any, maps: Maps, summary: Summary) -> None:
        wrote = dict(
            write_chunk(self.work, name, block.index, self._chunks, maps[name], variable)
            for name, variable in self._variables.items()
        )
        self.work.write(self._record(block), seal_json({"read": stamps, "wrote": wrote, "summary": summary}))

    def _record(self, block: Block) -> str:
        return f"{self._records}/{'.'.join(map(str, block.index)) or 0}"
