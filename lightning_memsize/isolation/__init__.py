"""This package runs the user's code in a sealed process: a child that the system keeps from changing anything.

Start with `sealed.py`, which follows such a child from its start to its end. The other modules, by subject:

- Starting a child: `forking.py`, or `spawning.py` where a fork is not possible. A spawned child gets the user's objects
  through `shipping.py` and `pickling/`, and torch's settings through `process_settings.py`.
- Talking to a child and ending it: `channel.py`, `child.py` and `kill_pipe.py`.
- Restricting a child: `seal.py` applies what `access.py` describes, with `landlock.py` and `seccomp.py` (both through
  `linux.py`), `macos.py` or `windows.py`. `inheritance.py` and `shared_mappings.py` replace what a fork shares with its
  parent. `scratch.py` provides the folder that stays writable.
- Letting ordinary code run under those restrictions: `files/`, `convenience_patches.py` and `device_memory.py`.
- Ending a rehearsal early: `state.py`, `time_limit.py` and `watchdog.py`.
"""
