"""Run a workflow for each tile of a survey, merge their tables, and run the steps that join them."""

import contextlib
import contextvars
import functools
import glob
import itertools
import math
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from skysift.engine import driver_lock
from skysift.engine.scheduling import active_client
from skysift.engine.versioning import NextVersion
from skysift.errors import DamageError
from skysift.formats.naming import natural_key
from skysift.store.folder import Folder, without_credentials
from skysift.store.locations import folder_at
from skysift.store.remote_folder import RemoteFolder
from skysift.store.single_file import claimed_file
from skysift.store.versions import is_product
from skysift.version import __version__
from skysift.workflow.calling import geometry_at, table_facts
from skysift.workflow.commands import TABLE
from skysift.workflow.definition import LOG, Workflow
from skysift.workflow.places import PLACEHOLDER, Tile
from skysift.workflow.sequence import Results, run_steps
from skysift.workflow.steps import Step
from skysift.workflow.updating import RunSettings, pending

AT_ONCE = 32  # tiles on a cluster, since one has too few blocks to keep it busy


def find_tiles(workflow: Workflow) -> list[Tile]:
    place, products, settings = workflow.place(), workflow.products(), workflow.settings
    matches: list[str] = []
    for pattern in workflow.tiles:
        found = _matches(os.path.expanduser(pattern).rstrip("/"), place.base)
        if not (found := [match for match in found if not folder_at(place.path(match)).holds(products)]):
            problem = f"{without_credentials(pattern)} matches nothing. Paths are relative to this file."
            raise settings.error("tiles", problem)
        matches += sorted(found, key=natural_key)
    # A tile's name must not depend on which others there are.
    folders = [_fixed_part(os.path.expanduser(pattern)).split("/")[:-1] for pattern in workflow.tiles]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))
    start = sum(len(names[0]) + 1 for names in shared)
    tiles = [Tile(match, _inner(match[start:])) for match in dict.fromkeys(matches)]
    owners: dict[str, Tile] = {}
    for tile in tiles:
        if (other := owners.setdefault(workflow.products(tile).path, tile)) is not tile:
            raise settings.error(
                "output", f"the tiles {other.name} and {tile.name} would share a folder. Use {{tile}} in it."
            )
    return tiles


def removed_tiles(workflow: Workflow, tiles: list[Tile]) -> list[str]:
    """The folders that hold products of tiles which no longer match.

    They are not deleted, since a tile also seems gone while its disk is not mounted.
    """
    present = {folder_at(workflow.products(tile).path).path for tile in tiles}
    form = re.escape(workflow.products(Tile("*", "*")).path).replace(r"\*", ".+")
    # With a placeholder, the output may lie among the user's own folders, which are not searched to the end.
    deepest = max(path.count("/") for path in present) if PLACEHOLDER.search(workflow.output) else math.inf

    def search(folder: Folder) -> Iterator[str]:
        if folder_at(folder.path).path in present or folder.path.count("/") > deepest or is_product(folder):
            return
        inside = [folder / name for name in folder.names() if name != LOG and not name.startswith(".")]
        if re.fullmatch(form, folder.path) and any(map(is_product, inside)):
            yield str(folder)
        else:
            for child in inside:
                with contextlib.suppress(OSError):  # a folder that cannot be listed must not fail the run
                    yield from search(child)

    return list(search(workflow.products()))


def run_tiles(workflow: Workflow, tiles: list[Tile], run_settings: RunSettings) -> dict[str, Results]:
    if not run_settings.dry:
        run_settings.start_cluster()
    if run_settings.dry or active_client() is None:
        return {tile.name: run_steps(workflow, tile, run_settings) for tile in tiles}

    def run(tile: Tile) -> Results:
        with driver_lock.held():
            return run_steps(workflow, tile, run_settings)

    pool = ThreadPoolExecutor(AT_ONCE, "skysift-tile")
    try:
        futures = {tile.name: pool.submit(contextvars.copy_context().run, run, tile) for tile in tiles}
        return {name: future.result() for name, future in futures.items()}
    finally:  # after an interrupt, running tiles end with the cluster, and publish nothing without the claim
        pool.shutdown(wait=False, cancel_futures=True)


def join_tiles(workflow: Workflow, by_tile: Mapping[str, Results], run_settings: RunSettings) -> Results:
    """The products of the whole survey: merged tables, mosaics, and what is made from those."""
    results = _merge_tables(workflow, by_tile, run_settings)
    once = [step.name for step in workflow.steps if not step.per_tile]
    for step in (step for step in workflow.steps if not step.per_tile):
        inputs = [name for name in step.inputs if name in once]
        wanted = [(tile, name) for tile in by_tile for name in step.inputs if name not in once]
        lacking = [(tile, name) for tile, name in wanted if name not in by_tile[tile].inputs]
        if any("changed" in by_tile[tile].outcomes[name] for tile, name in lacking):
            results.outcomes[step.name] = pending(["the tiles' cubes"])
        elif wanted and len(lacking) == len(wanted):
            results.outcomes[step.name] = {"skipped": "every tile failed"}
        else:  # as in a merged table, a tile that failed is left out
            cubes = {
                f"{tile}/{name}": cube for tile, name in wanted if (cube := by_tile[tile].inputs.get(name))
            }
            results.inputs |= cubes
            results.run(step, [*inputs, *cubes], workflow, None, run_settings)
            if lacking:
                results.outcomes[step.name]["missing_tiles"] = list(dict(lacking))
    return results


def _merge_tables(workflow: Workflow, by_tile: Mapping[str, Results], run_settings: RunSettings) -> Results:
    """As in a run from scratch, a tile that failed is left out."""
    results = Results()
    for step in (step for step in workflow.steps if step.per_tile and step.command.makes == TABLE):
        done = {tile: own for tile, own in by_tile.items() if step.name in own.versions}
        if any(tile not in done and "changed" in own.outcomes[step.name] for tile, own in by_tile.items()):
            results.outcomes[step.name] = pending(["the tiles' tables"])
        elif not done:
            results.outcomes[step.name] = {"skipped": "every tile failed"}
        else:
            maker = functools.partial(_merge, step, done, [tile for tile in by_tile if tile not in done])
            results.attempt(step.name, workflow.products() / step.name, step.file, maker, run_settings)
    return results


def _merge(
    step: Step, done: Mapping[str, Results], missing: list[str], target: NextVersion
) -> dict[str, Any]:
    from skysift.formats.tables import source_files
    from skysift.sky.lengths import Length
    from skysift.workflow import source_lists

    contents = {tile: own.versions[step.name].facts["content"] for tile, own in done.items()}
    is_needed = target.is_needed(f"merge {__version__}", {"missing_tiles": missing}, contents, str(step.file))
    if not is_needed or (draft := target.begin()) is None:
        return {}
    tables = {}
    for tile, own in done.items():
        if (table := source_lists.load(folder := own.versions[step.name].folder)) is None:
            raise DamageError(f"{folder} is damaged. Delete it, and run the workflow again.")
        tables[tile] = table
    are_sources = all(map(source_lists.is_source_list, tables.values()))
    table = source_lists.merged(tables) if are_sources else source_lists.stacked(tables)
    table.meta["summary"]["missing_tiles"] = missing
    geometry = geometry_at(next(iter(done.values())).inputs[step.inputs[0]].path)
    size = Length(table.meta["within"] / 2, not geometry.on_sky) if are_sources else Length(2, True)
    with claimed_file((draft / str(step.file)).path, "sources", overwrite=False) as out:
        source_files.write(table, out, size, geometry)
    return table_facts(table, target)


def _matches(pattern: str, base: str) -> list[str]:
    """Files and folders alike."""
    if "://" not in pattern:
        return glob.glob(pattern, root_dir=base, recursive=True)
    return [url for url in RemoteFolder(pattern).matches() if not posixpath.basename(url).startswith(".")]


def _fixed_part(pattern: str) -> str:
    signs = [pattern.index(sign) for sign in "*?[" if sign in pattern]
    return pattern[: min(signs)] if signs else pattern.rstrip("/")


def _inner(name: str) -> str:
    """A relative path that stays inside the folder that it is put in."""
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))
