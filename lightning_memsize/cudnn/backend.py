"""The few calls of cuDNN's backend API that planning needs, through ctypes.

The numbers are those of cudnn_graph.h, which cuDNN keeps for all of version 9. A test compares them with the header.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any


class Kind(IntEnum):
    """The kinds of descriptor, as in CUDNN_BACKEND_*_DESCRIPTOR."""

    CONVOLUTION = 1
    ENGINE = 2
    ENGINECFG = 3
    ENGINEHEUR = 4
    OPERATION_CONVOLUTION_FORWARD = 10
    OPERATION_CONVOLUTION_BACKWARD_FILTER = 11
    OPERATION_CONVOLUTION_BACKWARD_DATA = 12
    OPERATIONGRAPH = 15
    TENSOR = 17
    DEVICEPROP = 38


class Attribute(IntEnum):
    """The attributes of descriptors, as in CUDNN_ATTR_*."""

    CONVOLUTION_COMP_TYPE = 100
    CONVOLUTION_CONV_MODE = 101
    CONVOLUTION_DILATIONS = 102
    CONVOLUTION_FILTER_STRIDES = 103
    CONVOLUTION_POST_PADDINGS = 104
    CONVOLUTION_PRE_PADDINGS = 105
    CONVOLUTION_SPATIAL_DIMS = 106
    ENGINEHEUR_MODE = 200
    ENGINEHEUR_OPERATION_GRAPH = 201
    ENGINEHEUR_RESULTS = 202
    ENGINEHEUR_DEVICEPROP = 204
    ENGINECFG_ENGINE = 300
    ENGINECFG_WORKSPACE_SIZE = 303
    OPERATION_CONVOLUTION_FORWARD_ALPHA = 700
    OPERATION_CONVOLUTION_FORWARD_BETA = 701
    OPERATION_CONVOLUTION_FORWARD_CONV_DESC = 702
    OPERATION_CONVOLUTION_FORWARD_W = 703
    OPERATION_CONVOLUTION_FORWARD_X = 704
    OPERATION_CONVOLUTION_FORWARD_Y = 705
    OPERATION_CONVOLUTION_BWD_DATA_ALPHA = 706
    OPERATION_CONVOLUTION_BWD_DATA_BETA = 707
    OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC = 708
    OPERATION_CONVOLUTION_BWD_DATA_W = 709
    OPERATION_CONVOLUTION_BWD_DATA_DX = 710
    OPERATION_CONVOLUTION_BWD_DATA_DY = 711
    OPERATION_CONVOLUTION_BWD_FILTER_ALPHA = 712
    OPERATION_CONVOLUTION_BWD_FILTER_BETA = 713
    OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC = 714
    OPERATION_CONVOLUTION_BWD_FILTER_DW = 715
    OPERATION_CONVOLUTION_BWD_FILTER_X = 716
    OPERATION_CONVOLUTION_BWD_FILTER_DY = 717
    OPERATIONGRAPH_OPS = 801
    TENSOR_BYTE_ALIGNMENT = 900
    TENSOR_DATA_TYPE = 901
    TENSOR_DIMENSIONS = 902
    TENSOR_STRIDES = 903
    TENSOR_UNIQUE_ID = 906
    ENGINE_NUMERICAL_NOTE = 1303
    DEVICEPROP_JSON_REPRESENTATION = 2702


class Type(IntEnum):
    """The types of an attribute's values, as in CUDNN_TYPE_*."""

    DATA_TYPE = 1
    INT64 = 3
    FLOAT = 4
    DOUBLE = 5
    CONVOLUTION_MODE = 7
    HEUR_MODE = 8
    NUMERICAL_NOTE = 11
    BACKEND_DESCRIPTOR = 15
    CHAR = 24


class DataType(IntEnum):
    """The dtypes of tensors, as in CUDNN_DATA_*."""

    FLOAT = 0
    DOUBLE = 1
    HALF = 2
    BFLOAT16 = 9


class HeuristicsMode(IntEnum):
    """The ways in which cuDNN ranks its engines, as in CUDNN_HEUR_MODE_*."""

    INSTANT = 0
    B = 1
    FALLBACK = 2


class NumericalNote(IntEnum):
    """What cuDNN says of an engine's arithmetic, as in CUDNN_NUMERICAL_NOTE_*."""

    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    NONDETERMINISTIC = 4


CROSS_CORRELATION = 1
"""The value of CUDNN_CROSS_CORRELATION, the mode of every convolution in torch."""

# Any other type is an enumeration, and so a C int.
_C_TYPES: dict[Type, Any] = {
    Type.INT64: ctypes.c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.DOUBLE: ctypes.c_double,
    Type.BACKEND_DESCRIPTOR: ctypes.c_void_p,
    Type.CHAR: ctypes.c_ubyte,
}

Descriptor = int
"""The address of an object inside cuDNN."""
Settings = dict[Attribute, tuple[Type, Sequence[float]]]
"""The type and the values of each attribute of a descriptor."""


class Refused(Exception):
    """A call of cuDNN has returned an error, as for a plan that it does not support."""


def links(*descriptors: Descriptor) -> tuple[Type, Sequence[float]]:
    """Return the setting of an attribute that refers to other descriptors."""
    return Type.BACKEND_DESCRIPTOR, descriptors


class Backend:
    """A loaded cuDNN, and the descriptors that have been made in it."""

    def __init__(self, library_path: str) -> None:
        self._library = ctypes.CDLL(library_path)
        self._descriptors: list[Descriptor] = []

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Destroy, at the end of the block, the descriptors that were made in it."""
        count_before = len(self._descriptors)
        try:
            yield
        finally:
            while len(self._descriptors) > count_before:
                self._library.cudnnBackendDestroyDescriptor(ctypes.c_void_p(self._descriptors.pop()))

    def build(self, kind: Kind, settings: Settings) -> Descriptor:
        """Return a finished descriptor with these attributes."""
        descriptor = self._create(kind)
        for attribute, (value_type, values) in settings.items():
            array = _array(value_type, values)
            count = ctypes.c_int64(len(array))
            self._call("SetAttribute", ctypes.c_void_p(descriptor), attribute, value_type, count, array)
        self._call("Finalize", ctypes.c_void_p(descriptor))
        return descriptor

    def numbers(self, descriptor: Descriptor, attribute: Attribute, value_type: Type, most: int = 1) -> list[int]:
        """Return the values of an attribute that holds integers."""
        array = _array(value_type, [0] * most)
        count = self._read(descriptor, attribute, value_type, array)
        return list(array[:count])

    def children(self, descriptor: Descriptor, attribute: Attribute, kind: Kind) -> list[Descriptor]:
        """Return the descriptors that an attribute holds. cuDNN fills in empty ones that the caller makes."""
        most = self._read(descriptor, attribute, Type.BACKEND_DESCRIPTOR, None)
        children = [self._create(kind) for _ in range(most)]
        if not children:
            return []
        count = self._read(descriptor, attribute, Type.BACKEND_DESCRIPTOR, _array(Type.BACKEND_DESCRIPTOR, children))
        return children[:count]

    def _create(self, kind: Kind) -> Descriptor:
        address = ctypes.c_void_p()
        self._call("CreateDescriptor", kind, ctypes.byref(address))
        assert address.value is not None
        self._descriptors.append(address.value)
        return address.value

    def _read(self, descriptor: Descriptor, attribute: Attribute, value_type: Type, array: Any) -> int:
        """Fill the array with an attribute's values, and return their number. Without an array, only count them."""
        room = ctypes.c_int64(0 if array is None else len(array))
        count = ctypes.c_int64()
        self._call("GetAttribute", ctypes.c_void_p(descriptor), attribute, value_type, room, ctypes.byref(count), array)
        return count.value

    def _call(self, name: str, *args: Any) -> None:
        status = getattr(self._library, f"cudnnBackend{name}")(*args)
        if status != 0:
            raise Refused(f"cudnnBackend{name} returned {status}")


def _array(value_type: Type, values: Sequence[float]) -> Any:
    c_type = _C_TYPES.get(value_type, ctypes.c_int)
    return (c_type * len(values))(*values)
