"""From a Job to a Trace: the user's step runs on hollow tensors in a sealed process. `rehearse.py` is the way in."""
