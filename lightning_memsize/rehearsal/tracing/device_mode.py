"""How hollow tensors look from Python: on the target device, and with contents on request."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch
from lightning_memsize._compat.torch_dispatch import (
    default_device_type,
    function_mode_is_active,
    is_inferring_shapes,
    tree_map_only,
)
from lightning_memsize._compat.torch_tensors import (
    WRAPPER_OPTIONS,
    as_class_of,
    is_device_parser,
    no_torch_function,
    subclasses_handle_functions,
    wrapper_maker,
)
from lightning_memsize.rehearsal.tracing.context import LeavesTheDevice, TraceContext
from lightning_memsize.rehearsal.tracing.hollow import slot_of

_CPU = torch.device("cpu")
# Without `device=`, these make a tensor on the host.
FACTORIES = {
    getattr(torch, name)
    for name in (
        *("empty", "empty_strided", "zeros", "ones", "full", "eye", "arange", "linspace", "logspace", "scalar_tensor"),
        *("rand", "randn", "randint", "randperm", "tril_indices", "triu_indices", "hann_window", "hamming_window"),
        *("bartlett_window", "blackman_window", "kaiser_window"),
    )
}
_MOST_READ_IN_A_HOOK = 1 << 20
Function = Callable[..., Any]
FROM_DATA: set[Function] = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


@dataclass(frozen=True)
class FakePointer:
    """In place of a data pointer: good for comparing tensors, and refused by any kernel that wants to follow it."""

    storage: int
    offset_bytes: int

    def __mod__(self, alignment: int) -> int:
        return self.offset_bytes % alignment


def _getter(name: str) -> Function:
    return getattr(Tensor, name).__get__


class DeviceMode(TorchFunctionMode):
    def __init__(self, context: TraceContext) -> None:
        super().__init__()
        self._context, self._device = context, (device := context.device)
        context.showing_devices = self.resumed
        self.counts_what_moves = False
        """On a CPU target: count a tensor from the moment that it is "moved", though that copies nothing."""
        self.default_device: torch.device | None = None
        """For tensors that are made without one, whatever torch's own default is."""
        self._handlers: dict[Function, Function] = {
            Tensor.to: self._to,
            Tensor.cuda: self._cuda,
            Tensor.cpu: lambda function, tensor, **options: self._move(tensor, _CPU, options),
            Tensor.type_as: lambda function, tensor, other: self._to(function, tensor, other),
            Tensor.type: self._type,
            Tensor.pin_memory: lambda function, tensor, *args, **kwargs: tensor,
            Tensor.share_memory_: lambda function, tensor: tensor,
            Tensor.data_ptr: self._address,
            Tensor.__deepcopy__: self._deepcopy,
            Tensor.__repr__: lambda function, tensor, **options: f"tensor(..., size={tuple(tensor.shape)})",
        }
        for name in ("tolist", "numpy", "__array__", "__float__", "__int__", "__index__"):
            self._handlers[getattr(Tensor, name)] = self._read
        self._handlers.update(dict.fromkeys(FROM_DATA, self._from_data))
        if device.type != "cpu":
            answers: dict[Function, Function] = {
                _getter("device"): lambda place: place,
                _getter("is_cpu"): lambda place: place.type == "cpu",
                _getter(f"is_{device.type}"): lambda place: place.type != "cpu",
                Tensor.get_device: lambda place: -1 if place.type == "cpu" else place.index,
            }
            for getter, answer in answers.items():
                self._handlers[getter] = lambda function, tensor, answer=answer: answer(self._device_of(tensor))

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_inferring_shapes():
            return function(*args, **(kwargs or {}))
        for kind in types if types and subclasses_handle_functions() else ():
            # A subclass comes first, so that its own code sees the devices. What it passes on comes back here.
            if kind is not Tensor and not kind.__module__.startswith("torch."):
                with self:
                    result = kind.__torch_function__(function, types, args, kwargs or {})
                if result is not NotImplemented:
                    return result
        handler = self._handlers.get(function)
        if handler is not None:
            return handler(function, *args, **(kwargs or {}))
        if not kwargs:
            return self._create(function, *args) if function in FACTORIES else function(*args)
        if function in FACTORIES or (kwargs.get("device") is not None and not is_device_parser(function)):
            return self._create(function, *args, **kwargs)
        return function(*args, **kwargs)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Enter the mode again, for the user's code that torch calls back while it is busy with the outer call."""
        with contextlib.nullcontext() if function_mode_is_active(self) else self:
            yield

    def hollow_wrappers(self) -> contextlib.AbstractContextManager[object]:
        """A wrapper is on the CPU like the tensors in it, whatever device they showed to its constructor."""

        def make(original: Function, *args: Any, **kwargs: Any) -> Tensor:
            if self._context.compiling:
                return original(*args, **kwargs)
            kwargs = dict(zip(WRAPPER_OPTIONS, args[2:], strict=False)) | kwargs
            if kwargs.get("device") is not None and _as_device(kwargs["device"]).type != "meta":
                kwargs["device"] = _CPU
            # Autograd aborts the process if it is told of a device that is not there.
            return original(*args[:2], **kwargs | {"dispatch_device": False})

        return patch(Effect.HOLLOW_WRAPPERS, *wrapper_maker(), make)

    def unnoticed(self) -> contextlib.AbstractContextManager[object]:
        """Hide this mode from transformer layers, which leave their fused inference path if they see any."""

        def has_override(original: Function, arguments: Any) -> bool:
            others = [item for item in arguments if type(item) not in (Tensor, torch.nn.Parameter)]
            return any(hasattr(item, "__torch_function__") for item in others) and bool(original(others))

        # MPS has no such path, which the layers cannot tell from the CPU that it is rehearsed as.
        if self._context.target.kind == "mps":
            return contextlib.nullcontext()
        return patch(Effect.HIDDEN_MODE, torch.overrides, "has_torch_function", has_override)

    def _device_of(self, tensor: Tensor) -> torch.device:
        with no_torch_function():
            return self._device if self._context.on_target(tensor) else tensor.device

    def _is_target(self, device: torch.device) -> bool:
        if device.type == self._device.type == "cuda" and device.index not in (None, 0, self._device.index):
            self._context.note("The step uses more than one GPU. All of its tensors are counted on one.")
        if self._context.target.gpu:
            return device.type != "cpu"  # Code that picks this machine's MPS would pick the card on another.
        # MPS shares the host's memory, and is rehearsed as a CPU. So is a run on a GPU that is planned for a CPU.
        return True

    def _default(self) -> torch.device:
        return self.default_device or (self._device if default_device_type() == self._device.type == "cuda" else _CPU)

    def _create(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        device = _as_device(kwargs.get("device") if kwargs.get("device") is not None else self._default())
        if device.type == "meta" or function is torch.device:
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        with self._context.placing(self._is_target(device)):
            return function(*args, **{**kwargs, "device": _CPU})

    def _from_data(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not args:
            return self._create(function, **kwargs)
        *owner, data = args[:2] if function is Tensor.new_tensor else args[:1]
        rest = args[len(owner) + 1 :]
        like = owner[0] if owner else data
        if kwargs.get("device") is None and isinstance(like, Tensor):
            kwargs["device"] = self._device_of(like)
        if isinstance(data, Tensor):
            moved = self._move(data, _as_device(kwargs.pop("device")), {})
            return function(*owner, moved, *rest, **kwargs)
        # torch reads tensors inside a list with every mode switched off.
        data = tree_map_only(Tensor, lambda tensor: self._context.read(tensor)[0], data)
        return self._create(function, *owner, data, *rest, **kwargs)

    def _cuda(
        self, function: Function, tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any
    ) -> Tensor:
        return self._move(tensor, _as_device("cuda" if device is None else device), options)

    def _type(self, function: Function, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A class such as `torch.cuda.FloatTensor`, or its name, stands for a device as well."""
        if dtype is None:
            return function(tensor).replace(
                "torch.", "torch.cuda." if self._device_of(tensor).type == "cuda" else "torch."
            )
        if (kind := tensor_class_of(dtype)) is None:
            return function(tensor, dtype, *args, **kwargs)
        return self._move(tensor, _as_device("cuda" if kind.is_cuda else "cpu"), {"dtype": kind.dtype})

    def _to(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        options = {key: kwargs[key] for key in ("dtype", "copy", "memory_format") if kwargs.get(key) is not None}
        device = None
        for value in (*args, kwargs.get("device"), kwargs.get("other")):
            if isinstance(value, Tensor):
                device, options["dtype"] = self._device_of(value), value.dtype
            elif isinstance(value, torch.dtype | type):
                options["dtype"] = value
            elif value is not None and not isinstance(value, bool):
                device = _as_device(value)
        if device is None or device.type == "meta":
            return function(tensor, *args, **kwargs)
        return self._move(tensor, device, options)

    def _move(self, tensor: Tensor, device: torch.device, options: dict[str, Any]) -> Tensor:
        context, wanted = self._context, self._is_target(device)
        if torch.nn.parameter.is_lazy(tensor):  # It has no shape to ask for, but its placeholder does.
            with no_torch_function():
                tensor.data = self._move(tensor.data, device, options)
            return tensor
        if wanted and self._device.type == "cpu":
            if self.counts_what_moves:
                context.ledger.place(tensor)
            return Tensor.to(tensor, **options) if options else tensor
        if wanted != context.on_target(tensor):
            options = {**options, "copy": True}
        with context.placing(wanted):
            return Tensor.to(tensor, **options) if options else tensor

    def _read(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if (self._context.in_hook or self._context.reads_little) and tensor.numel() > _MOST_READ_IN_A_HOOK:
            raise LeavesTheDevice
        real, contents = self._context.read(tensor)
        with self._context.paused():
            # A copy, so that writing to an array cannot change what a later read gets.
            return function(real if contents.storage is None else real.clone(), *args, **kwargs)

    def _address(self, function: Function, tensor: Tensor) -> FakePointer | int:
        with no_torch_function():
            slot = slot_of(tensor)
            return (
                function(tensor)
                if slot is None
                else FakePointer(id(slot), int(tensor.storage_offset()) * tensor.element_size())
            )

    def _deepcopy(self, function: Function, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        """Clone a hollow tensor. torch's own way copies the storage, and an error there can crash the process later."""
        with no_torch_function():
            copy = as_class_of(tensor, tensor.detach().clone())
        vars(copy).update(vars(tensor))
        return copy


def _as_device(value: Any) -> torch.device:
    return torch.device("cuda", value) if isinstance(value, int) else torch.device(value)


def tensor_class_of(dtype: Any) -> Any:
    """The class that an argument of `Tensor.type` is or names, or None for a dtype."""
    kind = attrgetter(dtype.removeprefix("torch."))(torch) if isinstance(dtype, str) else dtype
    return kind if isinstance(getattr(kind, "is_cuda", None), bool) else None
