"""Time AstroPhot's Levenberg-Marquardt on counts in a .npy file, leaving out its search for a start."""

import json
import sys

import astrophot
import numpy as np
from timing import best

counts, state = np.load(sys.argv[1]).astype(float), {}


def start():
    target = astrophot.TargetImage(data=counts, pixelscale=1.0)
    state["model"] = astrophot.Model(model_type="sersic galaxy model", target=target)
    state["model"].initialize()


def fit():
    state["fit"] = astrophot.fit.LM(state["model"], likelihood="poisson", verbose=0).fit()


cost = best(fit, int(sys.argv[2]), start)
history = state["fit"].loss_history
print(
    json.dumps({"wall": cost.wall, "cpu": cost.cpu, "reduced_nll": min(history), "iterations": len(history)})
)
