"""What a rehearsal changes in other libraries, each only if the user's code imports it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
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
    "transformers.modeling_utils": [
        flash_attention.allowed,
        pretrained.in_transformers,
        partial(pretrained.never_saved, "PreTrainedModel"),
    ],
    "diffusers.models.modeling_utils": [pretrained.in_diffusers, partial(pretrained.never_saved, "ModelMixin")],
    "diffusers.pipelines.pipeline_utils": [pretrained.in_pipelines],
    "peft.peft_model": [partial(pretrained.never_saved, "PeftModel")],
}


def adapted_libraries(context: Context) -> AbstractContextManager[None]:
    def bound(adapter: Callable[..., AbstractContextManager[object]]) -> Callable[[Any], Any]:
        return lambda module: adapter(module, context)

    return adapted({name: list(map(bound, adapters)) for name, adapters in _ADAPTERS.items()})


@contextmanager
def adapted(adapters: dict[str, list[Callable[[Any], AbstractContextManager[object]]]]) -> Iterator[None]:
    """Enter each adapter on the module that it is listed under, now or when that is first imported."""
    waiting = dict(adapters)

    def adapt(name: str) -> None:
        for adapter in waiting.pop(name, ()) if sys.modules.get(name) else ():
            stack.enter_context(adapter(sys.modules[name]))

    def load(original: Callable[..., Any], name: str, *args: Any) -> Any:
        is_new = name not in sys.modules
        module = original(name, *args)
        if is_new:
            adapt(name)
        return module

    with ExitStack() as stack, patch(Effect.LIBRARIES, *first_import(), load):
        for name in adapters:
            adapt(name)
        yield
