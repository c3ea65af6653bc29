"""This module adds a hook that Lightning lacks, for the moment after the user's setup and before the weights move."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch


class SetupHook:
    """A patch that calls `before` once, just before `strategy.setup`, and `after` once the optimizers exist.

    Make it in `Callback.setup`, and call `remove` if the run ends before it gets that far.
    """

    def __init__(self, trainer: Trainer, before: Callable[[], None], after: Callable[[], None]) -> None:
        self.pending = True
        """Whether `before` has yet to be called."""
        self._before = before
        self._after = after
        self._patch = patch(Effect.SETUP_HOOK, trainer.strategy, "setup", self._setup)

    def remove(self) -> None:
        """Undo the patch. If the hook has not run, it never will."""
        self.pending = False
        self._patch.undo()

    def _setup(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Someone else's patch on top of ours keeps ours in place, and a later run then comes here too.
        is_due = self.pending
        self.remove()
        if is_due:
            self._before()
        original(*args, **kwargs)
        if is_due:
            self._after()
