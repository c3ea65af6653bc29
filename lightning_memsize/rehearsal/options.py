"""How a job is rehearsed, as opposed to what is: the choices of whoever asks, and what one attempt takes and gives."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch

from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Trace


class Inspector(Protocol):
    """Learns something about the module or its step inside a rehearsal's process."""

    def start(self, root: torch.nn.Module, context: Any) -> None:
        """Take the hollow module, once it has been configured and edited, and before it moves to the device.

        `context` is the rehearsal's `TraceContext`.
        """

    def result(self) -> Any:
        """Return what was learnt as plain data, once the rehearsal is over."""


class AttemptOptions(NamedTuple):
    """How one attempt at tracing a job goes about it. A rehearsal makes one attempt or several."""

    extent: Literal["whole run", "first steps", "static terms and a step", "static terms"] = "whole run"
    """How much of the run is traced. The static terms are the weights, the gradients and the optimizer's state."""
    thresholds_pass: bool = True
    """Every element passes a threshold on placeholder values. Otherwise they are compared as they are."""
    takes_other_branches: bool = False
    """A single truth value that follows from placeholder values is turned into its opposite."""
    compiles: bool = False
    """`torch.compile` is followed."""
    inspector: Inspector | None = None

    @property
    def is_static(self) -> bool:
        return self.extent in ("static terms and a step", "static terms")


class AttemptResult(NamedTuple):
    """What comes back from the process of one attempt."""

    trace: Trace
    misled: bool = False
    """The step failed after reading a placeholder value, so other placeholders might get it through."""
    branched: bool = False
    """The step took a branch that other placeholders would not, and the other branch might need more memory."""
    inspected: Any = None
    """The result of the attempt's inspector."""
    branch_lines: tuple[str, ...] = ()
    """The lines at which `takes_other_branches` changes what the step is told."""


class PausedScript(Protocol):
    """A script that waits at the start of its own training loop, and can go on from there any number of times."""

    def attempt(self, job: Job, options: AttemptOptions) -> AttemptResult: ...


@dataclass(frozen=True, eq=False)
class RehearsalOptions:
    """What the caller of an estimate wants of its rehearsals. A search passes the same on to each of its estimates."""

    follows_compile: Literal["always", "if_in_doubt", "never"] = "if_in_doubt"
    """Following `torch.compile` takes long. Otherwise compiled code counts as eager, with room for the difference."""
    first_steps_only: bool = False
    """Leave out what grows over an epoch, and the later points of the run."""
    batch_is_adjustable: bool = False
    """The caller may still change the batch size.

    A step that fails halfway then does not count against the run, and the estimate says how far the batch may grow.
    """
    wants_snapshot: bool = False
    """Whether the estimate is to come with a snapshot for torch's viewer. Estimates that derive from it have none."""
    script: PausedScript | None = None
    """The script that runs the steps in place of Lightning's loop, for a job that has a `script_loop`."""


DEFAULT_OPTIONS = RehearsalOptions()
