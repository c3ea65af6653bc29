"""What a fork of a paused script is asked to do, and what it reports back besides its trace."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from lightning_memsize.cli.script.own_loop.loaders import LoaderKey
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Framework
from lightning_memsize.rehearsal.options import AttemptOptions


class ForkRequest(NamedTuple):
    """What one fork is to rehearse."""

    job: Job
    attempt_options: AttemptOptions
    unreached_loader: LoaderKey | None = None
    """A loader that the first steps do not use. One of its batches is to go through the step, without gradients."""
    is_dry_run: bool = False
    """The fork is only to see what the script does. The job's changes are not made, and nothing is moved."""


class LateLoader(NamedTuple):
    """What the paused script can be told of a loader that it has yet to build."""

    batch_size: int | None
    samples: int | None


@dataclass
class Findings:
    """What the script did in a fork."""

    outcome: Literal["trains", "not yet", "trainer"] = "not yet"
    """The script "trains" from the pause on, or is "not yet" set up there, or goes on to a Lightning "trainer"."""
    training_loaders: list[LoaderKey] = field(default_factory=list)
    """The loaders from which a training step takes its batches."""
    evaluated_loaders: list[LoaderKey] = field(default_factory=list)
    """The loader of each pass that trained nothing."""
    late_loaders: list[LateLoader] = field(default_factory=list)
    """The loaders that the script built and used after the pause, in that order."""
    accumulation: int = 1
    """The number of batches whose gradients are accumulated for one optimizer step."""
    autocast_dtype: torch.dtype | None = None
    """The dtype of the first autocast in which a module trained. Only the dry run notes it."""
    batch_size: int | None = None
    """The batch size by the arguments of a trainable module, for a loop without a loader. Only the dry run notes it."""
    prefetches: bool = False
    """The loop fetches batches before it needs them."""
    framework: Framework = "torch"
