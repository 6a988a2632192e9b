import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from samples import make_cube

from skysift import Distribution, InputError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("log", [False, True])
def test_a_mixture_is_the_weighted_sum_of_its_normalised_components(galaxy, tiny_tasks, lazy, log):
    disc, light = galaxy[0].drop_vars(galaxy[0].dims).fillna(0), galaxy[2]
    halo = (1e5 * np.sqrt(disc + 1)).transpose("z", "x", "t", "v")
    second = Distribution.from_log_density(np.log(halo) + 900) if log else Distribution(halo)
    parts = {"disc": Distribution(disc.chunk(v=4) if lazy else disc), "halo": second}
    joint = xr.concat([0.75 * disc / disc.sum(), 0.25 * halo / halo.sum()], "component") * light

    mixture = Distribution.mixture(parts, {"halo": 1, "disc": 3}).weighted(light)

    split = joint.sum(["t", "z"]) / joint.sum(["component", "t", "v", "z"])
    assert_allclose(mixture.p("component", "v", given="x"), split, rtol=1e-11)
    assert_allclose(mixture.p("v", given="x"), split.sum("component"), rtol=1e-11)
    means = mixture.mean("v", given="component")
    assert means.component.values.tolist() == ["disc", "halo"]
    assert_allclose(means, joint.v.weighted(joint).mean(disc.dims), rtol=1e-11)


def test_a_cubes_components_bring_their_own_masses():
    cube = make_cube(masked=True)
    cube = cube.assign(model_dif=cube.model, model_iso=("energy", [3.0, 2, 1])).drop_vars("model")
    used = cube.counts.notnull() & cube.model_dif.notnull() & cube.mask & (cube.exposure > 0)
    sums = np.array(
        [(cube[name] * used).astype(float).sum(["y", "x"]) for name in ("model_dif", "model_iso")]
    )
    p = cube.skysift.distribution("components").p("component", "energy")
    assert p.component.values.tolist() == ["dif", "iso"]
    assert_allclose(p, sums / sums.sum())
    assert_allclose(cube.skysift.distribution("model").p("energy"), sums.sum(0) / sums.sum())


def test_what_cannot_be_mixed_is_refused(galaxy):
    mass, edges, _ = galaxy
    d = Distribution(mass, edges)
    for components, weights, message in [
        ([d, d], [1], "a weight for each"),
        ([d, d], [1, -1], "none negative"),
        ({"a": d}, {"b": 1}, "a weight for each"),
        ([d, Distribution(mass.sum("z"))], None, "same dimension names"),
        ([d, Distribution(mass)], None, "edges of t differ"),
        ([d, mass], None, "skysift.Distribution"),
        ([Distribution.mixture([d])], None, "already"),
    ]:
        with pytest.raises(InputError, match=message):
            Distribution.mixture(components, weights)
