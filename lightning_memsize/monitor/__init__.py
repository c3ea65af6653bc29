"""Measuring the live run, logging its peaks, and warning of what they show.

The callback passes Lightning's hooks to a `Monitor` (`run`). From there a measurement goes through these modules:

1. `phases` works out from the hooks which phase has just ended, and has the device's meter (`meters/`) read its peak.
2. `peaks` keeps the highest peak of each phase.
3. At each log step, the peaks since the last one become a `Window` (`window`). `usage` adds reserved and free memory,
   rank zero merges the other ranks' windows into its own, and `logs` writes the result to the Trainer's loggers.
4. `diagnosis/` warns of leaks, leftover memory and wrong predictions, and explains out-of-memory errors.

`guard` keeps a failure in any of these from ending the run. `peak_logger` measures a loop that has no Trainer.
"""
