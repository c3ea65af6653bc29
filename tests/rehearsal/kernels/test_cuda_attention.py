"""The expected backends and sizes are read from torch's source. None of this has run on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_memsize import GPU
from lightning_memsize.records.job import Job
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import Alloc
from lightning_memsize.rehearsal.rehearse import rehearse
from tests.rehearsal.kernels.cuda_traces import saved, temporaries, trace_of, weights

BATCH, HEADS, LENGTH = 2, 4, 200
NEEDS_2_14 = pytest.mark.skipif(torch.__version__ < "2.14", reason="older meta kernels do not know this case")


def attend(gpu="A100-80GB", version=(2, 13), dtype=torch.bfloat16, width=64, shared=HEADS, mask=False, **options):
    def loss(model):
        keep = model[0].new_ones(BATCH, 1, LENGTH, LENGTH, dtype=torch.bool) if mask else None
        parts = (part.transpose(1, 2) for part in model)
        return F.scaled_dot_product_attention(*parts, keep, enable_gqa=shared != HEADS, **options)

    shapes = [(BATCH, LENGTH, heads, width) for heads in (HEADS, shared, shared)]
    return trace_of(weights(*shapes, dtype=dtype), loss, gpu=gpu, version=version)


def backend_of(trace):
    names = {event.block.name for event in trace.events if isinstance(event, Alloc)}
    fused = [name for name in ("flash", "efficient", "cudnn") if f"_scaled_dot_product_{name}_attention" in names]
    return fused[0] if fused else "math"


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("flash", {}),
        ("flash", {"shared": 2, "is_causal": True, "dropout_p": 0.1}),
        ("flash", {"width": 20}),
        ("flash", {"width": 208}),
        ("efficient", {"width": 208, "gpu": "RTX 4090"}),
        ("efficient", {"width": 320}),
        ("efficient", {"mask": True}),
        ("efficient", {"dtype": torch.float32}),
        ("efficient", {"gpu": "T4", "dtype": torch.float16}),
        pytest.param("efficient", {"shared": 2, "mask": True, "version": (2, 14)}, marks=NEEDS_2_14),
        ("cudnn", {"gpu": "H100", "mask": True, "shared": 2}),
        ("cudnn", {"gpu": "B200"}),
        ("cudnn", {"gpu": "H100", "width": 192, "version": (2, 11)}),
        ("flash", {"gpu": "B200", "width": 192, "version": (2, 11)}),
        ("flash", {"gpu": "H100", "version": (2, 8)}),
        ("flash", {"gpu": "H100", "version": (2, 14), "dropout_p": 0.1}),
        ("flash", {"gpu": "RTX 5090"}),
        ("math", {"gpu": "T4"}),
        ("math", {"dtype": torch.float64}),
        ("math", {"shared": 2, "mask": True}),
        ("math", {"shared": 2, "dtype": torch.float32}),
        ("math", {"width": 20, "mask": True}),
    ],
    ids=str,
)
def test_the_backend_and_whether_it_keeps_a_square(backend, options):
    trace = attend(**options)
    assert backend_of(trace) == backend
    quadratic = any(block.shape == (BATCH, HEADS, LENGTH, LENGTH) for block in saved(trace))
    assert quadratic == any("quadratic" in note for note in trace.notes) == (backend == "math")


def test_three_dimensional_inputs_fall_back_and_say_why():
    model = weights((4, 32, 64), dtype=torch.float16)
    trace = trace_of(model, lambda model: F.scaled_dot_product_attention(model[0], model[0], model[0]))
    assert any("not 4-D" in note for note in trace.notes)


@pytest.mark.parametrize(("version", "backend"), [((2, 13), "math"), pytest.param((2, 14), "flash", marks=NEEDS_2_14)])
def test_one_key_head_is_broadcast_by_the_fused_kernels_from_2_14(version, backend):
    model = weights((2, 4, 32, 64), (2, 1, 32, 64), dtype=torch.float16)
    trace = trace_of(model, lambda model: F.scaled_dot_product_attention(model[0], model[1], model[1]), version=version)
    assert backend_of(trace) == backend


@pytest.mark.parametrize(("first", "backend"), [(SDPBackend.MATH, "math"), (SDPBackend.CUDNN_ATTENTION, "cudnn")])
def test_the_users_priority_is_followed(first, backend):
    with sdpa_kernel([first, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert backend_of(attend()) == backend


@pytest.mark.parametrize(("cuda", "backend"), [("12.8", "math"), (None, "flash")])
def test_a_cuda_build_without_flash_attention_is_believed_and_a_cpu_build_is_not(cuda, backend, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    trace = attend(gpu="RTX 4060", shared=2)
    assert backend_of(trace) == backend
    assert any("this build of torch lacks" in note for note in trace.notes) == (backend == "math")


MI300X = GPU("AMD Instinct MI300X", "192GiB", "9.4")


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("flash", {}),
        ("efficient", {"mask": True}),
        ("math", {"mask": True, "shared": 2, "version": (2, 14)}),
        ("math", {"gpu": GPU("Radeon RX 6800", "16GiB", "10.3")}),
    ],
    ids=str,
)
def test_rocm_has_no_cudnn_and_no_grouped_queries_with_a_mask(backend, options):
    assert backend_of(attend(**{"gpu": MI300X, **options})) == backend


@pytest.mark.parametrize(("gpu", "mib"), [(MI300X, 128), (GPU("AMD Instinct MI250", "64GiB", "9.0"), 32)])
def test_rocm_has_its_own_workspaces(gpu, mib, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    trace = trace_of(weights((8, 8)), lambda model: model[0] @ model[0], gpu=gpu)
    blocks = [event.block for event in trace.events if isinstance(event, Alloc)]
    assert [block.size_bytes >> 20 for block in blocks if block.category == "workspace"] == [76, mib] * 2


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_mps_keeps_a_square(precision):
    def loss(model, batch):
        return F.scaled_dot_product_attention(*model).sum()

    model, target = weights(*[(BATCH, HEADS, LENGTH, 64)] * 3), Target("mps", "mps", 2**34, 2**34)
    trace = rehearse(Job(model, (torch.zeros(1),), target, loss_fn=loss, precision=precision))
    assert any(block.shape == (BATCH, HEADS, LENGTH, LENGTH) for block in saved(trace))
    assert any("MPS has no fused kernel" in note for note in trace.notes)


@pytest.mark.parametrize(
    ("choice", "backend"),
    [(SDPBackend.MATH, "math"), (SDPBackend.EFFICIENT_ATTENTION, "efficient"), (SDPBackend.CUDNN_ATTENTION, "cudnn")],
)
def test_the_users_choice_of_kernel_is_followed(choice, backend):
    with sdpa_kernel(choice):
        assert backend_of(attend()) == backend


def test_a_boolean_mask_is_kept_in_the_dtype_of_the_queries():
    masks = [block for block in saved(attend(mask=True)) if block.shape == (BATCH, 1, LENGTH, LENGTH)]
    assert [block.dtype for block in masks] == ["bfloat16"]


def test_flash_backward_adds_gradients_up_in_fp32_and_for_every_head():
    full, rows = BATCH * HEADS * LENGTH * 64 * 2, BATCH * HEADS * 256
    sizes = temporaries(attend(shared=2), "_scaled_dot_product_flash_attention_backward")
    assert sizes == [full, rows * 4, rows * 64 * 4, full, full]


def test_efficient_backward_in_fp32_multiplies_gradient_and_output():
    full, rows = BATCH * HEADS * LENGTH * 64 * 4, BATCH * HEADS * LENGTH
    sizes = temporaries(attend(dtype=torch.float32), "_scaled_dot_product_efficient_attention_backward")
    assert sizes == [full, full, rows * 4, BATCH * HEADS * 4 * 16_400]
