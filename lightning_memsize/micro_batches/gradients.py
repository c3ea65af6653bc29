"""Going on after a backward pass that failed halfway, with no copy of the gradients.

Autograd adds to each weight's gradient once in a backward pass. So when one fails, each weight has either all of that
micro-batch's gradient or none of it. `GradientMarks` tells which. The micro-batch is then run again in smaller ones,
and a `GradientFilter` lets their gradients through only to the weights that have none.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patches
from lightning_memsize._compat.torch_tensors import is_view, version_of


class GradientMarks:
    """Notes the identity and version of each weight's gradient, to tell later which a backward pass has reached."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._marks = [None if weight.grad is None else _mark(weight) for weight in weights]

    def reached_weights(self, *, drops_new: bool) -> set[Tensor]:
        """Return the weights whose gradient has changed since the marks were made.

        With `drops_new`, a weight that had no gradient before loses its new one, and so does not count.
        """
        reached = set()
        for weight, mark in zip(self._weights, self._marks, strict=True):
            if weight.grad is None:
                continue
            if mark is None and drops_new:
                weight.grad = None
            elif mark != (id(weight.grad), version_of(weight.grad)):
                reached.add(weight)
        return reached


def _mark(weight: Any) -> tuple[int, int | None]:
    """Return the id and the version of a weight's gradient, first giving it a version counter of its own."""
    if is_view(weight.grad):
        # The views of one of DDP's buckets share a version counter, and `data` has its own over the same memory.
        weight.grad = weight.grad.data
    return id(weight.grad), version_of(weight.grad)


class GradientFilter:
    """Decides what becomes of the gradients that arrive at each weight, through a hook on each.

    The hooks are in place only inside `skipping` and `hidden_from_ddp`. The two may be nested in any order, as they are
    when a backward pass fails again while an earlier one is being completed.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = [weight for weight in weights if weight.requires_grad]
        self._skipped: set[Tensor] = set()
        self._is_hiding = False
        self._has_hooks = False
        self._skipped_arrivals: Counter[Tensor] = Counter()
        """The number of gradients that have arrived at each skipped weight in the running backward pass."""
        self.may_have_lost_a_part = False
        """Whether a skipped weight gets its gradient in several parts, so that it may have had only some of them."""

    def start_backward(self) -> None:
        """Take note that a new backward pass begins."""
        self._skipped_arrivals.clear()

    @contextmanager
    def skipping(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Keep these weights from getting any gradient inside the block."""
        skipped_before = self._skipped
        self._skipped = {*skipped_before, *weights}
        try:
            with self._hooked():
                yield
        finally:
            self._skipped = skipped_before

    @contextmanager
    def hidden_from_ddp(self) -> Iterator[None]:
        """Let gradients add up as usual inside the block, but without DDP noticing them.

        DDP hooks the nodes that accumulate gradients, and `torch.autograd.grad` does not run those. So it takes the
        place of `torch.autograd.backward`, and the filter's own hooks accumulate.
        """
        replacements: dict[Any, Callable[..., Any]] = {
            (torch.autograd, "backward"): self._backward_by_grad,
            (CheckpointFunction, "apply"): _non_reentrant_checkpoint,
        }
        was_hiding = self._is_hiding
        self._is_hiding = True
        try:
            with self._hooked(), patches(Effect.DIVERTED_GRADIENTS, replacements):
                yield
        finally:
            self._is_hiding = was_hiding

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        """Keep a hook on each weight inside the block, unless an outer block already does."""
        if self._has_hooks:
            yield
            return
        self._has_hooks = True
        try:
            with ExitStack() as hooks:
                for weight in self._weights:
                    hooks.enter_context(weight.register_hook(partial(self._on_gradient, weight)))
                yield
        finally:
            self._has_hooks = False

    def _backward_by_grad(
        self, _: Any, losses: Any, gradients: Any = None, *args: Any, inputs: Any = None, **kwargs: Any
    ) -> None:
        """Take the place of `torch.autograd.backward`, which `patches` passes as the first argument."""
        kwargs["allow_unused"] = True
        torch.autograd.grad(losses, inputs or self._weights, gradients, *args, **kwargs)

    def _on_gradient(self, weight: Tensor, gradient: Tensor | None) -> Tensor | None:
        """Return what autograd is to pass on in place of the gradient that has arrived at a weight."""
        if gradient is None:
            return None
        if weight in self._skipped:
            self._skipped_arrivals[weight] += 1
            if self._skipped_arrivals[weight] > 1:
                self.may_have_lost_a_part = True
            return _zeros_without_memory(gradient)
        if self._is_hiding:
            _accumulate(weight, gradient)
            # `torch.autograd.grad` holds whatever is passed on until the backward pass ends.
            return _zeros_without_memory(gradient)
        return gradient


def announce_to_ddp(weights: Sequence[Tensor]) -> None:
    """Have DDP reduce the gradients that these weights hold, by a backward pass that adds zero to each."""
    zeros = [_zeros_without_memory(weight if weight.grad is None else weight.grad) for weight in weights]
    torch.autograd.backward(weights, zeros)


def _accumulate(weight: Tensor, gradient: Tensor) -> None:
    """Add to a weight's gradient, as autograd would."""
    if weight.grad is not None:
        weight.grad.add_(gradient)
    elif gradient.is_sparse:
        weight.grad = gradient.clone()
    else:
        weight.grad = torch.empty_like(weight).copy_(gradient)


def _zeros_without_memory(like: Tensor) -> Tensor:
    if like.is_sparse:
        return torch.zeros_like(like)
    return like.new_zeros(()).expand(like.shape)


def _non_reentrant_checkpoint(_: Any, function: Callable[..., Any], preserves_random_state: bool, *args: Any) -> Any:
    """Take the place of reentrant checkpointing, which refuses `torch.autograd.grad`. Both kinds compute the same."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserves_random_state)
