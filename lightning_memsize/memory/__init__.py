"""The way from a Trace to the figures of an estimate. Nothing in this package imports torch.

`parallel` rewrites the trace of one device into that of a rank under a strategy. `allocator` replays a trace through a
model of torch's CUDA allocator. `analysis` turns both into peaks, breakdowns and the memory that a run requires.
"""
