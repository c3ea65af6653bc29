import platform
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_memsize.calibration import MARGIN
from lightning_memsize.memory.analysis.footprint import measure
from lightning_memsize.records.target import GpuSpec, Target
from lightning_memsize.records.trace import CATEGORIES, SETUP, Alloc, Block, EmptyCache, Free, Phase, Step, Trace
from lightning_memsize.units import GIB, MIB

CPU = Target("cpu", "cpu", 64 * GIB, 32 * GIB)
CONTEXT = 512 * MIB


def card(room_mib=20_000, **options):
    """A named card that has this much room beside its context."""
    total = room_mib * MIB + CONTEXT
    return Target("cuda", "card", total, total, GpuSpec("card", total, (8, 6), 82), **{"live": False, **options})


def block(size_mib, category="activations", **options):
    return Block(int(size_mib * MIB), category, **options)


def in_turn(*blocks):
    return [event for item in blocks for event in (Alloc(item), Free(item))]


def training(seed, layers=40):
    """Two steps with the lifetimes of training and random sizes."""
    rng = random.Random(seed)
    sizes = [(int(2 ** rng.uniform(8, 25)), int(2 ** rng.uniform(12, 27))) for _ in range(layers)]
    events, gradients = [Phase(SETUP), *(Alloc(Block(weight, "parameters")) for weight, _ in sizes)], []
    for step in range(2):
        saved = [Block(size, "activations") for _, size in sizes]
        events += [Step(steady=step == 1), Phase("forward")]
        for item in saved:
            scratch = Block(item.size_bytes * 2, "workspace", fallback_bytes=(0,) * (rng.random() < 0.3))
            events += [Alloc(scratch), Alloc(item), Free(scratch)]
        events += [*map(Free, gradients), Phase("backward")]
        gradients = [Block(weight, "gradients") for weight, _ in sizes]
        for gradient, item in zip(reversed(gradients), reversed(saved), strict=True):
            events += [Alloc(gradient), Free(item)]
        events.append(Phase("optimizer"))
        events += [Alloc(Block(weight, "optimizer_state")) for weight, _ in sizes if step == 0]
        events += in_turn(*(Block(weight, "temporaries") for weight, _ in sizes))
    return Trace(events)


def test_cuda_counts_whole_blocks_and_cpu_plain_sizes():
    trace = Trace([Alloc(block(11, "parameters")), Alloc(Block(100, "inputs")), Alloc(Block(0, "buffers"))])
    on_card, on_cpu = measure(trace, card()), measure(trace, CPU)
    assert on_card.breakdown == dict.fromkeys(CATEGORIES, 0) | {"parameters": 12 * MIB, "inputs": 512}
    assert (on_card.peak_bytes, on_card.reserved_bytes) == (12 * MIB + 512, 14 * MIB)
    assert on_cpu.peak_bytes == on_cpu.reserved_bytes == 11 * MIB + 100


@pytest.mark.parametrize("target", [CPU, card(), card(live=True)])
def test_an_empty_trace(target):
    footprint = measure(Trace(), target)
    assert (footprint.peak_bytes, footprint.phases, footprint.timeline) == (0, {}, ())


def test_phases_include_their_starting_level_and_leave_out_setup():
    saved = block(30)
    events = [*in_turn(block(100)), Phase("forward"), Alloc(saved), Phase("backward"), Free(saved), Phase("forward")]
    footprint = measure(Trace([*events, Alloc(block(5))]), CPU)
    assert (footprint.peak_bytes, footprint.phases) == (100 * MIB, {"forward": 30 * MIB, "backward": 30 * MIB})


@pytest.mark.parametrize(("room_mib", "reserved_mib"), [(1000, 300), (250, 200), (150, 300)])
def test_reserved_follows_the_card_and_the_requirement_does_not(room_mib, reserved_mib):
    footprint = measure(Trace(in_turn(block(100), block(200))), card(room_mib))
    assert footprint.reserved_bytes == reserved_mib * MIB
    assert footprint.overhead == {"context": CONTEXT, "margin": pytest.approx(MARGIN * 200 * MIB, abs=1)}


def test_empty_cache_streams_and_settings_are_honoured():
    def reserved_mib(events, **options):
        return measure(Trace(events), card(**options)).reserved_bytes / MIB

    assert reserved_mib([*in_turn(block(100)), EmptyCache(), *in_turn(block(200))]) == 200
    assert reserved_mib(in_turn(block(100), block(100, stream=1))) == 200
    assert reserved_mib(in_turn(block(100), block(200)), allocator_config="expandable_segments:True") == 200
    assert "cudaMallocAsync" in measure(Trace(), card(allocator_config="backend:cudaMallocAsync")).notes[0]


def test_an_optional_workspace_is_taken_only_where_there_is_room():
    trace = Trace([Alloc(block(100)), *in_turn(block(400, "workspace", fallback_bytes=(0,)))])
    tight, roomy = measure(trace, card(200)), measure(trace, card(1000))
    assert (tight.peak_bytes, roomy.peak_bytes) == (100 * MIB, 500 * MIB)
    assert tight.required_bytes == roomy.required_bytes < 200 * MIB + CONTEXT
    assert measure(trace, card(1000, live=True)).required_bytes == 500 * MIB


def test_context_is_not_charged_on_a_live_card_and_nccl_only_across_ranks():
    trace = Trace([Alloc(block(100))])
    assert set(measure(trace, card(live=True)).overhead) == {"context", "margin"}
    assert set(measure(trace, card(), ranks=2).overhead) == {"context", "nccl", "margin"}
    assert set(measure(trace, CPU, ranks=2).overhead) == {"margin"}


def test_only_small_tensors_that_come_and_go_fragment_the_heap():
    lasting = [Alloc(block(10, "parameters")), *in_turn(block(64))]
    assert "fragmentation" not in measure(Trace(lasting), CPU).overhead
    assert measure(Trace(lasting + in_turn(block(10))), CPU).overhead["fragmentation"] > 5 * MIB


def test_mps_is_the_cpu_with_a_note():
    on_mps = measure(training(0), replace(CPU, kind="mps"))
    assert "MPS" in on_mps.notes[0]
    assert replace(on_mps, notes=()) == measure(training(0), CPU)


def test_peak_does_not_move_with_what_is_free():
    idle = card(live=True)
    busy, alone = measure(training(1), replace(idle, free_bytes=500 * MIB)), measure(training(1), idle)
    assert (busy.peak_bytes, busy.phases) == (alone.peak_bytes, alone.phases)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("target", [CPU, card(), card(300), card(allocator_config="expandable_segments:True")])
def test_the_figures_agree_with_each_other(target, seed):
    footprint = measure(training(seed), target, ranks=1 + seed % 2)
    assert tuple(footprint.breakdown) == CATEGORIES
    assert sum(footprint.breakdown.values()) == footprint.peak_bytes == max(footprint.phases.values())
    assert footprint.peak_bytes <= min(footprint.reserved_bytes, footprint.required_bytes)
    assert sum(footprint.overhead.values()) == footprint.required_bytes - footprint.peak_bytes
    assert all(size > 0 for size in footprint.overhead.values())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_a_run_said_to_fit_stays_within_the_card(seed):
    trace = training(seed)
    least_mib = (measure(trace, card()).required_bytes - CONTEXT) // MIB
    verdicts = set()
    for room_mib in range(int(least_mib * 0.9), int(least_mib * 1.3), least_mib // 30):
        target = card(room_mib)
        footprint = measure(trace, target)
        fits = footprint.required_bytes <= target.free_bytes
        verdicts.add(fits)
        assert not fits or footprint.reserved_bytes <= room_mib * MIB
    assert verdicts == {True, False}


def test_largest_tensors_are_those_alive_at_the_peak():
    alive = [Alloc(block(size, name=f"t{size}")) for size in range(1, 13)]
    footprint = measure(Trace([*in_turn(block(50, name="gone")), *alive]), CPU)
    assert [tensor.name for tensor in footprint.largest_tensors] == [f"t{size}" for size in range(12, 2, -1)]


@pytest.mark.parametrize("layers", [5, 2000])
def test_timeline_keeps_the_peak_and_ends_of_each_steady_phase(layers):
    trace = training(3, layers)
    level, steady, phase, truth = 0, False, None, {}
    for event in trace.events:
        if isinstance(event, Alloc | Free):
            level += event.block.size_bytes * (1 if isinstance(event, Alloc) else -1)
        phase = event.name if isinstance(event, Phase) else phase
        if isinstance(event, Step):
            steady = event.steady
        elif steady:
            truth.setdefault(phase, []).append(level)
    timeline = measure(trace, CPU).timeline
    assert len(timeline) <= 300
    assert list(dict.fromkeys(moment.phase for moment in timeline)) == ["forward", "backward", "optimizer"]
    for phase, levels in truth.items():
        drawn = [sum(moment.breakdown.values()) for moment in timeline if moment.phase == phase]
        assert (drawn[0], max(drawn), drawn[-1]) == (levels[0], max(levels), levels[-1])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads /proc, and the allowance is for glibc's heap")
@pytest.mark.slow
def test_required_covers_the_growth_of_a_real_process():
    command = [sys.executable, "-m", "tests.resident_memory", "mlp", "narrow-mlp"]
    output = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=True).stdout
    rows = [[int(figure) for figure in line.split()[1:]] for line in output.splitlines()[1:]]
    assert len(rows) == 2
    for peak, grown, required in rows:
        assert peak < grown <= required < 2 * grown
