import os
import signal
import socket
import subprocess
import sys

import dask
import psutil
import pytest
import zarr
from cluster.results import assert_same, records
from cluster.services import HOST, free_port, is_gone, listening_hosts, until
from distributed import Security

import skysift
from skysift.cluster.clients import unreachable
from skysift.engine.scheduling import active_client


def test_local_gives_the_result_of_threads_behind_tls_on_loopback(survey, tmp_path):
    (tmp_path / "local.yaml").write_text("type: local\nworkers: 2\nenvironment:\n  SURVEY: a b\n")
    with skysift.connect(tmp_path / "local.yaml") as client:
        skysift.scan(survey.cube, output=tmp_path / "out.zarr")
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]

        assert len(workers) == 2
        assert set(client.run(os.getenv, "SURVEY").values()) == {"a b"}
        assert listening_hosts([psutil.Process(), *workers]) == {HOST}
        assert unreachable(client.scheduler.address, client.security) is None
        assert "CERTIFICATE" in unreachable(client.scheduler.address, Security.temporary())
        with skysift.connect("laptop"):
            assert active_client() is None
        assert active_client() is client

    assert active_client() is None and all(map(is_gone, workers))
    assert_same(tmp_path / "out.zarr", survey.maps)


def test_local_keeps_to_dask_num_workers():
    with dask.config.set(num_workers=1), skysift.connect("local") as client:
        assert list(client.nthreads().values()) == [1]


def test_the_memory_of_python_itself_counts_and_a_little_more_is_enough(survey, tmp_path):
    def scan(memory):
        (tmp_path / "local.yaml").write_text(f"type: local\nworkers: 1\nmemory: {memory}\nwait: 30s\n")
        with skysift.connect(tmp_path / "local.yaml"):
            skysift.scan(survey.cube, output=tmp_path / "out.zarr")

    with pytest.raises(skysift.InputError, match=r"has 280 MB. .* at least 313 MB"):
        scan("280MB")
    scan("500MB")

    assert_same(tmp_path / "out.zarr", survey.maps)


def test_laptop_takes_a_number_of_threads(tmp_path):
    (tmp_path / "laptop.yaml").write_text("type: laptop\nthreads: 3\n")
    with skysift.connect(tmp_path / "laptop.yaml") as client:
        assert client is None and dask.config.get("num_workers") == 3


@pytest.mark.parametrize(
    ("number", "early"),
    [
        (signal.SIGINT, True),
        (signal.SIGINT, False),
        (signal.SIGTERM, False),
        (signal.SIGUSR2, False),
        (signal.SIGKILL, False),
    ],
)
def test_a_signal_leaves_no_process_behind(endless_cube, tmp_path, number, early):
    line = [sys.executable, "-m", "skysift", "scan", endless_cube, "-o", "out.zarr", "--cluster", "local"]
    with psutil.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True, process_group=0) as driver:
        try:
            until(lambda: len(driver.children()) > 1 if early else records(tmp_path))
            children = driver.children(recursive=True)
            # Ctrl-C reaches all the processes of a terminal's job.
            (os.killpg if number == signal.SIGINT else os.kill)(driver.pid, number)
            complaints = driver.communicate(timeout=60)[1]
        finally:
            if driver.poll() is None:
                os.killpg(driver.pid, signal.SIGKILL)

    assert children and until(lambda: all(map(is_gone, children)), 10)
    assert driver.returncode != 0 and "Traceback" not in complaints and "Error" not in complaints, complaints
    assert (tmp_path / ".out.zarr.work/claims").exists() == (number == signal.SIGKILL)


def test_an_unreachable_scheduler_gives_a_message(cli, survey):
    done = cli("scan", survey.cube, "-o", "out.zarr", "--cluster", f"{HOST}:{free_port()}", status=1)

    assert "No Dask scheduler answers" in done.stderr and done.stderr.count("\n") == 1


def test_a_port_that_stays_silent_gives_a_message(monkeypatch):
    monkeypatch.setattr("skysift.cluster.clients.CONNECT_SECONDS", 1)
    with (
        socket.create_server((HOST, 0)) as server,
        pytest.raises(skysift.SkysiftError, match="no reply in 1 s"),
        skysift.connect(f"tcp://{HOST}:{server.getsockname()[1]}"),
    ):
        pass


def test_a_block_too_large_for_this_machine_is_refused(tmp_path):
    group = zarr.open_group(tmp_path / "cube.zarr", mode="w")
    for name in ("counts", "model"):
        group.create_array(name, shape=(10**6, 10**6), chunks=(10**6, 10**6), dtype="f8")

    with pytest.raises(
        skysift.InputError, match=r"needs about [\d,]+ MB, but this machine has .* smaller chunks"
    ):
        skysift.scan(tmp_path / "cube.zarr", output=tmp_path / "out.zarr")


def test_plain_commands_do_not_import_distributed(survey, tmp_path):
    line = [sys.executable, "-X", "importtime", "-m", "skysift", "scan", survey.cube, "-o", tmp_path / "out"]
    imported = subprocess.run(line, capture_output=True, text=True, check=True).stderr.split()

    assert "xarray" in imported and "distributed" not in imported
