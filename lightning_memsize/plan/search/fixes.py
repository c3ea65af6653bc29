"""This module finds what would save memory in a run, and the fewest changes that make the run fit.

A fix is one change or a set of them, with the figures of a new estimate that has them made.
So each saving comes from an estimate, and never from a formula.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Literal, NamedTuple

from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.memory.recomputation.selection import Selection
from lightning_memsize.plan.estimator import Evaluation, evaluate, with_allocator_config
from lightning_memsize.plan.search.batch_size import peaks_in, search
from lightning_memsize.plan.search.changes import (
    Change,
    changes_for,
    checkpointing,
    compiling,
    smaller_batch,
    smaller_validation_batch,
)
from lightning_memsize.plan.search.checkpointing import CheckpointingSearch
from lightning_memsize.plan.search.limits import fewest_devices, smallest_gpu
from lightning_memsize.plan.search.structure import structure_of
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.choice import splits_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import FixKind, NothingFits, Setting, TriedFix
from lightning_memsize.records.trace import MAIN_PHASES

# A change that moves the required memory by less than this share counts as neither a saving nor a harm.
_NOTABLE_SHARE = 0.005
# Once a set is known to fit, at most this many better sets are tried.
_MOST_BETTER_SETS = 12
# These changes lower only one phase, so on their own they save nothing unless the peak is in that phase.
_ONLY_PHASE_LOWERED: dict[FixKind, str] = {"fused_optimizer": "optimizer", "validation_batch": "validation"}

_ChangeSet = tuple[Change, ...]


class Fixes(NamedTuple):
    """What the adviser has found."""

    tried: tuple[TriedFix, ...] = ()
    """The single changes that save memory, the largest saving first. If none is enough, a set that is comes first.

    Compiling comes last, since it is the slowest to estimate.
    """
    nothing_fits: NothingFits | None = None
    """Where the run would fit, if no set of changes is enough on this device."""
    leaves_out_compiling: bool = False
    """Compiling might save memory, and has not been tried."""


def fixes_for(evaluation: Evaluation, workload: Workload, *, may_compile: bool) -> Iterator[Fixes]:
    """Yield the fixes for a run as they are found, each time with all earlier ones. A partial estimate gets none.

    `workload` has the data for other batch sizes. Following `torch.compile` takes long, so without `may_compile` no
    estimate does so, and compiling is not among the fixes.
    """
    if evaluation.cause is not None:
        return
    adviser = _Adviser(evaluation, workload, may_compile=may_compile)

    def is_enough(fixes: tuple[TriedFix, ...]) -> bool:
        return bool(evaluation.estimate.fits) or any(fix.estimate.fits for fix in fixes)

    tried = adviser.single_fixes()
    if not is_enough(tried) and (combined_fix := adviser.combined_fix()) is not None:
        tried = (combined_fix, *tried)
    yield Fixes(tried)

    compiling_change = adviser.compiling_change()
    if may_compile and compiling_change is not None:
        tried += adviser.saving_fixes([compiling_change])
        yield Fixes(tried)
    nothing_fits = None if is_enough(tried) else adviser.other_hardware()
    yield Fixes(tried, nothing_fits, leaves_out_compiling=compiling_change is not None and not may_compile)


class _BatchSizes(NamedTuple):
    """The sizes to which one loop's batch can be lowered."""

    kind: Literal["batch", "validation_batch"]
    sizes: list[int]
    """The sizes in rising order. The last is the one that the run has."""
    phases: Collection[str]
    """The phases whose memory depends on this batch."""


class _Adviser:
    """Tries changes to one run, alone and in sets. Each set is estimated at most once.

    Savings do not add up, since a change may only move the peak to another phase. So every set needs an estimate of
    its own, and there are too many sets to try them all. `single_fixes` tries each change alone. If none is enough,
    `combined_fix` takes four steps:

    1. It makes all exact changes at once, which are those that keep the results, as smaller batches do without
       BatchNorm. If that does not fit, it adds the inexact ones.
    2. It tries a few sets that would be better, because they are smaller or alter the results less, the best first.
       It passes over those whose changes save far too little on their own.
    3. It takes out each change that the set fits without, in case step 2 has given up before it came to the best.
    4. It raises each batch size again as far as the set still fits, and then checkpoints no more blocks than it must.
       Until then, checkpointing stands for the blocks that save most.

    For example, a run needs 30 GiB at a batch size of 16, and the budget is 10 GiB. Alone, a batch size of 1 needs 12,
    checkpointing 18, and clearing the gradients early 29. Then:

        step  set                               needs  conclusion
        1     batch 1, clearing, checkpointing  6      The set fits, so no lower precision is considered.
        2     batch 1, checkpointing            7      Of all pairs, these two save most on their own, and they fit.
        3     batch 1                           12     This is known not to fit, so checkpointing stays.
        3     checkpointing                     18     So is this, and the smaller batch stays.
        4     batch 4, checkpointing            9.2    The set fits, and at a batch size of 8 it does not.

    If step 1 finds nothing that fits, `other_hardware` looks for a larger GPU or more devices.
    """

    def __init__(self, baseline: Evaluation, workload: Workload, *, may_compile: bool) -> None:
        self._baseline = baseline
        """The evaluation of the run without any change."""
        self._options = baseline.options
        if not may_compile:
            self._options = replace(baseline.options, follows_compile="never")
        self._workload = replace(workload, job=replace(baseline.job, batch_size=baseline.estimate.batch_size))
        self._structure = structure_of(baseline.job, baseline.options)
        self._batch_sizes = self._batches_to_lower()
        self._evaluations: dict[frozenset[Setting], Evaluation] = {frozenset(): baseline}
        """Every evaluation so far, by the settings of its changes."""
        self._rehearsed = dict(self._evaluations)
        """Those that took a rehearsal, by their settings other than the allocator's."""
        self._checkpointing_searches: dict[frozenset[Setting], CheckpointingSearch | None] = {}
        """The search for blocks to checkpoint beside each set of other changes, once it has been needed."""
        most_saving = self._most_saving_checkpointing(())
        self._changes = changes_for(baseline, self._structure, most_saving.blocks if most_saving else ())

    def _batches_to_lower(self) -> list[_BatchSizes]:
        """Return the sizes of the main loop's batch and of validation's, for each that has a smaller size to go to."""
        stage = self._baseline.job.stage
        main_sizes = _smaller_sizes(self._workload.main, self._baseline.estimate.batch_size)
        if self._structure.has_batch_norm and stage == "fit":
            # A batch norm refuses to train on a single sample.
            main_sizes = [size for size in main_sizes if size > 1]
        batches = [
            _BatchSizes("batch", main_sizes, MAIN_PHASES[stage]),
            _BatchSizes("validation_batch", _smaller_sizes(self._workload.validation, None), ["validation"]),
        ]
        return [batch for batch in batches if len(batch.sizes) > 1]

    # Single changes.

    def single_fixes(self) -> tuple[TriedFix, ...]:
        """Return the changes that save memory on their own, the largest saving first."""
        return self.saving_fixes(self._single_changes())

    def compiling_change(self) -> Change | None:
        """Return the change that compiles the model, if that is worth an estimate."""
        return compiling(self._baseline, self._structure)

    def saving_fixes(self, changes: list[Change]) -> tuple[TriedFix, ...]:
        """Estimate each of these changes alone, and return those that save memory, the largest saving first."""
        fixes = [self._as_fix(self._with_least_checkpointing((change,))) for change in changes]
        threshold_bytes = self._baseline.estimate.required_bytes * (1 - _NOTABLE_SHARE)
        traced_fixes = [fix for fix in fixes if fix.estimate.method == "traced"]
        saving_fixes = [fix for fix in traced_fixes if fix.estimate.required_bytes < threshold_bytes]
        return tuple(sorted(saving_fixes, key=lambda fix: fix.estimate.required_bytes))

    def _single_changes(self) -> list[Change]:
        """Return the changes that are worth an estimate on their own."""
        changes = [change for change in self._changes if self._could_lower_the_peak(change.setting.kind)]
        for batch in self._batch_sizes:
            if not self._could_lower_the_peak(batch.kind):
                continue
            if self._baseline.estimate.fits:
                changes.append(self._change_to(batch, batch.sizes[-2]))  # This is the next smaller size.
            else:
                changes.append(self._largest_fitting(batch, (), start=batch.sizes[-1]))
        return changes

    def _could_lower_the_peak(self, kind: FixKind) -> bool:
        phase = _ONLY_PHASE_LOWERED.get(kind)
        return phase is None or peaks_in(self._baseline.estimate, phase)

    # Sets of changes.

    def combined_fix(self) -> TriedFix | None:
        """Return the smallest set of changes that is found to fit, or None if not even all of them together do."""
        candidates = self._sufficient_candidates()
        if candidates is None:
            return None
        changes = self._best_alternative(_all_compatible(candidates), candidates)
        changes = self._without_needless_changes(changes)
        changes = self._with_least_checkpointing(self._with_largest_batches(changes))

        kinds_in_order = [candidate.setting.kind for candidate in candidates]
        return self._as_fix(tuple(sorted(changes, key=lambda change: kinds_in_order.index(change.setting.kind))))

    def _candidates(self) -> list[Change]:
        """Return the changes that a set may hold: each batch at its smallest, and the others in their order.

        A change is left out if on its own it has failed or needed more memory. One that saved nothing stays, since it
        may help once another has moved the peak.
        """
        smallest_batches = [self._change_to(batch, batch.sizes[0]) for batch in self._batch_sizes]
        harmful_bytes = self._baseline.estimate.required_bytes * (1 + _NOTABLE_SHARE)
        candidates = []
        for change in (*smallest_batches, *self._changes):
            alone = self._evaluations.get(_settings_of((change,)))
            has_failed = alone is not None and alone.cause is not None
            needs_more = alone is not None and alone.estimate.required_bytes >= harmful_bytes
            if not (has_failed or needs_more):
                candidates.append(change)
        return candidates

    def _sufficient_candidates(self) -> list[Change] | None:
        """Return the exact candidates if together they fit, or else all candidates if those do, or else None."""
        candidates = self._candidates()
        for selection in (_exact_among(candidates), candidates):
            if self._fits(_all_compatible(selection)):
                return selection
            # Other changes move the peak, and blocks that did not lower it before may do so now.
            others = [change for change in selection if change.setting.kind != "checkpointing"]
            most_saving = self._most_saving_checkpointing(_all_compatible(others))
            if most_saving is not None:
                selection = [*others, checkpointing(self._baseline.job, most_saving.blocks)]
                if self._fits(_all_compatible(selection)):
                    return selection
        return None

    def _without_needless_changes(self, changes: _ChangeSet) -> _ChangeSet:
        """Take out of a set that fits, one by one, each change that it still fits without."""
        # Inexact changes go before exact ones, and among either the one that saves least goes first.
        removal_order = sorted(changes, key=lambda change: (change.is_exact, -self._required_bytes_alone(change)))
        for removed in removal_order:
            rest = tuple(change for change in changes if change is not removed)
            if not self._is_ruled_out(rest) and self._fits(rest):
                changes = rest
        return changes

    def _best_alternative(self, fitting: _ChangeSet, candidates: list[Change]) -> _ChangeSet:
        """Return a set of the candidates that fits and has a lower `_rank` than `fitting`, or else `fitting` itself."""
        rank_to_beat = _rank(fitting, candidates)
        better_sets = []
        for count in range(2, len(fitting) + 1):
            for changes in combinations(candidates, count):
                is_compatible = len(_all_compatible(changes)) == count
                if is_compatible and _rank(changes, candidates) < rank_to_beat:
                    better_sets.append(changes)
        # Among sets of one rank, that whose changes save most on their own is the most likely to fit.
        better_sets.sort(
            key=lambda changes: (_rank(changes, candidates), sum(map(self._required_bytes_alone, changes)))
        )

        tries = 0
        for changes in better_sets:
            if self._is_ruled_out(changes):
                continue
            if self._fits(changes):
                return changes
            tries += 1
            if tries == _MOST_BETTER_SETS:
                break
        return fitting

    def _with_largest_batches(self, changes: _ChangeSet) -> _ChangeSet:
        """Raise each batch that a set has lowered to its smallest size, as far as the set still fits."""
        for batch in self._batch_sizes:
            others = tuple(change for change in changes if change.setting.kind != batch.kind)
            if len(others) < len(changes):
                changes = (self._largest_fitting(batch, others, start=batch.sizes[0]), *others)
        return changes

    def _required_bytes_alone(self, change: Change) -> int:
        """Return what the run needs with this change alone. A change that was not tried is taken to save nothing."""
        return self._evaluations.get(_settings_of((change,)), self._baseline).estimate.required_bytes

    def _is_ruled_out(self, changes: _ChangeSet) -> bool:
        """Return whether these changes have been too few, be that alone or together with others, or are far from it."""
        if self._saves_far_too_little(changes):
            return True
        settings = _settings_of(changes)
        for tried_settings, evaluation in self._evaluations.items():
            was_too_large = evaluation.cause is None and not evaluation.estimate.fits
            if was_too_large and settings <= tried_settings:
                return True
        return False

    def _saves_far_too_little(self, changes: _ChangeSet) -> bool:
        """Return whether some phase's tensors would exceed the budget even if what each change saves there added up."""
        baseline = self._baseline.estimate
        room_bytes = baseline.budget_bytes + baseline.breakdown.get("workspace", 0)
        for phase, peak_bytes in baseline.phases.items():
            if peak_bytes - sum(self._most_saved_in(phase, change) for change in changes) > room_bytes:
                return True
        return False

    def _most_saved_in(self, phase: str, change: Change) -> int:
        """Return what a change alone saves in a phase. One that was not tried may save all of it, if it bears on it."""
        peak_bytes = self._baseline.estimate.phases[phase]
        alone = self._evaluations.get(_settings_of((change,)))
        if alone is None or alone.cause is not None:
            bears_on_it = _ONLY_PHASE_LOWERED.get(change.setting.kind, phase) == phase
            return peak_bytes if bears_on_it else 0
        return max(peak_bytes - alone.estimate.phases.get(phase, 0), 0)

    # Checkpointing.

    def _checkpointing_search(self, others: _ChangeSet) -> CheckpointingSearch | None:
        settings = _settings_of(others)
        if settings not in self._checkpointing_searches:
            self._checkpointing_searches[settings] = CheckpointingSearch.of(self._job_with(others), self._options)
        return self._checkpointing_searches[settings]

    def _evaluate_blocks(self, others: _ChangeSet, blocks: tuple[str, ...]) -> Evaluation:
        if not blocks:
            return self._evaluate(others)
        return self._evaluate((*others, checkpointing(self._baseline.job, blocks)))

    def _most_saving_checkpointing(self, others: _ChangeSet) -> Selection | None:
        if self._baseline.job.stage != "fit":
            return None
        block_search = self._checkpointing_search(others)
        if block_search is None:
            return None
        return block_search.lowest(partial(self._evaluate_blocks, others))

    def _with_least_checkpointing(self, changes: _ChangeSet) -> _ChangeSet:
        """Return a set that makes the run fit with the cheapest blocks that it needs, and any other set as it is."""
        others = tuple(change for change in changes if change.setting.kind != "checkpointing")
        if len(others) == len(changes) or self._baseline.estimate.fits or not self._fits(changes):
            return changes
        block_search = self._checkpointing_search(others)
        without = self._evaluate(others)
        if block_search is None or without.cause is not None:
            return changes
        nothing = block_search.selector.selection_of(())
        cheapest = block_search.cheapest_fitting(partial(self._evaluate_blocks, others), nothing, without.estimate)
        if cheapest is None or not cheapest.blocks:
            return changes
        return (*others, checkpointing(self._baseline.job, cheapest.blocks))

    # Batch sizes.

    def _change_to(self, batch: _BatchSizes, size: int) -> Change:
        if batch.kind == "batch":
            return smaller_batch(self._workload, self._structure, size)
        return smaller_validation_batch(self._workload, size)

    def _largest_fitting(self, batch: _BatchSizes, others: _ChangeSet, start: int) -> Change:
        """Return the change to the largest size that fits beside the other changes, or else the smallest traced."""
        traced_sizes = []

        def evaluate_at(size: int) -> Evaluation:
            if size == batch.sizes[-1]:
                evaluation = self._evaluate(others)  # The run has this size already.
            else:
                evaluation = self._evaluate((*others, self._change_to(batch, size)))
            if evaluation.cause is None:
                traced_sizes.append(size)
            return evaluation

        found = search(batch.sizes, evaluate_at, start, evaluate_at(start), batch.phases)
        if found.size is None:
            return self._change_to(batch, min(traced_sizes, default=start))
        return self._change_to(batch, found.size)

    # Other hardware.

    def other_hardware(self) -> NothingFits:
        """Return on which GPU, or on how many, the run fits: as it is, or failing that with all exact changes."""
        traced = [evaluation for evaluation in self._evaluations.values() if evaluation.cause is None]
        least_bytes = min(evaluation.estimate.required_bytes for evaluation in traced)
        nothing_fits = NothingFits(self._baseline.estimate.device, least_bytes)
        if self._baseline.job.target.gpu is None:
            return nothing_fits

        exact_changes = _all_compatible(_exact_among(self._candidates()))
        for changes in ((), exact_changes):
            evaluation = self._evaluate(changes)
            if evaluation.cause is not None:
                continue
            evaluation = replace(evaluation, job=self._job_with(changes), options=self._options)
            gpu = smallest_gpu(evaluation)
            devices = fewest_devices(evaluation, self._structure)
            fits_on_some_devices = devices is not None and devices.count > 0
            if gpu or fits_on_some_devices:
                settings = tuple(change.setting for change in changes)
                return replace(nothing_fits, settings=settings, gpu=gpu, devices=devices)
        return nothing_fits

    # Estimating.

    def _job_with(self, changes: _ChangeSet) -> Job:
        job = self._baseline.job
        for change in changes:
            job = change.apply(job)
        return job

    def _evaluate(self, changes: _ChangeSet) -> Evaluation:
        settings = _settings_of(changes)
        if settings not in self._evaluations:
            job = self._job_with(changes)
            rehearsed_settings = frozenset(setting for setting in settings if setting.kind != "allocator")
            if rehearsed_settings in self._rehearsed:
                rehearsed = replace(self._rehearsed[rehearsed_settings], options=self._options)
                evaluation = with_allocator_config(rehearsed, job.target.allocator_config)
            else:
                evaluation = self._rehearsed[rehearsed_settings] = evaluate(job, self._options)
            self._evaluations[settings] = evaluation
        return self._evaluations[settings]

    def _fits(self, changes: _ChangeSet) -> bool:
        evaluation = self._evaluate(changes)
        return evaluation.cause is None and bool(evaluation.estimate.fits)

    def _as_fix(self, changes: _ChangeSet) -> TriedFix:
        return TriedFix(tuple(change.setting for change in changes), self._evaluate(changes).estimate)


def _smaller_sizes(batch_source: BatchSource | None, size: int | None) -> list[int]:
    """Return the sizes into which a batch of this size, by default the loader's, can be split, and that size itself.

    The list is empty if the batch has no samples to split it by.
    """
    if batch_source is None or batch_source.size is None or not batch_source.is_divisible:
        return []
    return splits_of(size or batch_source.size)


def _settings_of(changes: _ChangeSet) -> frozenset[Setting]:
    return frozenset(change.setting for change in changes)


def _exact_among(changes: list[Change]) -> list[Change]:
    return [change for change in changes if change.is_exact]


def _all_compatible(changes: Sequence[Change]) -> _ChangeSet:
    """Return as many of the changes as can be made together. Of each group that is the last, the most drastic."""
    chosen: dict[str | Change, Change] = {}
    for change in changes:
        key = change if change.group is None else change.group
        chosen[key] = change
    return tuple(chosen.values())


def _rank(changes: _ChangeSet, candidates: list[Change]) -> tuple[int, int, int]:
    """Return a key that sorts better sets first: by fewer changes, then fewer inexact ones, then less drastic ones."""
    inexact_positions = [candidates.index(change) for change in changes if not change.is_exact]
    return len(changes), len(inexact_positions), sum(inexact_positions)
