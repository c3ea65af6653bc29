"""The hand-written loops of the published runs, as LightningModules."""

import lightning.pytorch as pl
import torch


class Training(pl.LightningModule):
    """Forward, backward and a step. `forward(model, batch)` returns the loss and whatever the loop keeps a name for.

    What is kept lives until the next forward pass has ended, as `outputs = model(x)` does in a loop.
    """

    def __init__(self, model, forward, optimizer, *, empty_cache=False, zero_in_place=False, cast_to=None):
        super().__init__()
        self.model, self.run_forward, self.make_optimizer = model.train(), forward, optimizer
        self.empty_cache, self.zero_in_place, self.cast_to = empty_cache, zero_in_place, cast_to
        self.kept = None

    def on_fit_start(self):
        if self.cast_to is not None:  # After the move, so the freed fp32 blocks stay in the allocator's cache.
            self.model.to(self.cast_to)

    def on_train_batch_start(self, batch, batch_idx):
        if self.empty_cache:
            self.kept = None
            torch.cuda.empty_cache()

    def training_step(self, batch):
        loss, self.kept = self.run_forward(self.model, batch)
        return loss

    def validation_step(self, batch):
        self.run_forward(self.model, batch)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=not self.zero_in_place)

    def configure_optimizers(self):
        return self.make_optimizer(self.model.parameters())


class Passes(pl.LightningModule):
    """`run(self)` over and over with no optimizer. Modules and tensors given by name stay on the device."""

    def __init__(self, run, **resident):
        super().__init__()
        self.automatic_optimization = False
        self.run_pass = run
        for name, value in resident.items():
            if isinstance(value, torch.nn.Module | torch.nn.Parameter):
                setattr(self, name, value)
            else:
                self.register_buffer(name, value)

    def training_step(self, batch):
        self.run_pass(self)

    validation_step = training_step

    def configure_optimizers(self):
        return None
