"""Each batch gets the micro-batches that its shapes need. On the emulated GPU, the allocator is the judge."""

import random

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.ops import box_iou

from lightning_memsize import MemoryBudgetError, MemSizeCallback, estimate, is_rehearsing
from lightning_memsize.micro_batches.gpu_memory import AvailableMemory
from lightning_memsize.micro_batches.limit import MeasuredLimit
from lightning_memsize.micro_batches.peak_model import PeakModel
from lightning_memsize.records.step_plan import RehearsedPeak, StepPlan
from tests import null_gpu
from tests.micro_batches.faults import Remembering
from tests.plan.trainer.runs import ROOM, Net, Ragged, memsize_warnings, pad, scaler, trainer_with, weights

MIB = 2**20
COSTS = {
    "length": lambda tokens, boxes: 3000 * tokens,
    "attention": lambda tokens, boxes: 3000 * tokens + 40 * tokens**2,
    "anchors and boxes": lambda tokens, boxes: 500 * tokens + 90 * tokens * boxes,
    "pairs of boxes": lambda tokens, boxes: 70_000 + 200 * boxes**2,
}


@pytest.mark.parametrize("name", COSTS)
def test_a_few_peaks_give_the_cost_of_other_shapes(name):
    cost, rehearsed = COSTS[name], [(32, 400, 20), (8, 400, 20), (32, 90, 60), (32, 20, 4), (32, 250, 90)]
    model = PeakModel(
        [RehearsedPeak(((count, tuple(size)),), 5 * MIB + count * cost(*size)) for count, *size in rehearsed]
    )
    for size in [(300, 70), (150, 30), (450, 100)]:
        assert model.constant_bytes + 20 * model.cost_of(size) == pytest.approx(5 * MIB + 20 * cost(*size), rel=0.03)


@pytest.mark.parametrize(("available_mib", "is_allowed"), [(1000, True), (940, False)])
def test_a_load_that_has_run_may_start_from_an_empty_cache_while_its_memory_is_there(available_mib, is_allowed):
    limit = MeasuredLimit(StepPlan(most_bytes=1000 * MIB, safe_share=0.8), planned_limit=800 * MIB)
    limit.see(500 * MIB, peak_bytes=960 * MIB, may_rise=True, is_typical=True)
    limit.set_available_memory(AvailableMemory(available_mib * MIB))
    assert (limit.with_empty_cache >= 500 * MIB) == is_allowed


@pytest.mark.slow
def test_short_batches_run_whole_beside_a_long_one_that_is_cut():
    lengths = [3] * 96 + [16] + [3] * 63
    trainer_with().fit(plain := Net(), DataLoader(Ragged(lengths), 32, collate_fn=pad))
    with memsize_warnings() as warned:
        trainer_with(scaler(ROOM)).fit(module := Net(), DataLoader(Ragged(lengths), 32, collate_fn=pad))
    assert module.sizes == [32, 32, 32, 8, 8, 8, 8, 32] and not warned
    torch.testing.assert_close(weights(module), weights(plain), rtol=0, atol=1e-6)


class Counted(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(module, loader, action="scale", **options):
    logger, callback = Remembering(), MemSizeCallback(action=action, verbose=False, **options)
    with memsize_warnings() as warned:
        trainer_with(callback, accelerator="cuda", logger=logger, log_every_n_steps=1).fit(module, loader)
    return logger, warned


class Texts(Counted):
    def __init__(self, scratch=0):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(100, 512), nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 1))
        self.scratch = scratch

    def training_step(self, tokens):
        hidden = self.net[:3](tokens)
        loss = self.net[3](hidden).mean()
        if not is_rehearsing():
            hidden.new_empty(int(hidden.numel() * self.scratch))
        self.sizes.append(tuple(tokens.shape))
        return loss


def texts(lengths, batch_size):
    samples = [torch.zeros(length, dtype=torch.long) for length in lengths]
    return DataLoader(samples, batch_size, collate_fn=lambda batch: nn.utils.rnn.pad_sequence(batch, True))


@pytest.mark.cuda(mib=1800)
@pytest.mark.slow
def test_a_long_tail_that_was_not_read_is_cut_before_it_fails():
    picker = random.Random(0)
    lengths = [int(picker.lognormvariate(4, 0.5)) + 1 for _ in range(3200)]
    lengths[1500], lengths[2500] = 900, 3000
    logger, warned = fit(module := Texts(), texts(lengths, 32), scan_items=32)
    assert not warned and torch.cuda.memory_stats()["num_ooms"] == logger.last("memsize/recoveries") == 0
    assert sum(size for size, _ in module.sizes) == 3200
    assert {length for size, length in module.sizes if size < 32} == {900, 3000}


@pytest.mark.cuda(mib=1800)
@pytest.mark.slow
def test_measured_peaks_teach_it_what_no_rehearsal_sees():
    """The first batches fit in spite of the scratch memory, and so warn of the longer ones that would not."""
    lengths = [length for length in (200, 200, 200, 200, 560, 200, 560) for _ in range(32)]
    logger, _ = fit(module := Texts(scratch=4), texts(lengths, 32))
    assert torch.cuda.memory_stats()["num_ooms"] == logger.last("memsize/recoveries") == 0
    assert {length for size, length in module.sizes if size < 32} == {560}


@pytest.mark.cuda(mib=1800)
def test_batches_are_cut_while_another_process_is_there_and_run_whole_after_it():
    class Shared(Texts):
        def on_train_batch_start(self, batch, index):
            if index in (5, 25) and not is_rehearsing():
                torch.cuda.empty_cache()
                null_gpu.occupy(600 * MIB if index == 5 else -600 * MIB)

    logger, warned = fit(module := Shared(), texts([512] * 32 * 30, 32))
    sizes = [size for size, _ in module.sizes]
    # The first batch beside the other process runs out of memory in backward, so its whole forward pass counts.
    assert sizes == [32] * 6 + [16] * 2 * 20 + [32] * 4
    assert len(warned) == 1 and 1 <= logger.last("memsize/recoveries") <= 4


@pytest.mark.cuda(mib=1800)
@pytest.mark.parametrize("budget", [None, "1GiB"])
@pytest.mark.slow
def test_only_without_a_budget_does_a_batch_go_to_the_limit_of_the_card(budget):
    picker = random.Random(0)
    lengths = [length for length in picker.choices(range(200, 1000), k=30) for _ in range(32)]
    logger, _ = fit(Texts(), texts(lengths, 32), budget=budget)
    assert (torch.cuda.max_memory_allocated() > 1024 * MIB) == (budget is None)
    assert logger.last("memsize/recoveries") == 0


@pytest.mark.cuda(mib=1800)
@pytest.mark.slow
def test_a_run_is_tried_if_only_the_margin_does_not_fit():
    single = estimate(Texts(), torch.zeros(1, 8000, dtype=torch.long), device="cuda", accumulate_grad_batches=2)
    null_gpu.occupy(torch.cuda.mem_get_info()[0] - single.required_bytes + single.overhead["margin"] // 2)
    _, warned = fit(module := Texts(), texts([8000] * 12, 4))
    assert "short by" in warned[0] and module.sizes == [(1, 8000)] * 12


@pytest.mark.cuda(mib=1800)
@pytest.mark.slow
def test_a_leak_ends_the_run_with_the_original_error_and_that_cause():
    class Leaking(Texts):
        def on_train_batch_end(self, *args):
            if not is_rehearsing():
                self.kept = [*getattr(self, "kept", []), torch.empty(4 * MIB, dtype=torch.uint8, device="cuda")]

    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate") as caught:
        fit(module := Leaking(), texts([512] * 4000, 4))
    assert module.sizes[-1] == (1, 512)
    assert any("memory is leaking" in note for note in caught.value.__notes__)
    assert any("kept" in note for note in caught.value.__notes__)


class Detector(Counted):
    """Each image's boxes are matched against 8,000 anchors."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)
        self.register_buffer("anchors", torch.ones(8000, 4))

    def training_step(self, batch):
        pairs = zip(*batch, strict=True)
        losses = [(box_iou(self.anchors * self.conv(image).mean(), boxes)).mean() for image, boxes in pairs]
        self.sizes.append([len(boxes) for boxes in batch[1]])
        return torch.stack(losses).mean()


def images(crowded, count=400):
    samples = [(torch.zeros(3, 128, 128), torch.ones(crowded.get(at, 3 + at % 9), 4)) for at in range(count)]
    return DataLoader(samples, 8, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


CROWDED = dict.fromkeys((321, 323, 326), 2400)


@pytest.mark.cuda(mib=1800)
@pytest.mark.slow
def test_boxes_count_by_what_they_cost_and_not_by_their_bytes():
    logger, warned = fit(module := Detector(), images(CROWDED), scan_items=16)
    assert not warned and torch.cuda.memory_stats()["num_ooms"] == logger.last("memsize/recoveries") == 0
    assert sum(map(len, module.sizes)) == 400 and 50 < len(module.sizes) <= 52


@pytest.mark.cuda(mib=1800)
@pytest.mark.slow
def test_warn_says_so_before_that_batch_and_lets_the_error_through():
    callback = MemSizeCallback(verbose=False, scan_items=16)
    with memsize_warnings() as warned, pytest.raises(torch.OutOfMemoryError):
        trainer_with(callback, accelerator="cuda").fit(Detector(), images(CROWDED))
    assert len(warned) == 1 and "(2400x4) is larger than planned" in warned[0]


@pytest.mark.cuda(mib=1800)
@pytest.mark.slow
def test_a_sample_that_was_read_and_fits_in_no_batch_stops_the_run_before_it_starts():
    with pytest.raises(MemoryBudgetError, match="No batch size helps"):
        fit(module := Detector(), images({30: 6000}, count=64))
    assert not module.sizes


@pytest.mark.cuda(mib=1800)
@pytest.mark.slow
def test_cutting_never_waits_for_the_device():
    waits = []

    class Watching(Texts):
        def on_train_batch_end(self, *args):
            waits.append(null_gpu.waits())

    batches = [torch.zeros(32, length, dtype=torch.long, device="cuda") for length in [2000, 90] * 4]
    fit(module := Watching(), DataLoader(batches, batch_size=None))
    assert len(module.sizes) > 8 and len(set(waits[2:])) == 1
