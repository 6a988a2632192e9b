"""How a plan runs its earlier passes: for their summaries, or for maps that later ones read."""

from skysift.blocks import lazy
from skysift.blocks.arrays import DaskArray, MemoryArray
from skysift.blocks.passes import Pass, Summary
from skysift.blocks.scheduling import execute
from skysift.blocks.stored import BEGUN, StoreSink
from skysift.blocks.tasks import Sink
from skysift.store import layout, writing
from skysift.store.arrays import Array
from skysift.store.coords import to_json
from skysift.store.folder import Folder
from skysift.store.manifest import PRIVATE, ROOT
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
        for variable in maps.values():
            if variable.chunks is not None and variable.dtype == bool:  # small, and costly to make again
                variable.data = variable.data.persist()
        return {name: MemoryArray(v) if v.chunks is None else DaskArray(v) for name, v in maps.items()}


class StoredDriver(Driver):
    """Keeps records and staged maps in a work folder, so that a run resumes."""

    def __init__(self, title: str, work: Folder) -> None:
        super().__init__(title)
        self._work, self._stages = work, 0
        self._resuming = work.stamp(BEGUN) is not None or work.stamp(ROOT) is not None
        work.write(BEGUN, b"")

    def __call__(self, step: Pass) -> Summary:
        return execute(step, StoreSink(self._work, step, self._resuming, write_maps=False), self.title)

    def write(self, step: Pass, folder: Folder | None = None) -> Summary:
        return execute(step, StoreSink(folder or self._work, step, self._resuming), self.title)

    def stage(self, step: Pass) -> dict[str, Array]:
        self._stages += 1
        folder = self._work / f"{STAGES}/{self._stages}"
        folder.write(BEGUN, b"")
        self.write(step, folder)
        arrays: dict[str, Array] = {}
        for name, variable in step.maps.items():
            described = writing.describe_variable(variable, step.grid.sizes, step.grid.block_shape, {})
            folder.write(f"{name}/{ROOT}", to_json(described))
            arrays[name] = StoredArray(folder, name, layout.parse(described), True, None)
        return arrays
