"""Ops and tensor classes of other packages. Where their Python can be run on hollow tensors, it is traced."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import Op, has_python_kernel, run_python_kernel, tree_leaves
from lightning_memsize._compat.torch_tensors import no_torch_function, torch_function_state
from lightning_memsize.rehearsal.kernels.registry import SUBSTITUTES
from lightning_memsize.rehearsal.kernels.unknown import is_unknown
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks
from lightning_memsize.rehearsal.tracing.op_info import OpInfo


class ForeignOps:
    """Runs, for the recorder, the ops that another package defines or that its tensor class implements.

    torch switches the recorder and the device mode off before it calls the recorder. The other package's Python must
    run with both on, so that its ops are recorded and it sees the devices that the step sees.
    """

    def __init__(self, context: TraceContext) -> None:
        self._context = context
        self._python_kernels: dict[OpInfo, Callable[..., Any] | None] = {}
        """The Python kernel of each op seen so far, or None if it has none that can be traced."""
        self._resume_function_modes: Callable[[], None] | None = None
        """Set only while `run_on_subclass` waits for an op to come back. It switches `__torch_function__` on again."""

    def run_on_subclass(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Hand an op to the tensor class of its arguments, with both modes on.

        DTensor has no `__torch_dispatch__` to call, so torch must do the handing over, which it does when a mode
        returns NotImplemented. Each op therefore comes here twice. The first time, the modes are entered and the op is
        sent again, past the device mode. The second time, the device mode is switched on and the op is declined.
        """
        if self._resume_function_modes is not None:
            resume = self._resume_function_modes
            self._resume_function_modes = None
            resume()
            return NotImplemented

        # Older releases detach each view's result once more, so sending this op again would never end.
        if op is torch.ops.aten.detach.default and torch.__version__ < "2.10":
            return NotImplemented
        # The device mode has turned every device into the CPU. The class must see the one that the step named.
        if kwargs.get("device") == torch.device("cpu") and self._is_meant_for_target(args):
            kwargs = {**kwargs, "device": self._context.device}

        with self._context.modes_resumed(), ExitStack() as stack:
            restore_function_state = torch_function_state()
            self._resume_function_modes = partial(restore_function_state, stack)
            stack.callback(self._stop_waiting)
            stack.enter_context(no_torch_function())
            return op(*args, **kwargs)

    def _stop_waiting(self) -> None:
        self._resume_function_modes = None

    def _is_meant_for_target(self, args: tuple[Any, ...]) -> bool:
        """Return whether the result of an op with these arguments belongs on the target device."""
        if self._context.new_tensors_on_target is not None:
            return self._context.new_tensors_on_target
        inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        return any(map(self._context.on_target, inputs))

    def run_op(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Trace a rule of ours for the op, or else the op's own Python kernel, and return the result.

        Returns NotImplemented if there is neither, or the kernel fails. Only the op's outputs can be worked out then.
        """
        context = self._context
        if rule := SUBSTITUTES.get((context.target.kind, info.name)):
            return trace_in_place_of_kernel(context, rule, args, kwargs)

        if info not in self._python_kernels:
            self._python_kernels[info] = _python_kernel_of(info, context.target.kind)
        kernel = self._python_kernels[info]
        if kernel is None:
            return NotImplemented

        was_in_python_kernel = context.in_python_kernel
        context.in_python_kernel = True
        try:
            return trace_in_place_of_kernel(context, kernel, args, kwargs)
        except Exception:
            # The kernel goes on to compiled code, which refuses hollow tensors.
            self._python_kernels[info] = None
            return NotImplemented
        finally:
            context.in_python_kernel = was_in_python_kernel


def _python_kernel_of(info: OpInfo, device_type: str) -> Callable[..., Any] | None:
    """Return the op's kernel for this device if it is written in Python, unless the op's memory is known anyway."""
    if is_unknown(info.name) and has_python_kernel(info.op, device_type):
        return partial(run_python_kernel, info.op, device_type)
    return None


def trace_in_place_of_kernel(
    context: TraceContext, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Call a function from inside an op with the recorder and the device mode on.

    Results that are empty or zeroed get unknown contents, since the real kernel would have filled them.
    """
    with context.modes_resumed():
        result = function(*args, **kwargs)
    forget_blanks(result)
    return result
