import pytest
import torch

from tests.monitor.runs import MIB, Net, Rows, batches, fit, monitor, planned


class Failing(Net):
    def __init__(self, fail):
        super().__init__()
        self.fail = fail

    def on_before_backward(self, loss):
        if self.global_step == 2:
            self.fail()


def account_of(error, caplog):
    return "\n".join(getattr(error, "__notes__", [])) + caplog.text


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_real_failure_comes_out_unchanged_with_an_account(accelerator, caplog):
    logger = Rows()
    model = Failing(lambda: torch.empty(1 << 60, dtype=torch.uint8, device=accelerator).sum())
    with pytest.raises(RuntimeError, match="allocate") as caught:
        fit(
            model,
            batches(4),
            None,
            monitor(planned({"forward": MIB})),
            logger=logger,
            accelerator=accelerator,
            devices=1,
        )
    assert "MemSize" not in str(caught.value)
    account = account_of(caught.value, caplog)
    assert "in backward, on rank 0 at step 2, with a batch of shape [8, 32]" in account
    assert "Predicted a peak of 1.00 MiB; measured" in account
    assert "Cause: shortage" in account
    assert logger.steps("memsize/peak_mib/optimizer") == [2]
    assert not torch.autograd._profiler_enabled()


def cuda_message(free, own, allocated, cached, allowed=""):
    """In the words of c10/cuda/CUDACachingAllocator.cpp."""
    return (
        f"CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 24.00 GiB of which {free} is "
        f"free. Including non-PyTorch memory, this process has {own} memory in use. {allowed}Of the allocated memory "
        f"{allocated} is allocated by PyTorch, and {cached} is reserved by PyTorch but unallocated."
    )


@pytest.mark.parametrize(
    ("message", "cause", "fix"),
    [
        (cuda_message("512.00 MiB", "23.50 GiB", "23.00 GiB", "100.00 MiB"), "shortage", "smaller batch"),
        (cuda_message("512.00 MiB", "23.50 GiB", "18.00 GiB", "5.00 GiB"), "fragmentation", "expandable_segments"),
        (cuda_message("512.00 MiB", "8.50 GiB", "8.00 GiB", "0 bytes"), "another process", "nvidia-smi"),
        (cuda_message("9.00 GiB", "8.50 GiB", "8.00 GiB", "0 bytes", "9.00 GiB allowed; "), "shortage", "smaller"),
    ],
)
def test_the_cause_is_read_from_cudas_message(message, cause, fix, caplog):
    error = torch.OutOfMemoryError(message)

    def fail():
        raise error

    with pytest.raises(torch.OutOfMemoryError) as caught:
        fit(Failing(fail), batches(4))
    assert caught.value is error
    assert error.args == (message,)
    assert f"Cause: {cause}" in account_of(error, caplog)
    assert fix in account_of(error, caplog)


def test_other_errors_get_no_account(caplog):
    with pytest.raises(ZeroDivisionError) as caught:
        fit(Failing(lambda: 1 / 0), batches(4))
    assert "MemSize" not in account_of(caught.value, caplog)
