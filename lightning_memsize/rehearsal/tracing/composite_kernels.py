"""Follows a kernel that is written in other ops, as it runs on meta tensors, to learn what it allocates and when."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import (
    DispatchMode,
    Op,
    Schema,
    portable_key,
    run_kernel,
    schema_of,
    tree_leaves,
)
from lightning_memsize.rehearsal.kernels.registry import Output, ScratchStep, Temporary

_LIFETIME_ATTRIBUTE = "lightning_memsize_lifetime"

InnerOpRunner = Callable[
    [Op, tuple[Any, ...], dict[str, Any], bool], tuple[Any, list[torch.Tensor], Sequence[ScratchStep]]
]
"""Takes an op, its args and kwargs, and whether to decompose it. Returns its result, its new tensors and its steps."""


class _Lifetime:
    """Adds a Temporary to a list of steps when it is made, and again when it dies.

    It is an attribute of a meta storage, and so dies with that storage.
    """

    def __init__(self, steps: list[ScratchStep], size_bytes: int) -> None:
        self._steps = steps
        self.temporary = Temporary(size_bytes)
        steps.append(self.temporary)

    def __del__(self) -> None:
        self._steps.append(self.temporary)


class KernelFollower(DispatchMode):
    """Runs one kernel on meta tensors, and lists what the ops inside it allocate and free.

    Each tensor that an inner op makes counts as a Temporary for as long as its storage lives, and each inner op adds
    its own temporaries and workspaces. The tensors that the kernel returns become its Outputs.
    """

    def __init__(self, run_inner_op: InnerOpRunner) -> None:
        super().__init__()
        self._run_inner_op = run_inner_op
        self._steps: list[ScratchStep] = []
        self._decomposes_next_op = True

    def follow(self, kernel: Callable[[], Any]) -> tuple[Any, list[ScratchStep]]:
        """Run the kernel, and return its result and its steps."""
        with self:
            result = kernel()

        returned = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        output_for_temporary: dict[ScratchStep, ScratchStep] = {}
        for position, tensor in enumerate(returned):
            if lifetime := _lifetime_of(tensor.untyped_storage()):
                output_for_temporary.setdefault(lifetime.temporary, Output(position))
        return result, [output_for_temporary.get(step, step) for step in self._steps]

    def call_without_decomposing(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call an op from inside its own decomposition, which would otherwise start over."""
        self._decomposes_next_op = False
        return op(*args, **kwargs)

    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = schema_of(op)
        decompose = self._decomposes_next_op
        self._decomposes_next_op = True
        if key := _key_to_follow_inline(op, schema):
            with self:
                return run_kernel(op, key, args, kwargs)

        result, new_tensors, steps = self._run_inner_op(op, args, kwargs, decompose)
        if schema.written:
            for leaf in tree_leaves(result):
                self._track_growth(leaf)
        self._add_steps(steps, new_tensors)
        return result

    def _add_steps(self, steps: Sequence[ScratchStep], new_tensors: list[torch.Tensor]) -> None:
        """Add the steps of an inner op to those of the kernel."""
        # A plan is shared by every call with these shapes, while a Temporary stands for one allocation.
        copies = {step: dataclasses.replace(step) for step in steps if isinstance(step, Temporary)}
        for step in steps:
            if isinstance(step, Output):
                self._track(new_tensors[step.position].untyped_storage())
            elif isinstance(step, Temporary):
                self._steps.append(copies[step])
            else:
                self._steps.append(step)

    def _track(self, storage: torch.UntypedStorage) -> None:
        """Count the storage, at its present size, from now until it dies. An earlier count of it ends."""
        setattr(storage, _LIFETIME_ATTRIBUTE, _Lifetime(self._steps, storage.nbytes()))

    def _track_growth(self, value: Any) -> None:
        """Count a tensor's storage anew if its size has changed. Any other value is left alone.

        Kernels often make an empty tensor, and leave its size to `resize_` or to an op's `out=`.
        """
        if not isinstance(value, torch.Tensor):
            return
        storage = value.untyped_storage()
        lifetime = _lifetime_of(storage)
        if lifetime is not None and lifetime.temporary.size_bytes != storage.nbytes():
            self._track(storage)


def _lifetime_of(storage: torch.UntypedStorage) -> _Lifetime | None:
    return getattr(storage, _LIFETIME_ATTRIBUTE, None)


def _key_to_follow_inline(op: Op, schema: Schema) -> str | None:
    """Return the dispatch key of an inner op's kernel, if that is to be followed as part of the outer kernel."""
    if schema.composite:
        return "CompositeImplicitAutograd"
    if schema.has_out:
        # A plan could not say at which moment the kernel resizes its `out=` argument.
        return portable_key(op)
    return None
