"""One run of each kind from the benchmark of surprises."""

from dataclasses import replace

import lightning.pytorch as pl
import pytest

from lightning_memsize import MemSizeCallback, is_rehearsing
from tests.benchmarks import surprised_runs, surprises
from tests.benchmarks.surprised_runs import draw


def first_micro_batches(surprise):
    """Into how many micro-batches the plan cuts a training batch."""

    class Stop(pl.Callback):
        def on_fit_start(self, trainer, module):
            if not is_rehearsing():
                raise RuntimeError("planned")

    surprised_runs.fit(surprise, callback := MemSizeCallback(action="scale", verbose=False), Stop())
    return surprise.run.batch_size / callback.estimate.batch_size


@pytest.mark.parametrize("seed", [16, 17, 10, 31])
@pytest.mark.slow
def test_the_run_finishes_in_few_more_passes_than_the_fewest(emulator, seed):
    result = surprises.judge(emulator, seed)
    assert result.failure is None and result.fewest <= result.passes <= 1.5 * result.fewest


@pytest.mark.slow
def test_a_search_beside_validation_never_ends_below_a_size_that_it_has_seen_fit(emulator):
    """In this run, training fits beside validation in micro-batches of 12, but by the estimate not in those of 1."""
    surprise = draw(500_078)
    assert emulator.call(first_micro_batches, surprise, **surprise.run.device) <= 20


@pytest.mark.parametrize("mib", [3575, 3680, 3820])
@pytest.mark.slow
def test_training_is_not_halved_to_save_validation_a_few_micro_batches(emulator, mib):
    """A smaller card takes 12 micro-batches. On these, the largest validation that fits would make it 20 or more."""
    surprise = draw(500_078)
    surprise = replace(surprise, run=replace(surprise.run, mib=mib))
    assert emulator.call(first_micro_batches, surprise, **surprise.run.device) <= 13


def test_the_summary_counts_a_run_that_could_have_finished_and_did_not():
    finished, failed = surprises.Result(draw(0), None, 12, 10, 1), surprises.Result(draw(0), "error", 3, 10, 1)
    assert "| all | 2 | 2 | 1 | 1 | 1.20 | 1.20 |" in surprises.summary([finished, failed])
