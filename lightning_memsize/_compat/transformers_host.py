"""Private transformers names for the accelerator that it found on this machine, and for the end of a beam search."""

import sys
from collections.abc import Iterator

BEAMS_GO_ON = "_beam_search_has_unfinished_sequences"
"""The method that ends a beam search by its scores, which no stopping criterion can overrule."""

_MODULES_WITH_FLAGS = ("transformers.integrations.sdpa_attention", "transformers.masking_utils")
_FLAGS = ("_is_torch_mps_available", "_is_torch_xpu_available", "_is_torch_npu_available")


def accelerator_flags() -> Iterator[tuple[object, str]]:
    """Yield each flag by which transformers has noted an MPS, XPU or NPU device here, as (owner, attribute).

    The flags are set on import, and choose attention's path whatever device the tensors are on.
    """
    for module_name in _MODULES_WITH_FLAGS:
        module = sys.modules.get(module_name)
        for flag in _FLAGS:
            if getattr(module, flag, False):
                yield module, flag
