"""This module turns a plan into what the user is told: the report, a warning or an error."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_memsize.plan.estimator import ExplainedEstimate
from lightning_memsize.plan.search.assessment import AdviceMode
from lightning_memsize.plan.trainer.agreement import Vote
from lightning_memsize.plan.trainer.planner_results import Plan, Proposal
from lightning_memsize.plan.trainer.request import PlanRequest
from lightning_memsize.plan.trainer.user_hooks import has_callback, per_batch_caveats
from lightning_memsize.records.additivity import Caveat
from lightning_memsize.records.notes import Growth, LatePeak, LaterTest, Note, Omission
from lightning_memsize.records.step_plan import StepPlan
from lightning_memsize.records.trace import HOOKS
from lightning_memsize.report import messages
from lightning_memsize.report.micro_batches import differs
from lightning_memsize.report.sentences import sentence
from lightning_memsize.report.wording import shortfall
from lightning_memsize.result import Estimate
from lightning_memsize.units import MIB

# A leak that adds up to less than this is a note in the report, but no warning.
_NOTABLE_LEAK_BYTES = 4 * MIB
# The omissions, besides those that are evidence of missing memory, which concern a later part of the run.
_OMISSIONS_OF_LATER_STEPS = ("hook_stopped", "later_stopped", "reloaded")


@dataclass
class Outcome:
    """What the callback is to store, print, warn of or raise after some part of planning."""

    estimate: Estimate | None = None
    """The new estimate, or None if the last one stands."""
    prints_report: bool = False
    """Whether the estimate is worth printing, because no better one will follow or its verdict is already clear."""
    printed_lines: int = 0
    """How many lines of that report have been printed already."""
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    """The message of a MemoryBudgetError that ends the run."""
    foresees_shortage: bool = False
    """Whether one of the warnings is about a batch that will not fit."""
    may_peak_later: bool = False
    """Whether the first steps may well need less than the estimate, or than the rest of the run."""


@dataclass(frozen=True)
class Circumstances:
    """The facts, besides the plan, that decide what a rank says."""

    requested_accumulation: int
    """The Trainer's `accumulate_grad_batches` before any loader was resized."""
    notes: tuple[str, ...] = ()
    """The notes that go into every estimate of the run."""
    is_reporting_rank: bool = True
    """Whether this rank is the first of those with the same finding. The others keep quiet about that finding."""
    run_has_started: bool = False
    """Whether a batch has arrived. From then on the ranks exchange no votes."""


class Announcer:
    """The object that decides what this rank says about each plan of a run.

    A run has several plans if a loop had to wait for its first batch. Each plan gets its notes, and an error if the
    run must not go on. But the user hears of a problem only once: after the first warning about an estimate, no later
    plan is printed or gets such a warning. Each way in which new sizes may change the run's result is warned of
    separately, and also once.
    """

    def __init__(self, request: PlanRequest) -> None:
        self._request = request
        self._has_warned_of_estimate = False
        self._announced_differences: set[str] = set()

    def advice_wanted(self, circumstances: Circumstances) -> AdviceMode:
        """Return when the planner is to work out advice. Advice takes rehearsals, so only a reporting rank gets any."""
        if not circumstances.is_reporting_rank:
            return "never"
        if self._request.options.advice:
            return "always"
        return "if_short"

    def outcome(
        self, plan: Plan, proposal: Proposal, votes: Sequence[Vote], circumstances: Circumstances, *, is_final: bool
    ) -> Outcome:
        """Return what to say about a plan.

        Args:
            plan: The plan that the run follows from now on.
            proposal: The proposal behind the plan, which says what stood in the way of other sizes.
            votes: The votes of all ranks. There are none for a plan that is made during the run.
            circumstances: The state of this rank.
            is_final: False if the main loop will be planned again at its first batch.
        """
        is_short = plan.result.estimate.fits is False
        other_shortfall = None
        if not is_short:
            other_shortfall = self._shortfall_on_first_short_rank(votes)
        size_notes, differences = self._describe_sizes(plan, proposal, circumstances)
        notes = [*size_notes, *differences, *circumstances.notes]
        if other_shortfall is not None:
            notes.insert(0, other_shortfall)
        result = plan.result.with_notes(*notes).with_final_verdict()

        outcome = Outcome(
            result.estimate,
            prints_report=(is_final or is_short) and not self._has_warned_of_estimate,
            printed_lines=plan.printed_lines,
            error=self._error(result, proposal, votes, other_shortfall, circumstances),
            may_peak_later=_may_peak_later(result),
        )
        if outcome.error is not None:
            return outcome

        # Once the run has started there are no votes, so each rank warns of its own shortfall.
        has_unshared_shortfall = is_short and circumstances.run_has_started
        may_warn = circumstances.is_reporting_rank or has_unshared_shortfall
        if outcome.prints_report and may_warn:
            warning = self._warning(result, proposal, circumstances)
            if warning:
                outcome.warnings.append(warning)
                self._has_warned_of_estimate = True

        new_differences = [text for text in differences if text not in self._announced_differences]
        if circumstances.is_reporting_rank and new_differences:
            self._announced_differences.update(new_differences)
            outcome.warnings.append(" ".join(new_differences))
        return outcome

    def _shortfall_on_first_short_rank(self, votes: Sequence[Vote]) -> str | None:
        """Return a sentence about the first rank on which the run will not fit, or None if there is no such rank."""
        for rank, vote in enumerate(votes):
            # A vote is about the run before any scaling, and a rank that scales does not stay short.
            will_scale = self._request.options.scales and not (vote.has_obstacle or vote.is_hopeless)
            if vote.is_short and not will_scale:
                return messages.short_on(rank, vote.required_bytes, vote.budget_bytes)
        return None

    def _describe_sizes(
        self, plan: Plan, proposal: Proposal, circumstances: Circumstances
    ) -> tuple[list[str], list[str]]:
        """Return the notes on what became of each batch size, and the notes on how the run's result may differ.

        Both lists go into the estimate. The second is also warned of.
        """
        accumulation = circumstances.requested_accumulation
        world_size = self._request.trainer.world_size
        size_notes: list[str] = []
        differences: list[str] = []
        for role, choice in plan.choices.items():
            if not choice.changes:
                continue
            caveats = self._caveats(plan, role)
            note = messages.changed(role, choice, accumulation, world_size, is_same=not caveats)
            accumulates_more = role == "fit" and choice.factor > 1
            if accumulates_more and not choice.keeps_effective_batch:
                # The effective batch was meant to stay, and has changed.
                differences.append(note)
            else:
                size_notes.append(note)
            if caveats:
                differences.append(differs(choice.step_size, choice.requested, caveats, is_resized=not choice.cuts))

        if proposal.ceiling is not None and proposal.obstacle is None:
            size_notes.append(messages.ceiling(proposal.ceiling))
        return size_notes, differences

    def _caveats(self, plan: Plan, role: str) -> list[Caveat]:
        """Return the reasons why a role may give another result at its planned sizes than at the requested one."""
        choice = plan.choices[role]
        additivity = plan.steps.get(role, StepPlan()).additivity
        accumulates_more = role == "fit" and choice.factor > 1
        caveats: list[Caveat] = []
        if choice.cuts or accumulates_more:
            caveats.extend(additivity.caveats)
        if accumulates_more:
            caveats.extend(additivity.resize_caveats)
        if choice.resizes:
            caveats.extend(per_batch_caveats(self._request.trainer, role, choice))
        return caveats

    def _error(
        self,
        result: ExplainedEstimate,
        proposal: Proposal,
        votes: Sequence[Vote],
        other_shortfall: str | None,
        circumstances: Circumstances,
    ) -> str | None:
        """Return why the run must not go on, or None if it may. A cause on any rank ends the run on all of them."""
        if proposal.smallest is not None:
            return messages.no_batch_size_fits(proposal.smallest)
        for rank, vote in enumerate(votes):
            if vote.is_hopeless:
                return f"No batch size helps: not even the smallest fits on rank {rank}."

        if self._request.options.action != "raise":
            return None
        if result.estimate.fits is False:
            problem = shortfall(result.estimate)
        elif other_shortfall is not None:
            problem = other_shortfall
        else:
            return None
        return _joined([problem, self._way_out(result, circumstances)])

    def _warning(self, result: ExplainedEstimate, proposal: Proposal, circumstances: Circumstances) -> str:
        """Return one text with all that is wrong with an estimate. The text is empty if nothing is."""
        is_short = result.estimate.fits is False
        wanted_other_sizes = any(choice.changes for choice in proposal.choices.values())
        sentences = []
        if is_short:
            sentences.append(shortfall(result.estimate))
        if proposal.obstacle is not None and (is_short or wanted_other_sizes):
            sentences.append(
                messages.manual_settings(proposal.obstacle, proposal.choices, self._accumulation_in_effect())
            )
        elif is_short:
            sentences.append(self._way_out(result, circumstances))
        if result.cause is not None:
            sentences.append(messages.partial_estimate(result.cause))
        others = [sentence(note) for note in result.records if _deserves_warning(note)]
        sentences.extend(text for text in others if not result.estimate.main_cause.startswith(text))
        return _joined(sentences)

    def _way_out(self, result: ExplainedEstimate, circumstances: Circumstances) -> str:
        """Return a sentence with a change that would make the run fit, which is empty if no such change is known."""
        if result.estimate.main_cause:
            return ""  # It has its own remedy, and any other would only put the failure off.
        request = self._request
        is_too_late_to_suggest = request.options.scales or circumstances.run_has_started
        optimizes_manually = request.stage == "fit" and not request.trainer.lightning_module.automatic_optimization
        can_scale = not (is_too_late_to_suggest or optimizes_manually)
        return messages.best_fix(result.fixes, can_scale=can_scale)

    def _accumulation_in_effect(self) -> int | None:
        """Return the Trainer's `accumulate_grad_batches`, or None where that setting has no effect."""
        trainer = self._request.trainer
        if not trainer.lightning_module.automatic_optimization:
            return None
        if has_callback(trainer, "GradientAccumulationScheduler"):
            return None
        return trainer.accumulate_grad_batches


def _joined(sentences: Sequence[str]) -> str:
    """Return the sentences that are not empty as one text."""
    return " ".join(text for text in sentences if text)


def _deserves_warning(note: Note) -> bool:
    """Return whether a note is about a notable leak, a test that will not fit, or memory that is not counted."""
    if isinstance(note, Growth):
        total_bytes = (note.device_bytes + note.host_bytes) * (note.batches + note.uncounted)
        return note.is_leak and total_bytes >= _NOTABLE_LEAK_BYTES
    if isinstance(note, LaterTest):
        return bool(note.shortfall)
    if isinstance(note, Omission):
        # Validation that has yet to start is planned when it does, which is soon enough for a warning.
        return note.is_missing_memory and note.kind != "validation_unread"
    return False


def _may_peak_later(result: ExplainedEstimate) -> bool:
    """Return whether the first steps may need less than the estimate, or than the rest of the run."""
    if HOOKS in result.estimate.phases:
        return True
    return any(_is_about_later_steps(note) for note in result.records)


def _is_about_later_steps(note: Note) -> bool:
    if isinstance(note, Omission):
        return note.is_missing_memory or note.kind in _OMISSIONS_OF_LATER_STEPS
    return isinstance(note, LatePeak | Growth)
