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
    """Adapt modules without importing them: at once if they are loaded, and otherwise when they are first imported.

    `adapters` lists functions under the names of modules. Each takes its module and returns a context, which stays
    entered until this context ends. The scope of `effect` decides whose imports are noticed.
    """
    pending = dict(adapters)
    entered = ExitStack()

    def adapt_if_loaded(name: str) -> None:
        if not sys.modules.get(name):
            return
        for adapter in pending.pop(name, ()):
            entered.enter_context(adapter(sys.modules[name]))

    def load_and_adapt(original: Callable[..., Any], name: str, *args: Any) -> Any:
        # A module that is still being imported also comes through here, and is not ready to be adapted.
        is_first_import = name not in sys.modules
        module = original(name, *args)
        if is_first_import:
            adapt_if_loaded(name)
        return module

    with entered, patch(effect, *first_import(), load_and_adapt):
        for name in adapters:
            adapt_if_loaded(name)
        yield
