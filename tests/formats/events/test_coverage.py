import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from numpy.testing import assert_allclose

import skysift

GRID = {"center": (10, 20), "width": 2, "pixel_size": 1}
CLOCK = {"MJDREF": 51910.0, "TIMESYS": "TT"}


@pytest.fixture
def gti(table):
    def make(*spans, name="GTI", header=()):
        start, stop = np.array(spans, float).reshape(-1, 2).T
        return table(name, header, START=start, STOP=stop)

    return make


def binned(events, time_edges="0:400:100s", **options):
    return skysift.bin_events(events, time_edges=time_edges, **GRID, **options)


@pytest.mark.parametrize("seed", range(5))
def test_good_time_is_the_seconds_that_any_interval_of_any_list_holds(write, gti, seed):
    rng, is_good, files = np.random.default_rng(seed), np.zeros(1000, bool), []
    for _ in range(3):
        starts = rng.integers(0, 900, 4)
        spans = np.column_stack([starts, starts + rng.integers(1, 100, 4)])
        for start, stop in spans:
            is_good[start:stop] = True
        files.append(write(CLOCK, [gti(*spans)], TIME=starts + 0.5))

    cube = binned(files, "0:1000:50s", gti="own")

    assert_allclose(cube.exposure, is_good.reshape(20, 50).sum(axis=1), atol=1e-9)
    assert cube.exposure.attrs["units"] == "s"
    assert cube.skysift.summary()["good_time"] == pytest.approx(is_good.sum())
    days = binned(files, f"51910:{51910 + 1000 / 86400}:{50 / 86400}MJD", gti="own")
    assert_allclose(days.exposure, cube.exposure, atol=1e-4)
    assert (days.exposure > 0).values.tolist() == (cube.exposure > 0).values.tolist()


@pytest.mark.parametrize("key", ["DTCOR", "DEADC"])
def test_chips_are_averaged_and_dead_time_is_taken_off(write, gti, key):
    chips = [gti((0, 200), name="STDGTI01"), gti((50, 100), (150, 300), name="STDGTI02")]
    file = write({key: 0.9}, chips, TIME=[10.0, 250.0], CCDNR=[1, 2])

    assert_allclose(binned(file, gti="own").exposure, 0.9 * np.array([75, 75, 50, 0]))


def test_good_times_from_a_file_count_only_while_a_list_was_observing(write, gti, tmp_path):
    fits.HDUList([fits.PrimaryHDU(), gti((50, 1000))]).writeto(wanted := tmp_path / "gti.fits")
    with_gap = write((), [gti((0, 120), (180, 250))], TIME=[60.0, 200.0])
    stated = write({"TSTART": 0.0, "TSTOP": 250.0}, TIME=[60.0, 200.0])
    never_cut = write({"TSTART": 0.0, "TSTOP": 250.0}, [gti((0, 70))], TIME=[60.0, 200.0])

    assert_allclose(binned(with_gap, gti=wanted).exposure, [50, 40, 50, 0])
    assert_allclose(binned(stated, gti=wanted).exposure, [50, 100, 50, 0])
    assert_allclose(binned(never_cut, gti=wanted).exposure, [50, 100, 50, 0])
    assert_allclose(binned(write(TIME=[60.0, 200.0]), gti=wanted).exposure, [50, 100, 100, 0])


def test_without_gti_only_epochs_that_no_list_covers_are_masked(write, gti):
    gap = write((), [gti((0, 100), (200, 210))], TIME=[10.0])
    stray = write((), [gti((0, 100))], TIME=[10.0, 350.0])

    assert binned(gap).mask.values.tolist() == [True, False, True, False] and "exposure" not in binned(gap)
    assert binned(stray).mask.values.tolist() == [True, False, False, True]
    assert binned(write(TIME=[110.0, 290.0])).mask.values.tolist() == [False, True, True, False]
    assert "mask" not in binned(write({"TSTART": 0.0, "TSTOP": 400.0}, TIME=[110.0]))
    sky = skysift.bin_events(gap, time_edges="0:200:100s", pixel_size=20, projection="AIT")
    assert 0.5 < sky.mask[0].mean() < 0.9 and not sky.mask[1].any()


def test_a_length_alone_covers_the_data(write, gti):
    first = write(CLOCK, [gti((1000, 1500))], TIME=[1200.0])
    second = write(CLOCK, [gti((2100, 2500))], TIME=[2200.0, 2400.0])
    other_clock = write({"MJDREF": 51920.0}, TIME=[0.0, 86400.0])

    for length in ("500s", "0.5 ks", 500 * u.s):
        cube = binned([first, second], length, gti="own")
        assert cube.time_min.values.tolist() == [1000, 1500, 2000] and cube.time.attrs["units"] == "s"
        assert_allclose(cube.exposure, [500, 0, 400])
    for length in ("7d", "168h"):
        weeks = binned([first, other_clock], length)
        assert_allclose(weeks.time_min, 51910 + 1000 / 86400 + np.array([0, 7]), rtol=0, atol=1e-8)
        assert weeks.counts.sum(["y", "x"]).values.tolist() == [1, 2]
    assert binned(other_clock, "1d").counts.sum(["y", "x"]).values.tolist() == [1, 1]


def test_lengths_that_make_no_epochs_or_too_many_are_refused(write):
    with pytest.raises(skysift.OptionError, match="500s or 7d"):
        binned(write(TIME=[0.0]), "0s")
    with pytest.raises(skysift.OptionError, match="past the limit"):
        binned(write(TIME=[0.0, 1e9]), "1s")
    with pytest.raises(skysift.InputError, match="no time to cover"):
        binned(write(TIME=np.zeros(0)), "1s")


def test_an_exposure_map_that_is_added_later_is_shared_out_by_good_time(write, gti, tmp_path):
    file, store = write((), [gti((0, 150), (300, 350))], TIME=[10.0]), tmp_path / "cube.zarr"
    binned(file, gti="own", output=store)
    np.save(given := tmp_path / "map.npy", values := np.array([[4.0, 8], [0, 12]]))

    shared = skysift.read_fits(store, exposure=given, output=tmp_path / "shared.zarr")

    assert_allclose(shared.exposure, np.multiply.outer([0.5, 0.25, 0, 0.25], values))
    kept = skysift.read_fits(store)
    assert_allclose(kept.exposure[:, 0, 0], [100, 50, 0, 50])
    assert kept.mask[:, 0, 0].values.tolist() == [True, True, False, True]
    skysift.to_fits(store, tmp_path / "cube.fits")
    assert_allclose(skysift.read_fits(tmp_path / "cube.fits").exposure, kept.exposure)
    with pytest.warns(UserWarning, match="share it out"):
        skysift.read_fits(tmp_path / "shared.zarr", exposure=given)


def test_a_new_list_leaves_the_blocks_of_earlier_epochs(write, gti, tmp_path):
    (workflow := tmp_path / "workflow.yaml").write_text(
        "bin: {events: 'events*.fits', pixel_size: 0.5, time_edges: '0:400:100s', gti: own}\n"
        "output: products\nsteps: [{run: export}]\n"
    )
    write((), [gti((0, 100))], TIME=[10.0])
    skysift.run_workflow(workflow)
    write((), [gti((100, 170))], TIME=[110.0])

    step = skysift.run_workflow(workflow)["steps"]["cube"]

    assert step["computed"] == 4  # the list, and one epoch's counts, mask and exposure
    assert skysift.open_cube(step["path"]).exposure.values.tolist() == [100, 70, 0, 0]


@pytest.mark.parametrize("cut", ["own", None])
def test_a_model_of_all_epochs_together_is_tested_despite_those_not_covered(write, gti, tmp_path, cut):
    file, store = write((), [gti((0, 100), (200, 300))], TIME=[10.0, 210.0]), tmp_path / "cube.zarr"
    binned(file, gti=cut, output=store)
    np.save(model := tmp_path / "model.npy", np.full((2, 2), 0.5))
    lazy = binned(file, gti=cut).assign(model=(("y", "x"), np.load(model)))

    for cube in (lazy, lazy.compute(), skysift.read_fits(store, model=model, output=tmp_path / "both.zarr")):
        summary = skysift.scan(cube, sum_time=True).skysift.summary()
        assert (summary["tested"], summary["counts_total"], summary["model_total"]) == (4, 2, 2)
