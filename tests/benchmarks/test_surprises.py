"""One run of each kind from the benchmark of surprises."""

import pytest

from tests.benchmarks import surprises
from tests.benchmarks.surprised_runs import draw


@pytest.mark.parametrize("seed", [16, 17, 10, 31])
def test_the_run_finishes_in_few_more_passes_than_the_fewest(emulator, seed):
    result = surprises.judge(emulator, seed)
    assert result.failure is None and result.fewest <= result.passes <= 1.5 * result.fewest


def test_the_summary_counts_a_run_that_could_have_finished_and_did_not():
    finished, failed = surprises.Result(draw(0), None, 12, 10, 1), surprises.Result(draw(0), "error", 3, 10, 1)
    assert "| all | 2 | 2 | 1 | 1 | 1.20 | 1.20 |" in surprises.summary([finished, failed])
