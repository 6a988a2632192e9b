"""A profile as a dask-jobqueue job: the script that asks a batch system for workers."""

import importlib
import ipaddress
import math
import os
import re
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from distributed.comm import get_address_host

from skysift.cluster.clients import MEMORY, NO_DASHBOARD, tls_arguments
from skysift.cluster.profiles import Profile


def _import_jobqueue() -> Any:
    """Its import makes Ctrl-C exit with status 0, so an interrupted run would pass for a finished one."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        return importlib.import_module("dask_jobqueue")
    finally:
        if handler is not None and signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


dask_jobqueue = _import_jobqueue()
JOB_CLASSES: dict[str, Any] = {
    "slurm": dask_jobqueue.SLURMCluster.job_cls,
    "pbs": dask_jobqueue.PBSCluster.job_cls,
    "sge": dask_jobqueue.SGECluster.job_cls,
    "lsf": dask_jobqueue.LSFCluster.job_cls,
    "htcondor": dask_jobqueue.HTCondorCluster.job_cls,
}


def make_job(profile: Profile, scheduler: str, folder: Path, name: str) -> Any:
    """A job that is not yet submitted. `folder` names the run, holds its key and gets the logs."""
    arguments = [*NO_DASHBOARD, *tls_arguments(str(folder))]
    if not profile.interface and ipaddress.ip_address(host := get_address_host(scheduler)).is_loopback:
        arguments += ["--host", host]  # else a worker listens on every interface
    prologue, python = setup_lines(profile), shlex.quote(profile.python or sys.executable)
    if profile.type == "htcondor":  # which joins the lines into one, and expands $(...) itself
        prologue = [f"eval {shlex.quote(row)}".replace("$", "$(DOLLAR)") for row in prologue]
        python = python.replace("$", "$(DOLLAR)")
    # dask-jobqueue joins the words of the command with spaces, and quotes none.
    return JOB_CLASSES[profile.type](
        scheduler=shlex.quote(scheduler),
        name=name,
        job_name=folder.name,
        processes=profile.workers_per_job,
        cores=profile.workers_per_job * (profile.threads or 1),
        memory=profile.workers_per_job * (profile.memory or MEMORY),
        python=python,
        interface=profile.interface,
        death_timeout=60,  # so that the jobs of a killed driver end by themselves
        worker_extra_args=list(map(shlex.quote, arguments)),
        job_script_prologue=prologue,
        log_directory=os.fspath(folder),
        **requests_of(profile),
    )


def setup_lines(profile: Profile) -> list[str]:
    exports = [f"export {name}={shlex.quote(value)}" for name, value in profile.environment.items()]
    return [*exports, *profile.setup]


def requests_of(profile: Profile) -> dict[str, Any]:
    """What the batch systems spell differently."""
    if profile.type == "htcondor":
        pairs = (re.split(r"\s*=\s*", row, maxsplit=1) for row in profile.directives)
        return {"disk": profile.disk, "job_extra_directives": dict(pairs)}
    hours, minutes = divmod(math.ceil(profile.walltime / 60), 60)
    prefixes = ("#SBATCH", "#PBS", "#BSUB", "#$")  # pasted from a script
    requests = {
        "queue": profile.queue,
        "account" if profile.type in ("slurm", "pbs") else "project": profile.account,
        "walltime": f"{hours:02}:{minutes:02}" + ("" if profile.type == "lsf" else ":00"),
        "job_extra_directives": [
            row.split(None, 1)[-1] if row.startswith(prefixes) else row for row in profile.directives
        ],
    }
    return requests | ({"resource_spec": profile.resources} if profile.resources else {})
