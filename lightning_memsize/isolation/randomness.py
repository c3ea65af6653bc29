"""Drawing random numbers without changing those that the run, or any other thread, will get."""

import copy
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_memsize._compat.torch_dispatch import DispatchMode, Op
from lightning_memsize.isolation.threads import frames_of_other_threads
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import patch

# The modules whose functions are methods of one hidden generator, by that generator.
_GLOBAL = {id(each.random.__self__): each for each in (random, np.random)}


class _Private(threading.local):
    generator: torch.Generator | None = None


_private = _Private()


@contextmanager
def isolated_rng() -> Iterator[None]:
    """Leave the Python, NumPy and torch random states as if the block had not run.

    Putting them back catches every way to draw, but would make other threads repeat their draws. So while any other
    thread runs the user's code, this one gets generators of its own.
    """
    has_company = _private.generator or frames_of_other_threads() or any(map(_is_in_a_pool, threading.enumerate()))
    with _own_generators() if has_company else _rewound():
        yield


def _is_in_a_pool(thread: threading.Thread) -> bool:
    return thread.name.startswith("ThreadPoolExecutor") and thread is not threading.current_thread()


@contextmanager
def _rewound() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()  # Effect.REWOUND_RNG
    # Asking for the state of a GPU that is not in use yet would start CUDA, which breaks forking launchers.
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _own_generators() -> Iterator[None]:
    generator = torch.Generator().set_state(torch.get_rng_state())
    with ExitStack() as stack:
        for module in _GLOBAL.values():
            shared = _owner(module.random)
            own = copy.deepcopy(shared)
            for name in module.__all__:
                if name in ("seed", "get_state", "set_state") or _owner(getattr(module, name)) is shared:
                    with suppress(AttributeError):
                        stack.enter_context(patch(Effect.OWN_RNG, module, name, partial(_instead, getattr(own, name))))
        for name, method in (
            ("manual_seed", "manual_seed"),
            ("get_rng_state", "get_state"),
            ("set_rng_state", "set_state"),
        ):
            for owner in (torch, torch.random):
                stack.enter_context(patch(Effect.OWN_RNG, owner, name, partial(_instead, getattr(generator, method))))
        stack.callback(setattr, _private, "generator", _private.generator)
        _private.generator = generator
        stack.enter_context(_OwnDraws())
        yield


def _owner(function: Any) -> Any:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return getattr(function, "__self__", None)


def _instead(method: Callable[..., Any], original: Any, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


def redirected(function: Any) -> Any:
    """For a name from `from random import ...`, what its module now has under that name. Anything else as it is."""
    module = _GLOBAL.get(id(getattr(function, "__self__", None)))
    return function if module is None else getattr(module, function.__name__, function)


def run_op(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run it, with this thread's own generator if it has one and the op takes one."""
    if _private.generator and torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
        with suppress(RuntimeError):
            return op.overloadpacket(*args, **{**kwargs, "generator": _private.generator})
    return op(*args, **kwargs)


class _OwnDraws(DispatchMode):
    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return run_op(op, args, kwargs or {})
