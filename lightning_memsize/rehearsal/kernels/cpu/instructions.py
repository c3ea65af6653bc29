"""The vector instructions that oneDNN uses on this machine, which decide how it pads and copies tensors."""

import os
import platform

from lightning_memsize._compat.torch_cpu import has_avx512, has_avx512_bf16
from lightning_memsize.rehearsal.kernels.registry import OpCall


def _ceiling() -> str:
    """oneDNN's own switch for hiding instructions (src/cpu/x64/cpu_isa_traits.cpp)."""
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "").upper()


def lanes() -> int:
    """Floats in one vector register."""
    ceiling = _ceiling()
    return 16 if has_avx512() and ceiling != "AVX" and not ceiling.startswith(("SSE", "AVX2")) else 8


def multiplies_bf16() -> bool:
    """Natively. The first AVX-512 processors emulate it, with other kernels."""
    return lanes() == 16 and has_avx512_bf16() and _ceiling() not in ("AVX512_CORE", "AVX512_CORE_VNNI")


def note_other_processors(call: OpCall) -> None:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        call.note("The scratch memory of CPU convolutions and LSTMs is counted as on x86, and may differ here.")
