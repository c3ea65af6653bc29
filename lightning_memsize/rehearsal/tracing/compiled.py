"""`torch.compile` in a rehearsal. torch itself traces, partitions and fuses, and its wrapper is then traced in turn.

That wrapper is Python which allocates each buffer, launches kernels and calls cuBLAS and the like. The launches are
skipped, so no kernel is ever compiled.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_memsize._compat import dynamo, inductor
from lightning_memsize._compat.autograd_walk import gradients
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch
from lightning_memsize._compat.torch_dispatch import backward_entry
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.memory.trace_reading import LiveBytes
from lightning_memsize.records.trace import GRAPH_POOL
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.device_mode import DeviceMode
from lightning_memsize.rehearsal.tracing.hollow import blocks_of, forget_blanks
from lightning_memsize.rehearsal.tracing.recorder import Recorder

BACKENDS = ("inductor", "eager", "aot_eager")
"""The backends that can be followed. No other is ever called, since it may build or count something."""
SECONDS_PER_GRAPH = 900
"""The time limit for compiling one graph, which takes the place of the limit for a batch meanwhile."""


@contextmanager
def followed_compile(context: TraceContext, watchdog: Watchdog, cache_bytes: int) -> Iterator[None]:
    """Let `torch.compile` work inside a rehearsal, and trace what it generates.

    `cache_bytes` is the size of the GPU's L2 cache.
    """
    follower = _CompileFollower(context, watchdog, cache_bytes)
    hooks = inductor.Hooks(follower.launcher_for, follower.allocate_buffer, follower.runner_for, _HostMode)
    dynamo.never_enter(Recorder.__torch_dispatch__.__code__, DeviceMode.__torch_function__.__code__)

    def run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if context.compiling:
            # The compiler's tensors are on the GPU, and autograd's own engine would ask the driver for its streams.
            return gradients(*args, **kwargs)
        return original(*args, **kwargs)

    with (
        patch(Effect.COMPILE, *backward_entry(), run_backward),
        dynamo.as_in_the_real_run(follower.device_of, follower.compiling),
        inductor.without_kernels(hooks),
    ):
        yield


class _HostMode(TorchFunctionMode):
    """Sends every call with a `device=` to the CPU, for the real tensors that Inductor makes to fold constants."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


class _CompileFollower:
    """The callbacks through which Dynamo and Inductor reach the trace.

    `compiling` and `device_of` serve while a graph is being compiled. The others take the place of parts of the wrapper
    that Inductor has written: `runner_for` of its entry point, `allocate_buffer` of its allocations, and `launcher_for`
    of its kernels. They also count what a compiled run allocates outside that wrapper, for CUDA graphs and autotuning.
    """

    def __init__(self, context: TraceContext, watchdog: Watchdog, cache_bytes: int) -> None:
        self._context = context
        self._watchdog = watchdog
        self._cache_bytes = cache_bytes
        self._live_bytes = LiveBytes()
        self._events_counted = 0
        """The number of the ledger's events that `_live_bytes` has seen."""

    @contextmanager
    def compiling(self, backend: str) -> Iterator[None]:
        """Span the compilation of one frame."""
        if backend not in BACKENDS:
            raise Untraceable(f"it is compiled with the backend {backend}")
        was_compiling = self._context.compiling
        self._context.compiling = True
        self._watchdog.restart(SECONDS_PER_GRAPH)
        try:
            yield
        finally:
            self._context.compiling = was_compiling
            self._watchdog.restart()

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        """Return the device on which the compiler is to see one of the step's tensors."""
        context = self._context
        # While this flag is set, `on_target` takes every tensor for one of the compiler's own.
        context.compiling = False
        try:
            return context.device if context.on_target(tensor) else tensor.device
        finally:
            context.compiling = True

    def allocate_buffer(self, device_type: str, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        """Return a buffer for the wrapper. Its contents are unknown, since the kernel that fills it is skipped."""
        buffer = torch.empty_strided(shape, strides, dtype=dtype, device=device_type)
        forget_blanks(buffer)
        return buffer

    def runner_for(self, graph: inductor.Graph) -> Callable[..., Any]:
        """Return the function to call in place of a compiled graph."""

        def run(arguments: list[Any]) -> Any:
            with self._context.resume_device_mode():
                # This comes first, since the graph empties its list of arguments.
                integer_results = self._integer_results(graph, arguments)
                capture = self._as_cuda_graph(arguments) if graph.is_captured else nullcontext()
                with capture:
                    results = graph.call(arguments)
                # The step may branch on these results, or take a size from them, so they need their values.
                with self._context.uncounted():
                    for position, tensor in integer_results.items():
                        results[position].copy_(tensor)
                return results

        return run

    def _integer_results(self, graph: inductor.Graph, arguments: list[Any]) -> dict[int, Any]:
        """Return the graph's integer and boolean results by their positions, from eager ops that are not counted."""
        # If that fails, the results get placeholder values, which a note says.
        with self._context.uncounted(), suppress(Exception):
            if graph.integers is not None:
                return graph.integers(*arguments)
        return {}

    @contextmanager
    def _as_cuda_graph(self, arguments: list[Any]) -> Iterator[None]:
        """Allocate as a CUDA graph does: in its own pool, and with copies of the inputs whose address may change.

        The source is torch/_inductor/cudagraph_trees.py.
        """
        ledger = self._context.ledger
        self._context.drop_workspaces()
        outer_stream = ledger.stream
        ledger.stream = GRAPH_POOL
        try:
            arguments[:] = [argument.clone() if _may_change_address(argument) else argument for argument in arguments]
            yield
        finally:
            ledger.stream = outer_stream
            self._context.drop_workspaces()

    def launcher_for(self, kernel: inductor.Kernel) -> Callable[..., None]:
        """Return the function to call in place of a kernel. It only counts the autotuning of the first launch."""
        needs_tuning = kernel.choices > 1

        def launch(*args: Any, **kwargs: Any) -> None:
            nonlocal needs_tuning
            if needs_tuning:
                needs_tuning = False
                for _ in range(kernel.choices):
                    self._time_one_choice(kernel, args)

        return launch

    def _time_one_choice(self, kernel: inductor.Kernel, args: tuple[Any, ...]) -> None:
        """Allocate and free what timing one configuration of a kernel does.

        A timing overwrites a buffer to empty the L2 cache, and works on copies of the arguments that the kernel writes
        to (torch/_inductor/runtime/triton_heuristics.py).
        """
        room_bytes = self._bytes_below_peak() if kernel.spares_memory else math.inf
        buffers = [torch.empty(self._cache_bytes, dtype=torch.uint8, device=self._context.device)]
        for position in kernel.overwritten:
            tensor = args[position]
            if tensor.nbytes <= room_bytes:
                room_bytes -= tensor.nbytes
                buffers.append(torch.empty_like(tensor))

    def _bytes_below_peak(self) -> int:
        """Return how much can be allocated now without raising the peak so far."""
        events = self._context.ledger.events
        self._live_bytes.add(events[self._events_counted :])
        self._events_counted = len(events)
        return self._live_bytes.peak_bytes - self._live_bytes.level_bytes


def _may_change_address(argument: object) -> bool:
    """Return whether a graph's input is a tensor that is neither a weight or buffer nor in the graphs' pool."""
    if not isinstance(argument, torch.Tensor):
        return False
    for block in blocks_of(argument):
        if block.stream != GRAPH_POOL and block.category not in ("parameters", "buffers"):
            return True
    return False
