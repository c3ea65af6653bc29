"""`peak_bytes` against the CPU allocator's own events over a real `Trainer.fit`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.rehearsal.kernels import cpu_models as models
from tests.rehearsal.kernels.cpu_cases import CASES, DENSE
from tests.rehearsal.kernels.cpu_random import FAMILIES, random_run

# The largest errors that are allowed, as fractions of the real peak.
EXACT = 0.001
# oneDNN's small scratch buffers differ between processors.
THROUGH_ONEDNN = 0.01


@pytest.mark.parametrize("name", CASES)
def test_in_fp32(name):
    tolerance = EXACT if name in DENSE else THROUGH_ONEDNN
    assert abs(CASES[name]().error()) < tolerance


@pytest.mark.parametrize("name", DENSE)
def test_with_accumulation_clipping_and_validation(name):
    assert abs(CASES[name]().error(accumulate_grad_batches=3, gradient_clip_val=1.0, validate=True)) < EXACT


@pytest.mark.parametrize("name", [*DENSE, "CNN", "ResNet"])
def test_under_autocast(name, request):
    if name == "MLP with norm and dropout" and torch.__version__ < "2.7":
        request.applymarker(pytest.mark.xfail(reason="1.4% low on a processor without bfloat16", strict=False))
    assert abs(CASES[name]().error(precision="bf16-mixed")) < THROUGH_ONEDNN


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_random_models(family, seed):
    case, options = random_run(family, seed)
    assert abs(case.error(**options)) < THROUGH_ONEDNN


@pytest.mark.slow
def test_with_all_instructions_of_this_processor():
    """With AMX, oneDNN chooses its blocks by a model of the caches, which the rules do not follow."""
    code = (
        "from tests.rehearsal.kernels.cpu_random import FAMILIES, random_run\n"
        "for family in FAMILIES:\n"
        "    print(random_run(family, 2)[0].error(precision='bf16-mixed'))"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "ALL"}
    root = Path(__file__).parents[3]
    output = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment, cwd=root)
    errors = [float(word) for word in output.split()]
    assert len(errors) == len(FAMILIES)
    assert max(abs(error) for error in errors) < 0.05, errors


@pytest.mark.parametrize(("window", "size"), [(3, 2), (5, 4), (5, 5)])
def test_a_window_that_is_larger_than_the_image(window, size):
    def layers():
        return [nn.Conv2d(3, 128, 1), nn.Conv2d(128, 128, window, padding=window // 2)]

    case = models.image_classifier(layers, 128, (16, 3, size, size))
    assert abs(case.error()) < THROUGH_ONEDNN
