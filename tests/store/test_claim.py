import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from skysift import OutputError
from skysift.store import claim
from skysift.store.checksum import seal_json
from skysift.store.claim import Claim
from skysift.store.locations import folder_at

HOLD = """
import sys
from skysift.store.claim import Claim
from skysift.store.folder import Folder
from skysift.store.locations import folder_at
with Claim(folder_at(sys.argv[1]), "out"):
    print(flush=True)
    input()
"""


@pytest.fixture
def claims(tmp_path):
    return folder_at(tmp_path)


def test_a_claim_holds_while_its_process_lives_and_lapses_when_it_is_killed(claims):
    line = [sys.executable, "-c", HOLD, claims.path]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(OutputError, match=f"process {holder.pid} on"), Claim(claims, "out"):
            pass
        holder.kill()
    (stale,) = claims.names()
    claims.write("cut-short.partial", b"")

    with Claim(claims, "out"):
        assert len(claims.names()) == 1 and stale not in claims.names()
    assert not claims.names()


def test_a_claim_from_another_host_lapses_with_its_heartbeat(claims, tmp_path):
    claims.write("other", seal_json({"host": "far", "system": "far", "pid": 1, "started": 0, "held": True}))
    with pytest.raises(OutputError, match="on far"), Claim(claims, "out"):
        pass
    os.utime(tmp_path / "other", (time.time() - claim.LAPSE - 1,) * 2)

    with Claim(claims, "out"):
        assert "other" not in claims.names()


def test_the_heartbeat_renews_a_claim(claims, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT", 0.02)
    with Claim(claims, "out"):
        (key,) = (name for name in claims.names() if "." not in name)
        os.utime(tmp_path / key, (1, 1))
        time.sleep(1)
        assert claims.modified(key) > time.time() - claim.LAPSE


def test_a_run_whose_claim_was_taken_stops(claims):
    with Claim(claims, "out") as held:
        claims.remove(*claims.names())
        with pytest.raises(OutputError, match="another took over"):
            held.confirm()


@pytest.mark.parametrize("attempt", range(5))
def test_of_runs_that_start_together_exactly_one_goes_on(claims, attempt):
    start, tried = threading.Barrier(4), threading.Barrier(4)

    def contend(_):
        start.wait()
        try:
            with Claim(claims, "out"):
                tried.wait(60)
                return True
        except OutputError:
            tried.wait(60)
            return False

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(contend, range(4))) == 1
