"""This module finds the least activation checkpointing with which a run fits.

One rehearsal without any gives a `Selector`, which predicts the peak of any set of blocks. It knows nothing of the
allocator, so each set that it proposes gets an estimate of its own, and the limit on the peak is corrected by that.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.memory.parallel import distribute
from lightning_memsize.memory.recomputation.candidates import candidates_of, flops_of, levels_of
from lightning_memsize.memory.recomputation.selection import Selection, Selector
from lightning_memsize.plan.estimator import Evaluation
from lightning_memsize.plan.search.batch_size import outside_bytes
from lightning_memsize.records.job import Job
from lightning_memsize.records.step_record import StepRecord
from lightning_memsize.records.trace import FsdpUnit, Trace
from lightning_memsize.rehearsal.options import RehearsalOptions
from lightning_memsize.rehearsal.rehearse import inspect_whole_run
from lightning_memsize.rehearsal.step_inspector import StepInspector
from lightning_memsize.result import Estimate

_MOST_ESTIMATES = 8
# The search ends once the cheapest set that might fit costs at least this share of one that does.
_CLOSE_ENOUGH_SHARE = 0.96
# So many times, the blocks that fail under checkpointing are picked out, each kind with an estimate of its own.
_MOST_FAILURES = 3

EvaluateBlocks = Callable[[tuple[str, ...]], Evaluation]
"""A function that estimates the run with these blocks checkpointed."""


class CheckpointingSearch:
    """The blocks of one job that can be checkpointed, and the searches among them."""

    def __init__(self, record: StepRecord, rank_trace: Trace, *, may_communicate: bool) -> None:
        self._record = record
        levels = levels_of(record, rank_trace.events)
        # A recomputation that enters one of FSDP's units gathers its weights once more. That is cheap only for a unit
        # of vectors, such as FSDP makes of each BatchNorm.
        units = [unit for unit in rank_trace.units or () if _has_matrix(unit) or not may_communicate]
        kept_outside = {name for unit in units for name in unit.modules}
        candidates = candidates_of(record, levels, kept_outside=kept_outside, may_communicate=may_communicate)
        self.selector = Selector(levels, candidates, record.flops)
        self._classes = {candidate.name: candidate.classes for candidate in candidates}
        self._failures_left = _MOST_FAILURES

    @classmethod
    def of(cls, job: Job, options: RehearsalOptions, *, may_communicate: bool = True) -> "CheckpointingSearch | None":
        """Rehearse a job's training once, and return the search for it, or None if the rehearsal fails."""
        job = replace(job, validation_batches=(), validation_fallback=None) if job.script_loop is None else job
        inspected = inspect_whole_run(job, options, StepInspector())
        if inspected is None:
            return None
        record, trace = inspected
        return cls(record, distribute(trace, job), may_communicate=may_communicate)

    def share_of(self, module_name: str) -> float:
        """Return the share of the forward pass's FLOPs that one module has."""
        return flops_of(self._record, module_name) / max(self._record.flops, 1)

    def first_guess(self, known: Estimate) -> Selection | None:
        """Return the set that should fit, going by an estimate without checkpointing, or None if none should."""
        return self.selector.cheapest_within(_limit_by(self.selector.selection_of(()), known))

    def lowest(self, evaluate: EvaluateBlocks) -> Selection | None:
        """Return the set that saves most among those that can be rehearsed, or None if there is none."""
        while (selection := self.selector.lowest()).blocks:
            if not evaluate(selection.blocks).failed:
                return selection
            if not self._forbid_what_fails(selection, evaluate):
                break
        return None

    def cheapest_fitting(self, evaluate: EvaluateBlocks, known: Selection, estimate: Estimate) -> Selection | None:
        """Return the cheapest set that is found to fit, or None if not even the one that saves most does.

        The search starts from the `estimate` of a `known` set, which may be the empty one.
        """
        best = known if estimate.fits else None
        too_high_bytes = float("inf") if estimate.fits else known.peak_bytes
        limit_bytes = _limit_by(known, estimate)
        tried = {known.blocks}
        for _ in range(_MOST_ESTIMATES):
            if best is not None and too_high_bytes < float("inf"):
                # Fragmentation jumps from one set to the next, so a correction may point outside what is known.
                middle_bytes = (best.peak_bytes + too_high_bytes) / 2
                limit_bytes = limit_bytes if limit_bytes < too_high_bytes else middle_bytes
            selection = self.selector.cheapest_within(min(limit_bytes, too_high_bytes - 1)) or self.selector.lowest()
            is_worth_trying = best is None or selection.recomputed_share < _CLOSE_ENOUGH_SHARE * best.recomputed_share
            if selection.blocks in tried or not is_worth_trying or is_out_of_time():
                break
            tried.add(selection.blocks)
            evaluation = evaluate(selection.blocks)
            if evaluation.failed:
                if self._forbid_what_fails(selection, evaluate):
                    continue
                break
            if evaluation.estimate.fits:
                best = selection
            else:
                too_high_bytes = selection.peak_bytes
            limit_bytes = _limit_by(selection, evaluation.estimate)

        lowest = self.selector.lowest() if best is None else None
        if lowest is not None and lowest.blocks not in tried and evaluate(lowest.blocks).estimate.fits:
            return lowest
        return best

    def steps_down_from(self, start: Selection, lowest: Selection, count: int) -> Iterator[Selection]:
        """Yield up to so many sets with evenly falling peaks, of which the last is the `lowest`."""
        previous = start
        for step in range(1, count + 1):
            limit_bytes = start.peak_bytes + (lowest.peak_bytes - start.peak_bytes) * step / count
            selection = lowest if step == count else self.selector.cheapest_within(limit_bytes, is_thorough=False)
            if selection is not None and selection.peak_bytes < previous.peak_bytes:
                yield selection
                previous = selection

    def _forbid_what_fails(self, failed: Selection, evaluate: EvaluateBlocks) -> bool:
        """Rule out each kind of block that fails under checkpointing by itself, and return whether there was any.

        A block fails if it does something else when it is called again, as outside a context that the step had set.
        """
        if self._failures_left == 0 or is_out_of_time():
            return False
        self._failures_left -= 1
        blocks_by_classes: dict[frozenset[str], list[str]] = {}
        for name in failed.blocks:
            blocks_by_classes.setdefault(self._classes[name], []).append(name)
        failing, cleared_classes = [], set[str]()
        for classes, blocks in blocks_by_classes.items():
            if evaluate(tuple(blocks)).failed:
                failing.append(classes)
            else:
                cleared_classes |= classes
        # Every block that has all the suspects of one that failed is taken to fail too.
        suspects = [classes - cleared_classes or classes for classes in failing]
        self.selector.forbid(
            {name for name, classes in self._classes.items() if any(map(classes.issuperset, suspects))}
        )
        return bool(failing)


def _has_matrix(unit: FsdpUnit) -> bool:
    return any(len(shape) > 1 for shape in unit.shapes.values())


def _limit_by(selection: Selection, estimate: Estimate) -> float:
    """Return the predicted peak at which a run would just fit, going by the estimate of one set.

    Fragmentation and the margin are taken to stay in proportion to the peak.
    """
    fixed_bytes = outside_bytes(estimate)
    fitting_share = (estimate.budget_bytes - fixed_bytes) / max(estimate.required_bytes - fixed_bytes, 1)
    return selection.peak_bytes + (fitting_share - 1) * estimate.peak_bytes
