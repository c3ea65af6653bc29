"""The bookkeeping that the rewrites for FSDP and DeepSpeed share."""

from collections.abc import Hashable

from lightning_memsize.records.trace import Alloc, Block, Event, Free


class TraceRewriter:
    """Writes the `events` of one rank, and keeps the blocks that the strategy holds until it releases them.

    Blocks are held under a label, such as "gathered weights", and an owner, such as a parameter or an FSDP unit.
    Several may be held under the same pair, and are then released together. Releasing anything else does nothing.
    """

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._held: dict[tuple[str, Hashable], list[Block]] = {}

    def hold_block(self, label: str, block: Block, owner: Hashable = None) -> None:
        """Allocate a block and hold it, unless it is empty."""
        if block.size_bytes:
            self.adopt(label, block, owner)
            self.events.append(Alloc(block))

    def holds(self, label: str, owner: Hashable = None) -> bool:
        """Return whether any block is held under this label and owner."""
        return (label, owner) in self._held

    def release(self, label: str, owner: Hashable = None) -> None:
        """Free the blocks that are held under this label and owner."""
        self.events.extend(map(Free, self.disown(label, owner)))

    def adopt(self, label: str, block: Block, owner: Hashable = None) -> None:
        """Hold a block that has been allocated already."""
        self._held.setdefault((label, owner), []).append(block)

    def disown(self, label: str, owner: Hashable = None) -> list[Block]:
        """Stop holding the blocks of this label and owner, and return them without freeing them."""
        return self._held.pop((label, owner), [])
