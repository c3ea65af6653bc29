"""This module compares each real batch with the plan, to cut it under an action that scales, or else to warn of it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning_memsize._compat.lightning_loaders import declared_batch_size, loop_of
from lightning_memsize.isolation.child import is_interruption
from lightning_memsize.micro_batches.chooser import Chooser, Loads
from lightning_memsize.micro_batches.loop import CompletedBatch, LoopState, Observer
from lightning_memsize.micro_batches.runner import Runner
from lightning_memsize.micro_batches.savings import LiveSavings
from lightning_memsize.plan.trainer.batch_watch import is_too_large, required_if_oversized, warning_for
from lightning_memsize.plan.trainer.outcome import Outcome
from lightning_memsize.plan.trainer.request import PlanRequest
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.records.notes import describe
from lightning_memsize.records.step_plan import RehearsedPeak, StepPlan
from lightning_memsize.result import Estimate


class LiveBatches:
    """The link between the plan and the batches of the live run.

    Each role that has been planned has a `Chooser`, which predicts the load of a batch from its shapes. What is done
    with the prediction depends on whether the role also has a `LoopState`. It has one under an action that scales,
    if its step can run more than once for a batch:

    - With a `LoopState`, the prediction is handed to that, and the `Runner` cuts the batch inside the step.
    - Without one, the batch runs whole.

    Either way, the first batch that will not fit and cannot be cut gets a warning, and each measured peak corrects
    the chooser's limit. `before_batch` and `after_batch` run in every step, so they make as few calls as they can.
    """

    def __init__(self, request: PlanRequest, observer: Observer, deliver: Callable[[Outcome], None]) -> None:
        self.savings = LiveSavings(request.trainer, self._warn)
        self._request = request
        self._observer = observer
        self._deliver = deliver
        self._runner: Runner | None = None
        self._loops: dict[str, LoopState] = {}
        self._choosers: dict[str, Chooser] = {}
        self._estimate: Estimate | None = None
        self._has_warned_of_batch = False
        self._latest_role: str | None = None
        self._uncut_batch: CompletedBatch | None = None
        """The load of the running batch, if its role has no `LoopState` to report that."""

    def install(self) -> None:
        """Under an action that scales, patch the Trainer's loops so that they can run micro-batches.

        The loops start with an empty plan, so a step that is never rehearsed still recovers from running out of memory.
        """
        request = self._request
        if not request.options.scales:
            return
        roles = [request.stage]
        if request.stage == "fit":
            roles.append(VALIDATION)
        self._runner = Runner(request.trainer, roles, self._observer, self._warn, self.savings)
        self._loops = self._runner.loops
        empty_plans = {role: StepPlan(largest=request.options.max_batch_size) for role in self._loops}
        self.follow(empty_plans, estimate=None, rehearse=None)

    def follow(
        self,
        plans: Mapping[str, StepPlan],
        estimate: Estimate | None,
        rehearse: Callable[[str, Any], RehearsedPeak | None] | None,
    ) -> None:
        """Go by these plans from now on. A role that is not among them keeps the plan that it has.

        Args:
            plans: The plan of each role's step.
            estimate: The estimate that a warning takes its figures from, or None to keep the last one.
            rehearse: A function that rehearses a role's step on a real batch, for batches unlike the planned ones.
        """
        if estimate is not None:
            self._estimate = estimate
        for role, plan in plans.items():
            loader_batch_size = partial(declared_batch_size, loop_of(self._request.trainer, role))
            rehearse_batch = None
            if rehearse is not None:
                rehearse_batch = partial(rehearse, role)
            chooser = Chooser(plan, loader_batch_size, rehearse_batch)
            if role == "fit":
                chooser.expect_lower_peaks(self.savings.lower_bytes)
            self._choosers[role] = chooser
            if role in self._loops:
                self._loops[role].follow(chooser)

    def before_batch(self, role: str, batch: Any) -> None:
        """Predict the load of the batch that is about to run, and warn if it will not fit and cannot be cut."""
        chooser = self._choosers.get(role)
        loop = self._loops.get(role)
        self._uncut_batch = None
        self._latest_role = role
        if chooser is None or (loop is None and not chooser.plan.fits):
            return

        try:
            loads = chooser.loads_of(batch)
            if role == "fit" and self.savings.has_reserve:
                loads = self._loads_with_reserves(batch, chooser, loads)
            warning = self._warning(role, batch, chooser, loads)
        except Exception as error:
            if is_interruption(error):
                raise
            self._drop_plan(role, error)
            return

        if loop is None:
            self._uncut_batch = CompletedBatch(loads.total)
        else:
            loop.expect(loads)
        if warning is not None:
            self._has_warned_of_batch = True
            self._deliver(Outcome(warnings=[warning], foresees_shortage=True))

    def _loads_with_reserves(self, batch: Any, chooser: Chooser, loads: Loads) -> Loads:
        """Checkpoint as much more as a training batch needs that should not be cut, and return its loads then."""
        loop = self._loops.get("fit")
        # Another rank's blocks may have collectives, in which this rank's recomputations would no longer take part.
        may_differ = self._request.trainer.world_size == 1 or (loop is not None and loop.ranks.can_recover_alone)
        stays_whole = chooser.plan.avoids_cutting or loads.whole.size == 1
        if not (may_differ and stays_whole and chooser.is_beyond_the_plan(loads)):
            return loads
        while self.savings.has_reserve and chooser.is_beyond_the_plan(loads):
            self.savings.take_reserve()
            chooser.expect_lower_peaks(self.savings.lower_bytes)
            loads = chooser.loads_of(batch)
        self._observer.expect_larger_steps()
        self.savings.report(ran_out=False)
        return loads

    def _warning(self, role: str, batch: Any, chooser: Chooser, loads: Loads) -> str | None:
        if self._has_warned_of_batch or self._estimate is None:
            return None
        if not is_too_large(chooser, loads):
            return None
        if role in self._loops and chooser.can_cut(batch, loads):
            return None
        return warning_for(role, batch, chooser, self._estimate)

    def _drop_plan(self, role: str, error: Exception) -> None:
        """Go on without a role's plan, after an error in predicting a batch. Its `LoopState` gets an empty one."""
        del self._choosers[role]
        if role in self._loops:
            self._loops[role].follow(Chooser(StepPlan(), expected_size=lambda: None, rehearse=None))
        self._warn(f"Batches are no longer checked, after {describe(error)}.")

    def _warn(self, message: str) -> None:
        self._deliver(Outcome(warnings=[message]))

    def is_training_loss_a_sum(self) -> bool:
        """Return whether the training loss is known to be a sum over the samples, and not a mean."""
        loop = self._loops.get("fit")
        return loop is not None and loop.chooser.plan.additivity.loss == "sum"

    def set_loss_weight(self, weight: float) -> None:
        """Have the loss of the running training batch multiplied by a weight, which a resized loader calls for."""
        loop = self._loops.get("fit")
        if loop is not None:
            loop.loss_weight = weight

    def after_batch(self, role: str, peak_bytes: int | None, *, is_steady: bool) -> None:
        """Correct the chooser's limit by the measured peak of the batch that has just run.

        A peak below the prediction raises the limit only if memory `is_steady`, and never under an explicit budget.
        """
        chooser = self._choosers.get(role)
        loop = self._loops.get(role)
        if loop is None:
            passed = self._uncut_batch
            self._uncut_batch = None
        else:
            passed = loop.end_batch()

        if chooser is None or chooser.model is None:
            return
        if passed is None or not passed.load or not peak_bytes:
            return
        may_rise = is_steady and self._request.options.budget is None
        is_typical = not (passed.was_emptied or self._request.trainer.sanity_checking)
        chooser.limit.see(passed.load, peak_bytes, may_rise=may_rise, is_typical=is_typical)

    def end_epoch(self, role: str) -> None:
        """Tell the role's `LoopState`, if it has one, that its epoch has ended."""
        if role in self._loops:
            self._loops[role].end_epoch()

    def oversized_batch_bytes(self) -> float | None:
        """Return what the run needs for the running batch, if that runs whole and is larger than the budget allows."""
        if self._uncut_batch is None or self._estimate is None or self._latest_role not in self._choosers:
            return None
        return required_if_oversized(self._choosers[self._latest_role], self._uncut_batch.load, self._estimate)

    def explain(self, error: BaseException) -> None:
        """Add a note to an error that ends the run, if micro-batches might have been expected to prevent it."""
        if self._runner is not None:
            self._runner.explain(error)

    def close(self) -> None:
        """Undo the patches of `install`, and those of the savings on top of them."""
        self.savings.close()
        if self._runner is not None:
            self._runner.close()
