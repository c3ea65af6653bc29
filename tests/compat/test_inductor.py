"""Each test fails when a private torch name in _compat/inductor.py stops meaning what we rely on.

A real compile takes many seconds, so each test enters Inductor at one of the patched places. tests/compiled has whole
runs.
"""

import inspect
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType

import pytest
import torch

if torch.__version__ < "2.11":
    pytest.skip("following torch.compile is tested from torch 2.11 on", allow_module_level=True)
triton = pytest.importorskip("triton")

from torch._inductor import compile_fx, config  # noqa: E402
from torch._inductor.async_compile import AsyncCompile  # noqa: E402
from torch._inductor.codegen import wrapper as wrapper_codegen  # noqa: E402
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder  # noqa: E402
from torch._inductor.graph import GraphLowering  # noqa: E402
from torch._inductor.runtime.hints import DeviceProperties  # noqa: E402
from torch._inductor.runtime.runtime_utils import cache_dir  # noqa: E402
from torch._inductor.runtime.triton_heuristics import CachingAutotuner  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._triton import has_triton_package  # noqa: E402

from lightning_memsize._compat import inductor  # noqa: E402

# A module like the one that Inductor writes for a kernel, with only what we read of the autotuner.
KERNEL_SOURCE = """
from types import SimpleNamespace

kernel = SimpleNamespace(
    fn=SimpleNamespace(arg_names=["in_ptr0", "in_out_ptr0", "xnumel"]),
    mutated_arg_names=["in_out_ptr0"],
    configs=["narrow", "wide"],
    optimize_mem=True,
)
"""


@pytest.fixture
def host_entries():
    """A list with an item for each time that the hook `on_the_host` was entered."""
    return []


@pytest.fixture
def hooks(host_entries):
    """Hooks that return what they are given, so that a test finds it where Inductor would call the result."""

    @contextmanager
    def on_the_host():
        host_entries.append("entered")
        yield

    return inductor.Hooks(
        launcher=lambda kernel: kernel, empty=lambda *args: args, around=lambda graph: graph, on_the_host=on_the_host
    )


def graph_with_an_integer_result():
    """Return a graph whose first two results the user sees. The third would be saved for backward."""
    module = make_fx(lambda x: (x.sin(), x.argmax(), x.argmin()))(torch.ones(3))
    module.graph.output_node().meta.update(user_visible_output_idxs=[0, 1], original_output_strides=[(1,), (), ()])
    return module


def test_every_setting_exists():
    for name in inductor._SETTINGS:
        attrgetter(name)(config)


def test_our_settings_reach_the_compiler_and_the_users_options_stay(hooks, monkeypatch):
    monkeypatch.setattr(compile_fx, "compile_fx", lambda *args, config_patches, **kwargs: config_patches)
    options = {"max_autotune": True, "epilogue_fusion": False}
    backend = torch._TorchCompileInductorWrapper(None, options, None)
    with inductor.without_kernels(hooks):
        settings = backend(None, [])
    assert settings == {**options, **inductor._SETTINGS}
    assert backend.config == options


def test_a_kernel_is_imported_and_not_compiled(hooks):
    with inductor.own_caches(), inductor.without_kernels(hooks):
        autotuner = AsyncCompile().triton("kernel", KERNEL_SOURCE, device_str="cuda")
        cpp_kernel = AsyncCompile().cpp_pybinding(["float*"], "not C++")
    assert autotuner.run == inductor.Kernel(choices=2, overwritten=(1,), spares_memory=True)
    assert cpp_kernel(torch.ones(1)) is None


def test_the_real_autotuner_has_what_we_read():
    """Building one needs a description of a GPU and a kernel, whose form changes with every release."""

    def kernel(in_ptr0, xnumel):
        pass

    assert {"fn", "mutated_arg_names", "configs", "optimize_mem"} <= set(CachingAutotuner.__init__.__code__.co_names)
    assert callable(CachingAutotuner.run)
    assert triton.jit(kernel).arg_names == ["in_ptr0", "xnumel"]


def test_a_wrapper_gets_our_allocators_and_its_integer_results(hooks, monkeypatch):
    written = ModuleType("wrapper")
    written.call = print
    monkeypatch.setattr(GraphLowering, "compile_to_module", lambda lowering: written)
    lowering = GraphLowering(graph_with_an_integer_result())
    assert not lowering.device_types  # Running the lowering fills this in.
    with inductor.without_kernels(hooks):
        wrapper = lowering.compile_to_module()
    assert wrapper.empty_strided_cuda((2,), (1,), torch.half) == ("cuda", (2,), (1,), torch.half)
    assert wrapper.empty_strided_cpu_pinned((2,), (1,), torch.half)[0] == "cpu"

    graph = wrapper.call
    assert graph.call is print
    assert not graph.is_captured
    assert graph.integers(torch.tensor([1.0, 0.0, 5.0])) == {1: 2}


def test_inductor_writes_the_names_that_we_replace_or_read():
    names = ["empty_strided_cuda", "empty_strided_cpu", "get_raw_stream"]
    if torch.__version__ >= "2.13":
        names += ["empty_strided_cpu_pinned", "copy_if_misaligned"]
    source = inspect.getsource(wrapper_codegen)
    assert [name for name in names if name not in source] == []
    assert 'meta["user_visible_output_idxs"]' in inspect.getsource(compile_fx)


def test_constants_are_folded_on_the_host(hooks, host_entries):
    with inductor.without_kernels(hooks):
        UniformValueConstantFolder(graph_with_an_integer_result()).run()
    assert host_entries == ["entered"]


def test_cached_answers_about_this_machine_are_dropped():
    has_triton_package()
    assert has_triton_package.cache_info().currsize == 1
    inductor.forget_this_machine()
    assert has_triton_package.cache_info().currsize == 0
    assert DeviceProperties.create.cache_info().currsize == 0


def test_our_caches_are_in_a_folder_of_their_own():
    users_folder = cache_dir()
    with inductor.own_caches():
        our_folder = cache_dir()
    assert our_folder != users_folder
    assert not Path(our_folder).exists()
    assert cache_dir() == users_folder
