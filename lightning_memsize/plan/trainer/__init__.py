"""This package plans the run of a live Trainer, and puts the plan into effect. Start reading at `preflight.py`.

Its terms:

- A *role* names a loop. The *main loop* has the Trainer's stage as its role: "fit", "validate", "test" or "predict".
  The validation inside a fit has the role "validation".
- To *cut* a batch is to run its step several times, on micro-batches. The loader and the Trainer see no change.
- To *resize* a loader is to run with a copy that has another batch size. Every setting that counts batches must then
  change with it, so a loader is resized only where cutting will not do. A `BatchChoice` describes both changes.

In the user's process:

    preflight.py           the order of events, from the hook in `setup_hook.py` to the end of the run
    agreement.py           one decision for all ranks
    outcome.py             what is printed, warned of or raised, with `user_hooks.py`
    scaling.py             resizing loaders, with `changed_settings.py` and `validation_timing.py`
    resume.py              converting a checkpoint's counters to another batch size
    batches.py             comparing each real batch with the plan, with `batch_watch.py`

In a sealed process:

    planner.py             the calls that the user's process makes, which return the records of `planner_results.py`
    workloads.py           reading the Trainer and its data
    sizing.py              the estimate at any batch sizes
    proposal.py            choosing between cutting and resizing
    exact_proposal.py      under "auto", trying first what keeps the results
    size_search.py         finding the sizes that fit, within `size_limits.py`
    obstacles.py           why a loader cannot be resized

Both sides read `request.py`. Only the callback uses `spawn.py` and `other_accelerators.py`.
"""
