"""The batches that a script's loop gets in a fork: the worst of each loader, at the job's sizes."""

from fractions import Fraction
from typing import Any

from lightning_memsize.cli.script.own_loop.loaders import LoaderIterator, LoaderKey, scan_loader
from lightning_memsize.cli.script.own_loop.messages import Findings, ForkRequest, LateLoader
from lightning_memsize.cli.script.own_loop.start import LoopStart
from lightning_memsize.inputs.batches import map_arrays, stretched, tensors_in
from lightning_memsize.inputs.data.building import build_batch
from lightning_memsize.inputs.data.loader_profile import LoaderProfile
from lightning_memsize.records.batch_recipes import BatchRecipe
from lightning_memsize.records.schedule import EpochProfile
from lightning_memsize.rehearsal.hollowing import hollow_copy
from lightning_memsize.rehearsal.tracing.context import TraceContext


class WorstBatches:
    """Builds batches from the profiles of a script's loaders, in place of those that the loaders would yield.

    The job gives the sizes. One loader may have two: one where it is trained on, and one where it is evaluated. A
    loader that the script builds only in the fork is scanned at its first use, and added to the `findings`.
    """

    def __init__(self, start: LoopStart, request: ForkRequest, context: TraceContext, findings: Findings) -> None:
        self.is_scanning = False
        """A loader is being scanned, and must yield its real batches meanwhile."""
        self._start = start
        self._job = request.job
        self._is_dry_run = request.is_dry_run
        self._context = context
        self._findings = findings
        self._profiles: dict[LoaderKey, LoaderProfile | None] = dict(start.profiles)
        """The profile of each loader that has been scanned, or None for one that could not be read."""
        self._training_sizes = self._sizes_for_training()
        self._training_recipes = self._recipes_for_training()

        validation_sizes = [batch.size for batch in self._job.validation_batches]
        self._evaluation_sizes = dict(zip(start.validation_loaders, validation_sizes, strict=False))
        validation_recipes = [batch.recipe for batch in self._job.validation_batches]
        self._evaluation_recipes = dict(zip(start.validation_loaders, validation_recipes, strict=False))
        self._late_sizes = validation_sizes[len(start.validation_loaders) :]
        """The batch sizes for the loaders that the script has yet to build, in the order in which it uses them."""

    def _sizes_for_training(self) -> dict[LoaderKey, int | None]:
        """Return the batch size of each training loader. All are scaled as the job has scaled the first."""
        if not self._job.batches:
            return {}
        job_size = self._job.batches[0].size
        if not job_size:
            return {}
        keys = self._start.training_loaders
        profiles = self._start.profiles
        ratio = Fraction(job_size, profiles[keys[0]].size or job_size)
        return {key: profiles[key].size_at(ratio) for key in keys}

    def _recipes_for_training(self) -> dict[LoaderKey, BatchRecipe]:
        """Return the job's own recipe, if there is one training loader. It may be of the first batch, not the worst."""
        keys = self._start.training_loaders
        if self._job.batches and len(keys) == 1:
            return {keys[0]: self._job.batches[0].recipe}
        return {}

    def epoch_of(self, iterator: LoaderIterator) -> EpochProfile:
        """Return what a whole pass over this iterator's loader is like, at the job's batch size."""
        profile = self._profile_of(iterator)
        if profile is not None and profile.samples:
            size = self._training_sizes.get(iterator.key) or self._evaluation_sizes.get(iterator.key) or profile.size
            return profile.epoch(size)
        try:
            return EpochProfile(len(iterator.loader))
        except (TypeError, NotImplementedError):
            # The loader has no length.
            return EpochProfile()

    def next_batch(self, iterator: LoaderIterator, *, for_training: bool) -> Any:
        """Return a batch for this iterator. A loader that could not be scanned gives its real one."""
        if self._profile_of(iterator) is None:
            return iterator.next_real_batch()
        return self.build(iterator.key, for_training=for_training)

    def build(self, key: LoaderKey, *, for_training: bool) -> Any:
        """Build the batch of a loader that has a profile. What that allocates on the device counts as inputs."""
        ledger = self._context.ledger
        previous_category = ledger.category
        ledger.category = "inputs"
        recipe = self._recipe_of(key, for_training)
        script_moves_batches = self._job.target.gpu is not None and self._start.is_on_the_gpu
        if script_moves_batches:
            # The script gets containers of its own, which it may change.
            batch = stretched(map_arrays(build_batch(recipe)), self._job.stretch)
        else:
            batch = self._build_on_the_device(recipe)
        ledger.category = previous_category
        return batch

    def _recipe_of(self, key: LoaderKey, for_training: bool) -> BatchRecipe:
        recipes = self._training_recipes if for_training else self._evaluation_recipes
        if key in recipes:
            return recipes[key]
        profile = self._profiles[key]
        assert profile is not None
        sizes = self._training_sizes if for_training else self._evaluation_sizes
        return profile.worst(sizes.get(key) or profile.size)

    def _build_on_the_device(self, recipe: BatchRecipe) -> Any:
        """Return a hollow batch that counts on the job's device, for a script that moves nothing there itself.

        In the dry run the batch does not count, since the model has not been moved either.
        """
        context = self._context
        with context.uncounted():
            template = stretched(build_batch(recipe), self._job.stretch)
        with context.paused():
            batch = hollow_copy(template, context)
        if not self._is_dry_run:
            for tensor in tensors_in(batch):
                context.ledger.place(tensor)
        return batch

    def _profile_of(self, iterator: LoaderIterator) -> LoaderProfile | None:
        if iterator.key not in self._profiles:
            self._scan_late_loader(iterator)
        return self._profiles[iterator.key]

    def _scan_late_loader(self, iterator: LoaderIterator) -> None:
        self.is_scanning = True
        try:
            with self._context.uncounted():
                profile = scan_loader(iterator.loader)
        finally:
            self.is_scanning = False
        self._profiles[iterator.key] = profile
        if profile is None:
            return
        self._findings.late_loaders.append(LateLoader(profile.size, profile.samples))
        if self._late_sizes:
            self._evaluation_sizes[iterator.key] = self._late_sizes.pop(0)
