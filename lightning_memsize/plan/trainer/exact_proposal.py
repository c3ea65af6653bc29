"""This module finds, for `action="auto"`, the cheapest changes with which a fit has room and the same results."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from lightning_memsize._compat.callbacks import has_hooks, taking_memory
from lightning_memsize.memory.recomputation.selection import Selection
from lightning_memsize.micro_batches.runner import obstacle_to_cutting
from lightning_memsize.plan.estimator import Evaluation
from lightning_memsize.plan.search.changes import chunked_loss, is_compiled
from lightning_memsize.plan.search.checkpointing import CheckpointingSearch
from lightning_memsize.plan.search.structure import structure_of
from lightning_memsize.plan.trainer.planner_results import Choices, Proposal
from lightning_memsize.plan.trainer.proposal import sizes_from_checkpoint
from lightning_memsize.plan.trainer.size_search import SizeSearch, validation_exceeds_budget
from lightning_memsize.plan.trainer.sizing import Sizer
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.records.savings import NO_SAVINGS, Reserve, Savings, SavingsPlan
from lightning_memsize.report import savings as words

_RESERVES = 3
_LAST_ZERO_STAGE = 3
# These hooks would notice if the gradients went before forward.
_HOOKS_OF_ZERO_GRAD = ("on_before_zero_grad", "optimizer_zero_grad")


def cuts_exactly(sizer: Sizer, role: str) -> bool:
    """Return whether a role's batches can be cut, and nothing is known by which that would change any result."""
    if role not in sizer.loader_sizes or not sizer.can_cut(role):
        return False
    additivity = sizer.additivity(role)
    return not (additivity.caveats or additivity.lesser_caveats)


class _Found(NamedTuple):
    """Savings, with the sizes at which the run is known to fit with them."""

    savings: Savings
    choices: Choices


class ExactSearch:
    """One search for the changes that keep a fit's results. Make one, and call `run` once.

    Cost is counted in repeated FLOPs, so the changes are tried in this order, until the run fits:

    1. None, or those that the checkpoint of a resumed run has.
    2. Clearing the gradients before forward.
    3. Micro-batches, if they are exact.
    4. Checkpointing, a chunked loss, or both, whichever repeats least. If micro-batches are exact, this is for single
       samples, and otherwise for the whole batch.
    5. What "scale" does. If even that finds no size, step 4 is tried for the smallest micro-batches, exact or not.

    Validation keeps no activations. It is cut as under "scale", and until that is done counts at its smallest.
    """

    def __init__(
        self, sizer: Sizer, scale: Callable[[Sizer], Proposal], max_batch_size: int | None, *, may_use_whole_gpu: bool
    ) -> None:
        """`scale` returns what the action "scale" would propose."""
        self._sizer = sizer
        self._scale = scale
        self._max_batch_size = max_batch_size
        self._may_use_whole_gpu = may_use_whole_gpu
        self._searches: dict[object, CheckpointingSearch | None] = {}

    def run(self) -> Proposal:
        """Return the sizes and the savings that fit, or else the proposal of "scale"."""
        sizer = self._sizer
        sizer.loader_sizes.update(sizes_from_checkpoint(sizer))
        if sizer.stage != "fit" or self._plain.cause is not None:
            return self._scale(sizer)

        whole = self._with_validation_at_its_smallest(sizer.loader_sizes)
        main = whole.get("fit")
        is_cut_anyway = main is not None and main.batch_size > (self._max_batch_size or main.batch_size)
        may_cut = is_cut_anyway or cuts_exactly(sizer, "fit")
        smallest = self._with_smallest_micro_batches(whole) if may_cut else whole

        resumed = self._resumed_savings()
        if resumed and self._fits(resumed, smallest):
            return self._proposal_of(_Found(resumed, smallest), may_cut=may_cut)
        if not is_cut_anyway:
            for savings in dict.fromkeys([NO_SAVINGS, self._free_savings]):
                if self._fits(savings, whole):
                    return self._proposal_of(_Found(savings, whole), may_cut=False)
        if may_cut and self._fits(NO_SAVINGS, smallest):
            return self._proposal_of(_Found(NO_SAVINGS, smallest), may_cut=True)
        if (found := self._cheapest_recomputation(smallest)) is not None:
            return self._proposal_of(found, may_cut=may_cut)

        scaled = self._scale(sizer)
        if scaled.obstacle is not None or not self._fits(NO_SAVINGS, scaled.choices):
            last_resort = self._last_resort(whole)
            if last_resort is not None:
                return last_resort
        return replace(scaled, savings=SavingsPlan(obstacle=self._obstacle(smallest)))

    def _last_resort(self, whole: Choices) -> Proposal | None:
        """Return the smallest micro-batches with savings, for a run that "scale" cannot fit, or None if they fail too.

        Where the run may use the whole GPU, it is enough that its tensors fit. The allowances beside them are cautious,
        and the run itself will show what the GPU can take.
        """
        can_cut = "fit" in whole and self._sizer.can_cut("fit")
        smallest = self._with_smallest_micro_batches(whole) if can_cut else whole
        if (found := self._cheapest_recomputation(smallest)) is not None:
            return self._proposal_of(found, may_cut=can_cut)
        if not self._may_use_whole_gpu:
            return None
        for others in self._alternatives(smallest):
            search = self._search(others, smallest)
            lowest = None if search is None else search.lowest(partial(self._evaluate_blocks, others, smallest))
            if lowest is None:
                continue
            savings = _with_blocks(others, lowest)
            estimate = self._evaluate(savings, smallest).estimate
            if estimate.peak_bytes <= estimate.budget_bytes:
                return Proposal(smallest, savings=SavingsPlan(savings))
        return None

    # Estimates.

    @cached_property
    def _plain(self) -> Evaluation:
        """The estimate of the run as it is, without its validation if that cannot be traced."""
        return self._evaluate(NO_SAVINGS, self._sizer.loader_sizes)

    @cached_property
    def _can_trace_validation(self) -> bool:
        return not (self._sizer.evaluate_unchanged().failed and self._sizer.workload.job.validation_batches)

    def _evaluate(self, savings: Savings, choices: Choices) -> Evaluation:
        return self._sizer.with_savings(savings).evaluate_at(choices, with_validation=self._can_trace_validation)

    def _evaluate_blocks(self, others: Savings, choices: Choices, blocks: tuple[str, ...]) -> Evaluation:
        return self._evaluate(replace(others, blocks=blocks), choices)

    def _fits(self, savings: Savings, choices: Choices) -> bool:
        evaluation = self._evaluate(savings, choices)
        return evaluation.cause is None and bool(evaluation.estimate.fits)

    # Sizes.

    def _with_validation_at_its_smallest(self, choices: Choices) -> Choices:
        """Return the choices with validation one sample at a time, unless it has room as it is."""
        validation = choices.get(VALIDATION)
        if validation is None or not validation_exceeds_budget(self._plain.estimate):
            return choices
        if self._sizer.can_cut(VALIDATION):
            return {**choices, VALIDATION: validation.cut_into(validation.batch_size)}
        return {**choices, VALIDATION: validation.split_to(1)}

    def _with_smallest_micro_batches(self, choices: Choices) -> Choices:
        main = choices["fit"]
        # A batch norm may refuse to train on a single sample.
        has_batch_norm = any(caveat.kind == "batch_norm" for caveat in self._sizer.additivity("fit").caveats)
        count = max(main.batch_size // 2, 1) if has_batch_norm else main.batch_size
        return {**choices, "fit": main.cut_into(count)}

    def _proposal_of(self, found: _Found, *, may_cut: bool) -> Proposal:
        """Return the proposal with these savings, and with micro-batches as large as they leave room for."""
        sizer = self._sizer.with_savings(found.savings)
        proposal = Proposal(found.choices)
        if found.choices != sizer.loader_sizes:
            uncuttable = [role for role in sizer.loader_sizes if not sizer.can_cut(role)]
            searched = SizeSearch(
                sizer, resized_roles=uncuttable, grow=False, max_batch_size=self._max_batch_size, keeps_main=not may_cut
            ).run()
            # The search also says whether a loader can be resized, so its proposal stands even with an obstacle.
            if not searched.is_hopeless:
                proposal = searched
        return replace(proposal, savings=SavingsPlan(found.savings, self._reserves_beyond(found)))

    # Savings.

    @cached_property
    def _free_savings(self) -> Savings:
        """The savings that cost nothing: clearing the gradients early, if that would do anything and go unnoticed."""
        job = self._plain.job
        if self._plain.estimate.fits or job.accumulate_grad_batches > 1 or job.parallelism.zero is not None:
            return NO_SAVINGS
        if obstacle_to_cutting(job.module, "fit") or job.loop is None:
            return NO_SAVINGS
        if has_hooks(job.module, taking_memory(job.loop.callbacks), *_HOOKS_OF_ZERO_GRAD):
            return NO_SAVINGS
        return Savings(clears_gradients=not self._sizer.additivity("fit").reads_gradients)

    def _resumed_savings(self) -> Savings:
        """Return the savings of the checkpoint that the run continues, if they still keep this module's results."""
        resume = self._sizer.resume
        if resume is None or not resume.saved_savings:
            return NO_SAVINGS
        saved = resume.saved_savings
        if saved.chunked_head not in (None, self._head):
            return NO_SAVINGS
        if saved.clears_gradients and self._sizer.additivity("fit").reads_gradients:
            return NO_SAVINGS
        if not saved.blocks:
            return saved
        search = self._search(saved, self._sizer.loader_sizes)
        return saved if search is not None and set(saved.blocks) <= set(search.selector.names) else NO_SAVINGS

    @cached_property
    def _head(self) -> str | None:
        """The name of the layer whose loss can be chunked, if there is one."""
        structure = structure_of(self._plain.job, self._plain.options)
        return None if chunked_loss(self._plain, structure) is None else structure.head

    def _search(self, savings: Savings, choices: Choices) -> CheckpointingSearch | None:
        """Return the search for blocks beside the other savings, or None if nothing may be checkpointed."""
        if self._obstacle_of_the_run is not None:
            return None
        others = replace(savings, blocks=())
        key = (others, choices.get("fit"))
        if key not in self._searches:
            job = self._sizer.with_savings(others).job_at(choices)
            # Ranks that plan during the run do not vote, and would wait for each other in different collectives.
            may_communicate = job.parallelism.world_size == 1 or job.progress.reached in ("nothing", "set-up")
            self._searches[key] = CheckpointingSearch.of(job, self._plain.options, may_communicate=may_communicate)
        return self._searches[key]

    @cached_property
    def _obstacle_of_the_run(self) -> str | None:
        zero = self._plain.job.parallelism.zero
        if zero is not None and zero.stage == _LAST_ZERO_STAGE:
            return words.GATHERS_EACH_LAYER
        if is_compiled(self._plain):
            return words.COMPILED
        return None

    def _obstacle(self, choices: Choices) -> str | None:
        """Return why nothing could be checkpointed, or None if that was possible and not enough."""
        if self._obstacle_of_the_run is not None:
            return self._obstacle_of_the_run
        search = self._search(self._free_savings, choices)
        if search is None:
            return words.NOT_INSPECTED
        return None if search.selector.names else words.NO_BLOCKS

    def _alternatives(self, choices: Choices) -> list[Savings]:
        """Return the savings beside which blocks may be checkpointed, with those first that promise the lower cost."""
        free = self._free_savings
        if self._head is None:
            return [free]
        search = self._search(free, choices)
        head_share = 0.0 if search is None else search.share_of(self._head)
        chunked = replace(free, chunked_head=self._head, recomputed_share=head_share)
        # Where neither is likely to fit, the chunked loss comes closer.
        return sorted([chunked, free], key=partial(self._likely_cost, choices))

    def _cheapest_recomputation(self, choices: Choices) -> _Found | None:
        """Return the savings that repeat the fewest FLOPs and fit at these sizes, or None if none do."""
        for others in self._alternatives(choices):
            selection = self._cheapest_blocks(others, choices)
            if selection is None:
                continue
            savings = _with_blocks(others, selection)
            with_gradients = replace(savings, clears_gradients=False)
            if savings.clears_gradients and self._fits(with_gradients, choices):
                savings = with_gradients
            return _Found(savings, choices)
        return None

    def _likely_cost(self, choices: Choices, others: Savings) -> float:
        """Return the share of FLOPs that these savings and the blocks they still need are predicted to repeat."""
        evaluation = self._evaluate(others, choices)
        if evaluation.cause is None and evaluation.estimate.fits:
            return others.recomputed_share
        search = None if evaluation.cause is not None else self._search(others, choices)
        guess = None if search is None else search.first_guess(evaluation.estimate)
        return float("inf") if guess is None else others.recomputed_share + guess.recomputed_share

    def _cheapest_blocks(self, others: Savings, choices: Choices) -> Selection | None:
        evaluation = self._evaluate(others, choices)
        if evaluation.cause is not None:
            return None
        if evaluation.estimate.fits:
            return Selection((), evaluation.estimate.peak_bytes, 0.0)
        search = self._search(others, choices)
        if search is None:
            return None
        nothing = search.selector.selection_of(())
        return search.cheapest_fitting(partial(self._evaluate_blocks, others, choices), nothing, evaluation.estimate)

    def _reserves_beyond(self, found: _Found) -> tuple[Reserve, ...]:
        """Return savings with more and more checkpointing than these, for a live run that needs more than planned."""
        savings, choices = found
        # The blocks were searched for beside the free savings, and a run that is short again needs those too.
        others = replace(savings, clears_gradients=self._free_savings.clears_gradients) if savings.blocks else savings
        search = self._search(others, choices)
        if search is None:
            return ()
        lowest = search.lowest(partial(self._evaluate_blocks, others, choices))
        if lowest is None:
            return ()
        start = search.selector.selection_of(savings.blocks)
        other_share = max(savings.recomputed_share - start.recomputed_share, 0.0)
        reserves = []
        for selection in search.steps_down_from(start, lowest, _RESERVES):
            more = replace(others, blocks=selection.blocks, recomputed_share=other_share + selection.recomputed_share)
            reserves.append(Reserve(more, start.peak_bytes - selection.peak_bytes))
        return tuple(reserves)


def _with_blocks(others: Savings, selection: Selection) -> Savings:
    share = others.recomputed_share + selection.recomputed_share
    return replace(others, blocks=selection.blocks, recomputed_share=share)
