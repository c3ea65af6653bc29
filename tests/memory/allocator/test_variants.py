"""Which ways of playing out a trace are replayed."""

from lightning_memsize.memory.allocator.variants import variants_of
from lightning_memsize.records.trace import Alloc, Block, Enter, Free, Retire, Section, Trace


def lags_in_some_variant(last_event):
    gradient = Block(512, "gradients")
    trace = Trace([Alloc(gradient), Retire(gradient), Free(gradient), last_event])
    return any(variant.device_lags for variant in variants_of(trace))


def test_a_module_named_inference_is_not_taken_for_validation():
    assert lags_in_some_variant(Section("inference"))
    assert not lags_in_some_variant(Enter("inference"))
