"""Telling classes apart by name, since Lightning comes in two packages and other libraries may not be installed."""

import importlib
from types import ModuleType

# The classes from which a LightningModule inherits the default of each hook.
_CLASSES_WITH_DEFAULT_HOOKS = ("LightningModule", "DataHooks", "ModelHooks")


def package_name(value: object) -> str:
    """Return the name of the top-level package that defines a value's class."""
    return str(type(value).__module__).partition(".")[0]


def is_a(value: object, *class_names: str) -> bool:
    """Return whether a value's class, or one of its base classes, has one of these names."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def overrides(module: object, hook: str) -> bool:
    """Return whether a LightningModule of either package overrides a hook, in its class or on the instance."""
    defining_class = next(cls for cls in type(module).__mro__ if hook in vars(cls))
    return hook in vars(module) or defining_class.__name__ not in _CLASSES_WITH_DEFAULT_HOOKS


def package_of(instance: object) -> ModuleType:
    """Return the package that an object was built for: `pytorch_lightning`, or otherwise `lightning.pytorch`.

    The classes of the two packages do not mix, so whatever is built to go with the object must come from the same one.
    """
    module_names = [cls.__module__ for cls in type(instance).__mro__]
    is_standalone = any(name.startswith("pytorch_lightning.") for name in module_names)
    is_unified = any(name.startswith("lightning.pytorch.") for name in module_names)
    if is_standalone and not is_unified:
        return importlib.import_module("pytorch_lightning")
    return importlib.import_module("lightning.pytorch")
