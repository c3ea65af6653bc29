"""This package answers the questions that take several rehearsals: which batch size fits, and what would save memory.

- `batch_size.py` has the search for the largest size that fits, and `limits.py` runs it along other axes too.
- `structure.py` reads the module, `changes.py` lists what might save memory in it, and `fixes.py` tries those changes.
- `assessment.py` adds that advice, and the notes that take further estimates, to an estimate.
- `probe.py` follows samples through the step, and `additivity.py` concludes whether micro-batches add up.
- `step_plans.py` hands what a search has learnt to the live run.
"""
