"""One batch job that runs a skysift command, rather than workers."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from skysift.cluster.job_scripts import JOB_CLASSES, requests_of, setup_lines
from skysift.cluster.profiles import Profile
from skysift.errors import SkysiftError

_NAME = "skysift-run"
_COMMAND_SECONDS = 120.0
_SLURM_LOG = "skysift-%j.log"
# The job is submitted from the folder of its logs, since a directive cannot hold any path safely.
_LOGS = {
    "slurm": [f"#SBATCH -o {_SLURM_LOG}"],
    "pbs": ["#PBS -j oe"],
    "sge": [],
    "lsf": ["#BSUB -o skysift-%J.log"],
}
_HTCONDOR = {
    "getenv": "true",
    "output": "skysift-$(Cluster).log",
    "error": "skysift-$(Cluster).err",
    "should_transfer_files": "NO",
}


class DriverJob:
    """The profile's `threads`, `memory` and `walltime` are here those of the one process."""

    def __init__(self, profile: Profile, words: Sequence[str]) -> None:
        self._profile, self._words = profile, words
        self._job = JOB_CLASSES[profile.type](
            job_name=_NAME, processes=1, cores=profile.threads, memory=profile.memory, **requests_of(profile)
        )

    def script(self) -> str:
        profile = self._profile
        header = [self._job.job_header, *_LOGS[profile.type]] if profile.type in _LOGS else []
        rows = [
            "#!/usr/bin/env bash",
            *header,
            f"export DASK_NUM_WORKERS={profile.threads}",  # not every site confines a job to its cores
            *setup_lines(profile),
            # With exec, the signal at the time limit reaches skysift, which releases its claim and jobs.
            f"exec {shlex.join([profile.python or sys.executable, '-m', 'skysift', *self._words])}",
        ]
        return "\n".join(rows) + "\n"

    def submit(self, logs: Path) -> str:
        """Send it, and give its id. The script stays among the logs."""
        command = shlex.split(self._job.submit_command)
        if shutil.which(command[0]) is None:
            raise SkysiftError(
                f"Submitting to {self._profile.type} needs the command {command[0]}, which is not on the "
                "PATH. Run this on a host that can submit jobs, or name another system with --batch."
            )
        if self._profile.type == "slurm" and "%" in str(logs):  # Slurm expands it in the folder's name too
            command.append(f"--output={str(logs).replace('%', '%%')}/{_SLURM_LOG}")
        logs.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", -1, "utf-8", None, ".sh", "job-", logs, delete=False) as file:
            file.write(self.script())
        (script := Path(file.name)).chmod(0o700)  # the profile's environment may hold secrets
        # bsub reads directives only from its standard input, and condor_submit takes a description there.
        text = {"lsf": self.script, "htcondor": lambda: self._description(script.name)}.get(
            self._profile.type
        )
        try:
            done = subprocess.run(
                command if text else [*command, script.name],
                input=text() if text else "",
                cwd=logs,
                capture_output=True,
                text=True,
                timeout=_COMMAND_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise SkysiftError(
                f"{command[0]} gave no answer. Check the queue before submitting again."
            ) from None
        if done.returncode:
            script.unlink()
            raise SkysiftError(
                f"{command[0]} refused the job: {' '.join(done.stderr.split()).rstrip('.')}. Check queue, "
                f"account and directives in {self._profile.label}, and --threads, --memory and --walltime."
            )
        return str(self._job._job_id_from_submit_output(done.stdout))

    def _description(self, script: str) -> str:
        settings = {**_HTCONDOR, **self._job.job_header_dict, "executable": script}
        return "".join(f"{key} = {value}\n" for key, value in settings.items()) + "queue\n"
