"""Follows a kernel that is written in other ops, as it runs on meta tensors, to learn what it allocates and when."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import DispatchMode, Op, portable_key, run_kernel, schema_of, tree_leaves
from lightning_memsize.rehearsal.kernels.registry import Output, ScratchStep, Temporary

_ENTRY = "lightning_memsize_entry"

Runner = Callable[[Op, tuple[Any, ...], dict[str, Any], bool], tuple[Any, list[torch.Tensor], Sequence[ScratchStep]]]


class _Entry:
    """Hangs on a storage, and writes the storage's end down when it dies with it."""

    def __init__(self, steps: list[ScratchStep], size_bytes: int) -> None:
        self.steps, self.step = steps, Temporary(size_bytes)
        steps.append(self.step)

    def __del__(self) -> None:
        self.steps.append(self.step)


class Accountant(DispatchMode):
    """`run(op, args, kwargs, spell)` gives each inner op's result, the new tensors in that, and its steps."""

    def __init__(self, run: Runner) -> None:
        super().__init__()
        self._run = run
        self._steps: list[ScratchStep] = []
        self._spell = True

    def follow(self, kernel: Callable[[], Any]) -> tuple[Any, list[ScratchStep]]:
        """The kernel's result and steps."""
        with self:
            result = kernel()
        outputs: dict[ScratchStep, ScratchStep] = {}
        for position, tensor in enumerate(item for item in tree_leaves(result) if isinstance(item, torch.Tensor)):
            if entry := getattr(tensor.untyped_storage(), _ENTRY, None):
                outputs.setdefault(entry.step, Output(position))
        return result, [outputs.get(step, step) for step in self._steps]

    def unspelled(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the op that is being spelled out, without starting over."""
        self._spell = False
        return op(*args, **kwargs)

    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, schema_of(op)
        spell, self._spell = self._spell, True
        # A plan could not say when a kernel resizes its `out=` argument, so such a one is followed in place.
        if key := "CompositeImplicitAutograd" if schema.composite else schema.has_out and portable_key(op):
            with self:
                return run_kernel(op, key, args, kwargs)
        result, fresh, steps = self._run(op, args, kwargs, spell)
        for tensor in tree_leaves(result) if schema.written else ():
            self._follow_growth(tensor)
        # A plan is shared by every call with these shapes, and a Temporary stands for one allocation.
        copies = {step: Temporary(step.size_bytes, step.optional) for step in steps if isinstance(step, Temporary)}
        for step in steps:
            if isinstance(step, Output):
                self._enter(fresh[step.position].untyped_storage())
            else:
                self._steps.append(copies[step] if isinstance(step, Temporary) else step)
        return result

    def _enter(self, storage: torch.UntypedStorage) -> None:
        setattr(storage, _ENTRY, _Entry(self._steps, storage.nbytes()))

    def _follow_growth(self, tensor: Any) -> None:
        """Kernels often make an empty tensor, and leave its size to `resize_` or to an op's `out=`."""
        if isinstance(tensor, torch.Tensor):
            storage = tensor.untyped_storage()
            entry = getattr(storage, _ENTRY, None)
            if entry and entry.step.size_bytes != storage.nbytes():
                self._enter(storage)
