"""A model of torch's CUDA caching allocator, and replays of a trace through it. Nothing here imports torch."""
