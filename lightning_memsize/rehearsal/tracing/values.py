"""The contents of hollow tensors, computed only when the step asks for them.

Each op whose result does not depend on the weights is remembered, not run. `.item()`, a boolean mask or a branch
then runs just the ops that lead to its answer. Floats that depend on the weights get made-up values, and integers
derived from those (an expert's index, say) are computed from them, so that they are at least consistent.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from lightning_memsize._compat.torch_dispatch import Op, tree_leaves
from lightning_memsize.isolation.device_memory import storage_on_host, tensor_on_host
from lightning_memsize.units import MIB

# No single tensor above this is ever computed during a rehearsal.
LARGEST_BYTES = 64 * MIB
_KEPT_BYTES = MIB
_LISTS = (list, tuple)
_THRESHOLDS = {"gt", "ge", "lt", "le"}
# torch's own checks, such as a distribution's of its parameters, end in this op. Made-up values must not fail them.
_ASSERTION = "_is_all_true"
# Ops whose usual answer, on healthy tensors too large to compute, is True.
_USUALLY_TRUE = {"all", _ASSERTION, "isfinite", *_THRESHOLDS}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    size_bytes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        shape, stride = tuple(tensor.shape), tensor.stride()
        extent = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True)) if all(shape) else 0
        return cls(shape, stride, tensor.dtype, extent * tensor.element_size())


class Contents(NamedTuple):
    storage: torch.UntypedStorage | None
    """None stands for a storage that is too large, filled with `fill`."""
    fill: float = 0
    guessed: bool = False
    thresholded: bool = False
    """Derived from comparing made-up floats, so that any number of elements may really pass."""
    rounded: bool = False
    """Derived from made-up floats that became integers, so that its magnitude means nothing."""


class Source:
    """A real tensor or storage, which is only ever read."""

    __slots__ = ("data", "layout")

    def __init__(self, data: torch.Tensor | torch.UntypedStorage, layout: Layout | None = None) -> None:
        self.data, self.layout = data, layout


class Call:
    """A remembered op. Its results are its fresh outputs, then the storages that it wrote to."""

    __slots__ = ("args", "guessed", "inputs", "kept", "kwargs", "layouts", "op", "written")

    def __init__(
        self, op: Op, args: Any, kwargs: Any, inputs: list[Ref], layouts: tuple[Layout, ...], written: list[Ref]
    ) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.inputs, self.layouts, self.written = inputs, layouts, written
        self.kept: list[Contents] | None = None
        self.guessed = False
        """Its arguments are made up, though they are real tensors."""


class Result(NamedTuple):
    call: Call
    position: int


Value = Source | Result


class Ref:
    """A tensor as it was at one moment. It does not keep the tensor's storage alive."""

    __slots__ = ("dtype", "offset", "shape", "storage_bytes", "stride", "value")

    def __init__(self, tensor: torch.Tensor, value: Value | None) -> None:
        self.value = value
        self.shape, self.stride, self.offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        self.dtype, self.storage_bytes = tensor.dtype, tensor.untyped_storage().nbytes()

    def over(self, contents: Contents) -> torch.Tensor:
        if contents.storage is None:
            return torch.tensor(contents.fill).to(self.dtype).expand(self.shape)
        return torch.empty(0, dtype=self.dtype).set_(contents.storage, self.offset, self.shape, self.stride)


def map_arguments(
    kind: type, convert: Callable[[Any], Any], args: Iterable[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An op's arguments with each of this `kind` converted. pytree is too slow for what runs on most ops."""
    named = dict(zip(kwargs, _mapped(kind, convert, kwargs.values()), strict=True)) if kwargs else {}
    return tuple(_mapped(kind, convert, args)), named


def _mapped(kind: type, convert: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    """Not a closure: one that calls itself is a cycle, and would keep the tensors alive."""
    return [
        convert(item) if isinstance(item, kind) else _mapped(kind, convert, item) if type(item) in _LISTS else item
        for item in values
    ]


class Evaluator:
    """Computes contents. Call it with all torch modes switched off."""

    def __init__(self, *, thresholds_pass: bool) -> None:
        self.thresholds_pass = thresholds_pass
        """Let every made-up score pass its threshold, which mostly takes the branch that needs more memory."""
        self.overruled = False
        """Being generous has changed the result of a comparison."""
        self.largest_bytes = LARGEST_BYTES
        self.draws_high = True
        """Which extreme a single random number takes. A coin that may skip a layer keeps it when it is high."""
        self.has_drawn = False

    def contents(self, ref: Ref) -> Contents:
        done: dict[Call, list[Contents]] = {}
        if isinstance(ref.value, Result):
            order = _in_order(ref.value.call)
            readers = Counter(parent for call in order for parent in _parents(call))
            for call in order:
                done[call] = self._run(call, [self._lookup(item, done) for item in call.inputs])
                if all(item.storage is None or item.storage.nbytes() <= _KEPT_BYTES for item in done[call]):
                    call.kept = done[call]
                for parent in _parents(call):
                    readers[parent] -= 1
                    if not readers[parent]:
                        done.pop(parent, None)
        return self._lookup(ref, done)

    def _lookup(self, ref: Ref, done: dict[Call, list[Contents]]) -> Contents:
        value = ref.value
        if isinstance(value, Result):
            return (value.call.kept or done[value.call])[value.position]
        is_at_hand = value is not None and value.layout is None and value.data.device.type == "cpu"
        if ref.storage_bytes > self.largest_bytes and not is_at_hand:
            return Contents(None, 0.5 * ref.dtype.is_floating_point, guessed=True)
        if value is None:
            return Contents(_made_up(ref), guessed=True)
        if isinstance(value.data, torch.Tensor):
            assert value.layout is not None
            return Contents(_laid_out(tensor_on_host(value.data.detach()), value.layout))
        return Contents(storage_on_host(value.data))

    def _run(self, call: Call, inputs: list[Contents]) -> list[Contents]:
        name = call.op.overloadpacket.__name__
        guessed = call.guessed or any(item.guessed for item in inputs)
        from_guess = any(
            item.guessed and ref.dtype.is_floating_point for ref, item in zip(call.inputs, inputs, strict=True)
        )
        compares_guess = name in _THRESHOLDS and from_guess
        thresholded = compares_guess or any(item.thresholded for item in inputs)
        sizes = [layout.size_bytes for layout in call.layouts] + [ref.storage_bytes for ref in call.written]
        if max(sizes, default=0) > self.largest_bytes or any(item.storage is None for item in inputs):
            fills: list[float] = [
                0.5 if item.dtype.is_floating_point else name in _USUALLY_TRUE for item in call.layouts
            ]
            fills += [0] * len(call.written)
            return [Contents(None, fill, guessed=True, thresholded=True) for fill in fills]

        contents = dict(zip(call.inputs, inputs, strict=True))
        for ref in call.written:
            storage = contents[ref].storage
            assert storage is not None
            contents[ref] = Contents(storage.clone())
        args, kwargs = map_arguments(Ref, lambda ref: ref.over(contents[ref]), call.args, call.kwargs)
        kwargs = {key: None if key in ("generator", "pin_memory") else item for key, item in kwargs.items()}
        if guessed and name == _ASSERTION:
            return [Contents(torch.tensor(True).untyped_storage(), guessed=True)]
        outputs = [item for item in tree_leaves(call.op(*args, **kwargs)) if isinstance(item, torch.Tensor)]
        if name in _UNINITIALISED:
            outputs[0].zero_()
        elif name in ("rand", "randint") and outputs[0].numel() == 1:
            low, end = (0, *args[:-1])[-2:] if name == "randint" else (0.01, 1.99)
            outputs[0].fill_(end - 1 if self.draws_high else low)
            guessed, self.has_drawn = name == "rand", True
        elif compares_guess and self.thresholds_pass and outputs[0].numel() > 1:
            self.overruled |= not outputs[0].all()
            outputs[0].fill_(True)
        storages = [_laid_out(*pair) for pair in zip(outputs, call.layouts, strict=False)]
        results = [*storages, *(contents[ref].storage for ref in call.written)]
        rounds_guess = name == "_to_copy" and from_guess and outputs[0].dtype in (torch.int32, torch.int64)
        rounded = rounds_guess or any(item.rounded for item in inputs)
        return [Contents(storage, guessed=guessed, thresholded=thresholded, rounded=rounded) for storage in results]


def is_blank(value: Value | None) -> bool:
    """Whether it is that of a tensor which was made for a kernel to fill."""
    name = value.call.op.overloadpacket.__name__ if isinstance(value, Result) else ""
    return name in _UNINITIALISED or "zeros" in name


def values_behind(ref: Ref) -> set[int]:
    """The ids of the values that computing this one would look at."""
    calls = _in_order(ref.value.call) if isinstance(ref.value, Result) else []
    return {id(each.value) for each in (ref, *(item for call in calls for item in call.inputs))}


def _parents(call: Call) -> list[Call]:
    return [ref.value.call for ref in call.inputs if isinstance(ref.value, Result) and ref.value.call.kept is None]


def _in_order(last: Call) -> list[Call]:
    """Calls that `last` needs, each after its parents. A loop, since a chain can outgrow the recursion limit."""
    order: list[Call] = []
    seen: set[Call] = set()
    stack = [(last, False)] if last.kept is None else []
    while stack:
        call, ready = stack.pop()
        if ready:
            order.append(call)
        elif call not in seen:
            seen.add(call)
            stack.append((call, True))
            stack.extend((parent, False) for parent in _parents(call))
    return order


def _laid_out(tensor: torch.Tensor, layout: Layout) -> torch.UntypedStorage:
    """A storage that reads as `tensor` under `layout`."""
    if (tensor.stride(), tensor.dtype, tensor.storage_offset()) != (layout.stride, layout.dtype, 0):
        tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype).copy_(tensor)
    return tensor.untyped_storage()


def _made_up(ref: Ref) -> torch.UntypedStorage:
    """Placeholder contents: zeros for integers, and floats that are valid as scores and as probabilities."""
    count = ref.storage_bytes // ref.dtype.itemsize
    if not ref.dtype.is_floating_point:
        return torch.zeros(count, dtype=ref.dtype).untyped_storage()
    generator = torch.Generator().manual_seed(count)
    values = torch.rand(count, generator=generator)
    width = ref.shape[-1] if len(ref.shape) > 1 else 0
    if width and count and count % width == 0:
        # As router scores, these load experts unevenly, as real ones do, yet leave none of them idle.
        rows = values.view(-1, width)
        rows.mul_(0.5).add_(torch.linspace(0.45, 0, width))
        rows.diagonal().fill_(1)
        # As logits, they favour the middle of the vocabulary, away from the tokens that would end a generation.
        values = rows.roll(width // 2, dims=1)
    return values.mul_(0.5).add_(0.25).to(ref.dtype).untyped_storage()
