"""Choosing the blocks to checkpoint, from one rehearsal that has none.

`candidates.py` works out what checkpointing each block would do to the memory over time, and what it would cost.
`selection.py` adds those effects up, and looks for the cheapest set that stays below a limit.
"""
