"""Cutting each batch into pieces inside its step. The loader, the counters and every batch hook see no change."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.lightning_steps import closure_maker, closure_over_pieces, weigh_logs_by
from lightning_memsize.pieces import Piece, count_tokens, joined, pieces_of, sized_for, state_of
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import Patch, patch
from lightning_memsize.records.additivity import Additivity
from lightning_memsize.records.choice import Choice
from lightning_memsize.records.trace import STEPS


class Cutter:
    """A choice may be set, or replaced, between any two batches."""

    def __init__(self, trainer: Trainer) -> None:
        self.additivity = Additivity()
        self.loss_weight = 1.0
        """Of the piece that is running."""
        self._trainer: Any = trainer
        self._choices: dict[str, Choice] = {}
        self._patches: list[Patch] = []

    def cut(self, role: str, choice: Choice) -> None:
        if role not in self._choices:
            if role == "fit":
                place, replacement = closure_maker(self._trainer), partial(closure_over_pieces, self._train)
            else:
                place = self._trainer.strategy, STEPS.get(role, "validation_step")
                replacement = partial(self._infer, role)
            self._patches.append(patch(Effect.CUTTING, *place, replacement))
        self._choices[role] = choice

    def finish(self) -> None:
        while self._patches:
            self._patches.pop().undo()

    def _pieces(self, role: str, batch: Any) -> list[Piece]:
        choice = self._choices[role]
        return pieces_of(batch, choice, choice.factor if self._trainer.world_size > 1 else math.inf)

    def _spares(self, role: str, count: int) -> int:
        """A step may communicate, so every rank runs it equally often. One that is short repeats a piece."""
        return self._choices[role].factor - count if self._trainer.world_size > 1 else 0

    @contextmanager
    def _running(self, piece: Piece) -> Iterator[None]:
        weigh_logs_by(self._trainer, piece.batch)
        with sized_for(piece, self._trainer):
            yield

    def _infer(self, role: str, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        pieces, outputs = self._pieces(role, batch), []
        for piece in (*pieces, *pieces[-1:] * self._spares(role, len(pieces))):
            with self._running(piece):
                outputs.append(step(piece.batch, *args))
        weigh_logs_by(self._trainer, batch)
        return joined(outputs[: len(pieces)], [piece.size for piece in pieces], averages=role != "predict")

    def _train(self, batch: Any, step: Callable[[Any, bool], tuple[Any, Any]]) -> tuple[Any, Any]:
        weighted = self._weighted(self._pieces("fit", batch))
        turns = [*weighted, *[(weighted[-1][0], 0.0)] * self._spares("fit", len(weighted))]
        kept = _Kept(self._trainer.lightning_module, self.additivity.kept if len(turns) > 1 else frozenset())
        without_sync = getattr(self._trainer.strategy, "block_backward_sync", nullcontext)
        losses, extras = [], []
        for index, (piece, weight) in enumerate(turns):
            if index:
                kept.put_back()
            self.loss_weight = weight
            with self._running(piece), without_sync() if index < len(turns) - 1 else nullcontext():
                loss, extra = step(piece.batch, index == 0)
            losses += [] if loss is None else [loss * weight]
            extras.append(extra)
        self.loss_weight = 1.0
        weigh_logs_by(self._trainer, batch)
        return sum(losses) if losses else None, joined(extras[: len(weighted)], [each.size for each, _ in weighted])

    def _weighted(self, pieces: list[Piece]) -> list[tuple[Piece, float]]:
        """Each piece with its share of the loss. One without tokens is left out, as its mean would be 0/0."""
        if self.additivity.is_sum or len(pieces) == 1:
            return [(piece, 1.0) for piece in pieces]
        counts = [piece.size for piece in pieces]
        if tokens := self.additivity.tokens:
            found = torch.stack([count_tokens(piece.batch, tokens) for piece in pieces]).tolist()
            counts = found if any(found) else counts
        return [(piece, count / sum(counts)) for piece, count in zip(pieces, counts, strict=True) if count]


class _Kept:
    """Copies of the tensors that each call of the step moves on, such as a moving average."""

    def __init__(self, module: torch.nn.Module, names: frozenset[str]) -> None:
        self._module = module
        tensors = ((name, tensor) for name, tensor in (state_of(module) if names else {}).items() if name in names)
        self._saved = {name: (tensor.detach().clone(), tensor.data_ptr()) for name, tensor in tensors}

    def put_back(self) -> None:
        state = state_of(self._module) if self._saved else {}
        for name, (saved, address) in self._saved.items():
            if state[name].data_ptr() == address:
                state[name].data.copy_(saved)
            else:
                state[name].data = saved.clone()
