"""Private Lightning names for running a step by hand, on a Trainer that is built but never fitted."""

import importlib
from collections import OrderedDict
from collections.abc import Callable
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


def closure_over_pieces(
    run: Callable[..., tuple[Any, Any]], make: Callable[..., Any], kwargs: dict[str, Any], *args: Any
) -> Any:
    """A closure that calls `run(batch, step)` for its loss and other outputs, and `step(piece, clears)` gives those."""

    def step(piece: Any, clears: bool) -> tuple[Any, Any]:
        closure = make({**kwargs, "batch": piece}, *args)
        closure._zero_grad_fn = closure._zero_grad_fn if clears else None
        result = closure.closure()
        return result.loss, result.extra

    whole = make(kwargs, *args)
    result_type = importlib.import_module(type(whole).__module__).ClosureResult
    whole.closure = lambda *_, **__: _result(result_type, *run(kwargs["batch"], step))
    return whole


def _result(result_type: Any, loss: Any, extra: Any) -> Any:
    return result_type(loss, extra=extra)


def weigh_logs_by(trainer: Any, batch: Any) -> None:
    """Have `self.log` take its batch size from this batch, as the loops do before each step."""
    if (results := trainer._results) is not None:
        results.batch, results.batch_size = batch, None
