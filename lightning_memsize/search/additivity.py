"""Do the pieces of a training batch add up to the whole? Two more rehearsals tell, by following the samples."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lightning_memsize._compat.classes import overrides
from lightning_memsize._compat.torch_tensors import has_storage, is_batch_norm, no_torch_function
from lightning_memsize.batches import tensors_in
from lightning_memsize.data.workload import Workload
from lightning_memsize.pieces import count_tokens, state_of
from lightning_memsize.process.code import code_reached
from lightning_memsize.records.additivity import Additivity, Doubt, Tokens
from lightning_memsize.records.job import Job
from lightning_memsize.rehearsal import rehearse
from lightning_memsize.tracing.dependence import CONSTANT, Dependence, Flow, Term
from lightning_memsize.tracing.source_lines import definition_line

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71)
# The sizes to try, in multiples of a prime. Some steps need an even batch.
_MULTIPLES = (1, 4, 8)
_FOR_EACH_PIECE = ("training_step", "on_before_backward", "on_after_backward")
# A resized loader has these run for each piece too.
_FOR_EACH_BATCH = ("on_train_batch_start", "on_train_batch_end")
_READS_A_NUMBER = "_local_scalar_dense"


@dataclass
class _Probe:
    """What one rehearsal on real samples has shown of the module's batch hooks."""

    loss: Flow = CONSTANT
    leads: bool = True
    is_ambiguous: bool = False
    counters: dict[Tokens, bool] = field(default_factory=dict)
    """Those that give every count of the step, each with whether it left anything out."""
    changes: dict[tuple[str, str], tuple[str, bool]] = field(default_factory=dict)
    """By hook and tensor: the line, and whether it is a change that the batch has no part in."""
    times: Counter[Any] = field(default_factory=Counter)
    numbers: set[int] = field(default_factory=set)
    factors: set[float] = field(default_factory=set)
    counts: set[float] = field(default_factory=set)
    """These three are as `Dependence` has them."""


def _probe(workload: Workload, size: int, prime: int | None) -> _Probe | None:
    """Rehearse a batch of this size. None if that fails."""
    assert workload.main is not None
    prober = _Prober(size, prime)
    batches = workload.main.batches(size, first=True)
    job = replace(workload.at(size, 1), batches=batches, validation_batches=(), cut=None, looks_ahead=False)
    trace = rehearse(replace(job.edited(prober.watch), observe=prober.result))
    return None if trace.failure else trace.observed


class _Prober:
    """Runs each of the module's batch hooks under a Dependence, in the rehearsal's process."""

    def __init__(self, size: int, prime: int | None) -> None:
        self._size = size
        self._prime = prime
        self._found = _Probe()

    @functools.cached_property
    def mode(self) -> Dependence:
        return Dependence(self._size, self._prime)

    def result(self) -> _Probe:
        return replace(self._found, numbers=self.mode.numbers, factors=self.mode.factors, counts=self.mode.counts)

    def watch(self, module: torch.nn.Module) -> None:
        for name in (*_FOR_EACH_PIECE, *_FOR_EACH_BATCH):
            if overrides(module, name):
                hook = getattr(module, name)
                setattr(module, name, functools.wraps(hook)(functools.partial(self._run, module, name, hook)))

    def _run(self, module: torch.nn.Module, name: str, hook: Callable[..., Any], *args: Any) -> Any:
        batch = args[0] if name == "training_step" else args
        with no_torch_function():
            before = _storages(module)
            self.mode.start([each for each in tensors_in(batch) if has_storage(each) and not each.is_sparse])
        with self.mode:
            output = hook(*args)
        self._found.times[name] += 1
        with no_torch_function():
            self._compare(module, name, before)
            if name == "training_step":
                self._read_step(batch, output.get("loss") if hasattr(output, "get") else output)
        return output

    def _compare(self, module: torch.nn.Module, hook: str, before: dict[str, Any]) -> None:
        """Note each tensor whose change matters: the step reads it, or checkpoints hold it."""
        stored = module.state_dict(keep_vars=True).keys()
        for name, tensor in state_of(module).items():
            if name not in before:
                continue
            uses, storage = self.mode.uses[id(before[name])], tensor.untyped_storage()
            reads, writes = ([op for op, line in uses if bool(line) == wrote] for wrote in (False, True))
            flow = self.mode.flow_of(tensor)
            adds_up = flow.kind == "total" and flow.terms == {Term(1)} and reads == ["add"]
            if (storage is before[name] and not writes) or adds_up:
                continue
            is_steady = flow.kind == "constant" and set(reads) != {_READS_A_NUMBER}
            if reads or (name in stored and not is_steady):
                self._found.changes[hook, name] = self.mode.lines.get(storage, ""), is_steady
                self._found.times[hook, name] += 1

    def _read_step(self, batch: Any, loss: Any) -> None:
        tensors = tensors_in(batch)
        if isinstance(loss, torch.Tensor):
            self._found.loss = self.mode.flow_of(loss)
        if prime := self._prime:
            sized = [tensor for tensor in tensors if self.mode.has_samples(tensor)]
            self._found.leads = all(tensor.shape[0] % prime == 0 for tensor in sized)
            self._found.is_ambiguous = any(tensor.numel() % prime**2 == 0 for tensor in sized)
        for tokens in _counters(tensors, self.mode.compared) if self.mode.counts else ():
            count = count_tokens(batch, tokens).item()
            if all(abs(count - each) < 0.5 for each in self.mode.counts):
                tensor = tensors[tokens.position]
                self._found.counters[tokens] = count < (tensor[:, 1:] if tokens.start else tensor).numel()


def _storages(module: torch.nn.Module) -> dict[str, Any]:
    return {name: tensor.untyped_storage() for name, tensor in state_of(module).items() if has_storage(tensor)}


def _counters(tensors: list[torch.Tensor], ignored: set[float]) -> Iterator[Tokens]:
    for position, tensor in enumerate(tensors):
        for start in range(min(tensor.dim(), 2)):
            yield from (Tokens(position, value, start) for value in sorted(ignored))


def additivity_of(workload: Workload) -> Additivity:
    job = workload.job
    known = Additivity(doubts=tuple(_batch_norm(job)), unless_cut=tuple(_counts_of_batches(job)))
    unchecked = replace(known, doubts=(*known.doubts, Doubt("unchecked")))
    if not (workload.main and workload.batch_size):
        return unchecked
    plain = _probe(workload, workload.batch_size, None)
    if plain is None:
        return unchecked
    primes = (prime for prime in _PRIMES if all(number % prime for number in plain.numbers if number))
    # Loaders of different sizes keep their proportions, and each must get a multiple of the prime.
    unit = workload.batch_size // math.gcd(*(supply.size or 0 for supply in workload.main.supplies))
    probes = (_probe(workload, prime * times * unit, prime) for prime, times in zip(primes, _MULTIPLES, strict=False))
    probe = next((probe for probe in probes if probe and not probe.is_ambiguous), None)
    if probe is None:
        return unchecked
    return _with_state(_with_loss(replace(known, leads=probe.leads), plain, probe, job), probe, job)


def _with_loss(known: Additivity, plain: _Probe, probe: _Probe, job: Job) -> Additivity:
    loss: Flow = probe.loss
    step = definition_line(job.module.training_step)
    per_token = next((term.per_token for term in loss.terms if term.per_token is not None), None)
    if loss.kind in ("mixed", "part"):
        doubt = loss.doubt or Doubt("selection", step)
    elif loss.terms == {Term()}:
        if not plain.counts or probe.counts:
            return known
        doubt = Doubt("tokens", step)  # Only the larger batch held any padding.
    elif loss.terms == {Term(1)}:
        if plain.factors == probe.factors:
            return replace(known, is_sum=True)
        doubt = Doubt("tokens", step)
    elif per_token is not None:
        doubt = Doubt("tokens", per_token or step)
        both = (each for each in probe.counters if each in plain.counters)
        tokens = next((each for each in both if probe.counters[each] or plain.counters[each]), None)
        if tokens and all(term.power == 1 and term.per_token is not None for term in loss.terms):
            return replace(known, tokens=tokens, unless_cut=(*known.unless_cut, doubt))
    else:
        doubt = Doubt("not_mean", step)
    return replace(known, doubts=(*known.doubts, doubt))


def _with_state(known: Additivity, probe: _Probe, job: Job) -> Additivity:
    kept, doubts, unless_cut = set(), list(known.doubts), list(known.unless_cut)
    stays_whole = job.parallelism.keeps_weights_whole
    for (hook, name), (line, is_steady) in probe.changes.items():
        # Putting back a change that only some calls make could lose it.
        can_keep = is_steady and stays_whole and probe.times[hook, name] == probe.times[hook]
        if can_keep and hook in _FOR_EACH_PIECE:
            kept.add(name)
        (unless_cut if can_keep or hook in _FOR_EACH_BATCH else doubts).append(Doubt("state", line, name))
    return replace(known, kept=frozenset(kept), doubts=tuple(doubts), unless_cut=tuple(unless_cut))


def _batch_norm(job: Job) -> list[Doubt]:
    return [Doubt("batch_norm")] * any(is_batch_norm(part) and part.training for part in job.module.modules())


def _counts_of_batches(job: Job) -> Iterator[Doubt]:
    """Where the user's code asks how many batches there are."""
    owners = (job.module, *((job.loop.datamodule, *job.loop.callbacks) if job.loop else ()))
    for code in code_reached(*map(type, owners)):
        if "num_training_batches" in code.co_names or {"len", "train_dataloader"} <= set(code.co_names):
            yield Doubt("counts", f"{code.co_filename}:{code.co_firstlineno}", code.co_name)
