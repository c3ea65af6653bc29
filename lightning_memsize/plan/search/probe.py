"""A probe is a rehearsal that follows the samples of a batch through the step, to what it returns, logs and changes.

This module only records. `additivity.py` draws the conclusions, and `Dependence` explains flows and the prime.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_memsize._compat.classes import is_a, package_name
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patches
from lightning_memsize._compat.torch_dispatch import ITEM_OP
from lightning_memsize._compat.torch_tensors import has_storage, no_torch_function
from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.inputs.cutting.forms import form_of, holds_graphs
from lightning_memsize.inputs.cutting.joining import counted_tokens, leaves_of
from lightning_memsize.inputs.cutting.module_state import tensors_by_name
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.additivity import Tokens, ValueKey
from lightning_memsize.records.trace import STEPS
from lightning_memsize.rehearsal.fingerprints import (
    Fingerprints,
    changed_names,
    own_state_of,
    random_states,
    shared_state_of,
)
from lightning_memsize.rehearsal.rehearse import inspect_first_steps
from lightning_memsize.rehearsal.tracing.dependence import CONSTANT, Dependence, Flow, Term

_PERCENT = 100

MEAN_TERMS = frozenset({Term(power=0)})
"""The terms of a flow that does not grow with the batch, as a mean over the samples does not."""
SUM_TERMS = frozenset({Term(power=1)})
"""The terms of a flow that grows in proportion to the batch, as a sum over the samples does."""


class StepValue(NamedTuple):
    """One value that the step has logged or returned."""

    flows: frozenset[Flow] = frozenset()
    """How the value depends on the samples. A Python number has the flow of each tensor that it may be read from."""
    number: float | None = None
    """The value itself, if it is a single number that no tensor of the batch leads to."""
    has_rows: bool = False
    """Whether the value's length is a multiple of the prime, so that it has entries for each sample."""


class StateChange(NamedTuple):
    """How the step changes one of the module's tensors."""

    line: str
    """The line that last wrote the tensor."""
    is_batch_independent: bool
    """Whether the batch has no part in the change, as in a moving average of the weights."""
    calls: int
    """The number of calls of the step that changed the tensor."""


@dataclass
class ProbeResult:
    """What one rehearsal on real samples has shown of the step."""

    batch_size: int
    calls: int = 0
    """The number of times that the step has run."""
    loss: Flow = CONSTANT
    values: dict[ValueKey, list[StepValue]] = field(default_factory=dict)
    """Each value that the step logs or returns, with an entry for each time that it did."""
    may_be_cut: bool = True
    """Whether the batch has a form that can be cut, with the samples in the first dimension of its tensors."""
    is_ambiguous: bool = False
    """Whether another size in the batch is a multiple of the prime too, so that the samples cannot be told from it."""
    writes_batch: bool = False
    """Whether the step changes a tensor of its batch in place."""
    token_counters: dict[Tokens, bool] = field(default_factory=dict)
    """The ways of counting tokens that reproduce the loss's divisors, each with whether it left any token out."""
    written: set[str] = field(default_factory=set)
    """The names of the module's tensors that the step writes in place, or replaces if checkpoints hold them."""
    state_changes: dict[str, StateChange] = field(default_factory=dict)
    """The changes that matter, by the tensor's name: the step reads the tensor, or checkpoints hold it."""

    changed_attributes: set[str] = field(default_factory=set)
    """The names of the Python variables that the step changes, as by counting or appending, after its first call."""
    draws: bool = False
    """Whether the step draws random numbers, from any generator of torch, Python or NumPy."""
    reads_gradients: bool = False
    """Whether the step uses the gradients that the step before has left."""

    # These three are copied from `Dependence`.
    numbers: set[int] = field(default_factory=set)
    """Every size in a shape, and every whole factor or divisor."""
    factors: set[float] = field(default_factory=set)
    """The constant numbers by which a loss is multiplied or divided."""
    counts: set[float] = field(default_factory=set)
    """The numbers by which a loss is divided, where those are counted in the batch."""


def probe(workload: Workload, batch_size: int, prime: int | None) -> ProbeResult | None:
    """Rehearse the main loop's first steps on its first batch at this size. Return None if that fails.

    `batch_size` is a multiple of `prime`. Without a prime, no dimension is taken for that of the samples.
    """
    assert workload.main is not None
    inspector = _StepInspector(STEPS[workload.job.stage], batch_size, prime)
    batches = workload.main.batches(batch_size, first=True)
    job = replace(workload.at(batch_size, accumulate=1), batches=batches, validation_batches=(), cut=None)
    result = inspect_first_steps(job, workload.options, inspector)
    if result is None or result.calls == 0:
        return None
    return result


class _StepInspector:
    """Runs the module's step under a `Dependence` mode in the rehearsal's process, and fills in a ProbeResult.

    `start` wraps the step. Before each call, the wrapper looks at the batch and notes the storage of each of the
    module's tensors. During the call, it sees each value that goes to `log` or `log_dict`. Afterwards it asks the mode
    which of the module's and the batch's tensors were written, and how the outputs depend on the samples.
    """

    def __init__(self, step_name: str, batch_size: int, prime: int | None) -> None:
        self._step_name = step_name
        self._batch_size = batch_size
        self._prime = prime
        self._result = ProbeResult(batch_size)

    @functools.cached_property
    def _mode(self) -> Dependence:
        """The mode is built on first use, in the rehearsal's process, to which the inspector may have been pickled."""
        return Dependence(self._batch_size, self._prime)

    def start(self, module: torch.nn.Module, context: Any) -> None:
        step = getattr(module, self._step_name)
        wrapper = functools.partial(self._run_step, module, step)
        # The step's signature decides which arguments it is given, so the wrapper must show the same.
        setattr(module, self._step_name, functools.update_wrapper(wrapper, step))

    def result(self) -> ProbeResult:
        mode = self._mode
        self._result.draws |= mode.has_drawn
        return replace(self._result, numbers=mode.numbers, factors=mode.factors, counts=mode.counts)

    def _run_step(self, module: Any, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        with no_torch_function():
            storages_before = _storages_by_name(module)
            inputs = [tensor for tensor in tensors_in(batch) if has_storage(tensor) and not tensor.is_sparse]
            self._mode.start(inputs, are_graphs=holds_graphs(batch))
            self._record_batch_form(batch, inputs)

        log_wrappers: dict[Any, Callable[..., None]] = {
            (module, "log"): self._log,
            (module, "log_dict"): self._log_dict,
        }
        state_before = _python_state(module, step)
        random_states_before = random_states()
        with patches(Effect.PROBED_STEP, log_wrappers), self._mode:
            output = step(batch, *args)
        # A first call may fill a cache.
        if self._result.calls > 0:
            self._result.changed_attributes.update(changed_names(state_before, _python_state(module, step)))
        self._result.draws |= random_states() != random_states_before
        self._result.calls += 1

        with no_torch_function():
            self._record_reads_of_gradients(module)
            self._record_state_changes(module, storages_before)
            self._record_writes_to_batch(inputs)
            self._record_output(output)
            self._record_token_counters(batch)
        return output

    # The batch.

    def _record_batch_form(self, batch: Any, inputs: list[torch.Tensor]) -> None:
        """Record whether the batch can be cut, and whether the prime marks only its samples."""
        prime = self._prime
        if prime is None:
            return
        form = form_of(batch, self._batch_size)
        with_samples = [tensor for tensor in inputs if self._mode.has_samples(tensor)]

        if form == "stacked" and holds_graphs(batch):
            return  # The tensors of graphs have rows for nodes and edges, which may be of any number.
        if form in ("listed", "samples"):
            # Each tensor belongs to one sample, unless it has a row for every sample.
            if any(tensor.shape[0] != self._batch_size for tensor in with_samples):
                self._result.is_ambiguous = True
            return
        if form is None or any(tensor.shape[0] % prime != 0 for tensor in with_samples):
            self._result.may_be_cut = False
        if any(tensor.numel() % prime**2 == 0 for tensor in with_samples):
            self._result.is_ambiguous = True

    def _record_writes_to_batch(self, inputs: list[torch.Tensor]) -> None:
        for tensor in inputs:
            _, writing_ops = self._ops_on(tensor.untyped_storage())
            if writing_ops:
                self._result.writes_batch = True

    def _record_token_counters(self, batch: Any) -> None:
        """Record each way of counting the batch's tokens that gives every count by which the step has divided."""
        divisors = self._mode.counts
        if not divisors:
            return
        for tokens in _ways_to_count(tensors_in(batch), self._mode.compared):
            is_counted = counted_tokens(batch, tokens)
            count = is_counted.sum().item()
            # A step may add a small number to its count, so as never to divide by zero.
            if all(abs(count - divisor) < 0.5 for divisor in divisors):
                self._result.token_counters[tokens] = count < is_counted.numel()

    # The module's tensors.

    def _record_state_changes(self, module: torch.nn.Module, storages_before: dict[str, Any]) -> None:
        """Record each tensor of the module that this call of the step has written in place or replaced."""
        checkpoint_names = module.state_dict(keep_vars=True).keys()
        for name, tensor in tensors_by_name(module).items():
            if name in storages_before:
                self._record_change_of(name, tensor, storages_before[name], is_saved=name in checkpoint_names)

    def _record_reads_of_gradients(self, module: torch.nn.Module) -> None:
        gradients = [weight.grad for weight in module.parameters() if weight.grad is not None]
        for gradient in filter(has_storage, gradients):
            if self._mode.uses.get(id(gradient.untyped_storage())):
                self._result.reads_gradients = True

    def _record_change_of(self, name: str, tensor: torch.Tensor, old_storage: Any, *, is_saved: bool) -> None:
        """Record the change of one tensor, if there was one. `is_saved` says that checkpoints hold the tensor."""
        reading_ops, writing_ops = self._ops_on(old_storage)
        storage = tensor.untyped_storage()
        if storage is old_storage and not writing_ops:
            return
        if writing_ops or is_saved:
            self._result.written.add(name)

        flow = self._mode.flow_of(tensor)
        is_running_total = flow.kind == "total" and flow.terms == SUM_TERMS and reading_ops == ["add"]
        if is_running_total:
            return  # Micro-batches add the same to it as the whole batch would.
        # A tensor that is only read as a Python number, as a queue's pointer is, may get a new value that was worked
        # out from the batch where no op shows it.
        is_batch_independent = flow.kind == "constant" and set(reading_ops) != {ITEM_OP}
        if reading_ops or (is_saved and not is_batch_independent):
            earlier = self._result.state_changes.get(name)
            calls = 1 if earlier is None else earlier.calls + 1
            line = self._mode.lines.get(storage, "")
            self._result.state_changes[name] = StateChange(line, is_batch_independent, calls)

    def _ops_on(self, storage: Any) -> tuple[list[str], list[str]]:
        """Return the names of the ops that have read a storage in this call of the step, and of those that wrote it."""
        uses = self._mode.uses[id(storage)]
        reading_ops = [op for op, writing_line in uses if not writing_line]
        writing_ops = [op for op, writing_line in uses if writing_line]
        return reading_ops, writing_ops

    # The values that the step logs and returns.

    def _log(self, log: Callable[..., None], name: str, value: Any, *args: Any, **options: Any) -> None:
        self._record_logged({name: value}, options.get("batch_size"))
        log(name, value, *args, **options)

    def _log_dict(self, log_dict: Callable[..., None], dictionary: Any, *args: Any, **options: Any) -> None:
        self._record_logged(dictionary, options.get("batch_size"))
        log_dict(dictionary, *args, **options)

    def _record_logged(self, values: Any, batch_size: Any) -> None:
        with no_torch_function():
            for name, value in values.items():
                self._record_value(("log", name), value)
                if batch_size is not None:
                    self._record_value(("log", name, "batch_size"), batch_size)

    def _record_output(self, output: Any) -> None:
        """Record what the step has returned. The loss of a training step is kept apart from the other values."""
        if self._step_name == STEPS["fit"]:
            loss, output = _split_off_loss(output)
            if isinstance(loss, torch.Tensor):
                self._result.loss = self._mode.flow_of(loss)
        for key, value in leaves_of(("output",), output, self._prime or self._batch_size):
            self._record_value(key, value)

    def _record_value(self, key: ValueKey, value: Any) -> None:
        step_value = self._describe(value)
        self._result.values.setdefault(key, []).append(step_value)

    def _describe(self, value: Any) -> StepValue:
        if isinstance(value, torch.Tensor) and has_storage(value) and value.layout is torch.strided:
            return self._describe_tensor(value)
        if isinstance(value, int | float | np.number) and not isinstance(value, bool):
            return self._describe_number(value)
        is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
        return StepValue(has_rows=is_sequence and self._has_rows(value))

    def _describe_tensor(self, tensor: torch.Tensor) -> StepValue:
        flow = self._mode.flow_of(tensor)
        if tensor.dim() > 0:
            return StepValue(frozenset({flow}), has_rows=self._has_rows(tensor))
        if flow == CONSTANT and not tensor.requires_grad:
            return self._describe_number(tensor.item())  # The step may have made the tensor from a Python number.
        return StepValue(frozenset({flow}))

    def _has_rows(self, sequence: Any) -> bool:
        return self._prime is not None and len(sequence) % self._prime == 0

    def _describe_number(self, value: Any) -> StepValue:
        """Describe a Python number by the tensors that it may come from.

        No op shows what the step does with a number after `item()`. So a number is taken to come from each number that
        was read and that it equals, perhaps as a percentage, or multiplied or divided by the batch size.
        """
        is_integer = isinstance(value, int | np.integer)
        flows: set[Flow] = set()
        for read_number, flow in self._mode.reads:
            for scale, power in self._likely_scales(read_number, is_integer=is_integer).items():
                if math.isclose(value, read_number * scale, rel_tol=1e-6):
                    flows.add(flow.times(power))
        if flows:
            return StepValue(frozenset(flows))
        return StepValue(number=float(value))

    def _likely_scales(self, read_number: float, *, is_integer: bool) -> dict[float, int]:
        """Return the factors that a step may apply to a number that it has read, each with its power of the batch size.

        `is_integer` says whether the product is an integer, which rules out a division.
        """
        if read_number == 0:
            # Zero is any multiple of itself, so the types must tell: only a division makes a float of an integer.
            was_divided = isinstance(read_number, int) and not is_integer
            return {1: -1 if was_divided else 0}
        size = self._batch_size
        if is_integer:
            return {1: 0, size: 1}
        return {1: 0, _PERCENT: 0, size: 1, 1 / size: -1, _PERCENT / size: -1}


def _python_state(root: torch.nn.Module, step: Any) -> Fingerprints:
    """Return the fingerprints of the variables of a step and of its modules. Metrics add up, and are left out."""
    state = shared_state_of([getattr(step, "__func__", step)], type(root))
    for name, module in root.named_modules():
        if package_name(module) != "torch" and not is_a(module, "Metric"):
            state.update((f"{name}.{key}".lstrip("."), value) for key, value in own_state_of(module).items())
    return state


def _split_off_loss(output: Any) -> tuple[Any, dict[Any, Any]]:
    """Return the loss in the output of a training step, and the output's other entries."""
    if not hasattr(output, "get"):
        return output, {}
    return output.get("loss"), {name: value for name, value in output.items() if name != "loss"}


def _storages_by_name(module: torch.nn.Module) -> dict[str, Any]:
    return {name: tensor.untyped_storage() for name, tensor in tensors_by_name(module).items() if has_storage(tensor)}


def _ways_to_count(tensors: list[torch.Tensor], padding_values: set[float]) -> Iterator[Tokens]:
    """Yield each way to count tokens: in any tensor, without any one padding value, from the first or second column."""
    for position, tensor in enumerate(tensors):
        if tensor.dim() == 0:
            continue
        first_columns = (0, 1) if tensor.dim() > 1 else (0,)
        for first_column in first_columns:
            for padding_value in sorted(padding_values):
                yield Tokens(position, padding_value, first_column)
