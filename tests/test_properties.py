"""What must hold for any input. tests/conftest.py seeds Hypothesis."""

import copy
import dataclasses
import functools
import json
import math
from collections import OrderedDict, UserDict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.data import BatchSampler

from lightning_memsize import GPU, Estimate
from lightning_memsize.inputs import batches
from lightning_memsize.inputs.arguments import count_devices, parse_precision
from lightning_memsize.inputs.cutting.forms import rebatch
from lightning_memsize.inputs.data.resizing import SplitBatches
from lightning_memsize.inputs.devices import check_device, resolve_target
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.isolation.shipping import copy_of
from lightning_memsize.memory.allocator.settings import parse_settings
from lightning_memsize.memory.parallel import distribute
from lightning_memsize.monitor.census import Census
from lightning_memsize.plan.estimator import Evaluation
from lightning_memsize.plan.search.batch_size import search
from lightning_memsize.plan.trainer.resume import Resume
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.figures import Fix, Layer, LiveTensor, Moment
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Failure
from lightning_memsize.records.savings import NO_SAVINGS
from lightning_memsize.records.trace import Alloc, Free
from lightning_memsize.rehearsal.rehearse import rehearse
from lightning_memsize.units import format_bytes, parse_budget
from tests.memory.parallel.scenarios import Layer as Block
from tests.memory.parallel.scenarios import Model
from tests.plan.trainer.runs import trainer_with

STRATEGIES = st.one_of(
    st.builds(DDPStrategy, gradient_as_bucket_view=st.booleans(), find_unused_parameters=st.booleans()),
    st.builds(
        FSDPStrategy,
        auto_wrap_policy=st.sampled_from([None, {Block}, {nn.Linear}]),
        activation_checkpointing_policy=st.sampled_from([None, {Block}]),
        sharding_strategy=st.sampled_from(["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"]),
        cpu_offload=st.booleans(),
        forward_prefetch=st.booleans(),
    ),
    st.just("fsdp2"),
    st.sampled_from([f"deepspeed_stage_{name}" for name in ("1", "2", "3", "2_offload", "3_offload")]),
)


@settings(max_examples=40)
@given(STRATEGIES, st.integers(2, 8), st.integers(1, 3), st.sampled_from(["fit", "validate"]), st.booleans())
@pytest.mark.slow
def test_a_strategy_frees_each_block_once_after_allocating_it_and_leaves_its_input(
    strategy, ranks, accumulate, stage, traced
):
    module = Model(shard={}) if strategy == "fsdp2" else Model()
    if strategy == "fsdp2":
        strategy = ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
    options = {"parallelism": parallelism_of(strategy, ranks), "accumulate_grad_batches": accumulate, "stage": stage}
    job = Job(module, (torch.ones(4, 64),) if traced else (), resolve_target("L4"), **options)
    single = rehearse(job)
    assert (single.failure is None) == traced

    def contents():
        blocks = [dataclasses.astuple(event.block) for event in single.events if isinstance(event, Alloc)]
        return list(map(id, single.events)), blocks, list(single.notes)

    before, alive = contents(), set()
    for event in distribute(single, job).events:
        if isinstance(event, Alloc):
            assert event.block not in alive
            alive.add(event.block)
        elif isinstance(event, Free):
            alive.remove(event.block)
    assert contents() == before


@given(st.integers(1, 200), st.integers(1, 12), st.integers(1, 8), st.booleans(), st.booleans())
def test_split_batches_keep_every_index_in_order_and_their_weights_add_up(samples, size, parts, in_step, drop_last):
    whole = BatchSampler(range(samples), size * parts, drop_last)
    split = SplitBatches(whole, size, parts, in_step=in_step)
    pieces = deque(split)
    assert len(split) == len(pieces) and all(0 < len(piece) <= size for piece in pieces)
    for batch in whole:
        indices, weights = [], []
        while len(indices) < len(batch):
            indices += pieces.popleft()
            weights.append(split.weights.popleft())
        assert indices == batch and len(weights) <= parts and math.isclose(sum(weights), parts)
    assert not pieces


@given(
    st.integers(1, 300),
    st.integers(0, 40_000),
    st.integers(0, 3),
    st.dictionaries(st.integers(1, 300), st.integers(0, 5000), max_size=40),
    st.sets(st.integers(1, 300), max_size=2),
)
def test_the_search_ends_on_a_size_that_fits_whose_successor_does_not(start, budget, curvature, bumps, failing):
    failing -= {start}

    def evaluate_at(size):
        needed = 100 * size + curvature * size**2 + bumps.get(size, 0)
        estimate = Estimate(
            needed, needed, needed, budget, needed <= budget, {"forward": needed}, {}, "traced", (), size
        )
        return Evaluation(estimate, Failure("untraceable") if size in failing else None, job=None)

    found = search(range(1, 301), evaluate_at, start, evaluate_at(start), ["forward"])
    successor = next((size for size in range((found.size or 0) + 1, 301) if size not in failing), None)
    assert found.size not in failing and (found.size is None or evaluate_at(found.size).estimate.fits)
    assert successor is None or not evaluate_at(successor).estimate.fits


@given(
    st.sampled_from([1, 2, 3, 4, 6, 12]), st.sampled_from([1, 2, 3, 4, 6, 12]), st.integers(1, 50), st.integers(0, 9)
)
def test_resuming_at_another_size_keeps_the_samples_that_are_left(old, new, steps, epochs):
    def counters(batches):
        return dict.fromkeys(("ready", "started", "processed", "completed"), batches)

    done = steps * 12 // old
    progress = {"current": counters(done), "total": counters(done + epochs * 720 // old), "is_last_batch": False}
    checkpoint = {"loops": {"fit_loop": {"epoch_loop.batch_progress": progress}}}
    resume = Resume(a_trainer(), checkpoint, BatchChoice(12, old, 12 // old), NO_SAVINGS)
    assert resume.continue_with(BatchChoice(12, new, 12 // new)) is None
    assert progress["current"] == counters(steps * 12 // new)
    assert progress["total"] == counters((steps * 12 + epochs * 720) // new)


a_trainer = functools.cache(trainer_with)
Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value


def nested(leaves):
    def containers(inner):
        lists, dicts = st.lists(inner, max_size=3), st.dictionaries(st.sampled_from("abc"), inner)
        return st.one_of(
            *(lists.map(kind) for kind in (list, tuple, deque)),
            *(dicts.map(kind) for kind in (dict, OrderedDict, UserDict)),
            *(inner.map(kind) for kind in (Record, Plain, lambda value: SimpleNamespace(value=value))),
            st.builds(Pair, inner, inner),
        )

    return st.recursive(leaves, containers, max_leaves=8).filter(lambda value: depth_of(value) <= 4)


def children(value):
    if isinstance(value, dict | UserDict):
        return list(value.values())
    if isinstance(value, list | tuple | deque):
        return list(value)
    return [value.value] if isinstance(value, Record | Plain | SimpleNamespace) else []


def depth_of(value):
    return (1 + isinstance(value, UserDict)) + max(map(depth_of, children(value)), default=-1)


def everything_in(value):
    return [value, *(item for child in children(value) for item in everything_in(child))]


def snapshot(value):
    return [
        item.tolist() if isinstance(item, np.ndarray) else (type(item), len(children(item)))
        for item in everything_in(value)
    ]


@given(nested(st.one_of(st.integers(), st.builds(np.zeros, st.integers(1, 3)))))
def test_a_copy_shares_no_mutable_state_and_changes_nothing(original):
    before = snapshot(original)
    duplicate = copy_of(original)
    assert snapshot(duplicate) == snapshot(original) == before
    mutable = {id(item) for item in everything_in(original) if not isinstance(item, int | tuple)}
    assert mutable.isdisjoint(map(id, everything_in(duplicate)))


ROWS = 5
TENSORS = st.integers(1, 4).map(lambda width: torch.arange(ROWS * width, dtype=torch.float32).view(ROWS, width).clone())


@given(nested(st.one_of(TENSORS, st.text(max_size=2), st.none())), st.sampled_from([0, 300]))
def test_everything_that_walks_a_batch_finds_the_same_tensors(inner, more):
    batch = [inner, [torch.ones(ROWS, 1) for _ in range(more)]]
    expected = [item for item in everything_in(batch) if isinstance(item, torch.Tensor)]
    mapped = []
    batches.map_arrays(batch, lambda tensor: mapped.append(tensor) or tensor)
    assert list(map(id, batches.tensors_in(batch))) == list(map(id, mapped)) == list(map(id, expected))
    assert batches.tensor_shapes(batch) == [tensor.shape for tensor in expected]
    assert batches.tensor_bytes(batch) == Census(torch.device("cpu")).add(batch) == sum(t.nbytes for t in expected)


@given(nested(TENSORS), st.integers(ROWS + 1, 20))
def test_a_batch_that_is_repeated_and_cut_back_is_the_same(batch, size):
    before = copy.deepcopy(batches.tensors_in(batch))
    larger = rebatch(batch, ROWS, size)
    assert [len(tensor) for tensor in batches.tensors_in(larger)] == [size] * len(before)
    for result in (rebatch(larger, size, ROWS), batch):
        assert [type(item) for item in everything_in(result)] == [type(item) for item in everything_in(batch)]
        assert all(map(torch.equal, batches.tensors_in(result), before))


def several(kind):
    return st.lists(st.from_type(kind), max_size=2).map(tuple)


@settings(max_examples=25)
@given(
    st.builds(
        Estimate,
        layers=several(Layer),
        largest_tensors=several(LiveTensor),
        timeline=several(Moment),
        advice=several(Fix),
    )
)
def test_an_estimate_survives_json(estimate):
    assert Estimate.from_dict(json.loads(json.dumps(estimate.to_dict()))) == estimate


WORDS = [
    "1",
    "0",
    "24",
    "1.5",
    ",",
    ".",
    "-",
    " ",
    "e9",
    "e999",
    "GiB",
    "gb",
    "%",
    ":",
    "[",
    "]",
    "cuda",
    "A100",
    "bf16",
]
WORDS += ["auto", "True", "max_split_size_mb", "roundup_power2_divisions", "per_process_memory_fraction", "²", "٣"]
TYPED = st.one_of(st.lists(st.sampled_from(WORDS), max_size=5).map("".join), st.text(max_size=6))


@settings(max_examples=400)
@given(st.one_of(TYPED, st.integers(), st.floats(), st.none(), st.booleans(), st.lists(st.integers(), max_size=2)))
def test_a_parser_accepts_or_names_the_argument(value):
    parsers = {
        "budget": parse_budget,
        "precision": parse_precision,
        "devices": count_devices,
        "device": check_device,
        "memory": lambda memory: GPU("card", memory=memory, capability="8.6"),
        "capability": lambda capability: GPU("card", memory="8GiB", capability=capability),
    }
    for name, parse in parsers.items():
        try:
            parse(value)
        except (TypeError, ValueError) as error:
            assert str(error).startswith(f"{name}=")
    assert parse_settings(str(value)).large_segment_bytes > 0


@given(st.integers(1, 1 << 50))
def test_a_printed_size_reads_back_to_three_digits(size_bytes):
    assert math.isclose(parse_budget(format_bytes(size_bytes)), size_bytes, rel_tol=0.005)
