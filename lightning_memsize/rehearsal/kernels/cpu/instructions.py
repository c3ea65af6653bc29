"""The vector instructions that oneDNN uses on this machine, which decide how it pads and copies tensors."""

import os
import platform

from lightning_memsize._compat.torch_cpu import has_avx512, has_avx512_bf16
from lightning_memsize.rehearsal.kernels.registry import OpCall

CACHE_LINE_BYTES = 64
# The number of floats in one vector register.
AVX512_LANES = 16
AVX2_LANES = 8


def _max_isa() -> str:
    """Return oneDNN's own setting for hiding instructions, or "" if it is unset (src/cpu/x64/cpu_isa_traits.cpp)."""
    setting = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return setting.upper()


def uses_avx512() -> bool:
    """Return whether the processor has AVX-512, and oneDNN is allowed to use it."""
    max_isa = _max_isa()
    is_hidden = max_isa == "AVX" or max_isa.startswith(("SSE", "AVX2"))
    return has_avx512() and not is_hidden


def lanes() -> int:
    """Return the number of floats in one of the vector registers that oneDNN uses."""
    return AVX512_LANES if uses_avx512() else AVX2_LANES


def multiplies_bf16() -> bool:
    """Return whether oneDNN multiplies bf16 natively. The first AVX-512 processors emulate that, with other kernels."""
    is_hidden = _max_isa() in ("AVX512_CORE", "AVX512_CORE_VNNI")
    return uses_avx512() and has_avx512_bf16() and not is_hidden


def note_other_processors(call: OpCall) -> None:
    """Add a note to the report if this is not an x86 machine, since the rules follow oneDNN's x86 kernels."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        call.note("The scratch memory of CPU convolutions and LSTMs is counted as on x86, and may differ here.")
