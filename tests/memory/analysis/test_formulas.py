"""The rules of thumb, against their published worked examples."""

import functools

import pytest
import torch
from torch import nn

import lightning_memsize
from lightning_memsize import MemSizeWarning

SGD = functools.partial(torch.optim.SGD, lr=0.1)


def formulas(module, batch, **options):
    options = {"optimizer": SGD, "loss_fn": lambda module, x: module(x).sum(), **options}
    return lightning_memsize.estimate(module, batch, **options).formulas


def test_weights():
    assert formulas(nn.Linear(100, 50), torch.ones(1, 100))["weights"] == 20_200


def test_layer_sum():
    module = nn.Sequential(nn.Conv2d(1, 16, 3, padding=5), nn.Conv2d(16, 32, 3))
    assert formulas(module, torch.ones(1, 1, 32, 32))["layer_sum"] * 8 == 4_782_080


def test_cs231n():
    class Example(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(19_072_984, device="meta"))

        def forward(self, x):
            return x[:, :1] * self.weight[:532_752]

    assert round(formulas(Example(), torch.ones(128, 9000))["cs231n"] / 2**20, 1) == 742.9


@pytest.mark.parametrize(
    ("options", "b", "d", "o"),
    [
        ({}, 1, 1, 0),
        ({"optimizer": functools.partial(SGD, momentum=0.9)}, 1, 1, 1),
        ({"optimizer": torch.optim.Adam, "strategy": "ddp", "devices": 4}, 1, 2, 2),
        ({"precision": "bf16-mixed"}, 0.5, 1, 0),
    ],
)
def test_components(options, b, d, o):
    module = nn.Sequential(nn.Linear(100, 50), nn.Tanh())
    module[0].bias.requires_grad_(False)
    m, f, g, batch = 20_200, 50 * 4, 20_000, 8
    batch_in = torch.ones(batch, 100, dtype=torch.bfloat16 if b < 1 else torch.float32)
    # The scalar loss and Lightning's two copies of it are also alive when backward starts.
    assert formulas(module, batch_in, **options)["components"] == m + (f * batch + 12) * b + d * g + o * m


def test_inference_is_the_weights():
    result = lightning_memsize.estimate(nn.Linear(100, 50), torch.ones(8, 100), stage="predict")
    assert result.formulas["components"] == 20_200


def test_partial_estimate_leaves_out_the_rules_that_need_a_forward_pass():
    with pytest.warns(MemSizeWarning, match="ZeroDivisionError"):
        rules = formulas(nn.Linear(100, 50), torch.ones(1, 100), loss_fn=lambda module, x: 1 / 0)
    assert rules == {"weights": 20_200}
