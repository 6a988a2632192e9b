import shutil

import pytest
import xarray as xr
import zarr
from cluster.results import assert_same, counted, midway, records
from samples import make_cube, save

import skysift
from skysift import DamageError, InputError, OutputError
from skysift.analysis.corrections import Cut
from skysift.analysis.scan import PixelTest
from skysift.analysis.tallies import Planes
from skysift.cube.selection import select
from skysift.engine.cube_passes import CleanCube
from skysift.engine.plans import MapPlan
from skysift.engine.targets import analysis

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def cube(tmp_path):
    return save(make_cube((12, 20, 30)), tmp_path / "cube.zarr", {"energy": 1})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def interrupted(cube, out, **options):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), midway(interrupt):
        skysift.scan(cube, output=out, **options)


def test_the_same_command_has_nothing_to_do_and_another_needs_overwrite(cube, out, tmp_path):
    skysift.scan(cube, output=out)
    with counted() as passes:
        skysift.scan(cube, output=out)
    with pytest.raises(OutputError, match="--overwrite"):
        skysift.scan(cube, output=out, alpha=0.1)

    assert not passes
    assert skysift.scan(cube, output=out, alpha=0.1, overwrite=True).skysift.summary()["alpha"] == 0.1
    assert sorted(file.name for file in tmp_path.iterdir()) == ["cube.zarr", "out.zarr"]


def test_the_old_result_stays_until_its_successor_is_whole(cube, out, tmp_path):
    skysift.scan(cube, output=out)
    old = shutil.copytree(out, tmp_path / "old.zarr")
    interrupted(cube, out, alpha=0.1, overwrite=True)

    assert_same(out, old)


@pytest.mark.parametrize("change", ["options", "input"])
def test_old_and_new_are_never_mixed(cube, out, tmp_path, change):
    interrupted(cube, out, alpha=0.1 if change == "options" else 0.01)
    if change == "input":
        save(make_cube((12, 20, 30), seed=1), cube, {"energy": 1}, mode="w")
    with counted() as passes:
        skysift.scan(cube, output=out, alpha=0.01)
    skysift.scan(cube, output=tmp_path / "fresh.zarr", alpha=0.01)

    assert passes[-1].reused == 0 and not (tmp_path / ".out.zarr.work").exists()
    assert_same(out, tmp_path / "fresh.zarr")


def test_a_resumed_run_redoes_a_block_whose_chunk_was_lost(cube, out, tmp_path):
    interrupted(cube, out)
    finished = records(tmp_path)
    (finished[0].parents[3] / "residual/c" / finished[0].name.replace(".", "/")).write_bytes(b"")
    with counted() as passes:
        skysift.scan(cube, output=out)

    assert passes[-1].reused == len(finished) - 1
    assert skysift.verify(out)["ok"]


def test_a_summary_of_a_pass_does_not_stand_for_its_maps(cube, out):
    @analysis(version=1)
    def twice(cube, output, overwrite=False):
        selected = select(cube)
        test = PixelTest(selected, Planes.of(selected), Cut(0.01, "none", 0.005, -5.3), False, None)

        def passes(runner):
            runner.run(test)
            return [test]

        return MapPlan(selected, passes)

    with pytest.raises(ZeroDivisionError), midway(lambda: 1 / 0):
        twice(cube, out)
    twice(cube, out)

    assert skysift.verify(out)["ok"]


def test_a_damaged_result_is_made_again_but_an_edited_one_is_kept(cube, out):
    skysift.scan(cube, output=out)
    (out / "residual/c/3/0/0").write_bytes(b"damage")
    skysift.scan(cube, output=out)
    assert skysift.verify(out)["ok"]

    shutil.copy(out / "signed_logp/c/0/0/0", out / "signed_logp/c/1/0/0")
    (out / "signed_logp/c/3/0/0").write_bytes(b"damage")
    assert skysift.verify(out)["edited"]
    with pytest.raises(OutputError, match="--overwrite"):
        skysift.scan(cube, output=out)


def test_a_chunk_that_zarr_masked_entirely_is_not_made_again_unasked(cube, out):
    skysift.scan(cube, output=out)
    zarr.open_array(out / "residual")[3] = float("nan")
    with pytest.raises(OutputError, match=r"write_empty_chunks.*--overwrite"):
        skysift.scan(cube, output=out)
    skysift.scan(cube, output=out, overwrite=True)
    assert skysift.verify(out)["ok"]


def test_what_skysift_did_not_write_is_never_replaced(cube, out, tmp_path):
    skysift.scan(cube, output=out)
    copy = save(xr.open_zarr(out).drop_encoding(), tmp_path / "copy.zarr")  # it has our attributes
    (tmp_path / "notes.txt").write_text("mine")
    for target in (copy, tmp_path / "notes.txt"):
        with pytest.raises(OutputError, match="did not write it"):
            skysift.scan(cube, output=target, overwrite=True)

    late = tmp_path / "late"
    with pytest.raises(OutputError, match="did not write it"), midway(lambda: shutil.copytree(copy, late)):
        skysift.scan(cube, output=late, overwrite=True)
    assert_same(late, copy)


def test_an_input_is_never_changed(cube, tmp_path):
    (tmp_path / "link").symlink_to(cube)
    for target in (cube, cube / "inside", tmp_path, tmp_path / "link"):
        with pytest.raises(OutputError, match="an input is never changed"):
            skysift.scan(cube, output=target, overwrite=True)


def test_input_that_changes_during_the_run_publishes_nothing(cube, out, tmp_path):
    def change():
        shutil.copy(cube / "counts/c/5/0/0", cube / "spare")
        (cube / "spare").replace(cube / "counts/c/0/0/0")

    with pytest.raises(InputError, match="changed while it was being read"), midway(change):
        skysift.scan(cube, output=out)

    assert [file.name for file in tmp_path.iterdir()] == ["cube.zarr"]


def test_a_reader_of_a_replaced_result_never_mixes_the_two(cube, out):
    old = skysift.scan(cube, output=out)
    skysift.scan(cube, output=out, alpha=0.1, overwrite=True)

    with pytest.raises((InputError, DamageError), match="was replaced"):
        old.residual.compute()


def test_an_output_below_a_file_is_explained(cube, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="cannot be written"):
        skysift.scan(cube, output=tmp_path / "file/out.zarr")


def test_an_option_that_was_added_since_leaves_a_result_done_at_its_default(cube, out):
    @analysis(version=1, name="copy")
    def before(cube, output, overwrite=False):
        return MapPlan(selected := select(cube), [CleanCube(selected)])

    @analysis(version=1, name="copy")
    def after(cube, output, overwrite=False, level=1.0):
        return MapPlan(selected := select(cube), [CleanCube(selected)])

    before(cube, out)
    with counted() as passes:
        after(cube, out)
    assert not passes
    with pytest.raises(OutputError, match="another result"):
        after(cube, out, level=2.0)
