"""The graph of ops that were remembered and not run, from which a hollow tensor's contents can be computed later.

Each storage has a `Value`: either real data, or one result of a `DeferredCall`. A call names its tensor arguments by
`TensorRef`, which holds the value that the tensor had at that moment and not the tensor. So the graph keeps no hollow
storage alive, and a later write in place does not change what an earlier call reads.

`remembering` builds the graph, and `values.Evaluator` runs parts of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from lightning_memsize._compat.torch_dispatch import Op

UNINITIALISED_OPS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"}
"""The ops that allocate a tensor and write nothing to it."""

_SEQUENCE_TYPES = (list, tuple)


class Layout(NamedTuple):
    """All that is needed to make a tensor, apart from its contents."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    size_bytes: int
    """The size of the tensor's storage."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        """Return the tensor's layout, with the smallest storage that its shape and strides allow."""
        shape = tuple(tensor.shape)
        stride = tensor.stride()
        if 0 in shape:
            return cls(shape, stride, tensor.dtype, 0)
        last_offset = sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        return cls(shape, stride, tensor.dtype, (last_offset + 1) * tensor.element_size())


class Contents(NamedTuple):
    """The computed contents of one storage, and how far they can be trusted."""

    storage: torch.UntypedStorage | None
    """A real storage, or None if it would be too large to compute. Every element is then taken to be `fill`."""
    fill: float = 0
    guessed: bool = False
    """The contents are placeholders, or were computed from placeholders."""
    thresholded: bool = False
    """The contents come from comparing placeholder floats, so any number of elements may pass in the real run."""
    rounded: bool = False
    """The contents come from placeholder floats that were cast to integers, so their magnitude means nothing."""


class RealData:
    """The value of a storage whose contents exist in real memory. The data is only ever read."""

    __slots__ = ("data", "layout")

    def __init__(self, data: torch.Tensor | torch.UntypedStorage, layout: Layout | None = None) -> None:
        self.data = data
        self.layout = layout
        """The layout of the hollow tensor that stands for `data`, if that is a tensor. None if it is a storage."""


class DeferredCall:
    """One call of an op that was remembered and not run.

    The call's results are numbered: first its new tensors, and then the storages that it writes to.
    """

    __slots__ = ("args", "cached", "guessed", "inputs", "kwargs", "layouts", "op", "written")

    def __init__(
        self,
        op: Op,
        args: Any,
        kwargs: Any,
        inputs: list[TensorRef],
        layouts: tuple[Layout, ...],
        written: list[TensorRef],
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.inputs = inputs
        """Every TensorRef in `args` and `kwargs`."""
        self.layouts = layouts
        """The layouts of the op's new tensors."""
        self.written = written
        """The inputs that the op writes to."""
        self.cached: list[Contents] | None = None
        """The results, once they have been computed, if they are small enough to keep."""
        self.guessed = False
        """The arguments hold placeholders in real tensors, which `inputs` does not show."""


class CallResult(NamedTuple):
    """The value of a storage that a deferred call makes or writes to."""

    call: DeferredCall
    position: int
    """The number of the storage among the call's results."""


Value = RealData | CallResult
"""How to get the contents of a storage. Code that holds a Value has None for contents that are unknown."""


class TensorRef:
    """A tensor as it was at one moment. The reference does not keep the tensor's storage alive."""

    __slots__ = ("dtype", "offset", "shape", "storage_bytes", "stride", "value")

    def __init__(self, tensor: torch.Tensor, value: Value | None) -> None:
        self.value = value
        self.shape = tensor.shape
        self.stride = tensor.stride()
        self.offset = tensor.storage_offset()
        self.dtype = tensor.dtype
        self.storage_bytes = tensor.untyped_storage().nbytes()

    def view_of(self, contents: Contents) -> torch.Tensor:
        """Return a real tensor that views `contents` as the original tensor viewed its storage."""
        if contents.storage is None:
            return torch.tensor(contents.fill).to(self.dtype).expand(self.shape)
        return torch.empty(0, dtype=self.dtype).set_(contents.storage, self.offset, self.shape, self.stride)


def is_blank(value: Value | None) -> bool:
    """Return whether this is the value of an empty or zeroed tensor, such as code makes for a kernel to fill."""
    if not isinstance(value, CallResult):
        return False
    name = value.call.op.overloadpacket.__name__
    return name in UNINITIALISED_OPS or "zeros" in name


def uncached_parents(call: DeferredCall) -> list[DeferredCall]:
    """Return the calls that make this call's inputs and have no cached results, once for each such input."""
    return [ref.value.call for ref in call.inputs if isinstance(ref.value, CallResult) and not ref.value.call.cached]


def calls_needed_for(ref: TensorRef) -> list[DeferredCall]:
    """Return the calls that must run to compute the tensor's contents, each after its parents."""
    if not isinstance(ref.value, CallResult) or ref.value.call.cached:
        return []
    ordered: list[DeferredCall] = []
    seen: set[DeferredCall] = set()
    # The search keeps its own stack, since a chain of calls can be longer than the recursion limit.
    stack = [(ref.value.call, False)]
    while stack:
        call, has_ordered_parents = stack.pop()
        if has_ordered_parents:
            ordered.append(call)
        elif call not in seen:
            seen.add(call)
            stack.append((call, True))
            stack.extend((parent, False) for parent in uncached_parents(call))
    return ordered


def value_ids_behind(ref: TensorRef) -> set[int]:
    """Return the ids of the values that computing the tensor's contents would look at, its own included."""
    value_ids = {id(ref.value)}
    for call in calls_needed_for(ref):
        for input_ref in call.inputs:
            value_ids.add(id(input_ref.value))
    return value_ids


def map_arguments(
    kind: type, convert: Callable[[Any], Any], args: Iterable[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return an op's arguments with every instance of `kind` converted, also inside lists and tuples.

    This function runs for most ops, and pytree is too slow for that.
    """
    new_kwargs: dict[str, Any] = {}
    if kwargs:
        new_kwargs = dict(zip(kwargs, _map_values(kind, convert, kwargs.values()), strict=True))
    return tuple(_map_values(kind, convert, args)), new_kwargs


def _map_values(kind: type, convert: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    # This must not become a closure. One that calls itself is a reference cycle, and would keep the tensors alive.
    mapped = []
    for value in values:
        if isinstance(value, kind):
            mapped.append(convert(value))
        elif type(value) in _SEQUENCE_TYPES:
            mapped.append(_map_values(kind, convert, value))
        else:
            mapped.append(value)
    return mapped
