"""Long lists and dicts whose items are copied only when they are used."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

_COPIES = "_memsize_copies"


class _Lazy:
    copier: Callable[[], Any]

    def _own(self, item: Any) -> Any:
        """The same copy each time. An item that is a copy already stays as it is."""
        state = vars(self)
        copier = state.get(_COPIES) or state.setdefault(_COPIES, type(self).copier())
        duplicate = copier.copy(item)
        copier.share(duplicate)
        return duplicate

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)  # type: ignore[misc]
        return list(map(self._own, item)) if isinstance(key, slice) else self._own(item)

    def pop(self, *args: Any) -> Any:
        return self._own(super().pop(*args))  # type: ignore[misc]


class _LazySequence(_Lazy):
    def __iter__(self) -> Iterator[Any]:
        return map(self._own, super().__iter__())  # type: ignore[misc]

    def __reversed__(self) -> Iterator[Any]:
        return map(self._own, super().__reversed__())  # type: ignore[misc]


class _LazyMapping(_Lazy):
    def get(self, *args: Any) -> Any:
        return self._own(super().get(*args))  # type: ignore[misc]

    def setdefault(self, *args: Any) -> Any:
        return self._own(super().setdefault(*args))  # type: ignore[misc]

    def values(self) -> list[Any]:
        return list(map(self._own, super().values()))  # type: ignore[misc]

    def items(self) -> list[tuple[Any, Any]]:
        return [(key, self._own(item)) for key, item in super().items()]  # type: ignore[misc]


@functools.lru_cache(maxsize=64)
def lazy_class(cls: type, copier: Callable[[], Any]) -> type:
    mixin = _LazyMapping if issubclass(cls, dict) else _LazySequence
    return type(cls.__name__, (mixin, cls), {"copier": copier})
