"""Each rule against what torch's CUDA code allocates on the emulated GPU. `python -m tests.benchmarks.ops` has more."""

import gc

import pytest
import torch

from tests.benchmarks.ops import Row, report, row_of
from tests.benchmarks.ops_quick import GROUPS, sdpa
from tests.benchmarks.ops_steps import PRECISIONS, Table

CARDS = {"attention": ("T4", "A100", "H100"), "sorting": ("T4", "H100"), "reductions": ("T4", "A100")}


def outside(cases):
    gc.freeze()  # Every case collects garbage, and this process ends with the test.
    rows = [row_of(name, case, precision) for name, case in cases.items() for precision in PRECISIONS]
    return [str(row) for row in rows if not row.is_within()]


@pytest.mark.parametrize(
    ("group", "card"),
    [
        pytest.param(group, card, marks=pytest.mark.cuda(card=card))
        for group in GROUPS
        for card in CARDS.get(group, ("A100",))
    ],
)
def test_no_op_is_too_low_or_too_high(group, card):
    assert outside(GROUPS[group]) == []


@pytest.mark.cuda(card="A100")
def test_deterministic_kernels_take_more():
    cases = Table()
    cases.function("flash", sdpa, *[(2, 6, 900, 64)] * 3)
    cases.with_batch("index_put", lambda b, x: x.index_put((b,), x), lambda: torch.arange(900_000), (900_000,))
    torch.use_deterministic_algorithms(True)
    assert outside(cases) == []


@pytest.mark.parametrize(
    ("name", "estimated", "traced", "passes"),
    [
        ("relu", 100, True, True),
        ("relu", 97, True, False),
        ("relu", 111, True, False),
        ("relu", 100, False, False),
        ("optim.SparseAdam", 150, True, True),
        ("optim.SparseAdam", 97, True, False),
    ],
)
def test_the_benchmark_fails_outside_its_target(name, estimated, traced, passes):
    assert report("T4", [Row(name, "32-true", estimated, 100, traced)], show_all=False) == passes
