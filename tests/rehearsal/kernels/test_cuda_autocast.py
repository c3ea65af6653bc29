"""The imitation of CUDA's autocast, against torch's header, its dispatcher and its results on fake tensors."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from lightning_memsize.rehearsal.kernels.cuda import autocast
from tests.rehearsal.kernels.cuda_traces import INSTALLED_VERSION, made_by, saved, trace_of, weights
from tests.witness import Witness

# These ops are registered one by one in autocast_mode.cpp, or only by some releases.
OUTSIDE_THE_HEADER = {"cudnn_convolution", "cudnn_convolution_transpose", "linalg_matrix_sqrth"}


def header_list(macro):
    """Return the names of the ops that one of the macros in torch's header lists."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?[^\\])\n", header, re.DOTALL)[1]
    # One macro gives its names as strings, and the others as `_(name, overload)`.
    if quoted_names := re.findall(r'"([\w.]+)"', body):
        return set(quoted_names)
    entries = re.findall(r"_\(([\w, ]+)\)", body)
    return {entry.replace(", ", ".") for entry in entries}


@pytest.mark.parametrize(
    ("ours", "macros"),
    [
        (autocast.LOWER_PRECISION, ["LOWER_PRECISION_FP"]),
        (autocast.FLOAT32, ["FP32"]),
        (autocast.FLOAT32_RESULT, ["FP32_SET_OPT_DTYPE", "DIFFERENT_REDISPATCH_SIGNATURE"]),
        (autocast.WIDEST, ["PROMOTE"]),
    ],
    ids=["lower", "fp32", "fp32 result", "widest"],
)
def test_each_list_is_the_one_in_torchs_header(ours, macros):
    theirs = set().union(*map(header_list, macros))
    applied = {op.name().removeprefix("aten::") for op in autocast.CudaAutocast(INSTALLED_VERSION, bool).kernels()}
    assert (set(ours.split()) & applied) - OUTSIDE_THE_HEADER == theirs - OUTSIDE_THE_HEADER


def test_every_op_with_a_cuda_autocast_kernel_is_covered():
    registered = set(torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))
    ours = {op.name() for op in autocast.CudaAutocast(INSTALLED_VERSION, bool).kernels()}
    # The first refuses to run under autocast, and the second is cast by its own rule.
    others = {"aten::binary_cross_entropy", "aten::_cudnn_rnn"}
    assert {name for name in registered if name.startswith("aten::")} - others == ours


def results(x, w):
    """Return the results of ops from every list and from none, on a 16-bit `x` and an fp32 `w`."""
    image = x.view(1, 1, 8, 8)
    labels = x.new_zeros(8, dtype=torch.long)
    return [
        *(x @ w, F.linear(w, w, w.select(0, 0)), torch.einsum("ij,jk->ik", w, w), F.conv2d(image, w.view(1, 1, 8, 8))),
        *(x.exp(), x**2, x.rsqrt(), F.softplus(x), F.layer_norm(x, (8,)), F.group_norm(image, 1), F.mse_loss(x, x)),
        *(x.softmax(-1), x.log_softmax(-1), x.sum(), x.sum(0), x.cumsum(0), x.norm(), x.prod(), x.sum(dtype=x.dtype)),
        *(torch.addcmul(x, x, x), torch.addcmul(x, x, w), torch.atan2(w, x), F.interpolate(image, scale_factor=2)),
        *(x.mean(), x.tanh(), F.gelu(x), x + w, torch.cat([x, x]), x.double() @ w.double(), labels.sum()),
        *(F.cross_entropy(x, labels), F.avg_pool3d(image.unsqueeze(0), 1), F.pad(image, (1, 1, 1, 1), "reflect")),
    ]


@pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA build of torch")
@pytest.mark.parametrize(("precision", "dtype"), [("16-mixed", torch.float16), ("bf16-mixed", torch.bfloat16)])
def test_result_dtypes_are_those_of_torchs_own_cuda_autocast(precision, dtype):
    previous_dtype = torch.get_autocast_dtype("cuda")
    # To choose a convolution, older releases ask cuDNN, which asks the driver.
    with FakeTensorMode(), torch.backends.cudnn.flags(enabled=False):
        x = torch.empty(8, 8, dtype=dtype, device="cuda")
        w = torch.empty(8, 8, device="cuda")
        # Not `torch.autocast`, which turns itself off without a GPU.
        torch.set_autocast_dtype("cuda", dtype)
        torch.set_autocast_enabled("cuda", True)
        try:
            theirs = [result.dtype for result in results(x, w)]
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", previous_dtype)
    ours = Witness()

    def loss(model):
        ours[:] = [result.dtype for result in results(model[0].to(dtype), model[0])]
        return model[0]

    trace_of(weights((8, 8)), loss, precision=precision, version=INSTALLED_VERSION)
    assert ours == theirs


@pytest.mark.parametrize(("cache", "frozen", "casts"), [(True, False, 1), (False, False, 3), (True, True, 3)])
def test_only_trainable_weights_are_cast_once(cache, frozen, casts):
    def loss(model):
        with torch.autocast("cuda", cache_enabled=cache):
            return model[0].half() @ model[1] @ model[1] @ model[1]

    model = weights((2, 32), (32, 32))
    model[1].requires_grad_(not frozen)
    assert [block.shape for block in saved(trace_of(model, loss))].count((32, 32)) == casts


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_pass_without_gradients_does_not_spoil_the_cache(context):
    def loss(model):
        with torch.autocast("cuda"):
            with context():
                model[0] @ model[1]
            return model[0] @ model[1]

    assert (32, 32) in [block.shape for block in saved(trace_of(weights((2, 32), (32, 32)), loss))]


def test_the_cache_ends_with_the_outermost_context():
    def loss(model):
        x = model[0].half()
        for _ in range(2):
            with torch.autocast("cuda"):
                with torch.autocast("cuda"):
                    x = x @ model[1]
                x = x @ model[1]
        return x

    assert [block.shape for block in saved(trace_of(weights((2, 32), (32, 32)), loss))].count((32, 32)) == 2


@pytest.mark.parametrize(("dtype", "copies"), [(torch.float16, False), (torch.bfloat16, True)])
def test_softmax_casts_on_the_fly_only_from_fp16(dtype, copies):
    trace = trace_of(weights((64, 64), dtype=dtype), lambda model: model[0].softmax(-1, dtype=torch.float32))
    assert (64 * 64 * 4 in made_by(trace, "_to_copy")) == copies
