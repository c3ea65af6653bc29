"""`checkpoint_blocks` runs parts of a model under activation checkpointing, with the results that they had without.

torch's own checkpointing calls a block again in backward, with the same random state and autocast. That is not yet the
same call. A BatchNorm would update its statistics twice, and the step may since have switched a flag, frozen a weight,
or filled a list or a cache that the block was given. So each call here saves what it finds, in a `_Replay`. Its
recomputation runs on that state, and whatever the recomputation changes is dropped.
"""

import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_memsize._compat.classes import is_a, package_name
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.objects import LONGEST, PLAIN, attributes_of
from lightning_memsize._compat.patching import Patch
from lightning_memsize._compat.torch_dispatch import tree_leaves
from lightning_memsize._compat.torch_tensors import MODULE_INTERNALS, tensor_dicts_of
from lightning_memsize.records.block_names import expand, parse_span

# How many levels of containers and objects are saved below an argument or an attribute. A KV cache has three.
_DEEPEST = 4
_WRAPPER_CLASSES = ("FullyShardedDataParallel", "DistributedDataParallel")
_FSDP_UNIT_CLASSES = ("FullyShardedDataParallel", "FSDPModule")
# How to read and write each of torch's settings that a step may change for its forward pass alone. Lightning's half
# precision sets the default dtype in that way.
_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp),
    (torch.backends.cuda.mem_efficient_sdp_enabled, torch.backends.cuda.enable_mem_efficient_sdp),
    (torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp),
    (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp),
    (partial(getattr, torch.backends.cudnn, "enabled"), partial(setattr, torch.backends.cudnn, "enabled")),
)
_Container = dict[Any, Any] | list[Any]
# A strict `torch.export` refuses checkpointing. torch 2.6 does not tell whether it is exporting.
_is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def checkpoint_blocks(model: nn.Module, *names: str) -> None:
    """Have these parts of a model drop their activations in forward, and compute them again in backward.

    Weights, gradients and BatchNorm's statistics stay what they would have been, and so do the keys of `state_dict`.

    Args:
        model: The module that the names start from.
        names: Submodules, as `named_modules` names them. "layers.{0..3,7}.mlp" stands for five of them, and
            "features[0:4]" for the first four layers of an `nn.Sequential`, which are checkpointed as one block.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError('Name the blocks after the model, as in checkpoint_blocks(model, "layers.{0..3}").')
    block_names = [block_name for name in names for block_name in expand(name)]
    for module, forward in _checkpointed_forwards(model, block_names):
        module.forward = forward


@contextmanager
def checkpointing(model: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """Checkpoint the calls of these blocks inside the context. Their backward passes may come later."""
    with ExitStack() as stack:
        for module, forward in _checkpointed_forwards(model, [name for name in names if has_block(model, name)]):
            stack.enter_context(Patch(Effect.SAVINGS, module, "forward", forward))
        yield


def has_block(model: nn.Module, name: str) -> bool:
    """Return whether a model has the submodule, or the layers of a Sequential, that a name stands for."""
    try:
        _find(model, name)
    except ValueError:
        return False
    return True


def is_plain_sequential(module: nn.Module) -> bool:
    """Return whether a module's class does nothing but call its layers in turn."""
    return type(module).forward is nn.Sequential.forward


def updates_running_statistics(module: nn.Module) -> bool:
    """Return whether a module is a batch or instance norm whose call moves the statistics in its buffers."""
    return module.training and vars(module).get("track_running_stats") is True


# From names to the methods that take the place of `forward`.


def _find(model: nn.Module, name: str) -> tuple[nn.Module, range | None]:
    """Return the named module, and the positions of its layers if the name is that of some layers of a Sequential."""
    module_name, span = parse_span(name)
    try:
        module = model.get_submodule(module_name)
    except AttributeError:
        raise ValueError(f"{type(model).__name__} has no submodule {module_name!r}.") from None
    # A strategy's wrapper must stay outside, or its own work would be done again too.
    while is_a(module, *_WRAPPER_CLASSES):
        module = module.get_submodule("module")
    if span is None:
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and "forward" not in vars(type(module)):
            raise ValueError(f"{name!r} is never called. Name its items, as in '{name}.{{0..{len(module) - 1}}}'.")
        return module, None
    if not is_plain_sequential(module):
        raise ValueError(f"{name!r} needs an nn.Sequential, and not a {type(module).__name__}.")
    assert isinstance(module, nn.Sequential)
    if not span or span.stop > len(module):
        raise ValueError(f"{name!r} must be some of the {len(module)} layers of that Sequential.")
    return module, span


def _checkpointed_forwards(model: nn.Module, names: Iterable[str]) -> list[tuple[Any, Callable[..., Any]]]:
    """Return each module that is affected with its new `forward`. Nothing is changed, so a wrong name costs nothing.

    Unlike a closure, a partial can be pickled, and in a copy of the model it refers to the copy's modules.
    """
    spans_by_module: dict[nn.Module, list[range]] = {}
    whole_modules = []
    for name in dict.fromkeys(names):
        module, span = _find(model, name)
        if span is None:
            whole_modules.append(module)
        else:
            spans_by_module.setdefault(module, []).append(span)

    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module, spans in spans_by_module.items():
        positions = [position for span in spans for position in span]
        if len(set(positions)) < len(positions):
            raise ValueError("The blocks of one Sequential must not overlap.")
        forwards[module] = partial(_run_in_spans, module, {span.start: span.stop for span in spans})
    for module in whole_modules:
        forward = partial(_run_block, [module], forwards.get(module, module.forward))
        # Some libraries read from the signature which arguments a module takes.
        forwards[module] = update_wrapper(forward, module.forward, assigned=(), updated=())
    return list(forwards.items())


def _run_in_spans(sequential: Any, ends_by_start: dict[int, int], input: Any) -> Any:
    """Run a Sequential with some runs of its layers checkpointed. Pickled models name this function and the next."""
    layers = list(sequential)
    position = 0
    value = input
    while position < len(layers):
        if position in ends_by_start:
            block = layers[position : ends_by_start[position]]
            value = _run_block(block, partial(_run_layers, block), value)
            position += len(block)
        else:
            value = layers[position](value)
            position += 1
    return value


def _run_block(modules: Sequence[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward`, which runs these modules, under activation checkpointing."""
    if not torch.is_grad_enabled() or torch.jit.is_tracing() or _is_exporting():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        # The compiler recomputes from its graph, which has no side effects.
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    def run(*arguments: Any) -> Any:
        call = partial(forward, *arguments[: len(args)], **kwargs)
        return replay.context_variables.copy().run(call) if replay.is_entered else call()

    # torch looks only at positional arguments, for the devices whose random state it saves and for changes in place.
    other_tensors = [leaf for leaf in tree_leaves(kwargs) if isinstance(leaf, torch.Tensor)]
    weight = next((weight for module in modules for weight in module.parameters()), None)
    if weight is not None:
        other_tensors.append(torch.empty(0, device=weight.device))

    replay = _Replay(modules, [*args, *kwargs.values()])
    output = checkpoint(run, *args, *other_tensors, use_reentrant=False, context_fn=lambda: (nullcontext(), replay))
    replay.forget_what_is_unchanged()
    return output


def _run_layers(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


# The state that a recomputation runs on.


class _Replay:
    """What a block has found when it was called. Each recomputation enters this context, and finds the same.

    It saves which values the modules' attributes, weights and buffers were bound to, and what was in the containers and
    objects among the attributes and arguments. No tensor's contents are copied, so a block must not change any in
    place, except for the statistics of its norms.
    """

    def __init__(self, modules: Sequence[nn.Module], arguments: Sequence[Any]) -> None:
        self.context_variables = contextvars.copy_context()
        self.is_entered = False
        self._settings = [read() for read, _ in _SETTINGS]
        self._norms = [part for module in modules for part in module.modules() if updates_running_statistics(part)]
        self._trainable: list[tuple[torch.Tensor, bool]] = []
        """Each weight, with its `requires_grad`."""
        self._saved: list[tuple[_Container, _Container]] = []
        """Each live container, with a shallow copy of it."""
        self._saved_in_objects: list[tuple[_Container, _Container]] = []
        """The same for those inside other objects, until it is known which of them the call has changed."""
        self._seen_ids: set[int] = set()
        self._undo = ExitStack()
        for module in modules:
            self._save_module(module)
        for argument in arguments:
            self._save_value(argument, _DEEPEST, self._saved)

    def _save_module(self, module: nn.Module) -> None:
        # FSDP changes a unit's state between forward and backward, and must find it so.
        if is_a(module, *_FSDP_UNIT_CLASSES):
            return
        attributes = vars(module)
        for entries in (attributes, *tensor_dicts_of(module)):
            self._saved.append((entries, dict(entries)))
        self._trainable += [(weight, weight.requires_grad) for weight in module.parameters(recurse=False)]
        if package_name(module) != "torch":
            for name in attributes.keys() - MODULE_INTERNALS:
                self._save_value(attributes[name], _DEEPEST, self._saved_in_objects)
        for child in module.children():
            self._save_module(child)

    def _save_value(self, value: Any, depth_left: int, saved: list[tuple[_Container, _Container]]) -> None:
        if type(value) in PLAIN or depth_left == 0 or id(value) in self._seen_ids:
            return
        if isinstance(value, torch.Tensor) or callable(value):
            return
        self._seen_ids.add(id(value))
        if not isinstance(value, dict | list | tuple):
            value = attributes_of(value)
            saved = self._saved_in_objects
        if len(value) > LONGEST:
            return
        if not isinstance(value, tuple):
            saved.append((value, _copy_of(value)))
        for item in dict.values(value) if isinstance(value, dict) else value:
            self._save_value(item, depth_left - 1, saved)

    def forget_what_is_unchanged(self) -> None:
        """Keep of other objects only what the call has changed. A KV cache holds the tensors of all earlier blocks."""
        self._saved += [(live, copy) for live, copy in self._saved_in_objects if not _holds_the_same(live, copy)]
        self._saved_in_objects = []

    def __enter__(self) -> None:
        undo = self._undo
        for live, copy in self._saved:
            undo.callback(_refill, live, _copy_of(live))
            _refill(live, copy)
        for weight, requires_grad in self._trainable:
            if weight.requires_grad != requires_grad:
                undo.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(requires_grad)
        for (read, write), value in zip(_SETTINGS, self._settings, strict=True):
            if read() != value:
                undo.callback(write, read())
                write(value)
        self.is_entered = True
        for norm in self._norms:
            for name, buffer in list(norm.named_buffers(recurse=False)):
                undo.callback(setattr, norm, name, buffer)
                setattr(norm, name, buffer.clone())

    def __exit__(self, *exception: object) -> None:
        self.is_entered = False
        self._undo.close()


def _copy_of(container: _Container) -> _Container:
    if isinstance(container, dict):
        return dict(container.items())
    return list(container)


def _holds_the_same(live: Any, copy: Any) -> bool:
    """Return whether a container still has the very items of its copy, in order."""
    if isinstance(live, dict):
        live = [item for entry in live.items() for item in entry]
        copy = [item for entry in copy.items() for item in entry]
    return len(live) == len(copy) and all(first is second for first, second in zip(live, copy, strict=True))


def _refill(live: Any, copy: Any) -> None:
    if _holds_the_same(live, copy):
        return
    live.clear()
    if isinstance(live, dict):
        live.update(copy)
    else:
        live.extend(copy)
