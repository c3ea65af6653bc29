"""transformers' `from_pretrained` from the config alone. Its own loader runs, on empty weights of the right shapes."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat.transformers_loading import FIND_FILES, HUB_KERNELS, LOAD, SPREAD
from lightning_memsize.isolation.state import Untraceable, flags
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.origins import is_cached
from lightning_memsize.process.patching import answer, ignore, patch
from lightning_memsize.tracing.context import Context
from lightning_memsize.tracing.hollow import forget_blanks


def _load(original: Callable[..., Any], model: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
    if any(is_cached(frame) for frame, _ in traceback.walk_stack(None)):
        raise Untraceable("it calls from_pretrained in a cached function, which would keep a model without weights")
    tied = getattr(model, "all_tied_weights_keys", ())
    shapes = {name: each for name, each in model.state_dict().items() if name not in tied}
    empty = {name: torch.empty(each.shape, dtype=each.dtype, device="cpu") for name, each in shapes.items()}
    forget_blanks(empty)
    return original(model, given or empty, *args, **kwargs)


def _quantizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Where a stored weight is packed in ways that its layer does not show, it is quantized anew to the same size."""
    quantizer, *rest = original(*args, **kwargs)
    if quantizer and quantizer.quantization_config.quant_method in ("bitsandbytes", "torchao"):
        quantizer.pre_quantized = False
    return quantizer, *rest


def _on_one_device(original: Callable[..., Any], model: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
    """Layers that "auto" would leave on the host cannot be trained, so the question is whether all of them fit."""
    whole = {"": torch.cuda.current_device() if torch.cuda.is_available() else "cpu"}
    return original(model, whole if isinstance(given, str) else given, *args, **kwargs)


def _unless_fenced(replacement: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A model that a step or a hook loads may stay in a cache for the real run, and so needs its weights."""
    return original(*args, **kwargs) if flags.fenced else replacement(original, *args, **kwargs)


@contextmanager
def from_the_config(modeling: Any, context: Context) -> Iterator[None]:
    loading = sys.modules.get("transformers.core_model_loading")
    replacements: dict[tuple[Any, str], Callable[..., Any]] = {
        # The dtype counts only if neither the caller nor the config names one.
        (modeling, FIND_FILES): answer((None, {"dtype": torch.float32})),
        (modeling.PreTrainedModel, LOAD): _load,
        (modeling, "get_hf_quantizer"): _quantizer,
        (modeling, SPREAD): _on_one_device,
        (modeling, HUB_KERNELS): answer(False),
        (modeling, "caching_allocator_warmup"): ignore,
        (loading, "ThreadPoolExecutor"): ignore,  # Other threads would fill real memory.
        (loading, "tqdm"): lambda bar, *args, **options: bar(*args, disable=True),
    }
    with ExitStack() as stack:
        for (owner, name), replacement in replacements.items():
            if hasattr(owner, name):
                stack.enter_context(patch(Effect.LIBRARIES, owner, name, partial(_unless_fenced, replacement)))
        yield
