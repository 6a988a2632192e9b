"""One batch job that runs a skysift command, rather than workers."""

import dataclasses
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from skysift.cluster import batch
from skysift.cluster.job_scripts import make_job
from skysift.cluster.profiles import Profile

_SLURM_LOG = "skysift-%j.log"
# The job is submitted from the folder of its logs, since a directive cannot hold any path safely.
_LOGS = {
    "slurm": [f"-o {_SLURM_LOG}"],
    "pbs": ["-j oe"],
    "sge": [],
    "lsf": ["-o skysift-%J.log"],
    "htcondor": ["output = skysift-$(Cluster).log", "error = skysift-$(Cluster).err"],
}
# How a profile asks for cores and for memory where each site has its own words, and an example of each.
# Limits of address space, such as h_vmem, are left alone: Python maps far more than it uses.
_CORES = {
    "pbs": (r"\b(ncpus=|ppn=)\d+", "ncpus= or ppn= in `resources`"),
    "sge": (r"(-pe\s+\S+\s+)\S+", "a line such as `-pe smp 1` in `directives`"),
}
_MEMORY = {
    "pbs": (r"\b(mem=)[\w.]+", "mem= in `resources`"),
    "sge": (
        r"\b(m_mem_free=|mem_free=|h_rss=|mem=)[\w.]+",
        "m_mem_free=, mem_free= or h_rss= in `resources`",
    ),
}


class DriverJob:
    """The profile's `threads`, `memory` and `walltime` are here those of the one process."""

    def __init__(self, profile: Profile, words: Sequence[str]) -> None:
        assert profile.threads and profile.memory
        cores, memory = profile.threads, profile.memory
        if profile.type == "sge" or profile.resources:
            profile = _resized(profile, cores, memory)
        self._profile = dataclasses.replace(
            profile,
            directives=(*profile.directives, *_LOGS[profile.type]),
            # Not every site confines a job to its cores.
            environment={"DASK_NUM_WORKERS": str(cores), **profile.environment},
        )
        self._job = make_job(self._profile, "skysift-run", cores, memory, ["skysift", *words])
        self.script = self._job.script

    def submit(self, logs: Path) -> str:
        """Send it, and give its id. The script stays among the logs."""
        profile, options = self._profile, []
        batch.require_command(profile, "name another system with --batch")
        if profile.type == "slurm" and "%" in str(logs):  # Slurm expands it in the folder's name too
            options.append(f"--output={str(logs).replace('%', '%%')}/{_SLURM_LOG}")
        logs.mkdir(parents=True, exist_ok=True)
        advice = (
            f"Check queue, account and directives in {profile.label}, and --threads, --memory and --walltime."
        )
        return batch.submit(profile, self._job, logs, advice, *options, start_there=True)


def _resized(profile: Profile, cores: int, memory: int) -> Profile:
    """With this job's size in place of a worker job's, in the profile's own words."""
    kind, text = profile.type, "\n".join([profile.resources or "", *profile.directives])
    text, has_cores = re.subn(_CORES[kind][0], rf"\g<1>{cores}", text)
    slots = cores if kind == "sge" and has_cores else 1  # SGE counts memory by the slot
    size = f"{math.ceil(memory / slots / 2**20)}{'M' if kind == 'sge' else 'mb'}"
    text, has_memory = re.subn(_MEMORY[kind][0], rf"\g<1>{size}", text)
    for is_met, what, (_, how) in (
        (has_cores or cores == 1, f"{cores} cores", _CORES[kind]),
        (has_memory, f"{memory / 1e6:,.0f} MB", _MEMORY[kind]),
    ):
        if not is_met:
            warnings.warn(
                f"The job does not ask for its {what}, since {profile.label} does not show how this site "
                f"names them. Give --batch a profile with {how}; skysift sets the number.",
                RuntimeWarning,
                stacklevel=1,
            )
    resources, *directives = text.split("\n")
    return dataclasses.replace(profile, resources=resources or None, directives=tuple(directives))
