"""What the report and the warnings say of the changes that `action="auto"` makes."""

from lightning_memsize.records.notes import Setting
from lightning_memsize.records.savings import Savings
from lightning_memsize.report.sentences import joined_settings

# The reasons that `left_alone` can be given.
COMPILED = "the step is compiled, and what that would save is known only by compiling it for each choice of blocks"
GATHERS_EACH_LAYER = "DeepSpeed's stage 3 would gather each layer's weights again in the middle of backward"
NOT_INSPECTED = "it could not be seen what the step keeps for backward"
NO_BLOCKS = "no block would save memory and can run twice without a side effect"


def applied(savings: Savings, settings: tuple[Setting, ...]) -> str:
    """Return the note on what was changed, what that costs, and the `settings` that would make it permanent."""
    cost = "takes no extra compute"
    if savings.blocks or savings.chunked_head is not None:
        cost = _repeats(savings)
    code = joined_settings(settings, None)
    return f"To save memory with the same results, {_changes(savings)}. That {cost}. To make it permanent: {code}"


def left_alone(reason: str) -> str:
    """Return the note that says why nothing is checkpointed in a run that needs it."""
    return f"Nothing is checkpointed, because {reason}."


def took_more(savings: Savings, step: int, *, ran_out: bool) -> str:
    """Return the warning that a live run has gone over to more checkpointing."""
    cause = "ran out of memory, and was run again" if ran_out else "is larger than planned, and runs"
    return (
        f"The training batch at step {step} {cause} with more checkpointing, which keeps the results. From now on "
        f"{_changes(savings)}, which {_repeats(savings)}."
    )


def _changes(savings: Savings) -> str:
    changes = []
    if len(savings.blocks) == 1:
        changes.append("1 block is checkpointed")
    elif savings.blocks:
        changes.append(f"{len(savings.blocks)} blocks are checkpointed")
    if savings.chunked_head is not None:
        changes.append("the loss is chunked")
    if savings.clears_gradients:
        changes.append("gradients are cleared before forward")
    return " and ".join(filter(None, [", ".join(changes[:-1]), changes[-1]]))


def _repeats(savings: Savings) -> str:
    share = "under 1%" if savings.recomputed_share < 0.01 else f"{savings.recomputed_share:.0%}"
    return f"repeats {share} of the forward pass's FLOPs"
