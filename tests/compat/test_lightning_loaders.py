"""Fails when Lightning or torch changes a private name that planning relies on, or the order of a run's start."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, get_worker_info

from lightning_memsize._compat import lightning_loaders as loading
from lightning_memsize.plan.trainer.setup_hook import SetupHook
from tests.plan.trainer.runs import Net, Validated, dataset, trainer_with


def test_the_setup_hook_lies_between_the_users_setup_and_the_optimizers():
    events = []

    class Module(Net):
        def setup(self, stage):
            events.append("setup")

        def configure_model(self):
            events.append("configure_model")

        def configure_optimizers(self):
            events.append("configure_optimizers")
            return super().configure_optimizers()

    class Installer(pl.Callback):
        def setup(self, trainer, *args, **kwargs):
            SetupHook(trainer, lambda: events.append("before"), lambda: events.append("after"))
            trainer.strategy.process_dataloader = lambda loader: events.append("loader") or loader

    trainer_with(Installer()).fit(Module(), DataLoader(dataset(4), 4))
    assert events == ["setup", "configure_model", "before", "configure_optimizers", "after", "loader"]


def test_sources_loops_and_checkpoint_counters():
    class Stateful(DataLoader):
        def state_dict(self):
            return {"position": 1}

        def load_state_dict(self, state):
            pass

    module, loader, trainer = Validated(), Stateful(dataset(12), 4), trainer_with()
    trainer.fit(module, loader, [DataLoader(dataset(4), 4)] * 2)
    assert loading.source_of(loading.loop_of(trainer, "fit")) == (loader, None)
    assert loading.source_of(loading.loop_of(trainer, "test")) == (module, "test_dataloader")
    assert loading.count_turns(loading.loop_of(trainer, "validation")) == 2
    assert loading.gets_distributed_sampler(trainer, loader) is False
    loading.detach_combined_loader(trainer.fit_loop).flattened = [None]
    assert trainer.train_dataloader is loader
    trainer.save_checkpoint("end.ckpt")
    checkpoint = torch.load("end.ckpt")
    progress = loading.batch_progress_in(checkpoint)
    assert progress["total"]["ready"] == progress["current"]["ready"] == 3 and progress["is_last_batch"]
    assert loading.has_loader_state(checkpoint)


def test_the_mode_of_a_combined_loader():
    assert loading.is_sequential(CombinedLoader([[1]], "sequential"))
    assert not loading.is_sequential(CombinedLoader([[1]], "min_size"))


def test_a_copy_of_a_loader_takes_a_new_batch_sampler_and_no_workers():
    loader = DataLoader(range(4), 4)
    assert "_iterator" in vars(loader)
    clone = loading.copy_loader(loader, batch_sampler=BatchSampler(range(4), 2, False))
    assert ([len(batch) for batch in clone], len(loader)) == ([2, 2], 1)


def test_these_attributes_are_all_that_sets_a_loader_with_workers_apart():
    options = {"num_workers": 2, "prefetch_factor": 4, "persistent_workers": True, "pin_memory": True, "timeout": 5}
    loader = DataLoader(range(4), 4, collate_fn=lambda samples: get_worker_info(), **options)
    defaults = vars(DataLoader(range(4), 4))
    assert {name: defaults[name] for name in options} == loading.WITHOUT_WORKERS
    assert list(loading.copy_loader(loader, **loading.WITHOUT_WORKERS)) == [None]
    assert loader.num_workers == 2


def test_predict_wraps_the_batch_sampler():
    trainer = trainer_with()
    trainer.predict(Net(), DataLoader(dataset(4), 2))
    tracked = trainer.predict_dataloaders.batch_sampler
    assert type(loading.untracked(tracked)) is BatchSampler is not type(tracked)
    again = loading.tracked_like(tracked, BatchSampler(range(2), 1, False))
    assert list(again) == again.seen_batch_indices == [[0], [1]]


def test_the_loop_holds_its_loaders_in_a_combined_one():
    trainer, loader = trainer_with(), DataLoader(dataset(4), 4)
    assert loading.combined_loader(trainer.fit_loop) is None
    trainer.fit(Validated(), loader, loader)
    assert loading.combined_loader(trainer.fit_loop).flattened == [loader]
