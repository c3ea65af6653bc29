"""Each test fails when a private torch name in _compat/dynamo.py stops meaning what we rely on.

Dynamo really traces here, but the backend only keeps the graphs, so nothing is compiled.
"""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

if torch.__version__ < "2.11":
    pytest.skip("following torch.compile is tested from torch 2.11 on", allow_module_level=True)

from torch._dynamo import trace_rules
from torch._dynamo.backends.distributed import DDPOptimizer

from lightning_memsize._compat import dynamo
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import answer, patch


@pytest.fixture
def graphs():
    """The graphs that Dynamo has handed to `backend`."""
    yield []
    torch._dynamo.reset()


@pytest.fixture
def backend(graphs):
    def keep_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    return keep_graph


def sine(x):
    return torch.sin(x)


def traced_input(graph):
    """Return the fake tensor that Dynamo has made for a graph's last input."""
    return graph.graph.find_nodes(op="placeholder")[-1].meta["example_value"]


def called_functions(graph):
    return [node.target for node in graph.graph.nodes if node.op == "call_function"]


def as_in_the_real_run(device="cpu", compiling=nullcontext):
    return dynamo.as_in_the_real_run(lambda tensor: torch.device(device), compiling)


def test_forgotten_code_is_compiled_again(graphs, backend):
    compiled = torch.compile(sine, backend=backend)
    compiled(torch.ones(2))
    dynamo.forget_compiled_code()
    compiled(torch.ones(2))
    assert len(graphs) == 2


def test_dynamo_stays_out_of_a_function_and_of_what_it_calls(graphs, backend):
    def hidden(x):
        return sine(x).cos()

    dynamo.never_enter(hidden.__code__)
    torch.compile(hidden, backend=backend)(torch.ones(2))
    assert graphs == []


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="following torch.compile takes a CUDA build")
def test_a_tensor_is_traced_on_the_device_that_we_name_inside_our_context(graphs, backend):
    backend_names = []

    def compiling(backend_name):
        backend_names.append(backend_name)
        return nullcontext()

    with as_in_the_real_run("cuda:0", compiling):
        torch.compile(sine, backend=backend)(torch.ones(2))
    (graph,) = graphs
    assert traced_input(graph).device == torch.device("cuda:0")
    assert set(backend_names) == {"keep_graph"}


def test_our_own_functions_are_not_compiled():
    with as_in_the_real_run(compiling=pytest.fail):
        assert torch.compile(answer(1), backend="eager")() == 1


def test_dynamo_sees_neither_our_modes_nor_our_patches(graphs, backend):
    class SineAsCosine(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is real_sine:
                function = torch.cos
            return function(*args, **(kwargs or {}))

    real_sine = torch.sin
    trace_rules.lookup(real_sine)  # Dynamo's tables must be built before the patch.
    dynamo.never_enter(SineAsCosine.__torch_function__.__code__)
    compiled = torch.compile(sine, backend=backend)
    x = torch.ones(2)
    with as_in_the_real_run(), patch(Effect.COMPILE, torch, "sin", lambda original, x: x.tan()), SineAsCosine():
        compiled(x)
        compiled(x)
    (graph,) = graphs
    assert called_functions(graph) == [real_sine]


def test_fake_tensors_decide_by_a_property_whether_to_start_a_device():
    assert isinstance(vars(torch._subclasses.FakeTensorMode)["avoid_device_init"], property)


def test_changing_shapes_are_symbolic_from_the_first_call(graphs, backend):
    with dynamo.with_changing_shapes():
        torch.compile(sine, backend=backend)(torch.ones(5))
    assert isinstance(traced_input(graphs[0]).size(0), torch.SymInt)


def test_a_graph_goes_to_the_splitter_for_ddp_with_our_bucket_size(graphs, backend, monkeypatch):
    bucket_sizes = []

    def split(splitter, graph, *args, **kwargs):
        bucket_sizes.append(splitter.bucket_bytes_cap)
        return graph.forward

    monkeypatch.setattr(DDPOptimizer, "compile_fn", split)
    with dynamo.split_as_for_ddp(1 << 24):
        torch.compile(sine, backend=backend)(torch.ones(2))
    assert bucket_sizes == [1 << 24]
    assert DistributedDataParallel._active_ddp_module is None
