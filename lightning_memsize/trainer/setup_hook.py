"""The moment after the user's setup and before the weights move, for which Lightning has no hook."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def shadow(owner: Any, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Hide a method of one object behind `replacement`, and return what takes that back."""
    # Not a closure, because spawned loader workers may be sent a pickle of the Trainer.
    undo = partial(_reveal, owner, name, replacement, vars(owner).get(name))
    vars(owner)[name] = replacement
    return undo


def _reveal(owner: Any, name: str, replacement: Callable[..., Any], hidden: Any) -> None:
    attributes = vars(owner)
    if attributes.get(name) is replacement:
        del attributes[name]
        if hidden is not None:
            attributes[name] = hidden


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
