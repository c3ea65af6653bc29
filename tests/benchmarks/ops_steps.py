"""A training step around one op, estimated and then run on this process's CUDA device.

The op's inputs are parameters, cast to bf16 under autocast as if they came from a layer. The loss is
`(output * 2).sum()`, so that the incoming gradient is dense.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch import nn
from torch.utils._pytree import tree_map

from lightning_memsize import estimate

PRECISIONS = ("32-true", "bf16-mixed")


@dataclass(frozen=True)
class Case:
    call: Callable
    """`call(layer, batch, *inputs)`."""
    shapes: tuple = ()
    layer: Callable | None = None
    batch: Callable | None = None
    optimizer: Callable = torch.optim.SGD


class Table(dict):
    """Cases by name."""

    def function(self, name, call, *shapes):
        self[name] = Case(lambda layer, batch, *inputs: call(*inputs), shapes)

    def with_batch(self, name, call, batch, *shapes):
        self[name] = Case(lambda layer, batch, *inputs: call(batch, *inputs), shapes, batch=batch)

    def layer(self, name, make, *shapes, call=lambda layer, batch, *inputs: layer(*inputs), **options):
        self[name] = Case(call, shapes, make, **options)


def integers(limit, *shape):
    return lambda: torch.randint(limit, shape)


def floats(*shape):
    return lambda: torch.rand(shape)


def mask(*shape):
    return lambda: torch.rand(shape) > 0.5


def channels_last(tensor):
    return tensor.movedim(-1, 1)


class Model(nn.Module):
    def __init__(self, case, precision):
        super().__init__()
        self.call, self.mixed = case.call, precision == "bf16-mixed"
        self.layer = case.layer() if case.layer else None
        self.inputs = nn.ParameterList(torch.empty(shape) for shape in case.shapes)

    def forward(self, batch):
        inputs = (tensor.bfloat16() if self.mixed else tensor for tensor in self.inputs)
        output = self.call(self.layer, batch, *inputs)
        return (output * 2).sum()


def built(case, precision):
    torch.manual_seed(0)
    return Model(case, precision), case.batch() if case.batch else torch.zeros(1)


def estimated(case, model, batch, device="cuda"):
    precision = PRECISIONS[model.mixed]
    return estimate(model, batch, device=device, loss_fn=Model.__call__, optimizer=case.optimizer, precision=precision)


def _empty_card():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def measured(case, model, batch, steps=3):
    """The allocated peak of some real steps."""
    _empty_card()
    before = torch.cuda.memory_allocated()
    optimizer, batch = case.optimizer(model.cuda().parameters()), tree_map(torch.Tensor.cuda, batch)
    # Lightning's own context, since its releases differ on whether autocast keeps the weights that it has cast.
    plugin = MixedPrecision("bf16-mixed", "cuda") if model.mixed else Precision()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(steps):
        with plugin.forward_context():
            loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        del loss
    return torch.cuda.max_memory_allocated() - before


def compare(case, precision):
    """The estimate, and the peak in bytes that it should have."""
    model, batch = built(case, precision)
    _empty_card()  # An estimate counts what the last case left there.
    return estimated(case, model, batch), measured(case, model, batch)
