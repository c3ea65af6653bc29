"""Each test fails when Lightning renames or moves a class that _compat/callbacks.py knows by name."""

import lightning
from packaging.version import Version

from lightning_memsize import MemSizeCallback
from lightning_memsize._compat import callbacks


def test_every_listed_name_is_one_of_lightnings_callbacks(package):
    names = {*callbacks._TAKE_MEMORY, *callbacks._TAKE_NO_MEMORY} - {MemSizeCallback.__name__}
    if Version(lightning.__version__) < Version("2.6"):
        names.remove("WeightAveraging")
    for name in names:
        assert getattr(package.callbacks, name).__name__ == name


def test_which_callbacks_take_memory(package):
    class UsersCallback(package.Callback):
        pass

    class UsersCheckpoint(package.callbacks.ModelCheckpoint):
        pass

    taking = [package.callbacks.StochasticWeightAveraging(0.1), UsersCallback()]
    not_taking = [package.callbacks.Timer(), package.callbacks.TQDMProgressBar(), UsersCheckpoint(), MemSizeCallback()]
    assert callbacks.taking_memory(not_taking + taking) == taking


def test_the_empty_hooks_are_those_of_lightnings_base_class(package):
    class Callback(package.Callback):
        def on_after_backward(self, trainer, module):
            pass

    assert callbacks.has_hook(Callback(), "on_after_backward")
    assert not callbacks.has_hook(Callback(), "on_before_backward")
    assert not callbacks.has_hook(Callback(), "no_such_hook")

    module = package.LightningModule()
    callback = package.Callback()
    assert not callbacks.has_hooks(module, [callback], "on_before_backward", "on_after_backward")
    callback.on_after_backward = print
    assert callbacks.has_hooks(module, [callback], "on_before_backward", "on_after_backward")
    module.on_before_backward = print
    assert callbacks.has_hooks(module, [], "on_before_backward")
