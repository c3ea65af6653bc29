"""Going on after a backward pass that failed halfway, with no copy of the gradients.

Autograd adds to each weight's gradient once in a backward pass. So when one fails, each weight has either all of that
micro-batch's gradient or none of it. The micro-batch is then run again in smaller ones, for the weights that have none.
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
    """Tells which weights a backward pass has reached since this was made."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._marks = [None if weight.grad is None else _mark(weight) for weight in weights]

    def reached(self, *, drops_new: bool) -> set[Tensor]:
        """With `drops_new`, a weight that had no gradient before loses its new one, and so does not count."""
        reached = set()
        for weight, mark in zip(self._weights, self._marks, strict=True):
            if weight.grad is None or (id(weight.grad), version_of(weight.grad)) == mark:
                continue
            if mark is None and drops_new:
                weight.grad = None
            else:
                reached.add(weight)
        return reached


def _mark(weight: Any) -> tuple[int, int | None]:
    if is_view(weight.grad):
        # The views of one of DDP's buckets share a version counter, and `data` has its own over the same memory.
        weight.grad = weight.grad.data
    return id(weight.grad), version_of(weight.grad)


class GradientFilter:
    """Decides what becomes of the gradients that arrive at each weight, through a hook on each."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = [weight for weight in weights if weight.requires_grad]
        self._skipped: set[Tensor] = set()
        self._is_diverting = False
        self._is_hooked = False
        self._arrivals: Counter[Tensor] = Counter()
        self.has_lost_a_part = False
        """A skipped weight gets its gradient in several parts, so that it may have had only some of them."""

    def start_backward(self) -> None:
        self._arrivals.clear()

    @contextmanager
    def skipping(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Inside this, these weights get no gradient."""
        earlier = self._skipped
        self._skipped = {*earlier, *weights}
        try:
            with self._hooked():
                yield
        finally:
            self._skipped = earlier

    @contextmanager
    def diverted(self) -> Iterator[None]:
        """Inside this, gradients add up as usual, but DDP does not hear of them.

        DDP hooks the nodes that accumulate gradients, and `torch.autograd.grad` does not run those.
        """
        replacements: dict[Any, Callable[..., Any]] = {
            (torch.autograd, "backward"): self._backward,
            (CheckpointFunction, "apply"): _checkpoint,
        }
        earlier, self._is_diverting = self._is_diverting, True
        try:
            with self._hooked(), patches(Effect.DIVERTED_GRADIENTS, replacements):
                yield
        finally:
            self._is_diverting = earlier

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._is_hooked:
                stack.callback(setattr, self, "_is_hooked", False)
                self._is_hooked = True
                for weight in self._weights:
                    stack.enter_context(weight.register_hook(partial(self._arrive, weight)))
            yield

    def _backward(
        self, _: Any, losses: Any, gradients: Any = None, *args: Any, inputs: Any = None, **kwargs: Any
    ) -> None:
        torch.autograd.grad(losses, inputs or self._weights, gradients, *args, **{**kwargs, "allow_unused": True})

    def _arrive(self, weight: Tensor, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if weight in self._skipped:
            self._arrivals[weight] += 1
            self.has_lost_a_part |= self._arrivals[weight] > 1
        elif not self._is_diverting:
            return gradient
        elif weight.grad is None:
            weight.grad = gradient.clone() if gradient.is_sparse else torch.empty_like(weight).copy_(gradient)
        else:
            weight.grad.add_(gradient)
        return _zeros_like(gradient)


def announce(weights: Iterable[Tensor]) -> None:
    """Have DDP reduce the gradients that these weights hold, by a backward pass that adds zero to each."""
    weights = list(weights)
    zeros = [_zeros_like(weight if weight.grad is None else weight.grad) for weight in weights]
    torch.autograd.backward(weights, zeros)


def _zeros_like(tensor: Tensor) -> Tensor:
    """Return zeros that take no memory."""
    return torch.zeros_like(tensor) if tensor.is_sparse else tensor.new_zeros(()).expand(tensor.shape)


def _checkpoint(_: Any, function: Callable[..., Any], preserves_random_state: bool, *args: Any) -> Any:
    """Reentrant checkpointing refuses `torch.autograd.grad`, and the other kind computes the same."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserves_random_state)
