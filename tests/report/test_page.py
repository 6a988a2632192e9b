import base64
import html
import io
import re
import shutil

import numpy as np
import pytest
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.table import Table
from matplotlib.image import imread
from samples import make_cube, save
from skies import all_sky, header, on_healpix, on_image

import skysift

NASTY = "<img src=x onerror=alert(1)>"
PEAKS = {(0, 20, 30): 90, (1, 40, 100): 50, (0, 50, 70): 30}  # band, y, x: counts


def peaked(cards):
    dims, counts = ("energy", "y", "x"), np.ones((2, 60, 120), int)
    for place, value in PEAKS.items():
        counts[place] = value
    return on_image(xr.Dataset({"counts": (dims, counts), "model": (dims, np.ones(counts.shape))}), cards)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    cube = save(peaked(header((60, 120), 0.1, "TAN", (83, 22), ("RA", "DEC"))), folder / "cube.zarr")
    scan = folder / f"{NASTY}.zarr"
    skysift.scan(cube, output=scan)
    known = Table({"name": [f"</script>{NASTY}"], "ra": [83.0], "dec": [22.0]})
    skysift.detect(cube, radius="1px", match=known, output=folder / "sources.fits")
    skysift.fit(cube, output=folder / "fit.zarr")
    skysift.make_report([scan, folder / "sources.fits", folder / "fit.zarr"], output=folder / "report.html")
    return folder / "report.html"


def text_of(tmp_path, *stores):
    skysift.make_report(stores, output=tmp_path / "report.html", overwrite=True)
    return html.unescape((tmp_path / "report.html").read_text())


def red_spots(browser):
    """The pixels of the drawn map that have the deepest red, in shares of its width and height."""
    return np.reshape(
        browser.value("""{ const {data} = map.getContext('2d').getImageData(0, 0, map.width, map.height);
        const at = [];
        for (let i = 0; i < data.length / 4; i++) if (data[4 * i] > 80 && data[4 * i + 1] < 20)
            at.push((i % map.width + 0.5) / map.width, (Math.floor(i / map.width) + 0.5) / map.height);
        at }"""),
        (-1, 2),
    )


@pytest.mark.parametrize("width", [1366, 390])
def test_it_loads_alone_without_errors_and_fits_the_screen(browser, page, width):
    browser.open(page, width)
    for index in range(browser.value("layer.length")):
        browser.choose("layer", index)

    assert not browser.seen("Log.entryAdded", "Runtime.exceptionThrown", "Runtime.consoleAPICalled")
    urls = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [page.as_uri()]
    assert browser.value("[innerWidth, document.documentElement.scrollWidth <= innerWidth]") == [width, True]
    assert browser.value("[...document.images].every(image => image.naturalWidth > 0)")
    assert browser.value("document.querySelector('h1').textContent").startswith(
        "The counts reject the model in 3 of 14,400 pixels"
    )


def test_names_stay_text(browser, page):
    browser.open(page)
    text = browser.value("document.body.innerText")
    assert f"{NASTY}.zarr" in text and f"</script>{NASTY}" in text
    assert browser.value("layer.options[0].text") == f"{NASTY}.zarr: signed_logp"
    assert browser.value("document.querySelectorAll('[onerror]').length") == 0


def test_the_band_selector_and_zoom_work(browser, page):
    browser.open(page)
    areas = []
    for band in range(3):
        browser.choose("band", band)
        areas.append(len(red_spots(browser)))
    assert np.divide(areas, areas[2]) == pytest.approx([3, 2, 1], rel=0.3)

    browser.click("tr[data-row='1'] td.cutout button")  # the second brightest, which is in this band
    browser.click("#zoom-in")
    browser.click("#zoom-in")
    assert browser.value("zoom.value") == "8×"
    assert len(red_spots(browser)) == pytest.approx(64 * areas[2], rel=0.3)
    browser.click("#zoom-reset")
    assert len(red_spots(browser)) == areas[2]


def test_dragging_moves_a_zoomed_map(browser, page):
    browser.open(page)
    browser.choose("band", 2)
    browser.click("tr[data-row='1'] td.cutout button")
    before, start = red_spots(browser).mean(axis=0), browser.point("#map")
    for kind, shift in [("mousePressed", 0), ("mouseMoved", 20), ("mouseReleased", 20)]:
        place = {"x": start["x"] - shift, "y": start["y"]}
        browser.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)
    assert (before - red_spots(browser).mean(axis=0))[0] * browser.value("map.width") == pytest.approx(
        20, abs=2
    )


def test_sources_sort_by_number(browser, page):
    browser.open(page)
    headings = browser.value("[...document.querySelectorAll('#sources th')].map(th => th.textContent)")
    column = headings.index("x (pix)") + 1
    for expected in ([30, 70, 100], [100, 70, 30]):
        browser.click(f"#sources th:nth-child({column})")
        cells = f"[...document.querySelectorAll('#sources td:nth-child({column})')]"
        assert browser.value(f"{cells}.map(td => +td.textContent)") == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("grid", ["field", "all sky", "healpix"])
def test_the_pointer_tells_the_position_of_a_source(browser, tmp_path, grid):
    if grid == "healpix":
        cube = on_healpix(xr.Dataset({"counts": ("x", np.where(np.arange(12288) == 700, 90, 1))}))
        cube["model"] = xr.ones_like(cube.counts)
    else:
        cards = all_sky((60, 120)) if grid == "all sky" else header((60, 120), 0.1, "TAN", (359, 70))
        cube = peaked(cards).isel(energy=1)
    truth = cube.skysift.sky_coords().ravel()[cube.counts.values.argmax()]
    skysift.make_report(skysift.scan(cube), output=tmp_path / "report.html")
    browser.open(tmp_path / "report.html")

    browser.point("#map", *red_spots(browser).mean(axis=0))

    told = browser.value("readout.textContent").replace("−", "-")
    lon, lat = map(float, re.fullmatch(r"l = (.*)°, b = (.*)°, value ≥ 15", told).groups())
    assert SkyCoord(lon, lat, unit="deg", frame="galactic").separation(truth).deg < (
        0.02 if grid == "field" else 0.6
    )


def test_cutouts_are_centred_on_their_sources_and_the_fit_is_shown(page):

    text = page.read_text()
    cutouts = re.findall(r'base64,([^"]*)" alt="Show source', text)
    assert len(cutouts) == 6
    for cutout in cutouts[::2]:
        green = imread(io.BytesIO(base64.b64decode(cutout)))[..., 1]
        assert np.argwhere(green < 0.1).tolist() == [[12, 12]]
    norm = (14_400 + sum(PEAKS.values()) - 3) / 14_400
    assert re.search(rf"norm +{norm:.5f} ±", text)


def test_the_calibration_says_why_it_is_missing_or_stale(tmp_path):
    cube, result = save(make_cube(), tmp_path / "cube.zarr"), tmp_path / "scan.zarr"
    skysift.scan(cube, output=result)
    fresh = text_of(tmp_path, result)
    assert "From all 1,800 unmasked pixels" in fresh and "written again" not in fresh
    save(make_cube(seed=1), cube, mode="w")
    assert "written again" in text_of(tmp_path, result)
    shutil.rmtree(cube)
    assert f"The calibration is left out. The cube {cube} is gone." in text_of(tmp_path, result)


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ([1, 1], "None of 200 pixels rejects"),
        ([1, np.nan], "None of 100 pixels rejects"),
        ([np.nan, np.nan], "Every pixel is masked"),
        ([1, 0], "in 100 of 200 pixels"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_empty_masked_and_infinite_results_still_draw(tmp_path, model, said):
    cube = xr.Dataset({"counts": (("energy", "y", "x"), np.ones((2, 10, 10))), "model": ("energy", model)})
    results = skysift.scan(cube), skysift.multiscale(cube), skysift.moments(cube, of="energy")
    tables = [] if np.isnan(model).all() else [skysift.detect(cube, radius="1px")]  # which it refuses
    text = text_of(tmp_path, *results, *tables, cube)
    assert said in re.search("<h1>(.*)</h1>", text)[1]
    assert "NaN" not in re.sub(r'"data": "[^"]*"', "", re.search('id="data">(.*?)</script>', text)[1])


def test_thirty_bands_of_noise_stay_under_15_megabytes(tmp_path):
    noise = np.random.default_rng(0).standard_normal((30, 600, 1200), "float32") * 8
    result = xr.Dataset({"signed_logp": (("energy", "y", "x"), noise)})
    skysift.make_report(result, output=tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 15e6


def test_the_command_replaces_only_its_own_page(cli, tmp_path):
    skysift.scan(save(make_cube(), tmp_path / "cube.zarr"), output=tmp_path / "scan.zarr")
    (tmp_path / "mine.html").write_text("mine")

    assert "reject the model" in cli("report", "scan.zarr", "cube.zarr", "-o", "report.html").stdout

    store = tmp_path / "scan.zarr"
    with pytest.raises(skysift.OutputError, match="--overwrite"):
        skysift.make_report(store, output=tmp_path / "report.html")
    with pytest.raises(skysift.OutputError, match="never replaced"):
        skysift.make_report(store, output=tmp_path / "mine.html", overwrite=True)
    for name, said in [("mine.html", "has no columns RA and DEC"), ("none.ecsv", "does not exist")]:
        with pytest.raises(skysift.InputError, match=f"{name} {said}"):
            skysift.make_report(tmp_path / name, output=tmp_path / "other.html")
