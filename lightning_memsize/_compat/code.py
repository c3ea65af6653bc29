"""The user's own functions that some classes lead to."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from lightning_memsize._compat.origins import Origin, origin_of


def code_reached(*classes: type) -> list[CodeType]:
    """Return the code of their methods, of functions nested in those, and of the user's functions that they name."""
    found: dict[CodeType, None] = {}
    waiting = [member for cls in classes for base in cls.__mro__ for member in vars(base).values()]
    while waiting:
        member = waiting.pop()
        if isinstance(member, property):
            waiting.append(member.fget)
        elif isinstance(member, classmethod | staticmethod):
            waiting.append(member.__func__)
        elif type(member) is FunctionType:
            function = inspect.unwrap(member)
            code = getattr(function, "__code__", None)
            if code is not None and code not in found and origin_of(code.co_filename) is not Origin.FRAMEWORK:
                for part in _with_nested(code):
                    found[part] = None
                    waiting += _users_functions_named(part, function.__globals__)
    return list(found)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _users_functions_named(code: CodeType, scope: dict[str, Any]) -> list[FunctionType]:
    named = [scope.get(name) for name in code.co_names]
    modules = [value for value in named if type(value) is ModuleType]
    named += [vars(module).get(name) for module in modules for name in code.co_names]
    functions = (value for value in named if type(value) is FunctionType)
    return [function for function in functions if origin_of(function.__code__.co_filename) is Origin.USER]
