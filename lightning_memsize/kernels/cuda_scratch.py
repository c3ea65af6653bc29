"""Memory that CUDA kernels and their libraries take besides their outputs."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_memsize.kernels.rules import OpCall, ScratchStep, Workspace, scratch
from lightning_memsize.units import KIB, MIB


@scratch("cuda", "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
def matmul(call: OpCall) -> Iterator[ScratchStep]:
    """aten/src/ATen/cuda/CublasHandlePool.cpp."""
    yield Workspace("cuBLAS", 32 * MIB if call.card.capability[0] == 9 else 8 * MIB + 128 * KIB)
