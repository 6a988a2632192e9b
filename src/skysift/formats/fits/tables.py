"""The table of an event list: its columns by name, read a batch of rows at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.errors import InputError
from skysift.formats.fits.hdus import Hdu, find_hdu, listing
from skysift.formats.fits.raw import Bytes, Scaling, column_values
from skysift.kernels.types import Floats
from skysift.wording import first_few

BATCH = 1 << 15  # rows whose working arrays stay in the CPU's cache
_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class EventColumn:
    name: str
    number: int  # from 1, as in its keywords
    unit: str | None
    values: Bytes
    bits: int  # of an array of bits, logicals or bytes; else 0

    @property
    def is_whole(self) -> bool:
        scaling = self.values.scaling
        return self.values.dtype.kind != "f" and scaling.scale == 1 and float(scaling.zero).is_integer()


@dataclass(frozen=True)
class RawRows:
    """Some rows' bytes."""

    data: NDArray[np.uint8]
    size: int
    offset: int  # of the table in its file

    def __getitem__(self, column: EventColumn) -> NDArray[Any]:
        """Physical values, NaN where blank. Bits make one whole number, of which the last is bit 0."""
        if not column.bits:
            return column.values.scaling(self._stored(column)[:, 0])
        parts = column.values.scaling(self._stored(column))
        parts = np.packbits(parts, axis=1) if parts.dtype == np.bool_ else parts
        words = np.zeros((self.size, 8), np.uint8)
        words[:, -parts.shape[1] :] = parts
        return (words.view(">u8")[:, 0] >> np.uint64(-column.bits % 8)).view(np.int64)

    def floats(self, column: EventColumn) -> Floats:
        plain = column.values.scaling == Scaling() and not column.bits
        return (self._stored(column)[:, 0] if plain else self[column]).astype(np.float64)

    def _stored(self, column: EventColumn) -> NDArray[Any]:
        values = column.values
        shape = (self.size, values.shape[1])
        return np.ndarray(shape, values.dtype, self.data, values.offset - self.offset, values.strides)


@dataclass(frozen=True)
class Table:
    hdu: Hdu
    hdus: list[Hdu]  # all of its file
    _columns: dict[int, EventColumn] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(self.hdu)

    def __len__(self) -> int:
        return self.hdu.number_of("NAXIS2")

    def stating(self, *keys: str) -> Hdu:
        """The header to ask for these keywords: the table's, or else the primary one."""
        return self.hdu if self.hdu.get(*keys) is not None else self.hdus[0]

    def find(self, name: str, exact: bool = False) -> EventColumn | None:
        """A column in any letter case. Of several, the one with a unit, unless the spelling is to decide."""
        names = self.hdu.columns
        found = [n for n, other in enumerate(names, 1) if other.upper() == name.upper()]
        spelt = [n for n in found if names[n - 1] == name]
        with_unit = [n for n in found if self.hdu.get(f"TUNIT{n}")]
        for numbers in (found, spelt) if exact else (found, with_unit, spelt):
            if len(numbers) == 1:
                return self.column(numbers[0])
        if found:
            alike = " and ".join(names[n - 1] for n in found)
            raise InputError(f"{self} has the columns {alike}, so {name} is ambiguous. Spell one exactly.")
        return None

    def need(self, name: str, purpose: str, exact: bool = False) -> EventColumn:
        if (column := self.find(name, exact)) is None:
            raise InputError(f"{self} has no column {name}, which {purpose} needs. {self.offer()}")
        return column

    def offer(self) -> str:
        return f"Its columns are {first_few(self.hdu.columns, 60)}."

    def column(self, number: int) -> EventColumn:
        if number not in self._columns:
            name, values = self.hdu.columns[number - 1], column_values(self.hdu, number - 1)
            bits = _bits(str(self.hdu.get(f"TFORM{number}")).upper(), values)
            if bits > 64 or (not bits and values.shape[1] != 1):
                raise InputError(
                    f"{self}: column {name} holds {f'{bits} bits' if bits else f'{values.shape[1]} values'} "
                    "for each event, but one number or up to 64 bits can be used. Name another column."
                )
            unit = self.hdu.get(f"TUNIT{number}")
            self._columns[number] = EventColumn(name, number, str(unit) if unit else None, values, bits)
        return self._columns[number]

    def floats(self, columns: list[EventColumn]) -> Floats:
        """Whole columns of a small table."""
        parts = [[rows.floats(column) for column in columns] for rows in self.batches()]
        return np.concatenate([np.empty((len(columns), 0)), *parts], axis=1)

    def batches(self, part: int = 0, parts: int = 1) -> Iterator[RawRows]:
        """The rows of one of some equal parts. Each batch takes the place of the one before."""
        start, stop = (len(self) * i // parts for i in (part, part + 1))
        width = self.hdu.number_of("NAXIS1")
        step = max(min(BATCH, _BATCH_BYTES // max(width, 1)), 1)
        buffer = np.empty(min(step, stop - start) * width, np.uint8)
        with open(self.hdu.file.local, "rb") as file:
            file.seek(self.hdu.offset + start * width)
            for first in range(start, stop, step):
                size = min(step, stop - first)
                if file.readinto(buffer[: size * width].data) != size * width:
                    raise InputError(f"{self} became shorter while it was read. Run the command again.")
                yield RawRows(buffer, size, self.hdu.offset)


def _bits(form: str, values: Bytes) -> int:
    """How many bits a column of flags has, or 0 for a column of numbers."""
    if flags := re.fullmatch(r"(\d*)[XL]", form):
        return int(flags[1] or 1)
    # Some tools write 16X back as 2B, as in NuSTAR's STATUS.
    is_bytes = form.endswith("B") and values.shape[1] > 1 and values.scaling == Scaling()
    return 8 * values.shape[1] if is_bytes else 0


def event_table(hdus: list[Hdu], wanted: str | None) -> Table:
    """The HDU that is asked for, or marked as events, or else the only table beside the usual companions."""
    tables = [hdu for hdu in hdus if hdu.shape is None]
    found = (
        [hdu for hdu in [find_hdu(hdus, wanted)] if hdu.shape is None]
        if wanted
        else [hdu for hdu in tables if hdu.name == "EVENTS"]
        or [hdu for hdu in tables if str(hdu.get("HDUCLAS1")).upper() in ("EVENTS", "EVENT")]
        or [hdu for hdu in tables if not re.search("GTI|BANDS|EBOUNDS|ENERGIES|SKYMAP", hdu.name)]
    )
    label = hdus[0].file.label
    if not found:
        raise InputError(
            f"{label}{f'[{wanted}]' if wanted else ''} holds no table of events; the file has "
            f"{listing(hdus)}. Name an event list, or make a cube of a map with `skysift ingest`."
        )
    if len(found) > 1:
        raise InputError(
            f"{label} has several tables that may hold the events: {listing(found)}. Name one, as in "
            f"'{label}[{found[0].number}]'."
        )
    return Table(found[0], hdus)
