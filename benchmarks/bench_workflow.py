"""What a workflow's `scan` costs when nothing has changed, and when 1% of the chunks have.

Runs are timed inside one process, so start-up is left out. SKYSIFT_BENCH_SHAPE sets the cube's shape.
"""

import itertools
import math
import os

import zarr
from timing import best, run, scratch, table

import skysift
from skysift.store.locations import folder_at
from skysift.store.versions import discard

SHAPE = os.environ.get("SKYSIFT_BENCH_SHAPE", "160,1800,3600")
KEEP = 2


def reprocessing():
    with scratch() as folder:
        voxels = skysift.simulate(SHAPE, output=folder / "cube.zarr").counts.size
        (file := folder / "workflow.yaml").write_text(
            f"cube: cube.zarr\noutput: products\nkeep: {KEEP}\nsteps:\n  - {{name: pixels, run: scan}}\n"
        )
        counts = zarr.open_array(folder / "cube.zarr/counts", mode="r+")
        sides = zip(counts.shape, counts.chunks, strict=True)
        corners = list(itertools.product(*(range(0, size, step) for size, step in sides)))
        steps = []

        def update():
            summary = skysift.run_workflow(file)
            assert "error" not in summary, summary["error"]
            steps.append(summary["steps"]["pixels"])

        def change():
            for corner in corners[::100]:
                counts[corner] += 1

        def remove():
            discard(folder_at(folder / "products"))

        skysift.scan(skysift.simulate((64, 64)).compute())  # loads the kernels
        columns = ("run", "blocks computed", "wall s", "CPU s", "share of a full run", "target")
        row = table(f"scan of {voxels:.3g} voxels, in {len(corners):,} chunks", *columns)

        def report(name, cost, target):
            share = f"{cost.wall / full.wall:.1%}"
            row(name, steps[-1]["computed"], f"{cost.wall:.3f}", f"{cost.cpu:.3f}", share, target)

        full = best(update, 2, remove)
        report("full", full, "")
        report("unchanged", best(update, 5), "under 3%")
        for _ in range(KEEP - 1):  # so that each timed run also prunes a version, as it does in service
            change()
            update()
        report(f"{math.ceil(len(corners) / 100)} chunks changed", best(update, 3, change), "under 8%")
        remove()


if __name__ == "__main__":
    run(reprocessing)
