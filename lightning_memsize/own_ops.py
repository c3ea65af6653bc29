"""`describe_op()`: how users tell a rehearsal what a kernel of their own allocates."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from lightning_memsize._compat.torch_dispatch import op_of
from lightning_memsize.isolation.state import flags
from lightning_memsize.rehearsal.kernels import short_name
from lightning_memsize.rehearsal.kernels.registry import KINDS, SUBSTITUTES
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
    registered_op = op_of(op)
    if registered_op is None:
        return _replaced_in_rehearsals(op, allocations)
    if registered_op.namespace == "aten":
        raise ValueError(f"{registered_op} is one of torch's own ops, which cannot be described.")
    # Unlike the package's own rules, a user's description replaces any earlier one.
    for device_kind in KINDS:
        SUBSTITUTES[device_kind, short_name(registered_op)] = allocations
    return op


def _replaced_in_rehearsals(function: Function, allocations: Callable[..., Any]) -> Function:
    """Wrap a function that torch's dispatcher does not know, so that a rehearsal calls `allocations` instead."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not flags.rehearsing:
            return function(*args, **kwargs)
        with torch.no_grad():  # Autograd cannot follow the real function either.
            result = allocations(*args, **kwargs)
        forget_blanks(result)  # The real function would have filled the empty tensors with values.
        return result

    return cast(Function, call)
