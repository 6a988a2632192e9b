"""Time gammapy's compiled Cash sum on the counts and model in a .npz file."""

import json
import sys

import numpy as np
from gammapy.stats.fit_statistics_cython import cash_sum_cython
from timing import best

with np.load(sys.argv[1]) as arrays:
    counts, model = (arrays[name].astype(float).ravel() for name in ("counts", "model"))
cost = best(lambda: cash_sum_cython(counts, model), 7)
print(json.dumps({"wall": cost.wall, "nll": cash_sum_cython(counts, model) / 2}))
