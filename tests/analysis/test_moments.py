import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from samples import make_cube, save, unmasked

import skysift
from skysift import InputError
from skysift.analysis.distribution.marginals import PartialSums
from skysift.schema import band_coords

EDGES = np.geomspace(1, 100, 6)


@pytest.fixture
def cube():
    return make_cube((2, 5, 12, 14), level=0.4, masked=True).assign_coords(
        band_coords(EDGES[:-1], EDGES[1:], "GeV")
    )


@pytest.fixture
def shared_out(monkeypatch, small_blocks):
    monkeypatch.setattr("skysift.analysis.distribution.marginals.PART_CELLS", 100)


def plain(values, given):
    """The total, mean and variance of the energy."""
    values, others = values.fillna(0), [dim for dim in values.dims if dim not in given]
    energy = values.energy.weighted(values)
    maps = {"total": values.sum(others), "mean": energy.mean(others), "variance": energy.var(others)}
    return xr.Dataset(maps).transpose(*given)


def check(result, expected):
    for name, values in expected.items():
        assert result[name].dims == values.dims
        assert_allclose(result[name], values, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("given", [None, ["x", "y"], ["time"], []])
@pytest.mark.parametrize("form", ["memory", "dask", "store"])
def test_every_driver_leaves_out_masked_pixels(cube, tmp_path, shared_out, form, given):
    expected = plain(unmasked(cube)[0], ["time", "y", "x"] if given is None else given)
    chunks = {"time": 1, "energy": 2, "y": 7}
    source = {"memory": cube, "dask": cube.chunk(chunks)}.get(form) or save(cube, tmp_path / "in", chunks)

    direct = skysift.moments(source, of="energy", given=given)
    stored = skysift.moments(source, of="energy", given=given, output=tmp_path / "out")

    assert (direct["mean"].chunks is None) == (form == "memory")
    for result in (direct, stored, xr.open_zarr(tmp_path / "out")):
        check(result, expected)
    assert stored.skysift.summary() == direct.skysift.summary()
    assert stored.skysift.summary()["empty"] == (expected.total == 0).sum()


def test_planes_too_large_to_hold_are_taken_a_few_bands_and_rows_at_a_time(cube, tmp_path, monkeypatch):
    monkeypatch.setattr("skysift.engine.grid.FEWEST_VOXELS", 1)
    monkeypatch.setattr("skysift.analysis.distribution.marginals.MOST_CONDITIONS", 70)
    monkeypatch.setattr("skysift.analysis.distribution.statistics.HELD_SUMS", 120)
    store = save(cube, tmp_path / "in", {"time": 1, "energy": 1})
    result = skysift.moments(store, of="energy", given="y,x", output=tmp_path / "out")
    assert result["mean"].chunks == ((4, 4, 4), (14,))
    check(result, plain(unmasked(cube)[0], ["y", "x"]))


def test_each_component_gets_maps_of_its_own(cube, tmp_path):
    model = unmasked(cube)[1]
    store = save(cube.assign(model_a=cube.model / 4, model_b=cube.model * 0.75), tmp_path / "in", {"y": 6})
    result = skysift.moments(
        store, of="energy", given="component,x", variable="components", output=tmp_path / "out"
    )
    check(result.sel(component="a"), plain(model / 4, ["x"]))
    assert list(result.component.values) == ["a", "b"]


def test_the_model_can_be_weighted_by_a_variable_or_a_coordinate(cube):
    model = unmasked(cube)[1]
    for weights in ("exposure", "energy", cube.energy**2):
        result = cube.skysift.moments(of="energy", given="y", variable="model", weights=weights)
        check(result, plain(model * (cube[weights] if isinstance(weights, str) else weights), ["y"]))


def test_the_maps_are_those_of_the_distribution(cube):
    d, given = cube.skysift.distribution(), ["y", "x"]
    centres = xr.DataArray((EDGES[1:] + EDGES[:-1]) / 2, dims="energy")
    result = cube.skysift.moments(of="energy", given=given, moments="skewness, L-kurtosis, l_moment3, l_mean")
    assert_allclose(result.skewness, d.skewness("energy", given))
    assert_allclose(result.l_kurtosis, d.l_kurtosis("energy", given), atol=1e-13)
    assert_allclose(result.l_moment3, d.l_moment("energy", 3, given), atol=1e-13)
    assert_allclose(result.l_mean, d.p("energy", given=given, density=False) @ centres, rtol=1e-12)
    assert result.l_mean.units == "GeV"


def test_the_command_stores_maps_with_their_sky(cli, tmp_path):
    sky = skysift.simulate((4, 18, 36), output=tmp_path / "sky.zarr").compute()
    summary = cli("moments", "sky.zarr", "--of", "energy", "--given", "y,x", "-o", "maps.zarr", "--json")
    maps = xr.open_zarr(tmp_path / "maps.zarr")
    check(maps, plain(sky.counts, ["y", "x"]))
    assert maps.sky.attrs == sky.sky.attrs and maps.x.variable.equals(sky.x.variable)
    assert summary["conditions"] == 18 * 36 and summary["moments"][1] == "mean"


def test_a_broken_run_resumes(cube, tmp_path, shared_out, monkeypatch):
    store, done, run = save(cube, tmp_path / "in", {"time": 1, "y": 3}), [], PartialSums.run

    def run_some(step, block, *rest):
        if len(done) == most:
            raise RuntimeError("power cut")
        done.append(block.index)
        return run(step, block, *rest)

    monkeypatch.setattr(PartialSums, "run", run_some)
    monkeypatch.setattr("skysift.engine.scheduling.CPU_COUNT", 1)
    most = 3
    with pytest.raises(RuntimeError, match="power cut"):
        skysift.moments(store, of="energy", given="none", output=tmp_path / "out")
    most = None
    check(
        skysift.moments(store, of="energy", given="none", output=tmp_path / "out"),
        plain(unmasked(cube)[0], []),
    )
    assert len(done) == len(set(done)) == 8


def test_other_bands_make_another_result(cube, tmp_path):
    cube = cube.drop_vars(["energy_min", "energy_max"])
    cube.skysift.moments(of="energy", output=tmp_path / "out")
    moved = cube.assign_coords(energy=cube.energy * 2)
    result = moved.skysift.moments(of="energy", output=tmp_path / "out", overwrite=True)
    check(result, plain(unmasked(moved)[0], ["time", "y", "x"]))


def test_a_cluster_gives_the_same_maps(cube, tmp_path, shared_out):
    from distributed import Client

    store = save(cube, tmp_path / "in", {"time": 1, "y": 6})
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with Client(processes=False, n_workers=1, threads_per_worker=2, **options):
        for name, given in [("map", ["y", "x"]), ("scalar", [])]:
            result = skysift.moments(store, of="energy", given=given, output=tmp_path / name)
            check(result, plain(unmasked(cube)[0], given))
        held = cube.counts.chunk(y=6).persist()
        assert_allclose(
            skysift.Distribution(held).p(*held.dims, density=False), (held / held.sum()).fillna(0)
        )


def test_model_noise_is_read_as_zero(cube):
    noisy = cube.assign(model=cube.model.where(cube.energy > 2, -1e-5))
    assert (noisy.skysift.distribution("model").p("energy")[0] == 0).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda c: c.assign(counts=c.counts + 0.5), {}, "counts holds .* at time=0, energy=0"),
        (lambda c: c.assign(model=-c.model), {"variable": "model"}, "model holds -"),
        (lambda c: c.assign(model=c.model.sum("energy")), {"variable": "model"}, "no energy dimension"),
        (lambda c: c.assign_coords(energy_max=c.energy_max * 2), {}, "overlap"),
        (lambda c: c, {"of": "v"}, "no dimension 'v'"),
        (lambda c: c, {"given": "energy,x"}, "own conditions"),
        (lambda c: c, {"moments": "median"}, "no moment 'median'"),
        (lambda c: c, {"variable": "flux"}, "no variable 'flux'"),
        (lambda c: c, {"variable": "components"}, "no components"),
        (lambda c: c, {"weights": "light"}, "no variable 'light'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(cube, change, options, message):
    with pytest.raises(InputError, match=message):
        skysift.moments(change(cube), **{"of": "energy", **options})


@pytest.mark.parametrize("weighted", [False, True])
def test_bands_choose_as_a_selection_does(weighted):
    cube = make_cube((5, 6, 7), masked=True)
    weights = xr.DataArray(np.arange(1.0, 6), dims="energy") if weighted else None
    cube = cube.assign_coords(energy=[1.0, 2, 4, 8, 16])
    chosen = skysift.moments(cube, of="energy", bands="1,3-4", weights=weights)
    part = skysift.moments(
        cube.isel(energy=[1, 3, 4]), of="energy", weights=weights[[1, 3, 4]] if weighted else None
    )
    xr.testing.assert_allclose(chosen, part)
