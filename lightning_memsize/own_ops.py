"""`describe_op()`: how users tell a rehearsal what a kernel of their own allocates."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from lightning_memsize._compat.torch_dispatch import op_of
from lightning_memsize.isolation.state import is_rehearsing
from lightning_memsize.rehearsal.kernels import short_name
from lightning_memsize.rehearsal.kernels.registry import KINDS, WRITTEN_OUT
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks

Function = TypeVar("Function", bound=Callable[..., Any])


def describe_op(op: Function, allocations: Callable[..., Any]) -> Function:
    """Have estimates trace `allocations` in place of `op`. The real run is unchanged.

    Args:
        op: An op under `torch.ops`, a `torch.library.custom_op`, or any function, such as one from an extension.
        allocations: Takes the arguments of `op`, and makes its scratch memory and outputs with `torch.empty` or any
            other torch code. Each tensor counts for as long as it lives. It returns what `op` would.

    Returns:
        What to call. A registered op is returned as it is, and described wherever it is called.
    """
    for name, value in (("op", op), ("allocations", allocations)):
        if not callable(value):
            raise TypeError(f"{name} must be a function, not {type(value).__name__}.")
    if (registered := op_of(op)) is not None:
        if registered.namespace == "aten":
            raise ValueError(f"{registered} is one of torch's own ops, which cannot be described.")
        WRITTEN_OUT.update({(kind, short_name(registered)): allocations for kind in KINDS})
        return op

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_rehearsing():
            return op(*args, **kwargs)
        with torch.no_grad():  # Like the function itself, which autograd cannot follow.
            result = allocations(*args, **kwargs)
        forget_blanks(result)
        return result

    return cast(Function, call)
