"""What `--cluster` names: a built-in profile, a YAML file, or a scheduler's address."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skysift.cluster import values
from skysift.config.options import PathLike, whole
from skysift.config.yaml_file import Section, read_yaml, suggestion
from skysift.errors import OptionError

QUEUES = ("slurm", "pbs", "sge", "lsf", "htcondor")
BUILT_IN = ("laptop", "local", *QUEUES, "kubernetes")


@dataclass(frozen=True)
class Profile:
    """docs/clusters.md describes the keys. None leaves the choice to the kind of cluster."""

    type: str
    label: str  # for messages
    workers: int | None = None
    threads: int | None = None
    memory: int | None = None
    wait: float | None = None
    dashboard: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    address: str | None = None
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    workers_per_job: int = 1
    walltime: float = 3600.0
    queue: str | None = None
    account: str | None = None
    resources: str | None = None
    disk: int = 10**9
    directives: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    python: str | None = None
    host: str | None = None
    interface: str | None = None
    directory: str = "~/.cache/skysift/jobs"

    image: str | None = None
    namespace: str | None = None
    context: str | None = None
    service_account: str | None = None
    idle_timeout: float = 600.0
    secrets: tuple[str, ...] = ()
    volumes: Mapping[str, str] = field(default_factory=dict)


_STARTED = ("local", *QUEUES, "kubernetes")
_TIMED = ("slurm", "pbs", "sge", "lsf")
_VARIABLES = values.pairs(r"[A-Za-z_][A-Za-z0-9_]*", r"[^\x00\r\n]*", "lines of `NAME: value`")
_VOLUMES = values.pairs(r"[a-z0-9][a-z0-9.-]*", r"/.*", "lines of `claim: /where/to/mount`")
# Each key's parser, and the types that take it.
_KEYS: dict[str, tuple[Callable[[Any], Any], tuple[str, ...]]] = {
    "workers": (whole(1), _STARTED),
    "threads": (whole(1), ("laptop", *_STARTED)),
    "memory": (values.size, _STARTED),
    "wait": (values.duration, ("existing", *_STARTED)),
    "dashboard": (values.endpoint, _STARTED),
    "environment": (_VARIABLES, _STARTED),
    "address": (values.address, ("existing",)),
    "tls_ca": (values.line, ("existing",)),
    "tls_cert": (values.line, ("existing",)),
    "tls_key": (values.line, ("existing",)),
    "workers_per_job": (whole(1), QUEUES),
    "walltime": (values.duration, _TIMED),
    "queue": (values.word, _TIMED),
    "account": (values.word, _TIMED),
    "resources": (values.word, ("pbs", "sge")),
    "disk": (values.size, ("htcondor",)),
    "directives": (values.lines, QUEUES),
    "setup": (values.lines, QUEUES),
    "python": (values.line, QUEUES),
    "host": (values.word, QUEUES),
    "interface": (values.word, QUEUES),
    "directory": (values.line, QUEUES),
    "image": (values.word, ("kubernetes",)),
    "namespace": (values.word, ("kubernetes",)),
    "context": (values.line, ("kubernetes",)),
    "service_account": (values.word, ("kubernetes",)),
    "idle_timeout": (values.duration, ("kubernetes",)),
    "secrets": (values.words, ("kubernetes",)),
    "volumes": (_VOLUMES, ("kubernetes",)),
}
_TLS = ("tls_ca", "tls_cert", "tls_key")
# What Dask and the batch systems call the same things.
_SYNONYMS = {
    **dict.fromkeys(("cores", "cpus", "threads_per_worker"), "threads"),
    **dict.fromkeys(("jobs", "replicas"), "workers"),
    **dict.fromkeys(("mem", "memory_limit"), "memory"),
    "processes": "workers_per_job",
    "partition": "queue",
    "project": "account",
    "time": "walltime",
    "timeout": "wait",
    "env": "environment",
    "job_script_prologue": "setup",
    "job_extra_directives": "directives",
    "log_directory": "directory",
}


def load_profile(cluster: PathLike) -> Profile:
    text = os.fspath(cluster).strip()
    if isinstance(cluster, str) and text.lower() in BUILT_IN:
        return Profile(text.lower(), f"the profile {text.lower()}")
    file = Path(os.path.expanduser(text))
    if text and (file.exists() or (file.suffix.lower() in (".yaml", ".yml") and "://" not in text)):
        return _from_settings(read_yaml(file), file)
    try:
        return Profile("existing", text, address=values.address(text))
    except ValueError as error:
        fix = f"Give {error}." if ":" in text else suggestion(text, BUILT_IN)
        raise OptionError(
            f"The cluster {text!r} is not a built-in profile, a file or a scheduler's address. {fix}"
        ) from None


def _from_settings(settings: Section, file: Path) -> Profile:
    kind = _type(settings)
    parsers = {key: parse for key, (parse, types) in _KEYS.items() if kind in types}
    for key in settings:
        if key in _KEYS and key not in parsers:
            types = ", ".join(_KEYS[key][1])
            raise settings.error(key, f"{key} is for the types {types}, not {kind}. Remove it.")
    given = settings.parsed({"type": lambda _: kind, **parsers}, f"a {kind} profile", _SYNONYMS)
    for key in {*_TLS, "directory", "python"} & set(given):
        if key != "python" or "/" in given[key]:  # a bare name is for the job's PATH to find
            given[key] = os.path.abspath(file.parent / os.path.expanduser(given[key]))
    profile = Profile(label=str(file), **given)
    if kind == "existing":
        _check_existing(profile, settings)
    if profile.host and profile.interface:
        raise settings.error("host", "host and interface both say where to listen. Keep only one.")
    if (profile.workers or 0) % profile.workers_per_job:
        raise settings.error(
            "workers", "workers counts those of all jobs: use a multiple of workers_per_job."
        )
    if kind == "htcondor" and not all(re.match(r"[+\w.]+\s*=", row) for row in profile.directives):
        raise settings.error("directives", "HTCondor's directives are lines of `name = value`.")
    return profile


def _type(settings: Section) -> str:
    types = (*BUILT_IN, "existing")
    if settings.get("type") is None:
        for key, value in settings.items():
            if key not in _KEYS and key != "type" and str(value).lower() in types:
                raise settings.error(key, f"a profile has no key {key!r}. Did you mean 'type'?")
        raise settings.error(None, f"a profile needs `type:` with one of {', '.join(types)}.")
    if (kind := str(settings["type"]).strip().lower()) not in types:
        fix = suggestion(kind, types, {"k8s": "kubernetes", "torque": "pbs", "threads": "laptop"})
        raise settings.error("type", f"there is no type {kind!r}. {fix}")
    return kind


def _check_existing(profile: Profile, settings: Section) -> None:
    if profile.address is None:
        raise settings.error("type", "an existing cluster needs its `address:`, such as tls://head:8786.")
    if files := {key: file for key in _TLS if (file := getattr(profile, key))}:
        if len(files) < len(_TLS) or not profile.address.startswith("tls://"):
            raise settings.error(next(iter(files)), f"TLS needs a tls:// address and {', '.join(_TLS)}.")
        for key, file in files.items():
            if not os.path.isfile(file):
                raise settings.error(key, f"{file} is not a file. Paths are relative to the profile.")
