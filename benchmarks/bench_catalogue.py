"""How good `detect --psf` is on skies drawn with NumPy: python benchmarks/bench_catalogue.py [PART]..."""

import sys
from pathlib import Path

import numpy as np
from timing import run, table

import skysift

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from crowds import KING, against_truth, cluster, crowded_field, draws, king

DRAWS = 100


def pairs():
    row = table(
        "Pairs on 0.1 counts a pixel", "counts", "pixels apart", "both found", "mean fluxes", "extended"
    )
    for first, second, apart in ((300, 300, 6), (1000, 100, 10), (3000, 100, 12)):
        light = first * king((80, 80), 34.3, 40.2) + second * king((80, 80), 34.3 + apart, 40.2)
        found = skysift.detect(draws(light, DRAWS, seed=11), psf=KING)
        sides = [found[abs(found["x"] - x) < apart / 2] for x in (34.3, 34.3 + apart)]
        both = len(np.intersect1d(*(side["epoch"] for side in sides))) / DRAWS
        fluxes = " + ".join(f"{side['flux'].mean():.1f}" for side in sides)
        row(f"{first} + {second}", apart, f"{both:.0%}", fluxes, (found["extent"] > 0).sum())


def clusters():
    row = table("Gaussian clusters", "counts", "σ", "rows a draw", "mean flux", "mean extent")
    for counts, sigma in ((300, 4), (1000, 6), (3000, 15)):
        found = skysift.detect(draws(counts * cluster((160, 160), 80, 80, sigma), 20, seed=12), psf=KING)
        row(counts, sigma, len(found) / 20, f"{found['flux'].mean():.0f}", f"{found['extent'].mean():.2f}")


def crowds():
    figures = []
    for seed in range(20, 26):
        cube, truth = crowded_field(384, 170, seed)
        figures.append(against_truth(skysift.detect(cube, psf=KING), truth))
    row = table("The mean of six crowded fields", *figures[0])
    row(*(f"{np.mean([own[name] for own in figures]):.3f}" for name in figures[0]))


def blank_skies():
    row = table("Blank skies", "PSF", "counts a pixel", "min_ts", "rows", "expected_false")
    for psf, level in ((KING, 0.1), ("gaussian:1px", 0.1), ("gaussian:1.5px", 0.002), ("gaussian:2px", 5.0)):
        cube = draws(np.zeros((1024, 1024)), 1, 13, level)
        for min_ts in (12, 16):
            found = skysift.detect(cube, psf=psf, min_ts=min_ts)
            row(psf, level, min_ts, len(found), f"{found.meta['summary']['expected_false']:.1f}")


if __name__ == "__main__":
    run(pairs, clusters, crowds, blank_skies)
