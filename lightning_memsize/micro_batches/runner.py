"""Puts micro-batches into a live Trainer's loops. Its loaders, its counters and its batch hooks see no change."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_steps import StepParts, closure_maker
from lightning_memsize._compat.out_of_memory import add_note, has_note, is_out_of_memory
from lightning_memsize._compat.patching import Patch, patch
from lightning_memsize.micro_batches.batch_run import BatchRun
from lightning_memsize.micro_batches.loop import LoopState, Observer
from lightning_memsize.micro_batches.training import TrainingRun
from lightning_memsize.records.trace import STEPS
from lightning_memsize.report import micro_batches as words


class Runner:
    """Has a Loop for each of these roles whose step can run more than once for a batch."""

    def __init__(self, trainer: Trainer, roles: list[str], observer: Observer, warn: Callable[[str], None]) -> None:
        self._trainer = trainer
        self._obstacles = {role: obstacle_to_cutting(trainer.lightning_module, role) for role in roles}
        self.loops = {role: LoopState(trainer, role, observer, warn) for role in roles if not self._obstacles[role]}
        self._patches: list[Patch] = [self._install(loop) for loop in self.loops.values()]

    def _install(self, loop: LoopState) -> Patch:
        if loop.role == "fit":
            return patch(Effect.CUTTING, *closure_maker(self._trainer), _Closures(loop))
        return patch(Effect.CUTTING, self._trainer.strategy, loop.step, _Steps(loop))

    def explain(self, error: BaseException) -> None:
        """Say on an error that ends the run why it was not survived, or that another rank has given up."""
        if has_note(error, words.NOT_RECOVERED):
            return
        if reason := next(filter(None, (loop.ranks.reason_of_another() for loop in self.loops.values())), None):
            add_note(error, reason)
        elif is_out_of_memory(error):
            role = "fit" if self._trainer.training else list(self._obstacles)[-1]
            add_note(error, words.not_recovered(self._obstacles.get(role) or words.OUTSIDE_THE_STEP))

    def close(self) -> None:
        while self._patches:
            self._patches.pop().undo()


def obstacle_to_cutting(module: Any, role: str) -> str | None:
    step = getattr(module, STEPS.get(role, "validation_step"))
    if "dataloader_iter" in inspect.signature(step).parameters:
        return "its step takes dataloader_iter"
    if role == "fit" and not module.automatic_optimization:
        return "under manual optimization the step also updates the weights"
    return None


class _InPlaceOf:
    """Spawned loader workers may be sent a pickle of the Trainer, and have no use for the loop."""

    def __init__(self, loop: LoopState) -> None:
        self._loop = loop

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_call,)


def _call(original: Callable[..., Any], *args: Any) -> Any:
    return original(*args)


class _Closures(_InPlaceOf):
    def __call__(self, make: Callable[..., Any], kwargs: dict[str, Any], *args: Any) -> Any:
        closure = make(kwargs, *args)
        parts = StepParts(self._loop.trainer, closure, kwargs)
        closure.closure = lambda *_, **__: TrainingRun(self._loop, parts).train()
        return closure


class _Steps(_InPlaceOf):
    def __call__(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        return BatchRun(self._loop, batch).infer(lambda samples: step(samples, *args))
