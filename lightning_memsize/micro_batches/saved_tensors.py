"""Copies of the values of tensors, for writing them back after a step has changed them."""

from collections.abc import Collection, Iterable

import torch

from lightning_memsize.inputs.cutting.module_state import tensors_by_name


class SavedTensors:
    """Copies of tensors that a step may change in place, or by assigning to their `data`."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._saved = [(tensor, tensor.data, tensor.detach().clone()) for tensor in tensors]
        self.ids = {id(tensor) for tensor, _, _ in self._saved}

    def restore(self) -> None:
        """Give each tensor its earlier memory and values again."""
        for tensor, data, values in self._saved:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
            write_back(tensor, values)


class KeptTensors:
    """Copies of the tensors that each call of the step updates whatever the batch holds, such as a moving average.

    They are put back before each micro-batch after the first, so that the batch as a whole updates them once. They are
    found by name, since the step may have assigned a new tensor to an attribute.
    """

    def __init__(self, module: torch.nn.Module, names: Collection[str]) -> None:
        self._module = module
        self._saved: dict[str, tuple[torch.Tensor, int]] = {}
        """The values and the address of each tensor, by its name."""
        if names:
            for name, tensor in tensors_by_name(module).items():
                if name in names:
                    self._saved[name] = (tensor.detach().clone(), tensor.data_ptr())

    def restore(self) -> None:
        """Give the saved values to the tensors that now have the names."""
        if not self._saved:
            return
        tensors = tensors_by_name(self._module)
        for name, (values, address) in self._saved.items():
            tensor = tensors[name]
            if tensor.data_ptr() == address:
                tensor.data.copy_(values)
            else:
                tensor.data = values.clone()


def write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Write the values into the tensor. One that has them is left alone, as an expanded tensor cannot be written to."""
    if tensor.is_meta or torch.equal(tensor, values):
        return
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)
