"""The facts about an op that do not depend on its arguments."""

import functools
import re

import torch

from lightning_memsize._compat.torch_dispatch import Op, parameters_of, portable_key, schema_of
from lightning_memsize.rehearsal.kernels import short_name

# These ops alias their input without saying so in their schema.
_UNDECLARED_VIEW_OPS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_reshape_alias"}
# The portable kernels of these ops only allocate the result, or go on to pick a backend by their arguments' device.
_NEVER_FOLLOWED_OPS = re.compile(r"(_to_copy|clone|copy_|_?convolution.*|_foreach_.*|_fused_.*|new_.*|.*_like|empty.*)")
_VALUE_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OpInfo:
    """What never changes about an op, worked out once since the recorder asks at every call."""

    def __init__(self, op: Op) -> None:
        schema = schema_of(op)
        self.op = op
        self.schema = schema
        self.name = short_name(op)
        """The name with its overload, such as "sum.dim_IntList". Outside aten it starts with "namespace::"."""
        self.base_name = self.name.partition(".")[0]
        """The name without its overload, such as "sum"."""
        self.is_view = op.is_view or torch.Tag.inplace_view in op.tags or self.base_name in _UNDECLARED_VIEW_OPS
        """The op makes or changes a view, and so allocates nothing."""
        self.is_in_place = bool(schema.written) and schema.returns_written and not schema.has_out
        """The op writes to its arguments and returns nothing else. An `out=` overload does not count."""
        self.is_functional_foreach = self.name.startswith("_foreach_") and not schema.written
        """The op applies another to each tensor of a list, and returns a list of new tensors."""
        self.is_pointwise = torch.Tag.pointwise in op.tags
        self.reads_values = not _VALUE_READING_TAGS.isdisjoint(op.tags)
        """The op returns a Python value, or a tensor of a shape, that depends on the contents of its inputs."""

    @functools.cached_property
    def portable_key(self) -> str | None:
        """The dispatch key of the op's one kernel for all devices, if following that shows what the op allocates."""
        if self.op.namespace != "aten" or _NEVER_FOLLOWED_OPS.fullmatch(self.base_name):
            return None
        return portable_key(self.op)

    @functools.cached_property
    def scratch_rule_name(self) -> str:
        """The name under which the op's scratch rule is registered.

        An `out=` overload has the scratch memory of the overload that takes the same inputs and makes its own outputs.
        """
        if not self.schema.has_out:
            return self.name
        input_names = list(parameters_of(self.op))[: -len(self.schema.written)]
        packet = self.op.overloadpacket
        for overload_name in packet.overloads():
            overload = getattr(packet, overload_name)
            if list(parameters_of(overload)) == input_names:
                return short_name(overload)
        return self.name
