"""`dataset.skysift`: every analysis as a method of a cube, and what a result knows about itself."""

from typing import TYPE_CHECKING, Any

import xarray as xr

import skysift

if TYPE_CHECKING:
    from astropy.coordinates import SkyCoord
    from astropy.table import Table
    from astropy.wcs import WCS


@xr.register_dataset_accessor("skysift")
class Accessor:
    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    def scan(self, **options: Any) -> xr.Dataset:
        """Test each pixel's counts against the model. See `skysift.scan`."""
        return skysift.scan(self._dataset, **options)

    def multiscale(self, **options: Any) -> xr.Dataset:
        """Find structure at every scale. See `skysift.multiscale`."""
        return skysift.multiscale(self._dataset, **options)

    def ts_map(self, psf: Any, **options: Any) -> xr.Dataset:
        """Fit a point source at every pixel. See `skysift.ts_map`."""
        return skysift.ts_map(self._dataset, psf, **options)

    def detect(self, **options: Any) -> "Table":
        """List the sources that the model lacks. See `skysift.detect`."""
        return skysift.detect(self._dataset, **options)

    def background(self, **options: Any) -> xr.Dataset:
        """Estimate a model from the counts. See `skysift.background`."""
        return skysift.background(self._dataset, **options)

    def fit(self, *args: Any, **options: Any) -> Any:
        """Fit components to the counts. See `skysift.fit`."""
        return skysift.fit(self._dataset, *args, **options)

    def distribution(self, *args: Any, **options: Any) -> Any:
        """The cube as a distribution over its dimensions. See `skysift.Distribution.from_cube`."""
        return skysift.Distribution.from_cube(self._dataset, *args, **options)

    def moments(self, **options: Any) -> xr.Dataset:
        """Several moment maps in one pass. See `skysift.moments`."""
        return skysift.moments(self._dataset, **options)

    def plot(self, *args: Any, **options: Any) -> Any:
        """Draw a cube or a result on the sky. See `skysift.report.plotting.plot`."""
        from skysift.report.plotting import plot

        return plot(self._dataset, *args, **options)

    def summary(self) -> dict[str, Any]:
        """The totals of a result. Those of a lazy one are computed now, from its cube."""
        from skysift.blocks.summaries import summary_of

        return summary_of(self._dataset)

    def to_fits(self, output: Any, **options: Any) -> dict[str, Any]:
        """Write the maps as FITS. See `skysift.to_fits`."""
        return skysift.to_fits(self._dataset, output, **options)

    @property
    def wcs(self) -> "WCS":
        """A new astropy WCS of the last two axes, as they are after any selection."""
        from skysift.sky.geometry import image_of

        return image_of(self._dataset).wcs()

    def sky_coords(self) -> "SkyCoord":
        """The centre of every pixel, shaped (y, x) or (cell,). NaN off the sky."""
        from skysift.sky.geometry import sky_of

        return sky_of(self._dataset).sky_coords()

    def cutout(self, position: "SkyCoord", size: Any) -> xr.Dataset:
        """A box of `size`, an angle or (height, width), around a position. On HEALPix, a disc that wide."""
        from skysift.sky.cutouts import cutout

        return cutout(self._dataset, position, size)
