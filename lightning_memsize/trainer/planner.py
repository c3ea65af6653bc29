"""Planner: the part of a Trainer's planning that runs the user's code, and so lives in a sealed process."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_memsize.data.workload import Workload
from lightning_memsize.estimator import Evaluation, ExplainedEstimate
from lightning_memsize.isolation.sealed import Sealed
from lightning_memsize.records.additivity import Additivity
from lightning_memsize.rehearsal import preload
from lightning_memsize.search.assessment import Advice, assess
from lightning_memsize.trainer.resume import Resume
from lightning_memsize.trainer.sizing import Choices, Proposal, Sizer


class Planned(NamedTuple):
    """An estimate at some batch sizes, with what the live run must know of the data behind it."""

    result: ExplainedEstimate
    start: Choices
    """The sizes as requested, or as a resumed run chose them."""
    loader_counts: dict[str, int]
    """How many loaders were read for each role."""
    is_unread: bool = False
    """The main loop's batches could not be read."""
    lacks_validation: bool = False
    """The run validates, and that is not in the estimate."""
    validation_bytes: int = 0
    """The size of the largest validation batch that was seen, at the requested batch size."""
    varies: bool = False
    """The shapes of samples differ, so that the estimate is for the worst batch."""


class Planner:
    """Reads one workload, and estimates it at any batch sizes. Every method returns plain data.

    The user's process calls these through `sealed_planner`. Between two calls it agrees with the other ranks, which a
    sealed process cannot do.
    """

    def __init__(self, trainer: Trainer, read: Callable[[], Workload], resume: Resume | None) -> None:
        self._trainer = trainer
        self._read = read
        self._resume = resume

    @cached_property
    def _sizer(self) -> Sizer:
        return Sizer(self._trainer, self._read(), self._resume)

    def at(self, choices: Choices | None = None) -> Planned:
        """Estimate the run at these sizes, or else at those that it starts from."""
        return self._planned(self._evaluation_at(choices))

    def assess(self, choices: Choices | None, advice: Advice) -> Planned:
        """The same, with the notes and the advice that the user gets."""
        return self._planned(assess(self._evaluation_at(choices), self._sizer.workload, advice))

    def propose(self, *, grow: bool) -> Proposal:
        return self._sizer.propose(grow=grow)

    def propose_for_validation(self) -> Proposal:
        return self._sizer.propose_for_validation()

    def additivity(self) -> Additivity:
        return self._sizer.additivity

    def _evaluation_at(self, choices: Choices | None) -> Evaluation:
        return self._sizer.at(self._sizer.start if choices is None else choices)

    def _planned(self, evaluation: Evaluation) -> Planned:
        workload = self._sizer.workload
        job = evaluation.job
        supplies = workload.validation.supplies if workload.validation else ()
        return Planned(
            evaluation.without_job(),
            self._sizer.start,
            {role: len(found.each) for role, found in workload.loaders.items()},
            is_unread=job.unread is not None,
            lacks_validation=job.validation_fallback is not None and not job.validation_batches,
            validation_bytes=max((supply.input_bytes for supply in supplies), default=0),
            varies=any(feed.varies for feed in (workload.main, workload.validation) if feed),
        )


def sealed_planner(trainer: Trainer, read: Callable[[], Workload], resume: Resume | None = None) -> Sealed[Planner]:
    """Return a Planner to use in a `with` block. `read` is called in its process."""
    preload()
    return Sealed(Planner(trainer, read, resume))
