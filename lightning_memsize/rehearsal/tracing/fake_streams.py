"""Streams, events and generators of the planned card. Nothing runs on them, so there is nothing to wait for."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, answer, ignore, patch
from lightning_memsize.rehearsal.tracing.context import TraceContext

# torch hands streams out from a pool of this size. Lower numbers than the first are those of the strategies.
_POOL, _FIRST = 32, 100
_REAL = (torch.Stream, torch.Event, torch.cuda.Event)
_REAL_GENERATOR = torch.Generator


class _Planned(threading.local):
    context: TraceContext
    current: "Stream"
    numbers: Iterator[int]


_planned = _Planned()


class Event:
    record = wait = synchronize = staticmethod(ignore)
    query = staticmethod(answer(True))
    elapsed_time = staticmethod(answer(1.0))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


class Stream:
    """The allocator keeps each stream's blocks apart, so the ledger is told which one is current."""

    wait_event = wait_stream = synchronize = staticmethod(ignore)
    query, is_capturing = staticmethod(answer(True)), staticmethod(answer(False))
    cuda_stream = priority = 0

    def __init__(self, *args: Any, stream_id: int | None = None, **kwargs: Any) -> None:
        self.stream_id = _FIRST + next(_planned.numbers) % _POOL if stream_id is None else stream_id
        self.device = _planned.context.device
        self._outer: list[Stream] = []

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def __enter__(self) -> "Stream":
        self._outer.append(_planned.current)
        _switch_to(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _switch_to(self._outer.pop())


def _switch_to(stream: Stream) -> None:
    _planned.current, _planned.context.ledger.stream = stream, stream.stream_id


class _Generator(torch.Generator):
    """It runs on the CPU, and says that it is on the card."""

    shown: torch.device
    device = property(lambda self: self.shown)


def _generator(device: Any = "cpu") -> torch.Generator:
    generator = _Generator()
    generator.shown = torch.device(device)
    return generator


def stand_in_for(value: Any) -> Any:
    """For a real stream, event or GPU's generator that the module holds. Anything else is returned as it is."""
    if type(value) is _REAL_GENERATOR and value.device.type != "cpu":
        return _generator(value.device)
    if not hasattr(_planned, "context") or not issubclass(type(value), _REAL):
        return value
    return Stream(stream_id=None if value.stream_id else 0) if hasattr(value, "stream_id") else Event()


def _replaced(owner: Any, name: str, fake: type, make: Callable[..., Any]) -> Patch:
    """A class whose instances come from `make` in a rehearsal. A function in its place would break `isinstance`."""
    real = getattr(owner, name)

    class Meta(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not replacement:
                return super().__call__(*args, **kwargs)
            on_host = "cpu" in map(str, (*args, *kwargs.values())) or (fake is _Generator and not (args or kwargs))
            return (make if hasattr(_planned, "context") and not on_host else real)(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), (real, fake) if cls is replacement else cls)

    replacement = Meta(name, (real,), {"__module__": real.__module__})
    return Patch(Effect.FAKE_STREAMS, owner, name, replacement)


@contextlib.contextmanager
def fake_streams(context: TraceContext) -> Iterator[None]:
    _planned.context, _planned.numbers = context, itertools.count()
    default = _planned.current = Stream(stream_id=0)
    functions: dict[str, Callable[..., Any]] = {
        "current_stream": lambda *args, **kwargs: _planned.current,
        "default_stream": answer(default),
        "set_stream": lambda original, stream: _switch_to(stream),
        "stream": lambda original, stream: stream or contextlib.nullcontext(),
    }
    with contextlib.ExitStack() as stack:
        stack.callback(vars(_planned).clear)
        for owner in (torch.cuda, torch.accelerator):
            for name in functions.keys() & vars(owner).keys():
                stack.enter_context(patch(Effect.FAKE_CUDA, owner, name, functions[name]))
        stack.enter_context(patch(Effect.FAKE_CUDA, torch.Tensor, "record_stream", ignore))
        for owner, kind in itertools.product((torch, torch.cuda), (Stream, Event)):
            stack.enter_context(_replaced(owner, kind.__name__, kind, kind))
        stack.enter_context(_replaced(torch, "Generator", _Generator, _generator))
        yield
