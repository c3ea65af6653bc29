"""The hooks around the steps, of the module and of the Trainer's other callbacks. One that fails is only left out."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lightning_memsize._compat.callbacks import AVERAGING, has_hook, has_hooks
from lightning_memsize._compat.classes import is_a, overrides
from lightning_memsize._compat.patching import ignore
from lightning_memsize.calibration import HOOK_WORKING_COPIES
from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.isolation import seal
from lightning_memsize.isolation.state import CutOff, Escape, Untraceable
from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.memory.trace_reading import net_effect
from lightning_memsize.records.notes import Omission, describe
from lightning_memsize.records.trace import Alloc, Trace
from lightning_memsize.rehearsal.loops.plots_and_profilers import no_instruments
from lightning_memsize.rehearsal.tracing.context import LeavesTheDevice, TraceContext
from lightning_memsize.rehearsal.tracing.source_lines import failing_line
from lightning_memsize.units import MIB

SECONDS_PER_HOOK = 10
_LONGEST_MESSAGE = 220
_LARGEST_COMPUTED_BYTES = 4 * MIB


def held_by(callback: Any, *, on_the_cpu: bool) -> list[torch.Tensor]:
    """The tensors that a callback is taken to keep on the device. Lightning's averages move there by themselves."""
    if is_a(callback, *AVERAGING) and not on_the_cpu:
        return []
    values = list(vars(callback).values())
    models = (value for value in values if isinstance(value, torch.nn.Module))
    weights = [tensor for model in models for tensor in itertools.chain(model.parameters(), model.buffers())]
    return weights + (tensors_in(values, objects=False) if on_the_cpu else [])


class HookRunner:
    def __init__(
        self, trainer: Any, callbacks: list[Any], context: TraceContext, trace: Trace, watchdog: Watchdog
    ) -> None:
        self.callbacks = callbacks
        self.has_stopped = False
        """Some hook did not reach its end."""
        self.grown_bytes = 0
        """What has been carried over an epoch, and they may be at work on."""
        self.trainer, self._module = trainer, trainer.lightning_module
        self._context, self._trace, self._watchdog = context, trace, watchdog
        self._too_slow: set[str] = set()
        self._metrics: dict[bool, dict[int, tuple[str, Any, bool]]] = {True: {}, False: {}}
        with context.paused():
            self._placeholder = torch.tensor(0.5)
        # Functions, since a deep copy of the module would follow a method to this object.
        for owner in (*(part for part in self._module.modules() if is_a(part, "LightningModule")), *callbacks):
            vars(owner)["log"] = lambda *args, **kwargs: self._log(*args, **kwargs)
            vars(owner)["log_dict"] = lambda *args, **kwargs: self._log_dict(*args, **kwargs)

    def _log(self, name: str, value: Any, *args: Any, on_epoch: bool | None = None, **kwargs: Any) -> None:
        training = self.trainer.training
        self.trainer.callback_metrics.update(dict.fromkeys((name, f"{name}_epoch", f"{name}_step"), self._placeholder))
        if is_a(value, "Metric"):
            self._metrics[training][id(value)] = name, value, not training if on_epoch is None else on_epoch

    def _log_dict(self, dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        for name, value in dictionary.items():
            self._log(name, value, **kwargs)

    def exist(self, *names: str) -> bool:
        return has_hooks(self._module, self.callbacks, *names)

    def of_callbacks(self, name: str, *args: Any) -> None:
        for callback in self.callbacks:
            if has_hook(callback, name):
                hook = getattr(callback, name)
                self._guarded(f"{type(callback).__name__}.{name}", hook, self.trainer, self._module, *args)

    def of_all(self, *names: str) -> None:
        for name in names:
            self.of_callbacks(name)
            if overrides(self._module, name):
                self._guarded(name, getattr(self._module, name))

    def around_the_step(self, name: str, *args: Any) -> None:
        """Call a batch's hook. A failure in the module's own is one of the step."""
        self.of_callbacks(name, *args)
        if overrides(self._module, name) and not self._is_skipped(name):
            getattr(self._module, name)(*args)

    def _is_skipped(self, name: str) -> bool:
        """Hooks are where code saves and uploads, so they run only where the system refuses writes."""
        if seal.is_enforced():
            return False
        self.has_stopped = True
        self._trace.note(Omission("hook_skipped", name))
        return True

    @property
    def has_metrics(self) -> bool:
        return bool(self._metrics[self.trainer.training])

    def close_metrics(self) -> None:
        """Compute and reset the metrics that were logged, as Lightning does when an epoch ends."""
        metrics = self._metrics[self.trainer.training]
        while metrics:
            name, metric, on_epoch = metrics.popitem()[1]
            self._guarded(f"The metric {name!r}", metric.compute if on_epoch else ignore)
            self._guarded(f"The metric {name!r}", metric.reset)

    def _guarded(self, name: str, hook: Callable[..., Any], *args: Any) -> None:
        if name in self._too_slow or self._is_skipped(name):
            return
        context, trace = self._context, self._trace
        # What a hook makes of placeholders says nothing about the step.
        before = context.guessed, context.branched, list(trace.notes)
        modes = [(module, module.training) for module in self._module.modules()]
        limit_bytes, since, left_out = context.evaluator.largest_bytes, len(context.ledger.events), None
        # One that asks may skip the part that clears its lists.
        self.has_stopped |= "is_rehearsing" in getattr(getattr(hook, "__code__", None), "co_names", ())
        self._watchdog.restart(SECONDS_PER_HOOK)
        context.in_hook, context.evaluator.largest_bytes = True, _LARGEST_COMPUTED_BYTES
        try:
            with no_instruments():
                hook(*args)
        except BaseException as error:
            self.has_stopped, left_out = True, self._omission(name, error)
            for module, mode in modes:
                module.training = mode
        finally:
            context.in_hook, context.evaluator.largest_bytes = False, limit_bytes
            self._watchdog.restart()
        for event in net_effect(context.ledger.events[since:]):
            if type(event) is Alloc and event.block.category in ("temporaries", "activations"):
                event.block.category = "buffers"
        kept = [note for note in trace.notes[len(before[2]) :] if isinstance(note, Omission)]
        context.guessed, context.branched, trace.notes[:] = before
        for note in filter(None, (*kept, left_out)):
            trace.note(note)

    def _omission(self, name: str, error: BaseException) -> Omission:
        subject = f"{name} ({line})" if (line := failing_line(error)) else name
        if isinstance(error, LeavesTheDevice):
            return Omission("hook_on_host", subject)
        if type(error) is CutOff:
            self._too_slow.add(name)
        kind: Any = "hook_untraced" if needs_tracing(error, self._context) else "hook_stopped"
        return Omission(kind, subject, cause_of(error), HOOK_WORKING_COPIES * self.grown_bytes)


def needs_tracing(error: BaseException, context: TraceContext) -> bool:
    """Whether the code was at work on tensors, and did not just miss something of a real run."""
    return type(error) is CutOff or isinstance(error, Untraceable) or str(error) in context.failed_ops


def cause_of(error: BaseException) -> str:
    if type(error) is CutOff:
        return "planning reached its time_limit" if is_out_of_time() else "it took too long"
    return str(error) if isinstance(error, Untraceable | Escape) else describe(error)[:_LONGEST_MESSAGE]
