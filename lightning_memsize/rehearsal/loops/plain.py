"""A plain `nn.Module` as a LightningModule, so that both are rehearsed by the same loop."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule

from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.records.trace import Stage


class PlainModule(LightningModule):
    """The steps and the optimizer of a usual training script, around the user's model.

    `make_optimizer` and `loss_fn` are the job's. Where one is None, something usual is assumed and `note` is told.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        stage: Stage,
        make_optimizer: Callable[..., Any] | None,
        loss_fn: Callable[..., torch.Tensor] | None,
        note: Callable[[str], None],
    ) -> None:
        super().__init__()
        self.model = model
        self.make_optimizer = make_optimizer
        self.loss_fn = loss_fn
        self.note = note
        # Pretrained models are loaded in eval mode, and a training script would switch them over.
        if stage == "fit" and not model.training:
            model.train()

    def configure_optimizers(self) -> Any:
        if not any(weight.requires_grad for weight in self.parameters()):
            return None
        if self.make_optimizer is None:
            self.note("No optimizer was given, so AdamW is assumed.")
            return torch.optim.AdamW(self.model.parameters())
        optimizer = self.make_optimizer(self.model.parameters())
        if isinstance(optimizer, torch.optim.Optimizer) and not self._is_trained_by(optimizer):
            raise Untraceable("`optimizer` must build a new optimizer from the parameters that it is given")
        return optimizer

    def _is_trained_by(self, optimizer: torch.optim.Optimizer) -> bool:
        """Return whether the optimizer holds any of this module's weights."""
        trained_ids: set[int] = set()
        for group in optimizer.param_groups:
            trained_ids.update(id(weight) for weight in group["params"])
        return any(id(weight) in trained_ids for weight in self.parameters())

    def training_step(self, batch: Any) -> torch.Tensor:
        if self.loss_fn is not None:
            return self.loss_fn(self.model, batch)
        output = self(batch)
        # Models of transformers return their own loss if the batch has labels.
        loss = output.get("loss") if isinstance(output, Mapping) else None
        if isinstance(loss, torch.Tensor):
            return loss
        self.note("No loss_fn was given, so the loss is assumed to be the sum of the outputs.")
        differentiable = [tensor for tensor in tensors_in(output, objects=False) if tensor.requires_grad]
        if not differentiable:
            raise Untraceable('no output needs a gradient. Give a loss_fn, or for inference use stage="predict"')
        return torch.stack([tensor.sum() for tensor in differentiable]).sum()

    def validation_step(self, batch: Any) -> Any:
        if self.loss_fn is not None:
            return self.loss_fn(self.model, batch)
        return self(batch)

    test_step = validation_step
    predict_step = validation_step

    def forward(self, batch: Any) -> Any:
        """Call the model with the batch spread over its arguments, leaving out targets that it has no place for."""
        is_sequence = type(batch) in (tuple, list)
        if isinstance(self.model, torch.jit.ScriptModule):
            # A scripted `forward` has no signature to read.
            arguments = batch if is_sequence else (batch,)
            return self.model(*arguments)
        signature = inspect.signature(self.model.forward)
        if isinstance(batch, Mapping) and _accepts_keywords(signature, batch):
            return self.model(**batch)
        if is_sequence:
            return self.model(*self._positional_arguments(signature, batch))
        return self.model(batch)

    def _positional_arguments(self, signature: inspect.Signature, batch: Sequence[Any]) -> Sequence[Any]:
        """Return the items of the batch that fill the required arguments, or all items if any number will do."""
        parameters = signature.parameters.values()
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
            return batch
        named = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
        required = [parameter for parameter in named if parameter.default is parameter.empty]
        if not required:
            return batch
        if len(required) < min(len(batch), len(named)):
            self.note("Only the required arguments of forward are filled from the batch. Use a dict for the others.")
        return batch[: len(required)]


def _accepts_keywords(signature: inspect.Signature, keywords: Mapping[str, Any]) -> bool:
    try:
        signature.bind(**keywords)
    except TypeError:
        return False
    return True
