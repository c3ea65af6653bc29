"""Lightning's loops, cut down to the few batches of a run that can hold its peak.

`set_up.py` makes the module hollow and attaches it to the Trainer of `fake_trainer.py`. From there, each level calls
the next:

1. `EpochPlanner` chooses the epochs to rehearse, and writes the worst of them into the trace.
2. `EpochRunner` chooses the training batches of one epoch, and `InferenceRunner` those of validation or another stage.
3. `StepRunner` runs a batch as Lightning would, and `HookRunner` the hooks around it.

Two observers tell the first two levels what is worth running. `RunPosition` learns at which epochs and steps the
user's code behaves differently, and `GrowthTracker` learns what each batch leaves behind.

All levels write to the ledger's one list of events, and refer to parts of it by position. `rehearsed_epochs.py` joins
those parts into the trace of a run that could really happen.

A tensor's Free event is written when its last reference goes. So a local variable in this folder that holds a batch, an
output or one of the user's containers for longer than Lightning does raises the estimate.
"""
