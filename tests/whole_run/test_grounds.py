"""With evidence of memory that is not counted there is no "Fits", and a mere possibility is only a note."""

import gc
import socket
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import Accuracy

from lightning_memsize import Estimate, MemSizeCallback, MemSizeWarning, estimate, is_rehearsing
from lightning_memsize.rehearsal.loops import hooks
from tests.whole_run.cases import CASES, Base, ClearsAtTheStart, Collects, Run, samples


def planned(run, **options):
    callback = MemSizeCallback(verbose=False, **options)
    run.start(callback)
    return callback.estimate


def first_line(result):
    return " ".join(result.report().partition("Memory per device")[0].split())


class Stream(IterableDataset):
    def __len__(self):
        return 30

    def __iter__(self):
        return iter(samples(30))


def untraceable():
    if is_rehearsing():
        torch.ones(2, 2).to_sparse_csr()


def test_an_ordinary_run_gets_a_plain_verdict():
    class Counts(Base):
        def training_step(self, x, index):
            self.log("loss", loss := super().training_step(x, index))
            return loss

        def validation_step(self, x, index):
            self.log("score", self(x).mean())

        def on_validation_epoch_end(self):
            self.print(f"epoch {self.current_epoch}")

    result = planned(Run(Counts(), samples(4), samples(2)))
    assert (result.fits, result.notes, result.missing) == (True, (), ())
    assert list(result.phases) == ["forward", "backward", "optimizer", "validation"]


def test_validation_that_never_runs_does_not_leave_the_verdict_open():
    class Validated(Base):
        def validation_step(self, x, index):
            raise AssertionError

    options = {"check_val_every_n_epoch": 1000, "num_sanity_val_steps": 0}
    result = planned(Run(Validated(), samples(2), DataLoader(Stream(), batch_size=None), options=options))
    assert result.fits and not result.notes


@pytest.mark.slow
def test_validation_that_cannot_be_traced_leaves_the_verdict_open():
    class Module(Base):
        def validation_step(self, x, index):
            untraceable()

    result = estimate(Module(), torch.randn(8, 16), advice=True)
    assert (result.fits, result.method) == (None, "traced")
    assert first_line(result).startswith('Cannot tell: validation is not counted. Estimate it with stage="validate".')
    assert result.advice and {fix.fits for fix in result.advice} == {None}
    assert Estimate.from_dict(result.to_dict()) == result
    assert estimate(Module(), torch.randn(8, 16), budget="100KiB").fits is False


def test_validation_from_a_stream_settles_the_verdict_at_its_first_batch():
    verdicts, callback = [], MemSizeCallback(verbose=False)

    class Module(Collects):
        def on_fit_start(self):
            verdicts.extend([] if is_rehearsing() else [callback.estimate.fits])

    Run(Module(), samples(2), DataLoader(Stream(), batch_size=None)).start(callback)
    assert (verdicts, callback.estimate.fits) == ([None], True)
    assert callback.estimate.peak_bytes == pytest.approx(callback.measured["validation"], 0.03)


@pytest.mark.parametrize(
    ("hook", "subject"), [("on_train_epoch_end", "on_train_epoch_end"), ("on_train_batch_start", "a later part")]
)
def test_later_code_that_cannot_be_traced_leaves_it_open_and_warns(hook, subject):
    def later(self, *args):
        if self.current_epoch == 2:
            untraceable()

    with pytest.warns(MemSizeWarning, match="could not be traced") as caught:
        result = planned(Run(type("Module", (Base,), {hook: later})(), samples(2)))
    assert ([each.category for each in caught].count(MemSizeWarning), result.fits) == (1, None)
    assert first_line(result).startswith(f"Cannot tell: {subject}")


def test_scaling_goes_by_what_is_counted():
    class Module(Base):
        def on_train_epoch_end(self):
            untraceable()

    with pytest.warns(MemSizeWarning, match="could not be traced"):
        result = planned(Run(Module(), samples(2, 1024)), action="scale", budget="20MiB")
    assert result.fits is None and result.batch_size < 1024 and result.required_bytes < result.budget_bytes


@pytest.mark.filterwarnings("ignore::lightning_memsize.errors.MemSizeWarning")
@pytest.mark.parametrize(("time_limit", "seconds", "fits"), [(None, 0.02, True), (30, 1, None)])
def test_the_hooks_of_every_epoch_run_or_are_missing(time_limit, seconds, fits):
    class Curriculum(Base):
        def __init__(self):
            super().__init__()
            self.rows = 1

        def training_step(self, x, index):
            return self(x[: self.rows]).square().mean()

        def on_train_epoch_start(self):
            self.rows = self.rows + 1
            end = time.monotonic() + seconds
            while is_rehearsing() and time.monotonic() < end:
                pass

    module = Curriculum()
    callback = MemSizeCallback(verbose=False, time_limit=time_limit)
    Run(module, samples(1), options={"max_epochs": 50}).start(callback)
    assert callback.estimate.fits is fits
    assert fits or "too much of time_limit" in callback.estimate.report().replace("\n", " ")


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.cuda(mib=1200)
def test_outputs_that_the_next_validation_clears_are_not_fragmentation(epochs):
    run = Run(ClearsAtTheStart(8192), samples(4, 512), samples(20, 256), {"max_epochs": epochs})
    callback = MemSizeCallback(verbose=False)
    run.start(callback, accelerator="cuda", devices=1)
    assert callback.estimate.fits and callback.estimate.required_bytes < 1.25 * torch.cuda.max_memory_reserved()


class Uneven(Base):
    """Rank 1's step does eight times as much as rank 0's."""

    def training_step(self, x, index):
        return self(x.repeat(8 if self.global_rank == 1 else 1, 1)).square().mean()

    def on_train_end(self):
        if not is_rehearsing():
            Path(f"rank{self.global_rank}").write_text(str(self.trainer.callbacks[0].estimate.peak_bytes))


@pytest.mark.slow
def test_each_rank_is_rehearsed_as_itself():
    Run(Uneven(), samples(4, 512)).start(MemSizeCallback(verbose=False), strategy="ddp_spawn", devices=2)
    assert int(Path("rank1").read_text()) > 6 * int(Path("rank0").read_text())


RANKS = {
    "global_rank": lambda module: module.global_rank == 1,
    "is_global_zero": lambda module: not module.trainer.is_global_zero,
    "get_rank": lambda module: torch.distributed.get_rank() == 2,
}


@pytest.mark.parametrize("name", RANKS)
def test_an_estimate_for_all_ranks_is_for_the_one_that_needs_most(name):
    class ByRank(Base):
        def training_step(self, x, index):
            return self(x.repeat(8 if RANKS[name](self) else 1, 1)).square().mean()

    [batch] = list(samples(1, 512))
    result = estimate(ByRank(), batch, strategy="ddp", devices=4)
    heavy = estimate(Base(), batch.repeat(8, 1), strategy="ddp", devices=4)
    assert result.peak_bytes == pytest.approx(heavy.peak_bytes, rel=0.01)
    assert "depends on the rank" in result.notes[0]


@pytest.mark.slow
def test_a_hook_that_saves_can_read_the_hyperparameters():
    class Saves(Base):
        def __init__(self, width=16):
            super().__init__()
            self.save_hyperparameters()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["hyper_parameters"].pop("width")

    assert planned(Run(Saves(), samples(2), options={"enable_checkpointing": True})).notes == ()


@pytest.mark.cuda(mib=1200)
def test_an_earlier_trials_garbage_is_not_counted():
    class Trial(Base):
        def __init__(self):
            super().__init__()
            self.cycle = self.forward, torch.empty(300 * 2**20, dtype=torch.uint8, device="cuda")

    peaks = []
    gc.disable()
    try:
        for _ in range(2):
            callback = MemSizeCallback(verbose=False)
            Run(Trial(), samples(2)).start(callback, accelerator="cuda", devices=1)
            peaks.append(callback.estimate.peak_bytes)
    finally:
        gc.enable()
    assert peaks[1] == pytest.approx(peaks[0], 0.01)


def test_a_metric_and_a_logged_loss_get_no_note():
    class Scores(Base):
        def __init__(self):
            super().__init__()
            self.accuracy = Accuracy("multiclass", num_classes=16)

        def training_step(self, x, index):
            self.accuracy(logits := self(x), x.argmax(1))
            loss = logits.square().mean()
            assert not loss.isnan()
            loss = loss if loss.isfinite() else loss.detach()
            self.log("loss", loss.item())
            return loss

    assert planned(Run(Scores(), samples(2))).notes == ()


@pytest.mark.parametrize("threshold", [-1, 100])
def test_a_branch_on_a_value_is_planned_for_its_heavier_way(threshold):
    class Branches(Base):
        def training_step(self, x, index):
            loss = self(x).square().mean()
            return loss + self(x.repeat(8, 1)).mean() if loss > threshold else loss

    class Heavy(Base):
        def training_step(self, x, index):
            return self(x).square().mean() + self(x.repeat(8, 1)).mean()

    line = Branches.training_step.__code__.co_firstlineno + 2
    result = planned(Run(Branches(), samples(2, 512)))
    [note] = result.notes
    assert f"test_grounds.py:{line} " in note
    assert result.peak_bytes == pytest.approx(planned(Run(Heavy(), samples(2, 512))).peak_bytes, rel=0.01)


def test_a_branch_that_changes_nothing_or_only_checks_gets_no_note():
    class Branches(Base):
        best = 0.0

        def training_step(self, x, index):
            loss = self(x).square().mean()
            self.best = max(self.best, loss.detach())
            if loss < 0:
                raise ValueError("a square is never negative")
            return loss

    assert planned(Run(Branches(), samples(2))).notes == ()


@pytest.mark.slow
def test_a_branch_inside_another_and_a_number_from_the_weights_get_a_note():
    class Nested(Base):
        def training_step(self, x, index):
            loss = self(x).square().mean()
            if loss > 100:
                return 2 * loss if loss > 200 else loss
            return loss

    class Indexed(Base):
        def training_step(self, x, index):
            return self(x)[:, int(self(x)[0].argmax())].mean()

    for module in (Nested(), Indexed()):
        [note] = planned(Run(module, samples(2))).notes
        assert "was given placeholders" in note


def test_a_slow_hook_is_given_up(monkeypatch):
    class Module(Base):
        def on_train_epoch_end(self):
            while is_rehearsing():
                time.monotonic()

    monkeypatch.setattr(hooks, "SECONDS_PER_HOOK", 0.1)
    with pytest.warns(MemSizeWarning, match="took too long"):
        assert planned(Run(Module(), samples(2))).fits is None


def test_a_callback_with_side_effects_has_them_once_and_is_only_noted(tmp_path):
    class Reports(pl.Callback):
        def __init__(self):
            self.epochs = []

        def on_train_epoch_end(self, trainer, module):
            self.epochs.append(trainer.current_epoch)
            with (tmp_path / "log").open("a") as file:
                file.write("x")
            with socket.socket() as listener:
                listener.bind(("127.0.0.1", 0))

    result = planned(Run(Base(), samples(2), options={"callbacks": [reports := Reports()]}))
    assert (reports.epochs, (tmp_path / "log").read_text(), result.fits) == ([0, 1, 2], "xxx", True)
    assert [note.partition(" (")[0] for note in result.notes] == ["Reports.on_train_epoch_end"]


def test_a_list_that_a_guarded_hook_clears_is_no_leak():
    class Module(Collects):
        def on_validation_epoch_end(self):
            if not is_rehearsing():
                self.kept.clear()

    result = planned(Run(Module(), samples(2), samples(10), {"max_epochs": 4}))
    assert result.peak_bytes < 8 * 2**20 and "leak" not in result.report()


def test_a_leak_is_reported_before_the_run_starts():
    class Starts(pl.Callback):
        def on_fit_start(self, trainer, module):
            if not is_rehearsing():
                assert any(str(each.message).startswith("Memory leak: self.kept keeps") for each in caught)

    run = CASES["list_that_is_never_cleared"][0]()
    run.options["callbacks"] = [Starts()]
    with pytest.warns(MemSizeWarning) as caught:
        planned(run)


def test_a_leak_in_a_run_that_may_stop_early_does_not_stop_it():
    run = CASES["list_that_is_never_cleared"][0]()
    run.options.update(max_epochs=500, max_time={"seconds": 0})
    with pytest.warns(MemSizeWarning, match="Memory leak"):
        result = planned(run, action="raise", budget="200MiB")
    assert result.fits is None and first_line(result).startswith("Cannot tell: self.kept grows")


@pytest.mark.parametrize(("budget", "fits"), [("100MiB", None), ("100GiB", True)])
def test_growth_over_an_unknown_number_of_batches(budget, fits):
    result = estimate(Collects(), torch.randn(64, 16), budget=budget)
    assert result.fits is fits and "self.kept keeps 512 KiB from each validation batch" in result.report()


@pytest.mark.parametrize(("name", "expected"), [("experts", True), ("gate", False)])
def test_only_a_model_with_experts_gets_the_note_on_them(name, expected):
    class Module(Base):
        def training_step(self, x, index):
            return (y := self(x))[y > 0].mean()

    module = Module()
    module.add_module(name, torch.nn.Identity())
    assert ["expert" in note for note in estimate(module, torch.randn(8, 16)).notes] == [expected]


def test_a_dataset_that_may_hide_a_long_sample_says_how_much_was_seen():
    loader = DataLoader([torch.randn(2, 16)] * 1000, 500, collate_fn=torch.cat)
    assert not planned(Run(Base(16), loader)).notes
    assert "of 1,000 samples were seen" in planned(Run(Base(16), loader), scan_items=50).notes[0]


def test_a_loader_for_a_later_epoch_leaves_no_file(tmp_path):
    class Module(Base):
        def train_dataloader(self):
            path = tmp_path / str(self.current_epoch)
            assert not path.exists() or not self.current_epoch
            path.touch()
            return samples(2, 16 << self.current_epoch)

    result = planned(Run(Module(), options={"reload_dataloaders_every_n_epochs": 1}))
    assert "by epoch 2" in result.notes[0]


@pytest.mark.filterwarnings("ignore::lightning_memsize.errors.MemSizeWarning")
@pytest.mark.parametrize(("budget", "fits"), [("60MiB", None), ("1GiB", True)])
def test_a_hook_that_stops_on_collected_outputs_counts_where_room_is_short(budget, fits):
    class Module(Collects):
        def on_validation_epoch_end(self):
            assert not is_rehearsing()
            super().on_validation_epoch_end()

    assert planned(Run(Module(), samples(2), samples(20)), budget=budget).fits is fits


def test_outputs_that_each_step_replaces_are_held_once():
    class Module(Base):
        def training_step(self, x, index):
            self.latest = None
            self.latest = {"features": self.backbone(x).detach().repeat(16, 1)}
            return super().training_step(x, index)

    result = estimate(Module(), torch.randn(64, 16))
    assert result.notes == () and result.peak_bytes < 12 * 2**20
