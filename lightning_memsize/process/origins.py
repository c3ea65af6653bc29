"""Whose code a file is: ours or a framework's, another installed library's, or the user's own."""

import functools
import importlib.util
import os
import site
import sysconfig
from enum import Enum, auto
from types import FrameType


class Origin(Enum):
    FRAMEWORK = auto()
    """This package, torch, Lightning and the standard library."""
    LIBRARY = auto()
    USER = auto()


def folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else "<"


_FRAMEWORKS = ("lightning_memsize", "torch", "lightning", "pytorch_lightning", "lightning_utilities")
_FRAMEWORK_FOLDERS = tuple(map(folder_of, _FRAMEWORKS))
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("scripts"))
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")


@functools.lru_cache(maxsize=4096)
def origin_of(filename: str) -> Origin:
    if filename.startswith(_FRAMEWORK_FOLDERS):
        return Origin.FRAMEWORK
    if filename.startswith(_INSTALLED):
        return Origin.LIBRARY
    return Origin.FRAMEWORK if filename.startswith(_STANDARD_LIBRARY) else Origin.USER


def package_of_file(filename: str) -> str:
    """Of a library's file."""
    folder = next(folder for folder in _INSTALLED if filename.startswith(folder))
    return os.path.relpath(filename, folder).split(os.sep)[0].removesuffix(".py")


def is_cached(frame: FrameType) -> bool:
    """Whether it runs a module's function whose result `functools` keeps."""
    return hasattr(frame.f_globals.get(frame.f_code.co_name), "cache_info")
