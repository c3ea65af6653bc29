"""Fails when Lightning or torch changes a private name that planning relies on, or the order of a run's start."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import CombinedLoader
from packaging.version import Version
from torch.utils.data import BatchSampler, DataLoader, get_worker_info

from lightning_memsize._compat import lightning_loaders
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

    module = Validated()
    loader = Stateful(dataset(12), 4)
    trainer = trainer_with()
    trainer.fit(module, loader, [DataLoader(dataset(4), 4)] * 2)
    assert lightning_loaders.source_of(lightning_loaders.loop_of(trainer, "fit")) == (loader, None)
    assert lightning_loaders.source_of(lightning_loaders.loop_of(trainer, "test")) == (module, "test_dataloader")
    assert lightning_loaders.sequential_loader_count(lightning_loaders.loop_of(trainer, "validation")) == 2
    assert lightning_loaders.gets_distributed_sampler(trainer, loader) is False
    lightning_loaders.detach_combined_loader(trainer.fit_loop).flattened = [None]
    assert trainer.train_dataloader is loader
    trainer.save_checkpoint("end.ckpt")
    checkpoint = torch.load("end.ckpt")
    progress = lightning_loaders.batch_progress_in(checkpoint)
    assert progress["total"]["ready"] == progress["current"]["ready"] == 3 and progress["is_last_batch"]
    assert lightning_loaders.has_loader_state(checkpoint)


def test_the_mode_of_a_combined_loader():
    assert lightning_loaders.is_sequential(CombinedLoader([[1]], "sequential"))
    assert not lightning_loaders.is_sequential(CombinedLoader([[1]], "min_size"))


def test_a_copy_of_a_loader_takes_a_new_batch_sampler_and_no_workers():
    loader = DataLoader(range(4), 4)
    assert "_iterator" in vars(loader)
    clone = lightning_loaders.copy_loader(loader, batch_sampler=BatchSampler(range(4), 2, False))
    assert ([len(batch) for batch in clone], len(loader)) == ([2, 2], 1)


def test_these_attributes_are_all_that_sets_a_loader_with_workers_apart():
    options = {"num_workers": 2, "prefetch_factor": 4, "persistent_workers": True, "pin_memory": True, "timeout": 5}
    loader = DataLoader(range(4), 4, collate_fn=lambda samples: get_worker_info(), **options)
    defaults = vars(DataLoader(range(4), 4))
    assert {name: defaults[name] for name in options} == lightning_loaders.WITHOUT_WORKERS
    assert list(lightning_loaders.copy_loader(loader, **lightning_loaders.WITHOUT_WORKERS)) == [None]
    assert loader.num_workers == 2


def test_predict_wraps_the_batch_sampler():
    trainer = trainer_with()
    trainer.predict(Net(), DataLoader(dataset(4), 2))
    tracked = trainer.predict_dataloaders.batch_sampler
    assert type(lightning_loaders.untracked(tracked)) is BatchSampler is not type(tracked)
    again = lightning_loaders.tracked_like(tracked, BatchSampler(range(2), 1, False))
    assert list(again) == again.seen_batch_indices == [[0], [1]]


def test_the_loop_holds_its_loaders_in_a_combined_one():
    trainer = trainer_with()
    loader = DataLoader(dataset(4), 4)
    assert lightning_loaders.combined_loader(trainer.fit_loop) is None
    trainer.fit(Validated(), loader, loader)
    assert lightning_loaders.combined_loader(trainer.fit_loop).flattened == [loader]


def test_a_running_loop_knows_its_batch_size():
    batch_sizes = []

    class Watching(pl.Callback):
        def on_after_backward(self, trainer, module):
            batch_sizes.append(lightning_loaders.declared_batch_size(trainer.fit_loop))

    trainer_with(Watching()).fit(Net(), DataLoader(dataset(), 64))
    assert batch_sizes == [64]


def test_only_releases_before_2_5_repeat_the_last_batch():
    is_old_release = Version(pl.__version__) < Version("2.5")
    assert lightning_loaders.repeats_last_batch(trainer_with()) == is_old_release
