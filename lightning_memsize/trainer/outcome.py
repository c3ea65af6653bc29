"""From a plan to what the user is told: the report, a warning or an error."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_memsize.estimator import ExplainedEstimate
from lightning_memsize.records.notes import Growth, Later, Note, Omission
from lightning_memsize.records.trace import HOOKS
from lightning_memsize.report import messages, shortfall
from lightning_memsize.report.sentences import sentence
from lightning_memsize.result import Estimate
from lightning_memsize.search.assessment import Advice
from lightning_memsize.trainer.agreement import Vote
from lightning_memsize.trainer.request import Request
from lightning_memsize.trainer.sizing import Proposal, has_callback
from lightning_memsize.units import MIB

_NO_PROPOSAL = Proposal()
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


class Announcer:
    """Decides what this rank says about each estimate of a run. A problem is announced once."""

    def __init__(self, request: Request) -> None:
        self.notes: list[str] = []
        """They go into every estimate from now on."""
        self.speaks = True
        self.run_has_started = False
        self._request = request
        self._has_warned = False

    @property
    def advice(self) -> Advice:
        return "never" if not self.speaks else "always" if self._request.options.advice else "if_short"

    def outcome(
        self,
        result: ExplainedEstimate,
        proposal: Proposal = _NO_PROPOSAL,
        votes: Sequence[Vote] = (),
        *,
        final: bool = True,
    ) -> Outcome:
        """What to say. `votes` count if they still describe the run, and unless `final` another estimate follows."""
        is_short = result.estimate.fits is False
        short_ranks = [(rank, vote) for rank, vote in enumerate(votes) if vote.short and not is_short]
        elsewhere = [messages.short_on(rank, vote.required_bytes, vote.budget_bytes) for rank, vote in short_ranks[:1]]
        result = result.with_notes(*elsewhere, *self.notes).grounded()
        outcome = Outcome(result.estimate, report=(final or is_short) and not self._has_warned)
        outcome.is_for_later = HOOKS in result.estimate.phases or any(map(_is_about_later, result.records))
        outcome.error = self._error(result, proposal, votes, elsewhere)
        # Once the run has started there is no exchange, so each rank speaks for its own shortfall.
        if outcome.report and not outcome.error and (self.speaks or (self.run_has_started and is_short)):
            outcome.warnings = [warning] if (warning := self._warning(result, proposal)) else []
            self._has_warned = bool(warning)
        return outcome

    def _error(
        self, result: ExplainedEstimate, proposal: Proposal, votes: Sequence[Vote], elsewhere: list[str]
    ) -> str | None:
        if proposal.smallest is not None:
            return messages.hopeless(proposal.smallest)
        if hopeless := [rank for rank, vote in enumerate(votes) if vote.hopeless]:
            return f"No batch size helps: not even the smallest fits on rank {hopeless[0]}."
        problems = [shortfall(result.estimate)] if result.estimate.fits is False else elsewhere
        if self._request.options.action == "raise" and problems:
            return " ".join(filter(None, [*problems, self._way_out(result)]))
        return None

    def _warning(self, result: ExplainedEstimate, proposal: Proposal) -> str:
        parts = [shortfall(result.estimate)] if result.estimate.fits is False else []
        if proposal.obstacle and (parts or any(choice.changes for choice in proposal.choices.values())):
            parts.append(messages.by_hand(proposal.obstacle, proposal.choices, self._accumulation()))
        elif parts:
            parts.append(self._way_out(result))
        if result.cause is not None:
            parts.append(messages.partial_estimate(result.cause))
        parts += [sentence(note) for note in result.records if _is_alarming(note)]
        return " ".join(filter(None, parts))

    def _way_out(self, result: ExplainedEstimate) -> str:
        is_too_late = self._request.options.resizes or self.run_has_started
        can_scale = not is_too_late and (self._request.stage != "fit" or self._accumulation() is not None)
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
    return isinstance(note, Later | Growth)
