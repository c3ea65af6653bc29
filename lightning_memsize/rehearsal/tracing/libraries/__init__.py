"""What a rehearsal changes in other libraries, each only if the user's code imports it.

An adapter takes one of a library's modules and the TraceContext. It returns a context manager, at whose end its patches
are undone.
"""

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
    paged_optimizers,
    pretrained,
    triton_kernels,
)

# The adapters of each module, by the module's name.
_ADAPTERS: dict[str, list[Callable[..., AbstractContextManager[object]]]] = {
    "triton.runtime": [triton_kernels.skip_launches],
    "bitsandbytes.functional": [paged_optimizers.keep_pages_on_host],
    "torch.nn.attention.flex_attention": [flex_attention.replace_op],
    "transformers.generation.utils": [generation.skip_middle_steps],
    "transformers.modeling_flash_attention_utils": [flash_attention.use_torch_kernels],
    "transformers.modeling_utils": [
        flash_attention.allow_without_package,
        pretrained.load_transformers_without_weights,
        partial(pretrained.skip_saving, "PreTrainedModel"),
    ],
    "diffusers.models.modeling_utils": [
        pretrained.load_diffusers_without_weights,
        partial(pretrained.skip_saving, "ModelMixin"),
    ],
    "diffusers.pipelines.pipeline_utils": [pretrained.download_pipelines_without_weights],
    "peft.peft_model": [partial(pretrained.skip_saving, "PeftModel")],
}


def adapted_libraries(context: TraceContext) -> AbstractContextManager[None]:
    """Return a context inside which each of these libraries is adapted, at once or when it is first imported."""
    bound_adapters: dict[str, list[Callable[[Any], AbstractContextManager[object]]]] = {}
    for module_name, adapters in _ADAPTERS.items():
        bound_adapters[module_name] = [partial(adapter, context=context) for adapter in adapters]
    return adapted(bound_adapters)
