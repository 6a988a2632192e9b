"""The two image axes of a FITS header, as a geometry."""

import re
import warnings

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

from skysift.errors import InputError
from skysift.formats.fits.hdus import Hdu
from skysift.sky.image import ImageGeometry, move_reference, undo_rounding
from skysift.sky.physical import Physical, PhysicalAxis

_LONGITUDE = re.compile(r"RA(-|$)|.LON|..LN", re.IGNORECASE)
_LATITUDE = re.compile(r"DEC(-|$)|.LAT|..LT", re.IGNORECASE)
_OF_ONE_AXIS = re.compile(r"(CTYPE|CUNIT|CRVAL|CRPIX|CDELT|CROTA)(\d)()|(PV|PS)(\d)(_\d+)")
_OF_TWO_AXES = re.compile(r"(PC|CD)0*(\d)(?:_|00)0*(\d)")
_OF_THE_SKY = re.compile(
    r"LONPOLE|LATPOLE|PROJP\d|RADESYS|RADECSYS|EQUINOX|EPOCH|(A|B|AP|BP)_(ORDER|\d+_\d+)"
)
# Those of FITS WCS paper IV, and Hubble's detector-to-image tables in their new and old form.
_DISTORTION = re.compile(r"(CPDIS|CQDIS|D2IMDIS)\d|AXISCORR")


def sky_axes(hdu: Hdu) -> tuple[int, int] | None:
    """The FITS numbers of an image's two celestial axes, if it has them."""
    types = {i: str(hdu.get(f"CTYPE{i}", default="")) for i in range(1, len(hdu.shape or ()) + 1)}
    on_sky = [i for i, ctype in types.items() if _LONGITUDE.match(ctype) or _LATITUDE.match(ctype)]
    return (on_sky[0], on_sky[1]) if len(on_sky) == 2 else None


def unread_distortion(hdu: Hdu) -> str | None:
    """The keyword of a distortion that `image_geometry` leaves out, if the header has one."""
    if str(hdu.get("CTYPE1")).upper().endswith(("-TNX", "-ZPX")) and "WAT1_001" in hdu.header:
        return "WAT1_001"  # IRAF's polynomials
    return next((key for key in hdu.header if _DISTORTION.fullmatch(key)), None)


def image_geometry(hdu: Hdu, axes: tuple[int, int], shape: tuple[int, int]) -> ImageGeometry:
    """Other axes are left out before parsing: theirs are the keywords that pipelines get wrong."""
    new = {str(axes[0]): 1, str(axes[1]): 2}
    header = fits.Header()
    for key in dict.fromkeys(hdu.header):
        if match := _OF_ONE_AXIS.fullmatch(key):
            stem, axis, tail = match.groups()[:3] if match[1] else match.groups()[3:]
            name = f"{stem}{new[axis]}{tail}" if axis in new else None
        elif match := _OF_TWO_AXES.fullmatch(key):
            name = f"{match[1]}{new[match[2]]}_{new[match[3]]}" if {match[2], match[3]} <= set(new) else None
        else:
            name = key if _OF_THE_SKY.fullmatch(key) else None
        if name and hdu.get(key) is not None:
            header[name] = _value(hdu, key)
    if "CTYPE1" not in header or "CTYPE2" not in header:
        return ImageGeometry.of(None, shape)
    return ImageGeometry.of(_parse(hdu, header, shape), shape)


def physical_axes(hdu: Hdu, axes: tuple[int, int]) -> Physical | None:
    """By IRAF's LTV and LTM, or else the WCS lettered P. With neither they are the image's own, as in ds9.

    None if they are turned against the image.
    """
    x, y = axes
    if hdu.get(f"LTM{x}_{y}") or hdu.get(f"LTM{y}_{x}"):
        return None
    found = []
    for i in axes:
        if hdu.get(f"LTV{i}", f"LTM{i}_{i}") is None:
            step, pixel, value = (hdu.get(f"{key}{i}P", default=1) for key in ("CDELT", "CRPIX", "CRVAL"))
        else:  # image = LTM · physical + LTV
            scale, pixel, value = hdu.get(f"LTM{i}_{i}", default=1), hdu.get(f"LTV{i}", default=0), 0
            step = 1 / scale if isinstance(scale, int | float) and scale else None
        if not step or not all(isinstance(number, int | float) for number in (step, pixel, value)):
            return None
        found.append(PhysicalAxis(float(value + (1 - pixel) * step), float(step)))
    return found[0], found[1]


def _value(hdu: Hdu, key: str) -> str | float:
    """wcslib silently passes over a number in quotes, or a name in lower case."""
    text = str(hdu.get(key))
    if key.startswith("RADE") and "J2000" in text.upper():
        return "FK5"
    if key.startswith(("CTYPE", "RADE")):
        return text.upper()
    if key.startswith(("CUNIT", "PS")):
        return text
    if key in ("EQUINOX", "EPOCH") and (year := re.fullmatch(r"[JB](\d{4}\.?\d*)", text.upper())):
        return float(year[1])
    return hdu.number_of(key)


def _parse(hdu: Hdu, header: fits.Header, shape: tuple[int, int]) -> WCS:
    celestial = all(
        _LONGITUDE.match(header[key]) or _LATITUDE.match(header[key]) for key in ("CTYPE1", "CTYPE2")
    )
    for key in ("CUNIT1", "CUNIT2"):
        if celestial and str(header.get(key)).lower().startswith("deg"):
            header[key] = "deg"
    try:
        with warnings.catch_warnings(action="ignore"):
            wcs = WCS(header, naxis=2)
            wcs.wcs.set()
            if not np.isfinite(determinant := np.linalg.det(wcs.pixel_scale_matrix)) or not determinant:
                raise ValueError("its pixels have no size")
    except (ValueError, KeyError, MemoryError, TypeError) as error:
        cause = " ".join(str(error).split("\n")[1::2]) or str(error)
        raise InputError(f"{hdu}: its WCS is not valid ({cause.strip(' .')}). Mend the header.") from None
    # A map that runs from 0° to 360° past its reference point would else be half off the sky.
    ends = (np.array([1, shape[1]]) - wcs.wcs.crpix[0]) * wcs.pixel_scale_matrix[0, 0]
    if celestial and abs(ends).max() > 180:
        move_reference(wcs, (shape[1] - 1) / 2)
    if celestial:
        undo_rounding(wcs, shape)
    return wcs
