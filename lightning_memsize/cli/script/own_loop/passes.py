"""Telling which of a script's passes over its loaders are for training, and which only evaluate."""

from dataclasses import dataclass, field

import torch

from lightning_memsize.cli.script.own_loop.loaders import LoaderIterator, LoaderKey
from lightning_memsize.cli.script.own_loop.messages import Findings
from lightning_memsize.cli.script.own_loop.start import LoopStart


@dataclass
class EvaluationPass:
    """A pass over a loader that trains nothing. Positions are indices among the ledger's events."""

    key: LoaderKey
    length: int | None
    """The number of batches that the pass would have in the real run, if that is known."""
    batch_starts: list[int] = field(default_factory=list)
    """The position at which each batch was fetched."""
    end: int | None = None
    """The position at which the script was told that there are no more batches, if it got that far."""


class LoaderPasses:
    """The passes over loaders that one rehearsal has seen, each known by its iterator.

    What a batch is for must be said when it is fetched, since the batch's size and phase depend on it. That is a guess.
    The next backward or optimizer step settles it: the passes that the model has last worked on are training's.
    """

    def __init__(self, start: LoopStart, findings: Findings) -> None:
        """`findings` are those of this fork, which grow as it runs."""
        self.training: list[LoaderIterator] = []
        """The passes whose batches the latest training step has used."""
        self.evaluations: dict[LoaderIterator, EvaluationPass] = {}
        self.unsettled: list[LoaderIterator] = []
        """The passes that the work in hand has its batches from. No backward has followed those fetches yet."""
        self._start = start
        self._findings = findings
        self._flops_at_last_fetch = 0

    def is_for_training(self, iterator: LoaderIterator) -> bool:
        """Return whether the next batch of a pass is for training. Until the pass's first backward this is a guess."""
        if iterator in self.training:
            return True
        # The dry run overrules the model's mode, since transformers' Trainer leaves eval mode only once it has a batch.
        dry_run = self._start.findings
        if iterator.key in dry_run.training_loaders and iterator.key not in dry_run.evaluated_loaders:
            return True
        if iterator in self.evaluations or not torch.is_grad_enabled():
            return False
        if not any(module.training for module in self._start.root.modules()):
            return False
        training_loaders = self._findings.training_loaders or dry_run.training_loaders
        return not training_loaders or iterator.key in training_loaders

    def note_fetch(self, iterator: LoaderIterator, flops: int) -> None:
        """Note a fetch, after so many FLOPs in all. Fetches with no work between them are for one step, as in `zip`."""
        if flops != self._flops_at_last_fetch:
            self.unsettled = []
        self.unsettled.append(iterator)
        self._flops_at_last_fetch = flops

    def note_evaluation_batch(self, iterator: LoaderIterator, position: int) -> None:
        """Note that a batch which is not for training is fetched at this position of the ledger."""
        if iterator not in self.evaluations:
            self.evaluations[iterator] = EvaluationPass(iterator.key, iterator.length)
        self.evaluations[iterator].batch_starts.append(position)

    def forget_fetches(self, iterator: LoaderIterator) -> None:
        """Keep a later backward from being put down to this pass."""
        self.unsettled = [other for other in self.unsettled if other is not iterator]

    def settle_as_training(self) -> None:
        """Take the unsettled passes to be training's, even those that were guessed to be evaluations."""
        self.training = list(dict.fromkeys(self.unsettled))
        self.unsettled = []
        for iterator in self.training:
            self.evaluations.pop(iterator, None)

    def has_barely_begun_an_evaluation(self) -> bool:
        """Return whether some evaluation has neither ended nor come to its second batch."""
        evaluations = self.evaluations.values()
        return any(evaluation.end is None and len(evaluation.batch_starts) < 2 for evaluation in evaluations)
