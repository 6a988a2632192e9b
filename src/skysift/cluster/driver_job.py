"""One batch job that runs a skysift command, rather than workers."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from skysift.cluster import batch
from skysift.cluster.job_scripts import make_job
from skysift.cluster.profiles import Profile
from skysift.cluster.site_resources import sized

_SLURM_LOG = "skysift-%j.log"
# The job is submitted from the folder of its logs, since a directive cannot hold any path safely.
_LOGS = {
    "slurm": [f"-o {_SLURM_LOG}"],
    "pbs": ["-j oe"],
    "sge": [],
    "lsf": ["-o skysift-%J.log"],
    "htcondor": ["output = skysift-$(Cluster).log", "error = skysift-$(Cluster).err"],
}


class DriverJob:
    """The profile's `threads`, `memory` and `walltime` are here those of the one process."""

    def __init__(self, profile: Profile, words: Sequence[str]) -> None:
        assert profile.threads and profile.memory
        cores, memory = profile.threads, profile.memory
        if profile.type == "sge" or profile.resources:
            profile = sized(profile, cores, memory)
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
