import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip("the public survey files are not in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def data(shared):
    return shared / "data"


@pytest.fixture
def cli(tmp_path):
    """Run the real command in the test's folder, check its exit status, and parse any JSON."""

    def run(*words, status=0):
        line = [sys.executable, "-m", "skysift", *map(str, words)]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr and "fault in skysift" not in done.stderr, done.stderr
        return json.loads(done.stdout) if "--json" in line and done.stdout else done

    return run


@pytest.fixture
def small_blocks(monkeypatch):
    """Keep tiny chunks as blocks of their own, so that a small cube has many."""
    monkeypatch.setattr("skysift.engine.grid.FEWEST_VOXELS", 1)


@pytest.fixture
def tiny_blocks(small_blocks, monkeypatch):
    """Blocks as small as the chunks, and so smaller than their reach."""
    from skysift.engine import grid

    monkeypatch.setattr(
        "skysift.engine.cube_passes.fit_grid", lambda sizes, arrays, *_: grid.fit_grid(sizes, arrays)
    )
