"""A hook for the moment after the user's setup and before the weights move, which Lightning lacks."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import ignore, patch


class SetupHook:
    """Calls `before` once, just before `strategy.setup`, and `after` once the optimizers exist.

    Make it in `Callback.setup`, and call `remove` if the run ends before it gets that far.
    """

    def __init__(self, trainer: Trainer, before: Callable[[], None], after: Callable[[], None]) -> None:
        self.pending = True
        self._before, self._after = before, after
        self._patch = patch(Effect.SETUP_HOOK, trainer.strategy, "setup", self._setup)

    def remove(self) -> None:
        self.pending = False
        self._patch.undo()

    def _setup(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Another patch on top of ours keeps it in place for later runs.
        before, after = (self._before, self._after) if self.pending else (ignore, ignore)
        self.remove()
        before()
        original(*args, **kwargs)
        after()
