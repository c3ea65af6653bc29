"""Telling classes apart by name, since Lightning comes in two packages and other libraries may not be installed."""

import importlib
from types import ModuleType


def package_name(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def is_a(value: object, *class_names: str) -> bool:
    """`isinstance`, by the names of classes."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def overrides(module: object, hook: str) -> bool:
    """Whether a LightningModule of either package has a hook of its own."""
    owner = next(cls for cls in type(module).__mro__ if hook in vars(cls))
    return hook in vars(module) or owner.__name__ not in ("LightningModule", "DataHooks", "ModelHooks")


def package_of(instance: object) -> ModuleType:
    """`lightning.pytorch` or `pytorch_lightning`. Their classes do not mix."""
    standalone = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(instance).__mro__)
    unified = any(cls.__module__.startswith("lightning.pytorch.") for cls in type(instance).__mro__)
    return importlib.import_module("pytorch_lightning" if standalone and not unified else "lightning.pytorch")
