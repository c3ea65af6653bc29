"""A few runs of the benchmark of verdicts."""

import pytest

from tests.benchmarks import verdicts
from tests.benchmarks.random_runs import draw

pytestmark = pytest.mark.filterwarnings("ignore::lightning_memsize.errors.MemSizeWarning")


def on_its_device(*seeds):
    return [pytest.param(seed, marks=pytest.mark.cuda(**draw(seed).device)) for seed in seeds]


@pytest.mark.parametrize("seed", on_its_device(49, 67, 84, 154, 166, 100_054, 200_046, 200_174, 300_011, 300_092))
@pytest.mark.slow
def test_the_chosen_batch_survives(seed):
    result = verdicts.planned(draw(seed))
    assert (result.fits, result.survived, result.recovered) == (True, True, False), result.note


@pytest.mark.parametrize("seed", [300_031, 300_130])
@pytest.mark.slow
def test_validation_is_cut_where_its_fragmentation_would_shrink_training(emulator, seed):
    """Beside validation that runs whole, training fits only at a third of the size or less."""
    result = verdicts.judge(emulator, seed)
    assert result.survived and result.chosen >= result.largest / 2


def test_the_summary_counts_each_out_of_memory_error():
    run = draw(0)
    results = [verdicts.Result(run, True, True, 9, 0, "", 10), verdicts.Result(run, True, False, 9, 0, "")]
    results.append(verdicts.Result(run, True, True, 9, 0, "", recovered=True))
    assert "| all | 3 | 3 | 1 | 1 | 90% | 90% |" in verdicts.summary(results)
