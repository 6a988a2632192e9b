"""Residuals in σ."""

from typing import Any

import numpy as np


def deviation(counts: Any, model: Any) -> Any:
    """The signed root of the Poisson deviance, which is near normal at a few counts too."""
    from scipy.special import kl_div

    return np.sign(counts - model) * np.sqrt(2 * np.maximum(kl_div(counts, model), 0))
