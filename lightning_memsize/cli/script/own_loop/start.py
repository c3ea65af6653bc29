"""Where a script's own loop is about to start: what it has built by then, and a fork for each rehearsal from there."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize._compat.classes import is_a
from lightning_memsize.cli.script.own_loop.loaders import LoaderKey
from lightning_memsize.cli.script.own_loop.messages import Findings, ForkRequest
from lightning_memsize.cli.script.own_loop.models import has_weights_on_the_gpu, models_among, root_of
from lightning_memsize.inputs.data.loader_profile import LoaderProfile, profile_of_batch
from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.isolation.child import ChildFailed
from lightning_memsize.isolation.forking import fork
from lightning_memsize.memory.trace_reading import peak_bytes_of
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.job import Job, ScriptLoop
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.options import AttemptOptions, AttemptResult, RehearsalOptions

_UNREACHED_IS_SMALLER = (
    "A loader that the first steps do not use has no larger batches, and is taken to need less than training."
)
_UNREACHED_WAS_TRIED = (
    "A loader that the first steps do not use is taken to run the step's forward pass, without gradients."
)
# The first part of Lightning's name for a precision. For any other dtype it is "32".
_PRECISION_PREFIXES = {torch.bfloat16: "bf16", torch.float16: "16", torch.float64: "64"}


class LoopStart:
    """A script that is paused where its training loop may begin, with the models and loaders that it has by then.

    It takes the place of a Trainer for the planner, and is used in three steps. `dry_run` lets the script go on once,
    to learn whether it trains from here, which loaders it trains on and in what precision. `workload` describes that as
    a Job. The planner then calls `attempt` for each rehearsal of that job or of a changed one, through the protocol
    `PausedScript`. The script goes on only in forks, so each of them finds it as it was at the pause.

    In a fork, `dry_run` and `attempt` do not return. They raise `Forked`, which `LoopFinder.check` catches, and the
    fork then reads its task from `request`.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        loaders: list[DataLoader],
        profiles: dict[LoaderKey, LoaderProfile],
        fetched_loader: LoaderKey | None,
        fabric_strategy: Any,
    ) -> None:
        """`modules` and `loaders` are all that the script has built, and `profiles` are of the readable loaders."""
        self.profiles = profiles
        self.fetched_loader = fetched_loader
        """The loader that the script is fetching from, or None if it was paused at a module's call or at backward."""
        self.fabric_strategy = fabric_strategy
        """The strategy of the script's Fabric, or None if it has none."""
        self.models = models_among(modules)
        self.is_on_the_gpu = any(map(has_weights_on_the_gpu, self.models))
        """The script has moved its models to the GPU itself."""
        self.root = root_of(self.models)
        """The module of the Job, which holds all of the `models`."""
        self.findings = Findings()
        """What the script did in the dry run."""
        self.validation_loaders: list[LoaderKey] = []
        """The loader of each of `Job.validation_batches`. The batches of `findings.late_loaders` follow theirs."""
        self.request: ForkRequest | None = None
        """What the latest fork is for."""
        self._loaders = loaders

    @property
    def has_fabric(self) -> bool:
        """Whether the script has built a Fabric, which then decides the strategy and the precision."""
        return self.fabric_strategy is not None

    @property
    def training_loaders(self) -> list[LoaderKey]:
        """The loaders that the dry run has trained on, as far as they have a profile. They make up `Job.batches`."""
        return [key for key in self.findings.training_loaders if key in self.profiles]

    @property
    def precision(self) -> str:
        """The precision that the script trains in, as Lightning would name it."""
        if self.has_fabric:
            return str(self.fabric_strategy.precision.precision)
        if self.findings.autocast_dtype is not None:
            return f"{_PRECISION_PREFIXES[self.findings.autocast_dtype]}-mixed"
        prefix = _PRECISION_PREFIXES.get(_dtype_of_largest_weight(self.root), "32")
        return f"{prefix}-true"

    @property
    def possible_precisions(self) -> tuple[str, ...]:
        """The precisions that a rehearsal can switch the loop to."""
        if self.has_fabric:
            if is_a(self.fabric_strategy, "FSDPStrategy"):
                return ()
            return ("32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true")
        # Without Fabric, all that can be done is to put autocast around the models.
        if self.precision == "32-true":
            return ("16-mixed", "bf16-mixed")
        return ()

    def _script_loop(self) -> ScriptLoop:
        framework = "fabric" if self.has_fabric else self.findings.framework
        return ScriptLoop(framework, self.possible_precisions)

    def dry_run(self, target: Target, parallelism: Parallelism) -> Findings:
        """Let the script go on in a fork, to see whether it trains from here and what its loaders are for."""
        job = Job(self.root, (), target, parallelism=parallelism, script_loop=self._script_loop())
        _, self.findings = self._run_in_fork(ForkRequest(job, AttemptOptions(), is_dry_run=True))

        # A loader that the dry run did not come to is taken to be for validation too, unless it has the training data.
        training_datasets = {key.dataset_id for key in self.findings.training_loaders}
        other_loaders = [key for key in self.profiles if key.dataset_id not in training_datasets]
        candidates = dict.fromkeys([*self.findings.evaluated_loaders, *other_loaders])
        self.validation_loaders = [key for key in candidates if key in self.profiles]
        return self.findings

    def workload(self, target: Target, parallelism: Parallelism) -> Workload:
        """Return the run that the dry run has seen, as a workload whose rehearsals come back to `attempt`."""
        training = self._training_source()
        validation = self._validation_source()
        job = Job(
            self.root,
            training.batches() if training else (),
            target,
            validation_batches=validation.batches() if validation else (),
            sanity_batches=0,
            batch_size=training.size if training else self.findings.batch_size,
            precision=self.precision,
            parallelism=parallelism,
            accumulate_grad_batches=self.findings.accumulation,
            script_loop=self._script_loop(),
        )
        return Workload(job, training, validation, options=RehearsalOptions(script=self))

    def _training_source(self) -> BatchSource | None:
        profiles = tuple(self.profiles[key] for key in self.training_loaders)
        if not profiles:
            return None
        # With several loaders, each step takes a batch from every one of them.
        structure = list if len(profiles) > 1 else None
        largest_batch_size = profiles[0].samples
        return BatchSource(profiles, structure, largest_batch_size)

    def _validation_source(self) -> BatchSource | None:
        profiles = [self.profiles[key] for key in self.validation_loaders]
        for loader in self.findings.late_loaders:
            # Only the size is known of a loader that the script has yet to build.
            profiles.append(replace(profile_of_batch(None, loader.batch_size), samples=loader.samples))
        if not profiles:
            return None
        return BatchSource(tuple(profiles))

    def attempt(self, job: Job, attempt_options: AttemptOptions) -> AttemptResult:
        """Rehearse the loop under this job, in one fork or two.

        A script may use a loader only after many steps, where no rehearsal gets. If such a loader's batches are larger
        than training's, a second fork puts one through the step without gradients, and the higher peak counts.
        """
        result, findings = self._run_in_fork(ForkRequest(job, attempt_options))
        has_reached_all = set(self.validation_loaders) <= set(findings.evaluated_loaders)
        if attempt_options.is_static or result.trace.failure or has_reached_all:
            return result

        key = self._largest_unreached_loader(job, findings)
        if key is None:
            result.trace.note(_UNREACHED_IS_SMALLER)
            return result

        # The batch is handed over in place of a training batch, so the loop must use each batch as it fetches it.
        if findings.training_loaders and not findings.prefetches:
            second_result, _ = self._run_in_fork(ForkRequest(job, attempt_options, unreached_loader=key))
            if not second_result.trace.failure:
                return _with_higher_peak(result, second_result)

        dataset = next(loader.dataset for loader in self._loaders if id(loader.dataset) == key.dataset_id)
        result.trace.note(Omission("loader_unreached", type(dataset).__name__))
        return result

    def _largest_unreached_loader(self, job: Job, findings: Findings) -> LoaderKey | None:
        """Return the loader with the largest batches that a fork did not come to, unless training's are as large."""
        largest_key = None
        largest_bytes = 0.0
        if training_loaders := self.training_loaders:
            largest_bytes = self._batch_bytes(training_loaders[0], job.batches[0].size)
        for key, batch in zip(self.validation_loaders, job.validation_batches, strict=False):
            if key in findings.evaluated_loaders:
                continue
            batch_bytes = self._batch_bytes(key, batch.size)
            if batch_bytes > largest_bytes:
                largest_key = key
                largest_bytes = batch_bytes
        return largest_key

    def _batch_bytes(self, key: LoaderKey, batch_size: int | None) -> float:
        """Return the size of a loader's worst batch, scaled to this batch size."""
        profile = self.profiles[key]
        return profile.input_bytes * (batch_size or 1) / (profile.size or 1)

    def _run_in_fork(self, request: ForkRequest) -> tuple[AttemptResult, Findings]:
        """Return the answer of a fork that goes on with the script. In the fork itself, raise Forked."""
        self.request = request
        with closing(fork()) as child:
            try:
                return child.receive()
            except ChildFailed as error:
                # A dry run that fails is taken to have trained, so that the loop is planned and the failure reported.
                return AttemptResult(Trace(failure=error.failure)), Findings(outcome="trains")


def _dtype_of_largest_weight(root: nn.Module) -> torch.dtype:
    """Return the dtype of the largest floating-point weight, or float32 if there is none."""

    def element_count(weight: nn.Parameter) -> int:
        return 0 if nn.parameter.is_lazy(weight) else weight.numel()

    weights = [weight for weight in root.parameters() if weight.is_floating_point()]
    if not weights:
        return torch.float32
    return max(weights, key=element_count).dtype


def _with_higher_peak(plain: AttemptResult, with_unreached_loader: AttemptResult) -> AttemptResult:
    """Return the one of the two results that has the higher peak, with the notes of the plain one."""
    higher = max(plain, with_unreached_loader, key=lambda result: peak_bytes_of(result.trace))
    for note in (*plain.trace.notes, _UNREACHED_WAS_TRIED):
        higher.trace.note(note)
    return higher
