"""Where in the run a rehearsal pretends to be, and which later points of it the user's code asks about.

Epochs, steps and batch indices are handed out as integers that notice what they are compared with. So the few points at
which a run changes are found without going through it.
"""

import inspect
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Literal, NamedTuple

from lightning_memsize._compat.origins import Origin, origin_of

CounterKind = Literal["epoch", "step", "batch"]
_STRICT = ("__le__", "__gt__")
_EQUALITY = ("__eq__", "__ne__")


class Point(NamedTuple):
    epoch: int
    batch: int = 0


def _counts(frame: FrameType | None) -> bool:
    """Lightning's loops use these numbers too, which says nothing of the run. Its callbacks do."""
    name = frame.f_code.co_filename if frame else ""
    return origin_of(name) is not Origin.FRAMEWORK or os.path.basename(os.path.dirname(name)) == "callbacks"


def _caller(depth: int) -> FrameType | None:
    frame = inspect.currentframe()
    for _ in range(depth + 1):
        frame = frame and frame.f_back
    return frame


class RunPosition:
    def __init__(self, first: Point, first_step: int, batches: int, epochs: int, steps: int) -> None:
        """An epoch has this many `batches`. `epochs` and `steps` are the Trainer's limits, the second 0 for none."""
        self.first, self.batches = first, batches
        self.point = first
        self.steps_per_batch = 1.0
        self.periods: set[int] = set()
        """The numbers of batches or steps after which something recurs."""
        self.drifts = False
        """Something is computed from the epoch or the step, and so may be different at each."""
        self.is_steady = False
        """The gradients and the optimizer's state are there, so what happens now need not be seen again."""
        self.early: set[int] = set()
        """Batches that were singled out before that, and will be again in the next epoch."""
        self._first_step, self._limits = first_step, (epochs, steps)
        self._offset = self._step_of_batch = first_step
        self._marks: dict[Any, tuple[CounterKind, int, int]] = {}
        self._recurring: set[Any] = set()
        self._met: set[Any] = set()
        self._seen_before: set[Any] = set()
        self._unexplained: set[object] = set()

    @property
    def _steps_per_epoch(self) -> int:
        return max(math.ceil(self.batches * self.steps_per_batch), 1)

    @property
    def last(self) -> Point:
        epochs, steps = self._limits
        by_epochs = Point(max(epochs - 1, self.first.epoch), self.batches - 1)
        if not (steps and self.steps_per_batch):
            return by_epochs
        epoch, batch = self._point_of(steps - 1)
        return min(by_epochs, Point(epoch, min(batch + max(round(1 / self.steps_per_batch), 1), self.batches) - 1))

    @property
    def follows_every_epoch(self) -> bool:
        """An epoch's number went where it cannot be followed, as into an index."""
        return self.drifts or bool(self._unexplained)

    def step_at(self, point: Point) -> int:
        whole = (point.epoch - self.first.epoch) * self._steps_per_epoch
        return self._first_step + whole + math.ceil(point.batch * self.steps_per_batch)

    def batches_to(self, point: Point) -> int:
        return (point.epoch - self.first.epoch) * self.batches + point.batch

    @contextmanager
    def unheeded(self) -> Iterator[None]:
        """What is compared meanwhile, in batches that are not kept, stays to be seen."""
        before = dict(self._marks), set(self._met)
        yield
        self._marks, self._met = before

    def _point_of(self, step: int) -> Point:
        epochs, rest = divmod(max(step - self._first_step, 0), self._steps_per_epoch)
        return Point(self.first.epoch + epochs, int(rest / (self.steps_per_batch or 1)))

    def move(self, point: Point, steps_done: int) -> None:
        """`steps_done` is the rehearsal's own count, here and below."""
        self.point, self._step_of_batch = point, self.step_at(point)
        self._offset = self._step_of_batch - steps_done

    def start_epoch(self) -> None:
        """Look again for what recurs, since it now comes on top of this epoch's state."""
        self._seen_before |= self._recurring
        self._marks = {site: mark for site, mark in self._marks.items() if site not in self._recurring}
        self._met -= self._recurring

    def start_batch(self, index: int, steps_done: int) -> int:
        self.point, self._step_of_batch = self.point._replace(batch=index), self._offset + steps_done
        return TrackedCounter(index, self, "batch")

    def step(self, steps_done: int) -> int:
        return TrackedCounter(self._offset + steps_done, self, "step")

    def is_last_batch(self) -> bool:
        self.compared(TrackedCounter(self.point.batch, self, "batch"), "__ge__", self.batches - 1, _caller(2))
        return self.point.batch >= self.batches - 1

    def epoch(self) -> int:
        reading, frame = TrackedCounter(self.point.epoch, self, "epoch"), _caller(1)
        while frame is not None and frame.f_code.co_name == "current_epoch":
            frame = frame.f_back
        if _counts(frame):
            self._unexplained.add(reading.origin)
        return reading

    def next_after(self, done: Point) -> Point | None:
        """The first point within the run at which a comparison will come out differently."""
        points = {
            site: self._point_of(at) if unit == "step" else Point(at) if unit == "epoch" else Point(epoch, at)
            for site, (unit, epoch, at) in self._marks.items()
            if site not in self._met
        }
        wanted = (each for site, each in points.items() if site not in self._seen_before or each.epoch == done.epoch)
        return min((each for each in wanted if done < each <= self.last and each.batch < self.batches), default=None)

    def explained(self, reading: "TrackedCounter") -> None:
        self._unexplained.discard(reading.origin)

    def compared(self, reading: "TrackedCounter", name: str, other: float, frame: FrameType | None) -> None:
        if frame is None or not (_counts(frame) and math.isfinite(other)):
            return
        self.explained(reading)
        site = frame.f_code, frame.f_lasti, other
        ahead = (math.floor(other) + 1 if name in _STRICT else math.ceil(other)) - reading.real
        ahead = ahead % reading.period if reading.period else ahead
        if reading.unit == "batch" or (reading.period and reading.unit == "step"):
            self._recurring.add(site)
        if not ahead and reading.period:
            if self.is_steady:
                self._met.add(site)
            ahead = reading.period
        elif not ahead and name in _EQUALITY and reading.unit == "epoch":
            ahead = 1
        elif not self.is_steady and reading.unit == "batch" and ahead == (name not in _EQUALITY):
            self.early.add(self.point.batch)
        if ahead > 0 and site not in self._met:
            now = {"epoch": self.point.epoch, "step": self._step_of_batch, "batch": self.point.batch}[reading.unit]
            if site not in self._marks or site in self._recurring:
                self._marks[site] = reading.unit, self.point.epoch, now + ahead


class TrackedCounter(int):
    """A number from the calendar. It stays one through sums and remainders."""

    run_position: RunPosition
    unit: CounterKind
    period: int
    origin: object

    def __new__(
        cls, value: int, run_position: RunPosition, unit: CounterKind, period: int = 0, origin: object = None
    ) -> "TrackedCounter":
        self = super().__new__(cls, value)
        self.run_position, self.unit, self.period, self.origin = run_position, unit, period, origin or object()
        return self

    def _derived(self, value: Any, period: int = 0) -> Any:
        is_whole = type(value) is int
        return (
            TrackedCounter(value, self.run_position, self.unit, period or self.period, self.origin)
            if is_whole
            else value
        )

    def __add__(self, other: Any) -> Any:
        return self._derived(int.__add__(self, other))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self._derived(int.__sub__(self, other))

    def __mod__(self, other: Any) -> Any:
        if type(other) is not int or other < 2:
            return int.__mod__(self, other)
        if self.unit != "epoch" and _counts(_caller(1)):
            self.run_position.periods.add(other)
        return self._derived(int.__mod__(self, other), other)

    def __bool__(self) -> bool:
        self.run_position.compared(self, "__ne__", 0, _caller(1))
        return self.real != 0

    def __format__(self, spec: str) -> str:
        self.run_position.explained(self)
        return format(self.real, spec)

    def __str__(self) -> str:
        return format(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self.real,)


def _comparing(name: str) -> Callable[[TrackedCounter, Any], Any]:
    def compare(self: TrackedCounter, other: Any) -> Any:
        if type(other) in (int, float):
            self.run_position.compared(self, name, other, _caller(1))
        return getattr(int, name)(self, other)

    return compare


def _computing(name: str) -> Callable[..., Any]:
    def compute(self: TrackedCounter, *others: Any) -> Any:
        self.run_position.drifts |= self.unit in ("epoch", "step") and _counts(_caller(1))
        return getattr(int, name)(self, *others)

    return compute


for _name in ("__lt__", "__ge__", *_STRICT, *_EQUALITY):
    setattr(TrackedCounter, _name, _comparing(_name))
for _name in ("mul", "rmul", "truediv", "rtruediv", "floordiv", "rsub", "pow", "rpow", "float", "hash"):
    setattr(TrackedCounter, f"__{_name}__", _computing(f"__{_name}__"))
