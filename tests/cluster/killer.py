"""Runs skysift commands and kills them, one for each line of JSON on standard input.

Each is forked from this process with its imports done, so that a kill falls on work and not on start-up.
"""

import importlib
import itertools
import json
import os
import signal
import sys
import time

import dask
import s3fs  # noqa: F401

import skysift
from skysift.cli.main import main


def die_before_change(number):
    """Before the numbered change to any folder, which finds windows too short to hit by chance."""
    changes = itertools.count()

    def watch(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def attempt(words, seconds=None, change=None):
    """The command's exit status, and how long it lived."""
    start = time.monotonic()
    if not (child := os.fork()):
        status = 1
        try:
            if change is not None:
                die_before_change(change)
            sys.argv = ["skysift", *words, "--quiet"]
            main()
        except SystemExit as ending:
            status = ending.code
        finally:
            os._exit(status)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), time.monotonic() - start


if __name__ == "__main__":
    with dask.config.set(scheduler="synchronous"):  # a fork must find no thread
        skysift.scan(skysift.simulate((9, 9)).compute())
    importlib.import_module("skysift.formats.maps.ingest")
    for request in sys.stdin:
        print(json.dumps(attempt(**json.loads(request))), flush=True)
