"""The state of bitsandbytes' paged optimizers, which is unified memory and no part of torch's allocator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import ignore, patch
from lightning_memsize.rehearsal.tracing.context import TraceContext


@contextmanager
def keep_pages_on_host(functional: Any, context: TraceContext) -> Iterator[None]:
    """Make each paged tensor a hollow one on the host, and add its size to the context's `paged_bytes`."""

    def get_paged(original: Any, *shape: int, dtype: torch.dtype = torch.float32, device: Any = None) -> torch.Tensor:
        pages = torch.empty(shape, dtype=dtype, device="cpu")
        # bitsandbytes knows a paged tensor by these attributes.
        vars(pages).update(is_paged=True, page_deviceid=context.device.index)
        context.paged_bytes += pages.nbytes
        return pages

    # bitsandbytes lists every paged tensor for the life of the process. The hollow ones must not stay in that list.
    paged_tensors = functional.GlobalPageManager.get_instance().paged_tensors
    paged_tensors_before = list(paged_tensors)
    with (
        patch(Effect.LIBRARIES, functional, "get_paged", get_paged),
        patch(Effect.LIBRARIES, functional, "fill", ignore),
        patch(Effect.LIBRARIES, functional, "prefetch_tensor", ignore),
    ):
        try:
            yield
        finally:
            paged_tensors[:] = paged_tensors_before
