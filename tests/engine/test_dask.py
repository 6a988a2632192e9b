"""Analyses behave as a Dask user expects."""

import threading

import dask
import dask.array
import numpy as np
import pytest
from dask.callbacks import Callback
from dask.utils import key_split
from distributed import Client
from samples import make_cube, save

import skysift
from skysift.store.reading import StoredArray

pytestmark = pytest.mark.usefixtures("small_blocks")
ANALYSES = {
    "scan": lambda cube, out: skysift.scan(cube, output=out / "scan.zarr"),
    "detect": lambda cube, out: skysift.detect(cube, radius="1px"),
    "fit": lambda cube, out: skysift.fit(cube),
    "background": lambda cube, out: skysift.background(cube, radius="6px", output=out / "cube2.zarr"),
}


@pytest.fixture
def stored(tmp_path):
    return save(make_cube(), tmp_path / "cube.zarr", {"energy": 1, "y": 10})


@pytest.fixture
def loads(monkeypatch):
    """The thread in which each chunk is read."""
    threads, load = [], StoredArray.load

    def noted(array, index, cache):
        threads.append(threading.current_thread())
        return load(array, index, cache)

    monkeypatch.setattr(StoredArray, "load", noted)
    return threads


@pytest.mark.parametrize("name", ANALYSES)
def test_a_configured_scheduler_runs_the_tasks_and_callbacks_see_their_names(name, stored, tmp_path, loads):
    graphs, names = [], set()

    def scheduler(graph, keys, **options):
        graphs.append(graph)
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=scheduler), Callback(pretask=lambda key, *_: names.add(key_split(key))):
        ANALYSES[name](stored, tmp_path)

    assert graphs and set(loads) == {threading.main_thread()}
    assert names and all(task.startswith(name) for task in names)


def test_equal_calls_give_equal_keys_and_other_calls_do_not(stored):
    def keys(cube, **options):
        return set(skysift.scan(cube, **options).signed_logp.data.__dask_graph__())

    chunked = make_cube().chunk(energy=1)
    assert keys(stored) == keys(stored) == keys(skysift.open_cube(stored))
    assert keys(chunked) == keys(chunked)
    assert not keys(stored) & keys(stored, alpha=0.01)
    before = keys(stored)
    cube = make_cube()
    save(cube.assign(counts=cube.counts + 1), stored, {"energy": 1, "y": 10}, mode="w")
    assert not before & keys(stored)


@pytest.mark.parametrize("method", ["compute", "persist"])
@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_summary_after_computing_reads_nothing(stored, loads, method, on_cluster, request):
    expected = skysift.scan(make_cube(), alpha=0.1).skysift.summary()
    if on_cluster:
        client = Client(processes=False, host="127.0.0.1", protocol="tcp://", dashboard_address=None)
        request.addfinalizer(client.close)
    result = getattr(skysift.scan(stored, alpha=0.1), method)()
    np.asarray(result.residual)
    assert loads
    loads.clear()

    summary = result.skysift.summary()

    assert not loads
    assert (summary["rejected"], summary["counts_total"]) == (expected["rejected"], expected["counts_total"])
