"""Sizes are worked out by hand from torch's source, unless a test names a measurement."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_memsize import estimate
from lightning_memsize.records.trace import Alloc
from tests.rehearsal.kernels.cuda_traces import last_step, made_by, saved, saved_bytes, temporaries, trace_of, weights
from tests.witness import Witness

MIB = 2**20
SMALL = 8_519_680


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def call(model, x):
    return model(x)


@pytest.mark.parametrize(
    ("gpu", "version", "environment", "expected"),
    [
        ("A100-80GB", (2, 13), {}, [SMALL, SMALL]),
        ("H100", (2, 6), {}, [32 * MIB] * 2),
        ("B200", (2, 11), {}, [MIB, SMALL, SMALL]),
        ("B200", (2, 12), {}, [MIB, 32 * MIB, 32 * MIB]),
        ("L4", (2, 9), {}, [MIB, SMALL, SMALL]),
        ("L4", (2, 9), {"CUBLASLT_WORKSPACE_SIZE": "4096"}, [4 * MIB, SMALL, SMALL]),
        ("L4", (2, 9), {"TORCH_CUBLASLT_UNIFIED_WORKSPACE": "1"}, [SMALL, SMALL]),
        ("L4", (2, 13), {"TORCH_CUBLASLT_UNIFIED_WORKSPACE": "0"}, [MIB, SMALL, SMALL]),
        ("L4", (2, 13), {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}, [32 * MIB] * 2),
        ("H100", (2, 13), {"CUBLAS_WORKSPACE_CONFIG": ":4096:2:16:8"}, [SMALL, SMALL]),
        ("L4", (2, 13), {"CUBLAS_WORKSPACE_CONFIG": ":0:0"}, []),
        ("L4", (2, 13), {"CUBLAS_WORKSPACE_CONFIG": "lots"}, [SMALL, SMALL]),
        ("L4", (2, 15), {}, []),
        ("L4", (2, 15), {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}, [SMALL, SMALL]),
    ],
)
def test_lasting_workspaces(gpu, version, environment, expected, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    trace = trace_of(nn.Linear(8, 8), call, (meta(4, 8),), gpu=gpu, version=version)
    blocks = [event.block for event in trace.events if isinstance(event, Alloc)]
    assert [block.size_bytes for block in blocks if block.category == "workspace"] == expected


def test_old_releases_take_cublaslts_workspace_for_each_call():
    assert temporaries(trace_of(nn.Linear(8, 8), call, (meta(4, 8),), version=(2, 6)), "addmm") == [MIB]


def test_new_releases_take_both_workspaces_for_each_call(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    trace = trace_of(nn.Linear(8, 8), call, (meta(4, 8),), gpu="L4", version=(2, 15))
    assert temporaries(trace, "addmm") == [MIB]
    assert temporaries(trace, "mm")[-1] == SMALL


def test_an_expanded_gradient_is_copied_for_cublas():
    trace = trace_of(nn.Linear(8, 32, bias=False), call, (meta(64, 8),))
    assert temporaries(trace, "mm") == [64 * 32 * 4]


def test_a_bias_that_cannot_be_fused_is_added_in_place():
    trace = trace_of(nn.Linear(8, 32), lambda model, x: model(x.transpose(0, 1)), (meta(4, 16, 8),))
    assert made_by(trace, "add") == []


def test_dropout_saves_one_byte_for_each_element():
    assert saved_bytes(trace_of(weights((64, 64)), lambda model: F.dropout(model[0], 0.1))) == 64 * 64


@pytest.mark.parametrize(("version", "fused"), [((2, 9), True), ((2, 8), False)])
def test_rms_norm_is_fused_from_2_9(version, fused):
    model = weights((64, 256), (256,), dtype=torch.bfloat16)
    trace = trace_of(model, lambda model: F.rms_norm(model[0], (256,), model[1]), version=version)
    assert (saved_bytes(trace) < 64 * 256) == fused


def test_softmax_backward_multiplies_first():
    trace = trace_of(weights((64, 64)), lambda model: model[0].softmax(-1).square())
    assert temporaries(trace, "_softmax_backward_data") == [64 * 64 * 4]


@pytest.mark.parametrize(("count", "partial_rows"), [(3072, 0), (5000, 500 + 1000)])
def test_embedding_backward_sorts_many_indices(count, partial_rows):
    indices = torch.zeros(count, dtype=torch.long)
    trace = trace_of(nn.Embedding(1000, 64).half(), lambda model, x: model(x) * 2, (indices,))
    assert max(temporaries(trace, "embedding_dense_backward"), default=0) == partial_rows * 64 * 4


@pytest.mark.parametrize(("rows", "expected"), [(16384, [132 * MIB]), (512, [])])
def test_a_long_column_sum_is_staged(rows, expected):
    trace = trace_of(weights((3072,)), lambda model, x: (x + model[0]).tanh(), (meta(rows, 3072),), gpu="H100")
    assert temporaries(trace, "sum") == expected


def test_counting_a_mask_copies_it_as_integers():
    trace = trace_of(weights((1,)), lambda model, x: model[0] * x.sum(), (meta(1000, dtype=torch.bool),))
    assert temporaries(trace, "sum") == [8000]


@pytest.mark.parametrize(
    ("shape", "dim", "bytes_each"),
    [((4, 4096), 1, 0), ((128, 5000), 1, 20), ((5000, 128), 0, 36), ((4, 5120), 1, 32.25)],
)
def test_long_sorts_need_scratch(shape, dim, bytes_each):
    trace = trace_of(weights(shape), lambda model: model[0].sort(dim).values)
    assert sum(temporaries(trace, "sort")) == bytes_each * shape[0] * shape[1]


def test_a_mean_squared_error_keeps_the_storage_of_its_elements():
    """A recorded allocator trace shows both allocations."""
    trace = trace_of(weights((64, 64)), lambda model, y: F.mse_loss(model[0], y), (meta(64, 64),))
    assert made_by(trace, "mse_loss") == [64 * 64 * 4] * 2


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
    assert max(event.block.size_bytes for event in last_step(trace) if isinstance(event, Alloc)) <= 64 * 64 * 8


FEATURES = (32, 64, 64, 64)
FEATURE_BYTES = 32 * MIB


@pytest.mark.parametrize(
    ("layer", "gpu", "workspaces"),
    [
        (partial(nn.Conv2d, 64, 64, 3, padding=1), "L4", [2 * FEATURE_BYTES] * 2),
        (partial(nn.ConvTranspose2d, 64, 64, 2, stride=2), "L4", [5 * FEATURE_BYTES] * 2),
        (partial(nn.Conv2d, 64, 64, 3, padding=1), "T4", []),
        (partial(nn.Conv2d, 64, 64, 1), "L4", []),
        (partial(nn.Conv2d, 64, 64, 3, groups=64), "L4", []),
        (lambda: nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last), "L4", []),
    ],
)
def test_convolutions_transpose_for_tensor_cores(layer, gpu, workspaces):
    blocks = [e.block for e in last_step(trace_of(layer(), call, (meta(*FEATURES),), gpu=gpu)) if isinstance(e, Alloc)]
    assert [block.size_bytes for block in blocks if block.optional] == workspaces


def test_a_convolutions_workspace_can_be_capped_and_is_never_required(monkeypatch):
    def planned():
        return estimate(nn.Conv2d(64, 64, 3, padding=1), meta(*FEATURES), device="L4")

    free = planned()
    monkeypatch.setenv("CUDNN_CONV_WSCAP_DBG", "16")
    capped = planned()
    assert free.reserved_bytes == capped.reserved_bytes + 2 * FEATURE_BYTES
    assert free.required_bytes == pytest.approx(capped.required_bytes, rel=0.005)


def test_channels_last_weights_make_channels_last_outputs_which_group_norm_copies():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8)).to(memory_format=torch.channels_last)
    assert "clone" in [block.name for block in saved(trace_of(model, call, (meta(2, 8, 16, 16),)))]


def test_batch_norm_saves_a_copy_of_a_transposed_input():
    trace = trace_of(nn.BatchNorm1d(8), lambda model, x: model(x.mT), (meta(4, 100, 8),))
    assert sorted(block.size_bytes for block in saved(trace)) == [8 * 4, 8 * 4, 4 * 100 * 8 * 4]
    assert temporaries(trace, "native_batch_norm_backward") == [4 * 100 * 8 * 4]


def reserve_of(trace):
    return sum(block.size_bytes for block in saved(trace) if block.dtype == "uint8")


def outputs(model, x):
    return model(x)[0]


@pytest.mark.parametrize(("kind", "printed_bytes"), [(nn.LSTM, 736_000_000), (nn.GRU, 864_000_000)])
def test_the_rule_for_cudnns_reserve_still_gives_the_two_sizes_that_it_came_from(kind, printed_bytes):
    """This catches a change, and is no evidence of accuracy. Both are printed in pytorch/pytorch#2895."""
    assert reserve_of(trace_of(kind(123, 320, 4, device="meta"), outputs, (meta(1000, 25, 123),))) == printed_bytes


def test_a_packed_sequence_reserves_for_its_real_steps():
    def loss(model, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(model(packed)[0])[0]

    model, x = nn.LSTM(8, 16, bidirectional=True, batch_first=True), meta(4, 10, 8)
    packed = trace_of(model, loss, (x, torch.tensor([2, 10, 5, 3])))
    assert 2 * reserve_of(packed) == reserve_of(trace_of(model, outputs, (x,))) > 0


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
        return [tensor.shape for tensor in torch.utils._pytree.tree_leaves(result)]

    def loss(model, x):
        result = model(x)
        seen[:] = shapes_of(result)
        return sum(tensor.sum() for tensor in torch.utils._pytree.tree_leaves(result))

    model, seen = layer(8, 16), Witness()
    x = torch.zeros((5, 8) if isinstance(model, nn.RNNCellBase) else (3, 5, 8))
    trace = trace_of(model, loss, (x,))
    assert seen == shapes_of(model(x))
    gradients = [e.block for e in last_step(trace) if isinstance(e, Alloc) and e.block.category == "gradients"]
    assert sum(block.size_bytes for block in gradients) == sum(weight.nbytes for weight in model.parameters())


def test_autocast_runs_cudnn_in_fp16_on_a_copy_of_the_weights():
    model = nn.LSTM(64, 64)
    trace = trace_of(model, outputs, (meta(2, 2, 64),), precision="bf16-mixed")
    assert {block.dtype for block in saved(trace)} == {"float16", "uint8"}
    assert saved_bytes(trace) > sum(weight.nbytes for weight in model.parameters()) / 2


@pytest.mark.parametrize(("version", "cudnn"), [((2, 8), False), ((2, 13), True)])
def test_bf16_reaches_cudnn_only_in_new_releases(version, cudnn):
    trace = trace_of(nn.GRU(8, 8), outputs, (meta(3, 2, 8),), precision="bf16-true", version=version)
    assert any("without cuDNN" in note for note in trace.notes) != cudnn


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [
        (torch.optim.AdamW, 5),
        (partial(torch.optim.AdamW, amsgrad=True), 6),
        (partial(torch.optim.AdamW, fused=True), 4),
        (partial(torch.optim.AdamW, foreach=False), 4 + 3 / 20),
        (partial(torch.optim.SGD, momentum=0.9), 3),
        (partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1), 4),
        (torch.optim.RMSprop, 4),
    ],
)
def test_optimizers_default_to_foreach(optimizer, copies):
    def loss(model, batch):
        return sum(weight.square().sum() for weight in model)

    result = estimate(weights(*[(1024, 256)] * 20), meta(1), device="L4", optimizer=optimizer, loss_fn=loss)
    assert result.phases["optimizer"] == pytest.approx(copies * 20 * MIB, rel=0.002)
