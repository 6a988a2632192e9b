"""Clocks and tables that all benchmarks share."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SKYSIFT = str(Path(sys.executable).with_name("skysift"))
# Users' installations have byte code, so start-up is timed with it.
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
# A child inherits its parent's peak memory, so commands start from a small parent of their own.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True, order=True)
class Cost:
    wall: float
    cpu: float
    megabytes: float = 0.0


def best(function, repeats=3, before=lambda: None):
    """The quickest of some calls."""
    costs = []
    for _ in range(repeats):
        before()
        wall, cpu = time.perf_counter(), time.process_time()
        function()
        costs.append(Cost(time.perf_counter() - wall, time.process_time() - cpu))
    return min(costs)


def command(*words, repeats=3, before=lambda: None, **environment):
    """The quickest of some runs of a command, start-up included, with its peak memory."""
    costs = []
    for _ in range(repeats):
        before()
        line = [sys.executable, "-S", "-c", _MEASURE, *map(str, words)]
        done = subprocess.run(
            line, env=ENVIRONMENT | environment, stdout=subprocess.PIPE, text=True, check=True
        )
        wall, cpu, peak = map(float, done.stdout.split())
        costs.append(Cost(wall, cpu, peak / (1e6 if sys.platform == "darwin" else 1e3)))
    return min(costs)


def removing(*paths):
    return lambda: [shutil.rmtree(path, ignore_errors=True) for path in paths]


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="skysift-bench-") as folder:
        yield Path(folder)


def table(title, *columns):
    """Start a Markdown table, and return the function that adds a row."""

    def row(*cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))
    return row


def run(*parts):
    """Run the parts that the command line names, or all."""
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for part in parts:
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
