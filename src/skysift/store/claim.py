"""One run per output, on any storage.

A run writes a claim of its own and then reads the others, so of two that start together at least
one sees the other. That needs no lock and no conditional write, which NFS and S3 may lack.
"""

import contextlib
import os
import random
import socket
import threading
import time
import uuid
from pathlib import Path
from types import TracebackType
from typing import Any

import psutil

from skysift.errors import OutputError
from skysift.store.checksum import seal_json, unseal_json
from skysift.store.folder import PARTIAL, Folder

HEARTBEAT = 5.0
LAPSE = 60.0  # seconds without a heartbeat, after which a run on another host counts as dead
_TRIES = 8


class Claim:
    def __init__(self, claims: Folder, output: str) -> None:
        self._claims, self._output, self._key = claims, output, uuid.uuid4().hex
        self._owner: dict[str, Any] = {"host": socket.gethostname(), "system": _system(), "pid": os.getpid()}
        self._owner["started"] = _started(os.getpid())
        self._done = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="skysift-heartbeat", daemon=True)

    def __enter__(self) -> "Claim":
        rival = None
        for _ in range(_TRIES):
            with contextlib.suppress(FileNotFoundError):  # a finishing run may remove the folder just then
                self._write(held=False)
                if (rival := self._rival()) is None:
                    self._write(held=True)
                    self._sweep()
                    self._heart.start()
                    return self
                self._claims.remove(self._key)
                if rival["held"]:
                    break
            time.sleep(random.uniform(0.02, 0.4))  # both stepped back; let one go first
        who = f" (process {rival['pid']} on {rival['host']})" if rival else ""
        raise OutputError(
            f"Another run{who} is writing {self._output}. Wait for it, or choose another output. "
            f"If it died on another host, its claim lapses {LAPSE:.0f} s after its last heartbeat."
        )

    def __exit__(self, kind: Any, error: Any, trace: TracebackType | None) -> None:
        self._done.set()
        self._heart.join()
        with contextlib.suppress(OSError):  # an unreleased claim lapses by itself
            self._claims.remove(self._key)

    def confirm(self) -> None:
        """Refuse to go on if this run stalled for so long that another took over."""
        if self._claims.stamp(self._key) is None:
            raise OutputError(f"This run stalled, and another took over {self._output}. Let that one finish.")

    def _write(self, held: bool) -> None:
        self._claims.write(self._key, seal_json({**self._owner, "held": held}))

    def _sweep(self) -> None:
        """Delete claims that were cut short. A live writer of one tries again, and then sees ours."""
        for key in self._claims.names():
            if key.endswith(PARTIAL):
                self._claims.remove(key)

    def _beat(self) -> None:
        while not self._done.wait(HEARTBEAT):
            with contextlib.suppress(OSError):
                self.confirm()
                self._write(held=True)

    def _rival(self) -> dict[str, Any] | None:
        now = self._claims.modified(self._key) or time.time()
        for key in self._claims.names():
            if key == self._key or key.endswith(PARTIAL) or (written := self._claims.modified(key)) is None:
                continue
            owner = unseal_json(self._claims.read(key))
            if owner and owner["system"] == self._owner["system"]:
                started = _started(owner["pid"])
                alive = started is not None and abs(started - owner["started"]) < 2
            else:
                alive = now - written < LAPSE
            if not alive:
                self._claims.remove(key)
            elif owner:
                return owner
        return None


def _system() -> str:
    """Names the processes that this one can see.

    Containers and cloned machines may share a host name, and a host may hide other users' processes.
    """
    marks = [socket.gethostname(), psutil.Process().username()]
    with contextlib.suppress(OSError):
        marks += [os.readlink("/proc/self/ns/pid"), Path("/proc/sys/kernel/random/boot_id").read_text()]
    return " ".join(marks).strip()


def _started(pid: int) -> float | None:
    """When a live process started, which tells it from a later one with the same number."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        # On Linux the start counts from boot, whose wall time moves when the clock is set.
        return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)
    except psutil.Error:
        return None
