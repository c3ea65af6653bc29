"""The savings of a live run: checkpointed blocks, a chunked loss, and more checkpointing when memory runs short."""

from collections import deque
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, patch
from lightning_memsize.micro_batches.replacement import Replacement
from lightning_memsize.records.savings import NO_SAVINGS, Reserve, SavingsPlan
from lightning_memsize.report import savings as words
from lightning_memsize.step_savings import call_with_savings


class LiveSavings(Replacement):
    """Wraps the strategy's training and validation steps, so that the module is changed only while one of them runs.

    Every hook between steps, and so every checkpoint, copy and export, finds the module as the user has made it.
    """

    def __init__(self, trainer: Trainer, warn: Callable[[str], None]) -> None:
        self.current = NO_SAVINGS
        self.lower_bytes = 0
        """By how much the planned step's peak is lower than in the plan, through the reserves that were taken."""
        self._trainer = trainer
        self._warn = warn
        self._reserves: deque[Reserve] = deque()
        self._patches: list[Patch] = []

    def follow(self, plan: SavingsPlan) -> None:
        """Put a plan into effect, until `close`. Call this at most once."""
        self.current = plan.savings
        self._reserves = deque(plan.reserves)
        for step_name in ("training_step", "validation_step"):
            self._patches.append(patch(Effect.SAVINGS, self._trainer.strategy, step_name, self))

    def __call__(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.current:
            return step(*args, **kwargs)
        return call_with_savings(self._trainer.lightning_module, self.current, step, *args, **kwargs)

    @property
    def has_reserve(self) -> bool:
        """Whether there is more that could be checkpointed."""
        return bool(self._reserves)

    def take_reserve(self) -> None:
        """Checkpoint more from now on."""
        self.current, self.lower_bytes = self._reserves.popleft()

    def report(self, *, ran_out: bool) -> None:
        """Warn that a reserve has been taken for the running batch, before or after it `ran_out` of memory."""
        self._warn(words.took_more(self.current, self._trainer.global_step, ran_out=ran_out))

    def close(self) -> None:
        """Undo the patches."""
        while self._patches:
            self._patches.pop().undo()
