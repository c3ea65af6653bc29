"""How each tensor of a step depends on the samples of its batch.

The batch has a prime number of samples that divides no other size in the step, so a dimension holds the samples
exactly if it is a multiple of that prime.
"""

import weakref
from collections import defaultdict
from typing import Any, Literal, NamedTuple

import torch

from lightning_memsize._compat.torch_dispatch import DispatchMode, Op, parameters_of, schema_of, tree_leaves
from lightning_memsize._compat.torch_tensors import has_storage, intercepts_dispatch, no_torch_function
from lightning_memsize.records.additivity import Caveat
from lightning_memsize.rehearsal.tracing.source_lines import current_line

_SUMS = {"sum", "nansum", "mm", "addmm", "bmm", "mv", "dot", "index_add", "scatter_add", "bincount", "count_nonzero"}
_LINEAR = {"add", "sub", "neg", "sum", "mean", "stack", "cat", "clone", "_to_copy", "copy", "nan_to_num"}
_SELECTS = {"index", "index_select", "gather", "take", "embedding"}
_SELECTS_BY_VALUE = {"nonzero", "masked_select", "_unique2", "unique_dim", "_pack_padded_sequence"}
_ACROSS_A_DIMENSION = {"_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp", "sort", "flip", "roll"}
# These put the parts of a batch into a row for each sample: the items of a list, or the nodes of each graph.
_GATHERS_PARTS = {"stack", "cat", "scatter_add", "scatter_reduce", "index_add"}
_OVERWRITES = {"copy", "fill", "zero"}
_MEAN, _SUM, _UNUSED_TARGET = 1, 2, -100
_SEVERAL = -1


class Term(NamedTuple):
    """A part of a value, which grows with this power of the batch size: 0 for a mean, and 1 for a sum."""

    power: int = 0
    per_token: str | None = None
    """The line that divides it by a number which is counted in the batch."""


class Flow(NamedTuple):
    kind: Literal["constant", "rows", "part", "total", "mixed"]
    """Free of the batch; each sample on its own; from some of the samples; added up over them; or none of those."""
    terms: frozenset[Term] = frozenset({Term()})
    caveat: Caveat | None = None
    row: int | None = None
    """For a part: the one sample that it is from, or _SEVERAL."""

    def times(self, power: int, per_token: str | None = None) -> "Flow":
        return self._replace(terms=frozenset(Term(t.power + power, per_token or t.per_token) for t in self.terms))


CONSTANT, _ROWS = Flow("constant"), Flow("rows")


def _with_caveat(kind: Any, cause: Any) -> Flow:
    return Flow(kind, caveat=Caveat(cause, current_line()))


class Dependence(DispatchMode):
    """Enter it around a step, above the recorder. Without a `prime` it only collects the step's numbers."""

    def __init__(self, samples: int, prime: int | None) -> None:
        super().__init__()
        self._samples, self._prime = samples, prime
        self._trains, self._are_graphs = True, False
        self._flows: weakref.WeakKeyDictionary[Any, dict[Any, Flow]] = weakref.WeakKeyDictionary()
        self.numbers: set[int] = set()
        """Every size, and every whole factor or divisor."""
        self.factors: set[float] = set()
        """The Python numbers by which a loss is multiplied or divided."""
        self.counts: set[float] = set()
        """What a loss is divided by, where that is counted in the batch."""
        self.compared: set[float] = {0, _UNUSED_TARGET}
        """Numbers that may mark padding."""
        self.uses: dict[int, list[tuple[str, str]]] = defaultdict(list)
        """By the id of a storage: the ops that read it or wrote to it, each with its line if it wrote."""
        self.reads: list[tuple[float, Flow]] = []
        """The numbers that the step has read from tensors which depend on the batch."""
        self.lines: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """Where each storage was last written."""

    def start(self, batch: list[torch.Tensor], *, are_graphs: bool) -> None:
        """Forget the last step. Whatever it left is a constant to this one.

        The nodes and edges of graphs may come to a multiple of the prime by chance, so there only the size counts.
        """
        self._are_graphs = are_graphs
        self._flows.clear()
        self.uses.clear()
        self.reads.clear()
        self._trains = torch.is_grad_enabled()
        for tensor in batch:
            self._set(tensor, _ROWS if self.has_samples(tensor) else Flow("part"))
            self.numbers.update(tensor.shape)

    def has_samples(self, tensor: torch.Tensor) -> bool:
        if self._are_graphs:
            return self._prime is not None and self._samples in tensor.shape
        return any(map(self._is_multiple, tensor.shape))

    def flow_of(self, tensor: torch.Tensor) -> Flow:
        known = self._flows.get(tensor.untyped_storage(), {})
        return known.get(_window(tensor)) or known.get(None) or (_ROWS if self.has_samples(tensor) else CONSTANT)

    def _is_multiple(self, number: float) -> bool:
        whole = round(number) if abs(number) < 2**53 else 0
        return bool(self._prime and whole and whole % self._prime == 0 and abs(number - whole) < 1e-6 * abs(whole))

    def _set(self, tensor: torch.Tensor, flow: Flow) -> None:
        self._flows[tensor.untyped_storage()] = {None: flow}

    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(map(intercepts_dispatch, types)):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        with no_torch_function():
            self._follow(op, {**dict(zip(parameters_of(op), args, strict=False)), **(kwargs or {})}, result)
        return result

    def _follow(self, op: Op, arguments: dict[str, Any], result: Any) -> None:
        name = op.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_")
        written = _tensors([arguments.get(each) for _, each in schema_of(op).written])
        is_blank = name.endswith("_like") or name.startswith("new_")
        inputs = [] if is_blank else _tensors(list(arguments.values()))[name in _OVERWRITES :]
        outputs = written or _tensors(result)
        is_view = not written and bool(inputs and outputs) and _is_over(outputs[0], inputs[0])
        line = "" if is_view else current_line()
        for tensor in () if is_view else inputs:
            self.uses[id(tensor.untyped_storage())].append((name, ""))
        if name == "_local_scalar_dense" and inputs and (flow := self.flow_of(inputs[0])).kind != "constant":
            self.reads += [] if isinstance(result, bool) else [(result, flow)]
        if name in ("eq", "ne") and isinstance(arguments.get("other"), int):
            self.compared.add(arguments["other"])
        is_separate = op.overloadpacket.__name__.startswith("_foreach_")
        for index, output in enumerate(outputs):
            self.numbers.update(output.shape)
            own = inputs[index :: len(outputs)] if is_separate else inputs
            flow = self._derive("view" if is_view else name, arguments, own, output)
            if is_view and flow.kind == "part" and self.flow_of(inputs[0]).kind == "rows":
                flow = flow._replace(row={"select": arguments.get("index"), "unbind": index}.get(name))
            self._record(output, flow, is_view=is_view, is_written=bool(written))
            if not is_view:
                self.lines[output.untyped_storage()] = line
            if written:
                self.uses[id(output.untyped_storage())].append((name, line or "?"))

    def _record(self, tensor: torch.Tensor, flow: Flow, *, is_view: bool, is_written: bool) -> None:
        storage = tensor.untyped_storage()
        if is_view:
            self._flows.setdefault(storage, {})[_window(tensor)] = flow
            return
        base = self._flows.get(storage, {}).get(None, CONSTANT)
        is_a_slice = is_written and tensor.numel() * tensor.element_size() < storage.nbytes()
        if is_a_slice and (flow.kind == "constant" or (base.kind == "rows" and flow.kind == "part")):
            flow = base
        self._set(tensor, flow)

    def _derive(self, name: str, arguments: dict[str, Any], inputs: list[torch.Tensor], output: torch.Tensor) -> Flow:
        if name in ("add", "sub") and not output.dim() and any(tensor.requires_grad for tensor in inputs):
            inputs = [tensor for tensor in inputs if tensor.requires_grad]  # The others change no gradient.
        flows = list(map(self.flow_of, inputs))
        if name in ("mul", "div") and (scaled := self._scaled(name, arguments, inputs, flows, output)):
            return scaled
        if mixed := next((flow for flow in flows if flow.kind == "mixed"), None):
            return mixed
        is_masked = name == "index" and any(tensor.dtype is torch.bool for tensor in inputs[1:])
        if (is_masked or name in _SELECTS_BY_VALUE) and any(flow.kind != "constant" for flow in flows):
            return _with_caveat("part", "selection")
        if name.startswith("nll_loss") and arguments.get("reduction") == _MEAN:
            return self._classification(arguments, flows[0])
        if self.has_samples(output):
            return self._per_sample(name, arguments, flows, output)
        if rows := [flow for flow in flows if flow.kind == "rows"]:
            return _reduced(name, arguments.get("reduction"), rows)
        if any(flow.kind == "part" for flow in flows):
            return _from_parts(flows)
        if name == "add" and isinstance(other := arguments.get("other"), int | float) and self._is_multiple(other):
            return Flow("total").times(1)
        return _from_totals(name, inputs, flows)

    def _scaled(
        self, name: str, arguments: dict[str, Any], inputs: list[torch.Tensor], flows: list[Flow], output: torch.Tensor
    ) -> Flow | None:
        """The result if this multiplies or divides by the batch size, or divides by a count."""
        factor, flow = arguments.get("other"), flows[0]
        may_be_loss = inputs[0].requires_grad or not self._trains
        is_loss = may_be_loss and not output.dim()
        if isinstance(factor, torch.Tensor) and not factor.dim() and not factor.requires_grad:
            if name == "div" and may_be_loss and flows[-1].kind != "constant":
                self.counts.add(factor.item())
                is_count = flows[-1].kind == "total" and flows[-1].terms == {Term(1)}
                return flow.times(0, current_line()) if is_count and flow.kind in ("rows", "total") else None
            factor = factor.item() if is_loss and flows[-1].kind == "constant" else None
        if not isinstance(factor, int | float) or not 0 < abs(factor) < 2**53:
            return None
        self.numbers.update(round(each) for each in (factor, 1 / factor) if abs(each - round(each)) < 1e-6 * abs(each))
        self.factors.update([factor] if is_loss else [])
        power = (self._is_multiple(factor) - self._is_multiple(1 / factor)) * (1 if name == "mul" else -1)
        if not power or flow.kind == "mixed":
            return None
        if flow.kind == "part":  # A loop that adds up the loss of each sample, and then divides.
            return Flow("total") if power < 0 else None
        return (Flow("total") if flow.kind == "constant" else flow).times(power)

    def _classification(self, arguments: dict[str, Any], scores: Flow) -> Flow:
        """A mean cross entropy divides by the number of targets that are not ignored, or by their weights."""
        target, ignored = arguments["target"], arguments["ignore_index"]
        count = (target != ignored).sum().item()
        is_plain = ignored == _UNUSED_TARGET and count == target.numel()
        if ignored == _UNUSED_TARGET and count == target.numel() - self._samples > 0 == count % self._samples:
            # Shifting the labels for next-token prediction leaves out the last of each sample.
            is_plain = not (target.reshape(self._samples, -1)[:, -1] != ignored).sum().item()
        self.compared.add(ignored)
        self.counts.update([] if is_plain else [count])
        if scores.kind != "rows":
            return scores
        if arguments.get("weight") is not None:
            return _with_caveat("mixed", "not_mean")
        return Flow("total") if is_plain else Flow("total").times(1, current_line())

    def _per_sample(self, name: str, arguments: dict[str, Any], flows: list[Flow], output: torch.Tensor) -> Flow:
        kinds = {flow.kind for flow in flows}
        is_squared = self._is_multiple(output.numel() / (self._prime or 1))
        has_several = any(flow.row == _SEVERAL for flow in flows)
        if is_squared or has_several or "total" in kinds or name == "randperm" or self._runs_across(name, arguments):
            return _with_caveat("mixed", "compares")
        if "part" in kinds and "rows" not in kinds and name not in _GATHERS_PARTS:
            return _from_parts(flows)
        return next((flow for flow in flows if flow.kind == "rows" and flow != _ROWS), _ROWS)

    def _runs_across(self, name: str, arguments: dict[str, Any]) -> bool:
        if name in _ACROSS_A_DIMENSION:
            dimensions = tree_leaves(arguments.get("dim", arguments.get("dims", -1)))
        elif "scaled_dot_product" in name:
            dimensions = [-2]
        else:
            dimensions = [int(arguments.get("batch_first", False) and "cudnn" in name)] if "rnn" in name else []
        first: Any = next(iter(arguments.values()), None)
        return any(self._is_multiple(first.shape[each]) for each in dimensions)


def _reduced(name: str, reduction: int | None, rows: list[Flow]) -> Flow:
    """The samples' dimension has gone."""
    total = next((flow for flow in rows if flow != _ROWS), _ROWS)._replace(kind="total")
    if name in _SUMS or reduction == _SUM:
        return total.times(1)
    if name == "mean" or reduction == _MEAN or "loss" in name or "cross_entropy" in name:
        return total
    return (
        _with_caveat("part", "selection") if name == "view" or name in _SELECTS else _with_caveat("mixed", "not_mean")
    )


def _from_parts(flows: list[Flow]) -> Flow:
    rows = {flow.row for flow in flows} - {None}
    caveat = next((flow.caveat for flow in flows if flow.caveat), None)
    return Flow("part", caveat=caveat, row=_SEVERAL if len(rows) > 1 else next(iter(rows), None))


def _from_totals(name: str, inputs: list[torch.Tensor], flows: list[Flow]) -> Flow:
    totals = [flow for flow in flows if flow.kind == "total"]
    if not totals:
        return CONSTANT
    is_count = name.startswith("clamp") and not inputs[0].requires_grad
    if len(totals) == 1 and (name in ("mul", "view") or is_count or (name == "div" and flows[0].kind == "total")):
        return totals[0]
    if name not in _LINEAR:
        return _with_caveat("mixed", "not_mean")
    # A penalty on the weights adds up as a mean does.
    counted = (flow for flow, tensor in zip(flows, inputs, strict=True) if flow.kind == "total" or tensor.requires_grad)
    return Flow("total", frozenset(term for flow in counted for term in flow.terms))


def _tensors(value: Any) -> list[torch.Tensor]:
    leaves = (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
    return [leaf for leaf in leaves if leaf.layout is torch.strided and has_storage(leaf)]


def _window(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _is_over(view: torch.Tensor, base: torch.Tensor) -> bool:
    return view.untyped_storage() is base.untyped_storage()
