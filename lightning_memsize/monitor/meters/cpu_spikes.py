"""Finding spikes of tensor memory in a CPU batch that is not recorded, from the process's resident memory (RSS)."""

from collections import deque
from typing import NamedTuple

from lightning_memsize.units import MIB

SMALLEST_SPIKE_BYTES = 4 * MIB
"""The least rise in RSS that is taken for a tensor. The heap's unused memory moves from step to step."""
# A spike must also exceed this share of the batch's usual peak.
_SMALLEST_SPIKE_SHARE = 0.25
_RECENT_BATCHES = 16


def is_spike(peak_bytes: int, usual_peak_bytes: int) -> bool:
    """Return whether a peak of tensor memory is far enough above the usual one for RSS to show it."""
    return peak_bytes > _spike_level_bytes(usual_peak_bytes)


def _spike_level_bytes(usual_peak_bytes: int) -> float:
    return usual_peak_bytes + max(SMALLEST_SPIKE_BYTES, _SMALLEST_SPIKE_SHARE * usual_peak_bytes)


class _RecentBatch(NamedTuple):
    start_rss_bytes: int
    non_tensor_bytes: int


class SpikeDetector:
    """Tells a spike of tensor memory from the usual movement of RSS, by comparing with recent batches of the same kind.

    RSS gives two figures for a phase's tensor memory. One is its level, less what was not tensors in recent batches.
    That misses a spike after the process has shrunk. The other is its rise since the batch began, on top of the tensors
    at that time. That misses a spike which fills unused memory in the heap. Either can show a spike, and the higher of
    the two is then taken for the peak.
    """

    def __init__(self) -> None:
        self._recent: dict[str, deque[_RecentBatch]] = {}
        self._explained_bytes: dict[str, int] = {}
        """For each kind of batch, the highest figure that an unsettled heap could give with no spike at all."""

    def expect_unsettled_heap(self, kind: str, highest_figure_bytes: int) -> None:
        """Take no figure up to this one for a spike. After a lasting rise, the heap goes on growing for a long time."""
        self._explained_bytes[kind] = highest_figure_bytes

    def has_seen(self, kind: str) -> bool:
        """Return whether a batch of this kind has been added."""
        return kind in self._recent

    def add_batch(self, kind: str, start_rss_bytes: int, non_tensor_bytes: int) -> None:
        """Remember a batch that has ended. `non_tensor_bytes` is its highest RSS less the peak of its tensors."""
        if kind not in self._recent:
            self._recent[kind] = deque(maxlen=_RECENT_BATCHES)
        self._recent[kind].append(_RecentBatch(start_rss_bytes, non_tensor_bytes))

    def find_spikes(
        self,
        kind: str,
        high_rss_by_phase: dict[str, int | None],
        *,
        start_rss_bytes: int,
        start_bytes: int,
        usual_peak_bytes: int,
    ) -> dict[str, int]:
        """Return the peak of tensor memory for each phase of a batch in which there was a spike.

        Args:
            kind: The kind of the batch, of which at least one must have been added.
            high_rss_by_phase: The highest RSS in each phase, or None for one that did not raise the batch's highest.
            start_rss_bytes: The RSS when the batch began.
            start_bytes: The tensor memory when the batch began.
            usual_peak_bytes: The batch's peak of tensor memory if it had no spike.
        """
        starts_rss_bytes, non_tensor_sizes_bytes = zip(*self._recent[kind], strict=True)
        # What is not tensors: libraries, the heap's unused memory, and whatever arrived between two batches.
        arrived_bytes = max(0, start_rss_bytes - max(starts_rss_bytes))
        non_tensor_bytes = max(non_tensor_sizes_bytes) + arrived_bytes
        level_limit_bytes = _spike_level_bytes(usual_peak_bytes)
        rise_limit_bytes = level_limit_bytes + 2 * usual_peak_bytes

        spikes = {}
        for phase, high_bytes in high_rss_by_phase.items():
            if high_bytes is None:
                continue
            by_level_bytes = high_bytes - non_tensor_bytes
            by_rise_bytes = start_bytes + high_bytes - start_rss_bytes
            figure_bytes = max(by_level_bytes, by_rise_bytes)
            stands_out = by_level_bytes > level_limit_bytes or by_rise_bytes > rise_limit_bytes
            if stands_out and figure_bytes > self._explained_bytes.get(kind, 0):
                spikes[phase] = figure_bytes
        return spikes
