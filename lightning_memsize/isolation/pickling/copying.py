"""This module has the pickler that copies objects within one process, for a rehearsal that cannot have a fork."""

import types
from typing import Any

import numpy as np
import torch

from lightning_memsize._compat.torch_compile import is_compiler
from lightning_memsize.isolation.pickling.graph import ReduceValue
from lightning_memsize.isolation.pickling.objects import ObjectPickler
from lightning_memsize.isolation.pickling.placeholder import Placeholder
from lightning_memsize.isolation.pickling.tensors import is_wrapper, reduce_tensor, reduce_wrapper
from lightning_memsize.records.trace import Block
from lightning_memsize.units import MIB

_LARGEST_COPIED_ARRAY_BYTES = MIB
# A Block compares by identity, and the hollow storage that it stands for is shared too.
_SHARED_CLASSES = (type, types.ModuleType, types.CodeType, torch.UntypedStorage, Placeholder, Block)


class Copier(ObjectPickler):
    """A pickler whose output is loaded in the same process, with its `external_objects` as they are.

    Each tensor becomes a new leaf over the same storage. Classes, modules, code, large arrays and whatever cannot be
    pickled are shared with the original, and not copied.
    """

    def reduce_object(self, value: Any) -> ReduceValue | None:
        cls = type(value)
        if issubclass(cls, torch.Tensor):
            if is_wrapper(value):
                return reduce_wrapper(value, value.device, value.requires_grad)
            return reduce_tensor(value, self.refer_to(value.data), value.requires_grad)
        if issubclass(cls, np.ndarray):
            return self._copy_or_share_array(value)
        if issubclass(cls, _SHARED_CLASSES) or is_compiler(value):
            return self.share(value)
        reduced = super().reduce_object(value)
        if reduced is None:  # Its name would lead to the same object.
            return self.share(value)
        return reduced

    def reduce_failed_object(self, value: Any) -> ReduceValue:
        return self.share(value)

    def _copy_or_share_array(self, array: np.ndarray) -> ReduceValue:
        """Copy a small array within the limit. Share any other, and an instance of a subclass such as `memmap`."""
        largest_bytes = min(_LARGEST_COPIED_ARRAY_BYTES, self.room_bytes())
        if type(array) is not np.ndarray or array.nbytes > largest_bytes:
            return self.share(array)
        self.limit_bytes -= array.nbytes
        return self.share(array.copy(order="K"))
