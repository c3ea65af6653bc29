"""The per-layer table of real modules, against figures worked by hand and torch's own FLOP counter."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lightning_memsize
from lightning_memsize.memory.analysis.layers import layers_of
from lightning_memsize.records.trace import Alloc, Block, Enter, Exit, Free, Parameter, Phase, Step, Trace

BATCH, WIDTH = 32, 64
ROW_BYTES = BATCH * WIDTH * 4
# The loss, and the scaled and detached copies that Lightning makes of it.
LOSS_BYTES = 3 * 4
LINEAR_FLOPS = 2 * BATCH * WIDTH * WIDTH


def table(module, batch=None, **options):
    batch = torch.ones(BATCH, WIDTH) if batch is None else batch
    if options.get("stage", "fit") == "fit":
        options = {"optimizer": torch.optim.SGD, "loss_fn": lambda module, x: module(x).sum(), **options}
    result = lightning_memsize.estimate(module, batch, **options)
    assert result.method == "traced", result.notes
    return {layer.name: layer for layer in result.layers}


def block():
    """Keeps one tensor for backward: tanh's output."""
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


class Net(nn.Module):
    def __init__(self, run, **children):
        super().__init__()
        self.run = run
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.run(self, x)


def test_branches_and_functional_ops():
    module = Net(lambda net, x: torch.sigmoid(net.left(x) @ net.right(x).T), left=block(), right=block())
    layers = table(module)
    assert list(layers) == [name for name, _ in module.named_modules()]
    assert [layers[name].activation_bytes for name in ("left", "left.0", "left.1")] == [ROW_BYTES, 0, ROW_BYTES]
    assert layers["right"].output_shapes == ((BATCH, WIDTH),)
    # The sigmoid's output and the loss belong to no child.
    assert layers[""].activation_bytes == 2 * ROW_BYTES + BATCH * BATCH * 4 + LOSS_BYTES
    with FlopCounterMode(display=False) as counter:
        module(torch.ones(BATCH, WIDTH))
    assert layers[""].flops == counter.get_total_flops() > 2 * LINEAR_FLOPS
    assert layers[""].calls == 1


def test_functional_ops_in_the_step_count_towards_the_total():
    layers = table(block(), loss_fn=lambda module, x: (module(x) @ x.T).sum())
    assert layers[""].flops == LINEAR_FLOPS + 2 * BATCH * BATCH * WIDTH


def test_container_that_is_never_called_sums_its_children():
    blocks = nn.ModuleList([block(), block(), block()])
    layers = table(Net(lambda net, x: net.blocks[1](net.blocks[0](x)), blocks=blocks))
    row = layers["blocks"]
    assert (row.calls, row.depth, row.activation_bytes, row.flops) == (0, 1, 2 * ROW_BYTES, 2 * LINEAR_FLOPS)
    assert row.parameters == 3 * (WIDTH + 1) * WIDTH
    assert (layers["blocks.2"].calls, layers["blocks.2"].activation_bytes) == (0, 0)


def test_recurrent_module_counts_its_weights_once_and_every_call():
    layers = table(Net(lambda net, x: net.cell(net.cell(net.cell(x))), cell=block()))
    row = layers["cell"]
    assert (row.calls, row.activation_bytes, row.flops) == (3, 3 * ROW_BYTES, 3 * LINEAR_FLOPS)
    assert layers[""].parameters == row.parameters == (WIDTH + 1) * WIDTH


def test_shared_module_is_charged_to_each_caller():
    shared = block()
    layers = table(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared)))
    assert [layers[name].activation_bytes for name in ("0", "1", "0.0")] == [ROW_BYTES, ROW_BYTES, 2 * ROW_BYTES]
    assert [layers[name].flops for name in ("0", "1", "")] == [LINEAR_FLOPS, LINEAR_FLOPS, 2 * LINEAR_FLOPS]
    assert {layers[name].parameters for name in ("0", "1", "")} == {(WIDTH + 1) * WIDTH}


def test_tied_frozen_and_quantized_weights():
    module = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
    module[1].weight = module[0].weight
    module[2].requires_grad_(False)
    module[2].codes = nn.Parameter(torch.zeros(100, dtype=torch.int8), requires_grad=False)
    layers = table(module)
    size = WIDTH * WIDTH
    assert [layers[name].parameters for name in ("0", "1", "2", "")] == [size, size, size + 100, 2 * size + 100]
    assert (layers["2"].parameter_bytes, layers["2"].trainable_bytes) == (4 * size + 100, 0)
    assert (layers[""].trainable_parameters, layers[""].trainable_bytes) == (size, 4 * size)


def test_recomputation_is_not_counted():
    inner = nn.Sequential(block(), block())
    layers = table(Net(lambda net, x: checkpoint(net.inner, x, use_reentrant=False), inner=inner))
    assert (layers["inner.0"].calls, layers["inner.0"].activation_bytes) == (1, 0)
    assert layers[""].flops == 2 * LINEAR_FLOPS


def test_accumulation_gives_one_batch():
    assert table(block(), accumulate_grad_batches=4) == table(block())


def test_inference_keeps_nothing():
    row = table(block(), stage="predict", precision="bf16-true")["0"]
    assert (row.calls, row.activation_bytes, row.flops) == (1, 0, LINEAR_FLOPS)
    assert row.parameter_bytes == 2 * (WIDTH + 1) * WIDTH


@pytest.mark.parametrize("failure", [None, "No kernel."])
def test_trace_without_a_step_gives_the_weights(failure):
    weight = Parameter("a.b.weight", ("a.b",), 10, 20, "bfloat16", True)
    trace = Trace(parameters=[weight], modules={"": "Net", "a": "Outer", "a.b": "Linear"}, failure=failure)
    assert [(row.depth, row.parameter_bytes, row.calls) for row in layers_of(trace)] == [(d, 20, 0) for d in range(3)]


def rows_of(*events):
    trace = Trace([Step(True), Phase("forward"), *events], modules={"": "Net", "a": "A", "a.b": "B"})
    return {row.name: (row.calls, row.activation_bytes, row.flops) for row in layers_of(trace)}


def test_module_that_calls_itself_counts_once():
    kept = Block(8, "activations")
    rows = rows_of(Enter("a"), Enter("a"), Alloc(kept), Exit("a", flops=3), Exit("a", flops=5), Phase("backward"))
    assert rows["a"] == (2, 8, 5)


def test_child_that_raised_does_not_swallow_later_work():
    late = Block(8, "activations")
    rows = rows_of(Enter("a"), Enter("a.b"), Exit("a", flops=5), Alloc(late), Phase("backward"))
    assert (rows["a"], rows["a.b"], rows[""][1:]) == ((1, 0, 5), (1, 0, 0), (8, 5))


def test_two_backward_passes_in_a_batch_and_validation_after_it():
    first, second, freed, batch = (Block(size, "activations") for size in (1, 2, 4, 8))
    batch.category = "inputs"
    rows = rows_of(
        *(Alloc(batch), Enter("a"), Alloc(first), Alloc(freed), Free(freed), Exit("a"), Phase("backward")),
        *(Phase("forward"), Enter("a"), Alloc(second), Exit("a"), Phase("backward")),
        *(Step(True), Phase("validation"), Enter("a.b"), Exit("a.b")),
    )
    assert (rows["a"], rows["a.b"], rows[""][1]) == ((2, 3, 0), (0, 0, 0), 3)
