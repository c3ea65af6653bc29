"""Collectives that never communicate.

A gather answers as if every rank held what this rank holds. Any other collective leaves its tensors as they are.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import ignore, patches
from lightning_memsize._compat.torch_distributed import GATHERS, OTHER_COLLECTIVES, POINT_TO_POINT


class _FinishedWork:
    """A stand-in for the `torch.distributed.Work` of a collective that has already finished."""

    def __init__(self, result: Any = None) -> None:
        self._result = result

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._result)
        return future


def _leave_unchanged(original: Any, group: Any, tensors: Any = None, *args: Any, **kwargs: Any) -> _FinishedWork:
    return _FinishedWork(tensors)


def _gather_copies(original: Any, group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> _FinishedWork:
    """Fill the outputs of a gather with copies of the input, so that gathered lengths and objects can be read."""
    with torch.no_grad():
        _copy_for_each_rank(group, outputs, inputs)
    return _FinishedWork(outputs)


def _copy_for_each_rank(group: Any, outputs: Any, inputs: Any) -> None:
    """Copy the input to each rank's part of the outputs. An output of another size is left as it is."""
    if not isinstance(inputs, torch.Tensor):
        # A list of inputs, each with its own outputs.
        for output, tensor in zip(outputs, inputs, strict=False):
            _copy_for_each_rank(group, output, tensor)
    elif isinstance(outputs, torch.Tensor):
        # One tensor for all ranks.
        if outputs.numel() == group.size() * inputs.numel():
            outputs.view(group.size(), *inputs.shape).copy_(inputs)
    else:
        # One tensor for each rank.
        for output in outputs:
            if output.shape == inputs.shape:
                output.copy_(inputs)


@contextmanager
def silent_collectives(on_point_to_point: Callable[[], None]) -> Iterator[None]:
    """Answer this thread's collectives locally, on every process group.

    A send or a receive has no local answer, so it calls `on_point_to_point` and does nothing else.
    """

    def point_to_point(*args: Any, **kwargs: Any) -> _FinishedWork:
        on_point_to_point()
        return _FinishedWork()

    by_method: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(GATHERS, _gather_copies),
        **dict.fromkeys(OTHER_COLLECTIVES, _leave_unchanged),
        **dict.fromkeys(POINT_TO_POINT, point_to_point),
    }
    replacements: dict[tuple[Any, str], Callable[..., Any]] = {}
    for name, replacement in by_method.items():
        # Each release of torch has only some of the methods.
        if name in vars(dist.ProcessGroup):
            replacements[dist.ProcessGroup, name] = replacement
    # A receiver would otherwise unpickle bytes that nobody wrote.
    replacements[dist, "broadcast_object_list"] = ignore
    with patches(Effect.ONE_RANK, replacements):
        yield


@contextmanager
def watching_collectives(on_collective: Callable[[], None]) -> Iterator[None]:
    """Call `on_collective` before each of this thread's collectives, sends and receives."""

    def watched(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        on_collective()
        return original(*args, **kwargs)

    places = []
    if dist.is_available():
        names = (*GATHERS, *OTHER_COLLECTIVES, *POINT_TO_POINT)
        places = [(dist.ProcessGroup, name) for name in names if name in vars(dist.ProcessGroup)]
    with patches(Effect.ONE_RANK, dict.fromkeys(places, watched)):
        yield
