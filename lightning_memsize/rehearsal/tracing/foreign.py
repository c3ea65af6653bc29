"""Ops and tensor classes of other packages. Where their Python can be run on hollow tensors, it is traced."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import Op, has_python_kernel, run_python_kernel, tree_leaves
from lightning_memsize._compat.torch_tensors import no_torch_function, torch_function_state
from lightning_memsize.rehearsal.kernels.registry import WRITTEN_OUT
from lightning_memsize.rehearsal.kernels.unknown import is_unknown
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks
from lightning_memsize.rehearsal.tracing.op_plans import OpInfo


class Foreign:
    def __init__(self, context: TraceContext) -> None:
        self._context = context
        self._kernels: dict[OpInfo, Callable[..., Any] | None] = {}
        self._on_return: Callable[[], None] | None = None

    def run_subclass(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Hand an op to the class of its arguments, which then sees the devices that the step sees."""
        context = self._context
        if self._on_return:
            resume, self._on_return = self._on_return, None
            resume()
            return NotImplemented
        # Older releases detach each view's result once more, so sending this op again would never end.
        if op is torch.ops.aten.detach.default and torch.__version__ < "2.10":
            return NotImplemented
        if kwargs.get("device") == torch.device("cpu"):
            given = [item for item in tree_leaves(args) if isinstance(item, torch.Tensor)]
            on_target = any(map(context.on_target, given)) if context.placement is None else context.placement
            kwargs = {**kwargs, "device": context.device} if on_target else kwargs
        # DTensor has no `__torch_dispatch__` to call, so the op is sent past the device mode, and comes back here.
        with context.as_the_step_sees_it(), ExitStack() as stack:
            self._on_return = partial(torch_function_state(), stack)
            stack.callback(setattr, self, "_on_return", None)
            stack.enter_context(no_torch_function())
            return op(*args, **kwargs)

    def run_op(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The op's result, or NotImplemented if only its outputs can be worked out."""
        context = self._context
        if rule := WRITTEN_OUT.get((context.target.kind, info.name)):
            return run_in_place_of_a_kernel(context, rule, args, kwargs)
        if info not in self._kernels:
            kind = context.target.kind
            is_readable = is_unknown(info.name) and has_python_kernel(info.op, kind)
            self._kernels[info] = partial(run_python_kernel, info.op, kind) if is_readable else None
        if kernel := self._kernels[info]:
            before, context.reads_little = context.reads_little, True
            try:
                return run_in_place_of_a_kernel(context, kernel, args, kwargs)
            except Exception:  # It goes on to compiled code, which refuses hollow tensors.
                self._kernels[info] = None
            finally:
                context.reads_little = before
        return NotImplemented


def run_in_place_of_a_kernel(context: TraceContext, code: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    with context.as_the_step_sees_it():
        result = code(*args, **kwargs)
    forget_blanks(result)
    return result
