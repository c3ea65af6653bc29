"""Which batch sizes one rank would choose, and what stands in the way of setting them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.lightning_loaders import LIMITS
from lightning_memsize.data.reading import reading_data
from lightning_memsize.data.resizing import obstacle_in
from lightning_memsize.data.workload import VALIDATION, Workload
from lightning_memsize.estimator import Evaluation, evaluate
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.pieces import holders_of, state_of
from lightning_memsize.records.additivity import Additivity, Doubt
from lightning_memsize.records.choice import Choice, splits_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import describe
from lightning_memsize.records.trace import MAIN_PHASES
from lightning_memsize.report.sentences import sentence
from lightning_memsize.result import Estimate
from lightning_memsize.search.additivity import additivity_of
from lightning_memsize.search.batch_size import MOST_SAMPLES, Found, peaks_in, required_at, search
from lightning_memsize.trainer.resume import Resume

Choices = dict[str, Choice]
"""By role: the stage, and in `fit` also "validation"."""


@dataclass(frozen=True)
class Proposal:
    choices: Choices = field(default_factory=dict)
    smallest: Estimate | None = None
    """Set when no batch size helps: the estimate of the smallest."""
    obstacle: str | None = None
    """Why the choices cannot be applied, as the end of a sentence."""


class Sizer:
    """Estimates one workload at any choice of sizes, each once."""

    def __init__(self, trainer: Trainer, workload: Workload, resume: Resume | None = None) -> None:
        self._trainer, self.workload = trainer, workload
        self._stage = workload.job.stage
        self._resume = resume
        self._cuts = False
        """The search under way is for pieces that are cut inside the step."""
        self._evaluations: dict[object, Evaluation] = {}
        feeds = {self._stage: workload.main, VALIDATION: workload.validation}
        self.start: Choices = {role: Choice(feed.size, feed.size) for role, feed in feeds.items() if feed and feed.size}
        """The sizes as requested, or as a resumed run chose them."""
        saved = resume and resume.saved
        if saved and saved.requested == workload.batch_size and self._stage in workload.loaders:
            self.start = self._with_main(saved)

    def at(self, choices: Choices, *, validating: bool = True) -> Evaluation:
        key = (frozenset(choices.items()), validating)
        if key not in self._evaluations:
            self._evaluations[key] = evaluate(self._job_at(choices, validating=validating))
        return self._evaluations[key]

    @cached_property
    def additivity(self) -> Additivity:
        try:
            return additivity_of(self.workload) if self._stage == "fit" else Additivity()
        except Exception:
            return Additivity(doubts=(Doubt("unchecked"),))

    def _job_at(self, choices: Choices, *, validating: bool = True) -> Job:
        main = choices.get(self._stage)
        job = job_at(self.workload, choices, self.additivity.kept if main and main.cuts else frozenset())
        return job if validating else replace(job, validation_batches=())

    def propose(self, *, grow: bool) -> Proposal:
        """With `grow`, the largest batch that fits. Otherwise the largest that keeps the effective batch.

        Loaders are resized if they can be, and if that gives the result that cutting their batches would.
        """
        resized = self._propose(grow)
        shrinks = {role: choice for role, choice in resized.choices.items() if choice.ratio < 1}
        splits = "fit" in shrinks and shrinks["fit"].factor > 1 and self.workload.job.accumulates
        if not (shrinks and self._may_cut and (resized.obstacle or (splits and self.additivity.is_helped_by_cutting))):
            return resized
        if "fit" in shrinks and not (self.workload.job.accumulates and self.additivity.leads):
            return resized
        self._cuts = True
        cut = self._propose(grow=False)
        self._cuts = False
        if not (cut.obstacle or cut.smallest):
            return cut
        cause = cut.obstacle or "the whole batch would not fit beside a piece of it"
        return replace(resized, obstacle=resized.obstacle and f"{resized.obstacle}, and {cause}")

    def propose_for_validation(self) -> Proposal:
        """Cut the validation batches, and leave training as it is."""
        if self.at(self.start).estimate.fits is not False or VALIDATION not in self.start or not self._may_cut:
            return Proposal()
        self._cuts = True
        choices, found = self._size_validation(self.start)
        self._cuts = False
        return Proposal({VALIDATION: choices[VALIDATION]} if found.size else {})

    @property
    def _may_cut(self) -> bool:
        """DeepSpeed counts every backward as a batch, and a checkpoint of a resized run counts in its size."""
        is_resized = any(choice.changes for choice in self.start.values())
        return not (is_resized or (self._stage == "fit" and self._trainer.strategy.handles_gradient_accumulation))

    def _smaller(self, start: Choice, size: int) -> Choice:
        return start.cut_into(math.ceil(start.requested / size)) if self._cuts else start.split_to(size)

    def _propose(self, grow: bool) -> Proposal:
        estimate = self.at(self.start).estimate
        grow = grow and self._resume is None
        # A validation step that cannot be traced does not keep training from being sized.
        traces_validation = not (self.at(self.start).failed and self.workload.job.validation_batches)
        if not traces_validation:
            estimate = self.at(self.start, validating=False).estimate
        if estimate.method == "partial":
            return Proposal(self.start, estimate if estimate.fits is False else None)
        if estimate.fits and not grow:
            return Proposal(self.start)
        if self.workload.job.takes_iterator():
            return Proposal(self.start, obstacle="its step takes dataloader_iter")
        if self._stage not in self.start:
            return Proposal(self.start, obstacle="its batches have no size to read")

        sizes_itself = VALIDATION in self.start and not self._follows
        validating = traces_validation and not (sizes_itself and _validation_overflows(estimate))
        choices, found = self._size_main(grow, validating)
        if found.size is None and validating and sizes_itself and peaks_in(found.estimate, VALIDATION):
            choices, found = self._size_main(grow, validating := False)
        if found.size and traces_validation and not validating:
            choices, found = self._size_both(grow, choices)
        if found.failure:
            fails = "its batches cannot be cut" if self._cuts else "the step fails at other sizes"
            fails = "no other size could be tried" if is_out_of_time() else fails
            return Proposal(self.start, obstacle=f"{fails}. {sentence(found.failure).rstrip('.')}")
        if found.size is None and VALIDATION not in self.start and peaks_in(found.estimate, VALIDATION):
            return Proposal(self.start, obstacle="it is the validation batches that do not fit")
        if found.size is None:
            inputs = {result.input_bytes for result in self._evaluations.values()}
            if not self._cuts and len(inputs) == 1 and self.start[self._stage].batch_size > 1:
                return Proposal(self.start, obstacle="its batch cannot be cut into smaller ones to try")
            return Proposal(self.start, found.estimate)
        return Proposal(choices, obstacle=self._obstacle(choices) if choices != self.start and not self._cuts else None)

    @property
    def _follows(self) -> bool:
        """The module's own `batch_size` is that of validation too, and its steps may read it."""
        size, validation = self.workload.batch_size, self.workload.validation
        is_shared = validation and validation.size == size and holders_of(size, self.workload.job.module)
        return bool(is_shared) and not self._cuts

    def _with_main(self, main: Choice) -> Choices:
        return {**self.start, self._stage: main, **({VALIDATION: main} if self._follows else {})}

    def _main_at(self, size: int, grow: bool) -> Choice:
        start = self.start[self._stage]
        return Choice(start.requested, size) if grow else self._smaller(start, size)

    def _size_both(self, grow: bool, alone: Choices) -> tuple[Choices, Found]:
        """Size validation, and then training beside it, from the choice for training `alone`.

        That choice may leave no room for the gaps that validation leaves, so validation is sized beside half of it.
        """
        size = alone[self._stage].batch_size
        half = max(each for each in splits_of(size) if each <= max(size // 2, 1))
        choices, found = self._size_validation({**alone, self._stage: self._main_at(half, grow)})
        if found.size is None and half > 1:
            choices, found = self._size_validation({**alone, self._stage: self._main_at(1, grow)})
        if found.size is None:
            return choices, found
        return self._size_main(grow, True, {**choices, self._stage: alone[self._stage]})

    def _size_main(self, grow: bool, validating: bool, first: Choices | None = None) -> tuple[Choices, Found]:
        """Search from the `first` choices, whose validation stays, or else from the requested ones."""
        start = self.start[self._stage]
        first_size = (first or self.start)[self._stage].batch_size

        def choices_at(size: int) -> Choices:
            main = self._main_at(size, grow)
            return {**first, self._stage: main} if first else self._with_main(main)

        def evaluate_at(size: int) -> Evaluation:
            return self.at(choices_at(size), validating=validating)

        most = max(min(self._most() or start.requested, MOST_SAMPLES), start.requested)
        sizes = self._safe_for_batch_norm(range(1, most + 1) if grow else splits_of(start.batch_size), grow)
        phases = [*MAIN_PHASES[self._stage], *([VALIDATION] if self._follows else [])]
        found = search(sizes, evaluate_at, first_size, evaluate_at(first_size), phases)
        return choices_at(found.size or start.batch_size), found

    def _most(self) -> int | None:
        """The largest size that the data fills, and of which a limit such as 0.1 still leaves a whole batch."""
        workload = self.workload
        assert workload.main is not None
        sizes = [workload.main.most]
        for role, feed in {self._stage: workload.main, VALIDATION: self._follows and workload.validation}.items():
            share = getattr(self._trainer, LIMITS[role], None)
            if feed and feed.most and isinstance(share, float) and 0 < share < 1:
                batches = math.ceil(1 / share)
                sizes.append(max(feed.most // (batches if batches * share >= 1 else batches + 1), 1))
        return min(filter(None, sizes), default=None)

    def _size_validation(self, choices: Choices) -> tuple[Choices, Found]:
        start = choices[VALIDATION]

        def choices_at(size: int) -> Choices:
            return {**choices, VALIDATION: self._smaller(start, size)}

        def evaluate_at(size: int) -> Evaluation:
            return self.at(choices_at(size))

        size = start.batch_size
        found = search(splits_of(size), evaluate_at, size, evaluate_at(size), [VALIDATION])
        return choices_at(found.size or start.batch_size), found

    def _safe_for_batch_norm(self, sizes: Sequence[int], grow: bool) -> Sequence[int]:
        """Without the sizes that would end each epoch on one sample, on which BatchNorm1d raises."""
        main, module = self.workload.main, self.workload.job.module
        if self._stage != "fit" or not any(isinstance(part, torch.nn.BatchNorm1d) for part in module.modules()):
            return sizes
        loaders = self.workload.loaders.get("fit")
        if not (main and main.most and main.size and loaders):
            return sizes
        requested, samples = main.size, main.most
        if all(getattr(loader.batch_sampler, "drop_last", False) for loader in loaders.each):
            return sizes

        def last_piece(size: int) -> int:
            if grow or requested % size:
                return samples % size
            rest = samples % requested
            return rest // math.ceil(rest / size) if rest > 1 else 0

        return [size for size in sizes if size in (1, requested) or last_piece(size) != 1]

    def _obstacle(self, choices: Choices) -> str | None:
        changed = {role: choice for role, choice in choices.items() if choice != self.start[role]}
        if "fit" in changed and (obstacle := self._training_obstacle(changed["fit"])):
            return obstacle
        for role, choice in changed.items():
            feed = self.workload.validation if role == VALIDATION else self.workload.main
            if role not in self.workload.loaders or feed is None:
                return "its loader has no batch size that can be set"
            loaders = self.workload.loaders[role].each
            for loader in loaders:
                try:
                    with reading_data():
                        obstacle = obstacle_in(
                            loader, choice, alone=len(loaders) == 1, shapes_vary=feed.varies, training=role == "fit"
                        )
                except Exception as error:
                    obstacle = f"a resized copy of its loader fails with {describe(error)}"
                if obstacle:
                    return obstacle
        return None

    def _training_obstacle(self, choice: Choice) -> str | None:
        trainer = self._trainer
        obstacles = {
            "manual optimization ignores accumulate_grad_batches": choice.factor > 1
            and not self.workload.job.accumulates,
            "a GradientAccumulationScheduler sets the accumulation": (
                choice.factor > 1 and has_callback(trainer, "GradientAccumulationScheduler")
            ),
            "a BatchSizeFinder sets the batch size": has_callback(trainer, "BatchSizeFinder"),
            "setup() has already counted the steps of this run": trainer.train_dataloader is not None,
            "the checkpoint holds the loader's position at this batch size": self._resume and self._resume.is_pinned,
        }
        return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def job_at(workload: Workload, choices: Choices, kept: frozenset[str]) -> Job:
    """Return the workload's job at these sizes. `kept` names the tensors that are put back for each piece."""
    job = workload.job
    if (main := choices.get(job.stage)) and main.changes:
        accumulate = job.accumulate_grad_batches * (main.factor if job.accumulates else 1)
        if main.cuts:
            job = replace(job, cut=main, batch_size=main.batch_size).edited(partial(_keep, kept))
        elif workload.batch_size:
            job = workload.at(main.batch_size, accumulate)
        job = replace(job, accumulate_grad_batches=accumulate)
    if workload.validation and (choice := choices.get(VALIDATION)):
        batches = workload.validation.batches(choice.delivered.batch_size)
        return replace(job, validation_batches=batches, validation_cut=choice if choice.cuts else None)
    return job


def _keep(names: frozenset[str], module: torch.nn.Module) -> None:
    """Count the copies from which these tensors are put back before each piece."""
    for index, tensor in enumerate(tensor for name, tensor in state_of(module).items() if name in names):
        module.register_buffer(f"kept for pieces {index}", tensor.detach().clone(), persistent=False)


def has_callback(trainer: Any, class_name: str) -> bool:
    return any(is_a(callback, class_name) for callback in trainer.callbacks)


def _validation_overflows(estimate: Estimate) -> bool:
    return required_at(estimate, estimate.phases.get(VALIDATION, 0)) > estimate.budget_bytes
