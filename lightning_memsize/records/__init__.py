"""This package defines the data that passes between the parts of lightning_memsize. None of it imports torch.

A `Job` (`job.py`) is what is to be estimated. It holds a `Target` device, a `Parallelism`, the recipes of its batches,
edits of the module, and the makings of a `RunSchedule`. A rehearsal turns it into a `Trace`, whose analysis gives the
`Figures` of an estimate. `notes.py` has what is said about those. `choice.py`, `additivity.py` and `step_plan.py` have
what the live run needs to resize its batches or cut them into micro-batches.
"""
