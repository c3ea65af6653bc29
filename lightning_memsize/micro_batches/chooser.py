"""Choosing where to cut each batch, from its shapes alone."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from lightning_memsize.calibration import CLEARLY_BELOW_SHARE
from lightning_memsize.inputs.batches import tensor_bytes
from lightning_memsize.inputs.cutting.forms import can_be_cut, form_of, plain_shapes, sample_sizes, size_in
from lightning_memsize.micro_batches.gpu_room import Room
from lightning_memsize.micro_batches.limit import Ceiling, MeasuredLimit
from lightning_memsize.micro_batches.peak_model import PeakModel
from lightning_memsize.records.choice import even_edges
from lightning_memsize.records.step_plan import BatchForm, RehearsedPeak, SampleSizes, StepPlan

# A rehearsal holds up the run, and data that is sorted by length sets a new record at every step.
_MOST_REHEARSALS = 6
_SHAPES_REMEMBERED = 256
# Emptying the cache waits for the device, so it is done only where that saves so many times the forward passes.
_WORTH_EMPTYING = 1.1
# The card counts as having more room than before once it has this many times as much.
_MORE_ROOM = 1.05
Rehearse = Callable[[Any], RehearsedPeak | None]
"""Rehearses the step on a real batch."""


class Span(NamedTuple):
    """The samples of one micro-batch."""

    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Loads:
    """The predicted load of any run of one batch's samples."""

    def __init__(self, form: BatchForm | None, samples: SampleSizes, costs: list[float], fixed_bytes: float) -> None:
        """`costs` has one sample's for each entry of `samples`. `fixed_bytes` is in the load of every micro-batch."""
        self.form, self.samples = form, samples
        self._fixed_bytes = fixed_bytes
        self._cost = costs[0]
        self._totals = list(accumulate(costs, initial=0.0)) if len(costs) > 1 else None
        self.whole = Span(0, len(costs) if self._totals else samples[0][0])
        self.total = self.of(self.whole)

    def of(self, span: Span) -> float:
        if self._totals is None:
            return self._fixed_bytes + self._cost * (span.end - span.start)
        return self._fixed_bytes + self._totals[span.end] - self._totals[span.start]

    def within(self, span: Span, limit: float) -> list[Span]:
        """Return the fewest micro-batches with no load above the limit. A single sample may be above it."""
        if span.size == 1 or self.of(span) <= limit:
            return [span]
        if self._totals is None:
            fitting = int((limit - self._fixed_bytes) / self._cost) if self._cost else 1
            return evenly(span, math.ceil(span.size / max(fitting, 1)))
        edges = [span.start]
        for end in range(span.start + 2, span.end + 1):
            if self.of(Span(edges[-1], end)) > limit:
                edges.append(end - 1)
        even = evenly(span, len(edges))
        if all(self.of(each) <= limit for each in even):
            return even
        return [Span(*pair) for pair in pairwise([*edges, span.end])]


def evenly(span: Span, count: int) -> list[Span]:
    edges = even_edges(span.size, min(count, span.size))
    return [Span(span.start + start, span.start + end) for start, end in pairwise(edges)]


class Cuts(NamedTuple):
    spans: list[Span]
    needs_empty_cache: bool = False
    """Each micro-batch comes so close to the card's size that it fits only without the gaps of those before it."""


class Chooser:
    """Predicts the load of one loop's batches, and cuts each into the fewest micro-batches that are within the limit.

    Without a rehearsal to go by, a load is a number of elements, and only running out of memory sets a limit.
    """

    def __init__(self, plan: StepPlan, expected: Callable[[], int | None], rehearse: Rehearse | None) -> None:
        """`expected` gives the loader's batch size, for a step of which no rehearsal has seen a batch."""
        self._expected = expected
        self.plan = plan
        self._ceiling, self._ceiling_with_empty_cache = Ceiling(), Ceiling()
        self._room: Room | None = None
        self.form = plan.planned.form if plan.planned else None
        self.may_cut = plan.additivity.may_be_cut
        # BatchNorm1d raises on one sample.
        self._avoids_single_samples = any(caveat.kind == "batch_norm" for caveat in plan.additivity.caveats)
        self._rehearse = rehearse
        self._rehearsals_left = _MOST_REHEARSALS
        self._peaks = list(plan.peaks)
        self._fit()

    def _fit(self) -> None:
        self.model = PeakModel(self._peaks) if self._peaks else None
        self._known: dict[object, Loads] = {}
        self.planned_load = 0.0
        self.limit = MeasuredLimit(self.plan, self._planned_limit() if self.model else math.inf)
        if self._room is not None:
            self.limit.set_room(self._room)

    def _planned_limit(self) -> float:
        """Return the limit that cuts the estimate's own batch as the search did, which also replayed the allocator."""
        planned, choice = self.plan.planned, self.plan.choice
        safe_bytes = self.plan.safe_bytes - self.plan.resident_bytes
        if planned is None or not self.plan.fits:
            return safe_bytes
        each = [self._loads(planned.form, samples, planned.input_bytes) for samples in planned.micro_batches]
        self.planned_load = max(loads.total for loads in each)
        limit = max(safe_bytes, self.planned_load + 1)
        if choice is None or not choice.cuts or planned.form != "stacked" or self.plan.largest:
            return limit
        too_many = each[0].whole.size * choice.cut_into(choice.micro_batches - 1).step_size // choice.step_size
        return max(min(limit, each[0].of(Span(0, too_many)) * CLEARLY_BELOW_SHARE), self.planned_load + 1)

    def _loads(self, form: BatchForm | None, samples: SampleSizes, input_bytes: int) -> Loads:
        if (model := self.model) is None:
            return Loads(form, samples, [sum(size) + 1.0 for _, size in samples], 0.0)
        return Loads(form, samples, [model.cost_of(size) for _, size in samples], model.constant_bytes + input_bytes)

    def loads_of(self, batch: Any, *, exactly: bool = False) -> Loads:
        """Predict this batch. It is rehearsed first if it is unlike those before and might not fit, or if `exactly`."""
        shapes = plain_shapes(batch)
        if (known := self._known.get(shapes)) is not None and not exactly:
            return known
        if self.plan.planned is None and self.form is None:
            self.form = form_of(batch, self._expected())
        size = size_in(batch, self.form) if self.form else None
        form = self.form if size else None
        samples, input_bytes = sample_sizes(batch, form, size), tensor_bytes(batch)
        is_wanted = self._rehearsals_left and (exactly or self._is_uncertain(samples, input_bytes))
        if is_wanted and all(peak.samples != samples for peak in self._peaks):
            self._fit_to(batch)
        loads = self._loads(form, samples, input_bytes)
        if shapes is not None and len(self._known) < _SHAPES_REMEMBERED:
            self._known[shapes] = loads
        return loads

    def loads_for(self, batch: Any, foreseen: Loads | None) -> Loads:
        """Return the loads that were worked out before the step, unless a hook has since changed the batch's size."""
        size = size_in(batch, self.form) if self.form else None
        is_current = foreseen is not None and (foreseen.form is None or foreseen.whole.size == size)
        return foreseen if foreseen and is_current else self.loads_of(batch)

    def _is_uncertain(self, samples: SampleSizes, input_bytes: int) -> bool:
        if (model := self.model) is None:
            return False
        bounds = [model.bound_of(size) for _, size in samples]
        if not any(bounds):
            return False
        costs = (count * (bound or model.cost_of(size)) for (count, size), bound in zip(samples, bounds, strict=True))
        return model.constant_bytes + input_bytes + sum(costs) > self.limit.value

    def _fit_to(self, batch: Any) -> None:
        """Fit the model anew with this batch's own peak. After a rehearsal that fails there are no more."""
        peak = self._rehearse(batch) if self._rehearse else None
        self._rehearsals_left = self._rehearsals_left - 1 if peak else 0
        if peak:
            self._peaks.append(peak)
            self._fit()

    def can_cut(self, batch: Any, loads: Loads) -> bool:
        return bool(loads.form and self.may_cut and can_be_cut(batch, loads.form, loads.whole.size))

    def fits_whole(self, loads: Loads) -> bool:
        return loads.total <= self.limit.value and loads.total <= self._ceiling.value

    @property
    def pinned_bytes(self) -> int:
        return self._room.pinned_bytes if self._room else 0

    def set_room(self, room: Room) -> None:
        """Take note of what the card can give. Failures that happened in less room no longer count."""
        if self._room and room.size_bytes > _MORE_ROOM * self._room.size_bytes:
            self._ceiling.lift()
            self._ceiling_with_empty_cache.lift()
        self._room = room
        self.limit.set_room(room)

    def cuts(self, loads: Loads, *, may_fail: bool) -> Cuts:
        """Return the micro-batches that a batch starts with. Only one that `may_fail` goes to the card's very limit."""
        if self.fits_whole(loads) and self.plan.largest is None:
            return Cuts([loads.whole])
        spans = self._admitted(loads, self.limit.value, self._ceiling)
        if len(spans) == 1 or not (may_fail and self.plan.has_the_gpu):
            return Cuts(spans)
        fewer = self._admitted(loads, self.limit.with_empty_cache, self._ceiling_with_empty_cache)
        if len(fewer) * _WORTH_EMPTYING < len(spans):
            return Cuts(fewer, needs_empty_cache=True)
        # Gradients that have settled in large blocks leave less room than was planned, until they are made anew.
        return Cuts(spans, needs_empty_cache=len(fewer) > len(spans))

    def _admitted(self, loads: Loads, limit: float, ceiling: Ceiling) -> list[Span]:
        spans = self._within(loads, loads.whole, limit)
        if ceiling.value == math.inf or ceiling.admits(max(map(loads.of, spans))):
            return spans
        return self._within(loads, loads.whole, ceiling.value)

    def passed(self, load: float, *, was_emptied: bool) -> None:
        """A batch has got through with no failure, and this was its highest load."""
        self._ceiling_with_empty_cache.passed(load)
        if not was_emptied:
            self._ceiling.passed(load)

    def failed(self, load: float, needed_bytes: int | None, *, was_emptied: bool) -> None:
        """If what it needed would have fitted on the card, the gaps in the cache may be to blame."""
        share = self.limit.share_that_fits(needed_bytes) if needed_bytes else 1.0
        self._ceiling.failed(load, share)
        if was_emptied or share <= 1:
            self._ceiling_with_empty_cache.failed(load, share)

    def again(self, loads: Loads, span: Span, *, is_emptied: bool) -> list[Span]:
        """Return new micro-batches for a part of a batch in which one has failed."""
        if is_emptied:
            return self._within(loads, span, min(self.limit.with_empty_cache, self._ceiling_with_empty_cache.value))
        return self._within(loads, span, min(self.limit.value, self._ceiling.value))

    def _within(self, loads: Loads, span: Span, limit: float) -> list[Span]:
        spans, largest = loads.within(span, limit), self.plan.largest
        if self._avoids_single_samples and len(loads.samples) == 1 and spans[0].size > 1:
            spans = evenly(span, min(len(spans), span.size // 2))
        if largest is None or span.size <= largest:
            return spans
        if len(loads.samples) == 1:
            return evenly(span, max(len(spans), math.ceil(span.size / largest)))
        return [part for each in spans for part in evenly(each, math.ceil(each.size / largest))]
