"""CUDA's autocast, applied to CPU tensors. CPU autocast has other lists, so it will not do.

The lists and the cache follow aten/src/ATen/autocast_mode.h and autocast_mode.cpp (torch 2.6 to 2.14).
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import Op, aten_op, has_kernel, parameters_of
from lightning_memsize._compat.torch_tensors import is_view
from lightning_memsize.rehearsal.kernels.registry import Kernel

# Ops whose inputs are cast to the autocast dtype (`lower_precision_fp`).
LOWER_PRECISION = """
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr matmul
    einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
    scaled_dot_product_attention
"""
# Ops whose inputs are cast to fp32 (`fp32`).
FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits
    dist pdist cdist renorm logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa linalg_matrix_sqrth
"""
# Ops that are passed `dtype=torch.float32` (`fp32_set_opt_dtype` and `fp32_append_dtype`).
FLOAT32_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList norm.Scalar norm.ScalarOpt_dim prod.dim_Dimname softmax.Dimname
    log_softmax.Dimname cumprod.dimname cumsum.dimname sum.dim_DimnameList norm.names_ScalarOpt_dim
"""
# Ops whose inputs are cast to the widest dtype among them (`promote`).
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

# The first release of torch in which an op is on its list, for those that joined within the supported releases.
_FIRST_RELEASE = {"rms_norm": (2, 12)}


class CudaAutocast:
    """Casts the arguments of ops as `torch.autocast("cuda")` would, for tensors that are only said to be on a GPU.

    `kernels()` gives a kernel for each op on the four lists, for `device_rules` to install. A kernel does nothing
    unless CUDA's autocast is switched on. If it is, the kernel casts by the policy of the op's list, and runs the op
    with autocast off.

    As in torch, the cast of a trainable weight is cached. For example, `x @ w @ w` under bf16 autocast makes one bf16
    copy of the parameter `w`. The cache holds that copy until `clear_cache()`, which the rehearsal calls when torch
    would: at the end of the outermost autocast context.
    """

    def __init__(self, torch_version: tuple[int, int], on_gpu: Callable[[torch.Tensor], bool]) -> None:
        self._torch_version = torch_version
        self._on_gpu = on_gpu
        # A weight and its cast, by the weight's id. Holding the weight keeps another tensor from getting that id.
        self._cache: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def clear_cache(self) -> None:
        """Let go of the cached casts of weights."""
        self._cache.clear()

    def kernels(self) -> dict[Op, Kernel]:
        """Return a kernel for each op that CUDA's autocast handles in both the installed and the target's release."""
        policies: tuple[tuple[str, Kernel], ...] = (
            (LOWER_PRECISION, self._lower_precision),
            (FLOAT32, self._float32),
            (FLOAT32_RESULT, self._float32_result),
            (WIDEST, self._widest),
        )
        kernels: dict[Op, Kernel] = {}
        for names, policy in policies:
            for name in names.split():
                if name in _FIRST_RELEASE and self._torch_version < _FIRST_RELEASE[name]:
                    continue
                op = aten_op(name)
                if op is not None and has_kernel(op, "AutocastCUDA"):
                    kernels[op] = functools.partial(_when_enabled, policy, op)
        return kernels

    def _lower_precision(self, op: Op, proceed: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call_as(torch.get_autocast_dtype("cuda"), proceed, args, kwargs)

    def _float32(self, op: Op, proceed: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call_as(torch.float32, proceed, args, kwargs)

    def _widest(self, op: Op, proceed: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_float32 = any(self._is_eligible(value) and value.dtype is torch.float32 for value in args)
        dtype = torch.float32 if has_float32 else torch.get_autocast_dtype("cuda")
        return self._call_as(dtype, proceed, args, kwargs)

    def _float32_result(self, op: Op, proceed: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Ask the op for an fp32 result, unless the caller has asked for a dtype."""
        if not self._is_eligible(args[0]):
            return proceed(*args, **kwargs)
        if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            return proceed(*args, **kwargs)
        parameters = parameters_of(op)
        if "dtype" in parameters:
            return proceed(*args, **{**kwargs, "dtype": torch.float32})
        # `norm` takes a dtype only in other overloads, which have no defaults.
        remaining_defaults = list(parameters.values())[len(args) :]
        return op.overloadpacket(*args, *remaining_defaults, **kwargs, dtype=torch.float32)

    def _call_as(self, dtype: torch.dtype, proceed: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the op with its positional arguments cast to `dtype`."""
        # GCC evaluates a call's arguments from right to left, which fixes the order of the allocations.
        cast_args = [self._cast(value, dtype) for value in reversed(args)]
        return proceed(*reversed(cast_args), **kwargs)

    def _is_eligible(self, value: Any) -> bool:
        """Return whether autocast casts this value: a floating-point tensor on the GPU that is not in fp64."""
        return (
            isinstance(value, torch.Tensor)
            and value.is_floating_point()
            and value.dtype is not torch.float64
            and self._on_gpu(value)
        )

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        """Cast an eligible tensor, or each one in a list, through the cache if it is a weight (`cached_cast`)."""
        if isinstance(value, list | tuple):
            return [self._cast(item, dtype) for item in value]
        if not self._is_eligible(value) or value.dtype is dtype:
            return value

        is_weight = value.dtype is torch.float32 and value.requires_grad and value.is_leaf and not is_view(value)
        cache_is_on = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (is_weight and cache_is_on and dtype is torch.get_autocast_dtype("cuda")):
            return value.to(dtype)
        if id(value) not in self._cache:
            with torch.enable_grad():  # A cast made under no_grad also serves the pass that trains.
                self._cache[id(value)] = (value, value.to(dtype))
        _, cast = self._cache[id(value)]
        return cast


@contextlib.contextmanager
def autocast_off() -> Iterator[None]:
    """Switch CUDA's autocast off for a block. Unlike `torch.autocast(enabled=False)`, this never empties the cache."""
    was_enabled = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", False)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", was_enabled)


def _when_enabled(policy: Kernel, op: Op, proceed: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Run the op through its policy if CUDA's autocast is on, and as it is otherwise."""
    if not torch.is_autocast_enabled("cuda"):
        return proceed(*args, **kwargs)
    with autocast_off():  # As in torch, ops called by an autocast op are not cast again.
        return policy(op, proceed, args, kwargs)
