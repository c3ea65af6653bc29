"""`chunk_loss`: cross-entropy over a large vocabulary, without ever holding all of its logits."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_memsize._compat.torch_dispatch import tree_map_only
from lightning_memsize._compat.torch_tensors import no_torch_function, wrapper_maker

_RESHAPING = (Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten)
_DESCRIBING = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, torch.is_floating_point)
_ATTRIBUTES = (Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__)  # type: ignore[attr-defined]


def chunk_loss(head: nn.Linear, rows: int = 1024) -> None:
    """Have `cross_entropy` on this layer's output work through `rows` tokens at a time, and recompute them in backward.

    The loss and the gradients stay the same, up to rounding. The output can be reshaped, sliced and cast on its way to
    the loss. Any other use computes all of it, as if this had not been called.
    """
    if not isinstance(head, nn.Linear):
        raise TypeError(f"head must be the nn.Linear that makes the logits, not a {type(head).__name__}.")
    if type(rows) is not int or rows < 1:
        raise ValueError(f"rows={rows!r} must be a whole number above zero.")
    head.forward = partial(_forward, head, rows)  # type: ignore[method-assign]


def _forward(head: nn.Linear, rows: int, hidden: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return type(head).forward(head, hidden)
    kind, needs_grad = hidden.device.type, torch.is_grad_enabled()
    casts, cast_to = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)

    def project(part: Tensor) -> Tensor:
        with torch.autocast(kind, cast_to, enabled=casts), torch.set_grad_enabled(needs_grad):
            return type(head).forward(head, part)

    @cache
    def whole() -> Tensor:
        return project(hidden)

    plan = _Plan(project, rows, head.out_features, lambda: bool(whole.cache_info().currsize), needs_grad)
    return _Unmade.apply(hidden, head.weight, plan, cast_to if casts else hidden.dtype, whole)


class _Plan(NamedTuple):
    project: Callable[[Tensor], Tensor]
    rows: int
    classes: int
    is_made: Callable[[], bool]
    needs_grad: bool


class _Unmade(torch.autograd.Function):
    """Another autograd function takes its arguments past `__torch_function__`, and would lose their gradients."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Any, plan: _Plan, dtype: torch.dtype, whole: Any) -> Tensor:
        shape = (*hidden.shape[:-1], plan.classes)
        logits = getattr(*wrapper_maker())(_Logits, shape, dtype=dtype, device=hidden.device)
        logits.parts = hidden, plan, dtype, whole
        return logits

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise RuntimeError("Logits from chunk_loss were given to a custom autograd function. Pass it logits.clone().")


class _Logits(Tensor):
    """Stands for a head's output, and holds its input."""

    parts: tuple[Tensor, _Plan, torch.dtype, Callable[[], Tensor]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if func in _DESCRIBING or func in _ATTRIBUTES:
            with no_torch_function():
                return func(*args, **kwargs)
        if args and isinstance(args[0], cls):
            hidden, plan, _, _ = args[0].parts
            if func == Tensor.device.__get__:
                return hidden.device
            if not plan.is_made():
                step = _loss if func is nn.functional.cross_entropy else partial(_rearranged, func)
                result = step(*args, **kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda logits: logits.parts[-1](), (args, kwargs or {}))
        return func(*args, **kwargs)


def _rearranged(func: Any, logits: _Logits, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """The result, if it is the same logits in another dtype or with other leading dimensions."""
    hidden, plan, dtype, whole = logits.parts
    given = [*args, *kwargs.values()]
    if func is Tensor.float or (func is Tensor.to and [type(each) for each in given] == [torch.dtype]):
        dtype = given[0] if given else torch.float32
    elif func in _RESHAPING or (func is Tensor.__getitem__ and _keeps_the_classes(args[0], hidden.dim())):
        like = func(torch.empty(logits.shape, dtype=dtype, device="meta"), *args, **kwargs)
        if like.shape[-1] != plan.classes or like.dtype != dtype:
            return None
        with torch.set_grad_enabled(plan.needs_grad):
            hidden = hidden.reshape(*like.shape[:-1], hidden.shape[-1]) if func in _RESHAPING else hidden[args[0]]
    elif func is not Tensor.contiguous:
        return None
    needs_grad = plan.needs_grad and torch.is_grad_enabled()

    @cache
    def made() -> Tensor:
        with torch.set_grad_enabled(needs_grad):
            return func(whole(), *args, **kwargs)

    return _Unmade.apply(hidden, logits, plan, dtype, made) if needs_grad == plan.needs_grad else None


def _keeps_the_classes(index: Any, dimensions: int) -> bool:
    items = index if type(index) is tuple else (index,)
    if not all(type(item) in (int, slice, type(...)) for item in items):
        return False
    return items[-1] in (..., slice(None)) or (... not in items and len(items) < dimensions)


def _loss(*args: Any, **kwargs: Any) -> Tensor | None:
    given = inspect.signature(nn.functional.cross_entropy).bind(*args, **kwargs)
    given.apply_defaults()
    options = dict(given.arguments)
    (hidden, plan, dtype, _), target = options.pop("input").parts, options.pop("target")
    reduction = options.pop("reduction")
    is_unusual = any(options[name] is not None for name in ("weight", "size_average", "reduce"))
    if is_unusual or reduction not in ("none", "mean", "sum") or hidden.dim() != 2 or target.shape != hidden.shape[:1]:
        return None

    def losses_of(part: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(plan.project(part).to(dtype), labels, reduction="none", **options)

    pairs = zip(hidden.split(plan.rows), target.split(plan.rows), strict=True)
    losses = torch.cat([checkpoint(losses_of, *pair, use_reentrant=False, preserve_rng_state=False) for pair in pairs])
    if reduction == "none":
        return losses
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total / (target != options["ignore_index"]).sum() if reduction == "mean" else total).to(losses.dtype)
