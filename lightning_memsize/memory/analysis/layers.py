"""The per-layer table: each module's part of the weights and of a steady forward pass."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from lightning_memsize.memory.analysis.forward_pass import ForwardPass, steady_forward
from lightning_memsize.records.figures import Layer
from lightning_memsize.records.trace import Alloc, Enter, Exit, Trace, lineage_of

_ROOT = ""
"""The qualified name of the outermost module."""


@dataclass
class _ModuleTotals:
    """What has been counted so far for one module, its children included."""

    calls: int = 0
    largest_call: Exit | None = None
    """The end of the call that had the largest output."""
    parameters: int = 0
    trainable_parameters: int = 0
    parameter_bytes: int = 0
    trainable_bytes: int = 0
    activation_bytes: int = 0
    flops: int = 0


@dataclass
class _OpenCall:
    """A forward call that has not returned yet, with the work that it has done so far."""

    module: str
    charged_modules: list[str]
    """The modules that this call's work counts for. No call further out charges them, so nothing counts twice."""
    activation_bytes: int = 0
    flops: int = 0


def layers_of(trace: Trace) -> tuple[Layer, ...]:
    """Return one row for every module, in `named_modules()` order. A partial trace gives only the weights."""
    totals: defaultdict[str, _ModuleTotals] = defaultdict(_ModuleTotals)
    _count_weights(trace, totals)
    _CallCounter(steady_forward(trace), totals).count()
    return tuple(_layer(name, class_name, totals[name]) for name, class_name in trace.modules.items())


def _layer(name: str, class_name: str, totals: _ModuleTotals) -> Layer:
    output_shapes: tuple[tuple[int, ...], ...] = ()
    if totals.largest_call is not None:
        output_shapes = totals.largest_call.output_shapes
    return Layer(
        name=name,
        kind=class_name,
        depth=0 if name == _ROOT else name.count(".") + 1,
        calls=totals.calls,
        output_shapes=output_shapes,
        parameters=totals.parameters,
        trainable_parameters=totals.trainable_parameters,
        parameter_bytes=totals.parameter_bytes,
        trainable_bytes=totals.trainable_bytes,
        activation_bytes=totals.activation_bytes,
        flops=totals.flops,
    )


def _count_weights(trace: Trace, totals: defaultdict[str, _ModuleTotals]) -> None:
    """Add each weight to the modules that contain it. A tied weight counts in all of its owners, and once in each."""
    for parameter in trace.parameters:
        containing_modules = {_ROOT}
        for owner in parameter.owners:
            containing_modules.update(lineage_of(owner))
        for module in containing_modules:
            module_totals = totals[module]
            module_totals.parameters += parameter.numel
            module_totals.parameter_bytes += parameter.size_bytes
            if parameter.trainable:
                module_totals.trainable_parameters += parameter.numel
                module_totals.trainable_bytes += parameter.size_bytes


class _CallCounter:
    """Adds the calls, activations and FLOPs of a forward pass to the modules' totals.

    The counter follows the call stack and not the tree of modules, so a shared module's work goes to whoever called it.
    Work is added to the innermost open call, and passed to the caller when that call returns. A call also charges the
    parents that it bypassed: ``self.blocks[0](x)`` counts for ``blocks.0``, and for the list ``blocks`` that never
    runs.
    """

    def __init__(self, forward: ForwardPass, totals: defaultdict[str, _ModuleTotals]) -> None:
        self._forward = forward
        self._totals = totals
        self._called_modules = {event.module for event in forward.events if isinstance(event, Enter)}
        # A training_step need not call the root's forward, yet all of its work is the root's.
        self._stack = [_OpenCall(_ROOT, charged_modules=[_ROOT])]
        # The modules that any open call charges.
        self._charged_modules = {_ROOT}

    def count(self) -> None:
        for event in self._forward.events:
            if isinstance(event, Alloc):
                if event.block in self._forward.kept:
                    self._stack[-1].activation_bytes += event.block.size_bytes
            elif isinstance(event, Enter):
                self._enter(event.module)
            else:
                self._exit(event)
        while self._stack:
            self._close_innermost_call()
        # The step itself is recorded as a call of the root, around any calls of the root's forward.
        if self._totals[_ROOT].calls > 1:
            self._totals[_ROOT].calls -= 1

    def _enter(self, module: str) -> None:
        caller = self._stack[-1].module
        modules = [module, *self._bypassed_parents(module, caller)]
        newly_charged = [name for name in modules if name not in self._charged_modules]
        self._stack.append(_OpenCall(module, newly_charged))
        self._charged_modules.update(newly_charged)
        self._totals[module].calls += 1

    def _exit(self, event: Exit) -> None:
        # The bottom of the stack was not opened by an Enter, so no Exit closes it.
        is_open = any(call.module == event.module for call in self._stack[1:])
        if not is_open:
            return
        # A child that raised, and whose error the model caught, has no Exit.
        while self._stack[-1].module != event.module:
            self._close_innermost_call()
        call = self._stack[-1]
        call.flops = max(call.flops, event.flops)
        self._close_innermost_call()

        totals = self._totals[event.module]
        if totals.largest_call is None or event.output_bytes > totals.largest_call.output_bytes:
            totals.largest_call = event

    def _close_innermost_call(self) -> None:
        """Add the call's work to the modules that it charges, and to its caller."""
        call = self._stack.pop()
        self._charged_modules.difference_update(call.charged_modules)
        for module in call.charged_modules:
            self._totals[module].activation_bytes += call.activation_bytes
            self._totals[module].flops += call.flops
        if self._stack:
            caller = self._stack[-1]
            caller.activation_bytes += call.activation_bytes
            caller.flops += call.flops

    def _bypassed_parents(self, module: str, caller: str) -> Iterator[str]:
        """Yield the module's parents that this call reached through without running them, innermost first.

        If the module lies outside its caller, the parents end before the first that is ever called itself.
        """
        is_inside_caller = caller == _ROOT or module.startswith(caller + ".")
        parents = [_ROOT, *lineage_of(module)][:-1]
        for parent in reversed(parents):
            if parent == caller:
                return
            if not is_inside_caller and parent in self._called_modules:
                return
            yield parent
