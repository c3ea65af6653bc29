"""Applying a choice to a live run: its loaders, its accumulation, and every setting that counts batches."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_loaders import (
    LIMITS,
    combined_loader,
    detach_combined_loader,
    loop_of,
    untracked,
)
from lightning_memsize._compat.lightning_strategies import deepspeed_config
from lightning_memsize._compat.patching import Patch, patch
from lightning_memsize.errors import MemSizeWarning
from lightning_memsize.inputs.cutting.owners import holders_of, holds_size
from lightning_memsize.inputs.data.resizing import SplitBatches, is_stateful, resized, unresized
from lightning_memsize.inputs.data.scan import is_map_style
from lightning_memsize.records.choice import BatchChoice

# Kept on the Trainer, as plain data: {setting: (the user's value, ours)}.
_ORIGINALS = "_memsize_originals"


class _ResizeError(Exception):
    pass


def restore_settings(trainer: Trainer) -> None:
    """Take back what an earlier run changed on this Trainer, except what the user has set anew since."""
    for name, (theirs, ours) in vars(trainer).pop(_ORIGINALS, {}).items():
        if getattr(trainer, name) == ours:
            setattr(trainer, name, theirs)


class Scaling:
    """Resizes loaders as Lightning takes them in, after it has put in its distributed sampler.

    So the user's hooks build what they always do, wherever they keep the size, and nothing can build it back.
    """

    def __init__(self, trainer: Trainer, module: LightningModule, stage: str, choices: dict[str, BatchChoice]) -> None:
        self._trainer = trainer
        self._stage = stage
        self._choices = {role: choice for role, choice in choices.items() if choice.resizes}
        self._main = choices.get(stage)
        requested = self._main.requested if self._main else None
        self._holders = holders_of(requested, module, getattr(trainer, "datamodule", None))
        self._applied = False
        self._splits: list[SplitBatches] = []
        self._validates_every: int | None = None
        self._patches: list[Patch] = []
        self._is_set_up = False
        self._hidden: list[tuple[Any, str, Any]] = []
        self._deepspeed_sizes: dict[str, Any] = {}

    def install(self, loader_counts: dict[str, int]) -> None:
        """`configure_optimizers` sees the run as it was requested, so its schedules and rates stay the same."""
        for role in {*self._choices, *(["validation"] if self._stage == "fit" else [])}:
            loop = loop_of(self._trainer, role)
            setup_data = partial(self._setup_data, role, loader_counts.get(role) == 1)
            self._patches.append(patch(Effect.SCALING, loop, "setup_data", setup_data))
        if "fit" in self._choices and (config := deepspeed_config(self._trainer.strategy)) is not None:
            self._configure_deepspeed(config, self._choices["fit"])
        if self._main and not self._main.exact:
            self._apply()

    def _configure_deepspeed(self, config: dict[str, Any], choice: BatchChoice) -> None:
        """It checks that its sizes agree."""
        accumulation = self._trainer.accumulate_grad_batches
        sizes = {
            "train_micro_batch_size_per_gpu": choice.batch_size,
            "train_batch_size": choice.batch_size * accumulation * self._trainer.world_size,
        }
        self._deepspeed_sizes = {name: config[name] for name in sizes.keys() & config.keys()}
        config.update({name: sizes[name] for name in self._deepspeed_sizes})

    def _show_requested(self) -> None:
        """Until the optimizers are built, have the Trainer count batches as they were requested."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        combined = combined_loader(loop)
        shown = {
            (trainer, "accumulate_grad_batches"): self._requested("accumulate_grad_batches"),
            (loop, "max_batches"): math.ceil(loop.max_batches / self._factor),
            (combined, "flattened"): list(map(unresized, combined.flattened)),
        }
        for (owner, name), value in shown.items():
            self._hidden.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)
        self._set_holders(scaled=False)

    def _stop_showing(self) -> None:
        while self._hidden:
            setattr(*self._hidden.pop())
            self._set_holders(scaled=True)

    def after_setup(self) -> None:
        self._is_set_up = True
        self._stop_showing()
        self._apply()
        for config in self._trainer.lr_scheduler_configs if self._factor > 1 else ():
            # Lightning counts this frequency in batches, and 1 already means every optimizer step.
            if config.interval == "step" and config.frequency > 1:
                config.frequency *= self._factor

    def finish(self) -> None:
        """The Trainer's own settings stay until its next run, since they describe the counters that it holds."""
        self._stop_showing()
        if self._deepspeed_sizes:
            self._trainer.strategy.config.update(self._deepspeed_sizes)  # type: ignore[attr-defined]
        while self._patches:
            self._patches.pop().undo()
        for role in self._choices:
            combined = detach_combined_loader(loop_of(self._trainer, role))
            # Lightning has stored our copies in it, and a user's own CombinedLoader outlives the run.
            if combined is not None and combined.iterables is not combined.flattened[0]:
                combined.flattened = [unresized(loader) for loader in combined.flattened]
        self._set_holders(scaled=False)
        if self._validates_every is not None:
            self._trainer.val_check_batch = self._validates_every * self._factor

    def start_batch(self, batch_idx: int, *, is_sum: bool) -> float:
        """The weight of a training batch's loss: pieces of a short batch count for more than accumulation gives."""
        self._time_validation(batch_idx)
        weights = {split.weights.popleft() if split.weights else 1.0 for split in self._splits}
        return self._factor if is_sum else weights.pop() if len(weights) == 1 else 1.0

    def as_requested(self, checkpoint: dict[str, Any]) -> None:
        """Put the requested size in a checkpoint's copies of the hparams, so that loading it gives the same run."""
        for key in ("hyper_parameters", "datamodule_hyper_parameters") if self._holders else ():
            hparams = checkpoint.get(key)
            if self._main and isinstance(hparams, dict) and holds_size(hparams, self._main.batch_size):
                checkpoint[key] = type(hparams)({**hparams, "batch_size": self._main.requested})

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside this, the Trainer's settings and the `batch_size` attributes are the requested ones."""
        changed = {name: getattr(self._trainer, name) for name in vars(self._trainer).get(_ORIGINALS, {})}
        for name in changed:
            setattr(self._trainer, name, self._requested(name))
        self._set_holders(scaled=False)
        try:
            yield
        finally:
            self._set_holders(scaled=True)
            for name, value in changed.items():
                setattr(self._trainer, name, value)

    @property
    def _factor(self) -> int:
        return self._main.factor if self._main and self._stage == "fit" else 1

    def _apply(self) -> None:
        if self._applied:
            return
        self._applied = True
        trainer = self._trainer
        self._set_holders(scaled=True)
        if self._factor > 1:
            self._set("accumulate_grad_batches", trainer.accumulate_grad_batches * self._factor)
        for role, choice in self._choices.items():
            for name in (LIMITS[role], *(["val_check_interval"] if role == "fit" else [])):
                # With a time-based interval the Trainer has no such attribute.
                if isinstance(batches := getattr(trainer, name, None), int):
                    self._set(name, choice.count(batches))

    def _set(self, name: str, value: Any) -> None:
        vars(self._trainer).setdefault(_ORIGINALS, {})[name] = self._requested(name), value
        setattr(self._trainer, name, value)

    def _requested(self, name: str) -> Any:
        return vars(self._trainer).get(_ORIGINALS, {}).get(name, [getattr(self._trainer, name, None)])[0]

    def _set_holders(self, *, scaled: bool) -> None:
        """Set the user's `batch_size` attributes, but for any that their code has set since."""
        if main := self._main:
            old, new = (main.requested, main.batch_size) if scaled else (main.batch_size, main.requested)
            for holder in filter(partial(holds_size, size=old), self._holders):
                holder["batch_size"] = new

    def _setup_data(self, role: str, alone: bool, setup_data: Callable[[], None]) -> None:
        if self._hidden and role == "fit":
            return
        self._apply()
        taken: list[Any] = []
        take = partial(self._take, role, alone, taken)
        self._set_holders(scaled=False)
        try:
            with patch(Effect.SCALING, self._trainer.strategy, "process_dataloader", take):
                setup_data()
        except _ResizeError as error:
            self._give_up(role, error)
            setup_data()
            return
        finally:
            self._set_holders(scaled=not self._hidden)
        if role == "fit" and taken:
            samplers = [untracked(loader.batch_sampler) for loader in taken]
            self._splits = [sampler for sampler in samplers if isinstance(sampler, SplitBatches)]
            self._align_validation()
            is_exact = self._factor > 1 and self._choices[role].exact
            if not self._is_set_up and is_exact and math.isfinite(self._trainer.num_training_batches):
                self._show_requested()

    def _give_up(self, role: str, error: Exception) -> None:
        """The real loader is not like the one that was tried. Accumulation must not rise while its batch stays."""
        for name in (LIMITS[role], *(["val_check_interval", "accumulate_grad_batches"] if role == "fit" else [])):
            if hasattr(self._trainer, name):
                setattr(self._trainer, name, self._requested(name))
        choice = self._choices.pop(role)
        if role == "fit" and self._deepspeed_sizes:
            self._trainer.strategy.config.update(self._deepspeed_sizes)  # type: ignore[attr-defined]
            if engine := getattr(self._trainer.strategy, "deepspeed_engine", None):
                samples = choice.batch_size * self._trainer.accumulate_grad_batches * self._trainer.world_size
                engine.set_train_batch_size(samples)
        if role == self._stage:
            self._main, self._splits, self._validates_every = None, [], None
        warnings.warn(
            f"The batch size goes back to {choice.requested}, which may not fit, because the loader could not be "
            f"resized after all ({error}). Set batch_size={choice.batch_size} by hand.",
            MemSizeWarning,
            stacklevel=2,
        )

    def _take(self, role: str, alone: bool, taken: list[Any], process: Callable[[Any], Any], loader: Any) -> Any:
        if role not in self._choices:
            return process(loader)
        original = unresized(loader)
        if not is_map_style(original) or original.batch_sampler is None:
            raise _ResizeError("it has no batch sampler over a map-style dataset")
        try:
            taken.append(resized(original, self._choices[role], alone=alone))
            if role == "fit":
                self._fit_counts_to(original, taken[-1], alone)
        except Exception as error:
            raise _ResizeError(f"{type(error).__name__}: {error}") from error
        return process(taken[-1])

    def _fit_counts_to(self, original: Any, loader: Any, alone: bool) -> None:
        """Adjust the limits, so that rounding neither adds an optimizer step nor puts validation past the epoch."""
        try:
            before, after = len(original), len(loader)
        except TypeError:
            return
        choice, trainer = self._choices["fit"], self._trainer
        limit, interval = self._requested("limit_train_batches"), self._requested("val_check_interval")
        kept = min(before, limit) if isinstance(limit, int) else int(before * limit)
        if alone and choice.exact and kept and (kept < before or is_stateful(loader)):
            self._set("limit_train_batches", choice.count(kept))
        if isinstance(interval, int) and interval <= kept and trainer.check_val_every_n_epoch is not None:
            limit = trainer.limit_train_batches
            batches = min(after, limit) if isinstance(limit, int) else int(after * limit)
            self._set("val_check_interval", min(choice.count(interval), batches))

    def _align_validation(self) -> None:
        """Have validation come after the same optimizer steps as it would have."""
        trainer, factor = self._trainer, self._factor
        batches, interval = trainer.num_training_batches, self._requested("val_check_interval")
        self._validates_every = None
        if factor == 1 or not 0 < batches < math.inf or trainer.val_check_batch is None:
            return
        whole = math.ceil(batches / factor)
        every = interval if isinstance(interval, int) else max(int(whole * interval), 1)
        if every == whole and trainer.check_val_every_n_epoch is not None:
            trainer.val_check_batch = batches
        else:
            trainer.val_check_batch = every * factor
            self._validates_every = every if batches % factor else None

    def _time_validation(self, batch_idx: int) -> None:
        """Decide whether validation follows this batch. A last batch with fewer pieces throws Lightning's count off."""
        if self._validates_every is None:
            return
        trainer, factor = self._trainer, self._factor
        batches = trainer.num_training_batches
        done = batch_idx // factor + 1
        if trainer.check_val_every_n_epoch is None:
            done += trainer.current_epoch * math.ceil(batches / factor)
        is_due = ((batch_idx + 1) % factor == 0 or batch_idx + 1 == batches) and done % self._validates_every == 0
        trainer.val_check_batch = 1 if is_due else sys.maxsize
