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

LOWER_PRECISION = """
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr matmul
    einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
    scaled_dot_product_attention
"""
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
FLOAT32_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList norm.Scalar norm.ScalarOpt_dim prod.dim_Dimname softmax.Dimname
    log_softmax.Dimname cumprod.dimname cumsum.dimname sum.dim_DimnameList norm.names_ScalarOpt_dim
"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

# Ops that joined the lists within the supported releases.
_SINCE = {"rms_norm": (2, 12)}

Kernel = Callable[..., Any]


class CudaAutocast:
    def __init__(self, torch_version: tuple[int, int], on_gpu: Callable[[torch.Tensor], bool]) -> None:
        self._torch_version = torch_version
        self._on_gpu = on_gpu
        self._cache: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def clear_cache(self) -> None:
        self._cache.clear()

    def kernels(self) -> dict[Op, Kernel]:
        policies: tuple[tuple[str, Kernel], ...] = (
            (LOWER_PRECISION, self._lower_precision),
            (FLOAT32, self._float32),
            (FLOAT32_RESULT, self._float32_result),
            (WIDEST, self._widest),
        )
        kernels: dict[Op, Kernel] = {}
        for names, policy in policies:
            for name in names.split():
                op = aten_op(name)
                if op and has_kernel(op, "AutocastCUDA") and self._torch_version >= _SINCE.get(name, (0, 0)):
                    kernels[op] = functools.partial(_when_enabled, functools.partial(policy, op))
        return kernels

    def _eligible(self, value: Any) -> bool:
        return (
            isinstance(value, torch.Tensor)
            and value.is_floating_point()
            and value.dtype is not torch.float64
            and self._on_gpu(value)
        )

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, list | tuple):
            return [self._cast(item, dtype) for item in value]
        if not self._eligible(value) or value.dtype is dtype:
            return value
        is_weight = value.dtype is torch.float32 and value.requires_grad and value.is_leaf and not is_view(value)
        caches = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (is_weight and caches and dtype is torch.get_autocast_dtype("cuda")):
            return value.to(dtype)
        if id(value) not in self._cache:
            with torch.enable_grad():  # A cast made under no_grad also serves the pass that trains.
                self._cache[id(value)] = (value, value.to(dtype))
        return self._cache[id(value)][1]

    def _call_as(self, dtype: torch.dtype, proceed: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # GCC evaluates a call's arguments from right to left, which fixes the order of the allocations.
        cast = [self._cast(value, dtype) for value in reversed(args)]
        return proceed(*reversed(cast), **kwargs)

    def _lower_precision(self, op: Op, proceed: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call_as(torch.get_autocast_dtype("cuda"), proceed, args, kwargs)

    def _float32(self, op: Op, proceed: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call_as(torch.float32, proceed, args, kwargs)

    def _widest(self, op: Op, proceed: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wide = any(self._eligible(value) and value.dtype is torch.float32 for value in args)
        return self._call_as(torch.float32 if wide else torch.get_autocast_dtype("cuda"), proceed, args, kwargs)

    def _float32_result(self, op: Op, proceed: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._eligible(args[0]) or any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            return proceed(*args, **kwargs)
        if "dtype" in parameters_of(op):
            return proceed(*args, **{**kwargs, "dtype": torch.float32})
        # `norm` takes a dtype only in other overloads, which have no defaults.
        defaults = [*parameters_of(op).values()][len(args) :]
        return op.overloadpacket(*args, *defaults, **kwargs, dtype=torch.float32)


@contextlib.contextmanager
def autocast_off() -> Iterator[None]:
    """Unlike `torch.autocast(enabled=False)`, this never empties the cache."""
    enabled = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", False)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", enabled)


def _when_enabled(policy: Kernel, proceed: Kernel, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_autocast_enabled("cuda"):
        return proceed(*args, **kwargs)
    with autocast_off():  # As in torch, ops called by an autocast op are not cast again.
        return policy(proceed, args, kwargs)
