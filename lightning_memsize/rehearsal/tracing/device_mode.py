"""How hollow tensors look from Python: on the target device, and with contents on request."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from lightning_memsize.rehearsal.tracing.transfers import count_buffers, transfer

Function = Callable[..., Any]

FACTORIES: set[Function] = {
    torch.empty,
    torch.empty_strided,
    torch.zeros,
    torch.ones,
    torch.full,
    torch.eye,
    torch.arange,
    torch.linspace,
    torch.logspace,
    torch.scalar_tensor,
    torch.rand,
    torch.randn,
    torch.randint,
    torch.randperm,
    torch.tril_indices,
    torch.triu_indices,
    torch.hann_window,
    torch.hamming_window,
    torch.bartlett_window,
    torch.blackman_window,
    torch.kaiser_window,
}
"""The functions that make a tensor from no other. Without `device=`, they make it on the default device."""

FROM_DATA: set[Function] = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
"""The functions that make a tensor from Python data, an array or another tensor."""

# These methods read a tensor's memory directly, so no op tells the recorder of them.
_READING_METHODS = ("tolist", "numpy", "__array__", "__float__", "__int__", "__index__")
# A hook, or another package's Python kernel, is stopped if it reads a tensor with more elements than this.
_MOST_ELEMENTS_READ = 1 << 20
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class FakePointer:
    """The data pointer of a hollow tensor. Code can compare it and check its alignment, but no kernel can follow it."""

    storage: int
    """A number that tells the tensor's storage from every other."""
    offset_bytes: int

    def __mod__(self, alignment: int) -> int:
        return self.offset_bytes % alignment


class DeviceMode(TorchFunctionMode):
    """Makes hollow tensors, which are really on the CPU, behave in Python as if they were on the target device.

    This is a function mode, so it sees each call of torch's Python API before autograd and the recorder do. It passes
    most calls on unchanged, and steps in for three kinds:

    - A call that makes or moves a tensor, such as `torch.zeros(8, device="cuda")` or `tensor.cuda()`, is rewritten to
      stay on the CPU. Meanwhile `TraceContext.placing` tells the recorder whether the result counts on the target. A
      move between the host and a GPU becomes a copy.
    - A question such as `tensor.device` or `tensor.is_cuda` is answered from the tensor's Slot.
    - A call that would reach a tensor's memory without an op, such as `tolist()`, `numpy()` or `data_ptr()`, gets
      computed contents or a stand-in.

    Each handler takes the function that was called, and then that call's arguments. torch switches the mode off while a
    handler runs, and so for all of `backward()`. Code that torch calls back from there needs `resumed`.
    """

    def __init__(self, context: TraceContext) -> None:
        super().__init__()
        self._context = context
        self._device = context.device
        self.counts_moved_tensors = False
        """On a CPU target, count a tensor from the moment that it is "moved", though that copies nothing."""
        self.default_device: torch.device | None = None
        """If set, the device of tensors that are made without one, whatever torch's own default is."""
        self._handlers = self._make_handlers()
        context.resume_device_mode = self.resumed

    def _make_handlers(self) -> dict[Function, Function]:
        """Return the handler of each function that always needs one."""
        handlers: dict[Function, Function] = {
            Tensor.to: self._to,
            Tensor.type_as: self._to,
            Tensor.cuda: self._cuda,
            Tensor.cpu: self._cpu,
            Tensor.type: self._type,
            Tensor.pin_memory: _leave_unchanged,
            Tensor.share_memory_: _leave_unchanged,
            Tensor.data_ptr: _data_pointer,
            Tensor.__deepcopy__: _deepcopy,
            Tensor.__repr__: _repr_without_contents,
        }
        for name in _READING_METHODS:
            handlers[getattr(Tensor, name)] = self._read
        for function in FROM_DATA:
            handlers[function] = self._from_data
        if self._device.type != "cpu":
            handlers[_property_getter("device")] = self._get_device
            handlers[_property_getter("is_cpu")] = self._is_on_cpu
            handlers[_property_getter(f"is_{self._device.type}")] = self._is_off_cpu
            handlers[Tensor.get_device] = self._get_device_index
            handlers[Tensor.copy_] = self._copy_into
        return handlers

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # This method runs for every call of torch's API, attribute reads included.
        if is_inferring_shapes():
            return function(*args, **(kwargs or {}))

        if types and subclasses_handle_functions():
            # Another package's subclass comes first, with this mode on, so that its own code sees the devices.
            # What it passes on comes back here.
            for tensor_class in types:
                if tensor_class is Tensor or tensor_class.__module__.startswith("torch."):
                    continue
                with self:
                    result = tensor_class.__torch_function__(function, types, args, kwargs or {})
                if result is not NotImplemented:
                    return result

        handler = self._handlers.get(function)
        if handler is not None:
            return handler(function, *args, **(kwargs or {}))
        if function in FACTORIES:
            return self._create(function, *args, **(kwargs or {}))
        if not kwargs:
            return function(*args)
        if kwargs.get("device") is not None and not is_device_parser(function):
            return self._create(function, *args, **kwargs)
        return function(*args, **kwargs)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Enter the mode again, for the user's code that torch calls back while it is busy with the outer call."""
        if function_mode_is_active(self):
            yield
        else:
            with self:
                yield

    def hollow_wrappers(self) -> AbstractContextManager[object]:
        """Keep each new wrapper tensor on the CPU like the tensors in it, whatever device they showed its class."""

        def make_wrapper(original: Function, *args: Any, **kwargs: Any) -> Tensor:
            if self._context.compiling:
                return original(*args, **kwargs)
            class_and_size = args[:2]
            options = dict(zip(WRAPPER_OPTIONS, args[2:], strict=False)) | kwargs
            device = options.get("device")
            if device is not None and _as_device(device).type != "meta":
                options["device"] = _CPU
            # Autograd aborts the process if it is told of a device that is not there.
            options["dispatch_device"] = False
            return original(*class_and_size, **options)

        return patch(Effect.HOLLOW_WRAPPERS, *wrapper_maker(), make_wrapper)

    def hidden_from_fast_paths(self) -> AbstractContextManager[object]:
        """Hide this mode from transformer layers, which leave their fused inference path if they see any mode."""

        def has_torch_function(original: Function, arguments: Any) -> bool:
            others = [argument for argument in arguments if type(argument) not in (Tensor, torch.nn.Parameter)]
            has_subclass = any(hasattr(argument, "__torch_function__") for argument in others)
            return has_subclass and bool(original(others))

        # MPS has no such path. It is rehearsed as a CPU, which has one, so there the layers must see the mode.
        if self._context.target.kind == "mps":
            return nullcontext()
        return patch(Effect.HIDDEN_MODE, torch.overrides, "has_torch_function", has_torch_function)

    # Where tensors are.

    def _device_of(self, tensor: Tensor) -> torch.device:
        """Return the device that the step is to see for the tensor."""
        with no_torch_function():
            return self._device if self._context.on_target(tensor) else tensor.device

    def _get_device(self, function: Function, tensor: Tensor) -> torch.device:
        return self._device_of(tensor)

    def _is_on_cpu(self, function: Function, tensor: Tensor) -> bool:
        return self._device_of(tensor).type == "cpu"

    def _is_off_cpu(self, function: Function, tensor: Tensor) -> bool:
        return self._device_of(tensor).type != "cpu"

    def _get_device_index(self, function: Function, tensor: Tensor) -> int:
        device = self._device_of(tensor)
        return -1 if device.type == "cpu" else device.index  # -1 is torch's own answer for the CPU.

    def _means_target(self, device: torch.device) -> bool:
        """Return whether a device that the step names stands for the target, and note if it is a second GPU."""
        both_are_cuda = device.type == "cuda" and self._device.type == "cuda"
        if both_are_cuda and device.index not in (None, 0, self._device.index):
            self._context.note("The step uses more than one GPU. All of its tensors are counted on one.")
        if self._context.target.gpu:
            # Code that picks this machine's MPS would pick the GPU on another machine.
            return device.type != "cpu"
        # MPS shares the host's memory, and is rehearsed as a CPU. So is a run on a GPU that is planned for a CPU.
        return True

    def _device_for_new_tensors(self) -> torch.device:
        """Return the device of a tensor that is made without one."""
        if self.default_device is not None:
            return self.default_device
        if self._device.type == "cuda" and default_device_type() == "cuda":
            return self._device
        return _CPU

    # Making tensors.

    def _create(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that takes `device=` for the CPU, and count its result where it was meant to be."""
        named_device = kwargs.get("device")
        device = _as_device(self._device_for_new_tensors() if named_device is None else named_device)
        if device.type == "meta" or function is torch.device:
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        kwargs["device"] = _CPU
        with self._context.placing(self._means_target(device)):
            return function(*args, **kwargs)

    def _from_data(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Handle `torch.tensor` and the other functions of FROM_DATA."""
        if not args:
            return self._create(function, **kwargs)
        # In `tensor.new_tensor(data)`, the data comes second.
        data_position = 1 if function is Tensor.new_tensor and len(args) > 1 else 0
        before_data = args[:data_position]
        data = args[data_position]
        after_data = args[data_position + 1 :]

        if kwargs.get("device") is None and isinstance(args[0], Tensor):
            kwargs["device"] = self._device_of(args[0])
        if isinstance(data, Tensor):
            moved = self._move(data, _as_device(kwargs.pop("device")), {})
            return function(*before_data, moved, *after_data, **kwargs)
        # torch reads tensors inside a list with every mode switched off, so it must be given real ones.
        real_data = tree_map_only(Tensor, lambda tensor: self._context.read(tensor)[0], data)
        return self._create(function, *before_data, real_data, *after_data, **kwargs)

    # Moving tensors.

    def _to(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """Handle `to` and `type_as`, whose arguments may be a device, a dtype, or a tensor that stands for both."""
        options = {key: kwargs[key] for key in ("dtype", "copy", "memory_format") if kwargs.get(key) is not None}
        flags = [argument for argument in args if isinstance(argument, bool)]
        non_blocking = flags[0] if flags else kwargs.get("non_blocking", False)
        device = None
        for argument in (*args, kwargs.get("device"), kwargs.get("other")):
            if isinstance(argument, Tensor):
                device = self._device_of(argument)
                options["dtype"] = argument.dtype
            elif isinstance(argument, torch.dtype | type):
                options["dtype"] = argument
            elif argument is not None and not isinstance(argument, bool):
                device = _as_device(argument)
        if device is None or device.type == "meta":
            return function(tensor, *args, **kwargs)
        return self._move(tensor, device, options, non_blocking)

    def _cuda(
        self, function: Function, tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any
    ) -> Tensor:
        return self._move(tensor, _as_device("cuda" if device is None else device), options, non_blocking)

    def _cpu(self, function: Function, tensor: Tensor, **options: Any) -> Tensor:
        return self._move(tensor, _CPU, options)

    def _type(self, function: Function, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Handle `Tensor.type`, for which a class such as `torch.cuda.FloatTensor`, or its name, means a device too."""
        if dtype is None:
            class_name = function(tensor)
            if self._device_of(tensor).type == "cuda":
                return class_name.replace("torch.", "torch.cuda.")
            return class_name
        tensor_class = tensor_class_of(dtype)
        if tensor_class is None:
            return function(tensor, dtype, *args, **kwargs)
        device = _as_device("cuda" if tensor_class.is_cuda else "cpu")
        return self._move(tensor, device, {"dtype": tensor_class.dtype})

    def _copy_into(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """Handle `copy_`, whose source may be on the other side."""
        result = function(tensor, *args, **kwargs)
        arguments = {**dict(zip(("other", "non_blocking"), args, strict=False)), **kwargs}
        source = arguments.get("other")
        to_target = self._context.on_target(tensor)
        if isinstance(source, Tensor) and self._context.on_target(source) != to_target:
            non_blocking = arguments.get("non_blocking", False)
            count_buffers(self._context, source, tensor, to_target=to_target, non_blocking=non_blocking)
        return result

    def _move(
        self, tensor: Tensor, device: torch.device, options: dict[str, Any], non_blocking: bool = False
    ) -> Tensor:
        """Return the tensor as if it had been moved to `device`. `options` are other keywords for `Tensor.to`."""
        context = self._context
        to_target = self._means_target(device)
        if torch.nn.parameter.is_lazy(tensor):
            # A lazy parameter has no shape to ask for, but the empty tensor inside it does.
            with no_torch_function():
                tensor.data = self._move(tensor.data, device, options)
            return tensor

        if to_target and self._device.type == "cpu":
            if self.counts_moved_tensors:
                context.ledger.place(tensor)
            return Tensor.to(tensor, **options) if options else tensor

        if to_target != context.on_target(tensor):
            return transfer(context, tensor, to_target=to_target, non_blocking=non_blocking, **options)
        if not options:
            return tensor
        with context.placing(to_target):
            return Tensor.to(tensor, **options)

    # Reading tensors.

    def _read(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Call `tolist`, `numpy` or the like on a real tensor with the same contents."""
        context = self._context
        limits_reads = context.in_hook or context.in_python_kernel
        if limits_reads and tensor.numel() > _MOST_ELEMENTS_READ:
            raise LeavesTheDevice
        real, contents = context.read(tensor)
        with context.paused():
            if contents.storage is not None:
                real = real.clone()  # Writing to an array must not change what a later read gets.
            return function(real, *args, **kwargs)


def _property_getter(name: str) -> Function:
    """Return the function that a mode is given when this attribute of a tensor is read."""
    return getattr(Tensor, name).__get__


def _leave_unchanged(function: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor


def _repr_without_contents(function: Function, tensor: Tensor, **options: Any) -> str:
    return f"tensor(..., size={tuple(tensor.shape)})"


def _data_pointer(function: Function, tensor: Tensor) -> FakePointer | int:
    with no_torch_function():
        slot = slot_of(tensor)
        if slot is None:
            return function(tensor)
        return FakePointer(id(slot), int(tensor.storage_offset()) * tensor.element_size())


def _deepcopy(function: Function, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """Clone a hollow tensor. torch's own way copies the storage, and an error there can crash the process later."""
    with no_torch_function():
        copy = as_class_of(tensor, tensor.detach().clone())
    vars(copy).update(vars(tensor))
    return copy


def _as_device(value: Any) -> torch.device:
    """Return the device that a `device` argument names. A bare index names a CUDA device."""
    if isinstance(value, int):
        return torch.device("cuda", value)
    return torch.device(value)


def tensor_class_of(dtype: Any) -> Any:
    """Return the tensor class that an argument of `Tensor.type` is or names, or None if the argument is a dtype."""
    candidate = dtype
    if isinstance(dtype, str):
        candidate = attrgetter(dtype.removeprefix("torch."))(torch)
    # Only classes such as `torch.cuda.FloatTensor` have a plain truth value under this name.
    is_tensor_class = isinstance(getattr(candidate, "is_cuda", None), bool)
    return candidate if is_tensor_class else None
