"""Passes on separate `dask scheduler` and `dask worker` processes."""

import os
import shutil
import signal
import ssl
import sys
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
from cluster import services
from cluster.results import assert_same, contents, counted, midway, records, slow_down
from cluster.services import until
from distributed import Client, Security

import skysift
from skysift.engine.grid import Grid
from skysift.engine.passes import Pass
from skysift.engine.scheduling import execute
from skysift.engine.tasks import Sink


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with services.Dask(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.start_scheduler()
        for _ in range(2):
            cluster.start_worker()
        with skysift.connect(cluster.profile) as client:
            client.wait_for_workers(2, timeout=90)
        yield cluster


def run_each(action, blocks, load=b""):
    """A pass that calls `action` with each block's number, and lists the numbers in the order of merging."""

    @dataclass(frozen=True, eq=False)
    class Calling(Pass):
        grid: Grid
        load: bytes

        def run(self, block, cache, out):
            action(block.index[0])
            return {"order": [block.index[0]], "load": len(self.load)}

        def merge(self, total, part):
            return {**part, "order": total.get("order", []) + part["order"]}

    return execute(Calling(Grid(("x",), (blocks,), (1,), (1,)), load), Sink(), "test").summary


def test_the_command_gives_the_result_of_threads(pair, survey, cli, tmp_path):
    summary = cli("scan", survey.cube, "-o", "out.zarr", "--cluster", pair.profile, "--json")

    assert_same(tmp_path / "out.zarr", survey.maps)
    assert summary == skysift.open_cube(survey.maps).skysift.summary()


def test_dask_input_and_lazy_results_use_an_active_client(pair, survey, tmp_path):
    cube = xr.open_zarr(survey.cube).isel(energy=slice(12))
    expected = contents(survey.maps).signed_logp[:12]
    with skysift.connect(pair.profile):
        skysift.scan(cube, output=tmp_path / "out.zarr")
        lazy = skysift.scan(cube).signed_logp.values

    np.testing.assert_array_equal(contents(tmp_path / "out.zarr").signed_logp, expected)
    np.testing.assert_array_equal(lazy, expected)


def test_a_lazy_background_outlives_its_cluster(pair):
    cube = skysift.simulate((2, 90, 180)).load()
    cube["counts"][:, 40:42, 60:62] += 500
    cube = cube.chunk(y=45, x=90)
    with skysift.connect(pair.profile):
        lazy = skysift.background(cube, radius="8px")
        inside = lazy.model.values

    np.testing.assert_array_equal(lazy.model, inside)
    np.testing.assert_array_equal(skysift.background(cube, radius="8px").model, inside)


def test_a_slow_task_holds_up_no_other_and_results_keep_their_order(pair, tmp_path):
    def action(number):
        (tmp_path / f"{number}").write_text(str(os.getpid()))
        deadline = time.monotonic() + 60
        while number == 0 and not (tmp_path / "199").exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    with skysift.connect(pair.profile):
        summary = run_each(action, 200, load=bytes(200_000))

    assert summary == {"order": list(range(200)), "load": 200_000}
    assert len({file.read_text() for file in tmp_path.iterdir()} - {str(os.getpid())}) == 2


def test_the_scheduler_holds_only_a_window_of_the_tasks(pair):
    held = []
    with skysift.connect(pair.profile) as client:

        def count():
            time.sleep(0.3)
            held.append(client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))

        with midway(count):
            run_each(lambda number: None, 256)

    assert 0 < held[0] <= 32


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_no_task_writes_after_an_error_or_an_interrupt(pair, tmp_path, kind):
    def action(number):
        if number == 0 and kind is ZeroDivisionError:
            while not any(tmp_path.iterdir()):  # until the other worker is writing
                time.sleep(0.01)
            raise kind
        time.sleep(0.05)
        (tmp_path / str(number)).touch()

    def interrupt():
        raise KeyboardInterrupt

    with skysift.connect(pair.profile):
        with pytest.raises(kind), midway(interrupt):
            run_each(action, 256 * (40 if kind is ZeroDivisionError else 4))
        written = set(tmp_path.iterdir())
        time.sleep(1)

    assert written and set(tmp_path.iterdir()) == written


def test_the_tasks_of_a_killed_driver_leave_off(pair, processes, endless_cube, tmp_path):
    command = [sys.executable, "-m", "skysift", "scan", endless_cube, "-o", "out.zarr"]
    driver = processes.start(*command, "--cluster", pair.profile)
    until(lambda: records(tmp_path))
    driver.kill()

    with skysift.connect(pair.profile) as client:
        until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.executing)).values()))
    # A task has 157 of these blocks, and each of the two workers was in its first.
    assert len(records(tmp_path)) < 157


def test_a_client_without_the_certificate_is_refused(pair, cli, survey, tmp_path):
    class Trusting(Security):
        def get_connection_args(self, role):
            context = ssl.create_default_context(cafile=pair.folder / "tls.crt")
            context.check_hostname = False
            return {"ssl_context": context}

    with pytest.raises(OSError):
        Client(pair.address, security=Trusting(), timeout=2)
    assert "PEER_DID_NOT_RETURN_A_CERTIFICATE" in next(pair.folder.glob("0-*.log")).read_text()
    with pytest.raises(skysift.SkysiftError, match="needs a certificate"), skysift.connect(pair.address):
        pass

    services.write_key(tmp_path)
    stranger = shutil.copy(pair.profile, tmp_path)
    done = cli("scan", survey.cube, "-o", "out.zarr", "--cluster", stranger, status=1)
    assert "CERTIFICATE_VERIFY_FAILED" in done.stderr


def test_a_killed_worker_does_not_change_the_result(dask_cluster, survey, tmp_path):
    first, _ = dask_cluster.start_worker(), dask_cluster.start_worker()
    with skysift.connect(dask_cluster.profile) as client, midway(first.kill):
        slow_down(client, 2)
        skysift.scan(survey.cube, output=tmp_path / "out.zarr")

    assert_same(tmp_path / "out.zarr", survey.maps)


def test_a_late_worker_with_other_code_is_refused_and_the_run_resumes(dask_cluster, survey, tmp_path):
    copy = shutil.copytree(Path(skysift.__file__).parent, tmp_path / "other/skysift")
    (copy / "patch.py").write_text("patched = True\n")
    first = dask_cluster.start_worker()

    def swap():
        first.kill()
        dask_cluster.start_worker(PYTHONPATH=str(copy.parent))

    refused = pytest.raises(skysift.SkysiftError, match=r"This is skysift .* the worker on .* has skysift")
    with skysift.connect(dask_cluster.profile) as client, refused, midway(swap):
        slow_down(client)
        skysift.scan(survey.cube, output=tmp_path / "out.zarr")
    finished = len(records(tmp_path))
    with counted() as passes:
        skysift.scan(survey.cube, output=tmp_path / "out.zarr")

    assert passes[-1].reused == finished > 0
    assert_same(tmp_path / "out.zarr", survey.maps)


def test_unfit_workers_are_refused_before_any_block(dask_cluster, survey, tmp_path):
    services.require(services.succeeds("sh", "-c", "unshare -m true"), "mount namespaces")

    def without(folder):
        return ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder, sys.executable]

    # -S skips the .pth file by which an editable install is found.
    bare = {"python": [sys.executable, "-S"], "PYTHONPATH": sysconfig.get_path("purelib")}
    cases = [
        ("cannot import skysift", [], bare),
        ("work folder .* cannot be seen from", [], {"python": without(tmp_path)}),
        ("cube.zarr .* cannot be seen from", [], {"python": without(survey.cube)}),
        (
            r"needs about \d+ MB, for each of 400 threads, .* has 900 MB",
            ["--nthreads=400", "--memory-limit=900MB"],
            {},
        ),
    ]
    with skysift.connect(dask_cluster.profile) as client:
        for message, options, how in cases:
            worker = dask_cluster.start_worker(*options, **how)
            with pytest.raises(skysift.SkysiftError, match=message):
                skysift.scan(survey.cube, output=tmp_path / "out.zarr")
            assert not list(tmp_path.iterdir())
            worker.kill()
            until(lambda: not client.nthreads())


def test_workers_that_stay_paused_end_the_run_and_its_blocks_are_kept(dask_cluster, survey, tmp_path):
    def fill(dask_worker):
        dask_worker.monitor.get_process_memory = lambda: int(0.9 * dask_worker.memory_manager.memory_limit)

    dask_cluster.start_worker("--memory-limit=2GB")
    paused = pytest.raises(skysift.SkysiftError, match="paused for 3 s, since its memory is nearly full")
    with dask.config.set({"skysift.wait": "3s"}), skysift.connect(dask_cluster.profile) as client:
        slow_down(client)
        with paused, midway(lambda: client.run(fill)):
            skysift.scan(survey.cube, output=tmp_path / "out.zarr")

    assert records(tmp_path)


def test_a_cluster_without_workers_says_so(dask_cluster, survey, tmp_path, monkeypatch):
    monkeypatch.setattr("skysift.engine.remote._FIRST_NOTICE", 0.2)
    with (
        dask.config.set({"skysift.wait": "2s"}),
        skysift.connect(dask_cluster.profile),
        pytest.warns(RuntimeWarning, match="Waiting for a worker"),
        pytest.raises(skysift.SkysiftError, match="has had no worker for 2 s"),
    ):
        skysift.scan(survey.cube, output=tmp_path / "out.zarr")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_scheduler_that_dies_or_freezes_gives_a_message(
    dask_cluster, survey, tmp_path, monkeypatch, number
):
    monkeypatch.setattr("skysift.cluster.clients.CONNECT_SECONDS", 3)
    dask_cluster.start_worker()

    def strike():
        monkeypatch.setattr("skysift.engine.remote.SILENCE", 3)
        dask_cluster.scheduler.send_signal(number)

    lost = pytest.raises(skysift.SkysiftError, match="has gone, does not answer")
    with lost, skysift.connect(dask_cluster.profile) as client, midway(strike):
        slow_down(client)
        skysift.scan(survey.cube, output=tmp_path / "out.zarr")
    skysift.scan(survey.cube, output=tmp_path / "out.zarr")

    assert_same(tmp_path / "out.zarr", survey.maps)
