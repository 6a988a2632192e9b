import numpy as np
import pytest
import zarr
from samples import make_cube, save

import skysift
from skysift import DamageError


@pytest.fixture
def store(tmp_path):
    """A cube that skysift wrote, with chunks small enough to damage every byte."""
    skysift.simulate((2, 3, 4), output=tmp_path / "cube.zarr")
    return tmp_path / "cube.zarr"


def chunks_of(store):
    files = (file.relative_to(store) for file in store.rglob("*") if file.is_file())
    return sorted(key.as_posix() for key in files if key.parts[1:2] == ("c",))


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :]


def assert_found(store, key, fault):
    report = skysift.verify(store)
    assert (report["ok"], report[fault], report["damaged"] + report["missing"]) == (False, [key], [key])
    with pytest.raises(DamageError, match=f"{key} is {fault}"):
        skysift.open_cube(store).load()


def test_every_flipped_byte_and_every_truncation_of_a_chunk_is_found(store):
    for key in ("counts/c/0/0/0", "model/c/0/0/0"):
        sound = (store / key).read_bytes()
        for place in range(len(sound)):
            for data in (flipped(sound, place), sound[:place]):
                (store / key).write_bytes(data)
                assert_found(store, key, "damaged")
        (store / key).write_bytes(sound)

    assert skysift.verify(store)["ok"]


def test_damage_to_any_chunk_stops_a_scan(store, tmp_path):
    assert len(chunks_of(store)) == skysift.verify(store)["chunks"] > 2
    for key in chunks_of(store):
        sound = (store / key).read_bytes()
        for data in (flipped(sound, len(sound) // 2), sound[:-1], bytes(len(sound)), None):
            (store / key).unlink() if data is None else (store / key).write_bytes(data)
            assert_found(store, key, "missing" if data is None else "damaged")
            with pytest.raises(DamageError, match=key):
                skysift.scan(store, output=tmp_path / "out.zarr")
        (store / key).write_bytes(sound)

    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize("key", ["zarr.json", "counts/zarr.json", ".skysift/manifest"])
def test_damaged_metadata_is_found(store, key):
    sound = (store / key).read_bytes()
    for data in [sound[:-5], b"", *(flipped(sound, place) for place in range(0, len(sound), 97))]:
        (store / key).write_bytes(data)
        assert_found(store, key, "damaged")
    (store / key).unlink()
    assert_found(store, key, "missing")


def test_a_lost_chunk_of_text_is_found(tmp_path):
    cube = make_cube().assign_coords(label=("energy", ["soft", "medium", "hard"]))
    skysift.scan(cube, output=tmp_path / "out.zarr")
    assert skysift.verify(tmp_path / "out.zarr")["without_checksum"] == 0
    (tmp_path / "out.zarr/label/c/0").unlink()

    assert skysift.verify(tmp_path / "out.zarr")["missing"] == ["label/c/0"]


def test_the_command_names_each_fault_and_fails(store, cli):
    (store / "counts/c/0/0/0").unlink()
    (store / "model/c/0/0/0").write_bytes(b"junk")

    printed = cli("verify", store, status=1).stdout

    assert printed.splitlines() == ["damaged: model/c/0/0/0", "missing: counts/c/0/0/0"]


def test_an_edit_with_zarr_is_not_damage(store):
    assert not skysift.verify(store)["edited"]
    zarr.open_array(store / "counts", mode="r+")[0, 0, 0] = 99

    report = skysift.verify(store)

    assert report["ok"] and report["edited"]


def test_in_another_store_a_missing_chunk_is_the_fill_value(tmp_path):
    store = save(make_cube(), tmp_path / "theirs.zarr", {"energy": 1})
    (store / "counts/c/0/0/0").unlink()
    (store / "model/c/1/0/0").write_bytes(b"junk")

    report = skysift.verify(store)

    assert (report["missing"], report["damaged"], report["without_checksum"]) == ([], ["model/c/1/0/0"], 6)
    assert not np.any(skysift.open_cube(store).counts[0])
