"""Models that nobody here wrote. `pytest -m zoo -s` prints the table in tests/benchmarks/README.md."""

import copy

import pytest
import torch

from lightning_memsize import estimate
from tests.rehearsal.cases import error_of
from tests.zoo.models import MODELS

pytestmark = pytest.mark.zoo


@pytest.mark.parametrize("name", MODELS)
def test_traces_and_matches_the_allocator(name):
    build, tolerance = MODELS[name]
    torch.manual_seed(0)
    make, batch = build()
    for precision in ("32-true", "16-mixed"):
        on_gpu = estimate(make(), batch, device="A100-80GB", precision=precision)
        assert on_gpu.method == "traced", on_gpu.notes
    result, error = error_of(make, batch, copy=copy.deepcopy)
    print(f"\n| {name} | {result.peak_bytes / 2**20:.1f} | {error:+.1%} |")
    assert abs(error) < tolerance
