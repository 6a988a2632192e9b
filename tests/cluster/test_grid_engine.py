"""Real Grid Engine jobs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from cluster import services
from cluster.results import assert_same
from cluster.services import HOST, until

PROFILES = Path(__file__).parents[2] / "deploy/profiles"
SCAN = """
import os, sys, skysift
with skysift.connect("sge.yaml") as client:
    skysift.scan(sys.argv[1], output="out.zarr")
    print(*set(client.run(os.getenv, "NSLOTS").values()), flush=True)
    os.system("qstat -r")
"""


@pytest.fixture(scope="module")
def sge(tmp_path_factory):
    with services.GridEngine(tmp_path_factory.mktemp("sge")) as daemons:
        daemons.launch()
        yield daemons


def write_profile(folder, text):
    (folder / "sge.yaml").write_text(f"{text}\nhost: {HOST}\ndirectory: jobs\n")


@pytest.mark.parametrize("is_shipped", [True, False])
def test_workers_get_a_slot_for_each_thread(sge, survey, tmp_path, is_shipped):
    shipped = (PROFILES / "sge.yaml").read_text().replace("workers: 32", "workers: 2").replace("4GB", "1GB")
    write_profile(
        tmp_path, shipped if is_shipped else "type: sge\nworkers: 1\nthreads: 4\nmemory: 2GB\ndirectives: -V"
    )

    slots, _, queue = sge.run(sys.executable, "-c", SCAN, survey.cube, cwd=tmp_path).partition("\n")

    assert slots == "4" and "mem_free=477M" in queue
    assert_same(tmp_path / "out.zarr", survey.maps)
    assert until(lambda: not sge.run("qstat")) and not list(tmp_path.glob("jobs/*"))


def test_submit_refuses_where_compute_nodes_cannot_submit(sge, survey, tmp_path):
    write_profile(tmp_path, "type: sge\nworkers: 1\nmemory: 1GB\ndirectives: -V")
    (tmp_path / "w.yaml").write_text(
        f"cube: {survey.cube}\noutput: out\ncluster: sge.yaml\nsteps: [{{run: scan}}]"
    )
    submit = [sys.executable, "-m", "skysift", "submit", "w.yaml"]
    sge.run(*submit, cwd=tmp_path)
    until(lambda: list(tmp_path.glob("out/_log/*.json")) and not sge.run("qstat"), 180)
    assert_same(tmp_path / "out/scan/v000001", survey.maps)

    sge.run("qconf", "-ds", "localhost")
    try:
        options = {"env": os.environ | sge.environment, "capture_output": True, "text": True}
        done = subprocess.run([*sge.inside, *submit], cwd=tmp_path, **options)
    finally:
        sge.run("qconf", "-as", "localhost")

    assert done.returncode == 1 and "compute nodes localhost are no submit hosts" in done.stderr
