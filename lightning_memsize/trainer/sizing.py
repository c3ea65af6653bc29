"""Which batch sizes one rank would choose, and what stands in the way of setting them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lightning_memsize._compat.classes import is_a
from lightning_memsize.data.resizing import obstacle_in
from lightning_memsize.data.workload import Workload, describe
from lightning_memsize.estimator import summarise
from lightning_memsize.parallel import rehearsal_job
from lightning_memsize.records.choice import Choice, splits_of
from lightning_memsize.records.job import Job
from lightning_memsize.rehearsal import rehearse, static_trace
from lightning_memsize.result import Estimate
from lightning_memsize.search.batch_size import MAIN_PHASES, MOST_SAMPLES, Found, required_at, search
from lightning_memsize.trainer.resume import Resume
from lightning_memsize.trainer.scaling import LIMITS, holders_of

VALIDATION = "validation"
Choices = dict[str, Choice]
"""By role: the stage, and in `fit` also "validation"."""


@dataclass(frozen=True)
class Rehearsed:
    job: Job
    estimate: Estimate
    failure: str | None
    input_bytes: int


def rehearsed(job: Job, failure: str | None = None) -> Rehearsed:
    """`estimator.evaluate`, with what planning also needs of the trace. With `failure`, only the static terms."""
    trace = static_trace(job, failure) if failure else rehearse(rehearsal_job(job))
    return Rehearsed(job, summarise(job, trace), trace.failure, trace.input_bytes)


@dataclass(frozen=True)
class Proposal:
    choices: Choices = field(default_factory=dict)
    smallest: Estimate | None = None
    """Set when no batch size helps: the estimate of the smallest."""
    obstacle: str | None = None
    """Why the choices cannot be applied, as the end of a sentence."""


class Sizer:
    """Estimates one workload at any choice of sizes, each once."""

    def __init__(self, workload: Workload, resume: Resume | None = None) -> None:
        self.workload = workload
        self._stage = workload.job.stage
        self._resume = resume
        self._rehearsed: dict[object, Rehearsed] = {}
        feeds = {self._stage: workload.main, VALIDATION: workload.validation}
        self.start: Choices = {role: Choice(feed.size, feed.size) for role, feed in feeds.items() if feed and feed.size}
        """The sizes as requested, or as a resumed run chose them."""
        saved = resume and resume.saved
        if saved and saved.requested == workload.batch_size and self._stage in workload.loaders:
            self.start = self._with_main(saved)

    def at(self, choices: Choices, *, validating: bool = True) -> Rehearsed:
        key = (frozenset(choices.items()), validating)
        if key not in self._rehearsed:
            self._rehearsed[key] = rehearsed(self.job_at(choices, validating=validating), self.workload.unread)
        return self._rehearsed[key]

    def job_at(self, choices: Choices, *, validating: bool = True) -> Job:
        workload, job = self.workload, self.workload.job
        if (main := choices.get(self._stage)) and main.changes:
            accumulates = self._stage == "fit" and getattr(job.module, "automatic_optimization", True)
            accumulate = job.accumulate_grad_batches * (main.factor if accumulates else 1)
            job = workload.at(main.batch_size, accumulate) if workload.batch_size else job
            job = replace(job, accumulate_grad_batches=accumulate)
        if not validating:
            return replace(job, validation_batches=())
        if workload.validation and VALIDATION in choices:
            return replace(job, validation_batches=workload.validation.batches(choices[VALIDATION].batch_size))
        return job

    def propose(self, *, grow: bool) -> Proposal:
        """With `grow`, the largest batch that fits. Otherwise the largest that keeps the effective batch."""
        estimate = self.at(self.start).estimate
        grow = grow and self._resume is None
        # A validation step that cannot be traced does not keep training from being sized.
        traces_validation = not (self.at(self.start).failure and self.workload.job.validation_batches)
        if not traces_validation:
            estimate = self.at(self.start, validating=False).estimate
        if estimate.method == "partial":
            return Proposal(self.start, estimate if estimate.fits is False else None)
        if estimate.fits and not grow:
            return Proposal(self.start)
        if self._stage not in self.start:
            return Proposal(self.start, obstacle="its batches have no size to read")

        sizes_itself = VALIDATION in self.start and not self._follows
        validating = traces_validation and not (sizes_itself and _validation_overflows(estimate))
        choices, found = self._size_main(grow, validating)
        if found.size is None and validating and sizes_itself and _peaks_in_validation(found.estimate):
            choices, found = self._size_main(grow, validating := False)
        if found.size and traces_validation and not validating:
            choices, found = self._size_validation(choices)
        if found.failure:
            return Proposal(self.start, obstacle=f"the step fails at other sizes. {found.failure.rstrip('.')}")
        if found.size is None and VALIDATION not in self.start and _peaks_in_validation(found.estimate):
            return Proposal(self.start, obstacle="it is the validation batches that do not fit")
        if found.size is None:
            inputs = {result.input_bytes for result in self._rehearsed.values()}
            if len(inputs) == 1 and self.start[self._stage].batch_size > 1:
                return Proposal(self.start, obstacle="its batch cannot be cut into smaller ones to try")
            return Proposal(self.start, found.estimate)
        return Proposal(choices, obstacle=self._obstacle(choices) if choices != self.start else None)

    @property
    def _follows(self) -> bool:
        """The module's own `batch_size` is that of validation too, and its steps may read it."""
        size, validation = self.workload.batch_size, self.workload.validation
        return bool(validation and validation.size == size and holders_of(size, self.workload.job.module))

    def _with_main(self, main: Choice) -> Choices:
        return {**self.start, self._stage: main, **({VALIDATION: main} if self._follows else {})}

    def _size_main(self, grow: bool, validating: bool) -> tuple[Choices, Found]:
        start = self.start[self._stage]

        def choices_at(size: int) -> Choices:
            return self._with_main(Choice(start.requested, size) if grow else start.split_to(size))

        def estimate_at(size: int) -> Estimate:
            return self.at(choices_at(size), validating=validating).estimate

        most = max(min(self._most() or start.requested, MOST_SAMPLES), start.requested)
        sizes = self._safe_for_batch_norm(range(1, most + 1) if grow else splits_of(start.batch_size), grow)
        phases = [*MAIN_PHASES[self._stage], *([VALIDATION] if self._follows else [])]
        found = search(sizes, estimate_at, {start.batch_size: estimate_at(start.batch_size)}, phases)
        return choices_at(found.size or start.batch_size), found

    def _most(self) -> int | None:
        """The largest size that the data fills, and of which a limit such as 0.1 still leaves a whole batch."""
        workload = self.workload
        assert workload.main is not None
        sizes = [workload.main.most]
        for role, feed in {self._stage: workload.main, VALIDATION: self._follows and workload.validation}.items():
            share = getattr(workload.job.trainer, LIMITS[role], None)
            if feed and feed.most and isinstance(share, float) and 0 < share < 1:
                batches = math.ceil(1 / share)
                sizes.append(max(feed.most // (batches if batches * share >= 1 else batches + 1), 1))
        return min(filter(None, sizes), default=None)

    def _size_validation(self, choices: Choices) -> tuple[Choices, Found]:
        start = choices[VALIDATION]

        def choices_at(size: int) -> Choices:
            return {**choices, VALIDATION: start.split_to(size)}

        def estimate_at(size: int) -> Estimate:
            return self.at(choices_at(size)).estimate

        known = {start.batch_size: estimate_at(start.batch_size)}
        found = search(splits_of(start.batch_size), estimate_at, known, [VALIDATION])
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
                return "its loader cannot be read before the run starts"
            loaders = self.workload.loaders[role].each
            for loader in loaders:
                try:
                    obstacle = obstacle_in(
                        loader, choice, alone=len(loaders) == 1, shapes_vary=feed.varies, training=role == "fit"
                    )
                except Exception as error:
                    obstacle = f"a resized copy of its loader fails with {describe(error).rstrip('.')}"
                if obstacle:
                    return obstacle
        return None

    def _training_obstacle(self, choice: Choice) -> str | None:
        job = self.workload.job
        trainer = job.trainer
        assert trainer is not None
        obstacles = {
            "manual optimization ignores accumulate_grad_batches": (
                choice.factor > 1 and not getattr(job.module, "automatic_optimization", True)
            ),
            "a GradientAccumulationScheduler sets the accumulation": (
                choice.factor > 1 and has_callback(trainer, "GradientAccumulationScheduler")
            ),
            "a BatchSizeFinder sets the batch size": has_callback(trainer, "BatchSizeFinder"),
            "setup() has already counted the steps of this run": trainer.train_dataloader is not None,
            "the checkpoint holds the loader's position at this batch size": self._resume and self._resume.is_pinned,
        }
        return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def has_callback(trainer: Any, class_name: str) -> bool:
    return any(is_a(callback, class_name) for callback in trainer.callbacks)


def _validation_overflows(estimate: Estimate) -> bool:
    return required_at(estimate, estimate.phases.get(VALIDATION, 0)) > estimate.budget_bytes


def _peaks_in_validation(estimate: Estimate | None) -> bool:
    return estimate is not None and estimate.phases.get(VALIDATION) == estimate.peak_bytes
