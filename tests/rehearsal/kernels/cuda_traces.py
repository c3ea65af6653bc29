"""Helpers that rehearse a function of some weights for a GPU, read the trace, and run the same step on the emulator."""

import copy
import dataclasses

import torch

from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Alloc, Free, Phase, Step
from lightning_memsize.rehearsal.rehearse import rehearse

INSTALLED_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
# Blocks up to this size hold scalars, such as the loss, and are left out of comparisons.
SCALAR_BYTES = 16


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def weights(*shapes, dtype=torch.float32):
    """Return a model that is only a list of parameters of these shapes."""
    return torch.nn.ParameterList(meta(*shape, dtype=dtype) for shape in shapes)


def forward(model, inputs):
    """Call the model. This is the `loss` of most tests."""
    return model(inputs)


def trace_of(model, loss, batch=(), *, gpu="A100-80GB", version=(2, 13), optimizer=torch.optim.SGD, **options):
    """Rehearse training on the sum of `loss(model, *batch)`, by the rules for this GPU and this release of torch."""
    target = dataclasses.replace(resolve_target(gpu), torch_version=version)

    def loss_fn(model, batch):
        return loss(model, *batch).sum()

    trace = rehearse(Job(model, (batch,), target, optimizer=optimizer, loss_fn=loss_fn, **options))
    assert trace.failure is None, trace.failure
    return trace


def trace_for_this_gpu(model, loss, batch=()):
    """Rehearse for this process's CUDA device and the installed torch, so that a real step can be compared."""
    return trace_of(model, loss, batch, gpu="cuda", version=INSTALLED_VERSION)


def real_step(model, loss, batch=()):
    """Return a function that runs forward and backward on this process's CUDA device, on a copy of the model."""
    model = copy.deepcopy(model).to_empty(device="cuda")
    batch = [torch.zeros_like(tensor, device="cuda") for tensor in batch]

    def step():
        model.zero_grad()
        loss(model, *batch).sum().backward()

    return step


def real_allocation_sizes(model, loss, batch=()):
    """Return the sizes that a real step asks CUDA's allocator for, in order, once the libraries have workspaces."""
    step = real_step(model, loss, batch)
    step()
    torch.cuda.memory._record_memory_history(context=None, stacks="python", clear_history=True)
    step()
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    return [event["size"] for event in events if event["action"] == "alloc" and event["size"] > SCALAR_BYTES]


def rehearsed_allocation_sizes(model, loss, batch=()):
    """Return what the rules predict for `real_allocation_sizes`."""
    blocks = allocated(last_step(trace_for_this_gpu(model, loss, batch)))
    return [block.size_bytes for block in blocks if block.category != "inputs" and block.size_bytes > SCALAR_BYTES]


def last_step(trace):
    """Return the events from the start of the trace's last step."""
    step_starts = [index for index, event in enumerate(trace.events) if isinstance(event, Step)]
    return trace.events[step_starts[-1] :]


def allocated(events):
    """Return the blocks that these events allocate, in order."""
    return [event.block for event in events if isinstance(event, Alloc)]


def kept_workspace_sizes(trace):
    """Return the sizes of the libraries' workspaces in the whole trace."""
    return [block.size_bytes for block in allocated(trace.events) if block.category == "workspace"]


def made_by(trace, op):
    """Return the sizes that one op's calls allocate in the last step, in order."""
    return [block.size_bytes for block in allocated(last_step(trace)) if block.name == op]


def temporaries(trace, op):
    """Return the sizes that one op's kernel takes for itself in the last step. Such blocks have no dtype."""
    return [block.size_bytes for block in allocated(last_step(trace)) if block.name == op and not block.dtype]


def saved(trace):
    """Return the blocks that the last forward pass leaves alive for backward, except scalars."""
    activations = []
    for event in last_step(trace):
        if isinstance(event, Phase) and event.name == "backward":
            break
        if isinstance(event, Alloc) and event.block.category == "activations":
            activations.append(event.block)
        elif isinstance(event, Free) and event.block in activations:
            activations.remove(event.block)
    return [block for block in activations if block.size_bytes > SCALAR_BYTES]


def saved_bytes(trace):
    return sum(block.size_bytes for block in saved(trace))
