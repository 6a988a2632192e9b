"""Any non-negative array as a distribution over its named dimensions."""

from skysift.analysis.distribution.methods import Distribution

__all__ = ["Distribution"]
