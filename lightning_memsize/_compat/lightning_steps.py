"""Private Lightning names for running a step by hand, on a Trainer that is built but never fitted."""

import importlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch


def entry_point_loader(package: ModuleType) -> tuple[object, str]:
    """What builds other packages' callbacks for every new Trainer, as (owner, attribute). A fake one must have none."""
    connector = importlib.import_module(f"{package.__name__}.trainer.connectors.callback_connector")
    return connector, "_load_external_callbacks"


def attach(trainer: Any, module: Any, datamodule: Any, device: torch.device, batches: int) -> None:
    """What `Trainer._run` and the data connector do before the first hook."""
    trainer.strategy.connect(module)
    trainer.strategy._root_device = device  # Given later than at construction, which would look for the GPU.
    module.trainer = trainer
    trainer.datamodule = datamodule
    if datamodule is not None:
        datamodule.trainer = trainer
    connector = importlib.import_module(type(trainer._data_connector).__module__)
    trainer._data_connector._datahook_selector = connector._DataHookSelector(module, datamodule)
    trainer.fit_loop.max_batches = batches


def transfer(trainer: Any, batch: Any, loader_index: int) -> Any:
    """The three steps that each loop takes between fetching a batch and `on_*_batch_start`."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_index)


def train_on(trainer: Any, batch: Any, index: int, shown: int, iterator: Any = None) -> Any:
    """Forward, backward and, unless it accumulates, the optimizer step, as `_TrainingEpochLoop.advance` runs them.

    The step is `shown` another index than the one that decides that.
    """
    loop = trainer.fit_loop.epoch_loop
    kwargs = OrderedDict(any=iterator) if iterator else loop._build_kwargs(OrderedDict(), batch, shown)
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.run(trainer.optimizers[0], index, kwargs)
    return loop.manual_optimization.run(kwargs)


def set_batch_index(trainer: Any, index: int) -> None:
    """Set the counter from which the loop decides whether a batch ends in an optimizer step."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.current.ready = progress.total.ready = index + 1


def infer_on(trainer: Any, step_name: str, batch: Any, indices: tuple[int, ...], iterator: Any = None) -> Any:
    """Call an inference step as the loops do, passing `batch_idx` only if the step takes it."""
    if iterator:
        return getattr(trainer.strategy, step_name)(iterator)
    loop = trainer.predict_loop if step_name == "predict_step" else trainer.validate_loop
    kwargs = loop._build_kwargs(batch, indices[0], indices[1] if len(indices) > 1 else None)
    return getattr(trainer.strategy, step_name)(*loop._build_step_args_from_hook_kwargs(kwargs, step_name))


def real_optimizers(trainer: Any) -> list[torch.optim.Optimizer]:
    """The Trainer's optimizers, without the placeholder that Lightning uses when there is none."""
    return [optimizer for optimizer in trainer.optimizers if type(optimizer).__name__ != "_MockOptimizer"]


def closure_maker(trainer: Any) -> tuple[object, str]:
    """What bundles the step, `zero_grad` and backward for the optimizer, as (owner, attribute)."""
    return trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure"


class StepParts:
    """The parts of the closure that Lightning makes for one training batch, to be called one by one."""

    def __init__(self, trainer: Any, closure: Any, kwargs: dict[str, Any]) -> None:
        self.batch = kwargs["batch"]
        self.zero_grad: Callable[[], None] | None = closure._zero_grad_fn
        """None unless the batch is the first of its optimizer step."""
        self.backward: Callable[[torch.Tensor], None] | None = closure._backward_fn
        self._trainer, self._kwargs, self._warnings = trainer, kwargs, closure.warning_cache
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization

    def step(self, batch: Any) -> Any:
        """Call `training_step` on this batch, and return its output as it is."""
        self._loop.output_result_cls = _Unread
        try:
            return self._loop._training_step({**self._kwargs, "batch": batch})
        finally:
            del self._loop.output_result_cls

    def result_of(self, output: Any) -> Any:
        """Return the output as `closure_loss`, divided by the accumulation, a detached `loss`, and `extra`."""
        result = self._loop.output_result_cls.from_training_step_output(output, self._trainer.accumulate_grad_batches)
        if result.closure_loss is None:
            self._warnings.warn("`training_step` returned `None`. If this was on purpose, ignore this warning...")
        return result


class _Unread:
    @staticmethod
    def from_training_step_output(output: Any, normalize: int) -> Any:
        return output


def hook_callers(package: ModuleType) -> list[tuple[object, str]]:
    """Return what calls a hook by name on the callbacks and on the module, each as (owner, attribute)."""
    call = importlib.import_module(f"{package.__name__}.trainer.call")
    return [(call, "_call_callback_hooks"), (call, "_call_lightning_module_hook")]


@contextmanager
def logging_from(module: Any, hook: str | None) -> Iterator[None]:
    """Have `self.log` take its defaults from this hook."""
    earlier = running_hook(module)
    set_running_hook(module, hook)
    try:
        yield
    finally:
        set_running_hook(module, earlier)


def running_hook(module: Any) -> str | None:
    return module._current_fx_name


def set_running_hook(module: Any, hook: str | None) -> None:
    """Lightning does not set the name back if a hook raises."""
    vars(module)["_current_fx_name"] = hook


def results_of(trainer: Any) -> Any:
    """Return what the running loop logs into, or None in prediction. It is the same object for the whole run."""
    return trainer._results


def logged_state(results: Any) -> list[dict[str, Any]]:
    """Return the dicts in which `self.log` keeps a loop's values. It replaces their entries at each call."""
    return [] if results is None else [results, *(vars(each) for each in results.values())]


def module_internals(package: ModuleType) -> frozenset[str]:
    """Return the attributes that every LightningModule has."""
    return frozenset({*vars(package.LightningModule()), "_hparams", "_hparams_initial"})
