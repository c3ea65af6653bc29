"""These records are what a `Planner` returns. They are plain data, and so can leave its sealed process."""

from dataclasses import dataclass, field

from lightning_memsize.memory.analysis.ceilings import Ceiling
from lightning_memsize.plan.estimator import ExplainedEstimate
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.savings import NO_SAVINGS_PLAN, SavingsPlan
from lightning_memsize.records.step_plan import StepPlan
from lightning_memsize.result import Estimate

Choices = dict[str, BatchChoice]
"""A choice of sizes for each role. A role whose batch size is not known has no entry.

Choices that are called `loader_sizes` describe only the loaders, and cut nothing.
"""


@dataclass(frozen=True)
class Proposal:
    """The sizes that one rank would choose, or the reason why it has none.

    A proposal is of one of four kinds:

    - The `choices` alone are set: they can be applied. They may well be the sizes that the loaders have already.
    - `smallest` is set: no batch size fits.
    - `obstacle` is set, and the choices are the loaders' present sizes: no other size could be found.
    - `obstacle` is set, and the choices are new: they would fit, but only the user can set them.
    """

    choices: Choices = field(default_factory=dict)
    smallest: Estimate | None = None
    """The estimate at the smallest batch size, if not even that size fits."""
    obstacle: str | None = None
    """Why the batch size cannot be changed, as the end of a sentence."""
    ceiling: Ceiling | None = None
    """What kept the batch from growing further, other than the device's memory and the size of the data."""
    savings: SavingsPlan = NO_SAVINGS_PLAN
    """The changes to the steps that the choices count on."""

    @property
    def is_hopeless(self) -> bool:
        """Whether the run fits at no batch size."""
        return self.smallest is not None


@dataclass(frozen=True)
class Draft:
    """What one rank finds before it has heard from the others."""

    result: ExplainedEstimate
    """The estimate with the loaders at `loader_sizes`, and with no batch cut."""
    proposal: Proposal = field(default_factory=Proposal)
    loader_sizes: Choices = field(default_factory=dict)
    """The sizes that the loaders have unless the proposal is applied."""
    loader_counts: dict[str, int] = field(default_factory=dict)
    """The number of loaders that were read for each role."""


@dataclass(frozen=True)
class Plan:
    """The run as it will go, once the loaders' sizes are settled."""

    result: ExplainedEstimate
    """The estimate at `choices`, with its advice."""
    choices: Choices = field(default_factory=dict)
    steps: dict[str, StepPlan] = field(default_factory=dict)
    """For each role, what the live run needs in order to cut its batches or to warn of them."""
    awaited_roles: frozenset[str] = frozenset()
    """The roles that could not be planned, and are to be planned when their first batch arrives."""
    shapes_vary: bool = False
    """Whether the shapes of samples differ, so that the estimate is for the worst batch."""
    savings: SavingsPlan = NO_SAVINGS_PLAN
    printed_lines: int = 0
    """How many lines of the report were printed while the advice was being worked out."""
