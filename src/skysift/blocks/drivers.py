"""How a plan runs its earlier passes: for their summaries, or for maps that later ones read."""

from collections import Counter
from typing import Any

from skysift.blocks import lazy, masks, progress
from skysift.blocks.arrays import DaskArray, MemoryArray
from skysift.blocks.passes import Pass, Summary
from skysift.blocks.scheduling import execute, run_length
from skysift.blocks.stored import BEGUN, Lineage, StoreSink, block_stamps, matching_record, record_key
from skysift.blocks.tasks import Sink
from skysift.store import layout, writing
from skysift.store.arrays import Array
from skysift.store.coords import to_json
from skysift.store.folder import Folder
from skysift.store.manifest import PRIVATE, RECORDS, ROOT
from skysift.store.reading import StoredArray

STAGES = f"{PRIVATE}/stages"


class Driver:
    """Keeps nothing on disk."""

    def __init__(self, title: str) -> None:
        self.title = title

    def __call__(self, step: Pass) -> Summary:
        """Run a pass now, for its merged summary."""
        return execute(step, Sink(), self.title)

    def stage(self, step: Pass) -> dict[str, Array]:
        """The maps of a pass, for later passes to read."""
        maps, _ = lazy.maps_of(step, self.title)
        for name, variable in maps.items():
            if variable.chunks is not None and variable.dtype == bool:  # small, and costly to make again
                maps[name] = masks.kept(variable, step.grid, self.title)
        return {name: MemoryArray(v) if v.chunks is None else DaskArray(v) for name, v in maps.items()}


class _Recording(Driver):
    """Names the records of each pass, and the folders of staged maps."""

    def __init__(self, title: str) -> None:
        super().__init__(title)
        self._seen: Counter[str] = Counter()

    def _records(self, step: Pass, write_maps: bool) -> str:
        # A pass may run for its summary and later for its maps, or again on staged input of another round.
        name = step.fingerprint() + ("" if write_maps else "-summary")
        self._seen[name] += 1
        return name if self._seen[name] == 1 else f"{name}-{self._seen[name]}"

    def _next_stage(self) -> str:
        self._seen[STAGES] += 1
        return f"{STAGES}/{self._seen[STAGES]}"


class StoredDriver(_Recording):
    """Keeps records and staged maps in a work folder, so that a run resumes, and the next reuses them."""

    def __init__(self, title: str, work: Folder, lineage: Lineage | None = None) -> None:
        super().__init__(title)
        self._work, self._lineage = work, lineage
        self._resuming = work.stamp(BEGUN) is not None or work.stamp(ROOT) is not None
        work.write(BEGUN, b"")

    def __call__(self, step: Pass) -> Summary:
        return self._run(step, self._work, False, self._lineage)

    def write(self, step: Pass) -> Summary:
        return self._run(step, self._work, True, self._lineage)

    def stage(self, step: Pass) -> dict[str, Array]:
        folder = self._work / (key := self._next_stage())
        folder.write(BEGUN, b"")
        self._run(step, folder, True, self._lineage and self._lineage.within(key))
        for name, described in _described(step).items():
            folder.write(f"{name}/{ROOT}", to_json(described))
        return _staged(step, folder)

    def _run(self, step: Pass, folder: Folder, write_maps: bool, lineage: Lineage | None) -> Summary:
        sink = StoreSink(folder, step, self._records(step, write_maps), self._resuming, write_maps, lineage)
        return execute(step, sink, self.title)


class Foreseen(Exception):
    """Ends a dry run of a step, which has no result to return."""


class Unforeseeable(Foreseen):
    """A dry run has reached a pass whose result it needs, and must not compute."""


class Forecast(_Recording):
    """Computes and writes nothing, but reports the blocks that a run would compute as its progress."""

    def __init__(self, title: str, lineage: Lineage) -> None:
        super().__init__(title)
        self._lineage = lineage

    def __call__(self, step: Pass) -> Summary:
        if (total := self._count(step, False, self._lineage)) is None:
            raise Unforeseeable
        return total

    def write(self, step: Pass) -> None:
        self._count(step, True, self._lineage)

    def stage(self, step: Pass) -> dict[str, Array]:
        lineage = self._lineage.within(self._next_stage())
        if self._count(step, True, lineage) is None or lineage.previous is None:
            raise Unforeseeable
        return _staged(step, lineage.previous)

    def _count(self, step: Pass, write_maps: bool, lineage: Lineage) -> Summary | None:
        """The merged summary, if every block would be reused."""
        records = f"{RECORDS}/{self._records(step, write_maps)}"
        state = progress.Progress(self.title, len(step.grid))
        total: Summary = {}
        for run in step.grid.runs(run_length(step.grid, step.nanoseconds)) if lineage.previous else ():
            part: Summary = {}  # merged as a run does, since a later pass may depend on the last bit
            for block in map(step.grid.block, run):
                assert lineage.previous is not None
                stamps = block_stamps(step, block, list(dict.fromkeys(step.touches(block))), lineage)
                if record := matching_record(
                    lineage.previous, record_key(records, block), stamps, lineage.sound
                ):
                    part = step.merge(part, record["summary"])
                    state.reused += 1
            total = step.merge(total, part) if part else total
        state.computed = state.total - state.reused
        progress.report(state)
        return None if state.computed else total


def _described(step: Pass) -> dict[str, dict[str, Any]]:
    return {
        name: writing.describe_variable(variable, step.grid.sizes, step.grid.block_shape, {})
        for name, variable in step.maps.items()
    }


def _staged(step: Pass, folder: Folder) -> dict[str, Array]:
    return {
        name: StoredArray(folder, name, layout.parse(described), True, None, lasting=True)
        for name, described in _described(step).items()
    }
