"""The parts of the report that come on request. Rows are never cut, so they may be wider than the screen."""

import os
from collections.abc import Callable

from rich.text import Text

from lightning_memsize.records.figures import Figures, Layer
from lightning_memsize.report.lines import header, table
from lightning_memsize.report.wording import format_count, format_shape, label
from lightning_memsize.units import format_bytes

_RULES = {
    "weights": "parameters x bytes each",
    "layer_sum": "input + parameters + 2 x layer outputs",
    "cs231n": "CS231n: 3 x parameters + 2 x activations + input",
    "components": "weights + forward + gradients + moments",
}
# A cache of keys and values makes a language model return hundreds of tensors.
_SHAPES_SHOWN = 2


def layer_table(estimate: Figures, depth: int) -> list[Text]:
    layers = [layer for layer in estimate.layers if layer.depth <= depth]
    if not layers:
        return []
    columns: list[tuple[str, str, Callable[[Layer], str]]] = [
        ("Layer", "<", lambda layer: layer.name or "(total)"),
        ("Type", "<", lambda layer: layer.kind),
        ("Output", "<", _output),
    ]
    if any(layer.calls > 1 for layer in layers):
        columns.append(("Calls", ">", lambda layer: _count(layer.calls)))
    columns.append(("Params", ">", lambda layer: _count(layer.parameters)))
    columns.append(("Size", ">", lambda layer: _size(layer.parameter_bytes)))
    if any(layer.trainable_parameters != layer.parameters for layer in layers):
        columns.append(("Trainable", ">", lambda layer: _count(layer.trainable_parameters)))
        columns.append(("Size", ">", lambda layer: _size(layer.trainable_bytes)))
    columns.append(("Activations", ">", lambda layer: _size(layer.activation_bytes)))
    columns.append(("FLOPs", ">", lambda layer: _count(layer.flops, "KMGTPE")))
    titles, sides, cells = zip(*columns, strict=True)
    return table([header(*titles), *([cell(layer) for cell in cells] for layer in layers)], "".join(sides))


def _output(layer: Layer) -> str:
    shown = ", ".join(map(format_shape, layer.output_shapes[:_SHAPES_SHOWN])) or "-"
    hidden = len(layer.output_shapes) - _SHAPES_SHOWN
    return f"{shown} +{hidden}" if hidden > 0 else shown


def _count(count: int, units: str = "KMBT") -> str:
    return format_count(count, units) if count else "-"


def _size(size_bytes: int) -> str:
    return format_bytes(size_bytes) if size_bytes else "-"


def largest_tensors(estimate: Figures) -> list[Text]:
    rows = [
        (
            format_bytes(tensor.size_bytes),
            label(tensor.category),
            f"{format_shape(tensor.shape)} {tensor.dtype.removeprefix('torch.')}" if tensor.dtype else "-",
            tensor.name
            if tensor.name.startswith(tensor.module + ".") or not tensor.module
            else f"{tensor.name} in {tensor.module}",
            _short_path(tensor.source) or "-",
        )
        for tensor in estimate.largest_tensors
    ]
    titles = header("Size", "Category", "Shape", "Largest tensors at the peak", "Source")
    return table([titles, *rows], "><<<<") if rows else []


def _short_path(source: str) -> str:
    """From the package's name for an installed file, and from the working directory for one below it."""
    for folder in ("site-packages", "dist-packages"):
        source = source.rpartition(folder + os.sep)[2]
    return source.removeprefix(os.path.join(os.path.realpath(os.curdir), "")) if os.path.isabs(source) else source


def rules_of_thumb(estimate: Figures) -> list[Text]:
    """The rules' table, with their errors unless the estimate is partial and so has no peak."""
    traced = estimate.method == "traced" and estimate.peak_bytes > 0
    rows = [
        (_RULES.get(name, name), format_bytes(size), f"{size / estimate.peak_bytes - 1:+.0%}" if traced else "")
        for name, size in estimate.formulas.items()
    ]
    if not rows:
        return []
    if traced:
        rows.append(("traced peak", format_bytes(estimate.peak_bytes), ""))
    return table([header("Rule of thumb", "Size", "Off by" if traced else ""), *rows], "<>>")
