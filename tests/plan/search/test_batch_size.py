"""The search against trying every size, and the pieces that it is built from."""

from collections import UserDict, namedtuple
from dataclasses import dataclass, replace

import pytest
import torch

from lightning_memsize.inputs.cutting.forms import rebatch
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.plan.estimator import evaluate
from lightning_memsize.plan.search import batch_size as search
from lightning_memsize.plan.search.batch_size import largest_batch
from lightning_memsize.plan.workload import workload_of_job
from lightning_memsize.records.choice import BatchChoice, splits_of
from lightning_memsize.records.job import Job
from tests.plan.trainer.runs import Net, batch_of, budget_for


@pytest.mark.parametrize(("requested", "fitting"), [(4, 700), (512, 37), (16, 16), (64, 1)])
@pytest.mark.slow
def test_the_largest_size_is_found_and_traced_in_at_most_five_traces(requested, fitting, monkeypatch):
    traced = []
    monkeypatch.setattr(search, "evaluate", lambda job, _: traced.append(job.batch_size) or evaluate(job))
    workload = workload_of_job(Job(Net(), (batch_of(requested),), resolve_target("cpu"), budget_for(fitting)))
    found = largest_batch(workload)
    assert len(traced) <= 5 and found.fits
    assert evaluate(workload.at(found.batch_size)).estimate.peak_bytes == found.peak_bytes
    assert not evaluate(workload.at(found.batch_size + 1)).estimate.fits


@pytest.mark.slow
def test_memory_that_grows_with_the_square_of_the_batch():
    class Contrastive(Net):
        def loss(self, batch):
            embedded = self.net(batch[0]).flatten()
            return (embedded[:, None] * embedded).softmax(1).square().sum()

    workload = workload_of_job(Job(Contrastive(), (batch_of(2),), resolve_target("cpu"), 2**30))
    found = largest_batch(workload)
    assert found.fits and not evaluate(workload.at(found.batch_size + 1)).estimate.fits


def test_the_search_does_not_creep_where_fragmentation_falls():
    base = evaluate(Job(Net(), (batch_of(1),), resolve_target("cpu"), 6000))
    traced = []

    def estimate_at(size):
        traced.append(size)
        required_bytes = size * (150 if size < 39 else 110)
        sizes = {"peak_bytes": 100 * size, "phases": {"forward": 100 * size}, "required_bytes": required_bytes}
        fields = {**sizes, "overhead": {}, "timeline": (), "breakdown": {}, "fits": required_bytes <= 6000}
        return replace(base, estimate=replace(base.estimate, **fields))

    assert search.search(range(1, 10_000), estimate_at, 38, estimate_at(38), ["forward"]).size == 54
    assert len(traced) <= 5


def test_no_size_fits():
    assert largest_batch(workload_of_job(Job(Net(), (batch_of(8),), resolve_target("cpu"), 2048))) is None


def test_splits_are_divisors_unless_those_are_far_apart():
    assert splits_of(48) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 48]
    assert splits_of(37) == [1, 3, 4, 5, 6, 7, 9, 12, 18, 37]
    for size in range(1, 300):
        for smaller in splits_of(size):
            assert abs(BatchChoice(size, size).split_to(smaller).factor * smaller - size) <= smaller / 2


def test_rebatch_keeps_the_structure():
    @dataclass(frozen=True)
    class Fields:
        rows: torch.Tensor
        names: list

    pair = namedtuple("pair", "left right")
    batch = UserDict(a=Fields(torch.arange(2), ["x", "y"]), b=pair(torch.ones(2, 5), torch.ones(7)))
    new = rebatch(batch, 2, 3)
    assert isinstance(new, UserDict) and len(batch["a"].rows) == 2
    assert (new["a"].rows.tolist(), new["a"].names) == ([0, 1, 0], ["x", "y", "x"])
    assert (new["b"].left.shape, new["b"].right.shape) == ((3, 5), (7,))
    assert [len(part) for part in rebatch(batch_of(2), 2, 1)] == [1, 1]
    images, boxes = rebatch(([torch.ones(3, 9, 9)] * 6, [{"box": torch.ones(1, 4)}] * 6), 6, 2)
    assert (len(images), len(boxes)) == (2, 2)
