"""Ask for a job's cores and memory where each site has its own words for them: on Grid Engine and PBS."""

import dataclasses
import math
import re
import warnings

from skysift.cluster import batch
from skysift.cluster.profiles import Profile

# How a profile asks for each, and an example.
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


def sized(profile: Profile, cores: int, memory: int, keep_given: bool = False) -> Profile:
    """A profile that asks for this size in its own words. Warns of what it cannot ask for.

    With `keep_given`, the profile's own numbers stay unless they give too few cores.
    """
    kind, given = profile.type, "\n".join([profile.resources or "", *profile.directives])
    text = _with_grid_engine_defaults(given, cores) if kind == "sge" else given
    if keep_given and (slots := re.search(r"-pe\s+\S+\s+(\d+)", given)):
        cores = max(cores, int(slots[1]))
    text, has_cores = re.subn(_CORES[kind][0], rf"\g<1>{cores}", text)
    has_memory = bool(re.search(_MEMORY[kind][0], text))
    if not (keep_given and re.search(_MEMORY[kind][0], given)):
        shares = cores if kind == "sge" and has_cores else 1  # Grid Engine counts memory by the slot
        size = f"{math.ceil(memory / shares / 2**20)}{'M' if kind == 'sge' else 'mb'}"
        text = re.sub(_MEMORY[kind][0], rf"\g<1>{size}", text)
    for is_met, what, (_, how) in (
        (has_cores or cores == 1, f"{cores} cores", _CORES[kind]),
        (has_memory, f"{memory / 1e6:,.0f} MB", _MEMORY[kind]),
    ):
        if not is_met:
            warnings.warn(
                f"The job does not ask for its {what}, since {profile.label} does not show how this site "
                f"names them. Use a profile with {how}; skysift sets the number.",
                RuntimeWarning,
                stacklevel=1,
            )
    resources, *directives = text.split("\n")
    return dataclasses.replace(profile, resources=resources or None, directives=tuple(directives))


def _with_grid_engine_defaults(text: str, cores: int) -> str:
    """Every Grid Engine knows mem_free, and can name its parallel environments."""
    if not re.search(_MEMORY["sge"][0], text):
        text += "\n-l mem_free=0"
    if cores > 1 and not re.search(_CORES["sge"][0], text) and (name := batch.one_host_environment()):
        text += f"\n-pe {name} {cores}"
    return text
