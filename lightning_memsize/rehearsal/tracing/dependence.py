"""Works out how each tensor of a step depends on the samples of its batch.

That decides whether the results of micro-batches add up to those of the whole batch. The number of samples in the batch
is a multiple of a prime that divides no other size in the step, so a dimension holds the samples exactly if it is a
multiple of that prime.
"""

import weakref
from collections import defaultdict
from typing import Any, Literal, NamedTuple

import torch

from lightning_memsize._compat.torch_dispatch import ITEM_OP, DispatchMode, Op, parameters_of, schema_of, tree_leaves
from lightning_memsize._compat.torch_tensors import has_storage, intercepts_dispatch, no_torch_function
from lightning_memsize.records.additivity import Caveat
from lightning_memsize.rehearsal.tracing.source_lines import current_line

# Ops are named here without their overload, a leading "_foreach_" and a trailing "_".

# When the samples' dimension is missing from the result of one of these ops, the op has summed over it.
_SUMMING_OPS = {
    "sum",
    "nansum",
    "mm",
    "addmm",
    "bmm",
    "mv",
    "dot",
    "index_add",
    "scatter_add",
    "bincount",
    "count_nonzero",
}
# These ops make a total out of totals.
_LINEAR_OPS = {"add", "sub", "neg", "sum", "mean", "stack", "cat", "clone", "_to_copy", "copy", "nan_to_num"}
_SELECTING_OPS = {"index", "index_select", "gather", "take", "embedding"}
# How much these ops select depends on the contents of their input.
_SELECTING_BY_VALUE_OPS = {"nonzero", "masked_select", "_unique2", "unique_dim", "_pack_padded_sequence"}
# Each element of these ops' results depends on other elements along one dimension.
_ALONG_A_DIMENSION_OPS = {"_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp", "sort", "flip", "roll"}
# These ops put the parts of a batch into a row for each sample: the items of a list, or the nodes of each graph.
_GATHERING_OPS = {"stack", "cat", "scatter_add", "scatter_reduce", "index_add"}
# These ops write to their first argument without reading it.
_OVERWRITING_OPS = {"copy", "fill", "zero"}
# These ops apply a smaller operand to every row of a larger one.
_BROADCASTING_OPS = {"add", "sub", "rsub", "mul", "div", "lerp", "where", "maximum", "minimum", "mm", "mv", "addmm"}
# All views are given this name, whichever op made them.
_VIEW = "view"

# These are aten's numbers for `reduction="mean"` and `reduction="sum"`, and its default for `ignore_index`.
_MEAN_REDUCTION = 1
_SUM_REDUCTION = 2
_DEFAULT_IGNORE_INDEX = -100

# From this size on, a float cannot tell neighbouring integers apart.
_EXACT_INTEGER_LIMIT = 2**53
# A number counts as whole if it is this close to an integer, relative to its size.
_WHOLE_NUMBER_TOLERANCE = 1e-6

FlowKind = Literal["constant", "rows", "part", "total", "mixed"]
_ViewKey = tuple[Any, ...]


class Term(NamedTuple):
    """One summand of a value, described by how it grows with the batch."""

    power: int = 0
    """The power of the batch size with which the term grows: 0 for a mean over samples, and 1 for a sum.

    Dividing by a count leaves the power as it is, so a mean over tokens has the power 1, with `per_token` set.
    """
    per_token: str | None = None
    """The line that divides the term by a number which is counted in the batch, if one does."""


class Flow(NamedTuple):
    """How a tensor depends on the samples of the batch. There are five kinds:

    - "constant": it does not depend on the batch.
    - "rows": it has a dimension for the samples, and each sample's entries depend on that sample alone.
    - "part": it comes from only some of the samples, or from batch data without a dimension for them.
    - "total": it is added up over the samples, as a sum or a mean is.
    - "mixed": it combines samples in any other way, so that it cannot be put together from micro-batches.
    """

    kind: FlowKind
    terms: frozenset[Term] = frozenset({Term()})
    """The kinds of summand in the value. A mean plus a sum has two."""
    caveat: Caveat | None = None
    """For a part or a mixed value: why micro-batches would give another result, and at which line."""
    row: int | None = None
    """For a part: the index of the one sample that it is from, if that is known."""
    joins_rows: bool = False
    """For a part: it combines parts that are from different samples."""

    def times(self, power: int, per_token: str | None = None) -> "Flow":
        """Return the flow of this value times the batch size to a power. `per_token` is as in Term."""
        terms = frozenset(Term(term.power + power, per_token or term.per_token) for term in self.terms)
        return self._replace(terms=terms)


CONSTANT = Flow("constant")
_ROWS = Flow("rows")
_PART = Flow("part")
_MEAN = Flow("total")
_SUM = _MEAN.times(1)


class Dependence(DispatchMode):
    """Gives each tensor of a step a Flow, which says how it depends on the samples of the batch.

    Call `start` with the batch's tensors, and then enter the mode around the step, above the recorder. The mode lets
    each op run, and derives the flow of each result from the op's name, the flows of its inputs, and whether the result
    still has a dimension for the samples. `_derive` has those rules. Flows are kept by storage, so that a write in
    place reaches every view. Until the next such write, each view also has an entry of its own.

    For example, with 11 samples, a prime of 11, and `inputs` of the shape (11, 8):

        scores = inputs @ weight  # (11, 4)   rows: the samples' dimension is still there.
        scores.mean()             # ()        total, power 0: a mean over the samples.
        scores.sum()              # ()        total, power 1: it grows with the batch.
        scores.sum() / 11         # ()        total, power 0: the divisor is a multiple of the prime.
        scores[0]                 # (4,)      part, from row 0.
        scores.amax()             # ()        mixed: the samples are reduced, but not by adding.
        scores @ scores.T         # (11, 11)  mixed: the prime is there twice, so samples are compared.

    Without a `prime`, no dimension is taken for that of the samples. Such a run serves to collect the step's `numbers`,
    from which a prime can then be chosen, and the `factors` and `counts` with which the prime's run is compared.
    """

    def __init__(self, samples: int, prime: int | None) -> None:
        super().__init__()
        self._samples = samples
        self._prime = prime
        self._is_training = True
        self._are_graphs = False
        self._flows: weakref.WeakKeyDictionary[Any, dict[_ViewKey | None, Flow]] = weakref.WeakKeyDictionary()
        """For each storage: its own flow under None, and those of the views made since its last write."""

        # These are collected over all steps.
        self.numbers: set[int] = set()
        """Every size in a shape, and every whole factor or divisor."""
        self.factors: set[float] = set()
        """The constant numbers by which a loss is multiplied or divided."""
        self.counts: set[float] = set()
        """The numbers by which a loss is divided, where those are counted in the batch."""
        self.compared: set[float] = {0, _DEFAULT_IGNORE_INDEX}
        """The numbers that may mark padding: the usual two, and those that the step compares with or ignores."""
        self.lines: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """The line at which each storage was last written."""
        self.has_drawn = False
        """Whether an op has drawn random numbers."""

        # These start anew with each step.
        self.uses: dict[int, list[tuple[str, str]]] = defaultdict(list)
        """The ops that used each storage, by its id. A read comes with "", and a write with its line or else "?"."""
        self.reads: list[tuple[float, Flow]] = []
        """The numbers that the step has read from tensors which depend on the batch, each with the tensor's flow."""

    def start(self, batch: list[torch.Tensor], *, are_graphs: bool) -> None:
        """Begin a step on a batch with these tensors. Whatever the last step has left is a constant to this one."""
        self._are_graphs = are_graphs
        self._is_training = torch.is_grad_enabled()
        self._flows.clear()
        self.uses.clear()
        self.reads.clear()
        for tensor in batch:
            self._flows[tensor.untyped_storage()] = {None: _ROWS if self.has_samples(tensor) else _PART}
            self.numbers.update(tensor.shape)

    def has_samples(self, tensor: torch.Tensor) -> bool:
        """Return whether one of the tensor's dimensions holds the samples."""
        if self._are_graphs:
            # The nodes and edges of graphs may be a multiple of the prime by chance, so only the exact size counts.
            return self._prime is not None and self._samples in tensor.shape
        return any(map(self._is_multiple_of_prime, tensor.shape))

    def flow_of(self, tensor: torch.Tensor) -> Flow:
        """Return the tensor's flow. One that this step has not made or written is judged by its shape."""
        flows = self._flows.get(tensor.untyped_storage(), {})
        flow = flows.get(_view_key(tensor)) or flows.get(None)
        if flow is not None:
            return flow
        return _ROWS if self.has_samples(tensor) else CONSTANT

    def _is_multiple_of_prime(self, number: float) -> bool:
        """Return whether the number is, up to rounding, a multiple of the prime other than zero."""
        if not self._prime or not abs(number) < _EXACT_INTEGER_LIMIT:  # Written so, the test also refuses NaN.
            return False
        whole = round(number)
        if whole == 0 or whole % self._prime != 0:
            return False
        return abs(number - whole) < _WHOLE_NUMBER_TOLERANCE * abs(whole)

    # Following ops.

    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(map(intercepts_dispatch, types)):
            return NotImplemented  # The subclass runs the op, and the plain ops that it calls come here.
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        arguments = dict(zip(parameters_of(op), args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in op.tags and _draws(parameters_of(op) | arguments):
            self.has_drawn = True
        with no_torch_function():
            self._follow(op, arguments, result)
        return result

    def _follow(self, op: Op, arguments: dict[str, Any], result: Any) -> None:
        """Record what an op has read, and the flows of its results. `arguments` lacks those left at their defaults."""
        full_name = op.overloadpacket.__name__
        name = full_name.removeprefix("_foreach_").rstrip("_")
        inputs = _inputs_read_by(name, arguments)
        written = _dense_tensors_in([arguments.get(parameter) for _, parameter in schema_of(op).written])
        outputs = written or _dense_tensors_in(result)

        if name == ITEM_OP and inputs and not isinstance(result, bool):
            flow = self.flow_of(inputs[0])
            if flow.kind != "constant":
                self.reads.append((result, flow))
        if name in ("eq", "ne") and isinstance(arguments.get("other"), int):
            self.compared.add(arguments["other"])

        if not written and inputs and outputs and outputs[0].untyped_storage() is inputs[0].untyped_storage():
            self._follow_views(name, arguments, inputs, outputs)
            return

        line = current_line()
        for tensor in inputs:
            self.uses[id(tensor.untyped_storage())].append((name, ""))
        is_foreach = full_name.startswith("_foreach_")
        for index, output in enumerate(outputs):
            self.numbers.update(output.shape)
            # Each output of a foreach op comes from the tensors at its own index in the op's lists.
            inputs_of_output = inputs[index :: len(outputs)] if is_foreach else inputs
            flow = self._derive(name, arguments, inputs_of_output, output)
            storage = output.untyped_storage()
            if written:
                flow = self._after_write(output, flow)
                self.uses[id(storage)].append((name, line or "?"))
            self._flows[storage] = {None: flow}
            self.lines[storage] = line

    def _follow_views(
        self, name: str, arguments: dict[str, Any], inputs: list[torch.Tensor], views: list[torch.Tensor]
    ) -> None:
        """Record the flows of the views that an op has made of its first input."""
        for index, view in enumerate(views):
            self.numbers.update(view.shape)
            flow = self._derive(_VIEW, arguments, inputs, view)
            if flow.kind == "part" and self.flow_of(inputs[0]).kind == "rows":
                if name == "select":
                    flow = _from_row(flow, arguments["index"])
                elif name == "unbind":
                    flow = _from_row(flow, index)
            self._flows.setdefault(view.untyped_storage(), {})[_view_key(view)] = flow

    def _after_write(self, tensor: torch.Tensor, written_flow: Flow) -> Flow:
        """Return the flow of a tensor's whole storage, after a value with `written_flow` was written to the tensor."""
        storage = tensor.untyped_storage()
        is_slice = tensor.numel() * tensor.element_size() < storage.nbytes()
        if not is_slice:
            return written_flow
        storage_flow = self._flows.get(storage, {}).get(None, CONSTANT)
        # A loop may fill a tensor's rows one sample at a time.
        fills_a_row = storage_flow.kind == "rows" and written_flow.kind == "part"
        if fills_a_row or written_flow.kind == "constant":
            return storage_flow
        return written_flow

    # The rules.

    def _derive(self, name: str, arguments: dict[str, Any], inputs: list[torch.Tensor], output: torch.Tensor) -> Flow:
        """Return the flow of one of an op's results. The first rule that applies decides."""
        adds_scalars = name in ("add", "sub") and output.dim() == 0
        if adds_scalars and any(tensor.requires_grad for tensor in inputs):
            inputs = [tensor for tensor in inputs if tensor.requires_grad]  # The others change no gradient.
        flows = list(map(self.flow_of, inputs))

        if name in ("mul", "div"):
            scaled = self._scaled(name, arguments, inputs, flows, output)
            if scaled is not None:
                return scaled
        for flow in flows:
            if flow.kind == "mixed":
                return flow

        kinds = {flow.kind for flow in flows}
        indexes_by_mask = name == "index" and any(tensor.dtype is torch.bool for tensor in inputs[1:])
        selects_by_value = indexes_by_mask or name in _SELECTING_BY_VALUE_OPS
        if selects_by_value and not kinds <= {"constant"}:
            return _with_caveat("part", "selection")
        if name.startswith("nll_loss") and arguments.get("reduction") == _MEAN_REDUCTION:
            return self._mean_cross_entropy(arguments, scores=flows[0])
        if self.has_samples(output):
            return self._with_samples(name, arguments, flows, output)
        if "rows" in kinds:
            return _reduced_over_samples(name, arguments.get("reduction"), flows)
        if "part" in kinds:
            return _from_parts(flows)

        addend = arguments.get("other")
        if name == "add" and isinstance(addend, int | float) and self._is_multiple_of_prime(addend):
            return _SUM  # The step is counting its samples.
        return _from_totals(name, inputs, flows)

    def _scaled(
        self, name: str, arguments: dict[str, Any], inputs: list[torch.Tensor], flows: list[Flow], output: torch.Tensor
    ) -> Flow | None:
        """Return the flow of a `mul` or `div` by the batch size, or of a `div` by a count. Otherwise return None."""
        factor = arguments.get("other")
        # In training, only a value that needs a gradient can be part of the loss.
        may_be_loss = inputs[0].requires_grad or not self._is_training
        is_loss = may_be_loss and output.dim() == 0

        if isinstance(factor, torch.Tensor):
            if factor.dim() > 0 or factor.requires_grad:
                return None
            depends_on_batch = flows[-1].kind != "constant"
            if name == "div" and may_be_loss and depends_on_batch:
                self.counts.add(factor.item())
                return _divided_by_count(dividend=flows[0], divisor=flows[-1])
            if depends_on_batch or not is_loss:
                return None
            factor = factor.item()

        if not isinstance(factor, int | float) or not 0 < abs(factor) < _EXACT_INTEGER_LIMIT:
            return None
        for number in (factor, 1 / factor):
            if abs(number - round(number)) < _WHOLE_NUMBER_TOLERANCE * abs(number):
                self.numbers.add(round(number))
        if is_loss:
            self.factors.add(factor)

        if self._is_multiple_of_prime(factor):
            return _times_batch_size(flows[0], power=1 if name == "mul" else -1)
        if self._is_multiple_of_prime(1 / factor):
            return _times_batch_size(flows[0], power=-1 if name == "mul" else 1)
        return None

    def _mean_cross_entropy(self, arguments: dict[str, Any], scores: Flow) -> Flow:
        """Return the flow of a mean `nll_loss`.

        That loss divides by the number of targets that are not ignored, or by the sum of their class weights.
        """
        target = arguments["target"]
        ignore_index = arguments["ignore_index"]
        count = (target != ignore_index).sum().item()
        is_mean_over_samples = ignore_index == _DEFAULT_IGNORE_INDEX and self._is_unpadded(target, count)
        self.compared.add(ignore_index)
        if not is_mean_over_samples:
            self.counts.add(count)

        if scores.kind != "rows":
            return scores
        if arguments.get("weight") is not None:
            return _with_caveat("mixed", "not_mean")
        if is_mean_over_samples:
            return _MEAN
        return _MEAN.times(1, per_token=current_line())

    def _is_unpadded(self, target: torch.Tensor, count: float) -> bool:
        """Return whether the `count` targets that are not ignored are all of them, or all but each sample's last.

        Shifting the labels for next-token prediction leaves out the last of each sample.
        """
        if count == target.numel():
            return True
        may_lack_one_per_sample = count == target.numel() - self._samples and count % self._samples == 0
        if count == 0 or not may_lack_one_per_sample:
            return False
        last_targets = target.reshape(self._samples, -1)[:, -1]
        return (last_targets != _DEFAULT_IGNORE_INDEX).sum().item() == 0

    def _with_samples(self, name: str, arguments: dict[str, Any], flows: list[Flow], output: torch.Tensor) -> Flow:
        """Return the flow of a result that has a dimension for the samples."""
        assert self._prime is not None
        kinds = {flow.kind for flow in flows}
        has_samples_twice = self._is_multiple_of_prime(output.numel() / self._prime)
        has_one_sample = any(flow.row is not None for flow in flows)
        gives_one_sample_to_all = has_one_sample and "rows" in kinds and name in _BROADCASTING_OPS
        uses_other_samples = "total" in kinds or gives_one_sample_to_all or any(flow.joins_rows for flow in flows)
        if has_samples_twice or uses_other_samples or name == "randperm" or self._runs_along_samples(name, arguments):
            return _with_caveat("mixed", "compares")
        if "part" in kinds and "rows" not in kinds and name not in _GATHERING_OPS:
            return _from_parts(flows)
        return _scaled_rows_among(flows)

    def _runs_along_samples(self, name: str, arguments: dict[str, Any]) -> bool:
        """Return whether the op combines elements along a dimension of its first argument that holds the samples."""
        if name in _ALONG_A_DIMENSION_OPS:
            dimensions = tree_leaves(arguments.get("dim", arguments.get("dims", -1)))
        elif "scaled_dot_product" in name:
            dimensions = [-2]  # Attention runs along the sequence.
        elif "rnn" in name:
            # A recurrent layer runs along time, which comes first unless cuDNN is told otherwise.
            is_batch_first = "cudnn" in name and arguments.get("batch_first", False)
            dimensions = [1 if is_batch_first else 0]
        else:
            return False
        first_argument = next(iter(arguments.values()))
        return any(self._is_multiple_of_prime(first_argument.shape[dimension]) for dimension in dimensions)


def _with_caveat(kind: FlowKind, cause: Literal["compares", "selection", "not_mean"]) -> Flow:
    """Return a flow whose caveat names the running line."""
    return Flow(kind, caveat=Caveat(cause, current_line()))


def _from_row(part: Flow, row: int) -> Flow:
    """Return the flow of a view that picks one row out of a tensor with a row for each sample."""
    if row == -1:
        # The last row counts as several, so that giving it to every sample is reported as comparing samples.
        return part._replace(joins_rows=True)
    return part._replace(row=row)


def _divided_by_count(dividend: Flow, divisor: Flow) -> Flow | None:
    """Return the flow of a quotient whose divisor is a sum over the batch, such as its tokens. Otherwise None."""
    is_count = divisor.kind == "total" and divisor.terms == _SUM.terms
    if is_count and dividend.kind in ("rows", "total"):
        return dividend.times(0, per_token=current_line())
    return None


def _times_batch_size(flow: Flow, power: int) -> Flow | None:
    """Return the flow of a value times the batch size (`power` 1) or over it (-1), or None if no rule covers that."""
    if flow.kind == "mixed":
        return None
    if flow.kind == "part":
        # A loop that adds up the loss of each sample, and then divides, has taken a mean.
        return _MEAN if power < 0 else None
    if flow.kind == "constant":
        return _MEAN.times(power)
    return flow.times(power)


def _scaled_rows_among(flows: list[Flow]) -> Flow:
    """Return the first flow of rows that were scaled by the batch size or a count, or else that of plain rows."""
    for flow in flows:
        if flow.kind == "rows" and flow != _ROWS:
            return flow
    return _ROWS


def _reduced_over_samples(name: str, reduction: int | None, flows: list[Flow]) -> Flow:
    """Return the flow of a result that lacks the dimension for the samples which one of the op's inputs has."""
    mean = _scaled_rows_among(flows)._replace(kind="total")
    if name in _SUMMING_OPS or reduction == _SUM_REDUCTION:
        return mean.times(1)
    # A loss op that is given no `reduction` takes the mean.
    is_loss_op = "loss" in name or "cross_entropy" in name
    if name == "mean" or reduction == _MEAN_REDUCTION or is_loss_op:
        return mean
    if name == _VIEW or name in _SELECTING_OPS:
        return _with_caveat("part", "selection")
    return _with_caveat("mixed", "not_mean")


def _from_parts(flows: list[Flow]) -> Flow:
    """Return the flow of a result that is computed from parts of the batch, with the first of their caveats."""
    caveat = next((flow.caveat for flow in flows if flow.caveat is not None), None)
    rows = {flow.row for flow in flows if flow.row is not None}
    if len(rows) > 1 or any(flow.joins_rows for flow in flows):
        return Flow("part", caveat=caveat, joins_rows=True)
    return Flow("part", caveat=caveat, row=rows.pop() if rows else None)


def _from_totals(name: str, inputs: list[torch.Tensor], flows: list[Flow]) -> Flow:
    """Return the flow of a result whose inputs are all totals or constants."""
    totals = [flow for flow in flows if flow.kind == "total"]
    if not totals:
        return CONSTANT

    if len(totals) == 1:
        is_scaled_by_constant = name == "mul" or (name == "div" and flows[0].kind == "total")
        # Code clamps a count so that it never divides by zero.
        is_clamped_count = name.startswith("clamp") and not inputs[0].requires_grad
        if name == _VIEW or is_scaled_by_constant or is_clamped_count:
            return totals[0]
    if name not in _LINEAR_OPS:
        return _with_caveat("mixed", "not_mean")

    terms: set[Term] = set()
    for flow, tensor in zip(flows, inputs, strict=True):
        # A constant that needs a gradient is a penalty on the weights, which adds up as a mean does.
        if flow.kind == "total" or tensor.requires_grad:
            terms |= flow.terms
    return Flow("total", frozenset(terms))


def _draws(arguments: dict[str, Any]) -> bool:
    """Return whether an op that can draw random numbers does so. Attention and RNNs do only for their dropout."""
    is_training = arguments.get("train") is not False and arguments.get("training") is not False
    return is_training and arguments.get("dropout_p", arguments.get("dropout")) != 0


def _inputs_read_by(name: str, arguments: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors among an op's arguments whose contents the op reads."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    tensors = _dense_tensors_in(list(arguments.values()))
    return tensors[1:] if name in _OVERWRITING_OPS else tensors


def _dense_tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors in a nested value that have a storage of their own to keep a flow by."""
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return [tensor for tensor in tensors if tensor.layout is torch.strided and has_storage(tensor)]


def _view_key(tensor: torch.Tensor) -> _ViewKey:
    """Return what tells one view of a storage from another."""
    return tensor.storage_offset(), tensor.shape, tensor.stride()
