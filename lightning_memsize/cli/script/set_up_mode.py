"""Tensors while a script sets itself up. They are real, except on the GPU and for weights that would fill the host."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
from lightning_memsize.rehearsal.tracing.dynamic import direct_readers
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks, is_hollow
from lightning_memsize.rehearsal.tracing.recorder import Recorder
from lightning_memsize.units import MIB

REAL_WEIGHT_BYTES = 256 * MIB
"""The layers that a script builds get real weights until they have this much in all, and hollow ones from then on."""
_SMALL_BYTES = 64 * 1024
_HOST = ("cpu", "meta")


class _Patient(Watchdog):
    """Setting up may take as long as it would without us."""

    def count_op(self) -> None:
        pass


class SetUpMode(TorchFunctionMode):
    """Lets calls on real tensors through, and hands the others to the recorder."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        context = self.context = TraceContext(target, torch.device("cuda", 0), ignore, thresholds_pass=True)
        context.hollowing, context.ledger.category = self.hollowing, "buffers"
        # Unlike Lightning, a script does not empty the cache once it is set up. The replay would, if it found no mark.
        context.ledger.events += [Phase(SETUP), EmptyCache()]
        self.device_mode, self._recorder = DeviceMode(context), Recorder(context, _Patient())
        self.autocast = CudaAutocast(target.torch_version, context.on_target)
        self.is_hollowing = False
        self.hollow_calls = 0
        """Of modules whose weights are hollow."""
        self.is_off = False
        self.has_hollowed = False
        self._weight_bytes = 0
        self._calls: Counter[Any] = Counter()
        self._outputs: dict[Any, Any] = {}

    @property
    def _stands_aside(self) -> bool:
        return self.is_hollowing or self.is_off or flags.rehearsing

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._stands_aside:
            return function(*args, **kwargs)
        if self._concerns_the_gpu(function, args, kwargs):
            with self.hollowing():
                return function(*args, **kwargs)
        if function is torch.empty and self._is_too_much(args, kwargs):
            with self.hollowing():
                forget_blanks(weight := function(*args, **kwargs))
            return weight
        if function is Tensor.pin_memory:
            return args[0]
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    def _concerns_the_gpu(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        if function is Tensor.cuda or (self.has_hollowed and (_any_hollow(args) or _any_hollow(kwargs.values()))):
            return True
        if function is torch.device:
            return False
        if function is Tensor.type:
            return bool((kind := tensor_class_of(next(iter([*args[1:], kwargs.get("dtype")])))) and kind.is_cuda)
        named: list[Any] = [kwargs.get("device"), *(args[1:2] if function is Tensor.to else ())]
        if devices := [each for each in named if type(each) in (int, str, torch.device)]:
            return type(devices[0]) is int or torch.device(devices[0]).type not in _HOST
        return (function in FACTORIES or function in FROM_DATA) and default_device_type() not in _HOST

    def _is_too_much(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether this call of `torch.empty` is a layer's, for a weight beyond what the host is asked to hold."""
        caller = sys._getframe(2)  # noqa: SLF001
        if caller.f_code.co_name != "__init__" or not isinstance(caller.f_locals.get("self"), torch.nn.Module):
            return False
        if torch.device(kwargs.get("device") or default_device_type()).type != "cpu":
            return False
        options: Any = kwargs | {"device": "meta"}
        size_bytes = torch.empty(*args, **options).nbytes
        self._weight_bytes += size_bytes
        return size_bytes > _SMALL_BYTES and self._weight_bytes > REAL_WEIGHT_BYTES

    @contextmanager
    def hollowing(self, *, as_the_gpu: bool = False) -> Iterator[None]:
        """Inside this, every new tensor is hollow. `as_the_gpu` adds its autocast and its choice of kernels."""
        if self._stands_aside:
            yield
            return
        context = self.context
        if not self.has_hollowed:
            preload()
        self.is_hollowing = self.has_hollowed = True
        try:
            with ExitStack() as stack:
                if as_the_gpu:
                    rules = device_rules(context.target, ignore, self.autocast, direct_readers(context), lambda: False)
                    stack.enter_context(rules)
                stack.enter_context(self._recorder)
                stack.enter_context(self.device_mode)
                yield
        finally:
            self.is_hollowing = False
            context.real_tensors.forget()

    def call(self, original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Run a module. If its weights are hollow, what the script writes from here on may be made up."""
        if self._stands_aside or not (self.has_hollowed and _any_hollow(module.parameters())):
            return original(module, *args, **kwargs)
        self.hollow_calls += 1
        seal.end_real_writes()
        key = _key_of(module, (args, kwargs))
        if key in self._outputs:
            with self.hollowing():
                outputs = tree_map_only(_Shape, lambda shape: shape.empty(), self._outputs[key])
                forget_blanks(outputs)
            return outputs
        with self.hollowing(as_the_gpu=True):
            forget_weights(module, self.context)
            outputs = original(module, *args, **kwargs)
            self._calls[key] += 1
            # A baseline over hundreds of like batches would take minutes, and show nothing new.
            if key and self._calls[key] > 1 and _is_plain(outputs):
                self._outputs[key] = tree_map_only(Tensor, _Shape, outputs)
        return outputs


class _Shape:
    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._options = tensor.shape, {"dtype": tensor.dtype, "device": tensor.device}

    def empty(self) -> Tensor:
        return torch.empty(self._shape, **self._options)  # type: ignore[call-overload]


def _is_plain(value: Any) -> bool:
    return all(type(leaf) in (Tensor, int, float, bool, str, type(None)) for leaf in tree_leaves(value))


def _key_of(module: torch.nn.Module, arguments: Any) -> Any:
    """What two calls without gradients share if their outputs are alike. None if that cannot be told."""
    if torch.is_grad_enabled() or not _is_plain(arguments):
        return None
    described = tree_map_only(Tensor, lambda tensor: f"{tensor.shape} {tensor.dtype}", arguments)
    return module, module.training, torch.is_autocast_enabled("cuda"), repr(described)


def _any_hollow(values: Iterable[Any]) -> bool:
    """Called for every op on real data, so it does without pytree."""
    for value in values:
        if isinstance(value, Tensor):
            if is_hollow(value):
                return True
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], float) and _any_hollow(value):
            return True
    return False
