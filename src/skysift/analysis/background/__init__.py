"""A model from the data: a template, scaled to the counts around each pixel or in the other epochs."""

from skysift.analysis.background.command import background

__all__ = ["background"]
