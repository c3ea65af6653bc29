"""The five kinds of rule for what a device does with an op, and the tables that hold them.

| decorator | the rule gives | it runs |
|---|---|---|
| `scratch` | what a kernel allocates besides its outputs | once for each set of shapes, on meta tensors |
| `outputs` | the op's results | likewise |
| `decomposition` | a kernel that calls other ops, written in those ops | likewise |
| `composite` | the ops that the device would choose for a composite op | at every call, above autograd |
| `substitute` | torch code to trace in place of another package's op | at every call, below autograd |

Each decorator takes a kind of device, or "any", and the names of ops, such as "mm" or "sum.dim_IntList". An op that the
installed torch lacks is skipped, and tests/rehearsal/kernels/test_registry.py fails if the newest supported release
lacks it.

For example, take a kernel that copies a strided input, allocates its result, and briefly needs a buffer:

    @scratch("cuda", "some_op")
    def some_op(call: OpCall) -> Iterator[ScratchStep]:
        yield contiguous(call["self"])  # Yielded once, so it is freed when the op ends.
        yield Output()                  # Without this line, the result would be allocated first.
        buffer = Temporary(1024)
        yield buffer                    # Allocated.
        yield buffer                    # Freed.

Scratch rules deal in sizes. In decompositions, composite rules and substitutes, a tensor counts for as long as Python
keeps it alive, so giving an intermediate value a name can change the estimate. A variable that is never read, such as
`_sorted`, is there to keep its tensor until the function returns. A tensor that is made and not assigned is freed at
once.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from lightning_memsize.records.notes import Note
from lightning_memsize.records.target import GpuSpec, Target

KINDS = ("cpu", "cuda", "mps")
"""The kinds of device, as in `Target.kind`."""

POINTWISE = "<pointwise>"
"""The name for a scratch rule that serves every op with torch's `pointwise` tag and no scratch rule of its own."""


@dataclass(frozen=True)
class OpCall:
    """One call of an op, as a rule sees it. `call["self"]` is the argument of that name.

    The tensors are hollow in a composite rule, and on the meta device in any other.
    """

    name: str
    arguments: dict[str, Any]
    """Every argument under its name in the op's schema, defaults included."""
    target: Target
    note: Callable[[Note], None]
    """Adds a note to the report."""
    result: Any = None
    """What the op returns. Only scratch rules are given it."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def gpu(self) -> GpuSpec:
        """The target's GPU, which only a CUDA target has."""
        assert self.target.gpu is not None
        return self.target.gpu


@dataclass(frozen=True, eq=False)
class Temporary:
    """Memory that a kernel takes for itself. Yield it once to allocate it, and again to free it before the op ends."""

    size_bytes: int
    fallback_bytes: tuple[int, ...] = ()
    """The ever smaller sizes that a library tries when the allocation fails. The last is 0 if it can do without."""


@dataclass(frozen=True)
class Workspace:
    """Memory that a library takes on its first call on each thread, and keeps."""

    library: str
    size_bytes: int


@dataclass(frozen=True)
class Output:
    """The moment at which one of the op's new tensors is allocated. Outputs that a rule does not yield come first."""

    position: int = 0
    """The tensor's index among the new tensors in the op's result."""


ScratchStep = Temporary | Workspace | Output

Kernel = Callable[..., Any]
"""A function that runs an op.

One that is given to `_compat.torch_dispatch.intercept` takes the next kernel, and then the op's arguments.
"""

Proceed = Callable[[], Any]
"""A function that runs a rule's op as if the rule were not there, and returns the op's result."""

ScratchRule = Callable[[OpCall], Iterable[ScratchStep]]
OutputRule = Callable[[OpCall], Any]
CompositeRule = Callable[[OpCall, Proceed], Any]
SubstituteRule = Callable[..., Any]

# Each table is keyed by the kind of device and the name of the op.
SCRATCH: dict[tuple[str, str], ScratchRule] = {}
OUTPUTS: dict[tuple[str, str], OutputRule] = {}
COMPOSITES: dict[tuple[str, str], CompositeRule] = {}
DECOMPOSITIONS: dict[tuple[str, str], CompositeRule] = {}
"""The rules that `decomposition` registers."""
SUBSTITUTES: dict[tuple[str, str], SubstituteRule] = {}
"""The rules that `substitute` registers, and those that users give to `describe_op`."""

_Rule = TypeVar("_Rule")


def scratch(device_kind: str, *names: str) -> Callable[[ScratchRule], ScratchRule]:
    """Register a rule that yields what a kernel allocates besides its outputs, which no trace sees."""
    return _register(SCRATCH, device_kind, names)


def outputs(device_kind: str, *names: str) -> Callable[[OutputRule], OutputRule]:
    """Register a rule that returns an op's results, where torch's meta kernel is missing or unlike the device's."""
    return _register(OUTPUTS, device_kind, names)


def decomposition(device_kind: str, *names: str) -> Callable[[CompositeRule], CompositeRule]:
    """Register a kernel that calls other ops, written in those ops: `rule(call, proceed)` returns the op's result.

    Every meta tensor that the rule makes counts for as long as it lives, and every op that it calls brings its own
    rules. `proceed()` makes the outputs, by the op's `outputs` and `scratch` rules.
    """
    return _register(DECOMPOSITIONS, device_kind, names)


def composite(device_kind: str, *names: str) -> Callable[[CompositeRule], CompositeRule]:
    """Register `rule(call, proceed)` to replace an op above autograd, and call the ops that the device would choose."""
    return _register(COMPOSITES, device_kind, names)


def substitute(device_kind: str, *names: str) -> Callable[[SubstituteRule], SubstituteRule]:
    """Register plain torch code that takes the arguments of another package's op, and is traced in its place.

    Unlike a decomposition, a substitute runs at every call, on hollow tensors, so its results can have values.
    """
    return _register(SUBSTITUTES, device_kind, names)


def _register(
    table: dict[tuple[str, str], _Rule], device_kind: str, names: tuple[str, ...]
) -> Callable[[_Rule], _Rule]:
    """Return a decorator that enters a rule in the table, and refuses a second rule for the same op and device."""
    device_kinds = KINDS if device_kind == "any" else (device_kind,)

    def add(rule: _Rule) -> _Rule:
        for kind, name in itertools.product(device_kinds, names):
            registered = table.setdefault((kind, name), rule)
            if registered is not rule:
                raise ValueError(f"{name} has two rules of one kind on {kind}")
        return rule

    return add
