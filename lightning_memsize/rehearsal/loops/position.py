"""Where in the run a rehearsal pretends to be, and which later points of the run the user's code asks about.

Epochs, steps and batch indices are handed out as integers that notice what they are compared with. So the few points at
which a run changes are found without going through it.
"""

import math
import numbers
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_memsize._compat.origins import Origin, origin_of
from lightning_memsize.rehearsal.frames import caller_frame, reader_of

CounterKind = Literal["epoch", "step", "batch"]

# As a counter rises, the result of `counter < 5` changes at 5, and that of `counter <= 5` only at 6.
_CHANGE_AT_THE_OPERAND = ("__lt__", "__ge__")
_CHANGE_AFTER_THE_OPERAND = ("__le__", "__gt__")
_EQUALITY = ("__eq__", "__ne__")
# The result of these is a plain number, so what the code then does with it cannot be followed.
_UNTRACKED_OPERATORS = (
    "__mul__",
    "__rmul__",
    "__truediv__",
    "__rtruediv__",
    "__floordiv__",
    "__rsub__",
    "__pow__",
    "__rpow__",
    "__float__",
    "__hash__",
)


class Point(NamedTuple):
    """One training batch of a run. Points compare in the order in which the run reaches them."""

    epoch: int
    batch: int = 0


class _Comparison(NamedTuple):
    """One place in the code that compares a counter with one number."""

    code: CodeType
    instruction: int
    operand: float


class _Change(NamedTuple):
    """The value of a counter at which a comparison will next have another result."""

    kind: CounterKind
    value: int
    epoch: int
    """The epoch in which the comparison was made. A batch index refers to that epoch."""


class RunPosition:
    """The epoch, step and batch index that the user's code is shown, and what that code has done with them.

    The fake Trainer's `current_epoch` and `global_step`, and a training batch's `batch_idx`, are `TrackedCounter`s from
    this object. Each reports the comparisons that it takes part in. From a comparison's operator and operand follows
    the point at which its result will change. The loops ask `next_change_after` for such a point, `move` there and run
    a step, in which further comparisons may come to light.

    For example, take a run of four epochs of five batches, whose step has `if self.global_step > 12`:

    1. At step 0 the counter reports `> 12`. That result changes at step 13.
    2. `next_change_after(Point(0, 1))` returns `Point(epoch=2, batch=3)`, which is where step 13 is.
    3. After `move` to that point, `global_step` is 13 and the step takes its other branch, though the optimizer has
       stepped only a few times.

    A comparison is *recurring* if its result changes again and again. That is so for one of the batch index, which
    starts again in each epoch, and for one of a remainder of the step, as in `global_step % 100 == 0`.

    Code that multiplies or divides the epoch or the step has no single point of change. It sets `may_change_gradually`.
    Some uses cannot be seen at all, such as a comparison that NumPy makes, so the loops always rehearse the run's end.
    """

    def __init__(
        self, first: Point, first_step: int, batches_per_epoch: int, max_epochs: int, max_steps: int | None
    ) -> None:
        self.first = first
        """The point at which the run starts, which is a later epoch if the run is resumed."""
        self.point = first
        """The point that the user's code is shown now."""
        self.batches_per_epoch = batches_per_epoch
        self.steps_per_batch = 1.0
        """The number of optimizer steps in one batch. It is a fraction under gradient accumulation."""
        self.periods: set[int] = set()
        """The numbers that the code has divided a step or a batch index by, to get the remainder."""
        self.may_change_gradually = False
        """Whether the code has computed something from the epoch or the step, which may be different at each."""
        self.was_read = False
        """Whether the code has asked for the epoch or the step, and so may have used them unseen."""
        self.is_steady = False
        """Whether the gradients and the optimizer's state exist. What runs on top of them need not be run again."""
        self.early_batches: set[int] = set()
        """The indices of batches that the code singled out before `is_steady`, as `batch_idx == 0` does.

        The next epoch of a real run takes the same branch on top of the optimizer's state.
        """
        self._first_step = first_step
        self._max_epochs = max_epochs
        self._max_steps = max_steps
        self._step_offset = first_step
        """The step that is shown, minus the number of steps that the rehearsal has really taken."""
        self._step_at_batch_start = first_step
        self._changes: dict[_Comparison, _Change] = {}
        self._recurring: set[_Comparison] = set()
        self._recurring_in_earlier_epochs: set[_Comparison] = set()
        self._covered: set[_Comparison] = set()
        """The comparisons of a remainder whose point of change has been rehearsed in the steady state."""
        self._untracked_epoch_reads: set[object] = set()
        """The `read_id` of each value of `current_epoch` that the code has neither compared nor formatted."""

    # Converting between points and steps.

    @property
    def last(self) -> Point:
        """The last batch of the run, by whichever of the Trainer's limits comes first."""
        last_epoch = max(self._max_epochs - 1, self.first.epoch)
        by_epochs = Point(last_epoch, self.batches_per_epoch - 1)
        if self._max_steps is None or self.steps_per_batch == 0:
            return by_epochs
        start_of_last_step = self.point_of_step(self._max_steps - 1)
        batches_per_step = max(round(1 / self.steps_per_batch), 1)
        batches_done = min(start_of_last_step.batch + batches_per_step, self.batches_per_epoch)
        by_steps = Point(start_of_last_step.epoch, batches_done - 1)
        return min(by_epochs, by_steps)

    def last_in(self, epoch: int) -> Point:
        """Return the last batch that this epoch runs."""
        return min(Point(epoch, self.batches_per_epoch - 1), self.last)

    def step_at(self, point: Point) -> int:
        """Return the `global_step` of a real run at this point."""
        steps_of_earlier_epochs = (point.epoch - self.first.epoch) * self._steps_per_epoch
        return self._first_step + steps_of_earlier_epochs + math.ceil(point.batch * self.steps_per_batch)

    def batches_before(self, point: Point) -> int:
        """Return the number of batches that a real run trains on from its start up to this point."""
        return (point.epoch - self.first.epoch) * self.batches_per_epoch + point.batch

    @property
    def _steps_per_epoch(self) -> int:
        return max(math.ceil(self.batches_per_epoch * self.steps_per_batch), 1)

    def point_of_step(self, step: int) -> Point:
        """Return the batch with which a real run starts this step."""
        steps_since_start = max(step - self._first_step, 0)
        epochs, steps_in_epoch = divmod(steps_since_start, self._steps_per_epoch)
        batch = int(steps_in_epoch / (self.steps_per_batch or 1))
        return Point(self.first.epoch + epochs, batch)

    # Moving through the run. `steps_done` is the number of optimizer steps that the rehearsal has really taken.

    def move(self, point: Point, steps_done: int) -> None:
        """Jump to a point. The step that is shown counts on from that of the point."""
        self.point = point
        self._step_at_batch_start = self.step_at(point)
        self._step_offset = self._step_at_batch_start - steps_done

    def start_epoch(self) -> None:
        """Look for the recurring comparisons again, since their branches now run on top of this epoch's state."""
        self._recurring_in_earlier_epochs |= self._recurring
        for comparison in self._recurring:
            self._changes.pop(comparison, None)
        self._covered -= self._recurring

    def start_batch(self, index: int, steps_done: int) -> int:
        """Go to the batch with this index in the current epoch, and return the `batch_idx` to show."""
        self.point = Point(self.point.epoch, index)
        self._step_at_batch_start = self._step_offset + steps_done
        return TrackedCounter(index, self, "batch")

    @contextmanager
    def discarding_comparisons(self) -> Iterator[None]:
        """Forget the points of change that are found or covered inside, for batches whose events are not kept."""
        changes = dict(self._changes)
        covered = set(self._covered)
        yield
        self._changes = changes
        self._covered = covered

    # What the fake Trainer answers.

    def global_step(self, steps_done: int) -> int:
        """Return the `global_step` to show."""
        self.was_read |= _shapes_the_run(reader_of("global_step"))
        return TrackedCounter(self._step_offset + steps_done, self, "step")

    def is_last_batch(self) -> bool:
        """Return the `is_last_batch` to show. The question counts as a comparison of the batch index."""
        last_index = self.batches_per_epoch - 1
        counter = TrackedCounter(self.point.batch, self, "batch")
        # One frame up is the fake Trainer's property, and the next is the code that reads it.
        self.note_comparison(counter, "__ge__", last_index, caller_frame(2))
        return self.point.batch >= last_index

    def current_epoch(self) -> int:
        """Return the `current_epoch` to show."""
        counter = TrackedCounter(self.point.epoch, self, "epoch")
        if _shapes_the_run(reader_of("current_epoch")):
            self.was_read = True
            self._untracked_epoch_reads.add(counter.read_id)
        return counter

    # What has been learnt.

    @property
    def may_change_every_epoch(self) -> bool:
        """Whether a counter was computed with, or the epoch went where it cannot be followed, as into an index."""
        return self.may_change_gradually or bool(self._untracked_epoch_reads)

    def next_change_after(self, done: Point) -> Point | None:
        """Return the first point after `done` at which a comparison has another result, if the run gets there."""
        last = self.last
        points = []
        for comparison, change in self._changes.items():
            if comparison in self._covered:
                continue
            point = self._point_of_change(change)
            # A recurring comparison would otherwise ask for one epoch after another.
            if comparison in self._recurring_in_earlier_epochs and point.epoch != done.epoch:
                continue
            if done < point <= last and point.batch < self.batches_per_epoch:
                points.append(point)
        return min(points, default=None)

    def _point_of_change(self, change: _Change) -> Point:
        if change.kind == "step":
            return self.point_of_step(change.value)
        if change.kind == "epoch":
            return Point(change.value)
        return Point(change.epoch, change.value)

    # What the counters report.

    def note_tracked_use(self, counter: "TrackedCounter") -> None:
        """Record that the code has used a counter in a way that is understood."""
        self._untracked_epoch_reads.discard(counter.read_id)

    def note_comparison(
        self, counter: "TrackedCounter", operator: str, operand: float, frame: FrameType | None
    ) -> None:
        """Record when the result of a comparison that `frame` makes will change. `operator` is like "__lt__"."""
        if frame is None or not _shapes_the_run(frame) or not math.isfinite(operand):
            return
        self.note_tracked_use(counter)
        comparison = _Comparison(frame.f_code, frame.f_lasti, operand)
        is_remainder_of_the_step = counter.kind == "step" and counter.period is not None
        if counter.kind == "batch" or is_remainder_of_the_step:
            self._recurring.add(comparison)

        distance = _distance_to_change(counter, operator, operand)
        if distance == 0 and counter.period is not None:
            # This is the point of change itself, and the next is a whole period away.
            if self.is_steady:
                self._covered.add(comparison)
            distance = counter.period
        elif distance == 0 and counter.kind == "epoch" and operator in _EQUALITY:
            # A test such as `epoch == 0` holds now, and will not in the next epoch.
            distance = 1
        elif counter.kind == "batch" and not self.is_steady and _differs_from_the_next(operator, distance):
            self.early_batches.add(self.point.batch)

        if distance <= 0 or comparison in self._covered:
            return
        if comparison not in self._changes or comparison in self._recurring:
            value = self._current_value(counter.kind) + distance
            self._changes[comparison] = _Change(counter.kind, value, self.point.epoch)

    def _current_value(self, kind: CounterKind) -> int:
        if kind == "epoch":
            return self.point.epoch
        if kind == "step":
            return self._step_at_batch_start
        return self.point.batch


def _distance_to_change(counter: "TrackedCounter", operator: str, operand: float) -> int:
    """Return by how much a counter must rise to reach the value at which a comparison changes, or has changed."""
    if operator in _CHANGE_AFTER_THE_OPERAND:
        changes_at = math.floor(operand) + 1
    else:
        changes_at = math.ceil(operand)
    # `real` is the counter as a plain int, which reports nothing.
    distance = changes_at - counter.real
    if counter.period is not None:
        return distance % counter.period
    return distance


def _differs_from_the_next(operator: str, distance: int) -> bool:
    """Return whether a comparison singles out the current batch, as `index == 0` and `index < 1` do the first."""
    if operator in _EQUALITY:
        return distance == 0
    return distance == 1


def _shapes_the_run(frame: FrameType | None) -> bool:
    """Return whether a frame's use of a counter says something about the run.

    Lightning's loops use the counters too, which says nothing. Its callbacks count, as the user's own code does.
    """
    if frame is None:
        return True
    filename = frame.f_code.co_filename
    if origin_of(filename) is not Origin.FRAMEWORK:
        return True
    return os.path.basename(os.path.dirname(filename)) == "callbacks"


class TrackedCounter(int):
    """An epoch, a step or a batch index that reports its use to a `RunPosition`.

    Adding or subtracting an integer, or taking a remainder, gives another tracked counter. So the comparison in
    `(epoch + 1) % 4 == 0` is reported too. The methods for comparisons and other arithmetic are set below the class.
    Each method finds the user's code exactly one frame above itself.
    """

    run_position: RunPosition
    kind: CounterKind
    period: int | None
    """The divisor, if this counter is a remainder."""
    read_id: object
    """An object that a counter shares with all that are derived from it."""

    def __new__(
        cls, value: int, run_position: RunPosition, kind: CounterKind, period: int | None = None, read_id: object = None
    ) -> "TrackedCounter":
        self = super().__new__(cls, value)
        self.run_position = run_position
        self.kind = kind
        self.period = period
        self.read_id = object() if read_id is None else read_id
        return self

    def _derived(self, result: Any, period: int | None) -> Any:
        """Return an operator's result as a counter like this one. NotImplemented is passed on as it is."""
        if type(result) is not int:
            return result
        return TrackedCounter(result, self.run_position, self.kind, period, self.read_id)

    def __add__(self, other: Any) -> Any:
        return self._derived(int.__add__(self, other), self.period)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self._derived(int.__sub__(self, other), self.period)

    def __mod__(self, other: Any) -> Any:
        if isinstance(other, np.integer):
            other = int(other)
        if type(other) is not int or other < 2:
            return int.__mod__(self, other)
        if self.kind != "epoch" and _shapes_the_run(caller_frame(1)):
            self.run_position.periods.add(other)
        return self._derived(int.__mod__(self, other), period=other)

    def __bool__(self) -> bool:
        self.run_position.note_comparison(self, "__ne__", 0, caller_frame(1))
        return self.real != 0

    def __format__(self, spec: str) -> str:
        # A number that is printed or put into a file's name has no effect on memory.
        self.run_position.note_tracked_use(self)
        return format(self.real, spec)

    def __str__(self) -> str:
        return format(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle is a plain int, and so does not take the RunPosition with it.
        return int, (self.real,)


def _comparison_method(operator: str) -> Callable[[TrackedCounter, Any], Any]:
    """Return int's method for this comparison, made to report a comparison with a plain number."""

    def compare(self: TrackedCounter, other: Any) -> Any:
        if isinstance(other, numbers.Real) and not isinstance(other, TrackedCounter):
            self.run_position.note_comparison(self, operator, float(other), caller_frame(1))
        return getattr(int, operator)(self, other)

    return compare


def _untracked_method(operator: str) -> Callable[..., Any]:
    """Return int's method for this operator, made to report that the epoch or the step was computed with."""

    def compute(self: TrackedCounter, *others: Any) -> Any:
        if self.kind != "batch" and _shapes_the_run(caller_frame(1)):
            self.run_position.may_change_gradually = True
        return getattr(int, operator)(self, *others)

    return compute


for _operator in (*_CHANGE_AT_THE_OPERAND, *_CHANGE_AFTER_THE_OPERAND, *_EQUALITY):
    setattr(TrackedCounter, _operator, _comparison_method(_operator))
for _operator in _UNTRACKED_OPERATORS:
    setattr(TrackedCounter, _operator, _untracked_method(_operator))
