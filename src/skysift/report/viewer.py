"""The data of the page's map viewer, within a budget of bytes, and the cutouts of sources."""

import base64
import io
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

from skysift.errors import InputError
from skysift.report.canvas import Canvas, canvas_of
from skysift.report.pictures import Picture, Subject
from skysift.report.products import Product
from skysift.report.reducing import Values
from skysift.report.scales import Scale, scale_for
from skysift.report.sources import STAMP, axis_of, canvas_positions, stamp_places
from skysift.report.tables import MOST_ROWS
from skysift.sky.lengths import Length
from skysift.sky.sphere import to_lonlat, unit_vectors

MOST_CUTOUTS = 200
_WIDEST = 2048
# Results and cubes have budgets of their own, so that adding a cube costs a result no detail.
_PIXELS = {False: 23_000_000, True: 6_000_000}
_BYTES = {False: 6_000_000, True: 2_000_000}
_LEVELS = (241, 121, 61, 31, 15, 7)  # odd, so that 0 has a colour of its own
_OFF_SKY, _MASKED, _FIRST_LEVEL = 0, 1, 2
_NODES = 96
_SMOOTHING = 1.5  # of a cube, in drawn pixels


@dataclass
class Viewer:
    layers: list[dict[str, Any]] = field(default_factory=list)
    canvases: list[dict[str, Any]] = field(default_factory=list)
    cutouts: dict[Product, dict[str, list[str | None]]] = field(default_factory=dict)  # by table, then map
    notes: list[str] = field(default_factory=list)


def viewer_of(products: list[Product]) -> Viewer:
    tables = [product for product in products if product.is_table]
    viewer = Viewer(cutouts={table: {} for table in tables})
    subjects = {}
    for product in sorted(
        (p for p in products if not p.is_table),
        key=lambda p: (p.is_cube, p.command not in ("scan", "ps-map")),
    ):
        if (subject := Subject.of(product.data)).plane:
            subjects[product] = subject
        else:
            viewer.notes.append(f"{product.name} is not a map, and is not drawn.")
    for product, subject in subjects.items():
        alike = [other for key, other in subjects.items() if key.is_cube == product.is_cube]
        images = sum(len(s.names) * (len(s.titles) + (len(s.titles) > 1)) for s in alike)
        _add(
            viewer,
            product,
            subject,
            tables,
            _PIXELS[product.is_cube] // images,
            _BYTES[product.is_cube] // images,
        )
    return viewer


def _add(
    viewer: Viewer, product: Product, subject: Subject, tables: list[Product], pixels: int, room: int
) -> None:
    sizes = list(subject.plane.values())
    side = min(max(int(math.sqrt(pixels * (max(sizes) / min(sizes) if len(sizes) > 1 else 2))), 8), _WIDEST)
    tiles = subject.tiles(side)
    if (canvas := canvas_of(tiles, side)).resampled:  # no finer than the tiles can fill
        across = math.sqrt(2 * math.prod(tiles.shape))
        canvas = canvas_of(tiles, min(side, int(math.sqrt(2 * pixels)), max(round(across), 1200)))
    marks: list[Any] = []
    places = {}
    for table in tables:
        try:
            x, y = canvas_positions(table.data[:MOST_ROWS], canvas, subject.coords)
            places[table] = stamp_places(table.data[: MOST_CUTOUTS // len(tables)], tiles, subject.coords)
        except InputError:
            viewer.notes.append(f"{table.name} has no positions that apply to {product.name}.")
            x = y = np.zeros(0)
        marks.append(_listed(np.column_stack([x, y]), 2))
    points = np.concatenate([np.zeros(0, np.int64), *(stamps.ravel() for stamps in places.values())])
    coarseness = subject.pixels_per_canvas_pixel(canvas)
    smooth = Length(_SMOOTHING * max(coarseness, 1), True) if subject.cube else None
    if (described := _described(canvas, subject) | {"marks": marks}) not in viewer.canvases:
        viewer.canvases.append(described)
    counts = None
    for i, picture in enumerate(subject.pictures(canvas, smooth, points=points, overview=True)):
        counts = picture if picture.name == "counts" else counts
        how = "the mean" if picture.averaged else "the most extreme"
        note = f"Each drawn pixel is {how} of about {coarseness**2:,.0f} in the map." * (coarseness > 1.2)
        if smooth:
            note = f"Smoothed with a Gaussian of σ = {smooth.value:.2g} pixels."
        elif len(picture.titles) > 1:
            note += f" “{picture.titles[0]}” shows {how} of them."
        layer = {"name": f"{product.name}: {picture.name}", "label": picture.label, "note": note.strip()}
        bands = _bands(picture, counts if counts and picture.name == "model" else picture, canvas, room)
        viewer.layers.append(layer | {"canvas": viewer.canvases.index(described), "bands": bands})
        if i == 0:
            stamps = iter(picture.points.reshape(-1, STAMP, STAMP))
            for table, own in places.items():
                viewer.cutouts[table][layer["name"]] = [_cutout(picture, next(stamps)) for _ in own]


def _bands(picture: Picture, scaled_by: Picture, canvas: Canvas, room: int) -> list[dict[str, Any]]:
    """Each image as compressed bytes, with as many levels of colour as fit its room."""
    bands, choices, on_sky = [], list(_LEVELS), canvas.on_sky
    for title, image, like in zip(picture.titles, picture.images, scaled_by.images, strict=True):
        scale = scale_for(picture.kind, like)
        share = scale.share(image)
        while len(packed := _packed(share, on_sky, choices[0])) > room and len(choices) > 1:
            del choices[0]  # the next band is unlikely to do better
        steps = np.linspace(0, 1, choices[0])
        bands.append(
            {
                "title": title or "all",
                "data": base64.b64encode(packed).decode(),
                "colours": scale.colours()(steps, bytes=True)[:, :3].tobytes().hex(),
                "values": [float(f"{value:.3g}") for value in scale.value(steps)],
                "ticks": [[tick, float(scale.share(np.array(tick)))] for tick in scale.ticks()],
                "diverging": scale.diverging,
            }
        )
    return bands


def _packed(share: Values, on_sky: Any, levels: int) -> bytes:
    codes = np.fmax(share * (levels - 1) + (_FIRST_LEVEL + 0.5), _MASKED).astype(np.uint8)
    codes[~on_sky] = _OFF_SKY
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)  # noise has no longer matches to search for
    return packer.compress(codes.tobytes()) + packer.flush()


def _cutout(picture: Picture, stamp: Values) -> str | None:
    if np.isnan(stamp).all():
        return None
    scale: Scale = scale_for(picture.kind, stamp)
    file = io.BytesIO()
    imsave(
        file,
        scale.colours()(scale.share(stamp), bytes=True),
        format="png",
        origin="lower",
        metadata={"Software": ""},
    )
    return data_uri("image/png", file.getvalue())


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _listed(values: Any, decimals: int) -> Any:
    """For JSON, which has no NaN."""
    return np.ma.masked_invalid(np.round(values, decimals)).tolist()


def _described(canvas: Canvas, subject: Subject) -> dict[str, Any]:
    """What the page needs to tell coordinates: a formula for the whole sky, else a mesh of directions."""
    height, width = canvas.shape
    described: dict[str, Any] = {"width": width, "height": height, "axes": canvas.axis_names, "lines": []}
    if canvas.wcs is None:
        linear = [axis_of(subject.coords, dim) for dim in canvas.axis_names]
        return described | {
            "linear": [[start - step / 2, step * canvas.tiles.factor] for start, step in linear]
        }
    described["decimals"] = max(math.ceil(-math.log10(canvas.pixel_degrees or 1)) + 1, 1)
    if canvas.all_sky:
        lines = _graticule(
            canvas,
            [-179.99, -120, -60, 0, 60, 120, 179.99],
            np.arange(-60, 61, 30),
            (-179.99, 179.99),
            (-90, 90),
        )
        return described | {"hammer": True, "lines": lines}
    x, y = (np.linspace(-0.5, n - 0.5, max(_NODES * n // max(canvas.shape), 2) + 1) for n in (width, height))
    lon, lat = to_lonlat(canvas.wcs, *np.meshgrid(x, y))
    described["mesh"] = _listed(np.moveaxis(unit_vectors(lon, lat), 0, -1), described["decimals"] + 3)
    if (known := np.isfinite(lon + lat)).any():
        middle = lon[known][known.sum() // 2]
        spans = [(a.min(), a.max()) for a in (middle + (lon[known] - middle + 180) % 360 - 180, lat[known])]
        lons, lats = (MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(*span)[1:-1] for span in spans)
        described["lines"] = _graticule(canvas, lons, lats, *spans)
    return described


def _graticule(canvas: Canvas, lons: Any, lats: Any, lon_span: Any, lat_span: Any) -> list[dict[str, Any]]:
    lines = []
    for meridian, values, span in ((True, lons, lat_span), (False, lats, lon_span)):
        for value in values:
            fixed, running = np.full(91, float(value)), np.linspace(span[0], span[1], 91)
            x, y = canvas.position(*((fixed, running) if meridian else (running, fixed)))
            label = f"{round(value % 360 if meridian else value, 8) + 0:.8g}°".replace("-", "−")
            is_rim = canvas.all_sky and abs(value) > 179
            lines.append(
                {
                    "label": "" if is_rim else label,
                    "meridian": meridian,
                    "points": _listed(np.column_stack([x, y]), 3),
                }
            )
    return lines
