"""The report beside its scan, and the demo of a new installation. SKYSIFT_BENCH_SHAPE sets the cube."""

import os

from timing import SKYSIFT, command, removing, run, scratch, table

SHAPE = os.environ.get("SKYSIFT_BENCH_SHAPE", "30,1800,3600")


def report():
    row = table(f"Report of a {SHAPE} cube", "command", "seconds", "× scan", "peak MB", "page MB")
    with scratch() as folder:
        cube, maps, sources, page = (folder / name for name in ("c.zarr", "m.zarr", "s.ecsv", "r.html"))
        command(SKYSIFT, "simulate", "--shape", SHAPE, "-o", cube, repeats=1)
        command(SKYSIFT, "detect", cube, "--radius", "2px", "-o", sources, repeats=1)
        scan = command(SKYSIFT, "scan", cube, "-o", maps, before=removing(maps))
        row("scan", f"{scan.wall:.2f}", 1, f"{scan.megabytes:.0f}", "")
        cases = {"the scan": ([maps], 2), "scan, sources and cube": ([maps, sources, cube], 1)}
        for name, (stores, repeats) in cases.items():
            cost = command(SKYSIFT, "report", *stores, "-o", page, "--overwrite", repeats=repeats)
            figures = f"{cost.wall:.2f}", f"{cost.wall / scan.wall:.1f}", f"{cost.megabytes:.0f}"
            row(f"report of {name}", *figures, f"{page.stat().st_size / 1e6:.1f}")


def demo():
    row = table("Demo", "kernels", "seconds", "peak MB")
    with scratch() as folder:
        caches = {"NUMBA_CACHE_DIR": str(folder / "kernels"), "MPLCONFIGDIR": str(folder / "fonts")}
        for name in ("to be compiled", "compiled"):
            cost = command(SKYSIFT, "demo", folder / name, repeats=1, **caches)
            row(name, f"{cost.wall:.1f}", f"{cost.megabytes:.0f}")


if __name__ == "__main__":
    run(report, demo)
