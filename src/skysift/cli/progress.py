"""Progress bars on standard error."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def progress_bars() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    from skysift.engine.progress import watching

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "blocks", TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task("starting", total=None)

        def show(state: Any) -> None:
            if not (done := state.computed + state.reused):
                bars.reset(bar, description=state.title, total=state.total)
            bars.update(bar, completed=done)

        with watching(show):
            yield
