"""The moment after the user's setup and before the weights move, for which Lightning has no hook."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def shadow(owner: Any, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Hide a method of one object behind `replacement`, and return what takes that back."""
    attributes = vars(owner)
    hidden = attributes.get(name)
    attributes[name] = replacement

    def undo() -> None:
        if attributes.get(name) is replacement:
            del attributes[name]
            if hidden is not None:
                attributes[name] = hidden

    return undo


@contextmanager
def shadowed(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    undo = shadow(owner, name, replacement)
    try:
        yield
    finally:
        undo()


def before_strategy_setup(
    trainer: Trainer, action: Callable[[], None], afterwards: Callable[[], None] | None = None
) -> Callable[[], None]:
    """Run `action` once, just before `strategy.setup`, and `afterwards` once the optimizers exist.

    Call this from `Callback.setup`, and call what it returns if the run ends before it gets there.
    """
    original = trainer.strategy.setup

    def setup(*args: Any, **kwargs: Any) -> None:
        undo()
        action()
        original(*args, **kwargs)
        if afterwards is not None:
            afterwards()

    undo = shadow(trainer.strategy, "setup", setup)
    return undo
