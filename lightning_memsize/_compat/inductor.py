"""Private names for letting Inductor write its Python wrapper, which allocates, and compile none of its kernels.

For each graph, Inductor writes a Python module, the wrapper. Shortened, one looks like this:

    triton_poi_fused_sin_0 = async_compile.triton("triton_poi_fused_sin_0", "<the kernel's source>")

    def call(args):
        (x,) = args
        args.clear()
        buf0 = empty_strided_cuda((8,), (1,), torch.float32)
        triton_poi_fused_sin_0.run(x, buf0, 8, stream=get_raw_stream(0))
        return (buf0,)

Inside `without_kernels`, the first line compiles nothing. `empty_strided_cuda` becomes `Hooks.empty`, the kernel's
`run` becomes what `Hooks.launcher` returns, and `call` becomes what `Hooks.around` returns.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._dynamo.repro import after_aot
from torch._functorch import config as functorch_config
from torch._inductor import async_compile, codecache, config, graph, scheduler, utils
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime import hints, triton_helpers
from torch.utils import _triton

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import answer, ignore, patches

# These override the options of `torch.compile`. Inductor would otherwise time kernels on a real GPU, start a compiler
# or write to the user's caches.
_SETTINGS = {
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_pointwise": False,
    "shape_padding": False,
    "benchmark_fusion": False,
    "coordinate_descent_tuning": False,
    "cpp_wrapper": False,
    "triton.cudagraphs": False,
    "cpp.vec_isa_ok": False,
    "triton.autotune_at_compile_time": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "force_disable_caches": True,
    "compile_threads": 1,
}

# The globals through which a wrapper allocates, each with the type of the device that it allocates on.
_ALLOCATORS = {
    "empty_strided_cuda": "cuda",
    "empty_strided_cpu": "cpu",
    "empty_strided_cpu_pinned": "cpu",
}


class Kernel(NamedTuple):
    """What the memory of the first launch of one of Inductor's Triton kernels depends on."""

    choices: int
    """The number of configurations. If there are several, the first launch times each of them."""
    overwritten: tuple[int, ...]
    """The positions of the arguments that the kernel writes to. They are copied while it is timed."""
    spares_memory: bool
    """Whether a copy that would raise the peak goes to the host instead."""


class Graph(NamedTuple):
    """One graph that Inductor has written a wrapper for."""

    call: Callable[[list[Any]], Any]
    """The wrapper's function, which takes the inputs as a list and empties that list."""
    is_captured: bool
    """Whether the real run would run the graph as a CUDA graph."""
    integers: Callable[..., dict[int, Any]] | None
    """A function that works out, op by op, the integer and boolean results that the user's code gets.

    The function takes the graph's inputs, and returns the results by position. It is None if there is no such result.
    """


class Hooks(NamedTuple):
    """What a rehearsal puts in place of the parts of a wrapper that need a GPU."""

    launcher: Callable[[Kernel], Callable[..., None]]
    """A function that returns what to call in place of a kernel."""
    empty: Callable[..., torch.Tensor]
    """A function that allocates a buffer, given a device type, a shape, strides and a dtype."""
    around: Callable[[Graph], Callable[..., Any]]
    """A function that returns what to call in place of a graph."""
    on_the_host: Callable[[], Any]
    """A function that returns a context in which new tensors for the GPU are made on the CPU."""


def forget_this_machine() -> None:
    """Drop what torch has cached about Triton and this machine's GPUs, before it is asked about another GPU."""
    for owner in (_triton, utils, hints.DeviceProperties):
        for name in vars(owner):
            member = getattr(owner, name)
            if cache_clear := getattr(member, "cache_clear", None):
                cache_clear()


@contextmanager
def own_caches() -> Iterator[None]:
    """Give Inductor and Triton an empty temporary cache folder, so that the user's is neither read nor written."""
    with utils.fresh_cache():
        yield


@contextmanager
def without_kernels(hooks: Hooks) -> Iterator[None]:
    """Have Inductor compile graphs to wrappers that call `hooks`, and build or launch no kernel."""
    compiler = _WrapperOnlyCompiler(hooks)
    replacements: dict[tuple[Any, str], Callable[..., Any]] = {
        (torch._TorchCompileInductorWrapper, "__call__"): compiler.compile_graph,
        (async_compile.AsyncCompile, "triton"): compiler.load_kernel,
        (graph.GraphLowering, "compile_to_module"): compiler.load_wrapper,
        (joint_graph.UniformValueConstantFolder, "run"): compiler.fold_constants,
        # A C++ kernel, for work on the CPU, becomes a function that does nothing.
        (async_compile.AsyncCompile, "cpp_pybinding"): answer(ignore),
        # This reads the address of each input, and a hollow tensor has no real one.
        (utils, "copy_misaligned_inputs"): answer(([], [])),
        # This asks nvcc for its version.
        (after_aot, "save_graph_repro"): ignore,
        # Triton would build its driver module for each of the rest. The two figures serve only estimates of time, which
        # no allocation depends on.
        (scheduler, "get_gpu_dram_gbps"): answer(1000),
        (scheduler, "get_device_tflops"): answer(100),
        (triton_helpers, "set_driver_to_gpu"): ignore,
        (_triton, "triton_hash_with_backend"): answer(""),
    }
    with (
        patches(Effect.COMPILE, replacements),
        config.patch(compile_threads=1, force_disable_caches=True),
        # The backward graph is compiled together with the forward graph, and not at the first backward pass.
        functorch_config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


class _WrapperOnlyCompiler:
    """The replacements for the steps of Inductor's work. Each method takes the function that it replaces first.

    Dynamo hands each graph to `compile_graph`. Within that call, Inductor folds constants (`fold_constants`), and then
    writes and imports a wrapper (`load_wrapper`). The wrapper's import asks for each of its kernels (`load_kernel`).
    """

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._autotuners_by_source: dict[str, Any] = {}
        self._wants_cuda_graphs = False
        """Whether the user's options for the graph that is being compiled ask for CUDA graphs."""

    def compile_graph(self, original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
        """Compile a graph with `_SETTINGS` on top of the user's options, which stay as they are."""
        self._wants_cuda_graphs = backend.config.get("triton.cudagraphs", config.triton.cudagraphs)
        backend = copy.copy(backend)
        backend.config = backend.config | _SETTINGS
        return original(backend, *args, **kwargs)

    def fold_constants(self, original: Callable[..., Any], *args: Any) -> Any:
        """Fold constants on the CPU, since folding really computes them."""
        with self._hooks.on_the_host():
            return original(*args)

    def load_wrapper(self, original: Callable[..., Any], lowering: Any) -> Any:
        """Write and import a graph's wrapper, and then replace the globals through which it would reach the GPU."""
        wrapper = original(lowering)
        wrapper_globals = vars(wrapper)
        for name, device_type in _ALLOCATORS.items():
            wrapper_globals[name] = partial(self._hooks.empty, device_type)
        wrapper_globals["get_raw_stream"] = ignore
        wrapper_globals["copy_if_misaligned"] = lambda tensor: tensor

        # A graph with work on the CPU is not captured.
        is_captured = self._wants_cuda_graphs and "cpu" not in lowering.device_types
        integers = _integer_results_function(lowering.module)
        wrapper.call = self._hooks.around(Graph(wrapper.call, is_captured, integers))
        return wrapper

    def load_kernel(self, original: Any, compiler: Any, name: str, source: str, *args: Any, **kwargs: Any) -> Any:
        """Return a Triton kernel's autotuner, with the launcher from the hooks as its `run`.

        Importing the kernel's source works out its configurations, and compiles none of them.
        """
        if source not in self._autotuners_by_source:
            autotuner = getattr(codecache.PyCodeCache.load(source), name)
            autotuner.run = self._hooks.launcher(_describe_kernel(autotuner))
            self._autotuners_by_source[source] = autotuner
        return self._autotuners_by_source[source]


def _describe_kernel(autotuner: Any) -> Kernel:
    """Read a `CachingAutotuner` (torch/_inductor/runtime/triton_heuristics.py)."""
    parameters = autotuner.fn.arg_names
    overwritten = tuple(parameters.index(name) for name in autotuner.mutated_arg_names if name in parameters)
    return Kernel(choices=len(autotuner.configs), overwritten=overwritten, spares_memory=autotuner.optimize_mem)


def _integer_results_function(module: torch.fx.GraphModule) -> Callable[..., dict[int, Any]] | None:
    """Return the value of `Graph.integers`: a copy of the graph without the ops that only other results need."""
    positions = _integer_result_positions(module.graph)
    if not positions:
        return None
    pruned_graph = copy.deepcopy(module.graph)
    output_node: Any = pruned_graph.output_node()
    results = output_node.args[0]
    output_node.args = ({position: results[position] for position in positions},)

    pruned_module = torch.fx.GraphModule(module, pruned_graph)
    # Only inputs and the output count as having side effects, so even ops that write in place are dropped if unused.
    pruned_graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    pruned_module.recompile()
    return pruned_module.forward


def _integer_result_positions(fx_graph: torch.fx.Graph) -> list[int]:
    """Return the positions of the results that the user's code gets and that are tensors of no floating-point type."""
    output_node = fx_graph.output_node()
    results: Any = output_node.args[0]
    positions = []
    # The other results are saved for backward.
    for position in output_node.meta.get("user_visible_output_idxs", ()):
        # A result may also be None or a number, which has no `meta`.
        example = getattr(results[position], "meta", {}).get("val")
        if isinstance(example, torch.Tensor) and not example.is_floating_point():
            positions.append(position)
    return positions
