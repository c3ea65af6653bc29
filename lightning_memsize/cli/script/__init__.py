"""Running a whole script without training it, up to the point where there is something to plan.

`sealed.py` starts a sealed process, in which `interception.py` directs the rest. The script ends in one of three ways:

1. It calls a Lightning Trainer. The Trainer has been given fake hardware (`hardware.py`, `fake_hardware.py`), and is
   stopped after the `setup()` hooks. `trainer_calls.py` and `look_ahead.py` decide which call that is.
2. It comes to a training loop of its own, with or without Fabric (`fabric.py`). `own_loop/` rehearses that.
3. It ends or fails before either. `execution.py` runs it and notes how it has ended, and `no_plan.py` words the error.

In the first two cases `workloads.py` describes the run, the estimates are made on the spot, and the process exits.

What the script does until then is its set-up. `run.py` keeps the set-up from training anything, with a fake GPU
(`set_up_mode.py`), fake ranks (`ranks.py`), guards on loading and saving (`stored_weights.py`), and a guard in the
Python processes that it starts (`environment.py`, `children/`).
"""
