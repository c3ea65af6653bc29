"""Extrapolating what each batch leaves behind to the length of a loop, and to all epochs if nothing clears it."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from lightning_memsize.calibration import EPOCHS_BEFORE_AN_EARLY_STOP
from lightning_memsize.memory.trace_reading import lasting_blocks
from lightning_memsize.records.notes import Growth
from lightning_memsize.records.trace import Block, Free
from lightning_memsize.rehearsal.growth import (
    PRIME_LENGTH,
    BatchGain,
    BlockKind,
    StandIns,
    is_worth_counting,
    kind_of,
    stand_in_for,
)
from lightning_memsize.rehearsal.loops.containers import GrowingContainer, keep_net_effect
from lightning_memsize.rehearsal.loops.step_runner import StepRunner
from lightning_memsize.units import MIB

# The most NumPy data that the hooks at the end of a loop are given. Joining those arrays takes real memory.
_MOST_NUMPY_BYTES = 16 * MIB
# The search for the batch at which growth stops ends when its two bounds are within this ratio.
_LIMIT_RESOLUTION = 1.05
# Growth goes on as long as a batch adds more than this share of what the measured batch did.
_STILL_GROWING_SHARE = 0.5
# What stops growing after fewer batches than this was only being set up.
_FEWEST_GROWING_BATCHES = 3


@dataclass
class _LeftBehind:
    """What one batch left behind."""

    gain: BatchGain = field(default_factory=BatchGain)
    """The blocks on the device, whatever holds them."""
    containers: list[GrowingContainer] = field(default_factory=list)
    """The containers that became longer. There may be none for a gain, as when a global list holds the blocks."""

    @property
    def device_bytes(self) -> int:
        return max(self.gain.size_bytes, 0)

    @property
    def host_bytes(self) -> int:
        return sum(container.host_bytes for container in self.containers)


class GrowthTracker:
    """Measures what one batch of a loop leaves behind, and makes the rehearsal look as if all its batches had run.

    Training has one tracker and inference another, for the whole rehearsal. For each pass over its loader, the loop
    calls `start`, runs a batch inside `measuring`, calls `extrapolate`, runs its last batches, and calls `finish`.
    Extrapolating has two halves. The user's lists get their real length, by repeating one batch's items. And the
    events get stand-ins, which are blocks that no tensor has, for the memory of the batches that were not run. Before
    the hooks at the loop's end, `finish` cuts long lists to PRIME_LENGTH batches, and what the hooks make of them is
    enlarged afterwards. Lists with much NumPy data are cut to one batch, and nothing is enlarged for them.

    For example, take 40 validation batches that each append a tensor of 512 KiB to `self.outputs`:

    1. `measuring` finds that the list is one item longer, and that one more block of 512 KiB is alive.
    2. `extrapolate` fills the list to 39 items and runs a trial batch. The list still grows, so it has no limit, as a
       `deque(maxlen=20)` would.
    3. `extrapolate` leaves the list with 39 references to one real tensor, and allocates a stand-in for 38 more. The
       loop runs its last batch on top of those.
    4. `torch.cat(self.outputs)` in `on_validation_epoch_end` makes a tensor of the real size. When the hook clears the
       list, the real tensor dies, and the stand-in is freed with it.

    If nothing clears the list, the next `start` finds it still filled. That pass then counts the batches of all passes
    so far, and reports a leak.
    """

    def __init__(self, phase: str, steps: StepRunner, stand_ins: StandIns) -> None:
        self.growth: Growth | None = None
        """The note on this pass's growth, if that is large enough to count."""
        self.left_by_skipped_epochs: list[Block] = []
        """Stand-ins for what passes that were not rehearsed have left, and so is there from this epoch's start."""
        self.list_scale = 1.0
        """How many times longer the lists would really be than `finish` has left them."""
        self.started_uncleared = False
        """Whether what an earlier pass left was still there when this pass started."""
        self._phase = phase
        self._steps = steps
        self._events = steps.context.ledger.events
        self._stand_ins = stand_ins
        self._first_epoch = 0
        """The epoch of the latest pass that started with nothing left over."""
        self._start_lengths: dict[str, int] = {}
        """The length of each container before it began to grow, by name."""
        self._end_lengths: dict[str, int] = {}
        """The length of each growing container when the latest pass finished, by name."""
        self._per_batch = _LeftBehind()
        self._batch_bytes = 0
        """The size of `_per_batch`, which is still known after `finish`. It is 0 once growth has reached a limit."""
        self._real_blocks: list[Block] = []
        """Blocks that the batches left. Stand-ins last as long as these, which so tell if the growth was cleared."""
        self._has_reached_its_limit = False
        self._extrapolated_batches = 0
        """The number of batches that the latest `extrapolate` counted."""

    # What has been learnt.

    def matters(self, batches: float) -> bool:
        """Return whether so many batches like the measured one leave enough behind to be counted."""
        return is_worth_counting(self._batch_bytes * batches, self._events)

    def is_uncleared(self) -> bool:
        """Return whether what the latest pass left behind is still there."""
        if self._end_lengths:
            lengths = self._container_lengths()
            return any(0 < end_length <= lengths.get(name, 0) for name, end_length in self._end_lengths.items())
        if self._real_blocks:
            return not set(self._real_blocks).isdisjoint(lasting_blocks(self._events))
        return False

    def epochs_counted(self, epoch: int) -> int:
        """Return the number of epochs, up to and with this one, whose growth is counted as having added up."""
        epochs = epoch - self._first_epoch + 1
        loop = self._steps.job.loop
        if loop is not None and loop.may_stop_early:
            return min(epochs, EPOCHS_BEFORE_AN_EARLY_STOP)
        return epochs

    def note_for(self, epoch: int) -> Growth | None:
        """Return the note on this epoch's growth. For a leak, it says how many more batches the run may add."""
        growth = self.growth
        if growth is None or not growth.is_leak:
            return growth
        counted_epochs = self.epochs_counted(epoch)
        all_epochs = self._steps.run_position.last.epoch - self._first_epoch + 1
        return replace(growth, uncounted=growth.batches * (all_epochs - counted_epochs) // counted_epochs)

    def stand_ins_for(self, batches: int) -> list[Block]:
        """Return stand-ins, not yet allocated, for what so many batches leave on the device."""
        if self.growth is None or not self._real_blocks:
            return []
        return [stand_in_for(self._real_blocks[0], self.growth.device_bytes, batches)]

    def _container_lengths(self) -> dict[str, int]:
        """Return only the lengths by name. A ContainerRef could keep alive a container that the step replaces."""
        return {name: ref.length for name, ref in self._steps.containers().items()}

    # Starting a pass and measuring a batch.

    def start(self, epoch: int) -> None:
        """Begin a pass over the loader. Call this before the pass's first batch."""
        self.started_uncleared = self.is_uncleared()
        self.left_by_skipped_epochs = []
        self.list_scale = 1.0
        if self.started_uncleared:
            self._start_lengths = self._container_lengths() | self._start_lengths
        else:
            self._start_lengths = self._container_lengths()
            self._first_epoch = epoch
            self._has_reached_its_limit = False
        # A queue that is still full stays as it was counted.
        if not self._has_reached_its_limit:
            self.growth = None

    def prepare_second_pass(self) -> None:
        """Have the next pass count earlier passes as if none had been extrapolated.

        Call this before a second pass in one epoch. The first pass's stand-ins were allocated after that epoch's
        training, where a real run trains on top of them.
        """
        self._extrapolated_batches = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Take what the code inside leaves behind as the growth of one batch."""
        self._forget_measurement()
        if self._has_reached_its_limit:
            yield
            return
        lengths_before = self._container_lengths()
        since = len(self._events)
        yield
        if self._gain_since(since).size_bytes > 0:
            # What only a reference cycle holds is no growth.
            gc.collect()
            self._per_batch.gain = self._gain_since(since)
        for name, ref in self._steps.containers().items():
            new_items = ref.length - lengths_before.get(name, 0)
            if new_items > 0:
                container = GrowingContainer(ref, new_items, self._start_lengths.get(name, 0))
                if container.size_bytes > 0:
                    self._per_batch.containers.append(container)
        self._batch_bytes = self._per_batch.device_bytes + self._per_batch.host_bytes

    def _forget_measurement(self) -> None:
        self._per_batch = _LeftBehind()
        self._batch_bytes = 0

    def _gain_since(self, position: int) -> BatchGain:
        on_a_gpu = self._steps.context.target.gpu is not None
        return BatchGain.of(self._events[position:], on_a_gpu=on_a_gpu)

    # Extrapolating.

    def extrapolate(
        self,
        loop_length: int,
        passes: float,
        batches_to_come: int,
        run_batch: Callable[[int], object],
        periods: Iterable[int] = (),
    ) -> bool:
        """Bring the loop to `batches_to_come` batches before its end, and return True, if its growth matters.

        The loop has `loop_length` batches. `passes` is how often it has run by the end of this pass, which counts only
        if nothing has cleared what it left. `run_batch` runs the batch with an index, as a trial of which only the net
        effect is kept. `periods` are the numbers of batches after which the code might empty its containers.
        """
        batches = loop_length
        if self.started_uncleared:
            batches = round(loop_length * passes)
        since = len(self._events)
        if batches <= batches_to_come or not self.matters(batches):
            return False

        def run_after(batches_done: int) -> None:
            run_batch(min(batches_done, loop_length - 1))

        growing_batches = self._find_limit(batches, run_after, periods)
        for container in self._per_batch.containers:
            container.fill(max(growing_batches - batches_to_come, 1))
        keep_net_effect(self._events, since)
        if growing_batches < min(batches, _FEWEST_GROWING_BATCHES):
            self._forget_measurement()
            return False

        self._replace_stand_ins(growing_batches, batches_to_come, loop_length)
        self._has_reached_its_limit = growing_batches < batches
        if self._has_reached_its_limit:
            self._batch_bytes = 0
        is_leak = not self._has_reached_its_limit and batches >= 2 * loop_length
        self.growth = replace(self._growth_over(growing_batches), is_leak=is_leak)
        return True

    def note_unknown_length(self, most_batches: int) -> None:
        """Note the growth without counting it. Call this in place of `extrapolate` for a loop of unknown length."""
        if self.matters(most_batches):
            self.growth = replace(self._growth_over(0), uncounted=most_batches)

    def _growth_over(self, batches: int) -> Growth:
        per_batch = self._per_batch
        if per_batch.containers:
            largest = max(per_batch.containers, key=lambda container: container.size_bytes)
            holder = largest.ref.name
            uncounted = 0
        else:
            # The end of the epoch may well join what a global holds, and is not rehearsed on all of that.
            holder = ""
            uncounted = batches
        line = per_batch.gain.line
        return Growth(self._phase, holder, line, per_batch.device_bytes, per_batch.host_bytes, batches, uncounted)

    def _find_limit(self, batches: int, run_after: Callable[[int], None], periods: Iterable[int]) -> int:
        """Return after how many batches the growth stops, or `batches` if it goes on for that long.

        A buffer that is flushed shrinks at the end of a period. A queue stops growing at some length, which is found by
        bisection on a logarithmic scale.
        """

        def still_grows_after(batches_done: int) -> bool:
            return self._trial_gain(batches_done, run_after) > _STILL_GROWING_SHARE

        for period in sorted(period for period in periods if period < batches):
            # Code may flush at `index % period == period - 1`, or at `index % period == 0`.
            gain_at_the_end = self._trial_gain(period - 1, run_after)
            gain_at_the_start = self._trial_gain(period, run_after)
            if gain_at_the_end < 0 or gain_at_the_start < 0:
                return period

        low = 2
        high = batches - 1
        if high <= low or still_grows_after(high):
            return batches
        if not still_grows_after(low):
            return low
        while high > max(low * _LIMIT_RESOLUTION, low + 1):
            middle = max(math.isqrt(low * high), low + 1)
            if still_grows_after(middle):
                low = middle
            else:
                high = middle
        return high

    def _trial_gain(self, batches_done: int, run_after: Callable[[int], None]) -> float:
        """Run the batch that follows so many others, and return its gain as a share of the measured batch's."""
        containers = self._per_batch.containers
        for container in containers:
            container.fill(batches_done)
        lengths_before = [container.ref.length for container in containers]
        since = len(self._events)
        run_after(batches_done)
        if not containers:
            gc.collect()
            return self._gain_since(since).size_bytes / self._per_batch.device_bytes
        gained_bytes = 0.0
        for container, length_before in zip(containers, lengths_before, strict=True):
            gained_batches = (container.ref.length - length_before) / container.items_per_batch
            gained_bytes += gained_batches * container.size_bytes
        return gained_bytes / sum(container.size_bytes for container in containers)

    def _replace_stand_ins(self, batches: int, batches_to_come: int, loop_length: int) -> None:
        """Free the stand-ins of an earlier pass, and allocate those that bring the growth up to `batches`."""
        alive = lasting_blocks(self._events)
        alive_by_kind: dict[BlockKind, list[Block]] = {}
        for block in alive:
            alive_by_kind.setdefault(kind_of(block), []).append(block)
        for real_block in self._real_blocks:
            if real_block in alive:
                self._events.extend(self._stand_ins.release(real_block))
        self._real_blocks = []

        skipped_batches = 0
        if self.started_uncleared:
            skipped_batches = max(batches - loop_length - self._extrapolated_batches, 0)
        for share in self._per_batch.gain.shares():
            same_kind = alive_by_kind.get(share.kind)
            if not same_kind or self._is_a_filled_tensor(share.kind):
                continue
            real_block = same_kind[-1]
            self._real_blocks.append(real_block)
            # The skipped epochs' part is allocated when the trace is joined, at the start of this epoch. From here on,
            # the new stand-in includes it.
            from_skipped_epochs = stand_in_for(real_block, share.unit_bytes, share.blocks * skipped_batches)
            self.left_by_skipped_epochs.append(from_skipped_epochs)
            self._events.append(Free(from_skipped_epochs))
            missing_blocks = share.blocks * (batches - batches_to_come) - len(same_kind)
            self._events.append(self._stand_ins.add(real_block, share.unit_bytes, missing_blocks))
        self._extrapolated_batches = batches

    def _is_a_filled_tensor(self, kind: BlockKind) -> bool:
        """Return whether blocks of this kind are taken for a tensor that each batch replaces by a longer one.

        Filling has given such a tensor its real size, so it needs no stand-in.
        """
        containers = self._per_batch.containers
        return any(container.is_tensor and container.size_bytes < kind.size_bytes for container in containers)

    # Ending a pass.

    def finish(self) -> None:
        """End a pass. Call this after its last batch, and before the hooks that may join or clear the containers."""
        counted_batches = 0 if self.growth is None else self.growth.batches
        self._shorten_lists(counted_batches)
        # Growth that is too small for one epoch is remembered too, since it may never be cleared.
        self._end_lengths = {container.ref.name: container.ref.length for container in self._per_batch.containers}
        if counted_batches == 0:
            self._real_blocks = self._blocks_like_the_gain()
        # This lets go of the measured batch's tensors, so that a hook which clears the lists frees them.
        self._per_batch = _LeftBehind()

    def _shorten_lists(self, batches: int) -> None:
        """Cut lists that hold so many batches down to what the loop's end hooks can afford to go through."""
        lists = [container for container in self._per_batch.containers if not container.is_tensor]
        if not lists:
            return
        numpy_bytes = sum(container.numpy_bytes for container in lists) * min(batches, PRIME_LENGTH)
        if numpy_bytes > _MOST_NUMPY_BYTES:
            kept_batches = 1
            self.list_scale = 1.0
        elif batches > PRIME_LENGTH:
            kept_batches = PRIME_LENGTH
            self.list_scale = batches / PRIME_LENGTH
        else:
            return
        for container in lists:
            container.fill(kept_batches)

    def _blocks_like_the_gain(self) -> list[Block]:
        """Return the living blocks of the kinds that the measured batch left more of."""
        counts = self._per_batch.gain.counts
        if not counts:
            return []
        return [block for block in lasting_blocks(self._events) if counts[kind_of(block)] > 0]

    def assume_cleared(self) -> None:
        """Clear the lists that grew, as a hook that could not be rehearsed presumably would have."""
        if self._end_lengths:
            for name, ref in self._steps.containers().items():
                if name in self._end_lengths:
                    ref.clear()
        self._end_lengths = {}
        self._real_blocks = []
