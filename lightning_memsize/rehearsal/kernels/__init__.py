"""What a device does for an op, where a trace on the CPU would not show it. Importing a module registers its rules."""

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
from lightning_memsize.rehearsal.kernels.registry import COMPOSITES, OpCall

Kernel = Callable[..., Any]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def short_name(op: Op) -> str:
    """ "mm" or "sum.dim_IntList" for aten ops, and "namespace::name" for others."""
    return op.name().removeprefix("aten::")


def bind(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument under its name."""
    defaults = parameters_of(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@contextlib.contextmanager
def device_rules(
    target: Target,
    note: Callable[[Note], None],
    autocast: CudaAutocast | None,
    extra: dict[Op, Kernel],
    is_compiling: Callable[[], bool],
) -> Iterator[None]:
    """Apply, on this thread and in this order: `extra`, CUDA's autocast, and the target's composite rules."""

    def composite_kernel(op: Op, name: str) -> Kernel:
        def kernel(proceed: Kernel, *args: Any, **kwargs: Any) -> Any:
            call = OpCall(name, bind(op, args, kwargs), target, note)
            return COMPOSITES[target.kind, name](call, lambda: proceed(*args, **kwargs))

        return kernel

    ops = {name: aten_op(name) for kind, name in COMPOSITES if kind == target.kind}
    kernels = {op: composite_kernel(op, name) for name, op in ops.items() if op is not None}
    for layer in (autocast.kernels() if autocast else {}, extra):
        for op, outer in layer.items():
            kernels[op] = _chain(outer, kernels[op]) if op in kernels else outer

    def unless_compiling(kernel: Kernel, proceed: Kernel, *args: Any, **kwargs: Any) -> Any:
        return proceed(*args, **kwargs) if is_compiling() else kernel(proceed, *args, **kwargs)

    # The compiler's tensors are on the card, so torch chooses for them itself. For attention it would ask the driver.
    for op in kernels.keys() - {aten_op("scaled_dot_product_attention")}:
        kernels[op] = functools.partial(unless_compiling, kernels[op])
    with intercept(kernels):
        yield


def _chain(outer: Kernel, inner: Kernel) -> Kernel:
    return lambda proceed, *args, **kwargs: outer(functools.partial(inner, proceed), *args, **kwargs)
