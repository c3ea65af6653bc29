"""transformers' `generate()`, which runs to its full length, with the model left out of the steps in the middle.

Those steps differ only in the length of the cache. The loop around them still runs, so beams, scores and masks grow
as they really do, and the cache catches up before the last steps.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, patches
from lightning_memsize._compat.transformers_host import BEAMS_GO_ON
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks

# How many steps the model runs at each end.
_REAL_STEPS = 3
_GROWING = ("DynamicLayer", "DynamicSlidingWindowLayer")


class _Generation:
    def __init__(self, context: TraceContext, forward: Callable[..., Any]) -> None:
        self._context, self._forward = context, forward
        self.steps_left = 0
        self._steps = self._skipped = 0
        self._blank: Callable[[Any], Any] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = next((value for value in kwargs.values() if is_a(value, "Cache")), None)
        self._steps += 1
        if self._blank and self._steps > _REAL_STEPS and self.steps_left > _REAL_STEPS:
            self._skipped += 1
            self._context.on_progress()
            return self._blank(cache)
        if self._skipped:
            _lengthen(cache, self._skipped)
        output = self._forward(*args, **kwargs)
        self._skipped, self._blank = 0, self._like(output) if _can_lengthen(cache) else None
        return output

    def _like(self, output: Any) -> Callable[[Any], Any] | None:
        items = dict(output) if isinstance(output, dict) else {}
        name = next((name for name, value in items.items() if is_a(value, "Cache")), None)
        # Attentions and hidden states that the caller collects would be missing.
        if items.keys() - {"encoder_last_hidden_state"} != {"logits", name}:
            return None
        kind, logits = type(output), items["logits"]
        shape, options = logits.shape, {"dtype": logits.dtype, "device": logits.device}

        def blank(cache: Any) -> Any:
            forget_blanks(logits := torch.empty(shape, **options))
            return kind(logits=logits, **{str(name): cache})

        return blank


def _layers(cache: Any) -> list[Any]:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", [])


def _can_lengthen(cache: Any) -> bool:
    kinds = [type(layer).__name__ for layer in _layers(cache)]
    return bool(kinds) and all(kind in _GROWING or kind.startswith("Static") for kind in kinds)


def _lengthen(cache: Any, tokens: int) -> None:
    for layer in _layers(cache):
        if type(layer).__name__ in _GROWING and layer.keys is not None and layer.keys.numel():
            # Views, which take no memory beside the longer cache.
            layer.update(*(old[..., :1, :].expand(*old.shape[:-2], tokens, -1) for old in (layer.keys, layer.values)))


@contextmanager
def shortened(utils: Any, context: TraceContext) -> Iterator[None]:
    running: list[_Generation] = []

    def generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        running.append(generation := _Generation(context, model.forward))

        @functools.wraps(model.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return generation.forward(*args, **kwargs)

        try:
            with (
                Patch(Effect.LIBRARIES, model, "forward", forward),
                Patch(Effect.LIBRARIES, model, BEAMS_GO_ON, lambda *args, **kwargs: generation.steps_left > 0),
            ):
                return original(model, *args, **kwargs)
        finally:
            running.pop()

    def is_done(original: Callable[..., Any], criteria: Any, tokens: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Only the length ends it: a real run may go that far, whatever the made-up tokens say."""
        if not running or criteria.max_length is None:
            return original(criteria, tokens, *args, **kwargs)
        running[-1].steps_left = criteria.max_length - tokens.size(1)
        return torch.full((len(tokens),), running[-1].steps_left <= 0, device=tokens.device)

    with patches(
        Effect.LIBRARIES,
        {(utils.GenerationMixin, "generate"): generate, (utils.StoppingCriteriaList, "__call__"): is_done},
    ):
        yield
