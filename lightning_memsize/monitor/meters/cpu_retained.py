"""The tensor memory that outlives a batch on the CPU, besides the training state."""

from collections import deque

from lightning.pytorch import Trainer

from lightning_memsize.monitor.census import Census
from lightning_memsize.monitor.meters.rss import ProcessMemory
from lightning_memsize.units import KIB

# Less growth per batch than this is ignored, since Lightning's own bookkeeping keeps a few scalars from step to step.
_BOOKKEEPING_BYTES = 4 * KIB
# The number of recorded batches from which the growth per batch is taken.
_GROWTH_HISTORY = 3


class RetainedMemory:
    """Counts what attributes hold between batches, and projects the growth of the memory that a census cannot reach.

    Autograd graphs, globals and closures can hold tensors that no census finds. A recording shows how much a batch has
    left behind in all, and so how much of that is unreachable. Each later training batch is taken to leave as much, as
    long as the number of graphs or the size of the process bears that out.
    """

    def __init__(self, trainer: Trainer, process: ProcessMemory) -> None:
        self.attribute_bytes = 0
        """The memory that the attributes of the modules and callbacks held at the last update."""
        self.unreachable_bytes = 0
        """The projected memory that no census finds, as of the last update."""
        self.unreachable_growths_bytes: deque[int] = deque(maxlen=_GROWTH_HISTORY)
        """The unreachable memory that each of the latest recorded training batches left. The meter appends to it."""
        self.batches_since_update = 0
        """The number of training batches since the last update. The meter counts them."""
        self._trainer = trainer
        self._process = process
        self._last_graph_count = 0
        self._last_rss_bytes = 0

    def update(self, census: Census) -> None:
        """Add the attributes to a census, which may be empty, and bring both figures up to date."""
        if not census.storages:
            # An attribute that only refers to weights, such as a list of parameters, holds nothing of its own.
            for parameter in self._trainer.lightning_module.parameters():
                census.add(parameter)
        graphs_before = census.graph_count
        self.attribute_bytes = sum(holder.size_bytes for holder in census.add_attributes(self._trainer))
        graph_count = census.graph_count - graphs_before
        rss_bytes = self._process.current_bytes()

        self.unreachable_bytes = self._project_unreachable_bytes(graph_count, rss_bytes)
        self.batches_since_update = 0
        self._last_graph_count = graph_count
        self._last_rss_bytes = rss_bytes

    def _project_unreachable_bytes(self, graph_count: int, rss_bytes: int) -> int:
        """Return the unreachable memory now, when the attributes keep `graph_count` autograd graphs."""
        # Growth counts only if several recorded batches have shown it.
        if len(self.unreachable_growths_bytes) < 2:
            return 0
        per_batch_bytes = min(self.unreachable_growths_bytes)
        graphs_were_dropped = graph_count < self._last_graph_count
        if graphs_were_dropped or per_batch_bytes < _BOOKKEEPING_BYTES:
            return 0

        growth_bytes = per_batch_bytes * self.batches_since_update
        if graph_count == self._last_graph_count:
            # No new graphs explain the growth, so only as much is believed as the process has really grown.
            growth_bytes = min(growth_bytes, rss_bytes - self._last_rss_bytes)
        return max(0, self.unreachable_bytes + growth_bytes)
