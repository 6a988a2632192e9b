"""Components that have a place on an image, and so can be found in the data."""

from abc import abstractmethod
from dataclasses import dataclass

from skysift.models.component import Values
from skysift.models.rendering import Component


@dataclass(frozen=True)
class Blob:
    """A rough measurement of a source."""

    x: float
    y: float
    q: float
    pa: float
    radius: float  # the major axis that holds half the light
    concentration: float  # the one that holds 80%, over the one that holds 20%
    flux: float


class Located(Component):
    on_image = True

    @abstractmethod
    def guess(self, blob: Blob) -> dict[str, float]:
        """Starting values that look like the blob."""

    def _allowed(self, values: Values) -> dict[str, float]:
        """Guesses within their bounds, or the user's own values."""
        return {key: self.given.get(key, self.settings[key].clip(value)) for key, value in values.items()}
