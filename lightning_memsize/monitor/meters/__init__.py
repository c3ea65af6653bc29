"""The meters, which read the peak of each phase on one kind of device. `protocol` says what a meter must do.

CUDA's allocator keeps peaks and MPS has counters, so their meters (`accelerators`) are short. The CPU allocator has
neither, so its meter (`cpu`, with the `cpu_*` modules) combines a census, recorded allocations and the resident memory
of the process (`rss`). `rss_meter` is the CPU meter of `PeakLogger`, which has no Trainer to take a census of.
"""
