"""Failures, omissions and fixes as records. Code goes by their kind, and report/sentences.py words them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from lightning_memsize.records.figures import Figures


@dataclass(frozen=True)
class Failure:
    """Why a step was not traced."""

    kind: Literal[
        "no_batch", "stream", "unreadable", "untraceable", "too_long", "out_of_time", "crashed",
        "machinery", "internal",
    ]  # fmt: skip
    detail: str = ""
    op: str = ""
    line: str = ""
    """``file:line`` in the user's code."""
    versions: str = ""
    """Of torch and Lightning, when they are the likely cause."""
    in_validation: bool = False
    """Training was traced, and only the validation inside it was not."""
    library: str = ""
    """The package, besides torch and Lightning, that the user's line had called."""


Unmodelled = Literal[
    "setting", "strategy", "strategy_method", "point_to_point", "ddp_hook", "fsdp_wrapped",
    "fsdp_generator", "fsdp_units", "fsdp_unused", "fsdp_control", "deepspeed_partitioned",
]  # fmt: skip
Missing = Literal[
    "validation_unread", "validation_untraced", "hook_untraced", "later_untraced", "endless_growth", "host_short",
    "shared_short", "loader_unreached", "optimizer_idle", "hook_skipped",
]  # fmt: skip
Uncounted = Literal[
    "optimizer_state", "compiled", "compile_unfollowed",
    "setup", "unprotected", "placeholders", "hook_stopped", "hook_on_host", "later_stopped",
    "reloaded", "ddp_hook_copies", "unknown_op", "library_workspace",
]  # fmt: skip


@dataclass(frozen=True)
class Omission:
    """Something that the run does and the estimate leaves out."""

    kind: Unmodelled | Missing | Uncounted
    subject: str = ""
    detail: str = ""
    risk_bytes: int = 0
    """What it may well take, where something is known of that."""

    @property
    def is_gap(self) -> bool:
        """It may lower the figures as well as raise them, so there can be no verdict."""
        return self.kind in get_args(Unmodelled)

    @property
    def is_evidence(self) -> bool:
        """Memory is known to be missing from the figures, so they are no grounds for "fits"."""
        return self.kind in get_args(Missing)


@dataclass(frozen=True)
class Growth:
    """What each batch of a loop leaves behind."""

    phase: str
    holder: str
    """The attribute that keeps it, if one was found."""
    line: str
    device_bytes: int
    host_bytes: int
    batches: int
    """How many of those pile up and are counted. Zero if the length of the loop is not known."""
    uncounted: int = 0
    """How many more may, or as many as they would amount to."""
    is_leak: bool = False
    """It outlasts the epoch."""


@dataclass(frozen=True)
class LatePeak:
    """When the peak comes, if not in the first steps."""

    cause: Literal["epoch", "step", "unfreezing", "accumulation", "loader", "luck", "values", "end"]
    number: int = 0
    subject: str = ""


@dataclass(frozen=True)
class Compiled:
    """The figures are those of what `torch.compile` makes of the step."""


PREDICTIONS = "predict()"
"""The holder of what `Trainer.predict` returns."""

Note = str | Failure | Omission | Growth | LatePeak | Compiled
"""Plain text is for an assumption, which nothing but the report reads."""

FixKind = Literal[
    "batch", "validation_batch", "single_precision", "mixed_precision", "half_precision", "checkpointing_switch",
    "checkpointing_blocks", "chunked_loss", "fused_optimizer", "8_bit_optimizer", "clear_gradients", "bucket_views",
    "sharding", "sharding_whole", "own_sharding", "allocator", "compile",
]  # fmt: skip
Framework = Literal["torch", "fabric", "transformers"]
"""What runs a loop, if Lightning's Trainer does not."""


class Setting(NamedTuple):
    kind: FixKind
    value: str = ""
    """What to set, or what to apply it to."""
    accumulate: str = ""


@dataclass(frozen=True)
class TriedFix:
    """One change or several, and the estimate with them made."""

    settings: tuple[Setting, ...]
    estimate: Figures


@dataclass(frozen=True)
class Devices:
    count: int
    """Zero if no number is enough."""
    setting: Setting | None = None
    """How several are used."""


@dataclass(frozen=True)
class NothingFits:
    """No set of changes is enough on this device."""

    device: str
    least_bytes: int
    settings: tuple[Setting, ...] = ()
    """With these, the run fits on the `gpu`, or on so many `devices` like this one."""
    gpu: str | None = None
    devices: Devices | None = None


def describe(error: BaseException) -> str:
    """An exception's class and first line, with no full stop."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('. ')}" if lines else type(error).__name__
