"""The sections of the report that come on request. Rows are never cut, so they may be wider than the screen."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.text import Text

from lightning_memsize.records.figures import Figures, Layer, LiveTensor
from lightning_memsize.report.lines import bold_row, table
from lightning_memsize.report.wording import format_count, format_shape, label
from lightning_memsize.units import format_bytes

# The printed name of each key of `Figures.formulas`.
_RULES_OF_THUMB = {
    "weights": "parameters x bytes each",
    "layer_sum": "input + parameters + 2 x layer outputs",
    "cs231n": "CS231n: 3 x parameters + 2 x activations + input",
    "components": "weights + forward + gradients + moments",
}
# The most output shapes in a row. A cache of keys and values makes a language model return hundreds of tensors.
_SHAPES_SHOWN = 2


class _LayerColumn(NamedTuple):
    """A column of the per-layer table."""

    title: str
    align: str
    cell_for: Callable[[Layer], str]


def layer_table(estimate: Figures, depth: int) -> list[Text]:
    """Return a table with a row for each module down to this depth."""
    layers = [layer for layer in estimate.layers if layer.depth <= depth]
    if not layers:
        return []
    columns = _layer_columns(layers)
    rows = [bold_row(*(column.title for column in columns))]
    for layer in layers:
        rows.append([column.cell_for(layer) for column in columns])
    return table(rows, "".join(column.align for column in columns))


def _layer_columns(layers: Sequence[Layer]) -> list[_LayerColumn]:
    """Return the columns to show. Calls are shown only if a layer is reused, and trainable weights if any is frozen."""
    columns = [
        _LayerColumn("Layer", "<", lambda layer: layer.name or "(total)"),
        _LayerColumn("Type", "<", lambda layer: layer.kind),
        _LayerColumn("Output", "<", _output_cell),
    ]
    if any(layer.calls > 1 for layer in layers):
        columns.append(_LayerColumn("Calls", ">", lambda layer: _count_cell(layer.calls)))
    columns.append(_LayerColumn("Params", ">", lambda layer: _count_cell(layer.parameters)))
    columns.append(_LayerColumn("Size", ">", lambda layer: _size_cell(layer.parameter_bytes)))
    if any(layer.trainable_parameters != layer.parameters for layer in layers):
        columns.append(_LayerColumn("Trainable", ">", lambda layer: _count_cell(layer.trainable_parameters)))
        columns.append(_LayerColumn("Size", ">", lambda layer: _size_cell(layer.trainable_bytes)))
    columns.append(_LayerColumn("Activations", ">", lambda layer: _size_cell(layer.activation_bytes)))
    columns.append(_LayerColumn("FLOPs", ">", lambda layer: _count_cell(layer.flops, "KMGTPE")))
    return columns


def _output_cell(layer: Layer) -> str:
    if not layer.output_shapes:
        return "-"
    shown = ", ".join(map(format_shape, layer.output_shapes[:_SHAPES_SHOWN]))
    hidden_count = len(layer.output_shapes) - _SHAPES_SHOWN
    if hidden_count > 0:
        return f"{shown} +{hidden_count}"
    return shown


def _count_cell(count: int, units: str = "KMBT") -> str:
    return format_count(count, units) if count else "-"


def _size_cell(size_bytes: int) -> str:
    return format_bytes(size_bytes) if size_bytes else "-"


def largest_tensors(estimate: Figures) -> list[Text]:
    """Return a table of the largest tensors that are alive at the peak."""
    if not estimate.largest_tensors:
        return []
    rows = [bold_row("Size", "Category", "Shape", "Largest tensors at the peak", "Source")]
    for tensor in estimate.largest_tensors:
        size = format_bytes(tensor.size_bytes)
        source = _short_path(tensor.source) or "-"
        rows.append([size, label(tensor.category), _shape_cell(tensor), _name_cell(tensor), source])
    return table(rows, "><<<<")


def _shape_cell(tensor: LiveTensor) -> str:
    if not tensor.dtype:
        return "-"
    return f"{format_shape(tensor.shape)} {tensor.dtype.removeprefix('torch.')}"


def _name_cell(tensor: LiveTensor) -> str:
    """Return the tensor's name, with its module unless the name includes that, as a parameter's does."""
    if not tensor.module or tensor.name.startswith(f"{tensor.module}."):
        return tensor.name
    return f"{tensor.name} in {tensor.module}"


def _short_path(source: str) -> str:
    """Return an installed file's path from its package's name on, and that of a file below the working directory."""
    for folder in ("site-packages", "dist-packages"):
        _, _, source = source.rpartition(folder + os.sep)
    if not os.path.isabs(source):
        return source
    # Joining with "" adds the separator at the end.
    working_directory = os.path.join(os.path.realpath(os.curdir), "")
    return source.removeprefix(working_directory)


def rules_of_thumb(estimate: Figures) -> list[Text]:
    """Return a table of what each rule of thumb gives, with its error unless the estimate has no traced peak."""
    if not estimate.formulas:
        return []
    has_traced_peak = estimate.method == "traced" and estimate.peak_bytes > 0
    rows = [bold_row("Rule of thumb", "Size", "Off by" if has_traced_peak else "")]
    for name, size_bytes in estimate.formulas.items():
        error = ""
        if has_traced_peak:
            error = f"{size_bytes / estimate.peak_bytes - 1:+.0%}"
        rows.append([_RULES_OF_THUMB.get(name, name), format_bytes(size_bytes), error])
    if has_traced_peak:
        rows.append(["traced peak", format_bytes(estimate.peak_bytes), ""])
    return table(rows, "<>>")
