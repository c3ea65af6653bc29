"""This module has the object that takes the place of one that could not be sent to another process."""

from typing import Any, NoReturn

# The original types of the placeholders that were called. The dict serves as a set that keeps its order.
_called_type_names: dict[str, None] = {}


class PlaceholderError(Exception):
    """Code needed a real value from an object that could not be sent to the process that plans."""


class Placeholder:
    """An object that does nothing: it takes any call, attribute, assignment or `with`, and has no value.

    Code that only reports to the object, as to a logger or a socket, goes on. Code that would compute with a made-up
    value raises `PlaceholderError` instead.
    """

    def __init__(self, type_name: str) -> None:
        self.original_type_name = type_name

    def __repr__(self) -> str:
        return f"<placeholder for {self.original_type_name}>"

    def __getattr__(self, name: str) -> "Placeholder":
        # Libraries probe for protocols such as `__array_interface__` and `__wrapped__`. Our own attribute is missing
        # while a placeholder is being copied, and looking it up below would then never end.
        if name.startswith("__") or name == "original_type_name":
            raise AttributeError(name)
        return Placeholder(self.original_type_name)

    def __call__(self, *args: Any, **kwargs: Any) -> "Placeholder":
        _called_type_names[self.original_type_name] = None
        return Placeholder(self.original_type_name)

    def __enter__(self) -> "Placeholder":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PlaceholderError(
            f"a value is needed from a {self.original_type_name}, which could not be sent to the process that plans"
        )

    # Every operation whose result would be a made-up value.
    __iter__ = __next__ = __len__ = __contains__ = __getitem__ = __bool__ = __fspath__ = __array__ = _refuse
    __int__ = __float__ = __complex__ = __index__ = __round__ = __neg__ = __abs__ = __invert__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __and__ = __rand__ = __or__ = __ror__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = _refuse


def used_placeholders() -> list[str]:
    """Return the original types of the placeholders that were called in this process, in the order of first use."""
    return list(_called_type_names)
