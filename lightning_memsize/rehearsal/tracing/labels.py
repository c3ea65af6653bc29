"""Gives the stream of allocations its meaning: phases, modules, and which tensors are weights, gradients or state."""

import bisect
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch
from lightning_memsize._compat.torch_dispatch import backward_entry, next_node_number
from lightning_memsize._compat.torch_tensors import local_part, no_torch_function
from lightning_memsize.inputs.batches import bytes_of, tensors_in
from lightning_memsize.isolation.state import is_rehearsing
from lightning_memsize.records.trace import (
    HOOKS,
    SETUP,
    Backward,
    Category,
    Enter,
    Event,
    Exit,
    FsdpUnit,
    GradientReady,
    Parameter,
    Phase,
    Trace,
)
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.device_mode import DeviceMode
from lightning_memsize.rehearsal.tracing.hollow import blocks_of, dtype_name

_CATEGORY_OF_PHASE: dict[str, Category] = {
    **dict.fromkeys(("backward", "optimizer", HOOKS), "temporaries"),
    SETUP: "buffers",
}


def label(tensor: torch.Tensor, category: Category, name: str) -> None:
    for block in blocks_of(tensor):
        block.category, block.name, block.module = category, name, name.rpartition(".")[0]


def companions_of(weight: torch.Tensor) -> list[torch.Tensor]:
    """The tensors in the attributes of a weight of another class, such as the scales of a quantized one."""
    if type(weight) is torch.nn.Parameter:
        return []
    return tensors_in([value for value in vars(weight).values() if not isinstance(value, torch.nn.Module)])


class Labels:
    def __init__(self, context: TraceContext, device_mode: DeviceMode, trace: Trace, *, sees_all_modules: bool) -> None:
        """Hooks on all modules would end up in compiled graphs. Without them, only FSDP's units are followed."""
        self._sees_all_modules = sees_all_modules
        self._context, self._device_mode, self._trace = context, device_mode, trace
        self._root = torch.nn.Module()
        self._module_names: dict[int, str] = {}
        self._parameters: dict[int, tuple[torch.Tensor, Parameter]] = {}
        self._running: list[tuple[str, int]] = []
        self._node_numbers: list[int] = []
        self._node_modules: list[str] = []
        self._backward_module: str | None = None
        self._cleanup = contextlib.ExitStack()
        self.phase = ""
        self.backward_passes = 0
        self.optimizer_steps: Counter[int] = Counter()
        context.on_node = self._on_node

    def emit(self, event: Event) -> None:
        self._context.ledger.settle()
        self._context.ledger.events.append(event)

    def start(self, phase: str) -> None:
        if phase != self.phase:
            self.phase = phase
            self.emit(Phase(phase))
        self._context.ledger.category = _CATEGORY_OF_PHASE.get(phase, "activations")

    def watch(self, root: torch.nn.Module, units: list[FsdpUnit]) -> None:
        self._root = root
        for name in () if self._sees_all_modules else {name for unit in units for name in unit.modules}:
            # A graph breaks at these, as it does at FSDP's own.
            root.get_submodule(name).register_forward_pre_hook(torch.compiler.disable(self._enter))
            root.get_submodule(name).register_forward_hook(torch.compiler.disable(self._exit), always_call=True)
        self.take_stock()

    def take_stock(self) -> None:
        """Name the module's parts. Repeated, because lazy modules and hooks add to them."""
        owners: dict[int, list[str]] = {}
        with no_torch_function():
            for name, module in self._root.named_modules(remove_duplicate=False):
                if id(module) not in self._module_names:
                    self._module_names[id(module)] = name
                    self._trace.modules[name] = type(module).__name__
                for weight in module.parameters(recurse=False):
                    owners.setdefault(id(weight), []).append(name)
            for name, buffer in self._root.named_buffers():
                label(buffer, "buffers", name)
            for name, weight in self._root.named_parameters():
                for tensor in (weight, *companions_of(weight)):
                    label(tensor, "parameters", name)
                if not torch.nn.parameter.is_lazy(weight):
                    self._register(name, weight, tuple(owners[id(weight)]))

    def _register(self, name: str, weight: torch.Tensor, owners: tuple[str, ...]) -> None:
        known = self._parameters.get(id(weight))
        if known is not None and (known[1].trainable or not weight.requires_grad):
            return
        numel = local_part(weight).numel()
        size_bytes = sum(block.size_bytes for block in blocks_of(weight)) or numel * weight.element_size()
        parameter = Parameter(name, owners, numel, size_bytes, dtype_name(weight.dtype), weight.requires_grad)
        self._parameters[id(weight)] = (weight, parameter)
        self._trace.parameters = [entry for _, entry in self._parameters.values()] if known else self._trace.parameters
        if known is None:
            self._trace.parameters.append(parameter)
        if weight.requires_grad and weight.is_leaf:
            self._cleanup.enter_context(weight.register_post_accumulate_grad_hook(self.gradient_ready))

    def gradient_ready(self, weight: torch.Tensor) -> None:
        self._context.ledger.settle()
        parameter = self._parameters[id(weight)][1]
        with no_torch_function():
            gradient = weight.grad
        blocks = [] if gradient is None else blocks_of(gradient)
        if gradient is not None:
            label(gradient, "gradients", parameter.name)
        self.emit(GradientReady(parameter, blocks[-1] if blocks else None))

    def label_state(self, optimizer: torch.optim.Optimizer) -> None:
        for weight, state in optimizer.state.items():
            known = self._parameters.get(id(weight))
            for tensor in tensors_in(state, objects=False):
                label(tensor, "optimizer_state", known[1].name if known else "")

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Spans the user's whole step, so that ops outside any module belong to the root."""
        self._running.clear()  # Of a step that failed.
        self._enter(self._root, ())
        yield
        self._exit(self._root, (), None)

    def _enter(self, module: torch.nn.Module, args: Any) -> None:
        name = self._module_names.get(id(module)) if is_rehearsing() else None
        if name is None:
            return
        if self.phase in ("backward", "optimizer") and not self._context.in_backward:
            self.start("forward")  # Manual optimization, going on to its next loss.
        self.emit(Enter(name))
        self._running.append((name, self._context.flops))
        self._switch_to(name)

    def _exit(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if not (is_rehearsing() and self._running and id(module) in self._module_names):
            return
        name, flops = self._running.pop()
        with no_torch_function():
            tensors = tensors_in(output, objects=False)
            # The size of a jagged dimension is a symbol.
            shapes = tuple(tuple(size if isinstance(size, int) else -1 for size in each.shape) for each in tensors)
            size_bytes = bytes_of(tensors)
        self.emit(Exit(name, shapes, size_bytes, self._context.flops - flops))
        self._switch_to(self._running[-1][0] if self._running else "")

    def _switch_to(self, name: str) -> None:
        self._context.ledger.module = name
        self._node_numbers.append(next_node_number())
        self._node_modules.append(name)

    def _on_node(self, number: int) -> None:
        # Nodes that write `.grad` all have the largest possible number, and belong to whatever ran before them.
        if number < next_node_number() and (index := bisect.bisect_right(self._node_numbers, number)):
            name = self._context.ledger.module = self._node_modules[index - 1]
            if name != self._backward_module:
                self._backward_module = name
                self.emit(Backward(name))

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context, ledger = self._context, self._context.ledger
        if context.compiling:
            return original(*args, **kwargs)
        nested, module = context.in_backward, ledger.module
        # `autograd.grad` inside a loss, as for a gradient penalty, is part of forward.
        if not nested and kwargs.get("accumulate_grad"):
            self.take_stock()
            self.backward_passes += 1
            self.start("backward")
        context.in_backward = True
        try:
            with self._device_mode.resumed():
                return original(*args, **kwargs)
        finally:
            context.ledger.settle()
            context.in_backward, ledger.module, self._backward_module = nested, module, None

    def _before_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        # With a closure, forward and backward are still to come.
        if is_rehearsing() and not self._context.in_backward and not any((*args[1:], *kwargs.values())):
            self.start("optimizer")

    def _after_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if is_rehearsing():
            self.optimizer_steps[id(optimizer)] += 1
            self.label_state(optimizer)

    def _wrap_saving_hooks(self, original: Callable[..., None], hooks: Any, *args: Any, **kwargs: Any) -> None:
        """Resume the device mode in these hooks, from which offloading and checkpointing look at devices."""
        original(hooks, *args, **kwargs)
        hooks.pack_hook = functools.partial(self._call_back, hooks.pack_hook)
        hooks.unpack_hook = functools.partial(self._call_back, hooks.unpack_hook)

    def _call_back(self, hook: Callable[[Any], Any], value: Any) -> Any:
        with self._device_mode.resumed():
            return hook(value)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        if self._sees_all_modules:
            # Global hooks, because some layers leave their fast path when they have hooks of their own.
            self._cleanup.enter_context(register_module_forward_pre_hook(self._enter))
            self._cleanup.enter_context(register_module_forward_hook(self._exit, always_call=True))
        with (
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
            patch(Effect.LABELS, *backward_entry(), self._backward),
            patch(Effect.LABELS, torch.autograd.graph.saved_tensors_hooks, "__init__", self._wrap_saving_hooks),
            self._cleanup,
        ):
            # Autograd holds our hooks from C++, where the garbage collector cannot see a cycle through them.
            self._cleanup.callback(vars(self).update, _root=torch.nn.Module(), _parameters={})
            yield
