import os
import subprocess
import warnings

import pytest
from cluster.services import until
from workflow.surveys import SCAN, Survey

import skysift
from skysift.cluster.profiles import QUEUES

AWKWARD = """it's a "survey" $(touch ran) 100%j é"""
SIZE = {"threads": 2, "memory": "8GiB"}


@pytest.mark.parametrize("cluster", ["laptop", "my queue's.yaml"])
def test_the_driver_runs_in_slurm_whatever_its_paths_hold(tmp_path, slurm, cli, cluster):
    survey = Survey(tmp_path / AWKWARD).with_cube()
    (survey.folder / "my queue's.yaml").write_text(
        f"type: slurm\nworkers: 1\nhost: 127.0.0.1\nqueue: main\nwalltime: 5min\ndirectory: {tmp_path}/jobs\n"
    )
    survey.describe(SCAN, head=f"cube: cube.zarr\ncluster: {cluster}")

    job = cli("submit", survey.file).stdout.strip()

    until(lambda: job not in slurm.jobs(), 180)
    log = (survey.products / f"_log/skysift-{job}.log").read_text()
    assert "pixels: published" in log, log
    assert skysift.info(survey.products / "pixels")["summary"]["tested"] == 2048
    assert not list(tmp_path.rglob("ran"))


def test_a_refused_job_is_an_error(survey, slurm):
    survey.describe(SCAN)
    (batch := survey.folder / "batch.yaml").write_text("type: slurm\nqueue: nowhere\n")

    with pytest.raises(skysift.SkysiftError, match=r"sbatch refused the job: .*partition"):
        skysift.submit_workflow(survey.file, batch=batch)


@pytest.mark.filterwarnings("ignore:The job does not ask")
@pytest.mark.parametrize("batch", QUEUES)
def test_a_dry_run_gives_a_script_that_passes_its_words_on_as_they_are(tmp_path, batch):
    survey = Survey(tmp_path / AWKWARD).with_cube()
    survey.describe(SCAN)
    (python := tmp_path / "a python").write_text('#!/bin/sh\nprintf "%s\\n" "$NOTE" "$@"\n')
    python.chmod(0o755)
    profile = f"type: {batch}\npython: ./a python\nenvironment: {{NOTE: $HOME; `x`}}\n"
    (tmp_path / "batch.yaml").write_text(profile)

    summary = skysift.submit_workflow(survey.file, batch=tmp_path / "batch.yaml", dry_run=True)

    said = subprocess.check_output(["bash", "-c", summary["script"]], text=True, cwd=tmp_path)
    assert said.splitlines() == ["$HOME; `x`", "-m", "skysift", "run", os.fspath(survey.file)]
    assert summary["job_id"] is None and not survey.products.exists()


@pytest.mark.parametrize(
    ("batch", "cluster", "options", "rows", "warned"),
    [
        ("type: lsf", "type: laptop", {}, ["#BSUB -J skysift-run"], []),
        ("type: slurm", "type: local\nworkers: 4\nmemory: 16GiB", {}, ["#SBATCH --mem=65G"], []),
        ("type: slurm", "type: local\nmemory: 8GiB", {"threads": 2}, ["#SBATCH --mem=17G"], []),
        ("type: slurm", "type: local\nworkers: 4", {"threads": 2}, [], ["asks for less than"]),
        ("type: pbs\nresources: nodes=1:ppn=16,mem=32gb", "", SIZE, ["#PBS -l nodes=1:ppn=2,mem=8192mb"], []),
        ("type: pbs\nresources: select=1:ncpus=16", "", SIZE, ["#PBS -l select=1:ncpus=2"], ["8,590 MB"]),
        (
            "type: sge\nresources: m_mem_free=2G,h_vmem=9G\ndirectives: -pe smp 16",
            "",
            SIZE,
            ["#$ -l m_mem_free=4096M,h_vmem=9G", "#$ -pe smp 2", "#$ -S /bin/bash"],
            [],
        ),
        ("type: sge", "", SIZE, ["#$ -l mem_free=8192M"], ["not ask for its 2 cores"]),
    ],
)
def test_the_job_asks_for_its_size_or_warns(survey, batch, cluster, options, rows, warned):
    survey.describe(SCAN, head="cube: cube.zarr\ncluster: cluster.yaml")
    (survey.folder / "cluster.yaml").write_text(cluster or batch)
    (file := survey.folder / "batch.yaml").write_text(batch)

    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
        script = skysift.submit_workflow(survey.file, batch=file, dry_run=True, **options)["script"]

    assert set(rows) <= set(script.splitlines()), script
    said = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert all(part in text for part, text in zip(warned, said, strict=True))
