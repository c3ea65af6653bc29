"""Running the hooks of the module and of the Trainer's other callbacks. A hook that fails is only left out."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from lightning_memsize._compat.callbacks import has_hook, has_hooks
from lightning_memsize._compat.classes import is_a, overrides
from lightning_memsize._compat.patching import ignore
from lightning_memsize.calibration import HOOK_WORKING_COPIES
from lightning_memsize.isolation import seal
from lightning_memsize.isolation.state import CutOff, Escape, Untraceable, flags
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.memory.trace_reading import lasting_blocks
from lightning_memsize.records.notes import Omission, describe
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.loops.plots_and_profilers import no_plots_or_profilers
from lightning_memsize.rehearsal.tracing.context import LeavesTheDevice, TraceContext
from lightning_memsize.rehearsal.tracing.source_lines import failing_line
from lightning_memsize.units import MIB

SECONDS_PER_HOOK = 10
"""The time after which a hook is given up."""

# The most characters of an error that a note quotes.
_LONGEST_MESSAGE = 220
# In a hook, the values of larger tensors than this are not computed, and placeholders are given for them.
_LARGEST_COMPUTED_BYTES = 4 * MIB


class _LoggedMetric(NamedTuple):
    """A torchmetrics Metric that was passed to `self.log`."""

    name: str
    metric: Any
    is_computed_at_epoch_end: bool


class HookRunner:
    """Calls hooks so that their memory is traced, and so that a hook which cannot be rehearsed costs only a note.

    Hooks do much that a rehearsal cannot follow, such as saving, uploading and plotting. So each call has a time limit
    of its own, and an error in it becomes an `Omission`. The module's own batch hooks are the exception: they count as
    part of the step. The runner also takes the place of `self.log`, to learn which metrics Lightning would compute and
    reset at the end of an epoch.
    """

    def __init__(
        self, trainer: Any, callbacks: list[Any], context: TraceContext, trace: Trace, watchdog: Watchdog
    ) -> None:
        self.trainer = trainer
        self.callbacks = callbacks
        self.has_stopped = False
        """Whether some hook may not have reached its end, since a caller last reset this flag."""
        self.grown_bytes = 0
        """The size of what the batches have collected and the hooks may be at work on, at the end of a loop."""
        self._module = trainer.lightning_module
        self._context = context
        self._trace = trace
        self._watchdog = watchdog
        self._too_slow: set[str] = set()
        """The names of the hooks that have run out of time once, and are not called again."""
        self._training_metrics: dict[int, _LoggedMetric] = {}
        self._inference_metrics: dict[int, _LoggedMetric] = {}
        with context.paused():
            self._logged_placeholder = torch.tensor(0.5)
        self._replace_logging()

    # Logging.

    def _replace_logging(self) -> None:
        # These are functions, since a deep copy of the module would follow a bound method to this object.
        def log(*args: Any, **kwargs: Any) -> None:
            self._log(*args, **kwargs)

        def log_dict(*args: Any, **kwargs: Any) -> None:
            self._log_dict(*args, **kwargs)

        lightning_modules = [module for module in self._module.modules() if is_a(module, "LightningModule")]
        for owner in (*lightning_modules, *self.callbacks):
            vars(owner).update(log=log, log_dict=log_dict)

    def _log(self, name: str, value: Any, *args: Any, on_epoch: bool | None = None, **kwargs: Any) -> None:
        """Keep a placeholder for hooks that read `callback_metrics`, and remember the value if it is a Metric."""
        for key in (name, f"{name}_epoch", f"{name}_step"):
            self.trainer.callback_metrics[key] = self._logged_placeholder
        if is_a(value, "Metric"):
            if on_epoch is None:
                on_epoch = not self.trainer.training
            self._metrics[id(value)] = _LoggedMetric(name, value, on_epoch)

    def _log_dict(self, dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        for name, value in dictionary.items():
            self._log(name, value, **kwargs)

    @property
    def _metrics(self) -> dict[int, _LoggedMetric]:
        """The metrics that the running loop has logged, by id."""
        return self._training_metrics if self.trainer.training else self._inference_metrics

    @property
    def has_metrics(self) -> bool:
        """Whether the running loop has logged a Metric since its last `close_metrics`."""
        return bool(self._metrics)

    def close_metrics(self) -> None:
        """Compute and reset the metrics that the running loop has logged, as Lightning does when an epoch ends."""
        metrics = self._metrics
        while metrics:
            _, logged = metrics.popitem()
            subject = f"The metric {logged.name!r}"
            compute = logged.metric.compute if logged.is_computed_at_epoch_end else ignore
            self._call_guarded(subject, compute)
            self._call_guarded(subject, logged.metric.reset)

    # Calling hooks.

    def exist(self, *names: str) -> bool:
        """Return whether the module or a callback defines any of the named hooks."""
        return has_hooks(self._module, self.callbacks, *names)

    def call_callbacks(self, name: str, *args: Any) -> None:
        """Call the named hook of each callback that defines it, with the Trainer, the module and these arguments."""
        for callback in self.callbacks:
            if has_hook(callback, name):
                hook = getattr(callback, name)
                self._call_guarded(f"{type(callback).__name__}.{name}", hook, self.trainer, self._module, *args)

    def call_save_hooks(self, saves: str) -> None:
        """Call `on_save_checkpoint` with a checkpoint that `saves` "all" or only the "weights"."""
        trainer = self.trainer
        checkpoint: dict[str, Any] = {"epoch": int(trainer.current_epoch), "global_step": int(trainer.global_step)}
        checkpoint["loops"] = {}

        def gather() -> None:
            checkpoint["state_dict"] = self._module.state_dict()
            for owner in (self._module, trainer.datamodule):
                if owner is not None and owner.hparams:
                    checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(owner.hparams)
            if saves == "all":
                checkpoint["optimizer_states"] = [optimizer.state_dict() for optimizer in trainer.optimizers]
                checkpoint["lr_schedulers"] = [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs]
                checkpoint["callbacks"] = {}

        self._call_guarded("state_dict", gather)
        if saves == "all":
            self.call_callbacks("on_save_checkpoint", checkpoint)
        if overrides(self._module, "on_save_checkpoint"):
            self._call_guarded("on_save_checkpoint", self._module.on_save_checkpoint, checkpoint)

    def call_all(self, *names: str) -> None:
        """Call each of the named hooks, first on the callbacks and then on the module."""
        for name in names:
            self.call_callbacks(name)
            if overrides(self._module, name):
                self._call_guarded(name, getattr(self._module, name))

    def call_batch_hook(self, name: str, *args: Any) -> None:
        """Call a hook of the start or end of a batch. An error in the module's own is raised, as one of the step."""
        self.call_callbacks(name, *args)
        if overrides(self._module, name) and not self._skip_if_unsealed(name):
            getattr(self._module, name)(*args)

    def _skip_if_unsealed(self, name: str) -> bool:
        """Return whether a hook must be left out, and note it if so.

        Hooks are where code saves and uploads, so they run only where the operating system refuses writes.
        """
        if seal.is_enforced():
            return False
        self.has_stopped = True
        self._trace.note(Omission("hook_skipped", name))
        return True

    def _call_guarded(self, name: str, hook: Callable[..., Any], *args: Any) -> None:
        """Call a hook, and turn any error into a note. `name` is what that note calls the hook."""
        if name in self._too_slow or self._skip_if_unsealed(name):
            return
        context = self._context
        trace = self._trace
        had_guessed = context.has_read_placeholder
        had_branched = context.branched
        deciding_line = context.deciding_line
        notes_before = list(trace.notes)
        training_modes = [(module, module.training) for module in self._module.modules()]
        since = len(context.ledger.events)

        times_asked_before = flags.times_asked
        failure = self._call_within_limits(name, hook, args)
        # A hook that asks whether it is being rehearsed may skip the part that clears its lists.
        self.has_stopped |= flags.times_asked > times_asked_before
        if failure is not None:
            self.has_stopped = True
            # The hook may have stopped between `eval()` and `train()`.
            for module, was_training in training_modes:
                module.training = was_training

        # What outlives the hook is state, such as an average of the weights.
        for block in lasting_blocks(context.ledger.events[since:]):
            if block.category in ("temporaries", "activations"):
                block.category = "buffers"

        # What a hook makes of placeholders says nothing about the step, so only its omissions are kept.
        omissions = [note for note in trace.notes[len(notes_before) :] if isinstance(note, Omission)]
        if failure is not None:
            omissions.append(failure)
        context.has_read_placeholder = had_guessed
        context.branched = had_branched
        context.deciding_line = deciding_line
        trace.notes[:] = notes_before
        for omission in omissions:
            trace.note(omission)

    def _call_within_limits(self, name: str, hook: Callable[..., Any], args: tuple[Any, ...]) -> Omission | None:
        """Call a hook with the limits on time and on values that hooks have. Return the note on its failure, if any."""
        context = self._context
        limit_of_steps_bytes = context.evaluator.largest_bytes
        self._watchdog.restart(SECONDS_PER_HOOK)
        context.in_hook = True
        context.evaluator.largest_bytes = _LARGEST_COMPUTED_BYTES
        try:
            with no_plots_or_profilers():
                hook(*args)
        except BaseException as error:
            if type(error) is CutOff:
                self._too_slow.add(name)
            return self._omission_for(name, error)
        finally:
            context.in_hook = False
            context.evaluator.largest_bytes = limit_of_steps_bytes
            self._watchdog.restart()
        return None

    def _omission_for(self, name: str, error: BaseException) -> Omission:
        subject = with_failing_line(name, error)
        if isinstance(error, LeavesTheDevice):
            return Omission("hook_on_host", subject)
        kind: Any = "hook_untraced" if needs_tracing(error, self._context) else "hook_stopped"
        return Omission(kind, subject, cause_of(error), risk_bytes=HOOK_WORKING_COPIES * self.grown_bytes)


def needs_tracing(error: BaseException, context: TraceContext) -> bool:
    """Return whether the code that failed was at work on tensors, and did not just miss something of a real run."""
    return type(error) is CutOff or isinstance(error, Untraceable) or str(error) in context.failed_ops


def cause_of(error: BaseException) -> str:
    """Return what went wrong, as the end of a sentence."""
    if type(error) is CutOff:
        return "planning reached its time_limit" if is_out_of_time() else "it took too long"
    if isinstance(error, Untraceable | Escape):
        return str(error)
    return describe(error)[:_LONGEST_MESSAGE]


def with_failing_line(subject: str, error: BaseException) -> str:
    """Return the subject of a note, followed by the line of the user's code that failed if that is known."""
    if line := failing_line(error):
        return f"{subject} ({line})"
    return subject
