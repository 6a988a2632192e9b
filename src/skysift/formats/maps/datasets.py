"""The maps that dataset files and stores hold beside their counts, as gammapy's and our own do."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from skysift.cube.arrays import Broadcast, Scalar, Usable, broadcast_sizes
from skysift.errors import InputError
from skysift.formats.maps.assembling import read_like
from skysift.formats.maps.derived import Stacked
from skysift.formats.maps.reader import ROLES, MapGrid, MapReader, SkyMap
from skysift.formats.maps.units import exposures_in_one_unit
from skysift.schema import COMPONENT
from skysift.store.arrays import Array
from skysift.store.folder import without_credentials


@dataclass(frozen=True)
class Datasets:
    """Files whose counts are stacked along `dim`."""

    reader: MapReader
    planes: Sequence[tuple[str, int]]  # each file, and how many planes along `dim` its counts fill
    dim: str

    def models(self) -> list[str]:
        """The models as `--model` would name them."""
        sources = {path: self._one(path, "model") for path in self._paths()}
        models = [src for src in sources.values() if src is not None]
        if 0 < len(models) < len(sources):
            lacking = next(path for path, src in sources.items() if src is None)
            raise InputError(
                f"{without_credentials(lacking)} holds no model, though other datasets do. Leave it out, or "
                "give a model for each with --model."
            )
        held = {name for path in self._paths() for name in self._maps(path)}
        if "BACKGROUND" not in held:  # components, as `export` writes them
            for name in sorted(name for name in held if name.startswith(COMPONENT.upper())):
                part = name[len(COMPONENT) :].lower()
                models += [f"{part}={path}[{name}]" for path in self._paths()]
        return models

    def exposure(self, counts: MapGrid) -> SkyMap | None:
        """Each file's own, on its bands."""
        sources = {path: self._one(path, "exposure") for path in self._paths()}
        if not any(sources.values()):
            return None
        try:
            maps = [
                read_like(self.reader, [sources[path] or f"{path}[EXPOSURE]"], "exposure", own, self.dim)
                for path, own in self._grids(counts)
            ]
        except InputError as error:  # a dataset's exposure is often on a grid of its own
            warnings.warn(f"The dataset's exposure is left out. {error}", stacklevel=2)
            return None
        if len(maps) == 1:
            return maps[0]
        stacked = self._stacked([found.array for found in exposures_in_one_unit(maps)])
        return SkyMap(maps[0].label, counts.geometry, array=stacked, units=maps[0].units)

    def uncertainty(self, counts: MapGrid) -> SkyMap | None:
        """Each file's own. The model of one that has none is exact."""
        maps = [
            read_like(self.reader, [src], "uncertainty", own, self.dim)
            if (src := self._one(path, "uncertainty"))
            else None
            for path, own in self._grids(counts)
        ]
        first = next(filter(None, maps), None)
        if first is None or len(maps) == 1:
            return first
        stacked = self._stacked([found.array if found else Scalar(0.0) for found in maps])
        return SkyMap(first.label, counts.geometry, array=stacked)

    def psf_scale(self) -> list[str]:
        """As `--psf-scale` would name it. A cube has one for all planes, so a stack's are left out."""
        sources = [src for path in self._paths() if (src := self._one(path, "psf_scale"))]
        if sources and len(self._paths()) > 1:
            warnings.warn(
                "The datasets' PSF_SCALE maps are left out. Name one with --psf-scale.", stacklevel=2
            )
            return []
        return sources

    def mask(self, counts: MapGrid) -> Array | None:
        """Each file's masks apply to its own planes. One that has none keeps all its pixels."""
        masks = [
            [read_like(self.reader, [src], "mask", own, self.dim).array for src in self._named(path, "mask")]
            for path, own in self._grids(counts)
        ]
        if not any(masks):
            return None
        usable = [Usable(own or [Scalar(1)]) for own in masks]
        return usable[0] if len(usable) == 1 else self._stacked(usable)

    def _stacked(self, arrays: Sequence[Array]) -> Array:
        """An array for each file, stacked. One that lacks an axis is repeated along it."""
        sizes = broadcast_sizes(arrays)
        return Stacked(
            [
                Broadcast(array, sizes | {self.dim: size})
                for array, (_, size) in zip(arrays, self.planes, strict=True)
            ],
            self.dim,
        )

    def _paths(self) -> list[str]:
        return list(dict.fromkeys(path for path, _ in self.planes))

    def _grids(self, counts: MapGrid) -> list[tuple[str, MapGrid]]:
        """Each file with its part of the counts' grid."""
        if len(self._paths()) == 1:
            return [(self.planes[0][0], counts)]
        grids, start = [], 0
        for path, size in self.planes:
            own = slice(start, start + size)
            axes = tuple(axis.part(own) if axis.name == self.dim else axis for axis in counts.axes)
            label = without_credentials(path)
            grids.append(
                (
                    path,
                    MapGrid(label, counts.geometry, axes, counts.band, counts.undistorted, counts.physical),
                )
            )
            start += size
        return grids

    def _maps(self, path: str) -> set[str]:
        """The names of a file's maps. A lone one is the counts, whatever its name."""
        names = self.reader.map_names(path)
        return names if len(names) > 1 else set()

    def _named(self, path: str, role: str) -> list[str]:
        return [f"{path}[{name}]" for name in ROLES[role] if name in self._maps(path)]

    def _one(self, path: str, role: str) -> str | None:
        named = self._named(path, role)
        if len(named) > 1:
            label = without_credentials(path)
            names = [name for name in ROLES[role] if name in self._maps(path)]
            raise InputError(
                f"{label} holds {' and '.join(names)}, and which is the {role} is not obvious. Name one, as "
                f"in --{role} '{label}[{names[0]}]'."
            )
        return named[0] if named else None
