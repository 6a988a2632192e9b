"""Fit components to counts by maximum likelihood, block by block."""

from skysift.analysis.fitting.api import fit, fit_command
from skysift.analysis.fitting.result import FitResult

__all__ = ["FitResult", "fit", "fit_command"]
