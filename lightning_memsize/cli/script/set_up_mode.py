"""Tensors while a script sets itself up. They are real, except on the GPU and for weights that would fill the host."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_memsize._compat.patching import ignore
from lightning_memsize._compat.torch_dispatch import default_device_type, preload, tree_leaves, tree_map_only
from lightning_memsize.isolation import seal
from lightning_memsize.isolation.state import flags
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import SETUP, EmptyCache, Phase
from lightning_memsize.rehearsal.kernels import device_rules
from lightning_memsize.rehearsal.kernels.cuda.autocast import CudaAutocast
from lightning_memsize.rehearsal.placing import forget_weights
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.device_mode import FACTORIES, FROM_DATA, DeviceMode, tensor_class_of
from lightning_memsize.rehearsal.tracing.dynamic import pointer_reading_kernels
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks, is_hollow
from lightning_memsize.rehearsal.tracing.recorder import Recorder
from lightning_memsize.units import MIB

# The layers that a script builds get real weights until they have this much in all, and hollow ones from then on.
_REAL_WEIGHT_BYTES = 256 * MIB
# A tensor of a layer that is no larger than this is real even then.
_SMALL_TENSOR_BYTES = 64 * 1024
_HOST_DEVICE_TYPES = ("cpu", "meta")
_PLAIN_TYPES = (Tensor, int, float, bool, str, type(None))


class _UnlimitedWatchdog(Watchdog):
    """A watchdog that counts no ops, since setting up may take as long as it would without the command."""

    def count_op(self) -> None:
        pass


class SetUpMode(TorchFunctionMode):
    """The function mode of a script's set-up, which lets calls on real tensors through and makes the others hollow.

    A set-up reads real data and may branch on its values, so tensors on the host stay real. A call runs under
    `hollowing`, that is under the recorder and the device mode of a rehearsal, in three cases: it puts a tensor on the
    GPU, one of its arguments is hollow already, or it allocates a layer's weight after the layers have taken 256 MiB.
    The ledger of `context` therefore holds whatever the script has on the GPU when it comes to train.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.context = TraceContext(target, torch.device("cuda", 0), ignore, thresholds_pass=True)
        self.context.hollowing = self.hollowing
        self.context.ledger.category = "buffers"
        # Unlike Lightning, a script does not empty the cache once it is set up. The replay would, if it found no mark.
        self.context.ledger.events += [Phase(SETUP), EmptyCache()]
        self.device_mode = DeviceMode(self.context)
        self._recorder = Recorder(self.context, _UnlimitedWatchdog())
        self.autocast = CudaAutocast(target.torch_version, self.context.on_target)

        self.is_hollowing = False
        """The running code is inside `hollowing`."""
        self.has_hollowed = False
        """Some code has been inside `hollowing`. Until then no tensor is hollow, and none need be checked."""
        self.is_off = False
        """The set-up is over, and every call is let through."""
        self.hollow_module_calls = 0
        """How often the script has called a module whose weights are hollow."""
        self._weight_bytes = 0
        """The total size of what the constructors of layers have asked for on the host."""
        self._call_counts: Counter[Any] = Counter()
        self._remembered_outputs: dict[Any, Any] = {}
        """The outputs of a repeated call by its `_call_key`, with a `_TensorSpec` in place of each tensor."""

    @property
    def _stands_aside(self) -> bool:
        """Whether calls are to be let through, because the set-up is over or a recorder is at work already."""
        return self.is_hollowing or self.is_off or flags.rehearsing

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._stands_aside:
            return function(*args, **kwargs)
        if self._must_be_hollow(function, args, kwargs):
            with self.hollowing():
                return function(*args, **kwargs)
        if function is torch.empty and self._is_weight_beyond_the_limit(args, kwargs):
            with self.hollowing():
                weight = function(*args, **kwargs)
                forget_blanks(weight)
            return weight
        # Pinning memory would need the driver.
        if function is Tensor.pin_memory:
            return args[0]
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    def _must_be_hollow(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        """Return whether a call has a hollow argument or puts its result on the GPU. This runs for every torch call."""
        if function is Tensor.cuda:
            return True
        if self.has_hollowed and (_any_hollow(args) or _any_hollow(kwargs.values())):
            return True
        if function is torch.device:
            return False
        if function is Tensor.type:
            requested_type = args[1] if len(args) > 1 else kwargs.get("dtype")
            tensor_class = tensor_class_of(requested_type)
            return tensor_class is not None and tensor_class.is_cuda

        device = kwargs.get("device")
        if device is None and function is Tensor.to and len(args) > 1:
            # This may also be a dtype or a tensor, which the tests below pass over.
            device = args[1]
        if type(device) is int:
            return True
        if type(device) is str or type(device) is torch.device:
            return torch.device(device).type not in _HOST_DEVICE_TYPES

        uses_default_device = function in FACTORIES or function in FROM_DATA
        return uses_default_device and default_device_type() not in _HOST_DEVICE_TYPES

    def _is_weight_beyond_the_limit(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Count a call of `torch.empty` if it is for a layer's weight, and return whether that must be hollow."""
        # One frame up is `__torch_function__`, and the next has called `torch.empty`.
        caller = sys._getframe(2)  # noqa: SLF001
        if not _is_constructor_of_a_module(caller):
            return False
        device = torch.device(kwargs.get("device") or default_device_type())
        if device.type != "cpu":
            return False
        meta_kwargs: Any = kwargs | {"device": "meta"}
        size_bytes = torch.empty(*args, **meta_kwargs).nbytes
        self._weight_bytes += size_bytes
        return size_bytes > _SMALL_TENSOR_BYTES and self._weight_bytes > _REAL_WEIGHT_BYTES

    @contextmanager
    def hollowing(self, *, as_the_gpu: bool = False) -> Iterator[None]:
        """Inside this, every new tensor is hollow. `as_the_gpu` adds the GPU's autocast and its choice of kernels."""
        if self._stands_aside:
            yield
            return
        context = self.context
        if not self.has_hollowed:
            preload()
        self.has_hollowed = True
        self.is_hollowing = True
        try:
            with ExitStack() as stack:
                if as_the_gpu:
                    rules = device_rules(
                        context.target, ignore, self.autocast, pointer_reading_kernels(context), lambda: False
                    )
                    stack.enter_context(rules)
                stack.enter_context(self._recorder)
                stack.enter_context(self.device_mode)
                yield
        finally:
            self.is_hollowing = False
            context.real_tensors.forget()

    def call_module(self, original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Run a module through `original`, which is torch's `Module.__call__`.

        If the module's weights are hollow, so are its outputs, and what the script writes from here on may be made up.
        A call without gradients that is like two earlier ones is not run, and gets new tensors of the same shapes: a
        baseline over hundreds of like batches would take minutes, and show nothing new.
        """
        if self._stands_aside or not self.has_hollowed or not _any_hollow(module.parameters()):
            return original(module, *args, **kwargs)
        self.hollow_module_calls += 1
        seal.end_real_writes()
        key = _call_key(module, (args, kwargs))
        if key in self._remembered_outputs:
            with self.hollowing():
                outputs = tree_map_only(_TensorSpec, _TensorSpec.empty, self._remembered_outputs[key])
                forget_blanks(outputs)
            return outputs
        with self.hollowing(as_the_gpu=True):
            forget_weights(module, self.context)
            outputs = original(module, *args, **kwargs)
            if key is not None:
                self._call_counts[key] += 1
                if self._call_counts[key] > 1 and _is_plain(outputs):
                    self._remembered_outputs[key] = tree_map_only(Tensor, _TensorSpec, outputs)
        return outputs


class _TensorSpec:
    """The shape, dtype and device of a tensor, which do not keep the tensor alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.shape
        self._dtype = tensor.dtype
        self._device = tensor.device

    def empty(self) -> Tensor:
        return torch.empty(self._shape, dtype=self._dtype, device=self._device)


def _is_constructor_of_a_module(frame: FrameType) -> bool:
    """Return whether a frame runs an `__init__` whose first argument is an `nn.Module`."""
    code = frame.f_code
    if code.co_name != "__init__" or code.co_argcount == 0:
        return False
    first_argument = frame.f_locals.get(code.co_varnames[0])
    return isinstance(first_argument, torch.nn.Module)


def _is_plain(value: Any) -> bool:
    """Return whether a value holds nothing but tensors, numbers, strings and None, in any containers."""
    return all(type(leaf) in _PLAIN_TYPES for leaf in tree_leaves(value))


def _call_key(module: torch.nn.Module, arguments: Any) -> Any:
    """Return a key that two calls without gradients share if their outputs are alike, or None if there is none."""
    if torch.is_grad_enabled() or not _is_plain(arguments):
        return None
    described = tree_map_only(Tensor, lambda tensor: f"{tensor.shape} {tensor.dtype}", arguments)
    return module, module.training, torch.is_autocast_enabled("cuda"), repr(described)


def _any_hollow(values: Iterable[Any]) -> bool:
    """Return whether there is a hollow tensor among the values, or in a list or tuple among them.

    This is called for every op on real data, so it does without pytree, and skips lists that start with a float.
    """
    for value in values:
        if isinstance(value, Tensor):
            if is_hollow(value):
                return True
        elif isinstance(value, list | tuple) and value:
            holds_numbers = isinstance(value[0], float)
            if not holds_numbers and _any_hollow(value):
                return True
    return False
