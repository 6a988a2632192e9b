"""Bring one product up to date: make its next version if the last will not do, publish it, and prune."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from skysift.blocks import progress
from skysift.blocks.drivers import Foreseen, Unforeseeable
from skysift.blocks.revising import Revision
from skysift.store.folder import Folder
from skysift.store.versions import Shelf, Version

Outcome = dict[str, Any]  # what the summary and the run log say of a step
Make = Callable[[Revision], dict[str, Any]]
"""Fills the revision's draft if it is needed, and returns the facts to keep, with the `summary`."""


@dataclass(frozen=True)
class Terms:
    """What all steps of a run share."""

    keep: int
    dry: bool
    start_cluster: Callable[[], None]
    confirm_claim: Callable[[], None]


def update(folder: Folder, file: str | None, make: Make, terms: Terms) -> tuple[Outcome, Version | None]:
    """A dry run gives no version for a product that would change."""
    shelf = Shelf(folder)
    shelf.check()
    if not terms.dry:
        shelf.begin()
    revision = Revision(shelf, terms.dry, terms.start_cluster)
    passes: dict[int, progress.Progress] = {}
    made, is_partial = {}, False
    try:
        with revision.active(), progress.watching(lambda state: passes.update({id(state): state})):
            made = make(revision)
    except Foreseen as end:
        is_partial = isinstance(end, Unforeseeable)
    computed, reused = (
        sum(getattr(state, key) for state in passes.values()) for key in ("computed", "reused")
    )
    if not revision.reasons:
        assert revision.previous is not None
        version = revision.previous
        computed, reused = 0, version.facts["blocks"]
    elif terms.dry:
        counts = (
            {"computed": None, "reused": None} if is_partial else {"computed": computed, "reused": reused}
        )
        return {"path": None, **counts, "changed": True, "reasons": revision.reasons, "summary": None}, None
    else:
        assert revision.draft is not None
        computed += not passes  # a product without blocks counts as one
        terms.confirm_claim()
        facts = {**revision.facts, **made, "blocks": computed + reused}
        version = shelf.publish(revision.draft, facts, sync=terms.keep == 1)
    if not terms.dry:
        terms.confirm_claim()
        with contextlib.suppress(FileNotFoundError):  # the user may be deleting old versions too
            if shelf.prune(terms.keep) or revision.reasons or not revision.untouched:
                shelf.vouch(version)
    outcome = {
        "path": str(version.folder / file if file else version.folder),
        "computed": computed,
        "reused": reused,
        "changed": bool(revision.reasons),
        "reasons": revision.reasons,
        "summary": version.facts["summary"],
    }
    if "changes" in version.facts:
        outcome |= made.get("changes", {"appeared": [], "went": []})
    return outcome, version


def pending(names: list[str]) -> Outcome:
    """In a dry run, a step that reads others that would change."""
    reason = f"it reads {', '.join(names)}, and is redone wherever that comes out changed"
    return {
        "path": None,
        "computed": None,
        "reused": None,
        "changed": True,
        "reasons": [reason],
        "summary": None,
    }
