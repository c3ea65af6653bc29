"""Private transformers names for the accelerator that it found on this machine, and for the end of a beam search."""

import sys
from collections.abc import Iterator

_MODULES = ("transformers.integrations.sdpa_attention", "transformers.masking_utils")
_FLAGS = ("_is_torch_mps_available", "_is_torch_xpu_available", "_is_torch_npu_available")
BEAMS_GO_ON = "_beam_search_has_unfinished_sequences"
"""The method that ends a beam search by its scores, which no stopping criterion can overrule."""


def accelerator_flags() -> Iterator[tuple[object, str]]:
    """Each flag that is set, as (owner, attribute). They choose attention's path whatever the tensors' device."""
    for module in map(sys.modules.get, _MODULES):
        yield from ((module, flag) for flag in _FLAGS if getattr(module, flag, False))
