"""The buffers that a sharding engine holds while its rewrite of a trace goes on."""

from collections.abc import Hashable

from lightning_memsize.records.trace import Alloc, Block, Event, Free


class Holder:
    """Writes `events`, and keeps blocks by their role and their owner."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._held: dict[tuple[str, Hashable], list[Block]] = {}

    def adopt(self, role: str, block: Block, owner: Hashable = None) -> None:
        """Hold a block that has been allocated already."""
        self._held.setdefault((role, owner), []).append(block)

    def place(self, role: str, block: Block, owner: Hashable = None) -> None:
        if block.size_bytes:
            self.adopt(role, block, owner)
            self.events.append(Alloc(block))

    def holds(self, role: str, owner: Hashable = None) -> bool:
        return (role, owner) in self._held

    def give_up(self, role: str, owner: Hashable = None) -> list[Block]:
        return self._held.pop((role, owner), [])

    def release(self, role: str, owner: Hashable = None) -> None:
        self.events.extend(map(Free, self.give_up(role, owner)))
