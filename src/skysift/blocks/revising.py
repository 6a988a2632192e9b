"""While a workflow runs a step, its job makes the next version of a product, from the last where it can."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import xarray as xr

from skysift.blocks.drivers import STAGES, Driver, Forecast, StoredDriver
from skysift.blocks.stored import BEGUN, Lineage
from skysift.schema import LEADING
from skysift.store.checksum import digest, is_sealed
from skysift.store.coords import coords_digest
from skysift.store.folder import Folder
from skysift.store.manifest import MANIFEST, ROOT
from skysift.store.verifying import audit
from skysift.store.versions import Shelf

_MOST_NAMED = 5
_active: "ContextVar[Revision | None]" = ContextVar("revision", default=None)


class Revision:
    """One step's visit to its product. `on_work` is called before anything is computed."""

    def __init__(self, shelf: Shelf, dry: bool, on_work: Callable[[], None]) -> None:
        self.shelf, self.dry, self._on_work = shelf, dry, on_work
        self.previous = shelf.newest()
        self.untouched = self.previous is not None and shelf.is_untouched(self.previous)
        self.sound = self.untouched or (self.previous is not None and _is_sound(self.previous.folder))
        self.facts: dict[str, Any] = {}
        self.reasons: list[str] = []
        self.draft: Folder | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def is_needed(
        self, algorithm: str, options: Mapping[str, Any], inputs: Mapping[str, str], rest: str
    ) -> bool:
        """Whether a version made from these would differ from the last. `rest` hashes all else."""
        recipe = digest(algorithm, options, inputs, rest)
        self.facts = {"algorithm": algorithm, "options": options, "inputs": inputs, "recipe": recipe}
        if self.previous is None:
            self.reasons = ["there is no version yet"]
            return True
        old = self.previous.facts
        self.reasons = _differences(old, self.facts) if old and old["recipe"] != recipe else []
        if not (old and self.sound):
            self.reasons.append("the last version was damaged or edited")
        return bool(self.reasons)

    def begin(self) -> Folder:
        """The folder to fill."""
        self._on_work()
        self.draft = self.shelf.draft(self.facts["recipe"])
        return self.draft

    def driver(self, title: str, coords: xr.Dataset) -> Driver:
        settings = self.facts["algorithm"], self.facts["options"]
        sky = coords.drop_dims(LEADING, errors="ignore")
        planes = coords.drop_vars(list(sky.variables))
        lineage = Lineage(
            digest(settings, coords_digest(sky)),
            coords_digest(planes),
            self.previous.folder if self.previous else None,
            self.sound,
        )
        return (
            Forecast(title, lineage) if self.dry else StoredDriver(title, self.draft or self.begin(), lineage)
        )


def active() -> Revision | None:
    return _active.get()


def _is_sound(version: Folder) -> bool:
    """Read a whole store, since something has touched it."""
    if version.stamp(MANIFEST) is None or (found := audit(version)).faults or found.edited:
        return False
    staged = (key for key, _ in (version / STAGES).files() if not key.endswith((ROOT, BEGUN)))
    return all(is_sealed((version / STAGES).read(key) or b"") for key in staged)


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, now = old["inputs"], new["inputs"]
    options = {**old["options"], **new["options"]}
    groups = {
        "options changed": [name for name in options if old["options"].get(name) != new["options"].get(name)],
        "new input": [name for name in now if name not in before],
        "input changed": [name for name in now if before.get(name, now[name]) != now[name]],
        "input removed": [name for name in before if name not in now],
    }
    reasons = ["the algorithm changed"] if old["algorithm"] != new["algorithm"] else []
    for what, names in groups.items():
        if names:
            more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            reasons.append(f"{what}: {', '.join(names[:_MOST_NAMED])}{more}")
    return reasons or ["the input's coordinates or attributes changed"]
