"""Changing a library as soon as it is imported, through the interpreter's private entry point for first imports."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.one_time import first_import
from lightning_memsize._compat.patching import patch


@contextmanager
def adapted(
    adapters: dict[str, list[Callable[[Any], AbstractContextManager[object]]]], effect: Effect = Effect.LIBRARIES
) -> Iterator[None]:
    """Enter each adapter on the module that it is listed under, now or when that is first imported."""
    waiting = dict(adapters)

    def adapt(name: str) -> None:
        for adapter in waiting.pop(name, ()) if sys.modules.get(name) else ():
            stack.enter_context(adapter(sys.modules[name]))

    def load(original: Callable[..., Any], name: str, *args: Any) -> Any:
        is_new = name not in sys.modules
        module = original(name, *args)
        if is_new:
            adapt(name)
        return module

    with ExitStack() as stack, patch(effect, *first_import(), load):
        for name in adapters:
            adapt(name)
        yield
