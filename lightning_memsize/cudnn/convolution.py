"""The workspaces of a convolution's plans, in the order in which torch tries those plans.

Follows `run_single_conv` in aten/src/ATen/native/cudnn/Conv_v8.cpp. Where torch gives cuDNN a handle to a GPU, this
gives it a description of one, which cuDNN accepts from version 9.8.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from lightning_memsize.cudnn.backend import (
    CROSS_CORRELATION,
    Attribute,
    Backend,
    DataType,
    Descriptor,
    HeuristicsMode,
    Kind,
    NumericalNote,
    Refused,
    Settings,
    Type,
    links,
)

Direction = Literal["forward", "data", "filter"]
"""What a pass computes: the output, the gradient of the input, or the gradient of the weight."""

_DATA_TYPES = {
    "float32": DataType.FLOAT,
    "float64": DataType.DOUBLE,
    "float16": DataType.HALF,
    "bfloat16": DataType.BFLOAT16,
}
# For each direction: the kind of operation, its attributes' prefix, and their names for the input, weight and output.
_OPERATIONS = {
    "forward": (Kind.OPERATION_CONVOLUTION_FORWARD, "FORWARD", ("X", "W", "Y")),
    "data": (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, "BWD_DATA", ("DX", "W", "DY")),
    "filter": (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER, "BWD_FILTER", ("X", "DW", "DY")),
}
# The most that torch tells cuDNN of a tensor's alignment. Every block of its allocator has at least this.
_ALIGNMENT_BYTES = 32
_MOST_NOTES = 32


class Convolution(NamedTuple):
    """One pass of a convolution in two or three dimensions, with the settings of torch that choose its plan."""

    device: str
    """The GPU, as the JSON that cuDNN reads."""
    direction: Direction
    dtype: str
    """The dtype's name in torch, such as "float16"."""
    channels_last: bool
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    """The number of groups follows from the channels of the input and of the weight."""
    output_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    deterministic: bool = False
    allow_tf32: bool = True
    uses_slower_heuristics: bool = False
    """Whether TORCH_CUDNN_USE_HEURISTIC_MODE_B is set."""


def workspaces(backend: Backend, convolution: Convolution) -> Iterator[int]:
    """Yield the size of the workspace of each plan that torch would try, until one runs. Call this in a `scope`."""
    description = convolution.device.encode()
    device = backend.build(Kind.DEVICEPROP, {Attribute.DEVICEPROP_JSON_REPRESENTATION: (Type.CHAR, description)})
    operation = _operation(backend, convolution)
    graph = backend.build(Kind.OPERATIONGRAPH, {Attribute.OPERATIONGRAPH_OPS: links(operation)})
    first_mode = HeuristicsMode.B if convolution.uses_slower_heuristics else HeuristicsMode.INSTANT
    for mode in (first_mode, HeuristicsMode.FALLBACK):
        for config in _ranked_configs(backend, graph, device, mode):
            if _is_allowed(backend, config, convolution):
                with suppress(Refused):
                    yield _workspace_bytes(backend, config)


def _operation(backend: Backend, convolution: Convolution) -> Descriptor:
    is_double = convolution.dtype == "float64"
    arithmetic = DataType.DOUBLE if is_double else DataType.FLOAT
    geometry = backend.build(
        Kind.CONVOLUTION,
        {
            Attribute.CONVOLUTION_COMP_TYPE: (Type.DATA_TYPE, [arithmetic]),
            Attribute.CONVOLUTION_CONV_MODE: (Type.CONVOLUTION_MODE, [CROSS_CORRELATION]),
            Attribute.CONVOLUTION_SPATIAL_DIMS: (Type.INT64, [len(convolution.stride)]),
            Attribute.CONVOLUTION_FILTER_STRIDES: (Type.INT64, convolution.stride),
            Attribute.CONVOLUTION_PRE_PADDINGS: (Type.INT64, convolution.padding),
            Attribute.CONVOLUTION_POST_PADDINGS: (Type.INT64, convolution.padding),
            Attribute.CONVOLUTION_DILATIONS: (Type.INT64, convolution.dilation),
        },
    )

    kind, prefix, tensor_names = _OPERATIONS[convolution.direction]
    scalar_type = Type.DOUBLE if is_double else Type.FLOAT
    by_name = {"CONV_DESC": links(geometry), "ALPHA": (scalar_type, [1.0]), "BETA": (scalar_type, [0.0])}
    shapes = (convolution.input_shape, convolution.weight_shape, convolution.output_shape)
    for name, shape in zip(tensor_names, shapes, strict=True):
        identifier = ord(name[-1].lower())
        by_name[name] = links(_tensor(backend, convolution, shape, identifier))
    settings: Settings = {Attribute[f"OPERATION_CONVOLUTION_{prefix}_{name}"]: by_name[name] for name in by_name}
    return backend.build(kind, settings)


def _tensor(backend: Backend, convolution: Convolution, shape: Sequence[int], identifier: int) -> Descriptor:
    settings: Settings = {
        Attribute.TENSOR_DATA_TYPE: (Type.DATA_TYPE, [_DATA_TYPES[convolution.dtype]]),
        Attribute.TENSOR_DIMENSIONS: (Type.INT64, shape),
        Attribute.TENSOR_STRIDES: (Type.INT64, _dense_strides(shape, convolution.channels_last)),
        Attribute.TENSOR_UNIQUE_ID: (Type.INT64, [identifier]),
        Attribute.TENSOR_BYTE_ALIGNMENT: (Type.INT64, [_ALIGNMENT_BYTES]),
    }
    return backend.build(Kind.TENSOR, settings)


def _dense_strides(shape: Sequence[int], channels_last: bool) -> list[int]:
    spatial_dims = range(len(shape) - 1, 1, -1)
    innermost_first = [1, *spatial_dims, 0] if channels_last else [*spatial_dims, 1, 0]
    strides = [0] * len(shape)
    stride = 1
    for dim in innermost_first:
        strides[dim] = stride
        stride *= shape[dim]
    return strides


def _ranked_configs(backend: Backend, graph: Descriptor, device: Descriptor, mode: HeuristicsMode) -> list[Descriptor]:
    """Return engines with their settings, those that cuDNN expects to be fastest first."""
    settings: Settings = {
        Attribute.ENGINEHEUR_OPERATION_GRAPH: links(graph),
        Attribute.ENGINEHEUR_MODE: (Type.HEUR_MODE, [mode]),
        Attribute.ENGINEHEUR_DEVICEPROP: links(device),
    }
    heuristics = backend.build(Kind.ENGINEHEUR, settings)
    return backend.children(heuristics, Attribute.ENGINEHEUR_RESULTS, Kind.ENGINECFG)


def _is_allowed(backend: Backend, config: Descriptor, convolution: Convolution) -> bool:
    """Return whether torch's settings allow the arithmetic of this engine, as in `filterEngineConfigs`."""
    forbidden = {NumericalNote.DOWN_CONVERT_INPUTS}
    if convolution.deterministic:
        forbidden.add(NumericalNote.NONDETERMINISTIC)
    if convolution.dtype == "float32" and not convolution.allow_tf32:
        forbidden.add(NumericalNote.TENSOR_CORE)
    (engine,) = backend.children(config, Attribute.ENGINECFG_ENGINE, Kind.ENGINE)
    notes = backend.numbers(engine, Attribute.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, _MOST_NOTES)
    return forbidden.isdisjoint(notes)


def _workspace_bytes(backend: Backend, config: Descriptor) -> int:
    """Return the workspace of the plan for an engine. The plan itself is not built, since that may compile a kernel."""
    (size_bytes,) = backend.numbers(config, Attribute.ENGINECFG_WORKSPACE_SIZE, Type.INT64)
    return size_bytes
