"""The topology of an image, for passes that read beyond a block."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Edges:
    """What lies beyond an image's edges."""

    wraps: bool = False  # x goes once around the sphere
    bottom: int | None = None  # if a pole is there: 0 where it lies on the edge, 1 where on the row's centre
    top: int | None = None
