"""Holding back what a step passes to `self.log`, so that each value is logged once and is that of the whole batch."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lightning_memsize._compat import metrics as private
from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_steps import logging_from
from lightning_memsize._compat.out_of_memory import is_out_of_memory
from lightning_memsize._compat.patching import Patch
from lightning_memsize.inputs.cutting.joining import Joiner


class Entry(NamedTuple):
    """One call of `self.log`."""

    name: str
    value: Any
    options: dict[str, Any]
    step_value: Any = None
    """For a logged Metric: what its latest call returned, which Lightning logs for the step."""
    metric: Any = None
    """The Metric that was logged, or whose call returned the value."""


class HeldLogs:
    """Takes the place of a LightningModule's `log` while its step runs."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._is_alone = module.trainer.world_size == 1
        self._entries: list[Entry] = []
        self._calls: list[tuple[Any, tuple[Any, ...], dict[str, Any], Any]] = []
        """Each call of a Metric in the running micro-batch, with its arguments and its result."""
        self._twins: dict[int, Any] = {}
        """By the id of a Metric, a copy that sees only the running batch. None once it has failed."""
        # One function for the whole run, as torch.compile would compile the step again for each new one.
        self._log = torch.compiler.disable(lambda *args, **kwargs: self._hold(*args, **kwargs))
        self._holds_all = self._has_used_twins = False
        self._signature = inspect.signature(module.log)
        self._original: Callable[..., None] = module.log

    def holding(self, entries: list[Entry], metrics: Sequence[Any] | None) -> AbstractContextManager[None]:
        """Collect the step's calls in `entries`. `metrics` is None for a whole batch, and else those to watch.

        A whole batch logs at once, as that can be undone. Only what other ranks take part in must wait even then.
        """
        if metrics is None and self._is_alone:
            return nullcontext()
        return self._holding(entries, metrics)

    @contextmanager
    def _holding(self, entries: list[Entry], metrics: Sequence[Any] | None) -> Iterator[None]:
        self._entries, self._original, self._holds_all = entries, self._module.log, metrics is not None
        with ExitStack() as stack:
            stack.callback(self._calls.clear)
            stack.enter_context(Patch(Effect.HELD_LOGS, self._module, "log", self._log))
            with ExitStack() as hooks:
                for metric in metrics or ():
                    hooks.enter_context(metric.register_forward_hook(self._see_call, with_kwargs=True))
                yield
            self._update_twins()
        self._entries = []

    def _hold(self, name: Any = None, *args: Any, **options: Any) -> None:
        if len(args) != 1 or name is None:
            given = self._signature.bind(*([] if name is None else [name]), *args, **options).arguments
            options = {**given.pop("kwargs", {}), **given}
            name, args = options.pop("name"), (options.pop("value"),)
        (value,) = args
        if not (self._holds_all or options.get("sync_dist")):
            self._original(name, value, **options)
        elif isinstance(value, torch.Tensor):
            source = next((metric for metric, _, _, result in self._calls if result is value), None)
            value = value.clone() if options.get("enable_graph") else value.detach().clone()
            self._entries.append(Entry(name, value, options, metric=source))
        elif is_a(value, "Metric"):
            self._entries.append(Entry(name, value, options, private.step_value_of(value), value))
        else:
            self._entries.append(Entry(name, value, options))

    def log(self, step: str, entry: Entry) -> None:
        """Make the call, as if from the step of this name."""
        with logging_from(self._module, step), ExitStack() as stack:
            if entry.metric is entry.value and entry.metric is not None:
                stack.enter_context(private.with_step_value(entry.metric, entry.step_value))
            self._module.log(entry.name, entry.value, **entry.options)

    def _see_call(self, metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self._calls.append((metric, args, kwargs, result))

    def _update_twins(self) -> None:
        """All are replaced at once, so that running out of memory here leaves them as they were."""
        logged = {id(entry.metric) for entry in self._entries}
        updated: dict[int, Any] = {}
        for metric, args, kwargs, _ in self._calls:
            if id(metric) in logged:
                # Of a metric that is called twice in a step, it is not known which call a logged value is from.
                updated[id(metric)] = None if id(metric) in updated else self._updated_twin(metric, args, kwargs)
        self._twins |= updated
        self._has_used_twins = True

    def _updated_twin(self, metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if id(metric) not in self._twins:
                self._twins[id(metric)] = private.local_and_empty(copy.deepcopy(metric))
            twin = copy.deepcopy(self._twins[id(metric)])
            with torch.no_grad():
                twin.update(*args, **kwargs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None
        return twin

    def start_batch(self) -> None:
        if self._has_used_twins:
            self._twins = {key: private.local_and_empty(twin) for key, twin in self._twins.items() if twin is not None}
            self._has_used_twins = False

    def joined(self, each: Sequence[list[Entry]], joiner: Joiner) -> list[Entry]:
        """Return the calls that the step would have made for the whole batch, from those of each micro-batch."""
        groups: dict[tuple[str, int], dict[int, Entry]] = {}
        for position, entries in enumerate(each):
            times: Counter[str] = Counter()
            for entry in entries:
                times[entry.name] += 1
                groups.setdefault((entry.name, times[entry.name]), {})[position] = entry
        whole = []
        for (name, _), group in groups.items():
            if len(group) < len(each):
                joiner.on_unknown(("log", name))
            sizes = [joiner.sizes[position] for position in group]
            tokens = joiner.tokens and [joiner.tokens[position] for position in group]
            whole.append(self._join(list(group.values()), replace(joiner, sizes=sizes, tokens=tokens)))
        return whole

    def _join(self, entries: list[Entry], joiner: Joiner) -> Entry:
        last = entries[-1]
        key, options = ("log", last.name), dict(last.options)
        if options.get("batch_size") is not None:
            weights = [entry.options["batch_size"] for entry in entries]
            is_size = weights == list(joiner.sizes) and (*key, "batch_size") not in joiner.rules
            options["batch_size"] = sum(weights) if is_size else joiner.join((*key, "batch_size"), weights)
        is_metric = last.metric is not None and last.metric is last.value
        if is_metric and last.step_value is None:
            return last._replace(options=options)
        twin = self._twins.get(id(last.metric))
        value = None if twin is None else twin.compute()
        if not isinstance(value, torch.Tensor):
            value = joiner.join(key, [entry.step_value if is_metric else entry.value for entry in entries])
        last = last._replace(options=options)
        return last._replace(step_value=value) if is_metric else last._replace(value=value)
