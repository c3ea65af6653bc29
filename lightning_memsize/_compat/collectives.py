"""Collectives that never communicate: they answer as if every rank held what this one holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import ignore, patches
from lightning_memsize._compat.torch_distributed import GATHERS, OTHER_COLLECTIVES, POINT_TO_POINT


class _Done:
    """The Work of a collective that is over at once."""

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


def _unchanged(original: Any, group: Any, tensors: Any = None, *args: Any, **kwargs: Any) -> _Done:
    return _Done(tensors)


def _gather(original: Any, group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> _Done:
    """Fill the outputs with copies of the input, so that gathered lengths and objects can be read."""
    with torch.no_grad():
        if isinstance(outputs, torch.Tensor) and isinstance(inputs, torch.Tensor):
            if outputs.numel() == group.size() * inputs.numel():
                outputs.view(group.size(), *inputs.shape).copy_(inputs)
        elif isinstance(inputs, torch.Tensor):
            for output in outputs:
                if output.shape == inputs.shape:
                    output.copy_(inputs)
        else:
            for output, tensor in zip(outputs, inputs, strict=False):
                _gather(original, group, output, tensor)
    return _Done(outputs)


@contextmanager
def silent_collectives(on_point_to_point: Callable[[], None]) -> Iterator[None]:
    """Answer this thread's collectives locally, on every process group."""

    def point_to_point(*args: Any, **kwargs: Any) -> _Done:
        on_point_to_point()
        return _Done()

    replacements: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(GATHERS, _gather),
        **dict.fromkeys(OTHER_COLLECTIVES, _unchanged),
        **dict.fromkeys(POINT_TO_POINT, point_to_point),
    }
    places = {(dist.ProcessGroup, name): each for name, each in replacements.items() if name in vars(dist.ProcessGroup)}
    # A receiver would otherwise unpickle bytes that nobody wrote.
    with patches(Effect.ONE_RANK, {**places, (dist, "broadcast_object_list"): ignore}):
        yield
