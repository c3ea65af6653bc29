"""`chunk_loss` takes the cross-entropy over a large vocabulary without ever holding all of its logits.

The head's `forward` is replaced by one that computes nothing. It returns `_LazyLogits`, a tensor with the shape of the
logits and no memory, which holds the head's input. Take the usual loss of a language model:

    logits = head(hidden)                           # Lazy logits, which hold `hidden`.
    logits = logits[:, :-1].reshape(-1, classes)    # New lazy logits, which hold `hidden` sliced and reshaped likewise.
    loss = cross_entropy(logits, labels)            # Runs the head and the loss on `rows` rows of that at a time.

Each chunk runs under activation checkpointing, so its logits are freed at once and computed again in backward. Any
other use of lazy logits materializes them: the head runs on its whole input, once, and the result takes their place.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache, partial
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch
from lightning_memsize._compat.torch_dispatch import tree_map_only
from lightning_memsize._compat.torch_tensors import no_torch_function, wrapper_maker

_ROWS = 1024
_RESHAPING_FUNCTIONS = (Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten)
# Lazy logits can answer these without their values.
_METADATA_FUNCTIONS = (
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
    torch.is_floating_point,
    Tensor.shape.__get__,  # type: ignore[attr-defined]
    Tensor.dtype.__get__,  # type: ignore[attr-defined]
    Tensor.ndim.__get__,  # type: ignore[attr-defined]
)


def chunk_loss(head: nn.Linear, rows: int = _ROWS) -> None:
    """Have `cross_entropy` on this layer's output work through `rows` tokens at a time, and recompute them in backward.

    The loss and the gradients stay the same, up to rounding. The output can be reshaped, sliced and cast on its way to
    the loss. Any other use computes all of it, as if this had not been called.
    """
    if not isinstance(head, nn.Linear):
        raise TypeError(f"head must be the nn.Linear that makes the logits, not a {type(head).__name__}.")
    if type(rows) is not int or rows < 1:
        raise ValueError(f"rows={rows!r} must be a whole number above zero.")
    # Unlike a closure, a partial can be pickled, and in a copy of the model it refers to the copy's head.
    head.forward = partial(_forward, head, rows)  # type: ignore[method-assign]


@contextmanager
def chunking_loss(head: nn.Module) -> Iterator[None]:
    """Have the effect of `chunk_loss` inside this context, and leave nothing lazy behind.

    Logits that are computed late would come from newer weights. So those that something still holds are materialized
    before any optimizer steps, and when the context ends.
    """
    if type(head) is not nn.Linear:  # A precision plugin may have put a layer of its own in its place.
        yield
        return
    living: weakref.WeakValueDictionary[int, _LazyLogits] = weakref.WeakValueDictionary()

    def materialize_the_living(*args: Any) -> None:
        for logits in list(living.values()):
            logits.materialize()

    with (
        Patch(Effect.SAVINGS, head, "forward", partial(_forward, head, _ROWS, living=living)),
        register_optimizer_step_pre_hook(materialize_the_living),
    ):
        yield
    materialize_the_living()


def _forward(head: nn.Linear, rows: int, hidden: Tensor, *, living: MutableMapping[int, Any] | None = None) -> Tensor:
    """Return lazy logits for the head's input. Pickled models name this function, so its name and arguments stay."""
    if torch.compiler.is_compiling():
        return type(head).forward(head, hidden)

    # The head runs later, but must do so under the autocast and gradient modes of this call.
    device_type = hidden.device.type
    is_grad_enabled = torch.is_grad_enabled()
    is_autocast_enabled = torch.is_autocast_enabled(device_type)
    autocast_dtype = torch.get_autocast_dtype(device_type)

    def run_head(inputs: Tensor) -> Tensor:
        with (
            torch.autocast(device_type, autocast_dtype, enabled=is_autocast_enabled),
            torch.set_grad_enabled(is_grad_enabled),
        ):
            return type(head).forward(head, inputs)

    @cache
    def materialize() -> Tensor:
        return run_head(hidden)

    def is_materialized() -> bool:
        return materialize.cache_info().currsize > 0

    call = _HeadCall(run_head, rows, head.out_features, is_grad_enabled, is_materialized, living)
    dtype = autocast_dtype if is_autocast_enabled else hidden.dtype
    return _MakeLazyLogits.apply(hidden, head.weight, call, dtype, materialize)


class _HeadCall(NamedTuple):
    """One postponed call of the head. Its lazy logits share this record with all that are derived from them."""

    run_head: Callable[[Tensor], Tensor]
    """Computes the logits of some rows of the input."""
    rows: int
    """The number of rows in a chunk."""
    classes: int
    is_grad_enabled: bool
    """Whether gradients were enabled when the head was called."""
    is_materialized: Callable[[], bool]
    """Tells whether all of the call's logits have been computed. They may then have been changed in place."""
    living: MutableMapping[int, Any] | None
    """Where each of the call's lazy logits is entered by its id, if somebody wants to know."""


class _MakeLazyLogits(torch.autograd.Function):
    """Makes lazy logits, with a backward that raises.

    No gradient reaches lazy logits through torch's own functions, which get chunks or materialized logits in their
    place. But a custom autograd function takes its arguments past `__torch_function__`, and would lose their gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, parent: Tensor, call: _HeadCall, dtype: torch.dtype, materialize: Callable[[], Tensor]
    ) -> Tensor:
        """Return the lazy logits. `parent` is an input only so that they need a gradient whenever it does."""
        make_wrapper = getattr(*wrapper_maker())
        logits = make_wrapper(_LazyLogits, (*hidden.shape[:-1], call.classes), dtype=dtype, device=hidden.device)
        logits.head_input = hidden
        logits.head_call = call
        logits.logits_dtype = dtype
        logits.materialize = materialize
        if call.living is not None:
            call.living[id(logits)] = logits
        return logits

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise RuntimeError("Logits from chunk_loss were given to a custom autograd function. Pass it logits.clone().")


class _LazyLogits(Tensor):
    """A tensor without memory that stands for a head's output, and holds the head's input."""

    head_input: Tensor
    """The head's input, with the same leading dimensions as these logits."""
    head_call: _HeadCall
    logits_dtype: torch.dtype
    """The same as `dtype`, which is slower to read since it goes through `__torch_function__`."""
    materialize: Callable[[], Tensor]
    """Returns the real tensor that these logits stand for. Only the first call computes it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA_FUNCTIONS:
            with no_torch_function():
                return func(*args, **kwargs)

        if args and isinstance(args[0], cls):
            logits = args[0]
            if func == Tensor.device.__get__:
                return logits.head_input.device
            if not logits.head_call.is_materialized():
                if func is nn.functional.cross_entropy:
                    result = _chunked_cross_entropy(*args, **kwargs)
                else:
                    result = _derived_lazily(func, *args, **kwargs)
                if result is not None:
                    return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Call the function with materialized logits in place of all lazy ones."""
        args, kwargs = tree_map_only(cls, lambda logits: logits.materialize(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _derived_lazily(func: Any, logits: _LazyLogits, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """Return the result of a function as lazy logits, or None if it needs the logits' values.

    A result can be lazy if it is the same logits in another dtype, or with other leading dimensions.
    """
    hidden = logits.head_input
    call = logits.head_call
    dtype = logits.logits_dtype
    arguments = [*args, *kwargs.values()]
    is_only_a_dtype = len(arguments) == 1 and type(arguments[0]) is torch.dtype
    is_cast = (func is Tensor.float and not arguments) or (func is Tensor.to and is_only_a_dtype)
    is_reshape = func in _RESHAPING_FUNCTIONS
    is_slice = func is Tensor.__getitem__ and _keeps_all_classes(args[0], hidden.dim())

    if is_cast:
        dtype = arguments[0] if arguments else torch.float32
    elif is_reshape or is_slice:
        meta_result = func(torch.empty(logits.shape, dtype=dtype, device="meta"), *args, **kwargs)
        if meta_result.shape[-1] != call.classes or meta_result.dtype != dtype:
            return None
        with torch.set_grad_enabled(call.is_grad_enabled):
            if is_reshape:
                hidden = hidden.reshape(*meta_result.shape[:-1], hidden.shape[-1])
            else:
                hidden = hidden[args[0]]
    elif func is not Tensor.contiguous:
        return None

    if call.is_grad_enabled and not torch.is_grad_enabled():
        return None  # This result must have no gradient, but a chunked loss would give it one.

    materialize_parent = logits.materialize

    @cache
    def materialize() -> Tensor:
        with torch.set_grad_enabled(call.is_grad_enabled):
            return func(materialize_parent(), *args, **kwargs)

    return _MakeLazyLogits.apply(hidden, logits, call, dtype, materialize)


def _keeps_all_classes(index: Any, dimensions: int) -> bool:
    """Return whether an index has only integers, slices and `...`, and seems to leave the last dimension whole."""
    items = index if type(index) is tuple else (index,)
    if not all(type(item) in (int, slice, EllipsisType) for item in items):
        return False
    ends_with_everything = bool(items) and items[-1] in (..., slice(None))
    stops_before_the_classes = ... not in items and len(items) < dimensions
    return ends_with_everything or stops_before_the_classes


def _chunked_cross_entropy(*args: Any, **kwargs: Any) -> Tensor | None:
    """Return `cross_entropy` of lazy logits, a chunk of rows at a time, or None if the arguments do not allow that."""
    bound = inspect.signature(nn.functional.cross_entropy).bind(*args, **kwargs)
    bound.apply_defaults()
    options = dict(bound.arguments)
    logits = options.pop("input")
    target = options.pop("target")
    reduction = options.pop("reduction")
    hidden = logits.head_input
    call = logits.head_call
    dtype = logits.logits_dtype

    has_unusual_option = any(options[name] is not None for name in ("weight", "size_average", "reduce"))
    if has_unusual_option or reduction not in ("none", "mean", "sum"):
        return None
    has_a_label_for_each_row = hidden.dim() == 2 and target.shape == hidden.shape[:1]
    if not has_a_label_for_each_row:
        return None

    def losses_of(hidden_rows: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(call.run_head(hidden_rows).to(dtype), labels, reduction="none", **options)

    chunks = zip(hidden.split(call.rows), target.split(call.rows), strict=True)
    losses = torch.cat(
        [checkpoint(losses_of, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    )
    if reduction == "none":
        return losses
    # The losses are added in at least float32, since a sum over many tokens may be too large for float16.
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if reduction == "sum":
        return total.to(losses.dtype)
    return (total / (target != options["ignore_index"]).sum()).to(losses.dtype)
