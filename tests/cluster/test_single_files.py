"""Exports, reports and source tables under rival runs and kills, on disk and on a real S3 server."""

import os
import signal
import subprocess
import sys

import pytest
from samples import make_cube

import skysift
from skysift import OutputError
from skysift.engine import progress
from skysift.store.locations import folder_at
from skysift.store.single_file import claimed_file

COMMANDS = {
    "a.fits": lambda **options: skysift.to_fits(make_cube(), **options),
    "a.html": lambda **options: skysift.make_report(make_cube(), **options),
    "a.ecsv": lambda **options: skysift.detect(make_cube(), radius="1px", **options),
}
KILLED = """
import os, signal, sys
from skysift.store.single_file import claimed_file

with claimed_file(sys.argv[1], "sources", False, identity="recipe") as out, out.writing() as draft:
    out.work.write("record", b"block 0")
    open(draft, "w").close()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def meanwhile(action):
    """Call `action` once, while the first pass runs."""
    pending = [action]
    return progress.watching(lambda _: pending and pending.pop()())


@pytest.mark.parametrize("name", COMMANDS)
def test_a_second_run_on_one_file_is_refused(place, name):
    refusals = []

    def second():
        with pytest.raises(OutputError, match="Another run") as refusal:
            COMMANDS[name](output=f"{place}/{name}", overwrite=True)
        refusals.append(refusal)

    with meanwhile(second):
        COMMANDS[name](output=f"{place}/{name}")

    assert refusals and folder_at(place).names() == [name]


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("replacing", [False, True])
def test_a_users_file_that_appears_during_the_run_is_kept(place, name, replacing):
    folder = folder_at(place)
    if replacing:  # another table, since this very one would leave nothing to do
        COMMANDS[name](output=f"{place}/{name}", **({"alpha": 0.01} if name == "a.ecsv" else {}))

    with meanwhile(lambda: folder.write(name, b"mine")), pytest.raises(OutputError, match="never replaced"):
        COMMANDS[name](output=f"{place}/{name}", overwrite=True)

    kept = [".a.ecsv.work"] if name == "a.ecsv" else []  # the search need not be done again
    assert (folder.read(name), folder.names()) == (b"mine", [*kept, name])


@pytest.mark.parametrize("name", ["a.csv", "a.fits.gz"])
def test_a_seal_beside_the_file_or_under_compression_is_found(place, name):
    folder = folder_at(place)
    skysift.detect(make_cube(), radius="1px", output=f"{place}/{name}")
    first = folder.read(name)
    skysift.detect(make_cube(), radius="1px", alpha=0.01, output=f"{place}/{name}", overwrite=True)
    assert folder.read(name) != first


def test_a_run_that_lost_its_claim_publishes_nothing(place):
    with pytest.raises(OutputError, match="stalled"), claimed_file(f"{place}/a.fits", "maps", False) as out:  # noqa: SIM117
        with out.writing() as draft, open(draft, "w") as file:
            file.write("late")
            folder_at(f"{place}/.a.fits.work/claims").clear()

    assert folder_at(place).read("a.fits") is None


def test_the_next_run_takes_over_what_a_kill_left(place, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path_factory.mktemp("scratch")))
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    output = f"{place}/a.ecsv"
    assert subprocess.run([sys.executable, "-c", KILLED, output]).returncode == -signal.SIGKILL
    assert folder_at(place).names() == [".a.ecsv.work"]
    assert len(os.listdir(scratch)) == place.startswith("s3")

    with pytest.raises(KeyboardInterrupt), claimed_file(output, "sources", False, identity="recipe") as out:
        assert out.work.read("record") == b"block 0"
        raise KeyboardInterrupt
    assert out.work.read("record") == b"block 0"
    COMMANDS["a.ecsv"](output=output)

    assert (folder_at(place).names(), os.listdir(scratch)) == (["a.ecsv"], [])
