"""SIGKILL of the driver: the output is whole or absent, and the same command finishes the work."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from cluster.results import contents, counted

import skysift
from skysift.cli.main import cli as command_line
from skysift.store.folder import PARTIAL
from skysift.store.locations import folder_at

COMMANDS = ("ingest", "scan", "overwrite")
pytestmark = pytest.mark.filterwarnings("ignore:.*does not give its bands")


class Trial:
    """One command on one output, with what an undisturbed run makes of it."""

    def __init__(self, name, place, folder, bands, killer):
        self._killer, self._cube = killer, folder / "cube.zarr"
        self.out, self._replaces = folder_at(f"{place}/out.zarr"), name == "overwrite"
        sky = skysift.simulate((bands, 256, 512), output=self._cube)
        self._words = ["scan", str(self._cube), "--alpha", "0.01", *["--overwrite"] * self._replaces]
        if name == "ingest":
            self._words = ["ingest"]
            for variable in ("counts", "model"):
                fits.writeto(folder / f"{variable}.fits", np.asarray(sky[variable]))
                self._words += [f"--{variable}", str(folder / f"{variable}.fits")]
        self._words += ["-o", self.out.path]
        self.reset()
        self._old = contents(self.out.path) if self._replaces else None
        status, self.seconds = self._attempt()
        assert status == 0
        self._new = contents(self.out.path)

    def reset(self):
        self.out.clear()
        if self._replaces:
            skysift.scan(self._cube, output=self.out.path)

    def _attempt(self, **moment):
        print(json.dumps({"words": self._words, **moment}), file=self._killer.stdin, flush=True)
        return json.loads(self._killer.stdout.readline())

    def kill_and_finish(self, **moment):
        """What the kill left and how many blocks were reused, or None if the command ended first."""
        self.reset()
        status, _ = self._attempt(**moment)
        if status == 0:
            return None
        assert status == -signal.SIGKILL
        found, area = self._visible(), self.out.beside(".{}.work")
        keys = [key for key, _ in area.files() if not key.startswith("old/") and not key.endswith(PARTIAL)]
        finished = sum("/records/" in key for key in keys)

        with counted() as passes:
            command_line([*self._words, "--quiet"], standalone_mode=False)

        reused = sum(state.reused for state in passes)
        assert not passes if found == "new" else reused == finished, moment
        assert self._visible() == "new" and not list(area.files())
        return found, reused

    def _visible(self):
        try:
            seen = contents(self.out.path)
        except FileNotFoundError:
            with pytest.raises(skysift.SkysiftError):
                skysift.open_cube(self.out.path)
            return "nothing"
        report = skysift.verify(self.out.path)
        assert report["ok"] and not report["edited"]
        if self._old is not None and seen.identical(self._old):
            return "old"
        xr.testing.assert_identical(seen, self._new)
        return "new"


@pytest.fixture
def killer(tmp_path):
    """Starts on first use, after any fixture that sets the environment."""
    started = []

    def start():
        line = [sys.executable, Path(__file__).with_name("killer.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(line, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.communicate(timeout=60)


@pytest.mark.parametrize("name", COMMANDS)
def test_kills_at_random_moments(name, place, killer, tmp_path):
    """17 for each command on disk, and 5 on S3."""
    is_remote = place.startswith("s3")
    trial = Trial(name, place, tmp_path, 4 if is_remote else 16, killer())
    chance, longest, outcomes = random.Random(name), trial.seconds, []
    while len(outcomes) < (5 if is_remote else 17):
        seconds = chance.uniform(0, longest)
        if outcome := trial.kill_and_finish(seconds=seconds):
            outcomes.append(outcome)
        else:
            longest = seconds


def test_a_kill_before_each_change_to_the_disk_while_overwriting(killer, tmp_path):
    trial = Trial("overwrite", tmp_path, tmp_path, 2, killer())

    outcomes = list(itertools.takewhile(bool, (trial.kill_and_finish(change=n) for n in itertools.count())))

    assert [found for found, _ in itertools.groupby(found for found, _ in outcomes)] == [
        "old",
        "nothing",
        "new",
    ]
    assert {reused for _, reused in outcomes} == {0, 1, 2}
