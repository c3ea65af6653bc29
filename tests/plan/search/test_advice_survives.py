"""What the advice and the table say fits is run on an emulated GPU with as much memory as it was for."""

import re

import pytest
import torch

from lightning_memsize import GPU
from lightning_memsize.gpus import find_gpu
from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.inputs.data.scan import profile_of
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.plan.estimator import evaluate
from lightning_memsize.plan.search.assessment import assess
from lightning_memsize.plan.search.limits import limits_of
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.job import Job
from lightning_memsize.units import MIB
from tests.plan.search.language import Language, loader, peak_with


def evaluated(mib, width, batch_size, length):
    with torch.device("meta"):
        module = Language(width)
    feed, target = (
        BatchSource((profile_of(loader(batch_size, length), ScanLimits()),), most=32),
        GPU("small", mib * MIB, "8.9", 58),
    )
    job = Job(module, feed.batches(), resolve_target(target), validation_batches=feed.batches(), batch_size=batch_size)
    return evaluate(job), Workload(job, feed, feed)


@pytest.mark.parametrize(
    ("mib", "run", "parts"),
    [
        (1500, (256, 8, 1024), ["batch_size=", "chunk_loss(self.head)"]),
        (1500, (1024, 4, 256), ["AdamW8bit", "bf16-true"]),
    ],
)
@pytest.mark.slow
def test_the_fewest_changes_that_fit_lead_and_survive(emulator, mib, run, parts):
    together, *singles = assess(*evaluated(mib, *run), "if_short").estimate.advice
    assert (together.title, together.fits, any(fix.fits for fix in singles)) == ("Together", True, False)
    settings = together.setting.split("; ")
    assert len(settings) == len(parts) and all(map(str.__contains__, settings, parts)), settings
    assert emulator.call(peak_with, together.setting, *run, card="L4", mib=mib) == pytest.approx(
        together.peak_bytes, rel=0.02
    )


@pytest.mark.slow
def test_if_nothing_fits_a_card_and_a_count_are_named_that_do(emulator):
    run, mib = (8192, 2, 128), 22000
    estimate = assess(*evaluated(mib, *run), "if_short").estimate
    found = re.search(r"As it is, the run fits on one (.*), or on (\d+) x small with (.*)\.", estimate.notes[0])
    card, count = find_gpu(found[1]), int(found[2])
    assert estimate.notes[0].startswith("No set of changes fits on small") and not any(
        fix.fits for fix in estimate.advice
    )
    assert card.total_bytes < 1.2 * estimate.required_bytes
    assert emulator.call(peak_with, "", *run, card="L4", mib=card.total_bytes // MIB)
    assert emulator.call(peak_with, found[3], *run, count, card="L4", mib=mib, count=count, lag=True)


def test_the_longest_sequence_survives_and_one_a_tenth_longer_does_not(emulator):
    known, workload = evaluated(6000, 128, 4, 512)
    (limits,) = limits_of([(workload, known)])
    assert (limits.fewest_devices, limits.largest_image) == (1, None)
    lengths = limits.longest_sequence, int(limits.longest_sequence * 1.1)
    peaks = [emulator.call(peak_with, "", 128, 4, length, card="L4", mib=6000) for length in lengths]
    assert [peak is not None for peak in peaks] == [True, False]
