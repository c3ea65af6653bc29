"""Each module's share of the weights and of a steady forward pass."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from lightning_memsize.memory.analysis.forward_pass import ForwardPass, steady_forward
from lightning_memsize.records.figures import Layer
from lightning_memsize.records.trace import Alloc, Enter, Exit, Trace, lineage_of


@dataclass
class _Tally:
    calls: int = 0
    largest_call: Exit | None = None
    parameters: int = 0
    trainable_parameters: int = 0
    parameter_bytes: int = 0
    trainable_bytes: int = 0
    activation_bytes: int = 0
    flops: int = 0


@dataclass
class _Call:
    """A forward call that has not returned yet."""

    module: str
    credited: list[str]
    """Who is charged for its work. None of them is charged by a call further out, so nothing counts twice."""
    activation_bytes: int = 0
    flops: int = 0


def layers_of(trace: Trace) -> tuple[Layer, ...]:
    """One row for every module, in `named_modules()` order. A partial trace gives only the weights."""
    tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
    _count_weights(trace, tallies)
    _count_calls(steady_forward(trace), tallies)
    return tuple(_layer(name, kind, tallies[name]) for name, kind in trace.modules.items())


def _layer(name: str, kind: str, tally: _Tally) -> Layer:
    return Layer(
        name=name,
        kind=kind,
        depth=name.count(".") + 1 if name else 0,
        calls=tally.calls,
        output_shapes=tally.largest_call.output_shapes if tally.largest_call else (),
        parameters=tally.parameters,
        trainable_parameters=tally.trainable_parameters,
        parameter_bytes=tally.parameter_bytes,
        trainable_bytes=tally.trainable_bytes,
        activation_bytes=tally.activation_bytes,
        flops=tally.flops,
    )


def _count_weights(trace: Trace, tallies: defaultdict[str, _Tally]) -> None:
    """Tally the weights. A tied one shows in every module that holds it, and once in each."""
    for parameter in trace.parameters:
        for name in {"", *(name for owner in parameter.owners for name in lineage_of(owner))}:
            tally = tallies[name]
            tally.parameters += parameter.numel
            tally.parameter_bytes += parameter.size_bytes
            if parameter.trainable:
                tally.trainable_parameters += parameter.numel
                tally.trainable_bytes += parameter.size_bytes


def _count_calls(forward: ForwardPass, tallies: defaultdict[str, _Tally]) -> None:
    """Tally the work along the call stack, so that a shared module's calls go to whoever made them."""
    called = {event.module for event in forward.events if isinstance(event, Enter)}
    # A training_step need not call the root's forward, yet all of its work is the root's.
    stack = [_Call("", [""])]
    charged = {""}

    def finish(flops: int = 0) -> None:
        call = stack.pop()
        flops = max(flops, call.flops)
        charged.difference_update(call.credited)
        for name in call.credited:
            tallies[name].activation_bytes += call.activation_bytes
            tallies[name].flops += flops
        if stack:
            stack[-1].activation_bytes += call.activation_bytes
            stack[-1].flops += flops

    for event in forward.events:
        if isinstance(event, Alloc):
            if event.block in forward.kept:
                stack[-1].activation_bytes += event.block.size_bytes
        elif isinstance(event, Enter):
            owners = [event.module, *_passed_over(event.module, stack[-1].module, called)]
            stack.append(_Call(event.module, [name for name in owners if name not in charged]))
            charged.update(owners)
            tallies[event.module].calls += 1
        elif any(call.module == event.module for call in stack[1:]):
            # A child that raised, and whose error the model caught, has no Exit.
            while stack[-1].module != event.module:
                finish()
            finish(event.flops)
            tally = tallies[event.module]
            if tally.largest_call is None or event.output_bytes > tally.largest_call.output_bytes:
                tally.largest_call = event
    while stack:
        finish()
    # The step itself is recorded as a call of the root, around any calls of its forward.
    if tallies[""].calls > 1:
        tallies[""].calls -= 1


def _passed_over(module: str, caller: str, called: set[str]) -> Iterator[str]:
    """The parents that a call went through without running them, as in ``self.blocks[0](x)``."""
    own_descendant = not caller or module.startswith(caller + ".")
    for name in reversed(["", *lineage_of(module)][:-1]):
        if name == caller or (name in called and not own_descendant):
            return
        yield name
