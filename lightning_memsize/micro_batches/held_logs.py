"""Holding back what a step passes to `self.log`, so that each value is logged once and is that of the whole batch."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from lightning_memsize._compat import metrics as metric_internals
from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_steps import logging_from
from lightning_memsize._compat.out_of_memory import is_out_of_memory
from lightning_memsize._compat.patching import Patch
from lightning_memsize.inputs.cutting.joining import Joiner


class LogCall(NamedTuple):
    """One call of `self.log`."""

    name: str
    value: Any
    options: dict[str, Any]
    step_value: Any = None
    """What a logged Metric's latest call returned, which Lightning logs for the step."""
    metric: Any = None
    """The Metric that was logged, or whose call returned the value."""

    @property
    def logs_a_metric(self) -> bool:
        """Whether the value is a Metric itself, and not the result of one."""
        return self.metric is not None and self.metric is self.value


class HeldLogs:
    """Takes the place of a LightningModule's `log` while its step runs.

    Inside `holding`, the step's calls are collected for the running micro-batch. After the last micro-batch, `joined`
    turns the calls of all of them into one for each value, and `log` passes each of those on to Lightning.

    The result of a torchmetrics Metric, such as an F1 score, does not follow from its results for the micro-batches.
    So each Metric that is logged gets a "batch metric": a copy that is updated with the same arguments, but only with
    those of the running batch. The batch metric then computes the value to log.
    """

    def __init__(self, module: Any) -> None:
        self._module = module
        self._is_single_process = module.trainer.world_size == 1
        self._original_log: Callable[..., None] = module.log
        self._log_signature = inspect.signature(module.log)
        # One function for the whole run, as torch.compile would compile the step again for each new one.
        self._replacement_log = torch.compiler.disable(lambda *args, **kwargs: self._hold(*args, **kwargs))
        self._held_calls: list[LogCall] = []
        self._holds_all = False
        """Whether every call is held, and not only those with `sync_dist`."""
        self._metric_calls: list[tuple[Any, tuple[Any, ...], dict[str, Any], Any]] = []
        """Each call of a Metric in the running micro-batch, as the Metric, the arguments, the keywords and a result."""
        self._batch_metrics: dict[int, Any] = {}
        """The batch metrics, by the id of the user's Metric. A value is None once that copy is of no use."""
        self._batch_metrics_need_reset = False

    def start_batch(self) -> None:
        """Empty the batch metrics, and drop those that were of no use, so that they are copied anew."""
        if not self._batch_metrics_need_reset:
            return
        emptied = {}
        for metric_id, batch_metric in self._batch_metrics.items():
            if batch_metric is not None:
                emptied[metric_id] = metric_internals.local_and_empty(batch_metric)
        self._batch_metrics = emptied
        self._batch_metrics_need_reset = False

    # Collecting the calls of one micro-batch.

    def holding(
        self, calls: list[LogCall], watched_metrics: Sequence[Any], *, holds_all: bool
    ) -> AbstractContextManager[None]:
        """Return a context that collects the step's calls in `calls`, and follows the calls of `watched_metrics`.

        A whole batch needs no `holds_all` and logs at once, as that can be undone. Only the calls that other ranks take
        part in must wait even then.
        """
        if not holds_all and self._is_single_process:
            return nullcontext()
        return self._holding(calls, watched_metrics, holds_all)

    @contextmanager
    def _holding(self, calls: list[LogCall], watched_metrics: Sequence[Any], holds_all: bool) -> Iterator[None]:
        self._held_calls = calls
        self._holds_all = holds_all
        self._original_log = self._module.log
        try:
            with Patch(Effect.HELD_LOGS, self._module, "log", self._replacement_log):
                with ExitStack() as hooks:
                    for metric in watched_metrics:
                        hooks.enter_context(metric.register_forward_hook(self._on_metric_call, with_kwargs=True))
                    yield
                # The hooks must be gone by now, or a copy of a Metric would have one too.
                self._update_batch_metrics()
        finally:
            self._metric_calls.clear()
        self._held_calls = []

    def _hold(self, name: Any = None, *args: Any, **options: Any) -> None:
        """Take a call of `self.log`, and hold it back if it must wait."""
        if name is not None and len(args) == 1:
            value = args[0]
        else:
            name, value, options = self._bind(name, args, options)

        if not (self._holds_all or options.get("sync_dist")):
            self._original_log(name, value, **options)
        elif isinstance(value, torch.Tensor):
            source = self._metric_that_returned(value)
            value = value.clone() if options.get("enable_graph") else value.detach().clone()
            self._held_calls.append(LogCall(name, value, options, metric=source))
        elif is_a(value, "Metric"):
            step_value = metric_internals.step_value_of(value)
            self._held_calls.append(LogCall(name, value, options, step_value, metric=value))
        else:
            self._held_calls.append(LogCall(name, value, options))

    def _bind(self, name: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """Return the name, the value and the options of a call that is not of the form `log(name, value, **...)`."""
        if name is not None:
            args = (name, *args)
        arguments = self._log_signature.bind(*args, **keywords).arguments
        # The module may override `log` with a method that takes `**kwargs`.
        options = dict(arguments.pop("kwargs", {}))
        options.update(arguments)
        name = options.pop("name")
        value = options.pop("value")
        return name, value, options

    def _on_metric_call(self, metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self._metric_calls.append((metric, args, kwargs, result))

    def _metric_that_returned(self, value: torch.Tensor) -> Any:
        for metric, _, _, result in self._metric_calls:
            if result is value:
                return metric
        return None

    def _update_batch_metrics(self) -> None:
        """Repeat the micro-batch's calls of logged Metrics on their batch metrics.

        All are replaced at once, so that running out of memory here leaves them as they were.
        """
        logged_ids = {id(call.metric) for call in self._held_calls}
        updated: dict[int, Any] = {}
        for metric, args, kwargs, _ in self._metric_calls:
            if id(metric) not in logged_ids:
                continue
            if id(metric) in updated:
                # If a Metric is called twice in a step, it is not known which call a logged value is from.
                updated[id(metric)] = None
            else:
                updated[id(metric)] = self._updated_batch_metric(metric, args, kwargs)
        self._batch_metrics |= updated
        self._batch_metrics_need_reset = True

    def _updated_batch_metric(self, metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return a copy of a Metric's batch metric that has also seen these arguments, or None if there can be none."""
        try:
            if id(metric) not in self._batch_metrics:
                self._batch_metrics[id(metric)] = metric_internals.local_and_empty(copy.deepcopy(metric))
            if self._batch_metrics[id(metric)] is None:
                return None
            updated = copy.deepcopy(self._batch_metrics[id(metric)])
            with torch.no_grad():
                updated.update(*args, **kwargs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None
        return updated

    # Logging for the whole batch.

    def joined(self, calls_by_micro_batch: Sequence[list[LogCall]], joiner: Joiner) -> list[LogCall]:
        """Return the calls that the step would have made for the whole batch, from those of each micro-batch."""
        # A step may log one name several times, so calls belong together if they have the same name and occurrence.
        groups: dict[tuple[str, int], dict[int, LogCall]] = {}
        for position, calls in enumerate(calls_by_micro_batch):
            occurrences: Counter[str] = Counter()
            for call in calls:
                occurrences[call.name] += 1
                group = groups.setdefault((call.name, occurrences[call.name]), {})
                group[position] = call

        joined_calls = []
        for (name, _), group in groups.items():
            if len(group) < len(calls_by_micro_batch):
                joiner.on_unknown(("log", name))
            positions = list(group)
            joined_calls.append(self._join(list(group.values()), joiner.restricted_to(positions)))
        return joined_calls

    def _join(self, calls: list[LogCall], joiner: Joiner) -> LogCall:
        """Return one call in place of those with which the micro-batches have logged the same value."""
        last = calls[-1]
        options = dict(last.options)
        if options.get("batch_size") is not None:
            options["batch_size"] = _joined_batch_size(calls, joiner)
        if not last.logs_a_metric:
            value = self._joined_value(last, [call.value for call in calls], joiner)
            return last._replace(value=value, options=options)
        if last.step_value is None:
            # The Metric was updated but not called, so there is no value for the step.
            return last._replace(options=options)
        step_value = self._joined_value(last, [call.step_value for call in calls], joiner)
        return last._replace(step_value=step_value, options=options)

    def _joined_value(self, call: LogCall, values: list[Any], joiner: Joiner) -> Any:
        """Return what the call's batch metric computes, if that is a tensor, and else the joined values."""
        batch_metric = self._batch_metrics.get(id(call.metric))
        if batch_metric is not None:
            computed = batch_metric.compute()
            if isinstance(computed, torch.Tensor):
                return computed
        return joiner.join(("log", call.name), values)

    def log(self, step_name: str, call: LogCall) -> None:
        """Make a call that was held back, as if from the step of this name."""
        with logging_from(self._module, step_name), ExitStack() as stack:
            if call.logs_a_metric:
                stack.enter_context(metric_internals.with_step_value(call.metric, call.step_value))
            self._module.log(call.name, call.value, **call.options)


def _joined_batch_size(calls: list[LogCall], joiner: Joiner) -> Any:
    """Return the `batch_size` option for the whole batch. A step may pass another weight than its number of samples."""
    key = ("log", calls[-1].name, "batch_size")
    batch_sizes = [call.options["batch_size"] for call in calls]
    are_sample_counts = batch_sizes == list(joiner.sizes)
    if are_sample_counts and key not in joiner.rules:
        return sum(batch_sizes)
    return joiner.join(key, batch_sizes)
