"""After any history of edits, additions, removals, option changes and kills, products equal a fresh run's."""

import os
import signal
import tempfile
import warnings
from pathlib import Path

import dask
from cluster.killer import die_before_change
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from workflow.surveys import DETECT, SCAN, SIDE, Survey, flip_a_byte

import skysift

WEEKS = "{name: weeks, run: ingest, counts: counts_*.fits, model: model_*.fits, stack: time}"
EVENTS = (
    "{name: events, run: bin, events: events_*.fits, center: '30,0', width: 0.32deg, pixel_size: 0.01deg}"
)
pixels = st.integers(0, SIDE - 1)
weeks = st.integers(1, 4)


def killed_run(file, change):
    """Run in a child that is killed before its numbered change to a folder. Says whether it got that far."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        status = 1
        try:
            die_before_change(change)
            status = int("error" in skysift.run_workflow(file))
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


class History(RuleBasedStateMachine):
    def __init__(self, parent):
        super().__init__()
        self.survey = Survey(tempfile.mkdtemp(dir=parent)).with_cube()
        self.weeks, self.harmed = set(), False
        self.deliver(1, 0), self.deliver(2, 0)
        self.choose(1e-3, "none", 2)
        self.survey.run()

    @rule(band=st.integers(0, 1), y=pixels, x=pixels, value=st.sampled_from([0, 3, 60, float("nan")]))
    def edit(self, band, y, x, value):
        self.survey.set((band, y, x), value, "counts" if value == value else "model")

    @rule(week=weeks, seed=st.integers(0, 1))
    def deliver(self, week, seed):
        self.survey.week(week, seed), self.survey.events(week, 30, seed)
        self.weeks.add(week)

    @precondition(lambda self: len(self.weeks) > 1)
    @rule(data=st.data())
    def withdraw(self, data):
        self.weeks.remove(week := data.draw(st.sampled_from(sorted(self.weeks))))
        for file in self.survey.folder.glob(f"*_{week}.fits"):
            file.unlink()

    @rule(
        alpha=st.sampled_from([1e-3, 0.05]),
        correction=st.sampled_from(["none", "bonferroni", "fdr"]),
        keep=st.integers(1, 3),
    )
    def choose(self, alpha, correction, keep):
        self.survey.describe(
            f"{{name: pixels, run: scan, alpha: {alpha}, correction: {correction}}}",
            "{name: structure, run: multiscale, levels: 2, sum_bands: true}",
            DETECT,
            WEEKS,
            f"{{name: weekly, run: scan, input: weeks, alpha: {alpha}, correction: {correction}}}",
            "{name: fitted, run: fit, input: weeks}",
            EVENTS,
            head=f"cube: cube.zarr\nkeep: {keep}",
        )

    @rule(change=st.integers(0, 250))
    def kill(self, change):
        killed_run(self.survey.file, change)
        for name in ("pixels", "weeks", "weekly", "events") if not self.harmed else ():
            assert skysift.verify(self.survey.products / name)["ok"]

    @precondition(lambda self: not self.harmed)
    @rule(chunk=st.sampled_from(["pixels/residual/c/0/1/1", "weeks/counts/c/0/0/0"]))
    def damage(self, chunk):
        name, key = chunk.split("/", 1)
        flip_a_byte(Path(skysift.info(self.survey.products / name)["path"]) / key)
        self.harmed = True

    @rule()
    def run(self):
        self.survey.run()
        self.harmed = False

    def teardown(self):
        self.survey.check_against_scratch()
        assert not any(self.survey.computed().values())


def test_products_equal_a_fresh_run_after_any_history(tmp_path, tiny_blocks):
    with dask.config.set(scheduler="synchronous"):  # a fork must find no thread at work
        run_state_machine_as_test(
            lambda: History(tmp_path), settings=settings(max_examples=12, stateful_step_count=12)
        )


def test_a_kill_at_any_change_leaves_a_whole_version_and_the_next_run_finishes(survey):
    survey.week(1), survey.week(2)
    survey.describe(SCAN, head="ingest: {counts: counts_*.fits, model: model_*.fits, stack: time}\nkeep: 1")
    totals = [survey.run()["pixels"]["summary"]["counts_total"]]

    for kills, change in enumerate(range(0, 10_000, 7), 1):
        survey.week(2, seed=kills)
        was_killed = killed_run(survey.file, change)
        assert skysift.verify(survey.products / "pixels")["ok"]
        seen = skysift.info(survey.products / "pixels")["summary"]["counts_total"]
        totals.append(survey.check_against_scratch()["pixels"]["summary"]["counts_total"])
        assert seen in totals[-2:]
        if not was_killed:
            break

    assert kills > 10
    assert len(list((survey.products / "pixels").glob("v*"))) == 1
