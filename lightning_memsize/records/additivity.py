"""Additivity: how the results of micro-batches add up to those of the whole batch, and where they do not."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

JoinRule = Literal["mean", "sum", "tokens", "same", "rows"]
"""How a value of the whole batch follows from those of its micro-batches.

It is their mean by samples, their sum, their mean by tokens, the value that they all have, or their rows in order.
"""
ValueKey = tuple[Any, ...]
"""Names a value of the step: ("log", name), ("log", name, "batch_size"), or "output" and the keys that lead to it."""


class Caveat(NamedTuple):
    """A reason why a step over micro-batches may give another result than one over the whole batch."""

    kind: Literal[
        # Those that a rehearsal finds.
        "state",
        "compares",
        "selection",
        "tokens",
        "not_mean",
        "batch_norm",
        "unchecked",
        "per_batch",
        # Those that the live run finds.
        "value",
        "skipped",
        "no_tokens",
        "edited_loss",
        "gradient_hooks",
        "not_undone",
        "random",
        "shared_gradient",
    ]
    line: str = ""
    subject: str = ""
    """The name of the tensor, value or hook."""


class Tokens(NamedTuple):
    """What a loss averages over: the entries of one of the batch's tensors that are not `ignored`."""

    position: int
    ignored: float
    start: int
    """The first column that counts. Next-token prediction leaves one out."""


@dataclass(frozen=True)
class Additivity:
    loss: JoinRule = "mean"
    rules: dict[ValueKey, JoinRule] = field(default_factory=dict)
    """For the values that the step logs or returns. One whose rule is not known has no entry."""
    tokens: Tokens | None = None
    kept: frozenset[str] = frozenset()
    """Tensors that the step updates whatever the batch holds. Each micro-batch must find them as the first did."""
    written: frozenset[str] = frozenset()
    """All of the module's tensors that the step updates, apart from those of metrics and batch norms."""
    writes_batch: bool = False
    """The step changes a tensor of its batch in place."""
    caveats: tuple[Caveat, ...] = ()
    unless_cut: tuple[Caveat, ...] = ()
    """Those that hold for a resized loader, but not for a batch that is cut inside the step."""
    may_be_cut: bool = True
    """False if some tensor of the batch has its samples elsewhere than in its first dimension."""

    @classmethod
    def unchecked(cls) -> Additivity:
        return cls(caveats=(Caveat("unchecked"),))
