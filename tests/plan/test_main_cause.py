"""A run that does not fit is told the true cause first, and is not advised what would only put the failure off."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_memsize import MemoryBudgetError, MemSizeCallback, MemSizeWarning
from tests.monitor.test_oom import account_of
from tests.null_gpu import occupy
from tests.whole_run.cases import CASES, Base, Run, samples


def refusal(run, action="raise", **options):
    callback = MemSizeCallback(action=action, verbose=False, budget=options.pop("budget", None))
    with pytest.raises(MemoryBudgetError) as caught:
        run.start(callback, **options)
    return str(caught.value), callback.estimate


class Leaks(Base):
    def training_step(self, x, index):
        self.kept.append(self.backbone(x).detach())
        return super().training_step(x, index)


@pytest.mark.parametrize("action", ["raise", "scale"])
def test_a_leak_comes_first_in_the_error_and_the_report(action):
    message, result = refusal(Run(Leaks(), samples(100), options={"max_epochs": 10}), action, budget="100MiB")
    assert message.startswith("Memory leak: self.kept keeps") and "bf16" not in message
    assert result.report().count("Memory leak") == 1
    assert result.report().index("Memory leak") < result.report().index("Memory per device")


@pytest.mark.cuda(mib=700)
@pytest.mark.slow
def test_a_leak_comes_first_in_the_account_of_the_failure(caplog):
    run = Run(Leaks(), samples(100, 1024), options={"max_epochs": 10})
    with pytest.warns(MemSizeWarning, match="^Memory leak"), pytest.raises(torch.OutOfMemoryError) as caught:
        run.start(MemSizeCallback(verbose=False), accelerator="cuda", devices=1)
    assert account_of(caught.value, caplog).splitlines()[1].startswith("  Cause: Memory leak: self.kept")


@pytest.mark.slow
def test_a_hook_that_holds_the_peak_is_named():
    message, _ = refusal(CASES["copy_at_the_end_of_training"][0](), budget="100MiB")
    assert "on_train_end" in message.partition(". ")[0]


@pytest.mark.cuda(mib=2000)
@pytest.mark.slow
def test_other_processes_are_named_with_their_size():
    torch.cuda.init()
    occupy(1000 << 20)
    message, _ = refusal(Run(Base(), samples(2, 32768)), accelerator="cuda", devices=1)
    assert message.startswith("Other processes are using this GPU") and "they hold 1.46 GiB" in message


@pytest.mark.cuda(card="L4", mib=2000)
@pytest.mark.parametrize(("rows", "is_named"), [(60_000, True), (80_000, False)])
@pytest.mark.slow
def test_other_processes_are_named_if_a_run_alone_would_lack_only_its_margin(rows, is_named):
    torch.cuda.init()
    alone_bytes, _ = torch.cuda.mem_get_info()
    occupy(500 << 20)
    message, result = refusal(Run(Base(), samples(2, rows)), accelerator="cuda", devices=1)
    assert result.required_bytes > alone_bytes
    assert message.startswith("Other processes are using this GPU") == is_named

    occupy(-500 << 20)
    with nullcontext() if is_named else pytest.raises(torch.OutOfMemoryError):
        Run(Base(), samples(2, rows)).start(accelerator="cuda", devices=1)


def test_a_batch_that_is_simply_too_large_has_no_other_cause():
    message, result = refusal(Run(Base(), samples(2, 4096)), budget="50MiB")
    assert result.main_cause == "" and message.startswith("Batch size 4096 needs")


@pytest.mark.filterwarnings("ignore::lightning_memsize.errors.MemSizeWarning")
@pytest.mark.cuda(mib=700)
def test_an_oversized_batch_is_not_called_fragmentation(caplog):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.zeros(rows, 16) for rows in (512, 512, 512, 512, 40_000))

    with pytest.raises(torch.OutOfMemoryError) as caught:
        Run(Base(), DataLoader(Stream(), None)).start(MemSizeCallback(verbose=False), accelerator="cuda", devices=1)
    assert "Cause: this batch is larger than planned" in account_of(caught.value, caplog)
