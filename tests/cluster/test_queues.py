"""Real Slurm jobs. PBS, LSF and HTCondor are checked as far as their job scripts; see also test_batch."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import psutil
import pytest
from cluster.results import assert_same, midway, slow_down
from cluster.services import HOST, is_gone, listening_hosts, output, until
from distributed import Security

import skysift
from skysift.cluster.clients import unreachable
from skysift.cluster.job_scripts import worker_job
from skysift.cluster.profiles import QUEUES, Profile, load_profile

DEPLOY = Path(__file__).parents[2] / "deploy"
AWKWARD = 'it\'s "$(touch pwned)" `touch pwned`; $HOME %s'


def whole_text(profile, folder):
    job = worker_job(profile, f"tls://{HOST}:1", folder, "job0")
    return job.script + job.description("job.sh")


@pytest.fixture
def profile(tmp_path):
    def write(*rows):
        file = tmp_path / "slurm.yaml"
        file.write_text("\n".join(["type: slurm", f"host: {HOST}", "directory: jobs", *rows]))
        return file

    return write


def test_slurm_jobs_give_the_result_of_threads_on_s3(slurm, profile, bucket, survey, tmp_path):
    file = profile("workers: 2", "workers_per_job: 2", "queue: main", f"environment:\n  NOTE: {AWKWARD}")
    with skysift.connect(file) as client:
        skysift.simulate((96, 256, 512), output=f"{bucket}/cube.zarr")
        skysift.scan(f"{bucket}/cube.zarr", output=f"{bucket}/out.zarr")
        client.wait_for_workers(2, timeout=90)
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]

        assert set(client.run(os.getenv, "SLURM_JOB_ID").values()) == set(slurm.jobs())
        assert set(client.run(os.getenv, "NOTE").values()) == {AWKWARD}
        assert listening_hosts([psutil.Process(), workers[0].parent(), *workers]) == {HOST}
        assert "CERTIFICATE" in unreachable(client.scheduler.address, Security.temporary())
        (key,) = tmp_path.glob("jobs/*/tls.key")
        assert not (key.stat().st_mode | key.parent.stat().st_mode) & 0o077

    assert not slurm.jobs("--states=PENDING,RUNNING")
    assert until(lambda: all(map(is_gone, workers)), 30)
    assert not list(tmp_path.glob("jobs/*"))
    assert_same(f"{bucket}/out.zarr", survey.maps)


def test_a_cancelled_job_is_replaced_and_does_not_change_the_result(slurm, profile, survey, tmp_path):
    cancelled = []

    def cancel():
        cancelled.extend(slurm.jobs())
        slurm.run("scancel", *cancelled)
        until(lambda: not set(cancelled) & set(slurm.jobs()))

    with skysift.connect(profile("workers: 1")) as client, midway(cancel):
        slow_down(client)
        skysift.scan(survey.cube, output=tmp_path / "out.zarr")
        (successor,) = client.run(os.getenv, "SLURM_JOB_ID").values()

    assert successor not in cancelled
    assert_same(tmp_path / "out.zarr", survey.maps)


def test_a_renamed_job_keeps_its_place_in_the_queue(slurm, profile, monkeypatch):
    monkeypatch.setenv("SBATCH_JOB_NAME", "mine")
    with skysift.connect(profile("workers: 1", "directives: --hold")):
        first = slurm.jobs("--name=mine")
        time.sleep(4)  # for two looks at the queue

        assert first and slurm.jobs() == first


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["directives: --hold", "wait: 2s"], "The slurm queue granted none"),
        (["queue: absent"], "invalid partition"),
        (["python: /absent/python"], "ended before their workers connected. One said: "),
        (["directives: --hold", "threads: 2", "memory: 2MB"], "but a worker of this profile has 2 MB"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_leaves_no_job(
    slurm, profile, cli, survey, tmp_path, rows, message
):
    done = cli("scan", survey.cube, "-o", "out.zarr", "--cluster", profile("workers: 2", *rows), status=1)

    assert message in done.stderr
    assert not slurm.jobs("--states=PENDING,RUNNING")
    assert not list(tmp_path.glob("jobs/*/tls.*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_running_and_pending_jobs(slurm, profile, processes, endless_cube, tmp_path, number):
    file = profile("workers: 3", "memory: 9GB")  # the node has room for one
    driver = processes.start(
        sys.executable, "-m", "skysift", "scan", endless_cube, "-o", "out", "--cluster", file
    )
    until(lambda: slurm.jobs("--states=RUNNING") and len(slurm.jobs()) == 3)
    driver.send_signal(number)

    assert driver.wait(60) != 0
    assert not slurm.jobs("--states=PENDING,RUNNING")
    assert not list(tmp_path.glob("jobs/*/tls.*"))


def test_the_example_sbatch_script_scans_in_its_allocation(slurm, survey, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    line = [
        "sbatch",
        "--wait",
        "--cpus-per-task=2",
        "--mem=4G",
        DEPLOY / "scan.sbatch",
        survey.cube,
        "a b.zarr",
    ]
    output(*line, cwd=tmp_path, env=os.environ | {"PATH": path})

    assert_same(tmp_path / "a b.zarr", survey.maps)


def test_a_missing_batch_system_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(skysift.SkysiftError, match="needs the command qsub"), skysift.connect("pbs"):
        pass


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("slurm", ["#SBATCH -p compute", "#SBATCH -t 02:00:00", "#SBATCH --cpus-per-task=16"]),
        ("pbs", ["#PBS -q workq", "#PBS -l walltime=02:00:00", "#PBS -V"]),
        ("sge", ["#$ -l h_rt=02:00:00", "#$ -V", "#$ -S /bin/bash"]),
        ("lsf", ["#BSUB -q normal", "#BSUB -W 02:00\n", "#BSUB -n 16", '#BSUB -R "rusage[mem=32000]"']),
        ("htcondor", ["MY.DaskWorkerCores = 2", 'requirements = (OpSys == "LINUX")', "getenv = PATH, "]),
    ],
)
def test_example_profiles_ask_for_what_they_say(kind, expected, tmp_path):
    example = load_profile(DEPLOY / f"profiles/{kind}.yaml")
    script = whole_text(example, tmp_path)

    for text in [
        *expected,
        "--protocol tls",
        f"--tls-key {tmp_path}/tls.key",
        "--no-dashboard",
        f"--host {HOST}",
    ]:
        assert text in script


@pytest.mark.parametrize("kind", QUEUES)
def test_text_in_a_job_script_stays_text(kind, tmp_path):
    program = tmp_path / "my $(python)"
    program.write_text('#!/bin/sh\nprintf "%s|%s" "$NOTE" "$STEP"\n')
    program.chmod(0o755)
    (tmp_path / "steps").write_text("FIRST=set\n")
    setup = (
        "source ./steps",
        "if [[ $$ -gt 0 ]]; then",
        'export STEP=$(echo "$FIRST up")  # a comment ends only its own line',
        "fi",
    )
    profile = Profile(kind, "test", python=str(program), environment={"NOTE": AWKWARD}, setup=setup)
    script = worker_job(profile, f"tls://{HOST}:1", tmp_path, "job0").script

    printed = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True)
    printed += "".join(log.read_text() for log in tmp_path.glob("*.err"))

    assert printed == f"{AWKWARD}|set up", script
    assert not (tmp_path / "pwned").exists()


@pytest.mark.parametrize("kind", QUEUES)
def test_jobqueue_settings_change_no_job(kind, tmp_path):
    plain = whole_text(Profile(kind, "test"), tmp_path)
    theirs = {"resource-spec": "x=1", "job-cpu": 9, "job-mem": "9G", "ncpus": 9, "mem": 9, "queue": "q"}
    theirs |= {"interface": "ib0", "job-directives-skip": ["-"], "job-extra": ["-x"]}
    with dask.config.set({f"jobqueue.{kind}.{key}": value for key, value in theirs.items()}):
        assert whole_text(Profile(kind, "test"), tmp_path) == plain


@pytest.mark.parametrize(("unit", "number"), [('"MB"', 4000), ("GB", 4), ("'mb' # x", 4000), ("", 4000000)])
def test_lsf_memory_is_in_the_unit_of_the_site(unit, number, tmp_path, monkeypatch):
    (tmp_path / "lsf.conf").write_text(f"#LSF_UNIT_FOR_LIMITS=TB\nLSF_UNIT_FOR_LIMITS={unit}\n")
    monkeypatch.setenv("LSF_ENVDIR", str(tmp_path))

    script = whole_text(Profile("lsf", "test"), tmp_path)
    assert f"#BSUB -M {number}\n" in script and f"rusage[mem={min(number, 4000)}]" in script
    own = Profile("lsf", "test", directives=('-R "rusage[mem=500]"',))
    assert whole_text(own, tmp_path).count("rusage") == 1


@pytest.mark.parametrize("kind", ["pbs", "lsf"])
def test_a_job_writes_its_own_log_so_that_none_is_copied_to_a_deleted_folder(kind, tmp_path):
    profile = Profile(kind, "test", python="echo", setup=("echo trouble >&2",))
    script = worker_job(profile, f"tls://{HOST}:1", tmp_path, "job0").script

    assert not subprocess.check_output(["bash", "-c", script], stderr=subprocess.STDOUT)

    assert (tmp_path / "job0.err").read_text().startswith("trouble\n-m distributed")
    header = [row for row in script.splitlines() if row.startswith("#")]
    assert {row.split(None, 1)[1] for row in header if " -o " in row or " -e " in row} == {
        "-o /dev/null",
        "-e /dev/null",
    }


def test_a_pbs_name_has_at_most_15_characters(tmp_path):
    assert "#PBS -N skysift-1234567\n" in whole_text(Profile("pbs", "test"), tmp_path / "skysift-12345678")
