"""`torch.compile` in a rehearsal. torch itself traces, partitions and fuses, and its wrapper is then traced in turn.

That wrapper is Python which allocates each buffer, launches kernels and calls cuBLAS and the like. The launches are
skipped, so no kernel is ever compiled.
"""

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
"""Those that can be followed. No other is ever called, since it may build or count something."""
SECONDS_PER_GRAPH = 900


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **{key: "cpu" if key == "device" else value for key, value in (kwargs or {}).items()})


def _moves(argument: object) -> bool:
    blocks = blocks_of(argument) if isinstance(argument, torch.Tensor) else []
    return any(each.stream != GRAPH_POOL and each.category not in ("parameters", "buffers") for each in blocks)


class _Graphs:
    def __init__(self, context: TraceContext, watchdog: Watchdog, cache_bytes: int) -> None:
        self._context, self._watchdog, self._cache_bytes = context, watchdog, cache_bytes
        self._live = LiveBytes()
        self._counted = 0

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        context = self._context
        context.compiling = False
        try:
            return context.device if context.on_target(tensor) else tensor.device
        finally:
            context.compiling = True

    @contextmanager
    def compiling(self, backend: str) -> Iterator[None]:
        if backend not in BACKENDS:
            raise Untraceable(f"it is compiled with the backend {backend}")
        before, self._context.compiling = self._context.compiling, True
        self._watchdog.restart(SECONDS_PER_GRAPH)
        try:
            yield
        finally:
            self._context.compiling = before
            self._watchdog.restart()

    def empty(self, kind: str, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=kind)
        forget_blanks(tensor)
        return tensor

    def around(self, graph: inductor.Graph) -> Callable[..., Any]:
        def run(arguments: list[Any]) -> Any:
            with self._context.showing_devices():
                known = self._integers(graph, arguments)
                with self._captured(arguments) if graph.is_captured else nullcontext():
                    results = graph.call(arguments)
                with self._context.uncounted():  # The step may branch on these, or take a size from them.
                    for position, tensor in known.items():
                        results[position].copy_(tensor)
                return results

        return run

    @contextmanager
    def _captured(self, arguments: list[Any]) -> Iterator[None]:
        """A CUDA graph works in its own pool, on copies of the inputs that move (_inductor/cudagraph_trees.py)."""
        context, ledger = self._context, self._context.ledger
        context.drop_workspaces()
        before, ledger.stream = ledger.stream, GRAPH_POOL
        try:
            arguments[:] = [each.clone() if _moves(each) else each for each in arguments]
            yield
        finally:
            ledger.stream = before
            context.drop_workspaces()

    def _integers(self, graph: inductor.Graph, arguments: list[Any]) -> dict[int, Any]:
        with self._context.uncounted(), suppress(Exception):  # They are then made up, which a note says.
            return graph.integers(*arguments) if graph.integers else {}
        return {}

    def launcher(self, kernel: inductor.Kernel) -> Callable[..., None]:
        is_tuned = kernel.choices == 1

        def launch(*args: Any, **kwargs: Any) -> None:
            nonlocal is_tuned
            if not is_tuned:
                is_tuned = True
                for _ in range(kernel.choices):
                    self._tune(kernel, args)

        return launch

    def _tune(self, kernel: inductor.Kernel, args: tuple[Any, ...]) -> None:
        """Each timing empties the L2 cache, and works on copies (torch/_inductor/runtime/triton_heuristics.py)."""
        room_bytes = self._below_the_peak() if kernel.spares_memory else float("inf")
        held = [torch.empty(self._cache_bytes, dtype=torch.uint8, device=self._context.device)]
        for tensor in (args[position] for position in kernel.overwritten):
            if tensor.nbytes <= room_bytes:
                room_bytes -= tensor.nbytes
                held.append(torch.empty_like(tensor))

    def _below_the_peak(self) -> int:
        events = self._context.ledger.events
        self._live.add(events[self._counted :])
        self._counted = len(events)
        return self._live.peak_bytes - self._live.level_bytes


@contextmanager
def followed_compile(context: TraceContext, watchdog: Watchdog, cache_bytes: int) -> Iterator[None]:
    """`cache_bytes` is the size of the card's L2 cache."""
    graphs = _Graphs(context, watchdog, cache_bytes)
    dynamo.never_enter(Recorder.__torch_dispatch__.__code__, DeviceMode.__torch_function__.__code__)

    def differentiate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The compiler's tensors are on the card, and autograd's own engine would ask the driver for its streams.
        return (gradients if context.compiling else original)(*args, **kwargs)

    with (
        patch(Effect.COMPILE, *backward_entry(), differentiate),
        dynamo.as_in_the_real_run(graphs.device_of, graphs.compiling),
        inductor.without_kernels(inductor.Hooks(graphs.launcher, graphs.empty, graphs.around, _OnTheHost)),
    ):
        yield
