"""Text as an input of an analysis: it decides whether a result is up to date, though no block reads it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.schema import Region
from skysift.store.arrays import Array, Cache


class TextInput(Array):
    def __init__(self, text: str) -> None:
        self._values = np.array(text)
        self.dims, self.shape, self.dtype = (), (), self._values.dtype

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        return self._values

    def identity(self) -> str:
        return str(self._values)
