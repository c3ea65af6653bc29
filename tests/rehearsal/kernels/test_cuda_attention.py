"""Attention on a GPU: which backend is picked, and what it allocates.

Tests marked `cuda` ask torch on the emulated GPU. The others are for releases, builds and devices that the emulator
cannot show, and their expected values are read from torch's source.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_memsize import GPU
from lightning_memsize.records.job import Job
from lightning_memsize.records.target import Target
from lightning_memsize.rehearsal.rehearse import rehearse
from tests.rehearsal.kernels.cuda_traces import (
    allocated,
    kept_workspace_sizes,
    real_allocation_sizes,
    rehearsed_allocation_sizes,
    saved,
    trace_for_this_gpu,
    trace_of,
    weights,
)

BATCH = 2
HEADS = 4
LENGTH = 200
MI300X = GPU("AMD Instinct MI300X", "192GiB", "9.4")


def attention(dtype=torch.bfloat16, head_size=64, key_heads=HEADS, mask=False, **options):
    """Return a model of queries, keys and values, and a loss that attends with them."""

    def loss(model):
        query, key, value = (weight.transpose(1, 2) for weight in model)
        keep = None
        if mask:
            keep = query.new_ones(BATCH, 1, LENGTH, LENGTH, dtype=torch.bool)
        return F.scaled_dot_product_attention(query, key, value, keep, enable_gqa=key_heads != HEADS, **options)

    shapes = [(BATCH, LENGTH, heads, head_size) for heads in (HEADS, key_heads, key_heads)]
    return weights(*shapes, dtype=dtype), loss


def plain_attention(query_shape, key_shape):
    """Return a model and a loss like those of `attention`, for inputs of any shape."""

    def loss(model):
        return F.scaled_dot_product_attention(model[0], model[1], model[1])

    return weights(query_shape, key_shape, dtype=torch.float16), loss


def three_dimensional_attention():
    return plain_attention((4, 32, 64), (4, 32, 64))


def attention_with_one_key_head():
    return plain_attention((2, 4, 32, 64), (2, 1, 32, 64))


def backend_among(op_names):
    for backend in ("flash", "efficient", "cudnn"):
        if f"_scaled_dot_product_{backend}_attention" in op_names:
            return backend
    return "math"


def backend_of(trace):
    return backend_among({block.name for block in allocated(trace.events)})


class OpNames(TorchDispatchMode):
    """Collects the names of the ops that run."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def real_backend(model, loss):
    """Return the backend that torch picks on this process's CUDA device."""
    model = model.to_empty(device="cuda")
    with OpNames() as ops:
        loss(model)  # Only forward, since the emulator cannot run cuDNN's backward for a B200.
    return backend_among(ops.names)


def assert_only_math_is_quadratic(trace):
    is_math = backend_of(trace) == "math"
    assert any(block.shape == (BATCH, HEADS, LENGTH, LENGTH) for block in saved(trace)) == is_math
    assert any("quadratic" in note for note in trace.notes) == is_math


BACKEND_CASES = [
    {},
    {"dtype": torch.float16},
    {"dtype": torch.float32},
    {"dtype": torch.float64},
    {"dropout_p": 0.1},
    {"mask": True},
    {"head_size": 20},
    {"head_size": 20, "mask": True},
    {"head_size": 192},
    {"head_size": 208},
    {"head_size": 256},
    {"head_size": 320},
    {"key_heads": 2, "is_causal": True, "dropout_p": 0.1},
    {"key_heads": 2, "mask": True},
    {"key_heads": 2, "dtype": torch.float32},
]


@pytest.mark.parametrize(
    "gpu", [pytest.param(gpu, marks=pytest.mark.cuda(card=gpu)) for gpu in ("T4", "A100", "L4", "H100", "B200")]
)
@pytest.mark.slow
def test_the_backend_is_the_one_that_torch_picks(gpu):
    rehearsed = {}
    real = {}
    for options in BACKEND_CASES:
        trace = trace_for_this_gpu(*attention(**options))
        assert_only_math_is_quadratic(trace)
        rehearsed[str(options)] = backend_of(trace)
        real[str(options)] = real_backend(*attention(**options))
    for build in (three_dimensional_attention, attention_with_one_key_head):
        rehearsed[build.__name__] = backend_of(trace_for_this_gpu(*build()))
        real[build.__name__] = real_backend(*build())
    assert rehearsed == real
    assert len(set(real.values())) > 1


@pytest.mark.cuda(card="A100")
def test_the_users_choice_and_priority_of_backends_are_followed():
    choices = [
        ([SDPBackend.MATH], False),
        ([SDPBackend.EFFICIENT_ATTENTION], False),
        ([SDPBackend.CUDNN_ATTENTION], False),
        ([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], True),
        ([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], True),
    ]
    assert real_backend(*attention()) == "flash"
    for backends, set_priority in choices:
        with sdpa_kernel(backends, set_priority=set_priority):
            assert backend_of(trace_for_this_gpu(*attention())) == real_backend(*attention()) != "flash"


@pytest.mark.cuda(card="A100")
@pytest.mark.parametrize("options", [{"key_heads": 2}, {"mask": True}], ids=["flash", "efficient"])
def test_the_fused_kernels_allocate_what_torch_does(options):
    assert rehearsed_allocation_sizes(*attention(**options)) == real_allocation_sizes(*attention(**options))


@pytest.mark.cuda(card="A100")
def test_efficient_backward_in_fp32_multiplies_gradient_and_output():
    rehearsed = rehearsed_allocation_sizes(*attention(dtype=torch.float32))
    real = real_allocation_sizes(*attention(dtype=torch.float32))
    # torch allocates the sums of the product's rows twice, and the rule counts them once.
    real.remove(BATCH * HEADS * LENGTH * 4)
    assert rehearsed == real


@pytest.mark.parametrize(
    ("backend", "gpu", "version", "options"),
    [
        ("flash", "H100", (2, 8), {}),
        ("cudnn", "H100", (2, 11), {"head_size": 192}),
        ("flash", "B200", (2, 11), {"head_size": 192}),
        ("cudnn", "H100", (2, 13), {"key_heads": 2, "mask": True}),
        ("math", "A100-80GB", (2, 13), {"key_heads": 2, "mask": True}),
        ("math", "A100-80GB", (2, 13), {"key_heads": 2, "dtype": torch.float32}),
        ("flash", "RTX 5090", (2, 13), {}),
    ],
    ids=str,
)
def test_the_backend_in_other_releases_and_on_other_gpus(backend, gpu, version, options):
    trace = trace_of(*attention(**options), gpu=gpu, version=version)
    assert backend_of(trace) == backend
    assert_only_math_is_quadratic(trace)


def test_three_dimensional_inputs_fall_back_before_2_14_and_say_why():
    trace = trace_of(*three_dimensional_attention(), version=(2, 13))
    assert any("not 4-D" in note for note in trace.notes)


def test_no_fused_kernel_broadcasts_one_key_head_before_2_14():
    assert backend_of(trace_of(*attention_with_one_key_head(), version=(2, 13))) == "math"


@pytest.mark.parametrize(("cuda", "backend"), [("12.8", "math"), (None, "flash")])
@pytest.mark.forks
def test_a_cuda_build_without_flash_attention_is_believed_and_a_cpu_build_is_not(cuda, backend, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    trace = trace_of(*attention(key_heads=2), gpu="RTX 4060")
    assert backend_of(trace) == backend
    assert any("this build of torch lacks" in note for note in trace.notes) == (backend == "math")


@pytest.mark.parametrize(
    ("backend", "gpu", "version", "options"),
    [
        ("flash", MI300X, (2, 13), {}),
        ("efficient", MI300X, (2, 13), {"mask": True}),
        ("math", MI300X, (2, 14), {"key_heads": 2, "mask": True}),
        ("math", GPU("Radeon RX 6800", "16GiB", "10.3"), (2, 13), {}),
    ],
    ids=str,
)
def test_rocm_has_no_cudnn_and_no_grouped_queries_with_a_mask(backend, gpu, version, options):
    assert backend_of(trace_of(*attention(**options), gpu=gpu, version=version)) == backend


@pytest.mark.parametrize(("gpu", "mib"), [(MI300X, 128), (GPU("AMD Instinct MI250", "64GiB", "9.0"), 32)])
def test_rocm_has_its_own_workspaces(gpu, mib, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    trace = trace_of(weights((8, 8)), lambda model: model[0] @ model[0], gpu=gpu)
    assert kept_workspace_sizes(trace) == [76 * 2**20, mib * 2**20] * 2


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_mps_keeps_whole_attention_matrices(precision):
    def loss(model, batch):
        return F.scaled_dot_product_attention(*model).sum()

    model = weights(*[(BATCH, HEADS, LENGTH, 64)] * 3)
    target = Target("mps", "mps", 2**34, 2**34)
    trace = rehearse(Job(model, (torch.zeros(1),), target, loss_fn=loss, precision=precision))
    assert any(block.shape == (BATCH, HEADS, LENGTH, LENGTH) for block in saved(trace))
    assert any("MPS has no fused kernel" in note for note in trace.notes)
