import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from plain_multiscale import plain_healpix, plain_image
from samples import chunkings, make_cube, save, unmasked
from scipy.optimize import minimize
from skies import all_sky, nptfit, on_healpix, on_image, pixel_centres

import skysift


def agree(result, expected):
    assert np.nanmax(abs(expected)) > 0
    assert_allclose(result, expected, rtol=1e-6, atol=1e-7)


def flat(counts, model):
    return xr.Dataset(
        {"counts": (("y", "x"), counts), "model": (("y", "x"), np.broadcast_to(model, counts.shape))}
    )


@pytest.mark.parametrize(
    ("shape", "level", "alpha", "levels"),
    [((37, 53), 0.02, 1e-2, 5), ((33, 17), 3, 1e-6, 4), ((9, 601), 200, 1e-3, 3), ((5, 4), 1, 0.9, 1)],
)
@pytest.mark.parametrize("masked", [False, True])
def test_images_match_the_definition(shape, level, alpha, levels, masked):
    cube = make_cube(shape, 1, level, masked)
    cube["counts"][3, 2] += 100_000
    cube["model"][:2, :3] = 0

    result = skysift.multiscale(cube, alpha=alpha, levels=levels)

    agree(result.residual, plain_image(*(a.values for a in unmasked(cube)), alpha, levels))


@pytest.mark.parametrize("levels", [2, 4])
def test_the_sphere_matches_the_definition(levels, tiny_blocks):
    cube = on_image(make_cube((18, 36), 2, masked=True), all_sky((18, 36)))
    expected = plain_image(*(a.values for a in unmasked(cube)), 1e-2, levels, sphere=True)

    for form in (cube, cube.chunk(y=5, x=7)):
        agree(form.skysift.multiscale(alpha=1e-2, levels=levels).residual, expected)


@pytest.mark.parametrize("chunk", [-1, 37])
def test_healpix_matches_the_definition_whole_and_in_part(chunk, tiny_blocks):
    cube = on_healpix(make_cube((768,), 3))
    part = np.flatnonzero(np.random.default_rng(0).random(768) > 0.3)[40:]
    hidden = cube.assign(mask=cube.cell.isin(part))

    whole, cut = (skysift.multiscale(c.chunk(cell=chunk), alpha=1e-2) for c in (cube, cube.isel(cell=part)))

    agree(whole.residual, plain_healpix(cube.counts.values, cube.model.values.astype(float), 1e-2, 3))
    agree(cut.residual, plain_healpix(*(a.values for a in unmasked(hidden)), 1e-2, 3)[part])
    assert [row["tested"] for row in whole.skysift.summary()["levels"]] == [576, 144, 36]
    assert (
        cut.skysift.summary()["levels"] == skysift.multiscale(hidden, alpha=1e-2).skysift.summary()["levels"]
    )


@given(chunks=chunkings({"energy": 2, "y": 21, "x": 30}), summed=st.booleans())
def test_any_chunking_gives_the_same_maps_and_summary(chunks, summed, tiny_blocks):
    cube = make_cube((2, 21, 30), 4, masked=True)
    whole, parts = (skysift.multiscale(c, alpha=1e-3, sum_bands=summed) for c in (cube, cube.chunk(chunks)))

    agree(parts.residual, whole.residual.values)
    assert parts.skysift.summary()["levels"] == whole.skysift.summary()["levels"]


def test_with_nothing_dropped_the_residual_is_counts_less_model():
    counts = np.random.default_rng(0).integers(1, 10**6, (20, 27))
    agree(skysift.multiscale(flat(counts, 0.0)).residual, counts)


@pytest.mark.parametrize(
    "cube", [make_cube((40, 50), 5), on_healpix(make_cube((3072,), 5))], ids=["image", "healpix"]
)
def test_the_levels_add_up(cube):
    result = skysift.multiscale(cube.assign(model=cube.model * 0.7), alpha=1e-3, levels=3, keep_levels=True)

    shares = [result[f"residual_{name}"] for name in ("level_1", "level_2", "level_3", "smooth")]
    assert all(abs(share).max() > 0 for share in shares)
    assert_allclose(sum(shares), result.residual, atol=1e-4)


@pytest.mark.parametrize("level", [0.05, 30])
def test_a_true_model_keeps_at_most_alpha_at_every_level(level):
    counts = np.random.default_rng(6).poisson(level, (400, 64, 64))
    cube = xr.Dataset(
        {"counts": (("time", "y", "x"), counts), "model": (("time", "y", "x"), np.full(counts.shape, level))}
    )

    summary = skysift.multiscale(cube, alpha=0.05, levels=4).skysift.summary()

    for row in [*summary["levels"], summary["smooth"]]:
        independent = row["tested"] / 4 ** row["level"]
        assert 0 < row["kept"] / row["tested"] <= 0.05 + 3 * np.sqrt(0.05 / independent)
    assert summary["levels"][2]["tested"] == 3 * 400 * (64 + 7) ** 2


def test_rolling_the_sky_rolls_the_result():
    cube = on_image(make_cube((45, 90), 7), all_sky((45, 90)))
    result = skysift.multiscale(cube, alpha=1e-3).residual
    agree(skysift.multiscale(cube.roll(x=31), alpha=1e-3).residual, result.roll(x=31).values)


@pytest.mark.parametrize("centre", [(0, 90), (180, 10)], ids=["pole", "seam"])
def test_a_blob_on_the_pole_or_the_seam_is_recovered(centre):
    from astropy.coordinates import SkyCoord

    cards = all_sky((180, 360))
    distance = (
        pixel_centres(cards, (180, 360)).separation(SkyCoord(*centre, unit="deg", frame="galactic")).deg
    )
    counts = np.random.default_rng(8).poisson(2 + 1.5 * (distance < 20))

    residual = skysift.multiscale(on_image(flat(counts, 2.0), cards), levels=5).residual.values

    assert residual[distance < 12].mean() == pytest.approx(1.5, rel=0.15)
    assert abs(residual[distance > 70]).mean() < 0.005


def test_the_real_fermi_bubbles_appear(data):
    sky = nptfit(data).compute()
    latitude = abs(sky.skysift.sky_coords().b.deg)
    sky["mask"] = sky.mask & (latitude > 2)
    templates = np.array([sky[f"model_{name}"] for name in ("dif", "iso", "psc")])
    n, used = sky.counts.values[sky.mask], templates[:, sky.mask]

    def nll(norms):
        model = norms @ used
        return (model - n * np.log(model)).sum(), used @ (1 - n / model)

    norms = minimize(nll, [10, 1, 1], jac=True, bounds=[(0.1, None)] * 3, tol=1e-14).x
    assert_allclose(norms, [12.92055, 0.89101, 1.31627], rtol=1e-4)
    sky["model"] = ("cell", norms @ templates)

    residual = skysift.multiscale(sky, levels=5).residual

    high, inside = latitude > 15, sky.model_bub > 0
    assert float(residual[high & inside].mean()) == pytest.approx(0.97, abs=0.02)
    assert float(residual[high & ~inside].mean()) == pytest.approx(0, abs=0.01)
    assert float((skysift.scan(sky).residual > 0)[high & inside].mean()) < 0.002


def test_levels_default_to_what_fits_and_more_are_refused():
    cube = make_cube((20, 300))
    assert len(skysift.multiscale(cube).skysift.summary()["levels"]) == 4
    with pytest.raises(skysift.OptionError, match="at most 4"):
        skysift.multiscale(cube, levels=5)
    with pytest.raises(skysift.InputError, match="y and x"):
        skysift.multiscale(cube.rename(x="column"))


def test_the_command_stores_the_same_result(cli, tmp_path):
    cube = on_image(make_cube((2, 45, 90), 9), all_sky((45, 90)))
    save(cube, tmp_path / "cube.zarr", {"y": 20})

    summary = cli(
        "multiscale",
        "cube.zarr",
        "-o",
        "out.zarr",
        "--alpha",
        "1e-3",
        "--levels",
        3,
        "--sum-bands",
        "--keep-levels",
        "--json",
    )

    expected = skysift.multiscale(cube, alpha=1e-3, levels=3, sum_bands=True, keep_levels=True)
    xr.testing.assert_allclose(xr.open_zarr(tmp_path / "out.zarr"), expected)
    assert [row["scale_deg"] for row in summary["levels"]] == pytest.approx([8, 16, 32])
    assert "level 3" in cli("multiscale", "cube.zarr", "-o", "again.zarr").stdout
