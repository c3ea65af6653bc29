"""What a rehearsal changes in other libraries, each only if the user's code imports it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from lightning_memsize._compat.one_time import first_import
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import patch
from lightning_memsize.tracing.context import Context
from lightning_memsize.tracing.libraries import (
    flash_attention,
    flex_attention,
    generation,
    launches,
    paging,
    pretrained,
)

_ADAPTERS: dict[str, list[Callable[[Any, Context], AbstractContextManager[object]]]] = {
    "triton.runtime": [launches.skipped],
    "bitsandbytes.functional": [paging.hollow_pages],
    "torch.nn.attention.flex_attention": [flex_attention.followed],
    "transformers.generation.utils": [generation.shortened],
    "transformers.modeling_flash_attention_utils": [flash_attention.from_torch],
    "transformers.modeling_utils": [flash_attention.allowed, pretrained.from_the_config],
}


@contextmanager
def adapted_libraries(context: Context) -> Iterator[None]:
    waiting = dict(_ADAPTERS)

    def adapt(name: str) -> None:
        for adapter in waiting.pop(name, ()) if sys.modules.get(name) else ():
            stack.enter_context(adapter(sys.modules[name], context))

    def load(original: Callable[..., Any], name: str, *args: Any) -> Any:
        is_new = name not in sys.modules
        module = original(name, *args)
        if is_new:
            adapt(name)
        return module

    with ExitStack() as stack, patch(Effect.LIBRARIES, *first_import(), load):
        for name in _ADAPTERS:
            adapt(name)
        yield
