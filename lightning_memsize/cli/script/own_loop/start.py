"""Where a script's own loop is about to start: what it has built by then, and a fork for each rehearsal from there."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.lightning_script import FABRIC_WRAPPER
from lightning_memsize.cli.script.own_loop.batches import LoaderKey
from lightning_memsize.cli.script.ranks import Wrapper
from lightning_memsize.inputs.data.loader_profile import LoaderProfile, profile_of_batch
from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.isolation.child import ChildFailed
from lightning_memsize.isolation.forking import fork
from lightning_memsize.memory.trace_reading import peak_bytes_of
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.job import Job, ScriptLoop
from lightning_memsize.records.notes import Framework, Omission
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.options import AttemptOptions, AttemptResult, RehearsalOptions
from lightning_memsize.rehearsal.tracing.hollow import blocks_of

_WRAPPERS = (FABRIC_WRAPPER, "OptimizedModule")
_SMALLER = "A loader that the first steps do not use has no larger batches, and is taken to need less than training."
_TRIED = "A loader that the first steps do not use is taken to run the step's forward pass, without gradients."


@dataclass
class Findings:
    """What the script did in a fork."""

    outcome: Literal["trains", "not yet", "trainer"] = "not yet"
    """It "trains" from this point, or is "not yet" set up, or goes on to Lightning's Trainer."""
    training: list[LoaderKey] = field(default_factory=list)
    evaluated: list[LoaderKey] = field(default_factory=list)
    late: list[tuple[int | None, int | None]] = field(default_factory=list)
    """The batch size and the samples of each loader that it built only later."""
    accumulation: int = 1
    autocast: torch.dtype | None = None
    batch_size: int | None = None
    works_ahead: bool = False
    """It fetches batches before it needs them."""
    framework: Framework = "torch"


class ForkRequest(NamedTuple):
    job: Job
    attempt_options: AttemptOptions
    trial: LoaderKey | None = None
    """A loader whose batch is to go through the training step without gradients."""
    is_probe: bool = False
    """It is only to see what the script does, and nothing is placed on the device."""


class LoopStart:
    def __init__(
        self, objects: list[Any], profiles: dict[LoaderKey, LoaderProfile], trigger: LoaderKey | None, strategy: Any
    ) -> None:
        """`objects` are the script's modules and loaders, and `strategy` is its Fabric's."""
        self.profiles, self.trigger, self.strategy = profiles, trigger, strategy
        self.loaders = [each for each in objects if isinstance(each, DataLoader)]
        self.parts = _models_among([each for each in objects if isinstance(each, nn.Module)])
        self.is_on_the_gpu = any(map(has_weights_on_the_gpu, self.parts))
        self.parts = [part for part in self.parts if has_weights_on_the_gpu(part) or not self.is_on_the_gpu]
        self.root = self.parts[0] if len(self.parts) == 1 else nn.ModuleDict(_named(self.parts))
        self.findings = Findings()
        self.validation: list[LoaderKey] = []
        """The loaders of `Job.validation_batches`, before the late ones."""
        self.request: ForkRequest | None = None
        """What the latest fork is for."""

    @property
    def framework(self) -> Framework:
        return "fabric" if self.strategy else self.findings.framework

    @property
    def precision(self) -> str:
        """As Lightning would name what the script does."""
        if self.strategy:
            return str(self.strategy.precision.precision)
        names = {torch.bfloat16: "bf16", torch.float16: "16", torch.float64: "64"}
        if self.findings.autocast:
            return f"{names[self.findings.autocast]}-mixed"
        floats = (weight for weight in self.root.parameters() if weight.is_floating_point())
        largest = max(floats, key=lambda weight: 0 if nn.parameter.is_lazy(weight) else weight.numel(), default=None)
        return f"{'32' if largest is None else names.get(largest.dtype, '32')}-true"

    @property
    def precisions(self) -> tuple[str, ...]:
        if self.strategy and not is_a(self.strategy, "FSDPStrategy"):
            return ("32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true")
        return ("16-mixed", "bf16-mixed") if self.precision == "32-true" and not self.strategy else ()

    def probe(self, target: Target, parallelism: Parallelism) -> Findings:
        """Let the script go on in a fork, to see what its loaders are for."""
        job = Job(
            self.root, (), target, parallelism=parallelism, script_loop=ScriptLoop(self.framework, self.precisions)
        )
        self.findings = self._fork(ForkRequest(job, AttemptOptions(), is_probe=True))[1]
        datasets = {key[0] for key in self.findings.training}
        others = [key for key in self.profiles if key[0] not in datasets]
        self.validation = [key for key in dict.fromkeys([*self.findings.evaluated, *others]) if key in self.profiles]
        return self.findings

    def workload(self, target: Target, parallelism: Parallelism) -> Workload:
        found, main = self.findings, None
        if profiles := tuple(self.profiles[key] for key in found.training if key in self.profiles):
            main = BatchSource(profiles, list if len(profiles) > 1 else None, profiles[0].samples)
        # Only the size is known of a loader that the script has yet to build.
        late = [replace(profile_of_batch(None, size), samples=samples) for size, samples in found.late]
        others = (*(self.profiles[key] for key in self.validation), *late)
        validation = BatchSource(others) if others else None
        job = Job(
            self.root,
            main.batches() if main else (),
            target,
            validation_batches=validation.batches() if validation else (),
            sanity_batches=0,
            batch_size=main.size if main else found.batch_size,
            precision=self.precision,
            parallelism=parallelism,
            accumulate_grad_batches=found.accumulation,
            script_loop=ScriptLoop(self.framework, self.precisions),
        )
        return Workload(job, main, validation, options=RehearsalOptions(script=self))

    def attempt(self, job: Job, attempt_options: AttemptOptions) -> AttemptResult:
        first, found = self._fork(ForkRequest(job, attempt_options))
        if attempt_options.is_static or first.trace.failure or set(self.validation) <= set(found.evaluated):
            return first
        if (key := self._unreached(job, found)) is None:
            first.trace.note(_SMALLER)
            return first
        second = (
            None if found.works_ahead or not found.training else self._fork(ForkRequest(job, attempt_options, key))[0]
        )
        if second is None or second.trace.failure:
            dataset = next(loader.dataset for loader in self.loaders if id(loader.dataset) == key[0])
            first.trace.note(Omission("loader_unreached", type(dataset).__name__))
            return first
        worst = max(first, second, key=lambda each: peak_bytes_of(each.trace))
        for note in (*first.trace.notes, _TRIED):
            worst.trace.note(note)
        return worst

    def _unreached(self, job: Job, found: Findings) -> LoaderKey | None:
        """The largest loader that the rehearsal did not come to, unless training's batches are as large."""

        def size_bytes(key: LoaderKey, batch: Any) -> float:
            profile = self.profiles[key]
            return profile.input_bytes * (batch.size or 1) / (profile.size or 1)

        pairs = zip(self.validation, job.validation_batches, strict=False)
        sizes = {key: size_bytes(key, batch) for key, batch in pairs if key not in found.evaluated}
        keys = [key for key in self.findings.training if key in self.profiles]
        trained_bytes = size_bytes(keys[0], job.batches[0]) if keys else 0
        return max((key for key in sizes if sizes[key] > trained_bytes), key=sizes.__getitem__, default=None)

    def _fork(self, request: ForkRequest) -> tuple[AttemptResult, Findings]:
        """In the child this raises Forked, for whoever stopped the script to let it go on."""
        self.request = request
        with closing(fork()) as child:
            try:
                return child.receive()
            except ChildFailed as error:
                return AttemptResult(Trace(failure=error.failure)), Findings("trains")


def modules_and_loaders() -> list[Any]:
    """Return those that the script has built. A fork has frozen its parent's objects, which hides them from `gc`."""
    return [each for each in gc.get_objects() if issubclass(type(each), nn.Module | DataLoader)]


def has_weights_on_the_gpu(module: nn.Module) -> bool:
    return any(blocks_of(weight) for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _models_among(modules: list[nn.Module]) -> list[nn.Module]:
    """Those with weights that are no part of another, out of their wrappers."""
    modules = [each for each in modules if "training" in vars(each) and not _is_wrapper(each)]
    inner = {id(part) for module in modules for child in module.children() for part in _unwrapped(child)}
    return [each for each in modules if id(each) not in inner and next(each.parameters(), None) is not None]


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, Wrapper) or is_a(module, *_WRAPPERS)


def _unwrapped(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children() if _is_wrapper(module) else ():
        yield from _unwrapped(child)


def _named(parts: Iterable[nn.Module]) -> dict[str, nn.Module]:
    named: dict[str, nn.Module] = {}
    for part in parts:
        name = type(part).__name__
        named[f"{name}_{len(named) + 1}" if name in named else name] = part
    return named
