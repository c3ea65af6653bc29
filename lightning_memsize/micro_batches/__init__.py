"""Running each batch of a live Trainer in the micro-batches that it needs, and again after it runs out of memory.

    Runner          puts all of this into a Trainer's loops.
    LoopState       lasts from one batch of a loop to the next.
    Chooser         decides where to cut a batch, by a PeakModel and the limits in `limit.py`.
    BatchRun        runs one batch of an evaluation, and TrainingRun one of training.
    Snapshot        undoes a forward pass that has failed, and `gradients.py` completes a backward pass that has.
    HeldLogs        turns the micro-batches' calls of `self.log` into those of the whole batch.
    LiveSavings     checkpoints blocks under "auto", and more of them where cutting would change the results.
    RankGroup       keeps several processes in agreement.

A "load" is the predicted peak of a micro-batch, beyond the memory that the run holds anyway.
"""
