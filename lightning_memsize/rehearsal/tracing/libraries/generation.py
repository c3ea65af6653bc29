"""transformers' `generate()`, which runs to its full length, with the model left out of the steps in the middle.

Those steps differ only in the length of the cache. The loop around them still runs, so beams, scores and masks grow
as they really do, and the cache catches up before the last steps.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, patches
from lightning_memsize._compat.transformers_host import BEAMS_GO_ON
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks

# The model runs for this many steps at each end of a generation.
_REAL_STEPS = 3
# The layers of a cache that have these classes grow with each token. A static layer has its full size from the start.
_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def skip_middle_steps(generation_utils: Any, context: TraceContext) -> AbstractContextManager[None]:
    """Make each call of `generate()` run to its greatest length, and call the model only at the two ends."""
    running: list[_Generation] = []  # One call of `generate()` may run inside another.

    def generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        generation = _Generation(context, model.forward)
        running.append(generation)

        # transformers reads the signature of `forward`.
        @functools.wraps(model.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return generation.forward(*args, **kwargs)

        def has_steps_left(*args: Any, **kwargs: Any) -> bool:
            return generation.steps_left > 0

        try:
            with (
                Patch(Effect.LIBRARIES, model, "forward", forward),
                Patch(Effect.LIBRARIES, model, BEAMS_GO_ON, has_steps_left),
            ):
                return original(model, *args, **kwargs)
        finally:
            running.pop()

    def is_done(original: Callable[..., Any], criteria: Any, tokens: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Stop only at the greatest length, since a real run may go that far whatever the placeholder tokens say."""
        if not running or criteria.max_length is None:
            return original(criteria, tokens, *args, **kwargs)
        steps_left = criteria.max_length - tokens.size(1)
        running[-1].steps_left = steps_left
        return torch.full((len(tokens),), steps_left <= 0, device=tokens.device)

    replacements: dict[tuple[Any, str], Callable[..., Any]] = {
        (generation_utils.GenerationMixin, "generate"): generate,
        (generation_utils.StoppingCriteriaList, "__call__"): is_done,
    }
    return patches(Effect.LIBRARIES, replacements)


class _OutputTemplate(NamedTuple):
    """What it takes to make an output like one that the model has returned. The template holds no tensor."""

    output_class: type
    cache_field: str
    logits_shape: torch.Size
    logits_dtype: torch.dtype
    logits_device: torch.device

    def new_output(self, cache: Any) -> Any:
        """Return an output with this cache, and with logits whose contents are unknown."""
        logits = torch.empty(self.logits_shape, dtype=self.logits_dtype, device=self.logits_device)
        forget_blanks(logits)
        return self.output_class(logits=logits, **{self.cache_field: cache})


class _Generation:
    """One call of `generate()`, for which `forward` takes the place of the model's."""

    def __init__(self, context: TraceContext, model_forward: Callable[..., Any]) -> None:
        self._context = context
        self._model_forward = model_forward
        self.steps_left = 0
        """The number of tokens that are still to come, which the stopping criteria set after each step."""
        self._steps_begun = 0
        self._steps_skipped = 0
        """The number of steps since the model last ran, by which the cache is too short."""
        self._template: _OutputTemplate | None = None
        """The template of the model's last output, or None if steps cannot be skipped."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the model's output for one step, or in the middle of the generation an output that looks like it."""
        cache = next((value for value in kwargs.values() if is_a(value, "Cache")), None)
        self._steps_begun += 1
        is_in_middle = self._steps_begun > _REAL_STEPS and self.steps_left > _REAL_STEPS
        if is_in_middle and self._template is not None:
            self._steps_skipped += 1
            self._context.on_progress()
            return self._template.new_output(cache)

        if self._steps_skipped > 0:
            _lengthen(cache, self._steps_skipped)
        output = self._model_forward(*args, **kwargs)
        self._steps_skipped = 0
        self._template = _template_of(output) if _can_lengthen(cache) else None
        return output


def _template_of(output: Any) -> _OutputTemplate | None:
    """Return the template of a model's output, if the caller needs nothing from that but the logits and the cache."""
    if not isinstance(output, dict):
        return None
    fields = dict(output)
    cache_field = next((name for name, value in fields.items() if is_a(value, "Cache")), None)
    # Attentions and hidden states that the caller collects would be missing from a skipped step.
    needed_fields = fields.keys() - {"encoder_last_hidden_state"}
    if cache_field is None or needed_fields != {"logits", cache_field}:
        return None
    logits = fields["logits"]
    return _OutputTemplate(type(output), cache_field, logits.shape, logits.dtype, logits.device)


def _layers_of(cache: Any) -> list[Any]:
    """Return the layers of the cache for self-attention, which an encoder-decoder's cache holds beside another."""
    self_attention_cache = getattr(cache, "self_attention_cache", cache)
    return getattr(self_attention_cache, "layers", [])


def _can_lengthen(cache: Any) -> bool:
    """Return whether the cache has layers, and each of them either is static or grows in a way that we know."""
    class_names = [type(layer).__name__ for layer in _layers_of(cache)]
    if not class_names:
        return False
    return all(name in _GROWING_LAYERS or name.startswith("Static") for name in class_names)


def _lengthen(cache: Any, tokens: int) -> None:
    """Add this many tokens to each growing layer of the cache that is in use."""
    for layer in _layers_of(cache):
        if type(layer).__name__ in _GROWING_LAYERS and layer.keys is not None and layer.keys.numel() > 0:
            # No variable holds the new entries, which view the old cache and would keep it alive after the update.
            layer.update(*_repeated_entries(layer, tokens))


def _repeated_entries(layer: Any, tokens: int) -> tuple[torch.Tensor, ...]:
    """Return keys and values for this many tokens, as views that take no memory beside the longer cache."""
    return tuple(cached[..., :1, :].expand(*cached.shape[:-2], tokens, -1) for cached in (layer.keys, layer.values))
