"""The CUDA rules other than attention's and autocast's. tests/benchmarks/test_ops.py checks more on the emulated GPU.

Tests marked `cuda` ask torch on the emulator. The others are for what it cannot show, such as other releases and
cuDNN's own memory. Their sizes are worked out by hand from torch's source, unless a test names a measurement.
"""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from lightning_memsize import estimate
from tests.rehearsal.kernels.cuda_traces import (
    allocated,
    forward,
    kept_workspace_sizes,
    last_step,
    meta,
    real_allocation_sizes,
    real_step,
    rehearsed_allocation_sizes,
    saved,
    saved_bytes,
    temporaries,
    trace_for_this_gpu,
    trace_of,
    weights,
)
from tests.witness import Witness

MIB = 2**20
# cuBLAS's workspace on most GPUs.
SMALL_WORKSPACE = 8_519_680


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param({}, marks=pytest.mark.cuda(card="A100"), id="A100"),
        pytest.param({}, marks=pytest.mark.cuda(card="H100"), id="H100"),
        pytest.param({}, marks=pytest.mark.cuda(card="B200"), id="B200"),
        pytest.param({"TORCH_CUBLASLT_UNIFIED_WORKSPACE": "0"}, marks=pytest.mark.cuda(card="L4"), id="not shared"),
        pytest.param({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}, marks=pytest.mark.cuda(card="L4"), id="one pool"),
        pytest.param({"CUBLAS_WORKSPACE_CONFIG": ":4096:2:16:8"}, marks=pytest.mark.cuda(card="H100"), id="two pools"),
        pytest.param({"CUBLAS_WORKSPACE_CONFIG": ":16:8"}, marks=pytest.mark.cuda(card="L4"), id="small"),
        pytest.param({"CUBLAS_WORKSPACE_CONFIG": ":0:0"}, marks=pytest.mark.cuda(card="L4"), id="none"),
        pytest.param({"CUBLAS_WORKSPACE_CONFIG": "lots"}, marks=pytest.mark.cuda(card="L4"), id="unreadable"),
    ],
)
def test_the_kept_workspaces_are_those_of_torch(environment, monkeypatch):
    def requested_bytes():
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    # Forward calls both cuBLASLt and cuBLAS. The rule errs high for a thread that calls only an unshared cuBLASLt.
    case = (nn.Linear(8, 8), lambda model, x: model(x) @ model.weight, (meta(4, 8),))
    trace = trace_for_this_gpu(*case)

    step = real_step(*case)
    step()
    with_workspaces = requested_bytes()
    torch._C._cuda_clearCublasWorkspaces()
    assert sum(kept_workspace_sizes(trace)) == with_workspaces - requested_bytes()


@pytest.mark.parametrize(
    ("gpu", "version", "environment", "expected"),
    [
        ("H100", (2, 6), {}, [32 * MIB] * 2),
        ("B200", (2, 11), {}, [MIB, SMALL_WORKSPACE, SMALL_WORKSPACE]),
        ("B200", (2, 12), {}, [MIB, 32 * MIB, 32 * MIB]),
        ("L4", (2, 9), {}, [MIB, SMALL_WORKSPACE, SMALL_WORKSPACE]),
        ("L4", (2, 9), {"CUBLASLT_WORKSPACE_SIZE": "4096"}, [4 * MIB, SMALL_WORKSPACE, SMALL_WORKSPACE]),
        ("L4", (2, 9), {"TORCH_CUBLASLT_UNIFIED_WORKSPACE": "1"}, [SMALL_WORKSPACE] * 2),
        ("L4", (2, 13), {}, [SMALL_WORKSPACE] * 2),
        ("L4", (2, 15), {}, []),
        ("L4", (2, 15), {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}, [SMALL_WORKSPACE] * 2),
    ],
)
def test_the_kept_workspaces_in_other_releases(gpu, version, environment, expected, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    trace = trace_of(nn.Linear(8, 8), forward, (meta(4, 8),), gpu=gpu, version=version)
    assert kept_workspace_sizes(trace) == expected


def test_old_releases_take_cublaslts_workspace_for_each_call():
    assert temporaries(trace_of(nn.Linear(8, 8), forward, (meta(4, 8),), version=(2, 6)), "addmm") == [MIB]


def test_new_releases_take_both_workspaces_for_each_call(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    trace = trace_of(nn.Linear(8, 8), forward, (meta(4, 8),), gpu="L4", version=(2, 15))
    assert temporaries(trace, "addmm") == [MIB]
    assert temporaries(trace, "mm")[-1] == SMALL_WORKSPACE


# Each case is a model, a loss and a batch.
SMALL_STEPS = {
    "an expanded gradient is copied for cuBLAS": (nn.Linear(8, 32, bias=False), forward, (meta(64, 8),)),
    "a bias that cannot be fused is added in place": (
        nn.Linear(8, 32),
        lambda model, x: model(x.transpose(0, 1)),
        (meta(4, 16, 8),),
    ),
    "dropout saves one byte for each element": (weights((64, 64)), lambda model: F.dropout(model[0], 0.1), ()),
    "softmax's backward multiplies first": (weights((64, 64)), lambda model: model[0].softmax(-1).square(), ()),
    "a mean squared error keeps the storage of its elements": (
        weights((64, 64)),
        lambda model, target: F.mse_loss(model[0], target),
        (meta(64, 64),),
    ),
    "a few indices of an embedding are not sorted": (
        nn.Embedding(1000, 64),
        forward,
        (torch.zeros(3072, dtype=torch.long),),
    ),
    "short rows are sorted in place": (weights((256, 4096)), lambda model: model[0].sort().values, ()),
    "a short sum down columns is not staged": (weights((3072,)), lambda model, x: x + model[0], (meta(512, 3072),)),
    "batch norm copies a transposed input": (nn.BatchNorm1d(8), lambda model, x: model(x.mT), (meta(4, 100, 8),)),
}


@pytest.mark.cuda(card="A100")
def test_small_steps_allocate_what_torch_does():
    def large_sizes(sizes):
        """Leave out what no rule counts, such as a kernel's semaphores."""
        return sorted(size for size in sizes if size > max(sizes) / 100)

    rehearsed = {name: large_sizes(rehearsed_allocation_sizes(*case)) for name, case in SMALL_STEPS.items()}
    real = {name: large_sizes(real_allocation_sizes(*case)) for name, case in SMALL_STEPS.items()}
    assert rehearsed == real


@pytest.mark.parametrize(("version", "fused"), [((2, 9), True), ((2, 8), False)])
def test_rms_norm_is_fused_from_2_9(version, fused):
    model = weights((64, 256), (256,), dtype=torch.bfloat16)
    trace = trace_of(model, lambda model: F.rms_norm(model[0], (256,), model[1]), version=version)
    assert (saved_bytes(trace) < 64 * 256) == fused


@pytest.mark.parametrize(
    "function",
    [
        F.logsigmoid,
        lambda x: x.logsumexp(-1),
        lambda x: (x > 0).cumsum(0) * x.t().cumsum(0),
        lambda x: F.layer_norm(x.t(), (64,)),
        lambda x: F.smooth_l1_loss(x, x.detach(), reduction="none") + F.huber_loss(x, x.detach()),
        lambda x: F.binary_cross_entropy_with_logits(x, x.detach()),
        lambda x: x.t().log_softmax(0),
        lambda x: x.sum((0, -1), keepdim=True) + x.mean(0) + x[0, 0].sum(0) + x[:0].sum(1).sum() + x[0, 0].sort()[0],
        lambda x: x @ x[0] + x[0].dot(x[0]) + torch.addbmm(x, x[None], x[None]) + torch.baddbmm(x[0], x[None], x[None]),
    ],
)
def test_no_rule_makes_a_temporary_larger_than_its_tensors(function):
    trace = trace_of(weights((64, 64)), lambda model: function(model[0]))
    assert max(block.size_bytes for block in allocated(last_step(trace))) <= 64 * 64 * 8


def test_channels_last_weights_make_channels_last_outputs_which_group_norm_copies_before_2_14():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8)).to(memory_format=torch.channels_last)
    assert "clone" in [block.name for block in saved(trace_of(model, forward, (meta(2, 8, 16, 16),)))]


def reserve_of(trace):
    """Return the size of what cuDNN's recurrent layers keep for backward."""
    return sum(block.size_bytes for block in saved(trace) if block.dtype == "uint8")


def rnn_output(model, x):
    return model(x)[0]


@pytest.mark.parametrize(("kind", "printed_bytes"), [(nn.LSTM, 736_000_000), (nn.GRU, 864_000_000)])
def test_the_rule_for_cudnns_reserve_still_gives_the_two_sizes_that_it_came_from(kind, printed_bytes):
    """This catches a change, and is no evidence of accuracy. Both are printed in pytorch/pytorch#2895."""
    assert reserve_of(trace_of(kind(123, 320, 4, device="meta"), rnn_output, (meta(1000, 25, 123),))) == printed_bytes


def test_a_packed_sequence_reserves_for_its_real_steps():
    def loss(model, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(model(packed)[0])[0]

    model = nn.LSTM(8, 16, bidirectional=True, batch_first=True)
    x = meta(4, 10, 8)
    packed = trace_of(model, loss, (x, torch.tensor([2, 10, 5, 3])))
    assert 2 * reserve_of(packed) == reserve_of(trace_of(model, rnn_output, (x,))) > 0


@pytest.mark.parametrize(
    "layer",
    [
        partial(nn.LSTM, num_layers=2, proj_size=4, bidirectional=True, batch_first=True, dropout=0.1),
        partial(nn.GRU, bias=False),
        partial(nn.RNN, num_layers=2, nonlinearity="relu"),
        nn.RNN,
        nn.LSTMCell,
        partial(nn.LSTMCell, bias=False),
        nn.GRUCell,
    ],
)
def test_recurrent_layers_give_the_shapes_and_gradients_of_the_real_ones(layer):
    def shapes_of(result):
        return [tensor.shape for tensor in tree_leaves(result)]

    def loss(model, x):
        result = model(x)
        rehearsed_shapes[:] = shapes_of(result)
        return sum(tensor.sum() for tensor in tree_leaves(result))

    model = layer(8, 16)
    rehearsed_shapes = Witness()
    x = torch.zeros((5, 8) if isinstance(model, nn.RNNCellBase) else (3, 5, 8))
    trace = trace_of(model, loss, (x,))
    assert rehearsed_shapes == shapes_of(model(x))
    gradients = [block for block in allocated(last_step(trace)) if block.category == "gradients"]
    assert sum(block.size_bytes for block in gradients) == sum(weight.nbytes for weight in model.parameters())


def test_autocast_runs_cudnn_in_fp16_on_a_copy_of_the_weights():
    model = nn.LSTM(64, 64)
    trace = trace_of(model, rnn_output, (meta(2, 2, 64),), precision="bf16-mixed")
    assert {block.dtype for block in saved(trace)} == {"float16", "uint8"}
    assert saved_bytes(trace) > sum(weight.nbytes for weight in model.parameters()) / 2


@pytest.mark.parametrize(("version", "cudnn"), [((2, 8), False), ((2, 13), True)])
def test_bf16_reaches_cudnn_only_in_new_releases(version, cudnn):
    trace = trace_of(nn.GRU(8, 8), rnn_output, (meta(3, 2, 8),), precision="bf16-true", version=version)
    assert any("without cuDNN" in note for note in trace.notes) != cudnn


@pytest.mark.cuda(card="L4")
@pytest.mark.slow
def test_optimizers_take_the_memory_of_torchs_cuda_defaults():
    """On a GPU they default to `foreach`, which holds a temporary for every weight at once."""
    optimizers = [
        torch.optim.AdamW,
        partial(torch.optim.AdamW, amsgrad=True),
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.AdamW, foreach=False),
        partial(torch.optim.SGD, momentum=0.9),
        partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
        torch.optim.RMSprop,
    ]

    def loss(model, batch):
        return sum(weight.square().sum() for weight in model)

    def real_peak_bytes(model, make_optimizer):
        gc.collect()  # An earlier optimizer may still hold its state.
        optimizer = make_optimizer(model.to_empty(device="cuda").parameters())
        for _ in range(2):
            optimizer.zero_grad()
            loss(model, None).backward()
            torch.cuda.reset_peak_memory_stats()
            optimizer.step()
        return torch.cuda.max_memory_allocated()

    for make_optimizer in optimizers:
        shapes = [(1024, 256)] * 20
        result = estimate(weights(*shapes), meta(1), device="L4", optimizer=make_optimizer, loss_fn=loss)
        real_bytes = real_peak_bytes(weights(*shapes), make_optimizer)
        assert result.phases["optimizer"] == pytest.approx(real_bytes, rel=0.002), make_optimizer


def test_flattening_a_recurrent_layer_takes_a_second_copy_of_its_weights():
    class Flattens(nn.LSTM):
        def forward(self, x):
            self.flatten_parameters()
            return x

    result = estimate(Flattens(1024, 1024), (1, 1, 1024), device="L4", stage="predict")
    assert result.peak_bytes == pytest.approx(2 * 8 * 1024 * 1024 * 4, rel=0.01)


def test_a_steps_own_autocast_for_mps_is_that_of_the_planned_gpu():
    class OnAMac(nn.Linear):
        def forward(self, x):
            with torch.autocast(device_type="mps"):
                assert super().forward(x).dtype is torch.float16
            return x

    assert estimate(OnAMac(4, 4), (1, 4), device="L4", stage="predict").method == "traced"
