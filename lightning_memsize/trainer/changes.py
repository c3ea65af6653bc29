"""Putting chosen sizes into effect on the live run, and saying what that changes."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from lightning_memsize.records.additivity import Additivity
from lightning_memsize.report import messages
from lightning_memsize.trainer.cutting import Cutter
from lightning_memsize.trainer.outcome import Announcer
from lightning_memsize.trainer.request import Request
from lightning_memsize.trainer.scaling import Scaling
from lightning_memsize.trainer.sizing import Choices


class Changes:
    """Loaders are resized once, at the setup hook. Batches can be cut from any batch on."""

    def __init__(self, request: Request, announcer: Announcer) -> None:
        self.choices: Choices = {}
        self._request, self._announcer = request, announcer
        self._scaling: Scaling | None = None
        self._cutter = Cutter(request.trainer)
        self._additivity: Additivity | None = None
        self._accumulation = request.trainer.accumulate_grad_batches
        self._notes: dict[str, str] = {}
        self._loss_weight = 1.0

    @property
    def are_made(self) -> bool:
        return any(choice.changes for choice in self.choices.values())

    @property
    def kept(self) -> frozenset[str]:
        """The names of the tensors that are put back for each piece of a batch."""
        return self._cutter.additivity.kept

    def suspended(self) -> AbstractContextManager[None]:
        return nullcontext() if self._scaling is None else self._scaling.suspended()

    def apply(
        self,
        choices: Choices,
        find_additivity: Callable[[], Additivity] = Additivity,
        loader_counts: dict[str, int] | None = None,
    ) -> list[str]:
        """Returns what to warn of, on the first rank."""
        trainer, warnings = self._request.trainer, []
        changed = {role: choice for role, choice in choices.items() if choice.changes}
        self.choices = {**choices, **self.choices, **changed}
        if (main := changed.get("fit")) and main.factor > 1 and self._additivity is None:
            self._additivity = self._cutter.additivity = find_additivity()
            if doubts := self._additivity.left(cuts=main.cuts):
                warnings.append(messages.differs(main, doubts))
                self._announcer.notes.append(warnings[-1])
        for role, choice in changed.items():
            is_same = not (self._additivity and self._additivity.left(cuts=choice.cuts))
            self._note(role, messages.changed(role, choice, self._accumulation, trainer.world_size, is_same=is_same))
            if role == "fit" and choice.factor > 1 and not choice.exact:
                warnings.insert(0, self._notes[role])
            if choice.cuts:
                self._cutter.cut(role, choice)
        if not all(choice.cuts for choice in changed.values()):
            delivered = {role: choice.delivered for role, choice in choices.items()}
            self._scaling = Scaling(trainer, trainer.lightning_module, self._request.stage, delivered)
            self._scaling.install(loader_counts or {})
        return [" ".join(warnings)] if warnings and trainer.is_global_zero else []

    def _note(self, role: str, note: str) -> None:
        others = [each for each in self._announcer.notes if each not in self._notes.values()]
        self._notes[role] = note
        self._announcer.notes[:] = [*self._notes.values(), *others]

    def after_setup(self) -> None:
        if self._scaling is not None:
            self._scaling.after_setup()

    def checkpoint_dumped(self, checkpoint: dict[str, Any]) -> None:
        if self._scaling is not None:
            self._scaling.as_requested(checkpoint)

    def start_training_batch(self, index: int) -> None:
        if self._scaling is not None:
            self._loss_weight = self._scaling.start_batch(index, is_sum=self._cutter.additivity.is_sum)

    def before_backward(self, loss: torch.Tensor) -> None:
        weight = self._loss_weight * self._cutter.loss_weight
        if not math.isclose(weight, 1.0) and loss.requires_grad:
            loss.register_hook(partial(torch.mul, other=weight))

    def close(self) -> None:
        self._cutter.finish()
        if self._scaling is not None:
            self._scaling.finish()
