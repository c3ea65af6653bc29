"""Gives the stream of allocations its meaning: phases, modules, and which tensors are weights, gradients or state."""

import bisect
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch
from lightning_memsize._compat.torch_dispatch import backward_entry, next_node_number
from lightning_memsize._compat.torch_tensors import local_part, no_torch_function
from lightning_memsize.inputs.batches import bytes_of, tensors_in
from lightning_memsize.isolation.state import flags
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

# The category that a new block starts with in each phase. In any other phase it is "activations".
_CATEGORY_BY_PHASE: dict[str, Category] = {
    SETUP: "buffers",
    "backward": "temporaries",
    "optimizer": "temporaries",
    HOOKS: "temporaries",
}
# An Exit event has this in place of the size of a jagged dimension, which is a symbol and no number.
_JAGGED_SIZE = -1
_ROOT_NAME = ""


def attached_tensors(weight: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors in the attributes of a weight of another class, such as the scales of a quantized one."""
    if type(weight) is torch.nn.Parameter:
        return []
    attributes = [value for value in vars(weight).values() if not isinstance(value, torch.nn.Module)]
    return tensors_in(attributes)


class Labels:
    """Marks, among the recorder's allocations, where the step is and what each tensor is for.

    The recorder sees only ops. This class hooks into the layers above them, and adds three things to the ledger:

    - Phases. The loop that runs the step calls `start`. Hooks on `backward()` and `optimizer.step()` start those two
      phases wherever the user's code calls them. The phase decides the category that a new block starts with.
    - Modules. Forward hooks write Enter and Exit, and tell the ledger whose blocks follow. Backward runs no such hook.
      But autograd numbers its nodes in the order in which they are made, so the number at each change of module is
      kept, and a running node is looked up among those numbers.
    - Roles. That a tensor is a weight, a buffer, a gradient or optimizer state shows only after it has been allocated.
      Its Block, which is already in the ledger, is then relabelled.

    Enter `installed` first, and call `watch` once the module has been built.
    """

    def __init__(self, context: TraceContext, device_mode: DeviceMode, trace: Trace, *, sees_all_modules: bool) -> None:
        self._context = context
        self._ledger = context.ledger
        self._device_mode = device_mode
        self._trace = trace
        self._sees_all_modules = sees_all_modules
        """False if the step is compiled, since hooks would end up in its graphs. Only FSDP's units are seen then."""
        self._cleanup = contextlib.ExitStack()

        self._root = torch.nn.Module()
        self._module_names: dict[int, str] = {}
        """The qualified name of each of the root's modules, by the module's id."""
        self._parameters: dict[int, tuple[torch.Tensor, Parameter]] = {}
        """Each weight and its record in the trace, by the weight's id. Holding the weight keeps that id in use."""

        self._running_modules: list[tuple[str, int]] = []
        """The name of each module whose forward is running, outermost first, with the FLOP count at its start."""
        self._first_node_numbers: list[int] = []
        """The number of autograd's next node at each change of the running module."""
        self._node_modules: list[str] = []
        """For each of those numbers, the module that made the nodes from there on."""
        self._backward_module: str | None = None
        """The module that the running backward's latest Backward event names."""

        self.phase = ""
        """The current phase. Setting it to "" makes the next `start` write its Phase in any case."""
        self.backward_passes = 0
        """The number of calls of `backward()` so far, without nested ones and those of `autograd.grad`."""
        self.optimizer_steps: Counter[int] = Counter()
        """The number of steps that each optimizer has taken, by its id."""
        context.on_node = self._on_node

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Hook into modules, optimizers and autograd for the length of a `with` block."""
        if self._sees_all_modules:
            # These hooks are global, because some layers leave their fast path when they have hooks of their own.
            self._cleanup.enter_context(register_module_forward_pre_hook(self._enter_module))
            self._cleanup.enter_context(register_module_forward_hook(self._exit_module, always_call=True))
        with (
            register_optimizer_step_pre_hook(self._before_optimizer_step),
            register_optimizer_step_post_hook(self._after_optimizer_step),
            patch(Effect.LABELS, *backward_entry(), self._run_backward),
            patch(Effect.LABELS, torch.autograd.graph.saved_tensors_hooks, "__init__", self._wrap_saving_hooks),
            self._cleanup,
        ):
            self._cleanup.callback(self._release_module)
            yield

    def _release_module(self) -> None:
        # Autograd holds our hooks from C++, where the garbage collector cannot see a cycle through them.
        self._root = torch.nn.Module()
        self._parameters = {}

    def watch(self, root: torch.nn.Module, units: list[FsdpUnit]) -> None:
        """Follow `root` and its modules from now on, and label the tensors that they have."""
        self._root = root
        if not self._sees_all_modules:
            unit_modules: set[str] = set()
            for unit in units:
                unit_modules.update(unit.modules)
            for name in unit_modules:
                # A compiled graph breaks at these hooks, as it does at FSDP's own.
                module = root.get_submodule(name)
                module.register_forward_pre_hook(torch.compiler.disable(self._enter_module))
                module.register_forward_hook(torch.compiler.disable(self._exit_module), always_call=True)
        self.label_module()

    # Phases.

    def emit(self, event: Event) -> None:
        """Add an event to the ledger, after making those of the last op final."""
        self._ledger.settle()
        self._ledger.events.append(event)

    def start(self, phase: str) -> None:
        """Start a phase unless it is the current one, and give new blocks its category."""
        if phase != self.phase:
            self.phase = phase
            self.emit(Phase(phase))
        self._ledger.category = _CATEGORY_BY_PHASE.get(phase, "activations")

    def _run_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run autograd's engine, for `backward()` or `autograd.grad()`, with the device mode on."""
        context = self._context
        if context.compiling:
            return original(*args, **kwargs)
        is_nested = context.in_backward
        outer_module = self._ledger.module
        # `autograd.grad` inside a loss, as for a gradient penalty, accumulates nothing and is part of forward.
        if not is_nested and kwargs.get("accumulate_grad"):
            self.label_module()
            self.backward_passes += 1
            self.start("backward")
        context.in_backward = True
        try:
            with self._device_mode.resumed():
                return original(*args, **kwargs)
        finally:
            self._ledger.settle()
            context.in_backward = is_nested
            self._ledger.module = outer_module
            self._backward_module = None

    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not flags.rehearsing or self._context.in_backward:
            return
        # The first of `args` is the optimizer. With a closure, forward and backward are still to come.
        has_closure = any(args[1:]) or any(kwargs.values())
        if not has_closure:
            self.start("optimizer")

    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if flags.rehearsing:
            self.optimizer_steps[id(optimizer)] += 1
            self.label_state(optimizer)

    def _wrap_saving_hooks(self, original: Callable[..., None], hooks: Any, *args: Any, **kwargs: Any) -> None:
        """Give new `saved_tensors_hooks` the device mode, since offloading and checkpointing look at devices there."""
        original(hooks, *args, **kwargs)
        hooks.pack_hook = functools.partial(self._call_with_device_mode, hooks.pack_hook)
        hooks.unpack_hook = functools.partial(self._call_with_device_mode, hooks.unpack_hook)

    def _call_with_device_mode(self, hook: Callable[[Any], Any], value: Any) -> Any:
        with self._device_mode.resumed():
            return hook(value)

    # Modules.

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Treat the user's whole step as the root's forward, so that ops outside any module belong to the root."""
        self._running_modules.clear()  # A step that failed has left its modules behind.
        self._enter_module(self._root, ())
        yield
        self._exit_module(self._root, (), None)

    def _enter_module(self, module: torch.nn.Module, args: Any) -> None:
        # A global hook also sees other threads' modules, and modules outside the root.
        if not flags.rehearsing:
            return
        name = self._module_names.get(id(module))
        if name is None:
            return
        if self.phase in ("backward", "optimizer") and not self._context.in_backward:
            self.start("forward")  # Manual optimization is going on to its next loss.
        self.emit(Enter(name))
        self._running_modules.append((name, self._context.flops))
        self._switch_to_module(name)

    def _exit_module(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if not flags.rehearsing or not self._running_modules or id(module) not in self._module_names:
            return
        name, flops_at_start = self._running_modules.pop()
        with no_torch_function():
            outputs = tensors_in(output, objects=False)
            shapes = tuple(map(_recorded_shape, outputs))
            size_bytes = bytes_of(outputs)
        self.emit(Exit(name, shapes, size_bytes, self._context.flops - flops_at_start))

        caller_name = _ROOT_NAME
        if self._running_modules:
            caller_name, _ = self._running_modules[-1]
        self._switch_to_module(caller_name)

    def _switch_to_module(self, name: str) -> None:
        """Make the named module the owner of the blocks and the autograd nodes that follow."""
        self._ledger.module = name
        self._first_node_numbers.append(next_node_number())
        self._node_modules.append(name)

    def _on_node(self, number: int) -> None:
        """Make the module that created this autograd node the owner of the blocks that follow."""
        if number >= next_node_number():
            return  # Nodes that write `.grad` all have the largest possible number, and go with the node before them.
        changes_before_node = bisect.bisect_right(self._first_node_numbers, number)
        if changes_before_node == 0:
            return
        name = self._node_modules[changes_before_node - 1]
        self._ledger.module = name
        if name != self._backward_module:
            self._backward_module = name
            self.emit(Backward(name))

    # Weights, buffers, gradients and optimizer state.

    def label_module(self) -> None:
        """Record the root's modules and weights in the trace, and label the blocks of its weights and buffers.

        This is done repeatedly, because lazy modules and hooks add to them.
        """
        with no_torch_function():
            owners_by_weight = self._register_modules()
            self._forget_weights_other_than(owners_by_weight)
            for name, buffer in self._root.named_buffers():
                _label(buffer, "buffers", name)
            for name, weight in self._root.named_parameters():
                for tensor in (weight, *attached_tensors(weight)):
                    _label(tensor, "parameters", name)
                if not torch.nn.parameter.is_lazy(weight):
                    self._register_weight(name, weight, tuple(owners_by_weight[id(weight)]))

    def _register_modules(self) -> dict[int, list[str]]:
        """Record each module that is new, and return the names of the modules that hold each weight, by its id."""
        owners_by_weight: dict[int, list[str]] = {}
        for name, module in self._root.named_modules(remove_duplicate=False):
            if id(module) not in self._module_names:
                self._module_names[id(module)] = name
                self._trace.modules[name] = type(module).__name__
            for weight in module.parameters(recurse=False):
                owners_by_weight.setdefault(id(weight), []).append(name)
        return owners_by_weight

    def _forget_weights_other_than(self, weight_ids: Container[int]) -> None:
        """Let go of the weights that the module has replaced, so that they die when they would in a real run."""
        if any(weight_id not in weight_ids for weight_id in self._parameters):
            self._parameters = {key: entry for key, entry in self._parameters.items() if key in weight_ids}
            self._trace.parameters = [record for _, record in self._parameters.values()]

    def _register_weight(self, name: str, weight: torch.Tensor, owners: tuple[str, ...]) -> None:
        """Record a weight that is new or has been unfrozen, and have its gradient labelled if it gets one."""
        is_new = id(weight) not in self._parameters
        if not is_new:
            _, earlier_record = self._parameters[id(weight)]
            is_unfrozen = weight.requires_grad and not earlier_record.trainable
            if not is_unfrozen:
                return

        numel = local_part(weight).numel()
        size_bytes = sum(block.size_bytes for block in blocks_of(weight))
        if size_bytes == 0:  # The weight is not counted on the target device.
            size_bytes = numel * weight.element_size()
        parameter = Parameter(name, owners, numel, size_bytes, dtype_name(weight.dtype), weight.requires_grad)
        self._parameters[id(weight)] = (weight, parameter)
        if is_new:
            self._trace.parameters.append(parameter)
        else:
            self._trace.parameters = [record for _, record in self._parameters.values()]

        if weight.requires_grad and weight.is_leaf:
            self._cleanup.enter_context(weight.register_post_accumulate_grad_hook(self.gradient_ready))

    def gradient_ready(self, weight: torch.Tensor) -> None:
        """Label the weight's gradient, which has just been written, and mark that moment in the ledger."""
        self._ledger.settle()  # Settling may give the gradient another block.
        if id(weight) not in self._parameters:
            return  # The module has replaced this weight, and something else still trains it.
        _, parameter = self._parameters[id(weight)]
        with no_torch_function():
            gradient = weight.grad
        blocks = []
        if gradient is not None:
            _label(gradient, "gradients", parameter.name)
            blocks = blocks_of(gradient)
        # The last block of a sparse gradient holds its values.
        self.emit(GradientReady(parameter, blocks[-1] if blocks else None))

    def label_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Label the tensors of the optimizer's state, each with the name of its weight if that is one of the root's."""
        for weight, state in optimizer.state.items():
            name = ""
            if id(weight) in self._parameters:
                _, parameter = self._parameters[id(weight)]
                name = parameter.name
            for tensor in tensors_in(state, objects=False):
                _label(tensor, "optimizer_state", name)


def _label(tensor: torch.Tensor, category: Category, qualified_name: str) -> None:
    """Relabel the tensor's blocks with a category, and with the name and the module of a weight or buffer."""
    for block in blocks_of(tensor):
        block.category = category
        block.name = qualified_name
        block.module = qualified_name.rpartition(".")[0]


def _recorded_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple([size if isinstance(size, int) else _JAGGED_SIZE for size in tensor.shape])
