"""The headers of a FITS file, checked against its length, and its HDUs by name or number."""

import contextlib
import errno
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from astropy.io import fits

from skysift.errors import InputError, SkysiftError
from skysift.formats.files import InputFile
from skysift.wording import first_few

MOST_HDUS = 10_000
_BLOCK = 2880


@dataclass(frozen=True)
class Hdu:
    file: InputFile
    number: int
    name: str  # in upper case
    header: fits.Header
    offset: int  # of its data
    shape: tuple[int, ...] | None  # of an image, in NumPy's order; None for a table
    tiled: bool  # a tile-compressed image

    @property
    def key(self) -> str:
        return self.name if self.name and self.name != "PRIMARY" else str(self.number)

    def __str__(self) -> str:
        return f"{self.file.label}[{self.key}]"

    def get(self, *keys: str, default: Any = None) -> Any:
        """The first of these keywords that has a value. A blank or unreadable one has none."""
        for key in keys:
            with contextlib.suppress(fits.VerifyError):
                if (value := self.header.get(key)) not in (None, ""):
                    return value.strip() if isinstance(value, str) else value
        return default

    def number_of(self, key: str, default: Any = None) -> Any:
        """A numeric keyword, which some pipelines write in quotes."""
        value = self.get(key, default=default)
        try:
            if isinstance(value, str):
                return int(value) if value.lstrip("+-").isdigit() else float(value.upper().replace("D", "E"))
            return value if value is None or isinstance(value, float) else int(value)
        except (TypeError, ValueError):
            raise InputError(f"{self}: {key} is {value!r}, which is not a number. Mend the header.") from None

    @property
    def columns(self) -> list[str]:
        count = 0 if self.shape is not None else self.header.get("TFIELDS", 0)
        return [str(self.get(f"TTYPE{i}", default=f"COLUMN{i}")) for i in range(1, count + 1)]

    def table(self) -> dict[str, tuple[Any, str | None]]:
        """A small table's values and units, by column name in upper case."""
        with self.opened() as hdu:
            return {
                c.name.upper(): (hdu.data[c.name].copy(), (c.unit or "").strip() or None) for c in hdu.columns
            }

    @contextlib.contextmanager
    def opened(self, **options: Any) -> Iterator[Any]:
        """astropy's view of it."""
        with _reading(str(self)), fits.open(self.file.local, **options) as hdus:
            yield hdus[self.number]


def read_hdus(file: InputFile) -> list[Hdu]:
    if not file.is_fits:
        raise InputError(
            f"{file.label} is a .npy array, which has no HDUs. Name a FITS file, or drop the [HDU]."
        )
    found: list[Hdu] = []
    length, end = os.path.getsize(file.local), 0
    with _reading(file.label), warnings.catch_warnings(action="ignore"), fits.open(file.local) as hdus:
        for number, hdu in enumerate(hdus):
            if number >= MOST_HDUS:
                raise InputError(
                    f"{file.label} has more than {MOST_HDUS:,} HDUs. Copy those you need to a new file."
                )
            place, tiled = hdu.fileinfo(), isinstance(hdu, fits.CompImageHDU)
            shape = tuple(hdu.shape) if hdu.is_image else None
            found.append(
                Hdu(file, number, str(hdu.name).strip().upper(), hdu.header, place["datLoc"], shape, tiled)
            )
            end = place["datLoc"] + place["datSpan"]
            # Some writers leave off the padding of the last block.
            needed = end - _BLOCK + 1 if tiled else place["datLoc"] + hdu.size
            if needed > length or min(shape or (0,)) < 0:
                raise InputError(
                    f"{found[-1]} is truncated: its header claims data up to byte {needed:,}, but the file "
                    f"holds {length:,}. Fetch the file again."
                )
    with open(file.local, "rb") as stream:  # astropy passes over an extension whose header is cut or garbled
        stream.seek(end)
        if (rest := stream.read(8)) and b"XTENSION".startswith(rest):
            raise InputError(
                f"{file.label} is truncated or damaged in HDU {len(found)}. Fetch the file again."
            )
    return found


def find_hdu(hdus: list[Hdu], wanted: str) -> Hdu:
    """By number, by name in any case, or as `NAME,VERSION`."""
    name, _, version = (part.strip() for part in wanted.upper().partition(","))
    found = [
        hdu for hdu in hdus if name in (hdu.name, str(hdu.number), "PRIMARY" if not hdu.number else None)
    ]
    found = [hdu for hdu in found if not version or str(hdu.get("EXTVER", default=1)) == version]
    if len(found) == 1:
        return found[0]
    problem = f"has {len(found)} HDUs named {wanted}" if found else f"has no HDU {wanted}"
    raise InputError(
        f"{hdus[0].file.label} {problem}. Name one of these, or its number: {listing(found or hdus)}."
    )


def listing(hdus: list[Hdu]) -> str:
    return first_few([f"{hdu.number} {hdu.name}".strip() for hdu in hdus], 40)


@contextlib.contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except (SkysiftError, MemoryError):
        raise
    except Exception as error:  # astropy raises many kinds for a garbled file
        if isinstance(error, OSError) and error.errno == errno.EINVAL:  # a seek beyond any file's end
            raise InputError(
                f"{label}: a header claims data that the file does not hold. Fetch it again."
            ) from None
        if isinstance(error, OSError) and error.errno:
            raise
        cause = f"{type(error).__name__}: {str(error)[:150]}"
        raise InputError(
            f"{label} is truncated or is not valid FITS ({cause}). Fetch the file again."
        ) from None
