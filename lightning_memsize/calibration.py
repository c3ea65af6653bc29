"""The constants behind a verdict or a choice that were fitted or judged, and not read from upstream's source.

Each says what its value rests on, and what has checked it since on runs that played no part in choosing it. The
benchmarks that are named here are described in tests/benchmarks/README.md. A constant that only bounds time or decides
what is worth printing stays beside its code.
"""

from lightning_memsize.units import GIB, MIB

# What a run needs besides its tensors.

MARGIN = 0.03
"""The safety margin, as a share of the memory that the allocator needs.

Evidence: a judgement. Check: no published eager run's allocated peak is as much above its estimate (`accuracy`).
"""

NCCL_BYTES = GIB
"""What one NCCL communicator takes outside the allocator.

Evidence: 544 to 688 MB on NVLink A100s (NVIDIA/nccl#964), and 1.6 GB elsewhere (NVIDIA/nccl#864). Check: none.
"""

NCCL_GROUP_BYTES = 656 * MIB
"""What each further process group takes, as those of a device mesh do.

Evidence: the highest figure for one communicator in NVIDIA/nccl#964. Check: none.
"""

NCCL_GROWTH_BYTES = 256 * MIB
"""What the first communicator has yet to take when a run is planned. NCCL connects each algorithm at its first use.

Evidence: a judgement. Check: none.
"""

CONTEXT_GROWTH_BYTES = 256 * MIB
"""What a live CUDA context has yet to take when a run is planned, as kernels load and libraries make their handles.

Evidence: a judgement. Check: none.
"""

CONTEXT_GROWTH_SHARE = 0.03
"""The most of a small GPU that is set aside for that.

Evidence: a judgement, which keeps the allowance from deciding the verdict on a card of a few GiB. Check: none.
"""

LARGE_CONTEXT_BYTES = GIB
"""The CUDA context of an A100, and of any GPU from the H100 on, once its kernels are loaded.

Evidence: 863 MiB on an A100 (erees.dev/transformer-memory), and reports of up to 1 GB on an H100. Check: none.
"""

SMALL_CONTEXT_BYTES = 512 * MIB
"""The CUDA context of any other GPU.

Evidence: 300 to 400 MB (pytorch/pytorch#107667), and 426 MiB on an RTX 6000 Ada. Check: none.
"""

MMAP_THRESHOLD_BYTES = 32 * MIB
"""glibc maps requests from this size up on their own and gives them straight back. Smaller ones leave holes.

Evidence: DEFAULT_MMAP_THRESHOLD_MAX in malloc/malloc.c. Check: none.
"""

HEAP_SLACK = 1.5
"""The holes that freed tensors leave in glibc's heap, as a share of the peak of the tensors that come from the heap.

Evidence: the worst of the five models in tests/resident_memory.py. The same run grows by very different amounts from
one time to the next, so this covers the worst time. Check: none on other models.
"""

COMPILED_EXCESS = 0.25
"""What is added to an eager estimate of a compiled step, as a share of its peak.

Evidence: the most by which a published compiled run exceeds its eager estimate (`accuracy`). Check: none.
"""

USABLE_HOST_SHARE = 0.8
"""The share of the host's free memory that "maximize" may fill with batches.

Evidence: a judgement. The rest is for what no estimate sees, such as each worker's copy of Python objects. Check: none.
"""

DOMINANT_GROWTH_SHARE = 0.5
"""Growth that is this share of the peak is named as the cause, even if the run would not fit without it either.

Evidence: a judgement. Check: none.
"""

NOTABLE_CAUSE_SHARE = 0.05
"""Less than this share of the peak or the GPU is never named as the cause, though it may tip a close verdict.

Evidence: a judgement. Check: none.
"""

# Fragmentation. All of these are checked by the 200 seeds of `verdicts`.

CLOSE_VERDICT_RATIO = 1.25
"""A verdict is close, and gets more replays, if the run's memory is within this ratio of the room.

Evidence: a judgement between time and certainty, as are the three counts of replays.
"""

RANDOM_REPLAYS = 6
"""How many orders of random batches are replayed."""

RANDOM_REPLAYS_IF_CLOSE = 24
"""How many orders of random batches are replayed for a close verdict."""

REPLAYS_WITH_UNTRACED_TENSORS = 12
"""How often each variant of a run with equal batches is replayed with untraced tensors, for a close verdict."""

FRAGMENTATION_DEVIATIONS = 4
"""How many standard deviations are added to the mean need of the replays with random batches.

Evidence: a replay's need is that of its worst moment, so it follows Gumbel's law for maxima. Under that law, one replay
in 300 lies this far above the mean.
"""

UNTRACED_TENSORS = 3
"""How many tensors that the trace does not know, as logging and libraries make, are put into a replay near the limit.

Evidence: a judgement, as are their sizes.
"""

UNTRACED_TENSOR_BYTES = (MIB, 16 * MIB)
"""The smallest and the largest size of such a tensor."""

# What a rehearsal cannot see.

CHANCE_OF_A_LARGER_BATCH = 0.1
"""The chance, by Chernoff's bound, that any batch of concatenated samples in a whole run is larger than planned.

Evidence: a judgement. The bound is loose, so the true chance is several times lower. Check: none.
"""

CHANCE_OF_A_LARGER_SAMPLE = 0.01
"""The chance, by a log-normal tail fitted to the samples that were read, that any other is larger than planned.

Evidence: a judgement. The fit has errors of its own, so the true chance is higher. Check: `tails`.
"""

MOST_EXTRAPOLATED_GROWTH = 8
"""No sample is extrapolated to more than this many times the largest that was read.

Evidence: a judgement, which keeps a fit to a handful of samples within bounds. Check: none.
"""

FEWEST_SAMPLES_FOR_A_TAIL = 32
"""With fewer samples read, the peak is that of the largest of them, and the tail only bears on the verdict.

Evidence: a judgement. Check: none.
"""

FEWEST_SAMPLES_AT_A_CAP = 3
"""Sizes are taken to be truncated if at least so many samples have the largest, and fewer have the next.

Evidence: a judgement. Check: none.
"""

SORTED_DATA_CORRELATION = 0.3
"""A dataset is taken to be sorted if the sizes of neighbouring samples are correlated more than this.

Evidence: a judgement. Check: none.
"""

EPOCHS_BEFORE_AN_EARLY_STOP = 2
"""A run that may stop early is not counted as having leaked for more epochs than this.

Evidence: a judgement, which keeps Lightning's default of 1,000 epochs from deciding a verdict. Check: none.
"""

GUESSED_LENGTH_DIVISOR = 20
"""A tensor whose length depends on placeholder values counts as larger by its size over this number.

Evidence: a judgement of how far the routing among experts changes from step to step. Check: none.
"""

HOOK_WORKING_COPIES = 8
"""What a hook that could not be rehearsed may take, as a multiple of the outputs that were collected for it.

Evidence: an exact AUROC, which sorts the outputs, takes under 7 times their size. Check: none on other metrics.
"""

CUDNN_RNN_SAVED_VECTORS = {"rnn_relu": 2, "rnn_tanh": 2, "lstm": 5, "gru": 6}
"""How many vectors of the hidden size cuDNN keeps for each step, layer and direction of a recurrent layer.

Evidence: NVIDIA gives no formula. With the outputs between layers, these counts give the sizes that cuDNN printed for
an LSTM and a GRU in pytorch/pytorch#2895. Check: none.
"""

FEATURES_PER_INT8_OUTLIER = 1000
"""How many features an 8-bit layer of bitsandbytes has for each that it treats as an outlier.

Evidence: Dettmers et al. (2022), "LLM.int8()". Check: none.
"""

# Choosing micro-batches during a run. These were tuned on runs of `surprises` with seeds below 600,000, and are checked
# by its 200 seeds from there on. A wrong value costs time, and no run fails for it.

USABLE_ROOM_SHARE = 0.92
"""The share of the GPU's remaining room that a step may use. Even from an empty cache it leaves gaps of its own."""

RETREAT_SHARE = 0.7
"""The most that the next load may be, as a share of one that has failed, while no smaller one is known to have run."""

CLOSE_LOADS_RATIO = 1.1
"""The ratio between a load that has failed and one that has run at which the search between the two ends."""

CLEARLY_BELOW_SHARE = 0.97
"""A load that the plan has ruled out also rules out those down to this share of it, as of a slightly shorter batch."""

WORTH_EMPTYING_RATIO = 1.1
"""Emptying the cache waits for the device, so it is done only where it divides the forward passes by more than this."""

TRUSTED_EXTRAPOLATION_RATIO = 1.25
"""The model of a step's peak is trusted this many times beyond the sizes that it was fitted to."""

NOTABLE_FRAGMENTED_SHARE = 0.1
"""The share of the GPU that must be lost in gaps beside long-lived tensors before those are moved to close the gaps."""
