"""Call a step's command, so that it fills the next version of its product."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from skysift.blocks.drivers import Unforeseeable
from skysift.blocks.revising import Revision
from skysift.blocks.source import Source
from skysift.blocks.summaries import summary_of
from skysift.errors import InputError
from skysift.formats.naming import expand
from skysift.pipeline.places import Place, paths_in
from skysift.pipeline.steps import Step
from skysift.store.checksum import digest
from skysift.store.coords import coords_digest, json_attrs
from skysift.store.folder import Folder, without_credentials
from skysift.store.locations import folder_at
from skysift.store.manifest import PRIVATE
from skysift.store.publishing import Destination
from skysift.version import __version__


@dataclass(frozen=True)
class Input:
    """The cube, or an earlier step's product."""

    path: str
    content: str | None = None  # a hash of a table
    product: str | None = None  # the folder of all its versions, by which a report should name a store

    def state(self) -> str:
        """Text that changes with its values, but not from one version to a next that has the same."""
        if self.content is not None:
            return self.content
        source = Source.of(self.path)
        attrs = {key: value for key, value in source.attrs.items() if key != "skysift_input"}
        arrays = {name: array.identity() for name, array in source.arrays.items()}
        return digest(arrays, coords_digest(source.coords), json_attrs(attrs))


def make(step: Step, place: Place, inputs: Mapping[str, Input], revision: Revision) -> dict[str, Any]:
    declared = step.declared
    options = {key: place.option(declared[key], value) for key, value in step.options.items()}
    paths = [given.path for given in inputs.values()]
    named = [given.product or given.path for given in inputs.values()]
    arguments = [named] if step.command.reads == "products" else paths

    def states() -> dict[str, str]:
        texts = (text for key, value in options.items() for text in paths_in(declared[key], value))
        files = [folder_at(src.path) for text in texts for src in expand(text)]
        stamps = {str(file): str(file.own_stamp()) for file in files}
        return stamps | {name: given.state() for name, given in inputs.items()}

    if step.run == "ingest":  # which would open and unpack every file, only to learn that none has changed
        from skysift.formats.ingest import VERSION

        files = digest(VERSION, options, list(states().items()))
        if revision.previous and revision.sound and revision.previous.facts.get("files") == files:
            return {}
        return {"summary": summary_of(_store(step, arguments, options, revision)), "files": files}
    if step.file is None:
        return {"summary": summary_of(_store(step, arguments, options, revision))}
    Destination(revision.shelf.folder, map(folder_at, paths))  # which refuses an overlap
    shown = {key: without_credentials(str(declared[key].parse(value))) for key, value in options.items()}
    if not revision.is_needed(f"{step.run} {__version__}", shown, before := states(), step.file):
        return {}
    if revision.dry:
        if step.run != "detect":
            raise Unforeseeable
        return {"summary": summary_of(step.function(*arguments, **options))}
    output = (empty_draft(revision) / step.file).path
    result = step.function(*arguments, **options, output=output, overwrite=False)
    if changed := [name for name, state in states().items() if before.get(name) != state]:
        raise InputError(f"{changed[0]} changed while it was being read. Run the workflow again.")
    if step.run != "detect":
        # Where the file was made is of no use once it has been published.
        return {"summary": {key: value for key, value in summary_of(result).items() if value != output}}
    from skysift.pipeline.source_lists import annotated  # a workflow of maps needs no astropy

    return table_facts(annotated(result, geometry_at(paths[0])), revision)


def empty_draft(revision: Revision) -> Folder:
    """The draft of a product that is one file, with only the records that a killed run left."""
    draft = revision.begin()
    for name in draft.names():
        if name != PRIVATE:
            (draft / name).clear()
            draft.remove(name)
    return draft


def table_facts(table: Any, revision: Revision) -> dict[str, Any]:
    """Keep a source table's private copy, and compare it with the last."""
    from skysift.pipeline import source_lists

    assert revision.draft is not None
    previous = revision.previous.folder if revision.previous else None
    return {
        "summary": table.meta["summary"],
        "content": digest(source_lists.save(revision.draft, table)),
        "changes": source_lists.track_changes(previous, revision.draft, table),
    }


def geometry_at(path: str) -> Any:
    from skysift.sky.scales import map_geometry

    source = Source.of(path)
    return map_geometry(source.label, source.coords, source.arrays["counts"].sizes)


def _store(step: Step, arguments: list[Any], options: dict[str, Any], revision: Revision) -> Any:
    """The job writes to the revision's draft. Its `output` only says where files may be unpacked."""
    if not revision.dry:
        return step.function(*arguments, **options, output=(revision.shelf.area / "output").path)
    with tempfile.TemporaryDirectory(prefix="skysift-") as folder:
        return step.function(*arguments, **options, output=os.path.join(folder, "output"))
