"""Compare stored results, and act in the middle of a run."""

import contextlib

import xarray as xr

from skysift.engine import progress


def contents(store):
    """A store as plain xarray reads it, less the paths of its input. The summary is an attribute."""
    result = xr.open_zarr(store, chunks=None).load()
    result.attrs.pop("skysift_input", None)
    return result


def assert_same(store, expected):
    xr.testing.assert_identical(contents(store), contents(expected))


@contextlib.contextmanager
def midway(action):
    """Call `action` once, when some blocks are done and many have not begun."""
    calls = []

    def watch(state):
        if not calls and 0 < state.computed < state.total / 2:
            calls.append(state)
            action()

    with progress.watching(watch):
        yield
    assert calls


def slow_down(client, workers=1):
    """Give the first workers a slow disk, so that they cannot finish while a test interrupts them."""

    def install():
        import time

        from skysift.store.local_folder import LocalFolder

        write = LocalFolder.write
        LocalFolder.write = lambda *args: time.sleep(0.02) or write(*args)

    client.wait_for_workers(workers, timeout=90)
    client.run(install)


@contextlib.contextmanager
def counted():
    """Gives a list that ends up with the progress of each pass."""
    passes = []
    with progress.watching(lambda state: any(state is seen for seen in passes) or passes.append(state)):
        yield passes


def records(folder, name="out.zarr"):
    """The records of finished blocks in an output's work folder."""
    found = folder.glob(f".{name}.work/*/.skysift/records/*/*")
    return [file for file in found if file.suffix != ".partial"]
