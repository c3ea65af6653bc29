"""Failures, omissions and fixes as records. Code goes by their kind, and report/sentences.py words them."""

from dataclasses import dataclass
from typing import Literal, get_args

from lightning_memsize.records.figures import Figures


@dataclass(frozen=True)
class Failure:
    """Why a step was not traced."""

    kind: Literal["no_batch", "stream", "unreadable", "takes_iterator", "untraceable", "machinery", "internal"]
    detail: str = ""
    op: str = ""
    line: str = ""
    """``file:line`` in the user's code."""
    versions: str = ""
    """Of torch and Lightning, when they are the likely cause."""
    in_validation: bool = False
    """Training was traced, and only the validation inside it was not."""


Unmodelled = Literal[
    "setting", "strategy", "strategy_method", "tensor_parallel", "point_to_point", "ddp_hook", "fsdp_wrapped",
    "fsdp_generator", "fsdp_units", "fsdp_unused", "fsdp_control", "deepspeed_partitioned",
]  # fmt: skip
Uncounted = Literal[
    "validation_unread", "validation_untraced", "optimizer_state", "compiled", "setup", "predictions", "unfreezing",
    "later_accumulation", "averaged_model", "callbacks", "ddp_hook_copies", "offloaded",
    "unknown_op", "library_workspace",
]  # fmt: skip


@dataclass(frozen=True)
class Omission:
    """Something that the run does and the estimate leaves out."""

    kind: Unmodelled | Uncounted
    subject: str = ""
    detail: str = ""

    @property
    def is_gap(self) -> bool:
        """It may lower the figures as well as raise them, so there can be no verdict."""
        return self.kind in get_args(Unmodelled)


Note = str | Failure | Omission
"""Plain text is for an assumption, which nothing but the report reads."""

FixKind = Literal[
    "batch", "validation_batch", "single_precision", "mixed_precision", "half_precision", "checkpointing_switch",
    "checkpointing_blocks", "fused_optimizer", "clear_gradients", "bucket_views", "sharding", "allocator",
]  # fmt: skip


@dataclass(frozen=True)
class TriedFix:
    """A change, and the estimate with it made."""

    kind: FixKind
    value: str
    """What to set, or what to apply it to."""
    estimate: Figures


def describe(error: BaseException) -> str:
    """An exception's class and first line, with no full stop."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('. ')}" if lines else type(error).__name__
