"""The batches that a script's loop gets in a fork: the worst of each loader, at the job's sizes."""

from fractions import Fraction
from typing import Any

from lightning_memsize.cli.script.own_loop.batches import LoaderIterator, LoaderKey, profile_from
from lightning_memsize.cli.script.own_loop.start import Findings, LoopStart
from lightning_memsize.inputs.batches import map_arrays, stretched, tensors_in
from lightning_memsize.inputs.data.building import build_batch
from lightning_memsize.inputs.data.loader_profile import LoaderProfile
from lightning_memsize.records.job import Job
from lightning_memsize.records.schedule import EpochProfile
from lightning_memsize.rehearsal.hollowing import hollow_copy
from lightning_memsize.rehearsal.tracing.context import TraceContext


class Feeder:
    def __init__(self, stop: LoopStart, job: Job, context: TraceContext, found: Findings, *, places: bool) -> None:
        self.is_scanning = False
        """It is reading a loader itself, which must then yield its real batches."""
        self._places = places
        self._stop, self._job, self._context, self._found = stop, job, context, found
        self._profiles: dict[LoaderKey, LoaderProfile | None] = dict(stop.profiles)
        keys = [key for key in stop.findings.training if key in stop.profiles]
        main = job.batches[0] if job.batches else None
        self._sizes: dict[tuple[LoaderKey, bool], int | None] = {}
        """By a loader and whether it trains."""
        if main and main.size:
            ratio = Fraction(main.size, stop.profiles[keys[0]].size or main.size)
            self._sizes = {(key, True): stop.profiles[key].size_at(ratio) for key in keys}
        self._recipes = {(keys[0], True): main.recipe} if main and len(keys) == 1 else {}
        """The job may be for the loader's first batch, and not its worst."""
        sizes = [batch.size for batch in job.validation_batches]
        self._sizes |= {(key, False): size for key, size in zip(stop.validation, sizes, strict=False)}
        self._late_sizes = sizes[len(stop.validation) :]

    def _profile(self, each: LoaderIterator) -> LoaderProfile | None:
        if each.key not in self._profiles:
            self.is_scanning = True
            try:
                with self._context.uncounted():
                    profile = self._profiles[each.key] = profile_from(each.loader)
            finally:
                self.is_scanning = False
            if profile:
                self._found.late.append((profile.size, profile.samples))
                self._sizes[each.key, False] = self._late_sizes.pop(0) if self._late_sizes else None
        return self._profiles[each.key]

    def epoch(self, each: LoaderIterator) -> EpochProfile:
        if (profile := self._profile(each)) and profile.samples:
            size = self._sizes.get((each.key, True)) or self._sizes.get((each.key, False))
            return profile.epoch(size or profile.size)
        try:
            return EpochProfile(len(each.loader))
        except (TypeError, NotImplementedError):
            return EpochProfile()

    def batch(self, each: LoaderIterator, *, trains: bool) -> Any:
        return self.built(each.key, trains=trains) if self._profile(each) else each.next_real()

    def built(self, key: LoaderKey, *, trains: bool) -> Any:
        context, profile = self._context, self._profiles[key]
        assert profile is not None
        category, context.ledger.category = context.ledger.category, "inputs"
        size = self._sizes.get((key, trains)) or profile.size
        recipe = self._recipes.get((key, trains)) or profile.worst(size)
        if self._job.target.gpu and self._stop.is_on_the_gpu:
            batch = stretched(map_arrays(build_batch(recipe)), self._job.stretch)
        else:
            with context.uncounted():
                template = stretched(build_batch(recipe), self._job.stretch)
            with context.paused():
                batch = hollow_copy(template, context)
            for tensor in tensors_in(batch) if self._places else ():
                context.ledger.place(tensor)
        context.ledger.category = category
        return batch
