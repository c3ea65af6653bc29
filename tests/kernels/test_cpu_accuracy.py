"""`peak_bytes` against the CPU allocator's own events over a real `Trainer.fit`."""

import pytest

from tests.kernels.cpu_cases import CASES
from tests.kernels.cpu_random import FAMILIES, random_run

EXACT = [name for name, (_, tolerance) in CASES.items() if tolerance == 0.01]


@pytest.mark.parametrize("name", CASES)
def test_in_fp32(name):
    build, tolerance = CASES[name]
    assert abs(build().error()) < tolerance


@pytest.mark.parametrize("name", EXACT)
def test_with_accumulation_clipping_and_validation(name):
    assert abs(CASES[name][0]().error(accumulate_grad_batches=3, gradient_clip_val=1.0, validate=True)) < 0.01


@pytest.mark.parametrize("name", [*EXACT, "CNN", "ResNet"])
def test_under_autocast(name):
    assert abs(CASES[name][0]().error(precision="bf16-mixed")) < 0.03


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_models(family, seed):
    case, options = random_run(family, seed)
    assert abs(case.error(**options)) < 0.03
