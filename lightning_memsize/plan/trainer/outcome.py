"""From a plan to what the user is told: the report, a warning or an error."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_memsize.plan.estimator import ExplainedEstimate
from lightning_memsize.plan.search.assessment import Advice
from lightning_memsize.plan.trainer.agreement import Vote
from lightning_memsize.plan.trainer.obstacles import has_callback, once_for_each_batch
from lightning_memsize.plan.trainer.planner import Plan
from lightning_memsize.plan.trainer.proposal import Proposal
from lightning_memsize.plan.trainer.request import PlanRequest
from lightning_memsize.records.notes import Growth, LatePeak, Note, Omission
from lightning_memsize.records.step_plan import StepPlan
from lightning_memsize.records.trace import HOOKS
from lightning_memsize.report import messages
from lightning_memsize.report.micro_batches import differs
from lightning_memsize.report.sentences import sentence
from lightning_memsize.report.wording import shortfall
from lightning_memsize.result import Estimate
from lightning_memsize.units import MIB

_LEAK_BYTES = 4 * MIB


@dataclass
class Outcome:
    """What there is to say after a step of planning."""

    estimate: Estimate | None = None
    """None when the last one stands."""
    report: bool = False
    """The estimate is worth printing: no better one will follow, or its verdict is already clear."""
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    foresees_shortage: bool = False
    """A warning is of a batch that will not fit."""
    is_for_later: bool = False
    """The first steps may well need less than the estimate, or than the run."""


@dataclass(frozen=True)
class Circumstances:
    """Where a rank stands when it announces a plan."""

    accumulation: int
    """As it was requested."""
    notes: tuple[str, ...] = ()
    """They go into every estimate."""
    speaks: bool = True
    """It is the first of the ranks that have the same thing to say."""
    run_has_started: bool = False


class Announcer:
    """Decides what this rank says about each plan of a run. A problem is announced once."""

    def __init__(self, request: PlanRequest) -> None:
        self._request = request
        self._has_warned = False
        self._told: set[str] = set()

    def advice(self, setting: Circumstances) -> Advice:
        return "never" if not setting.speaks else "always" if self._request.options.advice else "if_short"

    def outcome(
        self, plan: Plan, proposal: Proposal, votes: Sequence[Vote], setting: Circumstances, *, is_final: bool
    ) -> Outcome:
        """Return what to say. Unless it `is_final`, another plan follows."""
        result = plan.result
        is_short = result.estimate.fits is False
        # The votes are for the run as it was requested, and a rank that scales does not stay short.
        counted = [vote for vote in votes if not self._request.options.scales or vote.blocked or vote.hopeless]
        short_ranks = [(rank, vote) for rank, vote in enumerate(votes) if vote in counted and vote.short]
        elsewhere = [messages.short_on(rank, *vote[:2]) for rank, vote in short_ranks[: 0 if is_short else 1]]
        changes, differences = self._changes(plan, setting)
        changes += [messages.ceiling(proposal.ceiling)] if proposal.ceiling and not proposal.obstacle else []
        result = result.with_notes(*elsewhere, *changes, *differences, *setting.notes).grounded()
        outcome = Outcome(result.estimate, report=(is_final or is_short) and not self._has_warned)
        outcome.is_for_later = HOOKS in result.estimate.phases or any(map(_is_about_later, result.records))
        outcome.error = self._error(result, proposal, votes, elsewhere, setting)
        if outcome.error:
            return outcome
        # Once the run has started there is no exchange, so each rank speaks for its own shortfall.
        if outcome.report and (setting.speaks or (setting.run_has_started and is_short)):
            outcome.warnings = [warning] if (warning := self._warning(result, proposal, setting)) else []
            self._has_warned = bool(warning)
        if setting.speaks and (news := [each for each in differences if each not in self._told]):
            self._told.update(news)
            outcome.warnings.append(" ".join(news))
        return outcome

    def _changes(self, plan: Plan, setting: Circumstances) -> tuple[list[str], list[str]]:
        """Return notes on what became of each batch size, and those on how the result differs, which are warned of."""
        trainer = self._request.trainer
        notes: list[str] = []
        differences: list[str] = []
        for role, choice in plan.choices.items():
            if not choice.changes:
                continue
            additivity = plan.steps.get(role, StepPlan()).additivity
            is_split = role == "fit" and choice.factor > 1
            caveats = [*(additivity.caveats if choice.cuts or is_split else ()), *(additivity.unless_cut * is_split)]
            caveats += once_for_each_batch(trainer, role, choice) if choice.resizes else []
            note = messages.changed(role, choice, setting.accumulation, trainer.world_size, is_same=not caveats)
            (differences if is_split and not choice.exact else notes).append(note)
            if caveats:
                differences.append(differs(choice.step_size, choice.requested, caveats, is_resized=not choice.cuts))
        return notes, differences

    def _error(
        self,
        result: ExplainedEstimate,
        proposal: Proposal,
        votes: Sequence[Vote],
        elsewhere: list[str],
        setting: Circumstances,
    ) -> str | None:
        if proposal.smallest is not None:
            return messages.hopeless(proposal.smallest)
        if hopeless := [rank for rank, vote in enumerate(votes) if vote.hopeless]:
            return f"No batch size helps: not even the smallest fits on rank {hopeless[0]}."
        problems = [shortfall(result.estimate)] if result.estimate.fits is False else elsewhere
        if self._request.options.action == "raise" and problems:
            return " ".join(filter(None, [*problems, self._way_out(result, setting)]))
        return None

    def _warning(self, result: ExplainedEstimate, proposal: Proposal, setting: Circumstances) -> str:
        parts = [shortfall(result.estimate)] if result.estimate.fits is False else []
        if proposal.obstacle and (parts or any(choice.changes for choice in proposal.choices.values())):
            parts.append(messages.by_hand(proposal.obstacle, proposal.choices, self._accumulation()))
        elif parts:
            parts.append(self._way_out(result, setting))
        if result.cause is not None:
            parts.append(messages.partial_estimate(result.cause))
        parts += [sentence(note) for note in result.records if _is_alarming(note)]
        return " ".join(filter(None, parts))

    def _way_out(self, result: ExplainedEstimate, setting: Circumstances) -> str:
        is_too_late = self._request.options.scales or setting.run_has_started
        is_automatic = self._request.trainer.lightning_module.automatic_optimization
        can_scale = not is_too_late and (self._request.stage != "fit" or is_automatic)
        return messages.way_out(result.fixes, can_scale=can_scale)

    def _accumulation(self) -> int | None:
        """The Trainer's setting, or None where it has no say."""
        trainer = self._request.trainer
        is_scheduled = has_callback(trainer, "GradientAccumulationScheduler")
        has_say = trainer.lightning_module.automatic_optimization and not is_scheduled
        return trainer.accumulate_grad_batches if has_say else None


def _is_alarming(note: Note) -> bool:
    """Validation that has yet to start is planned when it does, which is soon enough for a warning."""
    if isinstance(note, Growth):
        return note.is_leak and (note.device_bytes + note.host_bytes) * (note.batches + note.uncounted) >= _LEAK_BYTES
    return isinstance(note, Omission) and note.is_evidence and note.kind != "validation_unread"


def _is_about_later(note: Note) -> bool:
    if isinstance(note, Omission):
        return note.is_evidence or note.kind in ("callbacks", "hook_stopped", "later_stopped", "reloaded")
    return isinstance(note, LatePeak | Growth)
