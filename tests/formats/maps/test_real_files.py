"""Public survey files, against answers computed with SciPy and mpmath."""

import numpy as np
import pytest
from astropy.io import fits
from numpy.testing import assert_allclose
from skies import nptfit

import skysift

GC, HESS = "fermi-3fhl-gc/fermi-3fhl-gc", "hess-survey/hess_survey_snippet.fits.gz"


@pytest.mark.parametrize(
    ("files", "answers"),
    [
        (
            {"counts": f"{GC}-counts-cube.fits.gz", "model": f"{GC}-background-cube.fits.gz"},
            (880_000, 185, 21),
        ),
        ({"dataset": f"{GC}.fits.gz"}, (633_600, 160, 21)),
        ({"dataset": "hawc-crab/nHit-6.fits.gz"}, (57_600, 4, 0)),
        ({"counts": f"{HESS}[on]", "model": f"{HESS}[10]"}, (62_500, 10, 2)),
        (
            {"counts": "xmm*/*IMAGE*", "model": "xmm*/*BKGMAP*", "exposure": "xmm*/*EXPMAP*"},
            (140_179, 1543, 818),
        ),
        ({"counts": "fermi-crab-gtmodel/cntmap*", "model": "fermi-crab-gtmodel/modmap*"}, (10_000, 3, 0)),
    ],
)
def test_counts_with_a_model(data, tmp_path, files, answers):
    cube = skysift.read_fits(
        **{role: data / name for role, name in files.items()}, output=tmp_path / "cube.zarr"
    )

    loose, strict = (
        skysift.scan(cube, alpha=a, sum_bands="energy" not in cube.model.dims).skysift.summary()
        for a in (1e-3, 1e-6)
    )

    assert (loose["tested"], loose["rejected"], strict["rejected"]) == answers
    assert strict["unmodelled"] == (2 if HESS in files.get("counts", "") else 0)


@pytest.mark.parametrize(
    ("name", "total", "sizes"),
    [
        ("chandra-arlac/counts.fits", 123_581, (128, 128)),
        ("odd/analysis_product_*.cts.gz", 63_419, (600, 600)),
        ("odd/fermi_counts.fits.gz", 24_803, (201, 401)),
        ("odd/nu300*det1.fits", 150_881, (360, 360)),
        ("odd/wcs_ccube.fits", 390, (4, 10, 10)),
        ("healpix/fermi_2fhl_counts_cube_hpx.fits.gz", 60_275, (17, 12288)),
        ("healpix/ccube_single_src_events_hpx.fits", 233, (12, 2162)),
        ("healpix/hpx_ccube_implicit.fits", 4918, (4, 3072)),
        ("healpix/hpx_ccube_explicit.fits", 131, (4, 91)),
        ("healpix/hpx_ccube_sparse0.fits", 131, (4, 91)),
        ("healpix/hpx_cmap_explicit.fits", 131, (91,)),
    ],
)
def test_counts_alone_and_back_to_fits(data, tmp_path, name, total, sizes):
    cube = skysift.read_fits(data / name, output=tmp_path / "cube.zarr")
    skysift.to_fits(tmp_path / "cube.zarr", tmp_path / "back.fits")

    assert (cube.counts.shape, int(cube.counts.sum())) == (sizes, total)
    assert skysift.read_fits(tmp_path / "back.fits").drop_vars("sky").equals(cube.drop_vars("sky"))
    with fits.open(tmp_path / "back.fits") as hdus:
        hdus.verify("exception")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("odd/wcs_ccube_irregular.fits", "another grid in each band"),
        ("healpix/hpx_ccube_sparse1.fits", "another NSIDE in each band"),
        ("healpix/wmap_*.fits", "is not a count"),
        (HESS, "candidates are: 0 SIGNIFICANCE.* 7 ON"),
        ("events/EventList_Crab*", "skysift bin"),
        ("fermi-allsky-nptfit/fermidata_counts.npy", "--ordering"),
    ],
)
def test_refusals_name_their_cause(data, name, said):
    with pytest.raises(skysift.InputError, match=said):
        skysift.read_fits(data / name)


def test_the_corners_of_an_aitoff_map_are_masked(data):
    cube = skysift.read_fits(data / "allsky/gll_psch_v08.fit.gz").compute()
    assert int(cube.counts.sum()) == 60_978
    assert float(cube.mask.mean()) == pytest.approx(
        2 / np.pi, abs=1e-4
    )  # the ellipse's share of 360° by 180°


def test_erosita_bands_come_from_a_glob(data):
    folder = data / "erosita-efeds"
    edges = "300, 600, 1100, 1600, 2200, 3500, 5000, 7000 eV"
    cube = skysift.read_fits(
        counts=folder / "img_*",
        exposure=folder / "expmap_*",
        mask=folder / "mask.fits.gz",
        energy_edges=edges,
    )

    assert int(cube.counts.sum()) == 19_459
    assert (float(cube.energy_min[2]), cube.energy_min.units) == (1100, "eV")
    assert_allclose(cube.exposure[2], fits.getdata(folder / "expmap_norm_1100_1600.fits.gz"))
    assert_allclose(cube.mask, fits.getdata(folder / "mask.fits.gz") != 0)


def test_bands_come_from_ebounds_and_the_exposure_from_between_its_planes(data):
    cube = skysift.read_fits(
        counts=data / f"{GC}-counts-cube.fits.gz", exposure=data / f"{GC}-exposure-cube.fits.gz"
    )
    planes = fits.getdata(data / f"{GC}-exposure-cube.fits.gz").astype(float)

    assert cube.energy_max.units == "keV"
    assert_allclose(cube.energy_max, np.geomspace(1e7, 5e8, 12)[1:], rtol=1e-6)
    assert_allclose(cube.exposure, (planes[:-1] + planes[1:]) / 2, rtol=1e-6)


def test_the_fermi_sky_as_npy_has_its_plane_on_the_equator(data):
    sky = nptfit(data).compute()
    latitude = sky.skysift.sky_coords().b.deg
    assert int((sky.mask & (abs(latitude) > 2)).sum()) == 179_695
    assert sky.counts[abs(latitude) < 2].mean() > 10 * sky.counts[abs(latitude) > 30].mean()


def test_sparse_and_explicit_tables_of_one_map_agree(data):
    sparse, explicit = (
        skysift.read_fits(data / f"healpix/hpx_ccube_{form}.fits") for form in ("sparse0", "explicit")
    )
    assert sparse.equals(explicit)
