"""This module searches for sizes at which the main loop and validation fit together."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lightning_memsize.inputs.cutting.module_state import batch_size_holders
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.memory.analysis.ceilings import Ceiling
from lightning_memsize.plan.estimator import Evaluation
from lightning_memsize.plan.search.batch_size import MOST_SAMPLES, SearchResult, peaks_in, required_at, search
from lightning_memsize.plan.trainer.obstacles import obstacle_to_resizing
from lightning_memsize.plan.trainer.planner_results import Choices, Proposal
from lightning_memsize.plan.trainer.size_limits import largest_size_for_data, safe_for_batch_norm
from lightning_memsize.plan.trainer.sizing import Sizer
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.records.choice import BatchChoice, cuts_of, splits_of
from lightning_memsize.records.notes import Failure, Omission
from lightning_memsize.records.trace import MAIN_PHASES
from lightning_memsize.report.sentences import sentence
from lightning_memsize.result import Estimate


def validation_shares_size(sizer: Sizer) -> bool:
    """Return whether the module has a `batch_size` attribute that holds the size of both training and validation.

    Both steps may read such an attribute, so the validation loader must be resized along with the training loader.
    """
    workload = sizer.workload
    if workload.validation is None or workload.validation.size != workload.batch_size:
        return False
    return bool(batch_size_holders(workload.batch_size, workload.job.module))


class _Searched(NamedTuple):
    """The result of searching one role's size."""

    choices: Choices
    """The sizes of all roles. If no size fits, the searched role has its loader's size."""
    found: SearchResult


class SizeSearch:
    """One search for the sizes of all roles, with a fixed way of shrinking each. Make one, and call `run` once.

    The variable of the search is a role's *step size*, the number of samples that its step gets at once. A step size
    above the loader's is reached by resizing. One below is reached by resizing for the `resized_roles`, and by cutting
    for the others. `search` finds the largest step size that fits for one role while the other role stays as it is, and
    this class decides in which order the two roles get their turn.

    If validation fits at its own size, or shrinks with the main loop, only the main loop is searched. Otherwise there
    are three turns. Take a fit with training batches of 64 and validation batches of 256, where neither fits and both
    can be cut:

    1. Training is searched with validation left out, and fits at a step size of, say, 32.
    2. Validation is searched beside training at half of that, 16, and fits at 86.
    3. Training is searched again, from 32, beside validation at 86. If 32 still fits, the proposal is to cut a
       training batch into 2 micro-batches and a validation batch into 3.

    In either case, validation may have held training below the size at which it fits alone. Validation then has a last
    turn, in which it may be cut further to make room for that size.
    """

    def __init__(
        self,
        sizer: Sizer,
        *,
        resized_roles: Collection[str],
        grow: bool,
        max_batch_size: int | None,
        keeps_main: bool = False,
    ) -> None:
        """Set up a search that starts from `sizer.loader_sizes`.

        Args:
            sizer: The workload and its estimates.
            resized_roles: The roles that shrink by resizing their loaders, and not by cutting.
            grow: Whether the main loop may get larger batches than its loader has.
            max_batch_size: The user's limit on the step size of the main loop.
            keeps_main: Whether the main loop's batches must stay as they are, so that only validation is searched.
        """
        self._keeps_main = keeps_main
        self._sizer = sizer
        self._stage = sizer.stage
        self._loader_sizes = sizer.loader_sizes
        self._resized_roles = set(resized_roles)
        self._main_is_resized = sizer.stage in self._resized_roles
        self._grow = grow
        self._validation_shares_size = validation_shares_size(sizer)
        self._max_step_size = max_batch_size or MOST_SAMPLES
        self._ceilings: dict[Ceiling, int] = {}
        """The largest batch size that each ceiling allows."""
        if max_batch_size is not None:
            self._ceilings["max_batch_size"] = max_batch_size

    def run(self) -> Proposal:
        """Return the sizes that fit, or the reason why there are none."""
        sizer = self._sizer
        unchanged = sizer.evaluate_at(self._loader_sizes)
        # A validation step that cannot be traced does not keep training from being sized.
        can_trace_validation = not (unchanged.failed and sizer.workload.job.validation_batches)
        if not can_trace_validation:
            unchanged = sizer.evaluate_at(self._loader_sizes, with_validation=False)

        proposal = self._proposal_without_search(unchanged.estimate)
        if proposal is not None:
            return proposal

        loader_size = self._loader_sizes[self._stage].batch_size
        for ceiling, growth in unchanged.room_to_grow.items():
            self._ceilings[ceiling] = max(int(loader_size * growth), loader_size)

        if can_trace_validation:
            searched = self._search_with_validation(unchanged.estimate)
        else:
            searched = self._search_main(self._loader_sizes, with_validation=False)
        return self._proposal_from(searched)

    def _proposal_without_search(self, estimate: Estimate) -> Proposal | None:
        """Return the proposal if the estimate of the run as it is makes a search needless, or none is possible."""
        loader_sizes = self._loader_sizes
        if estimate.method == "partial":
            if estimate.fits is False:
                return Proposal(loader_sizes, smallest=estimate)
            return Proposal(loader_sizes)

        main_size = loader_sizes.get(self._stage)
        exceeds_max_step_size = main_size is not None and main_size.batch_size > self._max_step_size
        if estimate.fits and not self._grow and not exceeds_max_step_size:
            return Proposal(loader_sizes)
        if self._sizer.workload.job.takes_iterator():
            return Proposal(loader_sizes, obstacle="its step takes dataloader_iter")
        if main_size is None:
            return Proposal(loader_sizes, obstacle="its batches have no size to read")
        return None

    # The order in which the roles are searched.

    def _search_with_validation(self, unchanged: Estimate) -> _Searched:
        """Search the main loop, and validation too if the run has any and it turns out not to fit at its own size."""
        shrinks_with_main = self._validation_shares_size and self._main_is_resized
        can_size_validation = VALIDATION in self._loader_sizes and not shrinks_with_main
        if not can_size_validation:
            return self._search_main(self._loader_sizes)
        if validation_exceeds_budget(unchanged):
            return self._search_in_turns()

        searched = self._search_main(self._loader_sizes)
        if not peaks_in(searched.found.estimate, VALIDATION):
            return searched
        if searched.found.size is None:
            return self._search_in_turns()

        largest_size = min(self._loader_sizes[self._stage].batch_size, self._max_step_size)
        if searched.found.size >= largest_size:
            return searched
        # Training has shrunk though its own peak is lower, so perhaps only for the fragmentation that validation adds.
        return self._with_room_for_training(searched)

    def _search_in_turns(self) -> _Searched:
        """Search training alone, then validation, and then training again beside that validation."""
        training_alone = self._search_main(self._loader_sizes, with_validation=False)
        if training_alone.found.size is None:
            return training_alone
        step_size = training_alone.choices[self._stage].step_size

        # Training at that size may leave no room for the fragmentation that validation adds. So validation is sized
        # beside half of it, and failing that beside a single sample.
        step_sizes = self._main_step_sizes()
        half_step_size = max((size for size in step_sizes if size <= step_size // 2), default=step_sizes[0])
        validation_sizes = self._shrunk_step_sizes(VALIDATION)
        validation = self._search_validation(half_step_size, validation_sizes)
        if validation.found.size is None and half_step_size > 1 and not self._keeps_main:
            validation = self._search_validation(1, validation_sizes)
        if validation.found.size is None:
            return validation

        # Fragmentation does not fall steadily with the size, so a search could pass over the size that is known to fit.
        fitting_size = validation.choices[self._stage].step_size
        together = self._search_main(validation.choices, first_size=step_size, least_size=fitting_size)
        return self._with_room_for_training(together)

    def _with_room_for_training(self, searched: _Searched) -> _Searched:
        """Cut validation further if training then gets the size at which it fits alone.

        Validation shrinks by no larger a factor than training grows.
        """
        training_size = searched.found.size
        if training_size is None or not self._validation_is_cut:
            return searched
        # If this search has been made before, the sizer has kept its estimates.
        wanted_size = self._search_main(self._loader_sizes, with_validation=False).found.size
        if wanted_size is None or wanted_size <= training_size:
            return searched
        if self._validation_shares_size and self._main_choice_at(wanted_size).resizes:
            # Validation's loader would be resized alike, and so would have other step sizes.
            return searched
        validation_size = searched.choices[VALIDATION].step_size
        least_size = validation_size * training_size / wanted_size
        step_sizes = [size for size in self._shrunk_step_sizes(VALIDATION) if least_size <= size < validation_size]
        if not step_sizes:
            return searched
        traded = self._search_validation(wanted_size, step_sizes)
        return searched if traded.found.size is None else traded

    @property
    def _validation_is_cut(self) -> bool:
        """Whether validation shrinks by cutting, to which no obstacle can turn up after the search."""
        return VALIDATION not in self._resized_roles and self._sizer.can_cut(VALIDATION)

    # The search for one role.

    def _search_main(
        self,
        other_choices: Choices,
        *,
        with_validation: bool = True,
        first_size: int | None = None,
        least_size: int = 1,
    ) -> _Searched:
        """Search the main loop's step size, with validation as `other_choices` has it.

        The search starts at `first_size`, which by default is the loader's size or the largest allowed below that.
        """
        step_sizes = [size for size in self._main_step_sizes() if size >= least_size]
        loader_size = self._loader_sizes[self._stage].batch_size
        if first_size is None:
            first_size = min(loader_size, step_sizes[-1])

        def choices_at(step_size: int) -> Choices:
            return self._with_main_choice(other_choices, self._main_choice_at(step_size))

        def evaluate_at(step_size: int) -> Evaluation:
            return self._sizer.evaluate_at(choices_at(step_size), with_validation=with_validation)

        changing_phases = list(MAIN_PHASES[self._stage])
        may_resize_main = self._grow or self._main_is_resized
        if self._validation_shares_size and may_resize_main:
            changing_phases.append(VALIDATION)
        found = search(step_sizes, evaluate_at, first_size, evaluate_at(first_size), changing_phases)
        return _Searched(choices_at(found.size or loader_size), found)

    def _search_validation(self, main_step_size: int, step_sizes: list[int]) -> _Searched:
        """Search these step sizes of validation, from the largest, beside the main loop at a fixed one."""
        main_choice = self._main_choice_at(main_step_size)
        loader_size = self._loader_sizes[VALIDATION].batch_size

        def choices_at(step_size: int) -> Choices:
            return {**self._loader_sizes, self._stage: main_choice, VALIDATION: self._shrunk_to(VALIDATION, step_size)}

        def evaluate_at(step_size: int) -> Evaluation:
            return self._sizer.evaluate_at(choices_at(step_size))

        found = search(step_sizes, evaluate_at, step_sizes[-1], evaluate_at(step_sizes[-1]), [VALIDATION])
        return _Searched(choices_at(found.size or loader_size), found)

    # The step sizes that there are, and the choice that gives each.

    @property
    def _main_may_take_any_size(self) -> bool:
        """Whether the main loop shrinks by resizing under "maximize", which need not keep the effective batch."""
        return self._grow and self._main_is_resized

    def _main_step_sizes(self) -> list[int]:
        """Return the step sizes that the main loop may have, in rising order."""
        loader_size = self._loader_sizes[self._stage].batch_size
        if self._keeps_main:
            return [loader_size]
        up_to_loader_size: Sequence[int]
        if self._main_may_take_any_size:
            up_to_loader_size = range(1, loader_size + 1)
        else:
            up_to_loader_size = self._shrunk_step_sizes(self._stage)
        step_sizes = [size for size in up_to_loader_size if size <= self._max_step_size]

        if self._grow:
            growing_roles: list[str] = [self._stage]
            if self._validation_shares_size:
                growing_roles.append(VALIDATION)
            largest_for_data = largest_size_for_data(self._sizer, growing_roles) or loader_size
            largest = min(largest_for_data, MOST_SAMPLES, *self._ceilings.values())
            step_sizes.extend(range(loader_size + 1, largest + 1))

        workload = self._sizer.workload
        return safe_for_batch_norm(step_sizes, workload, grow=self._grow, shrinks_by_resizing=self._main_is_resized)

    def _shrunk_step_sizes(self, role: str) -> list[int]:
        """Return the step sizes that `_shrunk_to` can give a role, in rising order and ending with its loader's."""
        loader_size = self._loader_sizes[role].batch_size
        if role in self._resized_roles:
            return splits_of(loader_size)
        return cuts_of(loader_size)

    def _shrunk_to(self, role: str, step_size: int) -> BatchChoice:
        """Return the choice that gives a role a smaller step size, and keeps its effective batch as well as it can."""
        unchanged = self._loader_sizes[role]
        if role in self._resized_roles:
            return unchanged.split_to(step_size)
        return unchanged.cut_into(math.ceil(unchanged.batch_size / step_size))

    def _main_choice_at(self, step_size: int) -> BatchChoice:
        unchanged = self._loader_sizes[self._stage]
        if step_size > unchanged.batch_size or self._main_may_take_any_size:
            return BatchChoice(unchanged.requested, step_size)
        return self._shrunk_to(self._stage, step_size)

    def _with_main_choice(self, other_choices: Choices, main_choice: BatchChoice) -> Choices:
        """Return the choices with a new one for the main loop.

        If validation shares the module's `batch_size`, its loader is resized alike. Validation batches that were to be
        cut are then cut into as many micro-batches as keep its step size.
        """
        choices = {**other_choices, self._stage: main_choice}
        if self._validation_shares_size and main_choice.resizes:
            validation_choice = other_choices[VALIDATION]
            micro_batches = 1
            if validation_choice.cuts:
                micro_batches = math.ceil(main_choice.batch_size / validation_choice.step_size)
            choices[VALIDATION] = main_choice.cut_into(micro_batches)
        return choices

    # From the result of the search to a proposal.

    def _proposal_from(self, searched: _Searched) -> Proposal:
        choices, found = searched
        if found.failure is not None:
            return Proposal(self._loader_sizes, obstacle=self._obstacle_after(found.failure))
        if found.size is None:
            return self._proposal_when_nothing_fits(found.estimate)

        new_loader_sizes = {}
        for role, choice in choices.items():
            if choice.delivered != self._loader_sizes[role]:
                new_loader_sizes[role] = choice.delivered
        return Proposal(
            choices,
            obstacle=obstacle_to_resizing(self._sizer, new_loader_sizes),
            ceiling=self._ceiling_reached(choices[self._stage].step_size),
        )

    def _obstacle_after(self, failure: Failure | Omission) -> str:
        """Return the obstacle for a search that has ended because other sizes could not be traced."""
        if is_out_of_time():
            reason = "no other size could be tried"
        elif self._main_is_resized:
            reason = "the step fails at other sizes"
        else:
            reason = "its batches cannot be cut"
        return f"{reason}. {sentence(failure).rstrip('.')}"

    def _proposal_when_nothing_fits(self, smallest: Estimate) -> Proposal:
        """Return a hopeless proposal, unless the search had no way to shrink what does not fit."""
        loader_sizes = self._loader_sizes
        if VALIDATION not in loader_sizes and peaks_in(smallest, VALIDATION):
            return Proposal(loader_sizes, obstacle="it is the validation batches that do not fit")

        input_sizes = {evaluation.input_bytes for evaluation in self._sizer.evaluations_so_far()}
        batch_never_shrank = len(input_sizes) == 1 and loader_sizes[self._stage].batch_size > 1
        if self._main_is_resized and batch_never_shrank:
            return Proposal(loader_sizes, obstacle="its batch cannot be cut into smaller ones to try")
        return Proposal(loader_sizes, smallest=smallest)

    def _ceiling_reached(self, step_size: int) -> Ceiling | None:
        """Return the ceiling that has kept the main loop from growing beyond this step size, if one has."""
        if not self._grow:
            return None
        for ceiling, largest in self._ceilings.items():
            if step_size == largest:
                return ceiling
        return None


def validation_exceeds_budget(estimate: Estimate) -> bool:
    """Return whether the peak of validation would not fit even if it were the run's highest."""
    return required_at(estimate, estimate.phases.get(VALIDATION, 0)) > estimate.budget_bytes
