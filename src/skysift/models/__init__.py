"""The components of a model, which add up to the expected counts."""

from skysift.models.component import Parameter
from skysift.models.linear import Constant, Template
from skysift.models.patch import Patch
from skysift.models.point import PointSource
from skysift.models.profiles import BetaModel, Gaussian, Sersic
from skysift.models.rendering import Component

__all__ = [
    "BetaModel",
    "Component",
    "Constant",
    "Gaussian",
    "Parameter",
    "Patch",
    "PointSource",
    "Sersic",
    "Template",
]
