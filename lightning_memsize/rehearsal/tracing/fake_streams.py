"""Streams, events and generators of the target GPU. Nothing runs on them, so there is nothing to wait for."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, answer, ignore, patch
from lightning_memsize.rehearsal.tracing.context import TraceContext

_DEFAULT_STREAM_ID = 0
# The numbers below this one are left for the streams of the strategies.
_FIRST_POOLED_STREAM_ID = 100
# torch hands streams out from a pool of this size.
_STREAM_POOL_SIZE = 32

# These are kept from the time of import, since a rehearsal replaces the names in torch.
_REAL_STREAMS_AND_EVENTS = (torch.Stream, torch.Event, torch.cuda.Event)
_REAL_GENERATOR = torch.Generator


class _ThreadState(threading.local):
    """The fake streams of one thread. The attributes exist only inside `fake_streams`, and only on its thread."""

    context: TraceContext
    current_stream: "Stream"
    stream_counter: Iterator[int]

    @property
    def is_active(self) -> bool:
        return hasattr(self, "context")


_state = _ThreadState()


class Event:
    """Stands in for a CUDA event, which has always happened."""

    record = staticmethod(ignore)
    wait = staticmethod(ignore)
    synchronize = staticmethod(ignore)
    query = staticmethod(answer(True))
    elapsed_time = staticmethod(answer(1.0))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


class Stream:
    """Stands in for a CUDA stream.

    The allocator never gives one stream's blocks to another, so the ledger is told which stream is current.
    """

    wait_event = staticmethod(ignore)
    wait_stream = staticmethod(ignore)
    synchronize = staticmethod(ignore)
    query = staticmethod(answer(True))
    is_capturing = staticmethod(answer(False))
    cuda_stream = 0
    priority = 0

    def __init__(self, *args: Any, stream_id: int | None = None, **kwargs: Any) -> None:
        if stream_id is None:
            stream_id = _FIRST_POOLED_STREAM_ID + next(_state.stream_counter) % _STREAM_POOL_SIZE
        self.stream_id = stream_id
        self.device = _state.context.device
        self._outer_streams: list[Stream] = []
        """The stream to go back to at the end of each open `with` block on this one."""

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def __enter__(self) -> "Stream":
        self._outer_streams.append(_state.current_stream)
        _switch_to(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _switch_to(self._outer_streams.pop())


def _switch_to(stream: Stream) -> None:
    _state.current_stream = stream
    _state.context.ledger.stream = stream.stream_id


class _Generator(torch.Generator):
    """A generator that runs on the CPU, and says that it is on the GPU."""

    claimed_device: torch.device
    device = property(lambda self: self.claimed_device)


def _make_generator(device: Any = "cpu") -> torch.Generator:
    generator = _Generator()
    generator.claimed_device = torch.device(device)
    return generator


def stand_in_for(value: Any) -> Any:
    """Return the stand-in for a real stream, event or GPU generator that a module holds, and any other value as it is.

    Streams and events are replaced only inside `fake_streams`.
    """
    if type(value) is _REAL_GENERATOR and value.device.type != "cpu":
        return _make_generator(value.device)
    if not _state.is_active or not issubclass(type(value), _REAL_STREAMS_AND_EVENTS):
        return value
    if not hasattr(value, "stream_id"):
        return Event()
    if value.stream_id == _DEFAULT_STREAM_ID:
        return Stream(stream_id=_DEFAULT_STREAM_ID)
    return Stream()


def _is_for_host(fake_class: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a constructor's arguments ask for an object on the CPU, which needs no stand-in."""
    arguments = (*args, *kwargs.values())
    if fake_class is _Generator and not arguments:
        return True  # A generator is on the CPU by default, unlike a stream or an event.
    return "cpu" in map(str, arguments)


def _replace_class(owner: Any, name: str, fake_class: type, make_fake: Callable[..., Any]) -> Patch:
    """Replace the class `owner.name` by one that returns `make_fake(...)` when it is called in a rehearsal.

    A plain function in the class's place would break `isinstance`, and code that derives from it. A class that is
    derived from the replacement behaves as usual.
    """
    real_class = getattr(owner, name)

    class Meta(type(real_class)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not replacement:
                return super().__call__(*args, **kwargs)
            if _state.is_active and not _is_for_host(fake_class, args, kwargs):
                return make_fake(*args, **kwargs)
            return real_class(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            if cls is replacement:
                return issubclass(type(instance), (real_class, fake_class))
            return issubclass(type(instance), cls)

    replacement = Meta(name, (real_class,), {"__module__": real_class.__module__})
    return Patch(Effect.FAKE_STREAMS, owner, name, replacement)


def _current_stream(*args: Any, **kwargs: Any) -> Stream:
    return _state.current_stream


def _set_stream(original: Any, stream: Stream) -> None:
    _switch_to(stream)


def _stream_context(original: Any, stream: Stream | None) -> contextlib.AbstractContextManager[object]:
    return stream or contextlib.nullcontext()


@contextlib.contextmanager
def fake_streams(context: TraceContext) -> Iterator[None]:
    """Give this thread fake streams, events and GPU generators for the length of a `with` block."""
    _state.context = context
    _state.stream_counter = itertools.count()
    default_stream = Stream(stream_id=_DEFAULT_STREAM_ID)
    _state.current_stream = default_stream
    replacements: dict[str, Any] = {
        "current_stream": _current_stream,
        "default_stream": answer(default_stream),
        "set_stream": _set_stream,
        "stream": _stream_context,
    }
    with contextlib.ExitStack() as stack:
        stack.callback(vars(_state).clear)
        for owner in (torch.cuda, torch.accelerator):
            for name, replacement in replacements.items():
                if name in vars(owner):
                    stack.enter_context(patch(Effect.FAKE_CUDA, owner, name, replacement))
        stack.enter_context(patch(Effect.FAKE_CUDA, torch.Tensor, "record_stream", ignore))
        for owner in (torch, torch.cuda):
            stack.enter_context(_replace_class(owner, "Stream", Stream, Stream))
            stack.enter_context(_replace_class(owner, "Event", Event, Event))
        stack.enter_context(_replace_class(torch, "Generator", _Generator, _make_generator))
        yield
