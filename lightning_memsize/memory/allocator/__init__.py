"""A model of torch's CUDA caching allocator, and replays of a trace through that model.

The modules build on each other in this order:

- `settings`, `caching` and `expandable` are the allocator itself.
- `allocation_order` reduces a trace to allocations and frees, and `replay` runs those through the allocator.
- `whole_run` extends the few rehearsed steps to the allocations of a whole run. It uses `variants`, `sections`,
  `shrinking` and `order_builder`, and starts from what `held` finds on a live GPU.
- `capacity` replays many such runs to find how much memory the allocator needs.
"""
