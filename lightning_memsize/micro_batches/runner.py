"""Putting micro-batches into a live Trainer's loops. Its loaders, its counters and its batch hooks see no change."""

import inspect
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_steps import StepParts, closure_maker
from lightning_memsize._compat.out_of_memory import add_note, has_note, is_out_of_memory
from lightning_memsize._compat.patching import Patch, patch
from lightning_memsize.micro_batches.batch_run import BatchRun
from lightning_memsize.micro_batches.loop import LoopState, Observer
from lightning_memsize.micro_batches.replacement import Replacement
from lightning_memsize.micro_batches.savings import LiveSavings
from lightning_memsize.micro_batches.training import TrainingRun
from lightning_memsize.records.roles import step_name_of
from lightning_memsize.report import micro_batches as words


class Runner:
    """Patches a Trainer so that its batches run in micro-batches, until `close`.

    In training a `TrainingRun` takes the place of the closure that Lightning gives to the optimizer. In the other loops
    a `BatchRun` wraps the strategy's step. A role whose step cannot run more than once for a batch is left as it is.
    """

    def __init__(
        self, trainer: Trainer, roles: list[str], observer: Observer, warn: Callable[[str], None], savings: LiveSavings
    ) -> None:
        self._trainer = trainer
        self._roles = roles
        self._obstacles: dict[str, str] = {}
        """The reason why a role's batches cannot be cut, for each role that has one."""
        self.loops: dict[str, LoopState] = {}
        """The state of each of the other roles."""
        for role in roles:
            obstacle = obstacle_to_cutting(trainer.lightning_module, role)
            if obstacle is None:
                self.loops[role] = LoopState(trainer, role, observer, warn, savings)
            else:
                self._obstacles[role] = obstacle
        self._patches: list[Patch] = [self._install(loop) for loop in self.loops.values()]

    def _install(self, loop: LoopState) -> Patch:
        if loop.role == "fit":
            return patch(Effect.CUTTING, *closure_maker(self._trainer), _Closures(loop))
        return patch(Effect.CUTTING, self._trainer.strategy, loop.step_name, _EvaluationStep(loop))

    def explain(self, error: BaseException) -> None:
        """Add a note to an error that ends the run: why it was not survived, or that another rank has given up."""
        if has_note(error, words.NOT_RECOVERED):
            return
        for loop in self.loops.values():
            if reason := loop.ranks.reason_for_giving_up():
                add_note(error, reason)
                return
        if is_out_of_memory(error):
            # A run has at most one role besides training, and that comes last.
            role = "fit" if self._trainer.training else self._roles[-1]
            obstacle = self._obstacles.get(role, words.OUTSIDE_THE_STEP)
            add_note(error, words.not_recovered(obstacle))

    def close(self) -> None:
        """Undo the patches."""
        while self._patches:
            self._patches.pop().undo()


def obstacle_to_cutting(module: Any, role: str) -> str | None:
    """Return why the module's step for this role cannot run more than once for a batch, or None if it can."""
    step = getattr(module, step_name_of(role))
    # The name of this parameter is how Lightning itself decides to pass an iterator in place of a batch.
    if "dataloader_iter" in inspect.signature(step).parameters:
        return "its step takes dataloader_iter"
    if role == "fit" and not module.automatic_optimization:
        return "under manual optimization the step also updates the weights"
    return None


class _OfOneLoop(Replacement):
    """A replacement that runs the batches of one loop."""

    def __init__(self, loop: LoopState) -> None:
        self._loop = loop


class _Closures(_OfOneLoop):
    """Makes Lightning's closure for a training batch, and has that run a new `TrainingRun` each time it is called."""

    def __call__(self, make_closure: Callable[..., Any], kwargs: dict[str, Any], *args: Any) -> Any:
        closure = make_closure(kwargs, *args)
        parts = StepParts(self._loop.trainer, closure, kwargs)
        closure.closure = lambda *_, **__: TrainingRun(self._loop, parts).train()
        return closure


class _EvaluationStep(_OfOneLoop):
    """Runs the strategy's validation, test or prediction step through a `BatchRun`."""

    def __call__(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        return BatchRun(self._loop, batch).infer(lambda micro_batch: step(micro_batch, *args))
