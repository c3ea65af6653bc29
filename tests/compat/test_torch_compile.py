"""Each test fails when torch changes a private name in _compat/torch_compile.py."""

import torch
from torch import nn

from lightning_memsize._compat import torch_compile
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch


def asks():
    return torch_compile.is_compiled_code(caller_of="asks")


def test_what_compile_wraps():
    module = nn.Linear(2, 2)
    assert torch_compile.compiled_from(torch.compile(module)) is module
    assert type(torch.compile(module)).__name__ == torch_compile.COMPILED_WRAPPER
    source, compile_again = torch_compile.uncompiled(torch.compile(asks))
    assert source is asks
    assert torch_compile.is_compiler(compile_again)
    assert torch_compile.uncompiled(asks) is None
    assert torch_compile.uncompiled(torch.compiler.disable(asks)) is None


def test_a_call_of_compiled_code_is_seen_with_its_backend():
    names = []

    def enter(original, callback):
        names.append(torch_compile.backend_name(callback))

    calls = [torch.compile(asks), torch.compile(asks, backend="aot_eager"), torch.compiler.disable(asks), asks]
    with patch(Effect.LABELS, *torch_compile.compile_entry(), enter):
        assert [call() for call in calls] == [True, True, False, False]
    assert list(filter(None, names)) == ["inductor", "aot_eager"]


def test_a_module_is_compiled_in_place_with_the_options_of_a_wrapper():
    backend_names = []

    def enter(original, callback):
        backend_names.append(torch_compile.backend_name(callback))

    module = nn.Linear(2, 2)
    torch_compile.compile_as(torch.compile(module, backend="aot_eager"), module)
    with patch(Effect.LABELS, *torch_compile.compile_entry(), enter):
        module(torch.ones(2))
    assert set(filter(None, backend_names)) == {"aot_eager"}
