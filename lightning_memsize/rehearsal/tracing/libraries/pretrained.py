"""`from_pretrained` from the config alone. The library's own loader runs, on empty weights of the right shapes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat import transformers_loading as names
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import answer, ignore, patches
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks

_WEIGHTS = ["*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.msgpack", "*.onnx", "*.pb", "*.gguf", "*.flashpack"]
_QUANTIZED_ANEW = ("bitsandbytes", "torchao")
Replacements = dict[tuple[Any, str], Callable[..., Any]]


@contextmanager
def _empty_weights(context: TraceContext, model: Any) -> Iterator[dict[str, torch.Tensor]]:
    with (context.hollowing or nullcontext)():
        tied = getattr(model, "all_tied_weights_keys", ())
        shapes = {name: each for name, each in model.state_dict().items() if name not in tied}
        for name, layer in model.named_modules():
            # GPT-2 stores its weights the other way round, and the loader transposes them for a quantized layer.
            if getattr(getattr(layer, "source_cls", None), "__name__", "") == "Conv1D":
                shapes[f"{name}.weight"] = layer.weight.data.t()
        empty = {name: torch.empty(each.shape, dtype=each.dtype, device="cpu") for name, each in shapes.items()}
        forget_blanks(empty)
        yield empty


def _load(
    context: TraceContext, original: Callable[..., Any], model: Any, given: Any, *args: Any, **kwargs: Any
) -> Any:
    with _empty_weights(context, model) as empty:
        return original(model, given or empty, *args, **kwargs)


def _load_diffuser(context: TraceContext, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    _, files, name, _, *rest = args
    with _empty_weights(context, model) as empty:
        return original(
            model, empty, files, name, list(empty), *rest, **kwargs | {"is_parallel_loading_enabled": False}
        )


def _quantizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Where a stored weight is packed in ways that its layer does not show, it is quantized anew to the same size."""
    found = original(*args, **kwargs)
    quantizer = found[0] if isinstance(found, tuple) else found
    if quantizer and quantizer.quantization_config.quant_method in _QUANTIZED_ANEW:
        quantizer.pre_quantized = False
    return found


def _on_one_device(original: Callable[..., Any], model: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
    """Layers that "auto" would leave on the host cannot be trained, so the question is whether all of them fit."""
    whole = {"": torch.cuda.current_device() if torch.cuda.is_available() else "cpu"}
    return original(model, whole if isinstance(given, str) else given, *args, **kwargs)


def _download(original: Callable[..., Any], *args: Any, ignore_patterns: Any = None, **kwargs: Any) -> Any:
    return original(*args, ignore_patterns=[*(ignore_patterns or ()), *_WEIGHTS], **kwargs)


def _replacing(replacements: Replacements) -> AbstractContextManager[None]:
    present = {place: each for place, each in replacements.items() if hasattr(*place)}
    return patches(Effect.LIBRARIES, present)


def never_saved(class_name: str, modeling: Any, context: TraceContext) -> AbstractContextManager[None]:
    """Weights that were never loaded would only fill the scratch folder, or a repository on the Hub."""
    owner = getattr(modeling, class_name)
    return patches(Effect.LIBRARIES, {(owner, name): ignore for name in ("save_pretrained", "push_to_hub")})


def in_transformers(modeling: Any, context: TraceContext) -> AbstractContextManager[None]:
    loading = sys.modules.get("transformers.core_model_loading")
    replacements: Replacements = {
        # The dtype counts only if neither the caller nor the config names one.
        (modeling, names.FIND_FILES): answer((None, {"dtype": torch.float32})),
        (modeling.PreTrainedModel, names.LOAD): partial(_load, context),
        (modeling, "get_hf_quantizer"): _quantizer,
        (modeling, names.SPREAD): _on_one_device,
        (modeling, names.HUB_KERNELS): answer(False),
        (loading, "ThreadPoolExecutor"): ignore,  # Other threads would fill real memory.
        (loading, "tqdm"): lambda bar, *args, **options: bar(*args, disable=True),
    }
    return _replacing(replacements | {(modeling, name): ignore for name in names.WARM_UP})


def in_diffusers(modeling: Any, context: TraceContext) -> AbstractContextManager[None]:
    replacements: Replacements = {
        (modeling, names.DIFFUSERS_FIND_FILE): answer(""),
        (modeling, "load_state_dict"): answer({}),
        (modeling.ModelMixin, names.LOAD): partial(_load_diffuser, context),
        (modeling.DiffusersAutoQuantizer, "from_config"): _quantizer,
        (modeling, names.DIFFUSERS_SPREAD): _on_one_device,
    }
    ignored = (*names.DIFFUSERS_FIND_INDEX, *names.WARM_UP)
    return _replacing(replacements | {(modeling, name): ignore for name in ignored})


def in_pipelines(pipelines: Any, context: TraceContext) -> AbstractContextManager[None]:
    return _replacing(
        {(pipelines, "snapshot_download"): _download, (pipelines, names.PIPELINE_VARIANTS): answer({"": None})}
    )
