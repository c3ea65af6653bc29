"""Finding a script's models among all of the modules in its process, since nothing hands them to the command."""

from collections.abc import Iterator

from torch import nn

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.lightning_script import FABRIC_WRAPPER
from lightning_memsize._compat.torch_compile import COMPILED_WRAPPER
from lightning_memsize.cli.script.ranks import Wrapper
from lightning_memsize.rehearsal.tracing.hollow import blocks_of

# The classes of what `Fabric.setup` and `torch.compile` return.
_LIBRARY_WRAPPERS = (FABRIC_WRAPPER, COMPILED_WRAPPER)


def models_among(modules: list[nn.Module]) -> list[nn.Module]:
    """Return the modules that have weights and are no part of another module, out of their wrappers.

    If some of those are on the GPU, the others are left out.
    """
    candidates = [module for module in modules if _is_initialised(module) and not _is_wrapper(module)]
    submodule_ids: set[int] = set()
    for module in candidates:
        for child in module.children():
            submodule_ids.update(map(id, _with_wrapped_modules(child)))
    models = [module for module in candidates if id(module) not in submodule_ids and _has_weights(module)]
    models_on_the_gpu = [model for model in models if has_weights_on_the_gpu(model)]
    return models_on_the_gpu or models


def root_of(models: list[nn.Module]) -> nn.Module:
    """Return one module to plan: the only model, or else a container that names each model after its class."""
    if len(models) == 1:
        return models[0]
    models_by_name: dict[str, nn.Module] = {}
    for number, model in enumerate(models, start=1):
        name = type(model).__name__
        if name in models_by_name:
            name = f"{name}_{number}"
        models_by_name[name] = model
    return nn.ModuleDict(models_by_name)


def has_weights_on_the_gpu(module: nn.Module) -> bool:
    """Return whether the ledger counts any of a module's weights on the device."""
    return any(blocks_of(weight) for weight in module.parameters() if not nn.parameter.is_lazy(weight))


def _is_initialised(module: nn.Module) -> bool:
    """Return whether `Module.__init__` has run, without which a module cannot be asked for its children."""
    return "training" in vars(module)


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, Wrapper) or is_a(module, *_LIBRARY_WRAPPERS)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _with_wrapped_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a module and, if it is a wrapper, what is inside it through any number of wrappers."""
    yield module
    if _is_wrapper(module):
        for child in module.children():
            yield from _with_wrapped_modules(child)
