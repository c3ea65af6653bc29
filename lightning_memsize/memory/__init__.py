"""From a Trace to figures: what a strategy adds, what the allocator reserves, and the peaks. None of it needs torch."""
