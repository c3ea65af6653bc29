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


@pytest.mark.parametrize("density", [0.01, 0.5])
@pytest.mark.parametrize("is_learned", [False, True])
def test_an_adjacency_matrix_that_the_step_makes_sparse(density, is_learned):
    def wiring(self, x, adjacency):
        hidden = self.first(x)
        if is_learned:
            adjacency = adjacency * hidden[:, :1].sigmoid()
        return torch.sparse.mm(adjacency.to_sparse(), hidden)

    adjacency = (torch.rand(1000, 1000) < density).float()
    batch = torch.randn(1000, 16), adjacency, models.labels(1000)
    case = models.Case(lambda: models.Wired(wiring, first=nn.Linear(16, 10)), batch)
    if is_learned:  # Every entry that depends on the weights is taken not to be zero.
        assert case.error() > 0
    else:
        assert abs(case.error()) < EXACT


def test_rows_that_the_step_makes_sparse():
    def wiring(self, x, rows):
        return self.first(x) + rows.to_sparse(1).to_dense()[:, :10]

    batch = torch.randn(200, 16), torch.rand(200, 300) * (torch.rand(200, 1) < 0.5), models.labels(200)
    case = models.Case(lambda: models.Wired(wiring, first=nn.Linear(16, 10)), batch)
    assert abs(case.error()) < EXACT


def test_a_matrix_too_large_to_read_is_not_taken_to_have_no_zeros():
    def wiring(self, x, adjacency):
        return torch.sparse.mm(adjacency.to_sparse(), self.first(x))

    batch = torch.randn(5000, 16), torch.eye(5000), models.labels(5000)
    result = models.Case(lambda: models.Wired(wiring, first=nn.Linear(16, 10)), batch).estimate()
    assert result.method == "partial"
    assert "too large" in result.notes[0]


@pytest.mark.parametrize("convert", [torch.Tensor.to_mkldnn, lambda x: x.to_sparse(layout=torch.sparse_csc)])
def test_a_result_in_a_layout_that_is_not_modelled_is_not_taken_to_be_dense(convert):
    def wiring(self, x):
        convert(x)
        return self.first(x)

    case = models.Case(lambda: models.Wired(wiring, first=nn.Linear(16, 10)), (torch.randn(8, 16), models.labels(8)))
    result = case.estimate()
    assert result.method == "partial"
    assert "layout" in result.notes[0]
