"""Rehearsing a training loop that a script has written itself, with no Lightning Trainer.

An estimate needs several rehearsals, and a search needs many. Lightning's step is a function that can be called for
each of them, but a script's loop is not: it is whatever the script does next. So the script is paused inside one of its
own calls, and each rehearsal is a fork that returns from that call and goes on with the script. The paused process is
a continuation, which can be resumed any number of times.

The planner runs on top of the paused script's stack, so a new fork is many frames deep in our code. To get back to the
script, `fork()` raises the exception `Forked` in the child. That unwinds the planner's frames, and nothing else:

    the script's process (calls go down)            each fork (read from the bottom up)

    the script: `for batch in loader:`              the script gets a hollow batch, and trains on it
      |                                               ^                               |
    ScriptRun._fetch                                OwnLoopRehearsal.fetch            | its batches, backward
      |                                               ^                               | and optimizer steps
    ScriptRun._pause                                ScriptRun._resume_in_fork         v
      |                                               ^                             OwnLoopRehearsal, which
    LoopFinder.check                                catches Forked, and returns     has soon seen enough
      |              |                                ^                               |
      | first        | then, if the loop begins       |                               |
      |              | here                           |                               |
    LoopStart      Interception._plan_loop            | Forked passes through         |
      .dry_run       |                                | these frames, and runs        |
      |            row_of, evaluate, the searches     | their `finally` blocks        |
      |              | for each rehearsal             |                               |
      |            LoopStart.attempt                  |                               |
      |              |                                |                               |
    LoopStart._run_in_fork ------- fork() --------> raises Forked                     |
      ^                                                                               |
      +---------- the trace and the Findings, after which the fork exits <------------+

The first fork is the dry run, which only watches what the script does. If the dry run finds that no loop begins here,
`check` returns and the script's own process goes on with its set-up. Otherwise that process never returns to the
script: `Interception` sends the plan to the command and exits. A pause may also come from a call of a module, or from
backward.

Two rules follow for all code between `LoopFinder.check` and `fork()`, in whichever package it is. It must let `Forked`
through, which is a BaseException for that reason. And its `finally` blocks and context managers also run in each fork.

The files, in the order in which they come into play:

- `loaders.py` has the iterator that a script gets from a DataLoader, and scans loaders.
- `finder.py` checks whether a loop begins at a pause, and `models.py` finds the script's models.
- `start.py` is the paused script as the planner sees it. `messages.py` has what goes to a fork and what comes back.
- `loop.py` directs a fork. `preparing.py` applies the job to the model, and `worst_batches.py` builds the batches.
- `passes.py` tells training from evaluation, `cycles.py` counts optimizer steps, and `loop_end.py` sees the loop end.
- `sections.py` turns the fork's events into those of a Trace.
"""
