"""Which batch sizes one rank would choose, and what stands in the way of setting them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch

from lightning_memsize._compat.lightning_loaders import LIMITS
from lightning_memsize.inputs.cutting.owners import holders_of
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.memory.analysis.ceilings import Ceiling
from lightning_memsize.plan.estimator import Evaluation
from lightning_memsize.plan.search.batch_size import MOST_SAMPLES, Found, peaks_in, required_at, search
from lightning_memsize.plan.trainer.obstacles import obstacle_to_resizing
from lightning_memsize.plan.trainer.sizing import Choices, Sizer
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.records.choice import BatchChoice, cuts_of, splits_of
from lightning_memsize.records.trace import MAIN_PHASES
from lightning_memsize.report.sentences import sentence
from lightning_memsize.result import Estimate


@dataclass(frozen=True)
class Proposal:
    choices: Choices = field(default_factory=dict)
    smallest: Estimate | None = None
    """Set when no batch size helps: the estimate of the smallest."""
    obstacle: str | None = None
    """Why the choices cannot be applied, as the end of a sentence."""
    ceiling: Ceiling | None = None
    """What kept the batch from growing further, other than the device's memory and the data."""


def propose(sizer: Sizer, *, grow: bool, largest: int | None) -> Proposal:
    """With `grow`, the largest batch that fits. Otherwise the fewest micro-batches. No step gets more than `largest`.

    A loader is resized only to grow it, or where its batches cannot be cut or do not fit by themselves.
    """
    sizer.start |= _as_saved(sizer)
    if sizer.at(sizer.start).failed and not sizer.workload.job.validation_batches:
        return _Search(sizer, (), grow=False, largest=largest).run()
    uncuttable = [role for role in sizer.start if not sizer.can_cut(role)]
    grow = grow and sizer.resume is None
    cut = _Search(sizer, uncuttable, grow=grow, largest=largest).run()
    has_failed = cut.obstacle is not None and cut.choices == sizer.start and not is_out_of_time()
    if len(uncuttable) == len(sizer.start) or not (has_failed or _is_short_by_inputs(sizer, cut.smallest)):
        return cut
    resized = _Search(sizer, sizer.start, grow=grow, largest=largest).run()
    if resized.obstacle is None or resized.choices == sizer.start:
        return resized if resized.obstacle is None or cut.smallest is None else cut
    cause = cut.obstacle or "the whole batch would not fit beside a micro-batch of it"
    return replace(resized, obstacle=f"{resized.obstacle}, and {cause}")


def last_resort(sizer: Sizer) -> Proposal | None:
    """Return micro-batches of one sample if their tensors fit, and only the estimate's allowances do not.

    Those are cautious, and the run itself will show what the card can take.
    """
    if not sizer.start or not all(map(sizer.can_cut, sizer.start)):
        return None
    singly = {role: choice.cut_into(choice.batch_size) for role, choice in sizer.start.items()}
    result = sizer.at(singly)
    return None if result.failed or result.estimate.peak_bytes > result.estimate.budget_bytes else Proposal(singly)


def cuts_for(sizer: Sizer, loaders: Choices, largest: int | None) -> Choices:
    """Return the micro-batches that this rank needs with the loaders at these sizes."""
    sizer.start = {role: loaders.get(role, choice) for role, choice in sizer.start.items()}
    found = _Search(sizer, (), grow=False, largest=largest).run()
    is_possible = not found.obstacle and all(sizer.can_cut(role) for role, each in found.choices.items() if each.cuts)
    return found.choices if is_possible else sizer.start


def _as_saved(sizer: Sizer) -> Choices:
    """Return the sizes of the run that is resumed, where they must stay. Others are the same as cutting would give."""
    resume, workload = sizer.resume, sizer.workload
    saved = resume and resume.saved
    if not (resume and saved and saved.requested == workload.batch_size and sizer.stage in workload.loaders):
        return {}
    if saved.factor > 1 and not resume.is_pinned:
        return {}
    return {sizer.stage: saved, **({VALIDATION: saved} if _shares_its_size(sizer) else {})}


def _shares_its_size(sizer: Sizer) -> bool:
    """Return whether the module's own `batch_size` is that of validation too, so that its steps may read it."""
    size, validation = sizer.workload.batch_size, sizer.workload.validation
    return bool(validation and validation.size == size and holders_of(size, sizer.workload.job.module))


def _is_short_by_inputs(sizer: Sizer, smallest: Estimate | None) -> bool:
    """Return whether one sample might fit if the rest of its batch were not on the device."""
    if smallest is None:
        return False
    input_bytes = max((each.input_bytes for each in sizer.at(sizer.start).inputs.values()), default=0)
    return required_at(smallest, smallest.peak_bytes - input_bytes) <= smallest.budget_bytes


class _Search:
    """Searches the sizes of the main loop and of validation. The `resized` roles shrink by their loaders."""

    def __init__(self, sizer: Sizer, resized: Collection[str], *, grow: bool, largest: int | None) -> None:
        self._sizer, self._resized, self._grow, self._largest = sizer, set(resized), grow, largest or MOST_SAMPLES
        self._stage, self._start, self._job = sizer.stage, sizer.start, sizer.workload.job
        self._ceilings: dict[Ceiling, int] = {"max_batch_size": largest} if largest else {}
        self._has_shared_size = _shares_its_size(sizer)

    def run(self) -> Proposal:
        sizer, start = self._sizer, self._start
        result = sizer.at(start)
        # A validation step that cannot be traced does not keep training from being sized.
        traces_validation = not (result.failed and self._job.validation_batches)
        if not traces_validation:
            result = sizer.at(start, validating=False)
        estimate = result.estimate
        if estimate.method == "partial":
            return Proposal(start, estimate if estimate.fits is False else None)
        is_too_large = self._stage in start and start[self._stage].batch_size > self._largest
        if estimate.fits and not (self._grow or is_too_large):
            return Proposal(start)
        if self._job.takes_iterator():
            return Proposal(start, obstacle="its step takes dataloader_iter")
        if self._stage not in start:
            return Proposal(start, obstacle="its batches have no size to read")
        size = start[self._stage].batch_size
        self._ceilings |= {name: max(int(size * times), size) for name, times in result.room_to_grow.items()}

        sizes_itself = VALIDATION in start and not (self._has_shared_size and self._stage in self._resized)
        validating = traces_validation and not (sizes_itself and _validation_overflows(estimate))
        choices, found = self._size_main(validating)
        if found.size is None and validating and sizes_itself and peaks_in(found.estimate, VALIDATION):
            choices, found = self._size_main(validating := False)
        if found.size and traces_validation and not validating:
            choices, found = self._size_both(choices)
        return self._concluded(choices, found)

    def _concluded(self, choices: Choices, found: Found) -> Proposal:
        start = self._start
        if found.failure:
            fails = "the step fails at other sizes" if self._stage in self._resized else "its batches cannot be cut"
            fails = "no other size could be tried" if is_out_of_time() else fails
            return Proposal(start, obstacle=f"{fails}. {sentence(found.failure).rstrip('.')}")
        if found.size is None and VALIDATION not in start and peaks_in(found.estimate, VALIDATION):
            return Proposal(start, obstacle="it is the validation batches that do not fit")
        if found.size is None:
            inputs = {result.input_bytes for result in self._sizer.evaluations.values()}
            if self._stage in self._resized and len(inputs) == 1 and start[self._stage].batch_size > 1:
                return Proposal(start, obstacle="its batch cannot be cut into smaller ones to try")
            return Proposal(start, found.estimate)
        resized = {role: each.delivered for role, each in choices.items() if each.delivered != start[role]}
        size = choices[self._stage].step_size
        ceiling = next((name for name, most in self._ceilings.items() if size == most and self._grow), None)
        return Proposal(choices, obstacle=obstacle_to_resizing(self._sizer, resized), ceiling=ceiling)

    def _smaller(self, role: str, start: BatchChoice, size: int) -> BatchChoice:
        return start.split_to(size) if role in self._resized else start.cut_into(math.ceil(start.batch_size / size))

    def _smaller_sizes(self, role: str, size: int) -> list[int]:
        return splits_of(size) if role in self._resized else cuts_of(size)

    def _main_at(self, size: int) -> BatchChoice:
        start = self._start[self._stage]
        if size > start.batch_size or (self._grow and self._stage in self._resized):
            return BatchChoice(start.requested, size)
        return self._smaller(self._stage, start, size)

    def _with_main(self, main: BatchChoice, others: Choices) -> Choices:
        """Where validation shares the module's `batch_size`, its loader follows, and keeps the size of its steps."""
        choices = {**others, self._stage: main}
        if self._has_shared_size and main.resizes:
            cut = others[VALIDATION]
            choices[VALIDATION] = main.cut_into(math.ceil(main.batch_size / cut.step_size) if cut.cuts else 1)
        return choices

    def _size_both(self, alone: Choices) -> tuple[Choices, Found]:
        """Size validation, and then training beside it, from the choice for training `alone`.

        That choice may leave no room for the gaps that validation leaves, so validation is sized beside half of it.
        """
        size = alone[self._stage].step_size
        half = max(each for each in self._main_sizes() if each <= max(size // 2, 1))
        choices, found = self._size_validation({**self._start, self._stage: self._main_at(half)})
        if found.size is None and half > 1:
            choices, found = self._size_validation({**self._start, self._stage: self._main_at(1)})
        if found.size is None:
            return choices, found
        return self._size_main(True, choices, size)

    def _size_main(self, validating: bool, others: Choices | None = None, first: int = 0) -> tuple[Choices, Found]:
        """Search from the `first` size beside these `others`, or else from the loaders' sizes."""
        sizes, start = self._main_sizes(), self._start[self._stage]
        first = first or min(start.batch_size, sizes[-1])

        def choices_at(size: int) -> Choices:
            return self._with_main(self._main_at(size), others or self._start)

        def evaluate_at(size: int) -> Evaluation:
            return self._sizer.at(choices_at(size), validating=validating)

        follows = self._has_shared_size and (self._grow or self._stage in self._resized)
        phases = [*MAIN_PHASES[self._stage], *([VALIDATION] if follows else [])]
        found = search(sizes, evaluate_at, first, evaluate_at(first), phases)
        return choices_at(found.size or start.batch_size), found

    def _main_sizes(self) -> Sequence[int]:
        size = self._start[self._stage].batch_size
        is_free = self._grow and self._stage in self._resized
        smaller = range(1, size + 1) if is_free else self._smaller_sizes(self._stage, size)
        most = min(self._most() or size, MOST_SAMPLES, *self._ceilings.values()) if self._grow else size
        sizes = [*(each for each in smaller if each <= self._largest), *range(size + 1, most + 1)]
        return self._safe_for_batch_norm(sizes)

    def _most(self) -> int | None:
        """Return the largest size that the data fills, and of which a limit such as 0.1 still leaves a whole batch."""
        batch_sources = self._sizer.batch_sources
        sizes = [batch_sources[self._stage].most]
        for role in [self._stage, *([VALIDATION] if self._has_shared_size else [])]:
            share, most = getattr(self._sizer.trainer, LIMITS[role], None), batch_sources[role].most
            if most and isinstance(share, float) and 0 < share < 1:
                batches = math.ceil(1 / share)
                sizes.append(max(most // (batches if batches * share >= 1 else batches + 1), 1))
        return min(filter(None, sizes), default=None)

    def _size_validation(self, choices: Choices) -> tuple[Choices, Found]:
        start = choices[VALIDATION]

        def choices_at(size: int) -> Choices:
            return {**choices, VALIDATION: self._smaller(VALIDATION, start, size)}

        def evaluate_at(size: int) -> Evaluation:
            return self._sizer.at(choices_at(size))

        size = start.batch_size
        found = search(self._smaller_sizes(VALIDATION, size), evaluate_at, size, evaluate_at(size), [VALIDATION])
        return choices_at(found.size or size), found

    def _safe_for_batch_norm(self, sizes: Sequence[int]) -> Sequence[int]:
        """Leave out the loader sizes that would end each epoch on one sample, on which BatchNorm1d raises."""
        main, loaders = self._sizer.workload.main, self._sizer.workload.loaders.get("fit")
        if not (main and main.most and main.size and loaders):
            return sizes
        if not any(isinstance(part, torch.nn.BatchNorm1d) for part in self._job.module.modules()):
            return sizes
        if all(getattr(loader.batch_sampler, "drop_last", False) for loader in loaders.each):
            return sizes
        requested, samples = main.size, main.most

        def last_batch(size: int) -> int:
            if size < requested and self._stage not in self._resized:
                return 0
            if self._grow or requested % size:
                return samples % size
            rest = samples % requested
            return rest // math.ceil(rest / size) if rest > 1 else 0

        return [size for size in sizes if size in (1, requested) or last_batch(size) != 1]


def _validation_overflows(estimate: Estimate) -> bool:
    return required_at(estimate, estimate.phases.get(VALIDATION, 0)) > estimate.budget_bytes
