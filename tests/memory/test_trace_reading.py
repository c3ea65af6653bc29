"""Steps, peaks and lasting effects of small hand-made traces, against figures worked by hand."""

import pytest

from lightning_memsize.memory.trace_reading import (
    TRAINING,
    LiveBytes,
    lasting_blocks,
    net_effect,
    peak_bytes_of,
    peaks_by_section,
    spans_of,
)
from lightning_memsize.records.trace import SETUP, Alloc, Block, Enter, Free, Phase, Retire, Section, Step, Trace


def block(size_bytes, category="activations"):
    return Block(size_bytes, category)


def briefly(size_bytes, category="activations"):
    temporary = block(size_bytes, category)
    return [Alloc(temporary), Free(temporary)]


def typed(events):
    """Pair each event with its type, because an Alloc and a Free of one block are equal as tuples."""
    return [(type(event), event) for event in events]


def level_and_peak(events):
    live = LiveBytes()
    live.add(events)
    return live.level_bytes, live.peak_bytes


def test_spans_start_at_each_step_and_section():
    first = Step(steady=False)
    second = Step(steady=True, syncs=True)
    validation = Step(steady=True)
    events = [
        *[Phase(SETUP), Alloc(block(1))],
        *[first, Phase("forward"), Phase("backward")],
        *[second],
        *[Section("inference"), Phase("validation")],
        *[validation, Alloc(block(2))],
        *[Section("epoch end")],
    ]
    assert [(span.section, span.step, span.start, span.end) for span in spans_of(events)] == [
        (TRAINING, None, 0, 2),
        (TRAINING, first, 2, 5),
        (TRAINING, second, 5, 6),
        ("inference", None, 6, 8),
        ("inference", validation, 8, 10),
        ("epoch end", None, 10, 11),
    ]


@pytest.mark.parametrize("events", [[], [Step(steady=True)], [Section("inference")]])
def test_the_first_span_is_the_setup_even_if_it_is_empty(events):
    setup, *later = spans_of(events)
    assert (setup.section, setup.step, setup.start, setup.end) == (TRAINING, None, 0, 0)
    assert len(later) == len(events)


def test_a_module_with_the_name_of_a_section_starts_no_span():
    assert len(spans_of([Enter("inference")])) == 1


def test_live_bytes_follow_the_requested_sizes():
    large = block(100)
    assert level_and_peak([]) == (0, 0)
    assert level_and_peak([Alloc(large), Alloc(block(7)), Phase("backward"), Free(large), Alloc(block(20))]) == (
        27,
        107,
    )


def test_live_bytes_carry_over_from_one_call_to_the_next():
    first = block(10)
    live = LiveBytes()
    live.add([Alloc(first), *briefly(50)])
    live.add([Alloc(block(5)), Free(first)])
    assert (live.level_bytes, live.peak_bytes) == (5, 60)


def test_freeing_a_block_that_was_never_added_changes_nothing():
    assert level_and_peak([Alloc(block(10)), Free(block(10)), Retire(block(10))]) == (10, 10)


def test_a_retired_block_stops_counting_at_once_and_only_once():
    retired = block(10)
    assert level_and_peak([Alloc(retired), Retire(retired), Alloc(block(4)), Free(retired)]) == (4, 10)


def test_a_section_has_the_highest_peak_of_its_steps_on_top_of_what_is_alive():
    events = [
        Alloc(block(10, "parameters")),
        *[Step(steady=False), *briefly(50)],
        *[Step(steady=True), *briefly(30)],
        *[Section("inference"), Step(steady=True), *briefly(5)],
    ]
    assert peaks_by_section(events) == {TRAINING: 60, "inference": 15}


def test_the_level_that_a_section_starts_at_is_not_its_peak():
    gradients = block(100, "gradients")
    events = [Alloc(gradients), Section("inference"), Free(gradients), Alloc(block(5)), Section("epoch end")]
    assert peaks_by_section(events) == {TRAINING: 100, "inference": 5, "epoch end": 0}


def test_the_peak_of_a_run_is_that_of_its_highest_section():
    assert peak_bytes_of(Trace()) == 0
    assert peak_bytes_of(Trace([*briefly(10), Section("inference"), *briefly(30), Section("epoch end")])) == 30


@pytest.mark.parametrize("section", ["smaller inference", "smaller training"])
def test_steps_on_smaller_batches_are_no_part_of_the_peak(section):
    assert peak_bytes_of(Trace([*briefly(10), Section(section), Step(steady=False), *briefly(99)])) == 10


def test_a_category_has_its_own_peak_whenever_that_comes():
    trace = Trace([Alloc(block(3, "gradients")), *briefly(100), *briefly(4, "gradients")])
    assert peak_bytes_of(trace) == 103
    assert peak_bytes_of(trace, "gradients") == 7
    assert peak_bytes_of(trace, "buffers") == 0


def test_the_net_effect_frees_older_blocks_and_then_allocates_those_that_last():
    old, older, new, newer = (block(8) for _ in range(4))
    events = [Alloc(new), Phase("forward"), Free(old), *briefly(8), Alloc(newer), Free(older)]
    assert typed(net_effect(events)) == typed([Free(old), Free(older), Alloc(new), Alloc(newer)])
    assert lasting_blocks(events) == [new, newer]


def test_blocks_that_come_and_go_have_no_net_effect():
    assert net_effect([Step(steady=True), *briefly(8), *briefly(16)]) == []


def test_a_retired_block_lasts_until_it_is_freed():
    retired = block(8)
    assert lasting_blocks([Alloc(retired), Retire(retired)]) == [retired]
    assert lasting_blocks([Alloc(retired), Retire(retired), Free(retired)]) == []
