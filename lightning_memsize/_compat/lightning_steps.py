"""Private Lightning names for running a step without Lightning's loops, which have no public parts.

A rehearsal runs whole steps by hand, on a Trainer that is built but never fitted. Micro-batches run the parts of a live
Trainer's step one by one, and control what it logs.
"""

import importlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

# Whole steps, on a Trainer that is never fitted.


def entry_point_loader(package: ModuleType) -> tuple[object, str]:
    """Return the function that builds other packages' callbacks for every new Trainer, as (owner, attribute).

    A rehearsal's Trainer must have none of those callbacks.
    """
    connector = importlib.import_module(f"{package.__name__}.trainer.connectors.callback_connector")
    return connector, "_load_external_callbacks"


def attach(trainer: Any, module: Any, datamodule: Any, device: torch.device, batches: int) -> None:
    """Connect a Trainer to a module and a datamodule, as `Trainer._run` and the data connector do before any hook.

    `batches` is the number of training batches in an epoch.
    """
    trainer.strategy.connect(module)
    # A Trainer that was given the device at construction would look for the GPU.
    trainer.strategy._root_device = device
    module.trainer = trainer
    trainer.datamodule = datamodule
    if datamodule is not None:
        datamodule.trainer = trainer
    # The selector decides whether the module's or the datamodule's hooks move a batch to the device.
    connector_module = importlib.import_module(type(trainer._data_connector).__module__)
    trainer._data_connector._datahook_selector = connector_module._DataHookSelector(module, datamodule)
    trainer.fit_loop.max_batches = batches


def transfer(trainer: Any, batch: Any, loader_index: int) -> Any:
    """Convert a batch and move it to the device, as each loop does between fetching it and `on_*_batch_start`."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_index)


def train_on(trainer: Any, batch: Any, index: int, shown: int, iterator: Any = None) -> Any:
    """Run forward, backward and, unless the batch accumulates, the optimizer, as `_TrainingEpochLoop.advance` does.

    `index` is the batch's index for gradient accumulation, and `shown` is the `batch_idx` that `training_step` gets. A
    step that takes `dataloader_iter` gets `iterator` in place of both the batch and its index.
    """
    loop = trainer.fit_loop.epoch_loop
    kwargs = _training_step_arguments(loop, batch, shown, iterator)
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.run(trainer.optimizers[0], index, kwargs)
    return loop.manual_optimization.run(kwargs)


def _training_step_arguments(loop: Any, batch: Any, batch_index: int, iterator: Any) -> OrderedDict[str, Any]:
    """Return the arguments of `training_step` by name. Lightning passes them on by position."""
    if iterator:
        return OrderedDict(any=iterator)
    return loop._build_kwargs(OrderedDict(), batch, batch_index)


def set_batch_index(trainer: Any, index: int) -> None:
    """Set the counters from which the training loop decides whether a batch ends in an optimizer step."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.current.ready = index + 1
    progress.total.ready = index + 1


def infer_on(trainer: Any, step_name: str, batch: Any, indices: tuple[int, ...], iterator: Any = None) -> Any:
    """Call a validation, test or prediction step as the loops do, passing `batch_idx` only if the step takes it.

    `indices` is the batch's index, followed by the loader's if there are several loaders. A step that takes
    `dataloader_iter` gets only `iterator`.
    """
    step = getattr(trainer.strategy, step_name)
    if iterator:
        return step(iterator)
    # The loops for validation and for testing build their arguments alike.
    loop = trainer.predict_loop if step_name == "predict_step" else trainer.validate_loop
    batch_index = indices[0]
    loader_index = indices[1] if len(indices) > 1 else None
    kwargs = loop._build_kwargs(batch, batch_index, loader_index)
    return step(*loop._build_step_args_from_hook_kwargs(kwargs, step_name))


def real_optimizers(trainer: Any) -> list[torch.optim.Optimizer]:
    """Return the Trainer's optimizers, without the placeholder that Lightning uses when there is none."""
    return [optimizer for optimizer in trainer.optimizers if type(optimizer).__name__ != "_MockOptimizer"]


# The parts of a live training step.


def closure_maker(trainer: Any) -> tuple[object, str]:
    """Return the method that bundles the step, `zero_grad` and backward for the optimizer, as (owner, attribute)."""
    return trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure"


class StepParts:
    """The parts of the closure that Lightning makes for one training batch, to be called one by one.

    `closure` is what the method of `closure_maker` returned, and `kwargs` are the step's arguments that it was given.
    Calling the closure amounts to this:

        result = parts.result_of(parts.step(parts.batch))
        if parts.zero_grad is not None:
            parts.zero_grad()
        if parts.backward is not None and result.closure_loss is not None:
            parts.backward(result.closure_loss)

    With the parts in hand, a caller can run the step on several micro-batches, or run it again after a failure.
    """

    def __init__(self, trainer: Any, closure: Any, kwargs: dict[str, Any]) -> None:
        self.batch = kwargs["batch"]
        self.zero_grad: Callable[[], None] | None = closure._zero_grad_fn
        """The function that clears the gradients, or None unless the batch is the first of its optimizer step."""
        self.backward: Callable[[torch.Tensor], None] | None = closure._backward_fn
        """The function that runs the backward pass of a loss, with its hooks, or None if Lightning skips backward."""
        self._trainer = trainer
        self._kwargs = kwargs
        self._warning_cache = closure.warning_cache
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization

    def step(self, batch: Any) -> Any:
        """Call `training_step` on a batch, and return its output as it is."""
        # The loop converts the output with this class. An attribute of the instance hides that of the loop's class.
        self._loop.output_result_cls = _UnconvertedOutput
        try:
            return self._loop._training_step({**self._kwargs, "batch": batch})
        finally:
            del self._loop.output_result_cls

    def result_of(self, output: Any) -> Any:
        """Convert a step's output to Lightning's `ClosureResult`.

        The result has `closure_loss`, which is the loss divided by the number of accumulated batches, a detached copy
        of that as `loss`, and the other values that the step returned as `extra`.
        """
        result = self._loop.output_result_cls.from_training_step_output(output, self._trainer.accumulate_grad_batches)
        if result.closure_loss is None:
            self._warning_cache.warn("`training_step` returned `None`. If this was on purpose, ignore this warning...")
        return result


class _UnconvertedOutput:
    """A stand-in for Lightning's `ClosureResult` that leaves a step's output as it is."""

    @staticmethod
    def from_training_step_output(output: Any, normalize: int) -> Any:
        return output


# Hooks and `self.log`.


def hook_callers(package: ModuleType) -> list[tuple[object, str]]:
    """Return the functions that call a hook by name on the callbacks and on the module, each as (owner, attribute)."""
    call = importlib.import_module(f"{package.__name__}.trainer.call")
    return [(call, "_call_callback_hooks"), (call, "_call_lightning_module_hook")]


@contextmanager
def logging_from(module: Any, hook: str | None) -> Iterator[None]:
    """Have `self.log` behave as if it were called from this hook, which decides its defaults."""
    previous_hook = running_hook(module)
    set_running_hook(module, hook)
    try:
        yield
    finally:
        set_running_hook(module, previous_hook)


def running_hook(module: Any) -> str | None:
    """Return the name of the hook that Lightning is running on a module, or None outside any."""
    return module._current_fx_name


def set_running_hook(module: Any, hook: str | None) -> None:
    """Set the name that `running_hook` returns. Lightning does not set it back if a hook raises."""
    vars(module)["_current_fx_name"] = hook


def results_of(trainer: Any) -> Any:
    """Return the collection that the running loop logs into, or None in prediction. Each loop has only one."""
    return trainer._results


def logged_state(results: Any) -> list[dict[str, Any]]:
    """Return the dicts in which `self.log` keeps a loop's values, given what `results_of` returned.

    Each call of `self.log` replaces entries of these dicts, so shallow copies are enough to undo it.
    """
    if results is None:
        return []
    attribute_dicts = [vars(result) for result in results.values()]
    return [results, *attribute_dicts]


def module_internals(package: ModuleType) -> frozenset[str]:
    """Return the names of the attributes that Lightning itself keeps on a LightningModule."""
    # A new module does not have the two attributes for hyperparameters yet.
    return frozenset({*vars(package.LightningModule()), "_hparams", "_hparams_initial"})
