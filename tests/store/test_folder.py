import os
import uuid

import pytest

from skysift.store.locations import folder_at


@pytest.fixture(params=["disk", "fsspec"])
def folder(request, tmp_path):
    return folder_at(tmp_path / "a" if request.param == "disk" else f"memory://{uuid.uuid4().hex}/a")


def test_files_are_written_listed_and_removed(folder):
    sibling = folder.beside("{}b")
    for place, key in [(folder, "top"), (folder, "x/c/0/1"), (sibling, "other")]:
        place.write(key, b"ab", b"c")

    assert folder.read("x/c/0/1") == b"abc"
    assert folder.names() == ["top", "x"]
    assert dict(folder.files()) == {key: folder.stamp(key) for key in ("top", "x/c/0/1")}
    assert (folder / "top").is_file() and not folder.is_file()
    assert folder.holds(folder / "x") and not folder.holds(sibling)
    folder.clear()
    assert [folder.read("top"), folder.stamp("top"), folder.modified("top")] == [None] * 3
    assert not list(folder.files()) and sibling.names() == ["other"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    folder = folder_at(tmp_path)
    folder.write("a", b"old")
    with pytest.raises(TypeError):
        folder.write("a", b"new", None)

    assert folder.names() == ["a"] and folder.read("a") == b"old"


def test_a_stamp_sees_a_change_that_keeps_size_and_time(tmp_path):
    folder = folder_at(tmp_path)
    folder.write("a", b"old")
    before, status = folder.stamp("a"), os.stat(tmp_path / "a")
    while os.stat(tmp_path / "a").st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        (tmp_path / "a").write_bytes(b"new")
        os.utime(tmp_path / "a", ns=(status.st_atime_ns, status.st_mtime_ns))

    assert folder.stamp("a") != before


def test_a_name_shows_no_credentials():
    assert str(folder_at("memory://me:secret@host/a.zarr?token=secret")) == "memory://host/a.zarr"
