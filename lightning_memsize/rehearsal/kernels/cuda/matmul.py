"""cuBLAS and cuBLASLt: their workspaces, and the operands that must be copied for them.

Follows aten/src/ATen/cuda/CublasHandlePool.cpp and native/cuda/Blas.cpp (torch 2.6 to 2.16).
"""

import os
import re
from collections.abc import Iterator

import torch

from lightning_memsize.rehearsal.kernels.cuda.platform import is_rocm
from lightning_memsize.rehearsal.kernels.layouts import blas_can_read
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, Workspace, outputs, scratch
from lightning_memsize.units import KIB, MIB

# The names of the matmul ops' operands, in order: any tensor that is added to the product, and then its two factors.
_OPERANDS = ("self", "mat1", "mat2", "batch1", "batch2")


@scratch("cuda", "mm", "addmm", "addmm_", "_addmm_activation", "bmm", "baddbmm", "baddbmm_", "addbmm", "_grouped_mm")
def matmul(call: OpCall) -> Iterator[ScratchStep]:
    """A factor that BLAS cannot read is copied, and the library takes its workspaces."""
    operands = [call[name] for name in _OPERANDS if name in call.arguments]
    left, right = operands[-2:]
    for matrix in (right, left):
        if not blas_can_read(matrix):
            yield Temporary(matrix.nbytes)
    # A bias vector is fused into the product, which only cuBLASLt can do. ROCm prefers that library for every product.
    adds_vector = len(operands) == 3 and operands[0].dim() == 1
    fuses_bias = adds_vector and right.dim() == 2 and min(right.shape) > 1
    yield from blas_workspaces(call, uses_lt=fuses_bias or is_rocm(call))


@scratch("cuda", "mv", "addmv", "dot", "vdot", "linalg_solve_triangular", "triangular_solve", "linalg_lu_solve")
def other_routines(call: OpCall) -> Iterator[ScratchStep]:
    """These ops call cuBLAS, and need only its workspace."""
    return blas_workspaces(call, uses_lt=False)


@scratch("cuda", "_scaled_mm", "_scaled_mm_v2", "_int_mm")
def low_precision_matmul(call: OpCall) -> Iterator[ScratchStep]:
    """Products in fp8 and int8 go to cuBLASLt."""
    return blas_workspaces(call, uses_lt=True)


@outputs("cuda", "_weight_int4pack_mm")
def int4_matmul(call: OpCall) -> torch.Tensor:
    """The op's meta kernel needs fake tensors. The weight is packed in tiles of eight rows."""
    return call["self"].new_empty(len(call["self"]), len(call["mat2"]) * 8)


def blas_workspaces(call: OpCall, *, uses_lt: bool) -> Iterator[ScratchStep]:
    """Yield the workspaces for one call of cuBLAS, or of cuBLASLt if `uses_lt`.

    torch keeps cuBLAS's workspace. It takes cuBLASLt's for each call before 2.8, keeps it from then on
    (pytorch/pytorch#151163), and from 2.13 lets the two libraries share one. From 2.15 it takes both for each call
    (pytorch/pytorch#194311). ROCm is still taken to keep them, which errs high.
    """
    if not _keeps_workspaces(call):
        size_bytes = _cublaslt_workspace_bytes(call) if uses_lt else _cublas_workspace_bytes(call)
        yield Temporary(size_bytes)
        return
    if uses_lt:
        if call.target.torch_version < (2, 8):
            yield Temporary(_cublaslt_workspace_bytes(call))
        elif not _shares_workspace(call):
            yield Workspace("cuBLASLt", _unshared_workspace_bytes(call))
    yield Workspace("cuBLAS", _cublas_workspace_bytes(call))


def _keeps_workspaces(call: OpCall) -> bool:
    if call.target.torch_version < (2, 15) or is_rocm(call):
        return True
    return _setting(call, "TORCH_CUBLAS_WORKSPACE_CACHE") == "1"


def _shares_workspace(call: OpCall) -> bool:
    """Return whether cuBLASLt uses cuBLAS's workspace."""
    if is_rocm(call):
        return False
    setting = os.environ.get("TORCH_CUBLASLT_UNIFIED_WORKSPACE")
    if setting in ("0", "1"):
        return setting == "1"
    return call.target.torch_version >= (2, 13)


def _unshared_workspace_bytes(call: OpCall) -> int:
    """Return the size of the workspace that torch keeps for cuBLASLt alone.

    By default torch 2.11 already limits it to the size of cuBLAS's, although the two do not share one yet.
    """
    size_bytes = _cublaslt_workspace_bytes(call)
    is_default = "TORCH_CUBLASLT_UNIFIED_WORKSPACE" not in os.environ
    if is_default and call.target.torch_version >= (2, 11) and not is_rocm(call):
        return min(size_bytes, _cublas_workspace_bytes(call))
    return size_bytes


def _cublas_workspace_bytes(call: OpCall) -> int:
    # The setting is a list of ":KiB:count". Trainer(deterministic=True) sets it.
    config = _setting(call, "CUBLAS_WORKSPACE_CONFIG", "HIPBLAS_WORKSPACE_CONFIG", "ROCBLAS_WORKSPACE_CONFIG")
    if pools := re.findall(r":(\d+):(\d+)", config):
        return sum(int(size_kib) * KIB * int(count) for size_kib, count in pools)
    if is_rocm(call):
        is_mi300_or_mi350 = call.gpu.capability in ((9, 4), (9, 5))
        return 128 * MIB if is_mi300_or_mi350 else 32 * MIB
    major = call.gpu.capability[0]
    is_hopper = major == 9
    is_blackwell = major in (10, 12)
    # Blackwell has had Hopper's size since pytorch/pytorch#175344.
    if is_hopper or (is_blackwell and call.target.torch_version >= (2, 12)):
        return 32 * MIB
    return 8 * MIB + 128 * KIB


def _cublaslt_workspace_bytes(call: OpCall) -> int:
    size_kib = _setting(call, "CUBLASLT_WORKSPACE_SIZE", "HIPBLASLT_WORKSPACE_SIZE")
    if size_kib.isdecimal():
        return int(size_kib) * KIB
    return 76 * MIB if is_rocm(call) else MIB


def _setting(call: OpCall, variable: str, *rocm_variables: str) -> str:
    """Return the text of the first of these environment variables that is set. Only ROCm reads `rocm_variables`."""
    variables = [variable]
    if is_rocm(call):
        variables += rocm_variables
    for name in variables:
        if name in os.environ:
            return os.environ[name].strip()
    return ""
