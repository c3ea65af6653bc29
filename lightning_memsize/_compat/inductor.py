"""Private names for letting Inductor write its Python wrapper, which allocates, and compile none of its kernels."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

# Each of these would time kernels on a real card, start a compiler or write to the user's caches.
_SETTINGS = {
    **dict.fromkeys(("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "shape_padding"), False),
    **dict.fromkeys(("benchmark_fusion", "coordinate_descent_tuning", "cpp_wrapper", "triton.cudagraphs"), False),
    **dict.fromkeys(("cpp.vec_isa_ok", "triton.autotune_at_compile_time", "size_asserts", "alignment_asserts"), False),
    "force_disable_caches": True,
    "compile_threads": 1,
}


class Kernel(NamedTuple):
    """What the first launch of one of Inductor's kernels depends on."""

    choices: int
    """With more than one, each is timed."""
    overwritten: tuple[int, ...]
    """The positions of the arguments that are copied for that."""
    spares_memory: bool
    """Copies that would raise the peak go to the host."""


class Graph(NamedTuple):
    call: Callable[[list[Any]], Any]
    """It empties the list."""
    is_captured: bool
    """The real one runs as a CUDA graph."""
    integers: Callable[..., dict[int, Any]] | None
    """Works out, op by op, the integer and boolean results that the user's code gets, by their positions."""


def _integers_of(module: torch.fx.GraphModule) -> Callable[..., dict[int, Any]] | None:
    last = module.graph.output_node()
    results = {position: last.args[0][position] for position in last.meta.get("user_visible_output_idxs", ())}  # type: ignore[index]
    examples = {position: getattr(node, "meta", {}).get("val") for position, node in results.items()}
    wanted = [key for key, each in examples.items() if isinstance(each, torch.Tensor) and not each.is_floating_point()]
    if not wanted:
        return None
    part = copy.deepcopy(module.graph)
    outputs: Any = part.output_node().args[0]
    part.output_node().args = ({position: outputs[position] for position in wanted},)
    pruned = torch.fx.GraphModule(module, part)
    part.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    pruned.recompile()
    return pruned.forward


class Hooks(NamedTuple):
    launcher: Callable[[Kernel], Callable[..., None]]
    """Gives what to call in place of a kernel."""
    empty: Callable[..., torch.Tensor]
    """Takes a device type, a shape, strides and a dtype."""
    around: Callable[[Graph], Callable[..., Any]]
    """Gives what to call in place of a graph."""
    on_the_host: Callable[[], Any]
    """A context in which new tensors for the card are made on the CPU."""


def forget_this_machine() -> None:
    """Drop the answers that torch has kept about Triton and the GPUs here, before it is asked about another card."""
    for owner in (_triton, utils, hints.DeviceProperties):
        for name in vars(owner):
            if clear := getattr(getattr(owner, name), "cache_clear", None):
                clear()


@contextmanager
def own_caches() -> Iterator[None]:
    with utils.fresh_cache():
        yield


@contextmanager
def without_kernels(hooks: Hooks) -> Iterator[None]:
    launchers: dict[str, Any] = {}
    captures = [False]

    def compile_graph(original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
        captures[0] = backend.config.get("triton.cudagraphs", config.triton.cudagraphs)
        backend = copy.copy(backend)
        backend.config = backend.config | _SETTINGS
        return original(backend, *args, **kwargs)

    def load_kernel(original: Any, compiler: Any, name: str, source: str, *args: Any, **kwargs: Any) -> Any:
        """Importing its source works out the configurations, and compiles none."""
        if source not in launchers:
            tuner = getattr(codecache.PyCodeCache.load(source), name)
            names = tuner.fn.arg_names
            overwritten = tuple(names.index(each) for each in tuner.mutated_arg_names if each in names)
            tuner.run = hooks.launcher(Kernel(len(tuner.configs), overwritten, tuner.optimize_mem))
            launchers[source] = tuner
        return launchers[source]

    def load_wrapper(original: Callable[..., Any], lowering: Any) -> Any:
        module = original(lowering)
        names = vars(module)
        for kind in ("cuda", "cpu", "cpu_pinned"):
            names[f"empty_strided_{kind}"] = lambda *args, kind=kind: hooks.empty(kind.removesuffix("_pinned"), *args)
        names.update(get_raw_stream=ignore, copy_if_misaligned=lambda tensor: tensor)
        # A graph with work on the CPU is not captured.
        is_captured = captures[0] and "cpu" not in lowering.device_types
        module.call = hooks.around(Graph(module.call, is_captured, _integers_of(lowering.module)))
        return module

    def fold(original: Callable[..., Any], *args: Any) -> Any:
        with hooks.on_the_host():
            return original(*args)

    replacements: dict[tuple[Any, str], Callable[..., Any]] = {
        (torch._TorchCompileInductorWrapper, "__call__"): compile_graph,
        (async_compile.AsyncCompile, "triton"): load_kernel,
        (async_compile.AsyncCompile, "cpp_pybinding"): answer(ignore),
        (graph.GraphLowering, "compile_to_module"): load_wrapper,
        (joint_graph.UniformValueConstantFolder, "run"): fold,
        (utils, "copy_misaligned_inputs"): answer(([], [])),
        (after_aot, "save_graph_repro"): ignore,  # It asks nvcc for its version.
        # For estimates of time that no allocation depends on. Triton would build its driver module to answer.
        (scheduler, "get_gpu_dram_gbps"): answer(1000),
        (scheduler, "get_device_tflops"): answer(100),
        (triton_helpers, "set_driver_to_gpu"): ignore,
        (_triton, "triton_hash_with_backend"): answer(""),
    }
    with (
        patches(Effect.COMPILE, replacements),
        config.patch(compile_threads=1, force_disable_caches=True),
        functorch_config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield
