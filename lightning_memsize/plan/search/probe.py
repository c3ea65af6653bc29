"""A rehearsal that follows the samples of a batch through one step, to what it returns, logs and changes."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patches
from lightning_memsize._compat.torch_tensors import has_storage, no_torch_function
from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.inputs.cutting.forms import form_of, holds_graphs
from lightning_memsize.inputs.cutting.joining import counted_tokens, leaves_of
from lightning_memsize.inputs.cutting.owners import tensors_by_name
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.additivity import Tokens, ValueKey
from lightning_memsize.records.trace import STEPS
from lightning_memsize.rehearsal.rehearse import inspect_first_steps
from lightning_memsize.rehearsal.tracing.dependence import CONSTANT, Dependence, Flow, Term

_READS_A_NUMBER = "_local_scalar_dense"
_PERCENT = 100


class Seen(NamedTuple):
    """One value that the step has logged or returned."""

    flows: frozenset[Flow]
    """How it depends on the samples. A Python number has those of the tensors that it may have been read from."""
    number: float | None = None
    """Its value, if it is a single number that no tensor of the batch leads to."""
    has_rows: bool = False


@dataclass
class Probe:
    """What one rehearsal on real samples has shown of the step."""

    size: int
    calls: int = 0
    loss: Flow = CONSTANT
    values: dict[ValueKey, list[Seen]] = field(default_factory=lambda: defaultdict(list))
    may_be_cut: bool = True
    is_ambiguous: bool = False
    writes_batch: bool = False
    counters: dict[Tokens, bool] = field(default_factory=dict)
    """The ways of counting tokens that give every divisor of the step, each with whether it left anything out."""
    written: set[str] = field(default_factory=set)
    changes: dict[str, tuple[str, bool]] = field(default_factory=dict)
    """For each of those whose change matters: the line, and whether the batch has no part in the change."""
    times: Counter[str] = field(default_factory=Counter)
    numbers: set[int] = field(default_factory=set)
    factors: set[float] = field(default_factory=set)
    counts: set[float] = field(default_factory=set)
    """These three are as `Dependence` has them."""


def probe(workload: Workload, size: int, prime: int | None) -> Probe | None:
    """Rehearse the main loop on a batch of this size. Returns None if that fails."""
    assert workload.main is not None
    prober = _Prober(STEPS[workload.job.stage], size, prime)
    batches = workload.main.batches(size, first=True)
    job = replace(workload.at(size, 1), batches=batches, validation_batches=(), cut=None)
    result = inspect_first_steps(job, workload.options, prober)
    if result is None or not result.calls:
        return None
    return result


class _Prober:
    """Runs the module's step under a Dependence, in the rehearsal's process."""

    def __init__(self, step: str, size: int, prime: int | None) -> None:
        self._step, self._size, self._prime = step, size, prime
        self._found = Probe(size)

    @functools.cached_property
    def mode(self) -> Dependence:
        return Dependence(self._size, self._prime)

    def result(self) -> Probe:
        mode, values = self.mode, dict(self._found.values)
        return replace(self._found, values=values, numbers=mode.numbers, factors=mode.factors, counts=mode.counts)

    def start(self, module: torch.nn.Module) -> None:
        step = getattr(module, self._step)
        setattr(module, self._step, functools.wraps(step)(functools.partial(self._run, module, step)))

    def _run(self, module: Any, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        with no_torch_function():
            before = _storages(module)
            inputs = [each for each in tensors_in(batch) if has_storage(each) and not each.is_sparse]
            self.mode.start(inputs, are_graphs=holds_graphs(batch))
            self._read_batch(batch, inputs)
        logs: dict[Any, Callable[..., None]] = {(module, "log"): self._log, (module, "log_dict"): self._log_dict}
        with patches(Effect.PROBED_STEP, logs), self.mode:
            output = step(batch, *args)
        self._found.calls += 1
        with no_torch_function():
            self._compare(module, before)
            uses = (use for tensor in inputs for use in self.mode.uses[id(tensor.untyped_storage())])
            self._found.writes_batch |= any(line for _, line in uses)
            self._read_output(output)
            self._find_counters(batch)
        return output

    def _log(self, log: Callable[..., None], name: str, value: Any, *args: Any, **options: Any) -> None:
        self._see_logs({name: value}, options.get("batch_size"))
        log(name, value, *args, **options)

    def _log_dict(self, log_dict: Callable[..., None], dictionary: Any, *args: Any, **options: Any) -> None:
        self._see_logs(dictionary, options.get("batch_size"))
        log_dict(dictionary, *args, **options)

    def _see_logs(self, values: Any, batch_size: Any) -> None:
        with no_torch_function():
            for name, value in values.items():
                self._see(("log", name), value)
                if batch_size is not None:
                    self._see(("log", name, "batch_size"), batch_size)

    def _read_batch(self, batch: Any, tensors: list[torch.Tensor]) -> None:
        if (prime := self._prime) is None:
            return
        form = form_of(batch, self._size)
        sized = [each for each in tensors if self.mode.has_samples(each)]
        if form is None or (form == "stacked" and not holds_graphs(batch)):
            self._found.may_be_cut &= form is not None and all(each.shape[0] % prime == 0 for each in sized)
            self._found.is_ambiguous |= any(each.numel() % prime**2 == 0 for each in sized)
        else:
            self._found.is_ambiguous |= form != "stacked" and any(each.shape[0] != self._size for each in sized)

    def _read_output(self, output: Any) -> None:
        if self._step == STEPS["fit"]:
            loss = output.get("loss") if hasattr(output, "get") else output
            if isinstance(loss, torch.Tensor):
                self._found.loss = self.mode.flow_of(loss)
            output = {name: each for name, each in output.items() if name != "loss"} if hasattr(output, "get") else {}
        for key, value in leaves_of(("output",), output, self._prime or self._size):
            self._see(key, value)

    def _see(self, key: ValueKey, value: Any) -> None:
        if isinstance(value, torch.Tensor) and has_storage(value) and value.layout is torch.strided:
            flow = self.mode.flow_of(value)
            has_rows = bool(self._prime and value.dim() and len(value) % self._prime == 0)
            is_plain = flow == CONSTANT and not value.dim() and not value.requires_grad
            seen = self._number(value.item()) if is_plain else Seen(frozenset({flow}), has_rows=has_rows)
        elif isinstance(value, int | float | np.number) and not isinstance(value, bool):
            seen = self._number(value)
        else:
            is_sized = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
            seen = Seen(frozenset(), has_rows=bool(self._prime and is_sized and len(value) % self._prime == 0))
        self._found.values[key].append(seen)

    def _number(self, value: Any) -> Seen:
        """A number comes from a tensor if it is one that the step has read, perhaps times or over the batch size."""
        size = self._size
        flows: set[Flow] = set()
        is_whole = isinstance(value, int | np.integer)
        for read, flow in self.mode.reads:
            scales = {1: 0, size: 1} if is_whole else {1: 0, _PERCENT: 0, size: 1, 1 / size: -1, _PERCENT / size: -1}
            if read == 0:  # Zero is any multiple of itself, so the types must tell: only a division makes a float.
                scales = {1: -1 if isinstance(read, int) and not is_whole else 0}
            matches = (power for scale, power in scales.items() if math.isclose(value, read * scale, rel_tol=1e-6))
            flows.update(flow.times(power) for power in matches)
        return Seen(frozenset(flows)) if flows else Seen(frozenset(), float(value))

    def _compare(self, module: torch.nn.Module, before: dict[str, Any]) -> None:
        """Note each tensor whose change matters: the step reads it, or checkpoints hold it."""
        stored = module.state_dict(keep_vars=True).keys()
        for name, tensor in tensors_by_name(module).items():
            if name not in before:
                continue
            uses, storage = self.mode.uses[id(before[name])], tensor.untyped_storage()
            reads, writes = ([op for op, line in uses if bool(line) == wrote] for wrote in (False, True))
            if storage is before[name] and not writes:
                continue
            if writes or name in stored:
                self._found.written.add(name)
            flow = self.mode.flow_of(tensor)
            if flow.kind == "total" and flow.terms == {Term(1)} and reads == ["add"]:
                continue
            is_steady = flow.kind == "constant" and set(reads) != {_READS_A_NUMBER}
            if reads or (name in stored and not is_steady):
                self._found.changes[name] = self.mode.lines.get(storage, ""), is_steady
                self._found.times[name] += 1

    def _find_counters(self, batch: Any) -> None:
        for tokens in _counters(tensors_in(batch), self.mode.compared) if self.mode.counts else ():
            counted = counted_tokens(batch, tokens)
            count = counted.sum().item()
            if all(abs(count - each) < 0.5 for each in self.mode.counts):
                self._found.counters[tokens] = count < counted.numel()


def _storages(module: torch.nn.Module) -> dict[str, Any]:
    return {name: tensor.untyped_storage() for name, tensor in tensors_by_name(module).items() if has_storage(tensor)}


def _counters(tensors: list[torch.Tensor], ignored: set[float]) -> Iterator[Tokens]:
    for position, tensor in enumerate(tensors):
        for start in range(min(tensor.dim(), 2)):
            yield from (Tokens(position, value, start) for value in sorted(ignored))
