"""The five kinds of rule for what a device does with an op, and their registry.

Rules name ops as strings, "mm" or "sum.dim_IntList". An op that the installed torch lacks is skipped, and
tests/rehearsal/kernels/test_registry.py fails if the newest supported release lacks it.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from lightning_memsize.records.notes import Note
from lightning_memsize.records.target import GpuSpec, Target

POINTWISE = "<pointwise>"
"""Stands for every op with torch's `pointwise` tag that has no rule of its own."""


@dataclass(frozen=True)
class OpCall:
    """One call of an op. In all but `composite` rules its tensors are on the meta device."""

    name: str
    arguments: dict[str, Any]
    """Every argument under its name in the op's schema, defaults included."""
    target: Target
    note: Callable[[Note], None]
    result: Any = None
    """For `scratch` rules: what the op returns."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def gpu(self) -> GpuSpec:
        assert self.target.gpu is not None
        return self.target.gpu


@dataclass(frozen=True, eq=False)
class Temporary:
    """Memory that a kernel takes for itself. Yield it once to allocate it, and again to free it before the op ends."""

    size_bytes: int
    optional: bool = False
    """The library does without it when the allocation fails."""


@dataclass(frozen=True)
class Workspace:
    """Memory that a library takes on its first call on each thread, and keeps."""

    library: str
    size_bytes: int


@dataclass(frozen=True)
class Output:
    """The moment at which the op's n-th new tensor is allocated. Those not yielded come first."""

    position: int = 0


ScratchStep = Temporary | Workspace | Output
ScratchRule = Callable[[OpCall], Iterable[ScratchStep]]
OutputRule = Callable[[OpCall], Any]
CompositeRule = Callable[[OpCall, Callable[[], Any]], Any]

SCRATCH: dict[tuple[str, str], ScratchRule] = {}
OUTPUTS: dict[tuple[str, str], OutputRule] = {}
COMPOSITES: dict[tuple[str, str], CompositeRule] = {}
SPELLED: dict[tuple[str, str], CompositeRule] = {}
WRITTEN_OUT: dict[tuple[str, str], Callable[..., Any]] = {}

_Rule = TypeVar("_Rule")
KINDS = ("cpu", "cuda", "mps")


def _register(table: dict[tuple[str, str], _Rule], kind: str, names: tuple[str, ...]) -> Callable[[_Rule], _Rule]:
    def add(rule: _Rule) -> _Rule:
        for key in itertools.product(KINDS if kind == "any" else (kind,), names):
            if table.setdefault(key, rule) is not rule:
                raise ValueError(f"{key[1]} has two rules of one kind on {key[0]}")
        return rule

    return add


def scratch(kind: str, *names: str) -> Callable[[ScratchRule], ScratchRule]:
    """What the kernel allocates besides its outputs, which no trace sees. Runs once for each set of shapes."""
    return _register(SCRATCH, kind, names)


def outputs(kind: str, *names: str) -> Callable[[OutputRule], OutputRule]:
    """The op's results as meta tensors, where torch's meta kernel is missing or differs from the device's."""
    return _register(OUTPUTS, kind, names)


def spelled(kind: str, *names: str) -> Callable[[CompositeRule], CompositeRule]:
    """A kernel that calls other ops, written in those ops: `rule(call, proceed)` returns the op's result.

    Every meta tensor that it makes counts for as long as it lives, and every op that it calls brings its own rules.
    `proceed()` makes the outputs, by the op's `outputs` and `scratch` rules.
    """
    return _register(SPELLED, kind, names)


def composite(kind: str, *names: str) -> Callable[[CompositeRule], CompositeRule]:
    """Replaces an op above autograd, to choose what the device would: `rule(call, proceed)`, on hollow tensors."""
    return _register(COMPOSITES, kind, names)


def written_out(kind: str, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Another package's op as plain torch code with the op's own arguments, which is traced in its place.

    Unlike a `spelled` rule it runs at every call, on hollow tensors, so its results can have values.
    """
    return _register(WRITTEN_OUT, kind, names)
