"""These records are what is said about an estimate: failures, omissions, growth, late peaks and fixes.

Code decides by a record's kind, and `report/sentences.py` words it. The tables there have a sentence for each kind,
which also shows what the text fields of a record hold. A text field that does not apply is empty.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from lightning_memsize.records.figures import Figures


@dataclass(frozen=True)
class Failure:
    """The reason why a step was not traced."""

    kind: Literal[
        "no_batch",  # No batch was given.
        "stream",  # No batch may be read before the run starts.
        "unreadable",  # Reading a batch failed.
        "untraceable",  # The step failed in the rehearsal.
        "too_long",  # One batch took too long in the rehearsal.
        "out_of_time",  # Planning reached its time limit.
        "crashed",  # The subprocess died or hung, or could not be started.
        "machinery",  # The rehearsal itself could not be set up or run.
        "internal",  # Planning raised an error outside a rehearsal.
    ]
    """What went wrong."""
    detail: str = ""
    """The error or the obstacle, as a part of a sentence."""
    op: str = ""
    """The op that was running."""
    line: str = ""
    """The ``file:line`` in the user's code that was running."""
    versions: str = ""
    """The versions of torch and Lightning, as text, when they are the likely cause."""
    in_validation: bool = False
    """Whether training was traced, and only the validation inside it was not."""
    library: str = ""
    """The package, besides torch and Lightning, that the user's line had called."""


Unmodelled = Literal[
    "setting",
    "strategy",
    "strategy_method",
    "point_to_point",
    "ddp_hook",
    "fsdp_wrapped",
    "fsdp_generator",
    "fsdp_units",
    "fsdp_unused",
    "fsdp_control",
    "deepspeed_partitioned",
]
"""The kinds of omission with which the figures may be too high as well as too low, so that there is no verdict."""
Missing = Literal[
    "validation_unread",
    "validation_untraced",
    "hook_untraced",
    "later_untraced",
    "endless_growth",
    "host_short",
    "shared_short",
    "loader_unreached",
    "optimizer_idle",
    "hook_skipped",
    "tail_uncounted",
    "rivals_unranked",
]
"""The kinds of omission with which memory is known to be missing from the figures, so that they cannot say "fits"."""
Uncounted = Literal[
    "optimizer_state",
    "compiled",
    "compile_unfollowed",
    "setup",
    "unprotected",
    "placeholders",
    "hook_stopped",
    "hook_on_host",
    "later_stopped",
    "reloaded",
    "tail",
    "placeholder_decides",
    "ddp_hook_copies",
    "unknown_op",
    "library_workspace",
    "convolution_workspace",
]
"""The kinds of omission that get a note, and leave the verdict as it is."""


@dataclass(frozen=True)
class Omission:
    """Something that the run does and the estimate leaves out."""

    kind: Unmodelled | Missing | Uncounted
    """What is left out, which also decides what becomes of the verdict."""
    subject: str = ""
    """The first value in the kind's sentence, which is usually the name of the hook, op or setting."""
    detail: str = ""
    """The second value in the kind's sentence, such as an error. For "host_short" it is the host's largest term."""
    risk_bytes: int = 0
    """What a hook that stopped in the rehearsal may well take, or 0 if nothing is known of that."""
    risk_share: float = 0.0
    """What else may well be missing, as a share of the memory that depends on the batch."""
    in_validation: bool = False
    """Whether that share is of the validation inside `fit`."""

    @property
    def is_unmodelled(self) -> bool:
        """Whether the omission may lower the figures as well as raise them, so that there can be no verdict."""
        return self.kind in get_args(Unmodelled)

    @property
    def is_missing_memory(self) -> bool:
        """Whether memory is known to be missing from the figures, so that they are no grounds for "fits"."""
        return self.kind in get_args(Missing)


@dataclass(frozen=True)
class Growth:
    """The memory that each batch of a loop leaves behind, as when a step appends its outputs to a list."""

    phase: str
    """The loop: "training", "validation", "test" or "predict"."""
    holder: str
    """The attribute that keeps the memory, if one was found."""
    line: str
    """The ``file:line`` in the user's code that allocates the memory, if that is known."""
    device_bytes: int
    """What one batch leaves on the device."""
    host_bytes: int
    """What one batch leaves on the host."""
    batches: int
    """The number of batches whose memory adds up and is counted, or 0 if the length of the loop is not known."""
    uncounted: int = 0
    """The number of further batches whose memory may come on top, or a number that stands for as much memory."""
    is_leak: bool = False
    """Whether the memory outlasts the epoch."""


@dataclass(frozen=True)
class LatePeak:
    """When and why the peak comes, if it is not in the run's first steps."""

    cause: Literal[
        "epoch",  # The code does something else in a later epoch.
        "step",  # The code does something else at a later step.
        "unfreezing",  # More weights are trained from some epoch on.
        "accumulation",  # Gradient accumulation starts at some epoch.
        "loader",  # The loader has larger batches, as it is built again or changed by a hook.
        "random_choice",  # The step makes a random choice.
        "branch",  # The step branches on a value that depends on the weights.
        "values",  # Sizes depend on the values in a batch.
        "rank",  # Another rank than the first needs the most.
        "end",  # The peak is at the end of an epoch.
        "hook",  # The peak is in the hook that saves a checkpoint or ends the run.
        "growing_model",  # The model gets more weights again and again.
    ]
    """The reason why the peak comes later."""
    number: int = 0
    """The step for the causes "step" and "growing_model", the rank for "rank", or else the epoch, if any."""
    subject: str = ""
    """The module that is unfrozen, the ``file:line`` of the choice or branch, the loop that ends, or the hook."""


@dataclass(frozen=True)
class Compiled:
    """A note that the figures are those of what `torch.compile` makes of the step."""


@dataclass(frozen=True)
class LaterTest:
    """A note that the test which may follow a fit will not fit, or could not be estimated."""

    shortfall: str = ""
    """What the test needs and has, as the end of a sentence. It is empty if there is no estimate."""


PREDICTIONS = "predict()"
"""The `Growth.holder` of what `Trainer.predict` returns."""

Note = str | Failure | Omission | Growth | LatePeak | Compiled | LaterTest
"""Anything that becomes one of an estimate's notes. Plain text is for an assumption, which only the report reads."""

FixKind = Literal[
    "batch",
    "validation_batch",
    "single_precision",
    "mixed_precision",
    "half_precision",
    "checkpointing",
    "chunked_loss",
    "fused_optimizer",
    "8_bit_optimizer",
    "clear_gradients",
    "bucket_views",
    "sharding",
    "sharding_whole",
    "own_sharding",
    "allocator",
    "compile",
]
"""The kinds of change that the advice can propose."""
Framework = Literal["torch", "fabric", "transformers"]
"""What runs a loop, if Lightning's Trainer does not."""


class Setting(NamedTuple):
    """One change that the advice proposes, before it is worded for the user's framework."""

    kind: FixKind
    """What is changed."""
    value: str = ""
    """The value to set, or the modules to apply the change to."""
    accumulate: str = ""
    """The gradient accumulation that makes up for a smaller batch, as text. It is empty if that does not change."""


@dataclass(frozen=True)
class TriedFix:
    """One change or several, and the estimate with them made."""

    settings: tuple[Setting, ...]
    """The changes, which are made together."""
    estimate: Figures
    """The estimate of the run with all of the changes."""


@dataclass(frozen=True)
class Devices:
    """The fewest devices of one kind on which a run fits, with the same batch on each."""

    count: int
    """The number of devices, or 0 if no number is enough."""
    setting: Setting | None = None
    """The strategy with which several devices are used."""


@dataclass(frozen=True)
class NothingFits:
    """The finding that no set of changes is enough on this device, with the hardware on which the run would fit."""

    device: str
    """The name of the device."""
    least_bytes: int
    """The lowest `required_bytes` of all the changes that were tried."""
    settings: tuple[Setting, ...] = ()
    """The changes with which the run fits on the `gpu` or the `devices`. There are none if it fits there as it is."""
    gpu: str | None = None
    """The name of the smallest known GPU on which the run was found to fit."""
    devices: Devices | None = None
    """How many devices like this one the run needs, or None if that cannot be told."""


def describe(error: BaseException) -> str:
    """Return an exception's class and the first line of its message, with no full stop."""
    class_name = type(error).__name__
    lines = str(error).strip().splitlines()
    if not lines:
        return class_name
    return f"{class_name}: {lines[0].rstrip('. ')}"
