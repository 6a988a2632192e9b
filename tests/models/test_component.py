import numpy as np
import pytest
import xarray as xr
from galaxies import template_cube
from numpy.testing import assert_allclose

import skysift
from skysift.models import Constant, Gaussian, PointSource, Sersic, Template

SPOT = {"x": 12.0, "y": 9.0, "q": 0.8, "pa": 1.0, "sigma": 2.0, "flux": 5.0}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sersic(re=3), "no parameter 're'. It has x, y"),
        (lambda: Sersic(fixed=["n"]), "sersic.n is fixed but has no value"),
        (lambda: Sersic(q=1.5), "sersic.q is 1.5"),
        (lambda: Sersic(q=1.5, bounds={"q": (0.1, 2)}), "sersic.q must lie within"),
        (lambda: Sersic(i_eff=0), "above 0"),
        (lambda: Sersic(x=np.nan), "sersic.x is nan"),
        (lambda: Sersic(bounds={"n": (4, 1)}), "leave no room"),
        (lambda: Sersic(bounds={"n": 4}), r"\(low, high\)"),
        (lambda: Sersic("a.b"), "name"),
        (lambda: Sersic(x=1).render((8, 8)), "Give y, q, pa"),
        (lambda: Gaussian(**SPOT).render((8, 0)), "shape such as"),
        (lambda: Gaussian(**SPOT).render(8), "needs an image"),
        (lambda: PointSource(x=1, y=1, flux=1).render((8, 8)), "Give `psf`"),
        (lambda: Template("dif", norm=1).render((8, 8)), "no variable 'model_dif'"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(skysift.InputError, match=message):
        make()


def test_rendering_on_a_cutout_uses_its_coordinates_and_exposure():
    sky = xr.Dataset({"exposure": (("y", "x"), np.full((20, 30), 3.0))}, {"y": range(20), "x": range(30)})

    image = Gaussian(**SPOT).render(sky.isel(y=slice(5, 15), x=slice(20, 8, -1)).chunk(4))

    assert_allclose(image, 3 * Gaussian(**SPOT).render((20, 30))[5:15, 20:8:-1], rtol=1e-12)
    assert_allclose(Constant(level=2, exposure=False).render(sky), 2)


def test_a_template_renders_from_its_cube():
    cube = template_cube()
    assert_allclose(Template("a", norm=3).render(cube), 3 * cube.model_a)
