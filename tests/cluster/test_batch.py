"""Submitting and cancelling, with stand-ins that answer as each batch system does."""

import os
import subprocess
import sys

import pytest
from cluster.services import HOST

import skysift
from skysift.cluster import batch
from skysift.cluster.profiles import QUEUES, Profile

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
BANNER = "echo '--> Verifying valid submit host (login3)...OK'; echo '2 of 9 jobs used'"
ACCEPTED = {
    "slurm": "Submitted batch job 71",
    "pbs": "71.head-1.example.org",
    "sge": 'Your job 71 ("skysift-1") has been submitted',
    "lsf": "Job <71> is submitted to queue <normal>.",
    "htcondor": "1 job(s) submitted to cluster 71.",
}
GONE = {
    "slurm": "scancel: error: Kill job error on job id 1: Invalid job id specified",
    "pbs": "qdel: Job has finished 1.head",
    "sge": 'denied: job "1" does not exist',
    "lsf": "Job <1>: Job has already finished",
    "htcondor": "Couldn't find/remove all jobs in cluster 1",
}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Gives the commands these bodies, and writes a profile."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def write(kind, submit=None, cancel='echo "$@" >>cancelled', place=f"host: {HOST}"):
        bodies = {
            "sbatch qsub bsub condor_submit": submit or f"echo '{ACCEPTED[kind]}'",
            "scancel qdel bkill condor_rm": cancel,
            "squeue": "echo 71",
        }
        for names, body in bodies.items():
            for name in names.split():
                (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
                (tmp_path / name).chmod(0o755)
        (tmp_path / "p.yaml").write_text(f"type: {kind}\nworkers: 1\ndirectory: jobs\n{place}\n")
        return tmp_path / "p.yaml"

    return write


@pytest.mark.parametrize(
    ("kind", "answer"), [*ACCEPTED.items(), ("slurm", "71;test"), ("sge", "71"), ("pbs", "71")]
)
def test_our_job_is_cancelled_whatever_a_banner_says(stand_in, tmp_path, kind, answer):
    with skysift.connect(stand_in(kind, f"{BANNER}; echo '{answer}'; {BANNER}")):
        pass

    assert (tmp_path / "cancelled").read_text().strip() == (answer if kind == "pbs" else "71")


@pytest.mark.parametrize("kind", QUEUES)
def test_a_worker_runs_from_what_was_submitted(stand_in, tmp_path, processes, kind):
    find = {"lsf": "cat", "htcondor": "cat $(sed -n 's/^executable = //p')"}.get(kind, 'cat "$1"')
    with skysift.connect(stand_in(kind, f"{find} >job.sh; echo '{ACCEPTED[kind]}'")) as client:
        processes.start("bash", tmp_path / "job.sh")
        client.wait_for_workers(1, timeout=90)


@pytest.mark.parametrize("kind", QUEUES)
def test_a_refusal_gives_its_reason(stand_in, tmp_path, kind):
    file = stand_in(kind, "echo 'No such queue.' >&2; exit 255")
    with pytest.raises(skysift.SkysiftError, match="refused the job: No such queue"), skysift.connect(file):
        pass

    assert not list(tmp_path.glob("jobs/*"))


def test_an_answer_without_an_id_cancels_no_other_job(stand_in, tmp_path):
    file = stand_in("slurm", BANNER)
    with pytest.raises(skysift.SkysiftError, match=r"gave no job id .*login3"), skysift.connect(file):
        pass

    assert not (tmp_path / "cancelled").exists()


@pytest.mark.parametrize("kind", QUEUES)
def test_a_failed_cancel_is_told_unless_the_job_had_ended(stand_in, tmp_path, kind):
    (tmp_path / "1").write_text(GONE[kind])
    (tmp_path / "2").write_text("Unable to contact the controller")
    stand_in(kind, cancel='cat "$1" >&2; exit 1')

    batch.cancel(Profile(kind, "test"), ["1"])
    with pytest.warns(RuntimeWarning, match=r"Unable to contact .* Run: \w+ 2 3$"):
        batch.cancel(Profile(kind, "test"), ["1", "2", "3"])


def test_a_host_name_that_leads_to_loopback_is_told_at_the_start(stand_in, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: HOST)
    told = pytest.warns(RuntimeWarning, match=r"other nodes cannot reach it.*`host`.*`interface`")
    with told, skysift.connect(stand_in("slurm", place="")):
        pass


@pytest.mark.parametrize("call", ["use()", "ThreadPoolExecutor().submit(use).result()"])
def test_any_thread_can_connect_and_ctrl_c_stays_as_it_was(stand_in, call):
    script = f"""
import signal, skysift
from concurrent.futures import ThreadPoolExecutor
def use():
    with skysift.connect({str(stand_in("slurm"))!r}):
        pass
before = signal.getsignal(signal.SIGINT)
{call}
assert signal.getsignal(signal.SIGINT) is before
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=90)


@pytest.mark.parametrize(
    ("directive", "variables"),
    [
        ("--clusters=far", {}),
        ("#SBATCH -M far", {}),
        ("--qos=low", {"SBATCH_CLUSTERS": "far"}),
        ("--qos=low", {"SLURM_CLUSTERS": "near,far"}),
    ],
)
def test_no_job_goes_to_a_slurm_cluster_that_scancel_would_miss(stand_in, monkeypatch, directive, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    profile = stand_in("slurm", "touch submitted", place=f"host: {HOST}\ndirectives: ['{directive}']")
    with pytest.raises(skysift.SkysiftError, match="export SLURM_CLUSTERS"), skysift.connect(profile):
        pass
    assert not os.path.exists("submitted")


def test_one_slurm_cluster_may_be_named_for_all_commands(stand_in, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_CLUSTERS", "far")
    with skysift.connect(stand_in("slurm", cancel='echo "$SLURM_CLUSTERS $@" >>cancelled')):
        pass
    assert (tmp_path / "cancelled").read_text() == "far 71\n"
