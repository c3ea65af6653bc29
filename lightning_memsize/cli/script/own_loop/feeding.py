"""The batches that a script's loop gets in a fork: the worst of each loader, at the job's sizes."""

from fractions import Fraction
from functools import partial
from typing import Any

from lightning_memsize.cli.script.own_loop.batches import Key, Pass, supply_from
from lightning_memsize.cli.script.own_loop.start import Findings, Stop
from lightning_memsize.inputs.batches import map_arrays, stretched, tensors_in
from lightning_memsize.inputs.data.loader_profile import Supply
from lightning_memsize.records.job import Job
from lightning_memsize.records.schedule import Epoch
from lightning_memsize.rehearsal.hollowing import hollow_copy
from lightning_memsize.rehearsal.tracing.context import Context


class Feeder:
    def __init__(self, stop: Stop, job: Job, context: Context, found: Findings, *, places: bool) -> None:
        self.is_scanning = False
        """It is reading a loader itself, which must then yield its real batches."""
        self._places = places
        self._stop, self._job, self._context, self._found = stop, job, context, found
        self._supplies: dict[Key, Supply | None] = dict(stop.supplies)
        keys = [key for key in stop.findings.training if key in stop.supplies]
        main = job.batches[0] if job.batches else None
        self._sizes: dict[tuple[Key, bool], int | None] = {}
        """By a loader and whether it trains."""
        if main and main.size:
            ratio = Fraction(main.size, stop.supplies[keys[0]].size or main.size)
            self._sizes = {(key, True): stop.supplies[key].size_at(ratio) for key in keys}
        self._builds = {(keys[0], True): main.build} if main and len(keys) == 1 else {}
        """The job may be for the loader's first batch, and not its worst."""
        sizes = [batch.size for batch in job.validation_batches]
        self._sizes |= {(key, False): size for key, size in zip(stop.validation, sizes, strict=False)}
        self._late_sizes = sizes[len(stop.validation) :]

    def _supply(self, each: Pass) -> Supply | None:
        if each.key not in self._supplies:
            self.is_scanning = True
            try:
                with self._context.uncounted():
                    supply = self._supplies[each.key] = supply_from(each.loader)
            finally:
                self.is_scanning = False
            if supply:
                self._found.late.append((supply.size, supply.samples))
                self._sizes[each.key, False] = self._late_sizes.pop(0) if self._late_sizes else None
        return self._supplies[each.key]

    def epoch(self, each: Pass) -> Epoch:
        if (supply := self._supply(each)) and supply.samples:
            size = self._sizes.get((each.key, True)) or self._sizes.get((each.key, False))
            return supply.epoch(size or supply.size)
        try:
            return Epoch(len(each.loader))
        except (TypeError, NotImplementedError):
            return Epoch()

    def batch(self, each: Pass, *, trains: bool) -> Any:
        return self.built(each.key, trains=trains) if self._supply(each) else each.next_real()

    def built(self, key: Key, *, trains: bool) -> Any:
        context, supply = self._context, self._supplies[key]
        assert supply is not None
        category, context.ledger.category = context.ledger.category, "inputs"
        build = self._builds.get((key, trains)) or partial(supply.worst, self._sizes.get((key, trains)) or supply.size)
        if self._job.target.card and self._stop.is_on_the_card:
            batch = stretched(map_arrays(build()), self._job.stretch)
        else:
            with context.uncounted():
                template = stretched(build(), self._job.stretch)
            with context.paused():
                batch = hollow_copy(template, context)
            for tensor in tensors_in(batch) if self._places else ():
                context.ledger.place(tensor)
        context.ledger.category = category
        return batch
