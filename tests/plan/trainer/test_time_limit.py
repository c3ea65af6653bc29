"""Planning ends at its time limit, and the run starts with what is known."""

import io
import time
from datetime import timedelta

import pytest
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, MemSizeWarning, is_rehearsing
from lightning_memsize.report.progress import progress
from tests.null_gpu.one_rank import OneRank
from tests.plan.trainer.runs import Validated, budget_for, dataset, memsize_warnings, trainer_with


class Endless(Validated):
    """Its step never ends in a rehearsal, for a batch of fewer samples than this."""

    def __init__(self, below):
        super().__init__()
        self.below = below

    def training_step(self, batch, batch_idx):
        while is_rehearsing() and len(batch[0]) < self.below:
            time.sleep(0.01)
        return super().training_step(batch, batch_idx)


def test_a_step_that_outlasts_it_gives_the_static_terms_and_the_run_goes_on():
    callback = MemSizeCallback(time_limit=0.5, verbose=False)
    trainer = trainer_with(callback, max_steps=3)
    with pytest.warns(MemSizeWarning, match="reached its time_limit") as caught:
        trainer.fit(Endless(100), DataLoader(dataset(), 8))
    assert (trainer.global_step, callback.estimate.fits) == (3, None)
    assert callback.estimate.breakdown["gradients"] and callback.measured
    assert sum(each.category is MemSizeWarning for each in caught) == 1


@pytest.mark.parametrize("size", [2, 64])
@pytest.mark.slow
def test_a_search_that_outlasts_it_leaves_the_batch_and_does_not_call_the_run_hopeless(size):
    callback = MemSizeCallback(action="scale", budget=budget_for(1), time_limit=3, verbose=False)
    trainer = trainer_with(callback, max_steps=1)
    with memsize_warnings() as warned:
        trainer.fit(Endless(size), DataLoader(dataset(), size))
    assert "no other size could be tried" in warned[0]
    assert (trainer.global_step, callback.estimate.batch_size, callback.estimate.fits) == (1, size, False)
    assert "time_limit" in callback.estimate.notes[0]


@pytest.mark.cuda(card="L4", count=2)
def test_planning_ends_before_the_other_ranks_would_give_up():
    strategy = DDPStrategy(timeout=timedelta(seconds=2))
    callback = MemSizeCallback(time_limit=None, verbose=False)
    options = {"accelerator": "cuda", "devices": 2, "plugins": [OneRank(2)], "strategy": strategy}
    trainer = trainer_with(callback, max_steps=1, **options)
    with pytest.warns(MemSizeWarning, match="reached its time_limit"):
        trainer.fit(Endless(100), DataLoader(dataset(), 8))
    assert trainer.global_step == 1


@pytest.mark.parametrize("limit", [0, -1, "5", True])
def test_a_wrong_limit_is_refused(limit):
    with pytest.raises(ValueError, match="time_limit"):
        MemSizeCallback(time_limit=limit)


@pytest.mark.parametrize(
    ("is_a_terminal", "after_seconds", "shown"), [(True, 0, True), (True, 600, False), (False, 0, False)]
)
def test_progress_shows_only_on_a_terminal_and_after_its_delay(monkeypatch, is_a_terminal, after_seconds, shown):
    stream = type("Terminal", (io.StringIO,), {"isatty": lambda self: is_a_terminal})()
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with progress("Planning memory", after_seconds=after_seconds):
        while shown and "Planning memory" not in stream.getvalue():
            time.sleep(0.01)
    assert bool(stream.getvalue()) == shown
