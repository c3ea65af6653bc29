"""The strides of pointwise results in a rehearsal, against those of torch's real kernels."""

import random

import pytest
import torch
import torch.nn.functional as F

from lightning_memsize import estimate

OPS = {
    "by a number": lambda x, y: x / 2.0,
    "sum": lambda x, y: x + y,
    "product with a broadcast": lambda x, y: y[:, :, :1, :1] * x,
    "from a number": lambda x, y: 1 - x,
    "comparison": lambda x, y: x > 0,
    "where": lambda x, y: torch.where(y > 0, x, y),
    "silu": lambda x, y: F.silu(x),
    "gelu": lambda x, y: F.gelu(x),
    "relu": lambda x, y: x.relu(),
    "sigmoid": lambda x, y: x.sigmoid(),
    "power": lambda x, y: x**2,
    "clamp": lambda x, y: x.clamp(-1, 1),
    "contiguous copy": lambda x, y: x.clone(memory_format=torch.contiguous_format),
    "abs": lambda x, y: x.abs(),
    "relu6": lambda x, y: F.relu6(x),
    "prelu": lambda x, y: F.prelu(x, torch.ones(1)),
    "squared errors": lambda x, y: F.mse_loss(x, y, reduction="none"),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 1),
    "addcmul": lambda x, y: torch.addcmul(x, y, y),
}


def layout(shape, generator):
    order = generator.sample(range(4), 4)
    dense = torch.zeros([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(4)]).stride()
    # A reshape may give a dimension of length one any stride.
    return shape, [generator.choice([1, 4, 60]) if size == 1 else step for size, step in zip(shape, dense, strict=True)]


def pairs_of_layouts():
    generator = random.Random(0)
    shapes = generator.choices([(1, 4, 3, 5), (1, 4, 1, 5), (2, 1, 3, 3), (2, 4, 3, 5)], k=60)
    return [(layout(shape, generator), layout(shape, generator)) for shape in shapes]


LAYOUTS = pairs_of_layouts()


def strides_of_results(name):
    return [OPS[name](*(torch.empty_strided(*each) for each in pair)).stride() for pair in LAYOUTS]


@pytest.mark.parametrize("name", OPS)
def test_a_result_has_the_strides_that_the_real_kernel_gives(name):
    real = strides_of_results(name)

    class Compares(torch.nn.Linear):
        def forward(self, x):
            differences = [pair for pair in zip(strides_of_results(name), real, strict=True) if pair[0] != pair[1]]
            assert not differences, differences[:3]
            return x

    assert estimate(Compares(1, 1), (1, 1), stage="predict").method == "traced"
