"""What a rehearsal changes in other libraries, each only if the user's code imports it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from lightning_memsize._compat.imports import adapted
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.libraries import (
    flash_attention,
    flex_attention,
    generation,
    launches,
    paging,
    pretrained,
)

_ADAPTERS: dict[str, list[Callable[[Any, TraceContext], AbstractContextManager[object]]]] = {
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


def adapted_libraries(context: TraceContext) -> AbstractContextManager[None]:
    def bound(adapter: Callable[..., AbstractContextManager[object]]) -> Callable[[Any], Any]:
        return lambda module: adapter(module, context)

    return adapted({name: list(map(bound, adapters)) for name, adapters in _ADAPTERS.items()})
