"""This module resizes the loaders of a live run, and changes gradient accumulation and all that counts batches."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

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
from lightning_memsize.inputs.cutting.module_state import batch_size_holders, holds_size
from lightning_memsize.inputs.data.resizing import SplitBatches, is_stateful, resized, unresized
from lightning_memsize.inputs.data.scan import is_map_style
from lightning_memsize.plan.trainer.changed_settings import change_setting, changed_setting_names, requested_setting
from lightning_memsize.plan.trainer.planner_results import Choices
from lightning_memsize.plan.trainer.validation_timing import ValidationTiming
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.records.choice import BatchChoice


class _ResizeError(Exception):
    """A loader of the live run cannot be resized, although the one that planning has tried could."""


class Scaling:
    """The changes to one live run that give its loaders new batch sizes. A run that only cuts its batches has none.

    Each loader is replaced by a resized copy at the moment when Lightning takes it in, after Lightning has put in its
    distributed sampler. So the user's hooks build what they always do, wherever they keep the size, and no reload can
    bring the old size back. Three other things change with the loaders:

    - The Trainer's settings that count batches, so that they still cover the same data (`changed_settings.py`).
    - The *size attributes*: a `batch_size` in the attributes or hparams of the module or its DataModule. A step may
      read them, so they hold the new size, except while the user's hooks build loaders.
    - The batch sizes in a DeepSpeed config.

    If the effective batch stays the same, so must schedules and learning rates. `configure_optimizers` then sees the
    run as it was requested. If the effective batch changes, it sees the new settings.

    For example, 100 samples are to be trained in batches of 32, with `val_check_interval=2`. The choice is batches of 8
    with a factor of 4, so the 4 batches of an epoch (32, 32, 32, 4) become 13 (twelve of 8, and the last of 4).

    1. `install` patches `setup_data` of the training and validation loops, and changes nothing else yet.
    2. `configure_optimizers` reads `trainer.estimated_stepping_batches`, for which Lightning sets up the training data.
       The loader is resized, but the Trainer shows 4 batches and no accumulation until the optimizers are built.
    3. From `after_setup` on, the Trainer has 13 batches, `accumulate_grad_batches=4` and `val_check_interval=8`, and
       the size attributes hold 8.
    4. Lightning divides every loss by 4, but batch 13 makes an optimizer step alone. So `start_batch` returns a weight
       of 4 for it, and 1 for the others. It also has validation follow batch 13, which is no multiple of 8.
    5. `finish` undoes the patches, and sets the size attributes back to 32. The Trainer's settings stay until its next
       run calls `restore_settings`.
    """

    def __init__(self, trainer: Trainer, stage: str, loader_sizes: Choices) -> None:
        self._trainer = trainer
        self._stage = stage
        self._new_sizes = {role: choice for role, choice in loader_sizes.items() if choice.resizes}
        """The choice for each role whose loaders are resized."""
        self.abandoned_roles: list[str] = []
        """The roles whose loaders could not be resized after all, until the caller has taken them from this list."""
        self._main_choice = loader_sizes.get(stage)
        """The choice for the main loop, which may be its requested size."""

        requested_size = None
        if self._main_choice is not None:
            requested_size = self._main_choice.requested
        self._size_holders = batch_size_holders(
            requested_size, trainer.lightning_module, getattr(trainer, "datamodule", None)
        )
        """The mappings, such as `vars(module)` and its hparams, whose "batch_size" is a size attribute."""

        self._patches: list[Patch] = []
        self._has_changed_settings = False
        self._are_optimizers_built = False
        self._hidden_values: list[tuple[Any, str, Any]] = []
        """The owner, name and real value of each attribute that shows its requested value to `configure_optimizers`."""
        self._requested_deepspeed_sizes: dict[str, Any] = {}
        self._split_samplers: list[SplitBatches] = []
        """The training loaders' batch samplers that split each requested batch, and so know its parts' weights."""
        self._validation_timing = ValidationTiming(trainer)

    @property
    def _factor(self) -> int:
        """The number of training batches for each requested one, by which gradient accumulation is multiplied."""
        if self._main_choice is None or self._stage != "fit":
            return 1
        return self._main_choice.factor

    # The events of a run, in their order.

    def install(self, loader_counts: dict[str, int]) -> None:
        """Patch the loops so that their loaders are resized. Call this before the strategy's setup.

        `loader_counts` has the number of loaders of each role. Lightning hands them over one at a time, but a loader
        that runs beside others is resized differently.
        """
        roles = set(self._new_sizes)
        if self._stage == "fit":
            # Even if validation keeps its size, `val_dataloader` must find the requested one in the size attributes.
            roles.add(VALIDATION)
        for role in roles:
            replacement = partial(self._setup_data, role, loader_counts.get(role) == 1)
            self._patches.append(patch(Effect.SCALING, loop_of(self._trainer, role), "setup_data", replacement))

        if "fit" in self._new_sizes:
            self._configure_deepspeed(self._new_sizes["fit"])
        if self._main_choice is not None and not self._main_choice.keeps_effective_batch:
            self._change_settings_once()

    def after_setup(self) -> None:
        """Put all changes into effect, now that the optimizers and their schedulers are built."""
        self._are_optimizers_built = True
        self._show_real_counts()
        self._change_settings_once()
        if self._factor == 1:
            return
        for config in self._trainer.lr_scheduler_configs:
            # Lightning counts this frequency in batches, and 1 already means every optimizer step.
            if config.interval == "step" and config.frequency > 1:
                config.frequency *= self._factor

    def start_batch(self, batch_idx: int, *, is_loss_a_sum: bool) -> float:
        """Decide whether validation follows the training batch that is about to run, and return its loss's weight.

        Gradient accumulation gives each part of a requested batch an equal share. That is wrong for the parts of a
        short batch, which are fewer or unequal, and for a loss that is a sum, whose parts should simply be added.
        """
        self._validation_timing.before_batch(batch_idx)
        # Each sampler has queued one weight for this batch, which must be taken even if it is not used.
        weights = set()
        for sampler in self._split_samplers:
            weights.add(sampler.weights.popleft() if sampler.weights else 1.0)
        if is_loss_a_sum:
            return self._factor
        if len(weights) == 1:
            return weights.pop()
        # No loader splits its batches, or several do and they disagree.
        return 1.0

    def write_requested_size(self, checkpoint: dict[str, Any]) -> None:
        """Put the requested size into a checkpoint's copies of the hparams, so that loading it gives the same run."""
        choice = self._main_choice
        if choice is None or not self._size_holders:
            return
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            hparams = checkpoint.get(key)
            if isinstance(hparams, dict) and holds_size(hparams, choice.batch_size):
                checkpoint[key] = type(hparams)({**hparams, "batch_size": choice.requested})

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Give the Trainer's settings and the size attributes their requested values for the length of a block."""
        trainer = self._trainer
        changed_values = {name: getattr(trainer, name) for name in changed_setting_names(trainer)}
        for name in changed_values:
            setattr(trainer, name, requested_setting(trainer, name))
        self._set_size_attributes(to_new_size=False)
        try:
            yield
        finally:
            self._set_size_attributes(to_new_size=True)
            for name, value in changed_values.items():
                setattr(trainer, name, value)

    def finish(self) -> None:
        """Undo the changes at the end of the run.

        The Trainer's own settings stay until its next run, since they describe the counters that it holds.
        """
        self._show_real_counts()
        self._restore_deepspeed_config()
        while self._patches:
            self._patches.pop().undo()
        for role in self._new_sizes:
            self._put_back_loaders(role)
        self._set_size_attributes(to_new_size=False)
        self._validation_timing.finish()

    # The loaders.

    def _setup_data(self, role: str, is_only_loader: bool, setup_data: Callable[[], None]) -> None:
        """Stand in for a loop's `setup_data`, in which Lightning calls the user's hook and takes in its loaders."""
        if role == "fit" and self._hidden_values:
            # The training data is set up already, and setting it up again would overwrite the values that are shown.
            return
        self._change_settings_once()

        resized_loaders: list[Any] = []
        replacement = partial(self._process_dataloader, role, is_only_loader, resized_loaders)
        self._set_size_attributes(to_new_size=False)
        try:
            with patch(Effect.SCALING, self._trainer.strategy, "process_dataloader", replacement):
                setup_data()
        except _ResizeError as error:
            self._give_up_resizing(role, error)
            setup_data()
            return
        finally:
            self._set_size_attributes(to_new_size=not self._hidden_values)

        # Lightning also calls `setup_data` when there is nothing to reload, and then takes in no loader.
        if role == "fit" and resized_loaders:
            self._after_resizing_training(resized_loaders)

    def _process_dataloader(
        self,
        role: str,
        is_only_loader: bool,
        resized_loaders: list[Any],
        process_dataloader: Callable[[Any], Any],
        loader: Any,
    ) -> Any:
        """Stand in for `strategy.process_dataloader`: pass it a resized copy, and add the copy to `resized_loaders`."""
        if role not in self._new_sizes:
            return process_dataloader(loader)
        original = unresized(loader)
        if not is_map_style(original) or original.batch_sampler is None:
            raise _ResizeError("it has no batch sampler over a map-style dataset")
        try:
            resized_loader = resized(original, self._new_sizes[role], alone=is_only_loader)
            if role == "fit":
                self._adjust_limits_to_length(original, resized_loader, is_only_loader)
        except Exception as error:
            raise _ResizeError(f"{type(error).__name__}: {error}") from error
        resized_loaders.append(resized_loader)
        return process_dataloader(resized_loader)

    def _after_resizing_training(self, resized_loaders: list[Any]) -> None:
        """Follow new training loaders, whose batches Lightning has just counted."""
        samplers = [untracked(loader.batch_sampler) for loader in resized_loaders]
        self._split_samplers = [sampler for sampler in samplers if isinstance(sampler, SplitBatches)]
        self._validation_timing.align(self._factor)

        if self._are_optimizers_built:
            return
        keeps_effective_batch = self._factor > 1 and self._new_sizes["fit"].keeps_effective_batch
        if keeps_effective_batch and math.isfinite(self._trainer.num_training_batches):
            self._show_requested_counts()

    def _give_up_resizing(self, role: str, error: _ResizeError) -> None:
        """Put a role back to its requested size, with a warning, because its loader is unlike the one that was tried.

        Its settings go back too. Above all, gradient accumulation must not rise while the batch size stays.
        """
        trainer = self._trainer
        names = _settings_that_count_batches(role)
        if role == "fit":
            names.append("accumulate_grad_batches")
        for name in names:
            if hasattr(trainer, name):
                setattr(trainer, name, requested_setting(trainer, name))

        choice = self._new_sizes.pop(role)
        self.abandoned_roles.append(role)
        if role == "fit":
            self._restore_deepspeed_config()
            self._update_deepspeed_engine(choice)
        if role == self._stage:
            self._main_choice = None
            self._split_samplers = []
            self._validation_timing.cancel()
        warnings.warn(
            f"The batch size goes back to {choice.requested}, which may not fit, because the loader could not be "
            f"resized after all ({error}). Set batch_size={choice.batch_size} by hand.",
            MemSizeWarning,
            stacklevel=2,
        )

    def _put_back_loaders(self, role: str) -> None:
        """Take out the copies that Lightning has stored in a user's own CombinedLoader, which outlives the run."""
        combined = detach_combined_loader(loop_of(self._trainer, role))
        if combined is None:
            return
        wraps_single_loader = combined.iterables is combined.flattened[0]
        if not wraps_single_loader:
            combined.flattened = [unresized(loader) for loader in combined.flattened]

    # The Trainer's settings and the size attributes.

    def _change_settings_once(self) -> None:
        """Convert the settings that count batches to the new sizes, and set the size attributes, at the first call."""
        if self._has_changed_settings:
            return
        self._has_changed_settings = True
        trainer = self._trainer
        self._set_size_attributes(to_new_size=True)
        if self._factor > 1:
            change_setting(trainer, "accumulate_grad_batches", trainer.accumulate_grad_batches * self._factor)
        for role, choice in self._new_sizes.items():
            for name in _settings_that_count_batches(role):
                # With a time-based interval the Trainer has no such attribute. A float is a fraction, and can stay.
                batches = getattr(trainer, name, None)
                if isinstance(batches, int):
                    change_setting(trainer, name, choice.count(batches))

    def _adjust_limits_to_length(self, original: Any, resized_loader: Any, is_only_loader: bool) -> None:
        """Adjust the limits, so that rounding neither adds an optimizer step nor puts validation past the epoch."""
        try:
            original_length = len(original)
            resized_length = len(resized_loader)
        except TypeError:
            return
        trainer = self._trainer
        choice = self._new_sizes["fit"]
        requested_batches = _batches_under_limit(original_length, requested_setting(trainer, "limit_train_batches"))

        # A fraction of the resized loader may end inside a requested batch. A stateful loader does not split the
        # requested batches but forms its own, and so may reach samples that `drop_last` would have left out.
        may_run_further = requested_batches < original_length or is_stateful(resized_loader)
        if is_only_loader and choice.keeps_effective_batch and requested_batches > 0 and may_run_further:
            change_setting(trainer, "limit_train_batches", choice.count(requested_batches))

        interval = requested_setting(trainer, "val_check_interval")
        counts_within_epoch = trainer.check_val_every_n_epoch is not None
        if isinstance(interval, int) and interval <= requested_batches and counts_within_epoch:
            batches = _batches_under_limit(resized_length, trainer.limit_train_batches)
            change_setting(trainer, "val_check_interval", min(choice.count(interval), batches))

    def _set_size_attributes(self, *, to_new_size: bool) -> None:
        """Set the size attributes to the new size or to the requested, except any that the user's code has changed."""
        choice = self._main_choice
        if choice is None:
            return
        if to_new_size:
            expected_size = choice.requested
            wanted_size = choice.batch_size
        else:
            expected_size = choice.batch_size
            wanted_size = choice.requested
        for holder in self._size_holders:
            if holds_size(holder, expected_size):
                holder["batch_size"] = wanted_size

    # What `configure_optimizers` sees.

    def _show_requested_counts(self) -> None:
        """Have the Trainer count training batches as they were requested, until `_show_real_counts`."""
        trainer = self._trainer
        loop = trainer.fit_loop
        combined = combined_loader(loop)
        shown_values = [
            (trainer, "accumulate_grad_batches", requested_setting(trainer, "accumulate_grad_batches")),
            (loop, "max_batches", math.ceil(loop.max_batches / self._factor)),
            (combined, "flattened", [unresized(loader) for loader in combined.flattened]),
        ]
        for owner, name, value in shown_values:
            self._hidden_values.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)
        self._set_size_attributes(to_new_size=False)

    def _show_real_counts(self) -> None:
        """Undo `_show_requested_counts`, if it is in effect."""
        if not self._hidden_values:
            return
        while self._hidden_values:
            owner, name, value = self._hidden_values.pop()
            setattr(owner, name, value)
        self._set_size_attributes(to_new_size=True)

    # DeepSpeed.

    def _configure_deepspeed(self, choice: BatchChoice) -> None:
        """Change the batch sizes that a DeepSpeed config states, because DeepSpeed checks that its sizes agree."""
        config = deepspeed_config(self._trainer.strategy)
        if config is None:
            return
        new_sizes = {
            "train_micro_batch_size_per_gpu": choice.batch_size,
            "train_batch_size": self._samples_per_optimizer_step(choice),
        }
        for name, size in new_sizes.items():
            if name in config:
                self._requested_deepspeed_sizes[name] = config[name]
                config[name] = size

    def _restore_deepspeed_config(self) -> None:
        if self._requested_deepspeed_sizes:
            self._trainer.strategy.config.update(self._requested_deepspeed_sizes)  # type: ignore[attr-defined]

    def _update_deepspeed_engine(self, choice: BatchChoice) -> None:
        """Give an engine that was built with the changed config the Trainer's present gradient accumulation.

        The engine keeps its own batch size, which is that of the choice, and derives its accumulation from the total.
        """
        if not self._requested_deepspeed_sizes:
            return
        if engine := getattr(self._trainer.strategy, "deepspeed_engine", None):
            engine.set_train_batch_size(self._samples_per_optimizer_step(choice))

    def _samples_per_optimizer_step(self, choice: BatchChoice) -> int:
        return choice.batch_size * self._trainer.accumulate_grad_batches * self._trainer.world_size


def _settings_that_count_batches(role: str) -> list[str]:
    """Return the names of the Trainer's limits and intervals that may be a number of a role's batches."""
    names = [LIMITS[role]]
    if role == "fit":
        names.append("val_check_interval")
    return names


def _batches_under_limit(length: int, limit: int | float) -> int:
    """Return how many of a loader's batches Lightning runs under a limit, which is a count or a fraction."""
    if isinstance(limit, int):
        return min(length, limit)
    return int(length * limit)
