"""Holding each real batch against the plan: to cut it under "scale" and "maximize", and otherwise to warn of it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning_memsize._compat.lightning_loaders import declared_batch_size, loop_of
from lightning_memsize.isolation.child import is_interruption
from lightning_memsize.micro_batches.chooser import Chooser, Loads
from lightning_memsize.micro_batches.loop import LoopState, Observer, Passed
from lightning_memsize.micro_batches.runner import Runner
from lightning_memsize.plan.trainer.batch_watch import is_too_large, warning_for
from lightning_memsize.plan.trainer.outcome import Outcome
from lightning_memsize.plan.trainer.request import PlanRequest
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.records.notes import describe
from lightning_memsize.records.step_plan import RehearsedPeak, StepPlan
from lightning_memsize.result import Estimate


class LiveBatches:
    """Has a Chooser for each role that has been planned, and under the actions that scale a Runner to follow them."""

    def __init__(self, request: PlanRequest, observer: Observer, deliver: Callable[[Outcome], None]) -> None:
        self._request, self._observer, self._deliver = request, observer, deliver
        self._runner: Runner | None = None
        self._loops: dict[str, LoopState] = {}
        self._choosers: dict[str, Chooser] = {}
        self._estimate: Estimate | None = None
        self._has_warned = False
        self._whole: Passed | None = None
        """The load of the running batch, if no Loop runs it."""

    def install(self) -> None:
        request = self._request
        if request.options.scales:
            roles = [request.stage, *([VALIDATION] if request.stage == "fit" else [])]
            self._runner = Runner(request.trainer, roles, self._observer, self._warn)
            self._loops = self._runner.loops
            self.follow({role: StepPlan(largest=request.options.max_batch_size) for role in self._loops}, None, None)

    def _warn(self, message: str) -> None:
        self._deliver(Outcome(warnings=[message]))

    def follow(
        self,
        plans: Mapping[str, StepPlan],
        estimate: Estimate | None,
        rehearse: Callable[[str, Any], RehearsedPeak | None] | None,
    ) -> None:
        self._estimate = estimate or self._estimate
        for role, plan in plans.items():
            expected = partial(declared_batch_size, loop_of(self._request.trainer, role))
            self._choosers[role] = Chooser(plan, expected, rehearse and partial(rehearse, role))
            if role in self._loops:
                self._loops[role].follow(self._choosers[role])

    def before_batch(self, role: str, batch: Any) -> None:
        chooser, loop = self._choosers.get(role), self._loops.get(role)
        self._whole = None
        if chooser is None or (loop is None and (self._has_warned or not chooser.plan.fits)):
            return
        try:
            loads = chooser.loads_of(batch)
            warning = self._warning(role, batch, chooser, loads)
        except Exception as error:
            if is_interruption(error):
                raise
            del self._choosers[role]
            if loop is not None:
                loop.follow(Chooser(StepPlan(), lambda: None, None))
            self._warn(f"Batches are no longer checked, after {describe(error)}.")
            return
        if loop is None:
            self._whole = Passed(loads.total)
        else:
            loop.expect(loads)
        if warning is not None:
            self._has_warned = True
            self._deliver(Outcome(warnings=[warning], foresees_shortage=True))

    def _warning(self, role: str, batch: Any, chooser: Chooser, loads: Loads) -> str | None:
        if self._has_warned or self._estimate is None or not is_too_large(chooser, loads):
            return None
        if role in self._loops and chooser.can_cut(batch, loads):
            return None
        return warning_for(role, batch, chooser, self._estimate)

    def weigh_loss(self, weight_of: Callable[..., float]) -> None:
        """Give the running batch of a resized loader its share of the loss."""
        loop = self._loops.get("fit")
        weight = weight_of(is_sum=loop is not None and loop.chooser.plan.additivity.loss == "sum")
        if loop is not None:
            loop.loss_weight = weight

    def after_batch(self, role: str, peak_bytes: int | None, *, is_steady: bool) -> None:
        """Correct the limit by the step's measured peak. An explicit budget is never stretched."""
        chooser, loop = self._choosers.get(role), self._loops.get(role)
        passed = self._whole if loop is None else loop.end_batch()
        if chooser is not None and chooser.model is not None and passed and passed.load and peak_bytes:
            may_rise = is_steady and self._request.options.budget is None
            is_typical = not (passed.was_emptied or self._request.trainer.sanity_checking)
            chooser.limit.see(passed.load, peak_bytes, may_rise=may_rise, is_typical=is_typical)

    def end_epoch(self, role: str) -> None:
        if role in self._loops:
            self._loops[role].end_epoch()

    def explain(self, error: BaseException) -> None:
        if self._runner is not None:
            self._runner.explain(error)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
