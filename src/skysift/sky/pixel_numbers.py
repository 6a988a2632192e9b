"""The pixel numbers along one side of an image."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class HalfRange:
    """Like a range, but half a pixel further on: the middles of pixels that were joined in even numbers."""

    below: range

    @property
    def start(self) -> float:
        return self.below.start + 0.5

    @property
    def stop(self) -> float:
        return self.below.stop + 0.5

    @property
    def step(self) -> int:
        return self.below.step

    def __len__(self) -> int:
        return len(self.below)

    def __iter__(self) -> Iterator[float]:
        return (number + 0.5 for number in self.below)

    @overload
    def __getitem__(self, key: int) -> float: ...

    @overload
    def __getitem__(self, key: slice) -> "HalfRange": ...

    def __getitem__(self, key: int | slice) -> "float | HalfRange":
        return HalfRange(self.below[key]) if isinstance(key, slice) else self.below[key] + 0.5

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.arange(self.start, self.stop, self.step, dtype=dtype)


PixelNumbers = range | HalfRange
