"""What would save memory in a run, and the fewest changes that make it fit. Each figure is from a new estimate."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.plan.estimator import Evaluation, evaluate
from lightning_memsize.plan.search.batch_size import peaks_in, search
from lightning_memsize.plan.search.changes import Change, changes_for, compiling, smaller_batch, smaller_validation
from lightning_memsize.plan.search.limits import fewest_devices, smallest_gpu
from lightning_memsize.plan.search.structure import structure_of
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.choice import splits_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import NothingFits, TriedFix
from lightning_memsize.records.trace import MAIN_PHASES

# A change that saves less than this share is not worth a line.
_LEAST_SAVING = 0.005
# Once no change can be taken out of a set, this many other sets are tried that have fewer.
_MOST_SMALLER_SETS = 12
Changes = tuple[Change, ...]


class _Size(NamedTuple):
    """A batch size that can be lowered."""

    sizes: list[int]
    """Rising, and ending with the run's own."""
    change: Callable[[int], Change]
    phases: Collection[str]


def fixes_for(
    evaluation: Evaluation, workload: Workload, *, may_compile: bool = False
) -> tuple[tuple[TriedFix, ...], NothingFits | None]:
    """The fixes that save, the largest saving first, after a set that fits if none does alone.

    `workload` has the data for other batch sizes. Without `may_compile`, no fix is worth the time that following
    `torch.compile` takes.
    """
    if evaluation.cause is not None:
        return (), None
    adviser = _Adviser(evaluation, workload, may_compile)
    fixes = adviser.singles()
    if evaluation.estimate.fits or any(fix.estimate.fits for fix in fixes):
        return fixes, None
    if (together := adviser.fewest()) is None:
        return fixes, adviser.elsewhere()
    return (adviser.tried(together), *fixes), None


class _Adviser:
    def __init__(self, known: Evaluation, workload: Workload, may_compile: bool) -> None:
        self._job = job = known.job
        self._options = known.options if may_compile else replace(known.options, follows_compile="never")
        self._estimate, self._may_compile = known.estimate, may_compile
        self._workload = workload = replace(workload, job=replace(job, batch_size=known.estimate.batch_size))
        self._structure = structure = structure_of(job, known.options)
        self._known = known
        self._results: dict[frozenset[object], Evaluation] = {frozenset(): known}
        self._changes = changes_for(known, structure)
        self._sizes: dict[str, _Size] = {}
        # A batch norm refuses a single sample.
        least = 2 if structure.has_batch_norm and job.stage == "fit" else 1
        if len(sizes := _sizes_of(workload.main, known.estimate.batch_size, least)) > 1:
            phases = MAIN_PHASES[job.stage]
            self._sizes["batch"] = _Size(sizes, lambda size: smaller_batch(workload, structure, size), phases)
        if len(sizes := _sizes_of(workload.validation, None, 1)) > 1:
            self._sizes["validation_batch"] = _Size(
                sizes, lambda size: smaller_validation(workload, size), ["validation"]
            )

    def _with(self, changes: Changes) -> Job:
        return reduce(lambda job, change: change.apply(job), changes, self._job)

    def _evaluate(self, *changes: Change) -> Evaluation:
        key = frozenset(change.setting for change in changes)
        if key not in self._results:
            self._results[key] = evaluate(self._with(changes), self._options)
        return self._results[key]

    def _fits(self, changes: Changes) -> bool:
        result = self._evaluate(*changes)
        return result.cause is None and bool(result.estimate.fits)

    def tried(self, changes: Changes) -> TriedFix:
        return TriedFix(tuple(change.setting for change in changes), self._evaluate(*changes).estimate)

    def singles(self) -> tuple[TriedFix, ...]:
        estimate = self._estimate
        waits = {"fused_optimizer": "optimizer", "validation_batch": "validation"}
        changes = [each for each in self._changes if self._could_save(waits.get(each.setting.kind))]
        for kind, size in self._sizes.items():
            if self._could_save(waits.get(kind)):
                changes.append(
                    size.change(size.sizes[-2]) if estimate.fits else self._largest(size, (), size.sizes[-1])
                )
        changes += compiling(self._known, self._structure) if self._may_compile else ()
        fixes = [self.tried((change,)) for change in changes]
        most_bytes = estimate.required_bytes * (1 - _LEAST_SAVING)
        saving = [fix for fix in fixes if fix.estimate.method == "traced" and fix.estimate.required_bytes < most_bytes]
        return tuple(sorted(saving, key=lambda fix: fix.estimate.required_bytes))

    def _could_save(self, phase: str | None) -> bool:
        return phase is None or peaks_in(self._estimate, phase)

    def _largest(self, size: _Size, others: Changes, start: int) -> Change:
        """The largest size that fits beside the other changes, or else the smallest that was tried."""
        tried = []

        def evaluate_at(value: int) -> Evaluation:
            result = self._evaluate(*others, *[size.change(value)] * (value != size.sizes[-1]))
            tried.extend([value] * (result.cause is None))
            return result

        found = search(size.sizes, evaluate_at, start, evaluate_at(start), size.phases)
        return size.change(found.size or min(tried))

    def _pools(self) -> Iterator[list[Change]]:
        """First the changes that leave the results as they are, and then all. None of them does harm on its own."""
        most_bytes = self._estimate.required_bytes * (1 + _LEAST_SAVING)
        sizes = [size.change(size.sizes[0]) for size in self._sizes.values()]
        alone = {each: self._results.get(frozenset([each.setting])) for each in (*sizes, *self._changes)}
        pool = [
            each
            for each, one in alone.items()
            if not one or (not one.cause and one.estimate.required_bytes < most_bytes)
        ]
        yield (exact := [each for each in pool if each.is_exact])
        yield from [pool] * (pool != exact)

    def _all_of(self, pool: list[Change]) -> Changes:
        """Of each group the last, which is the most drastic."""
        return tuple({each.group or each: each for each in pool}.values())

    def fewest(self) -> Changes | None:
        pool = next((pool for pool in self._pools() if self._fits(self._all_of(pool))), None)
        if pool is None:
            return None
        best = self._all_of(pool)
        for change in sorted(best, key=lambda each: (each.is_exact, -self._required_with(each))):
            rest = tuple(each for each in best if each is not change)
            best = rest if self._is_open(rest) and self._fits(rest) else best
        best = self._improved(best, pool)
        for kind, size in self._sizes.items():
            if len(others := tuple(each for each in best if each.setting.kind != kind)) < len(best):
                best = (self._largest(size, others, size.sizes[0]), *others)
        return tuple(sorted(best, key=lambda each: [one.setting.kind for one in pool].index(each.setting.kind)))

    def _required_with(self, change: Change) -> int:
        return self._results.get(frozenset([change.setting]), self._known).estimate.required_bytes

    def _is_open(self, changes: Changes) -> bool:
        """Whether it is not known to fail, as it is if it has been tried with more."""
        key = {each.setting for each in changes}
        return not any(
            key <= tried and one.cause is None and not one.estimate.fits for tried, one in self._results.items()
        )

    def _improved(self, best: Changes, pool: list[Change]) -> Changes:
        """A set that fits with fewer changes, or with as many of which fewer are drastic, if there is one."""

        def rank(changes: Changes) -> tuple[int, int, int]:
            inexact = [pool.index(each) for each in changes if not each.is_exact]
            return len(changes), len(inexact), sum(inexact)

        sets = (each for count in range(2, len(best) + 1) for each in combinations(pool, count))
        better = [each for each in sets if rank(each) < rank(best) and len(self._all_of(list(each))) == len(each)]
        tries = 0
        for changes in sorted(better, key=lambda each: (rank(each), sum(map(self._required_with, each)))):
            if tries < _MOST_SMALLER_SETS and self._is_open(changes):
                tries += 1
                if self._fits(changes):
                    return changes
        return best

    def elsewhere(self) -> NothingFits:
        """Where the run fits as it is or, failing that, with the changes that leave its results as they are."""
        pools = [self._all_of(pool) for pool in self._pools()]
        traced = [each for each in self._results.values() if each.cause is None]
        found = NothingFits(self._estimate.device, min(each.estimate.required_bytes for each in traced))
        for changes in ((), pools[0]) if self._job.target.gpu else ():
            if (known := self._evaluate(*changes)).cause is None:
                known = replace(known, job=self._with(changes), options=self._options)
                gpu, devices = smallest_gpu(known), fewest_devices(known, self._structure)
                if gpu or (devices and devices.count):
                    return replace(found, settings=tuple(each.setting for each in changes), gpu=gpu, devices=devices)
        return found


def _sizes_of(batch_source: BatchSource | None, size: int | None, least: int) -> list[int]:
    if batch_source is None or batch_source.size is None or not batch_source.is_divisible:
        return []
    return [each for each in splits_of(size or batch_source.size) if each >= least]
