"""These records say how the results of micro-batches add up to those of the whole batch, and where they do not."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

JoinRule = Literal["mean", "sum", "tokens", "same", "rows"]
"""How a value of the whole batch follows from those of its micro-batches.

It is their mean by samples, their sum, their mean by tokens, the value that they all have, or their rows in order.
"""
ValueKey = tuple[Any, ...]
"""The name of a step's value: ("log", name), ("log", name, "batch_size"), or "output" and the keys that lead to it."""


class Caveat(NamedTuple):
    """A reason why a step over micro-batches may give another result than one over the whole batch."""

    kind: Literal[
        # Planning finds these.
        "state",
        "compares",
        "selection",
        "tokens",
        "not_mean",
        "batch_norm",
        "unchecked",
        "per_batch",
        "per_call",
        # The live run finds these.
        "value",
        "skipped",
        "no_tokens",
        "edited_loss",
        "gradient_hooks",
        "not_undone",
        "random",
        "shared_gradient",
    ]
    """The reason. `report/micro_batches.py` has a sentence for each."""
    line: str = ""
    """The ``file:line`` in the user's code that the caveat is about, if there is one."""
    subject: str = ""
    """The name of the tensor, value or hook that the caveat is about, if there is one."""

    @property
    def comes_from_the_data(self) -> bool:
        """Whether some samples brought it about, so that the other ranks may never meet it."""
        return self.kind in ("skipped", "no_tokens")


class Tokens(NamedTuple):
    """What a loss averages over: the entries of one of the batch's tensors that are not `ignored`."""

    position: int
    """The tensor's place among the batch's tensors, in the order of `tensors_in`."""
    ignored: float
    """The value of the entries that do not count, such as a padding id or -100."""
    start: int
    """The first column that counts. Next-token prediction leaves one out."""


@dataclass(frozen=True)
class Additivity:
    """What it takes to run one loop's step on micro-batches, and still get the result of the whole batch."""

    loss: JoinRule = "mean"
    """How the losses of the micro-batches are weighed: as a "mean" over samples, a "sum", or a mean over "tokens"."""
    rules: dict[ValueKey, JoinRule] = field(default_factory=dict)
    """The rule for each value that the step logs or returns. A value whose rule is not known has no entry."""
    tokens: Tokens | None = None
    """How to count a batch's tokens for the rule "tokens", or None if no way was found."""
    kept: frozenset[str] = frozenset()
    """The names of the tensors that the step updates whatever the batch holds.

    Each micro-batch must find these tensors as the first did, so copies of them are kept and put back.
    """
    written: frozenset[str] = frozenset()
    """The names of all of the module's tensors that the step updates, except those of metrics and batch norms."""
    writes_batch: bool = False
    """Whether the step changes a tensor of its batch in place."""
    caveats: tuple[Caveat, ...] = ()
    """The reasons why the result may differ, however the batch is made smaller."""
    resize_caveats: tuple[Caveat, ...] = ()
    """Further caveats that hold for a resized loader, but not for a batch that is cut inside the step."""
    lesser_caveats: tuple[Caveat, ...] = ()
    """Further reasons, such as dropout, of which only an action that promises the same results warns beforehand."""
    reads_gradients: bool = True
    """Whether the step may use the gradients of the step before, so that they cannot be cleared before it."""
    may_be_cut: bool = True
    """Whether batches may be cut inside the step.

    They may not if a tensor has its samples elsewhere than in its first dimension, if the step fails on micro-batches,
    or if the run is not one whose batches are cut.
    """

    @classmethod
    def unchecked(cls) -> Additivity:
        """Return the additivity of a step that could not be checked. Its loss is taken for a mean, with a caveat."""
        return cls(caveats=(Caveat("unchecked"),))
