"""`dataset.skysift`: every analysis as a method of a cube, and what a result knows about itself."""

from typing import TYPE_CHECKING, Any

import xarray as xr

import skysift

if TYPE_CHECKING:
    pass


@xr.register_dataset_accessor("skysift")
class Accessor:
    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    def scan(self, **options: Any) -> xr.Dataset:
        """Test each pixel's counts against the model. See `skysift.scan`."""
        return skysift.scan(self._dataset, **options)

    def distribution(self, *args: Any, **options: Any) -> Any:
        """The cube as a distribution over its dimensions. See `skysift.Distribution.from_cube`."""
        return skysift.Distribution.from_cube(self._dataset, *args, **options)

    def moments(self, **options: Any) -> xr.Dataset:
        """Several moment maps in one pass. See `skysift.moments`."""
        return skysift.moments(self._dataset, **options)

    def summary(self) -> dict[str, Any]:
        """The totals of a result. Those of a lazy one are computed now, from its cube."""
        from skysift.blocks.summaries import summary_of

        return summary_of(self._dataset)
