import numpy as np
import pytest
import xarray as xr
from samples import make_cube, unmasked

import skysift


def test_a_seed_gives_one_sky_on_either_driver(tmp_path):
    lazy = skysift.simulate((2, 1100, 300), seed=4)
    xr.testing.assert_equal(skysift.simulate("2,1100,300", seed=4, output=tmp_path / "a.zarr"), lazy)
    assert not lazy.counts.equals(skysift.simulate((2, 1100, 300), seed=5).counts)


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (2, 3, 10, 40)])
def test_any_shape_is_a_cube(shape):
    assert skysift.scan(skysift.simulate(shape)).residual.compute().shape == shape


def test_the_model_lacks_the_bubbles_and_the_listed_sources_and_nothing_else():
    sky = skysift.simulate((8, 450, 900))
    cube, where = sky.compute(), sky.skysift.sky_coords()
    excess, model = (cube.counts - cube.model).sum("energy").values, cube.model.sum("energy").values
    sources = sky.skysift.summary()["unmodelled_sources"]
    y, x = np.indices(excess.shape)
    near = [np.hypot((x - s["x"]) * np.cos(np.radians(s["glat"])), y - s["y"]) < 6 for s in sources]
    lon, lat, clear = where.l.wrap_at("180d").deg, abs(where.b.deg), ~np.any(near, axis=0)

    def sigmas(region):
        return excess[region].sum() / np.sqrt(model[region].sum())

    assert min(map(sigmas, near)) > 5
    assert sigmas(clear & (abs(lon) < 15) & (lat > 15) & (lat < 45)) > 10
    assert abs(sigmas(clear & (abs(lon) > 45))) < 4
    assert float((cube.counts == 0).mean()) == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("shape", ["100", "1,2,3,4,5", "0,5", "a,b", (10**7,) * 3])
def test_impossible_shapes_are_refused(shape):
    with pytest.raises(skysift.OptionError, match="shape must be"):
        skysift.simulate(shape)


def test_counts_like_a_cubes_are_poisson_about_its_model_for_any_chunks(small_blocks):
    cube = make_cube((3, 60, 70), level=5, masked=True)

    drawn = skysift.simulate(like=cube, seed=1)

    used = unmasked(cube)[0].notnull()
    assert (unmasked(drawn)[0].notnull() == used).all()
    pulls = ((drawn.counts - cube.model) / np.sqrt(cube.model)).where(used & (cube.model > 0.5))
    assert abs(pulls.mean()) < 0.04 and pulls.std() == pytest.approx(1, abs=0.03)
    assert (skysift.simulate(like=cube.chunk(y=7, energy=1), seed=1).counts == drawn.counts).all()
    assert (skysift.simulate(like=cube, seed=2).counts != drawn.counts).any()
    assert skysift.simulate(like=cube[["model"]]).counts.sum() > drawn.counts.sum()
    with pytest.raises(skysift.OptionError, match="Drop --shape"):
        skysift.simulate((4, 4), like=cube)
