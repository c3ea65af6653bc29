"""cuBLAS and cuBLASLt: their workspaces, and the operands that must be copied for them.

Follows aten/src/ATen/cuda/CublasHandlePool.cpp and native/cuda/Blas.cpp (torch 2.6 to 2.16).
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from lightning_memsize.rehearsal.kernels.cuda.platform import is_rocm
from lightning_memsize.rehearsal.kernels.layouts import blas_can_read
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, Workspace, outputs, scratch
from lightning_memsize.units import KIB, MIB

_OPERANDS = ("self", "mat1", "mat2", "batch1", "batch2")


def _setting(call: OpCall, name: str, *on_rocm: str) -> str:
    names = (name, *on_rocm) if is_rocm(call) else (name,)
    return next((os.environ[name].strip() for name in names if name in os.environ), "")


def _workspace_bytes(call: OpCall) -> int:
    # Trainer(deterministic=True) sets this variable.
    config = _setting(call, "CUBLAS_WORKSPACE_CONFIG", "HIPBLAS_WORKSPACE_CONFIG", "ROCBLAS_WORKSPACE_CONFIG")
    if pools := re.findall(r":(\d+):(\d+)", config):
        return sum(int(size) * KIB * int(count) for size, count in pools)
    if is_rocm(call):
        return 128 * MIB if call.gpu.capability in ((9, 4), (9, 5)) else 32 * MIB
    # Blackwell since pytorch/pytorch#175344.
    roomy = (9, 10, 12) if call.target.torch_version >= (2, 12) else (9,)
    return 32 * MIB if call.gpu.capability[0] in roomy else 8 * MIB + 128 * KIB


def _workspaces(call: OpCall, *, lt: bool) -> Iterator[ScratchStep]:
    """cuBLASLt's was taken for each call at first, kept since pytorch/pytorch#151163, and is shared in torch 2.13.

    Since #194311 both are taken for each call. ROCm is still taken to keep them, which errs high.
    """
    size, version = _setting(call, "CUBLASLT_WORKSPACE_SIZE", "HIPBLASLT_WORKSPACE_SIZE"), call.target.torch_version
    lt_bytes = int(size) * KIB if size.isdecimal() else 76 * MIB if is_rocm(call) else MIB
    if version >= (2, 15) and _setting(call, "TORCH_CUBLAS_WORKSPACE_CACHE") != "1" and not is_rocm(call):
        yield Temporary(lt_bytes if lt else _workspace_bytes(call))
        return
    shared = {"0": False, "1": True}.get(os.environ.get("TORCH_CUBLASLT_UNIFIED_WORKSPACE", ""), version >= (2, 13))
    if lt and version < (2, 8):
        yield Temporary(lt_bytes)
    elif lt and (not shared or is_rocm(call)):
        yield Workspace("cuBLASLt", lt_bytes)
    yield Workspace("cuBLAS", _workspace_bytes(call))


@scratch("cuda", "mm", "addmm", "addmm_", "_addmm_activation", "bmm", "baddbmm", "baddbmm_", "addbmm", "_grouped_mm")
def matmul(call: OpCall) -> Iterator[ScratchStep]:
    *addend, left, right = (call[name] for name in _OPERANDS if name in call.arguments)
    yield from (Temporary(matrix.nbytes) for matrix in (right, left) if not blas_can_read(matrix))
    # A bias vector is fused into the product, which only cuBLASLt can do. ROCm prefers it for every product.
    has_bias = bool(addend) and addend[0].dim() == 1 and right.dim() == 2 and min(right.shape) > 1
    yield from _workspaces(call, lt=has_bias or is_rocm(call))


@scratch("cuda", "mv", "addmv", "dot", "vdot", "linalg_solve_triangular", "triangular_solve", "linalg_lu_solve")
def other_routines(call: OpCall) -> Iterator[ScratchStep]:
    return _workspaces(call, lt=False)


@scratch("cuda", "_scaled_mm", "_scaled_mm_v2", "_int_mm")
def narrow_products(call: OpCall) -> Iterator[ScratchStep]:
    return _workspaces(call, lt=True)


@outputs("cuda", "_weight_int4pack_mm")
def packed_product(call: OpCall) -> Any:
    """Its meta kernel needs fake tensors. The weight is packed in tiles of eight rows."""
    return call["self"].new_empty(len(call["self"]), len(call["mat2"]) * 8)
