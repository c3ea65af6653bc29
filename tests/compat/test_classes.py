"""Each test fails when Lightning renames or moves a class that _compat/classes.py knows by name."""

import lightning.pytorch
from torch import nn

from lightning_memsize._compat import classes


def test_a_plain_module_overrides_no_hook(package):
    hook_classes = package.core.hooks
    hooks = {"training_step", "validation_step", "predict_step", "backward", "optimizer_step", "configure_optimizers"}
    for cls in (hook_classes.ModelHooks, hook_classes.DataHooks):
        hooks.update(name for name in vars(cls) if not name.startswith("_"))
    module = package.LightningModule()
    assert [hook for hook in hooks if classes.overrides(module, hook)] == []


def test_a_hook_is_overridden_in_a_class_or_on_an_instance(package):
    class Module(package.LightningModule):
        def on_after_backward(self):
            pass

    module = Module()
    module.on_before_backward = print
    assert classes.overrides(module, "on_after_backward")
    assert classes.overrides(module, "on_before_backward")


def test_a_users_subclass_is_traced_to_its_package(package):
    class Module(package.LightningModule):
        pass

    assert classes.package_of(Module()) is package
    assert classes.is_a(Module(), "Trainer", "LightningModule")
    assert not classes.is_a(Module(), "Trainer")
    assert classes.package_name(package.Callback()) == package.__name__.partition(".")[0]


def test_any_other_object_goes_with_the_unified_package():
    assert classes.package_of(nn.Identity()) is lightning.pytorch
