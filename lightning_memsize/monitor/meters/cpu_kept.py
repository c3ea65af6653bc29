"""What outlives a batch on the CPU, besides the training state."""

from collections import deque

from lightning.pytorch import Trainer

from lightning_memsize.monitor.census import Census
from lightning_memsize.monitor.meters.rss import ProcessMemory
from lightning_memsize.units import KIB

# Lightning's own bookkeeping keeps a few scalars from each step to the next.
_BOOKKEEPING_BYTES = 4 * KIB


class Kept:
    def __init__(self, trainer: Trainer, process: ProcessMemory) -> None:
        self.attribute_bytes = 0
        self.unreachable_bytes = 0
        """Held by autograd graphs, globals or closures. It is projected from what recorded batches left behind."""
        self.unreachable_per_batch: deque[int] = deque(maxlen=3)
        self.batches = 0
        self._trainer = trainer
        self._process = process
        self._graphs = 0
        self._rss_bytes = 0

    def count(self, census: Census) -> None:
        if not census.storages:
            # An attribute that only names weights, such as a list of parameters, holds nothing of its own.
            for parameter in self._trainer.lightning_module.parameters():
                census.add(parameter)
        graphs = census.graphs
        self.attribute_bytes = sum(holder.size_bytes for holder in census.add_attributes(self._trainer))
        graphs = census.graphs - graphs
        rss_bytes = self._process.current_bytes()
        rate_bytes = min(self.unreachable_per_batch) if len(self.unreachable_per_batch) > 1 else 0
        if graphs < self._graphs or rate_bytes < _BOOKKEEPING_BYTES:
            self.unreachable_bytes = 0
        elif graphs > self._graphs:
            self.unreachable_bytes += rate_bytes * self.batches
        else:
            # With no growing set of graphs to vouch for it, believe only as much as the process really grew.
            grown_bytes = min(rate_bytes * self.batches, rss_bytes - self._rss_bytes)
            self.unreachable_bytes = max(0, self.unreachable_bytes + grown_bytes)
        self.batches, self._graphs, self._rss_bytes = 0, graphs, rss_bytes
