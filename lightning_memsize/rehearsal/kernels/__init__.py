"""Rules for what a device does with an op, where a trace on the CPU would not show it.

`registry.py` explains the kinds of rule. The rules are in `cuda/`, `cpu/`, `common/` and `libraries/`, and each module
registers its own when it is imported. This package imports all of its modules, so a new one needs no entry anywhere.
"""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from lightning_memsize._compat.torch_dispatch import Op, aten_op, intercept, parameters_of
from lightning_memsize.records.notes import Note
from lightning_memsize.records.target import Target
from lightning_memsize.rehearsal.kernels.cuda.autocast import CudaAutocast
from lightning_memsize.rehearsal.kernels.registry import COMPOSITES, Kernel, OpCall

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def short_name(op: Op) -> str:
    """Return the name that rules use for an op: "mm" or "sum.dim_IntList" in aten, and "namespace::name" elsewhere."""
    return op.name().removeprefix("aten::")


def bind(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return every argument of a call under its name in the op's schema, defaults included."""
    defaults = parameters_of(op)
    positional = dict(zip(defaults, args, strict=False))
    return {**defaults, **positional, **kwargs}


@contextlib.contextmanager
def device_rules(
    target: Target,
    note: Callable[[Note], None],
    autocast: CudaAutocast | None,
    extra: dict[Op, Kernel],
    is_compiling: Callable[[], bool],
) -> Iterator[None]:
    """Intercept this thread's ops above autograd, so that they do what they would on the target.

    A call passes through the kernels in `extra`, then CUDA's autocast, and then the target's composite rules. While
    `is_compiling()` is true, every op but attention skips all three.
    """
    kernels = _composite_kernels(target, note)
    if autocast is not None:
        _wrap(kernels, autocast.kernels())
    _wrap(kernels, extra)

    def unless_compiling(kernel: Kernel, proceed: Kernel, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return proceed(*args, **kwargs)
        return kernel(proceed, *args, **kwargs)

    # The compiler's tensors are on the GPU, so torch chooses for them itself. For attention it would ask the driver.
    attention = aten_op("scaled_dot_product_attention")
    for op in kernels.keys() - {attention}:
        kernels[op] = functools.partial(unless_compiling, kernels[op])
    with intercept(kernels):
        yield


def _composite_kernels(target: Target, note: Callable[[Note], None]) -> dict[Op, Kernel]:
    """Return the target's composite rules as kernels for `intercept`, leaving out ops that are not installed."""

    def kernel_for(op: Op, name: str) -> Kernel:
        def kernel(proceed: Kernel, *args: Any, **kwargs: Any) -> Any:
            rule = COMPOSITES[target.kind, name]
            call = OpCall(name, bind(op, args, kwargs), target, note)
            return rule(call, lambda: proceed(*args, **kwargs))

        return kernel

    kernels = {}
    for device_kind, name in COMPOSITES:
        if device_kind != target.kind:
            continue
        if (op := aten_op(name)) is not None:
            kernels[op] = kernel_for(op, name)
    return kernels


def _wrap(kernels: dict[Op, Kernel], outer_kernels: dict[Op, Kernel]) -> None:
    """Add `outer_kernels` to `kernels`. Where an op has both, the outer kernel runs first and proceeds to the other."""
    for op, outer in outer_kernels.items():
        if op in kernels:
            kernels[op] = _chain(outer, kernels[op])
        else:
            kernels[op] = outer


def _chain(outer: Kernel, inner: Kernel) -> Kernel:
    def kernel(proceed: Kernel, *args: Any, **kwargs: Any) -> Any:
        return outer(functools.partial(inner, proceed), *args, **kwargs)

    return kernel
