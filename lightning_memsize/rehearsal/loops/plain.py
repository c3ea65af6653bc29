"""A plain `nn.Module` as a LightningModule, so that both are rehearsed by the same loop."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule

from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.records.trace import Stage


class PlainModule(LightningModule):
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
        self.make_optimizer, self.loss_fn, self.note = make_optimizer, loss_fn, note
        # Pretrained models are loaded in eval mode, and a training script would switch them over.
        if stage == "fit" and not model.training:
            model.train()

    def configure_optimizers(self) -> Any:
        if not any(weight.requires_grad for weight in self.parameters()):
            return None
        if self.make_optimizer is not None:
            optimizer = self.make_optimizer(self.model.parameters())
            if isinstance(optimizer, torch.optim.Optimizer):
                held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
                if held.isdisjoint(map(id, self.parameters())):
                    raise Untraceable("`optimizer` must build a new optimizer from the parameters that it is given")
            return optimizer
        self.note("No optimizer was given, so AdamW is assumed.")
        return torch.optim.AdamW(self.model.parameters())

    def training_step(self, batch: Any) -> torch.Tensor:
        if self.loss_fn is not None:
            return self.loss_fn(self.model, batch)
        output = self(batch)
        loss = output.get("loss") if isinstance(output, Mapping) else None
        if isinstance(loss, torch.Tensor):
            return loss
        self.note("No loss_fn was given, so the loss is assumed to be the sum of the outputs.")
        if not (outputs := [tensor for tensor in tensors_in(output, objects=False) if tensor.requires_grad]):
            raise Untraceable('no output needs a gradient. Give a loss_fn, or for inference use stage="predict"')
        return torch.stack([tensor.sum() for tensor in outputs]).sum()

    def validation_step(self, batch: Any) -> Any:
        return self(batch) if self.loss_fn is None else self.loss_fn(self.model, batch)

    test_step = predict_step = validation_step

    def forward(self, batch: Any) -> Any:
        """Call the model with the batch spread over its arguments, leaving out targets that it has no place for."""
        if isinstance(self.model, torch.jit.ScriptModule):
            return self.model(*batch) if type(batch) in (tuple, list) else self.model(batch)
        signature = inspect.signature(self.model.forward)
        parameters = signature.parameters.values()
        if isinstance(batch, Mapping):
            try:
                signature.bind(**batch)
            except TypeError:
                return self.model(batch)
            return self.model(**batch)
        if type(batch) not in (tuple, list):
            return self.model(batch)
        if any(item.kind is item.VAR_POSITIONAL for item in parameters):
            return self.model(*batch)
        required = [item for item in parameters if item.default is item.empty and item.kind is not item.VAR_KEYWORD]
        if 0 < len(required) < min(len(batch), sum(item.kind is not item.VAR_KEYWORD for item in parameters)):
            self.note("Only the required arguments of forward are filled from the batch. Use a dict for the others.")
        return self.model(*batch[: len(required) or None])
