"""`from_pretrained` from the config alone. The library's own loader runs, on empty weights of the right shapes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat import transformers_loading as private_names
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import answer, ignore, patches
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks

_WEIGHT_FILES = ["*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.msgpack", "*.onnx", "*.pb", "*.gguf", "*.flashpack"]
# These methods pack a stored weight in ways that its layer does not show. Quantizing it anew gives the same size.
_METHODS_QUANTIZED_ANEW = ("bitsandbytes", "torchao")

_Replacements = dict[tuple[Any, str], Callable[..., Any]]


def load_transformers_without_weights(modeling: Any, context: TraceContext) -> AbstractContextManager[None]:
    """Make transformers' `from_pretrained` load empty weights, without looking for their files."""
    loading = sys.modules.get("transformers.core_model_loading")
    # The dtype here counts only if neither the caller nor the config names one.
    no_weight_files = (None, {"dtype": torch.float32})
    replacements: _Replacements = {
        (modeling, private_names.FIND_FILES): answer(no_weight_files),
        (modeling.PreTrainedModel, private_names.LOAD): partial(_load_transformers_model, context),
        (modeling, "get_hf_quantizer"): _get_quantizer,
        (modeling, private_names.SPREAD): _map_to_one_device,
        (modeling, private_names.HUB_KERNELS): answer(False),
        (loading, "ThreadPoolExecutor"): ignore,  # Other threads would fill real memory.
        (loading, "tqdm"): _hide_progress_bar,
    }
    for name in private_names.WARM_UP:
        replacements[modeling, name] = ignore
    return _patch_where_present(replacements)


def load_diffusers_without_weights(modeling: Any, context: TraceContext) -> AbstractContextManager[None]:
    """Make diffusers' `from_pretrained` load empty weights, without looking for their files."""
    replacements: _Replacements = {
        (modeling, private_names.DIFFUSERS_FIND_FILE): answer(""),
        (modeling, "load_state_dict"): answer({}),
        (modeling.ModelMixin, private_names.LOAD): partial(_load_diffusers_model, context),
        (modeling.DiffusersAutoQuantizer, "from_config"): _get_quantizer,
        (modeling, private_names.DIFFUSERS_SPREAD): _map_to_one_device,
    }
    for name in (*private_names.DIFFUSERS_FIND_INDEX, *private_names.WARM_UP):
        replacements[modeling, name] = ignore
    return _patch_where_present(replacements)


def download_pipelines_without_weights(pipelines: Any, context: TraceContext) -> AbstractContextManager[None]:
    """Make a diffusers pipeline download everything but its weights, and accept any variant of those."""
    replacements: _Replacements = {
        (pipelines, "snapshot_download"): _download_without_weights,
        (pipelines, private_names.PIPELINE_VARIANTS): answer({"": None}),
    }
    return _patch_where_present(replacements)


def skip_saving(class_name: str, modeling: Any, context: TraceContext) -> AbstractContextManager[None]:
    """Make the named model class neither save nor upload itself.

    Weights that were never loaded would only fill the scratch folder, or a repository on the Hub.
    """
    model_class = getattr(modeling, class_name)
    return patches(Effect.LIBRARIES, {(model_class, "save_pretrained"): ignore, (model_class, "push_to_hub"): ignore})


def _patch_where_present(replacements: _Replacements) -> AbstractContextManager[None]:
    """Apply the replacements whose names the installed release has."""
    present = {place: replacement for place, replacement in replacements.items() if hasattr(*place)}
    return patches(Effect.LIBRARIES, present)


def _load_transformers_model(
    context: TraceContext, original: Callable[..., Any], model: Any, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    """Load empty weights into the model, unless the caller has passed a state dict of their own."""
    with _empty_state_dict(context, model) as empty_state_dict:
        return original(model, state_dict or empty_state_dict, *args, **kwargs)


def _load_diffusers_model(
    context: TraceContext, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    """Load empty weights into the model, on this thread, in place of the state dict and the keys that were read."""
    _state_dict, files, model_name, _loaded_keys, *other_args = args
    kwargs["is_parallel_loading_enabled"] = False
    with _empty_state_dict(context, model) as empty_state_dict:
        return original(model, empty_state_dict, files, model_name, list(empty_state_dict), *other_args, **kwargs)


@contextmanager
def _empty_state_dict(context: TraceContext, model: Any) -> Iterator[dict[str, torch.Tensor]]:
    """Yield a hollow state dict like the one in the model's checkpoint. New tensors are hollow until the block ends."""
    hollowing = context.hollowing or nullcontext
    with hollowing():
        templates = _stored_tensors(model)
        state_dict = {
            name: torch.empty(template.shape, dtype=template.dtype, device="cpu")
            for name, template in templates.items()
        }
        forget_blanks(state_dict)
        yield state_dict


def _stored_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Return, by name, a tensor with the shape and dtype of each one that the model's checkpoint holds."""
    tied_names = getattr(model, "all_tied_weights_keys", ())
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in tied_names}
    for name, layer in model.named_modules():
        # A quantized layer knows the class that it has replaced.
        replaced_class = getattr(layer, "source_cls", None)
        if getattr(replaced_class, "__name__", None) == "Conv1D":
            # GPT-2 stores its weights the other way round, and the loader transposes them for a quantized layer.
            tensors[f"{name}.weight"] = layer.weight.data.t()
    return tensors


def _get_quantizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return the library's quantizer, set to quantize the empty weights where we cannot make them ready packed."""
    result = original(*args, **kwargs)
    # transformers returns the quantizer first in a tuple, and diffusers returns it alone.
    quantizer = result[0] if isinstance(result, tuple) else result
    if quantizer and quantizer.quantization_config.quant_method in _METHODS_QUANTIZED_ANEW:
        quantizer.pre_quantized = False
    return result


def _map_to_one_device(original: Callable[..., Any], model: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
    """Turn a device map such as "auto" into one that puts the whole model on one device.

    Layers that "auto" would leave on the host cannot be trained, so the question is whether all of them fit.
    """
    device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    if isinstance(device_map, str):
        device_map = {"": device}
    return original(model, device_map, *args, **kwargs)


def _download_without_weights(
    original: Callable[..., Any], *args: Any, ignore_patterns: Any = None, **kwargs: Any
) -> Any:
    patterns = [*(ignore_patterns or ()), *_WEIGHT_FILES]
    return original(*args, ignore_patterns=patterns, **kwargs)


def _hide_progress_bar(tqdm: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return tqdm(*args, disable=True)
