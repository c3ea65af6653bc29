"""Which of oneDNN's convolution kernels serves a problem, and the layouts and scratch memory that the kernel wants.

Follows src/cpu/cpu_convolution_list.cpp of oneDNN 3.5 to 3.12, and `init_conf` and `init_scratchpad` of each kernel
named here, under src/cpu/x64/. oneDNN takes the first kernel in its list that accepts the problem. `forward_kernel`,
`data_kernel` and `weights_kernel` make that choice for the three passes of a convolution.

Most kernels store channels in blocks as wide as a vector, padded with zeros, so torch's tensors must be reordered into
copies. For example, with AVX-512 a 3x3 convolution from 20 to 40 channels gets a direct kernel with blocks of 16. The
kernel reads a copy of the source with 32 channels and a copy of the weight with 48 x 32, and writes a result with 48
channels, which is then reordered into torch's output.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_memsize.rehearsal.kernels.cpu.instructions import (
    AVX2_LANES,
    AVX512_LANES,
    lanes,
    multiplies_bf16,
    uses_avx512,
)
from lightning_memsize.units import FP32_BYTES, round_up

# What jit_avx512_common_conv_kernel.cpp takes a weight to cost, against an activation, when it shares out work.
_WEIGHT_TRAFFIC = 8


@dataclass(frozen=True)
class ConvProblem:
    """The sizes of an ordinary, not transposed, convolution from a source to a result (oneDNN's src and dst)."""

    batch: int
    groups: int
    input_channels: int
    """The source's channels in one group."""
    output_channels: int
    """The result's channels in one group."""
    source_shape: tuple[int, ...]
    """The source's spatial sizes. The next five fields also have one number for each spatial dimension."""
    result_shape: tuple[int, ...]
    window: tuple[int, ...]
    """What torch calls `kernel_size`."""
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    itemsize: int
    channels_last: bool

    @property
    def is_half(self) -> bool:
        """Whether the tensors hold 16-bit numbers."""
        return self.itemsize == 2

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.input_channels == self.output_channels == 1

    @property
    def is_strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def is_3d(self) -> bool:
        return len(self.window) == 3

    @property
    def is_dilated(self) -> bool:
        return max(self.dilation) > 1 and max(self.window) > 1

    @property
    def is_one_by_one(self) -> bool:
        """Whether the problem suits the kernels for 1x1 windows, whose strides must tile the source exactly."""
        if max(self.window) != 1 or any(self.padding):
            return False
        if self.is_3d and self.is_strided:
            return False
        covered_shape = tuple(size * step for size, step in zip(self.result_shape, self.stride, strict=True))
        return covered_shape == self.source_shape

    @property
    def is_pointwise(self) -> bool:
        """Whether the convolution is a matrix product as it stands, so that nothing needs unfolding."""
        return self.is_one_by_one and not self.is_strided

    @property
    def numbers_per_word(self) -> int:
        """The number of elements in 32 bits. Some kernels store a weight's channels in runs of this length."""
        return FP32_BYTES // self.itemsize

    def source_bytes(self, block: int = 1) -> int:
        """Return the size of the source, with its channels padded to whole blocks."""
        channels = round_up(self.groups * self.input_channels, block)
        return self.batch * channels * math.prod(self.source_shape) * self.itemsize

    def result_bytes(self, block: int = 1) -> int:
        """Return the size of the result, with its channels padded to whole blocks."""
        channels = round_up(self.groups * self.output_channels, block)
        return self.batch * channels * math.prod(self.result_shape) * self.itemsize

    def weight_bytes(self, input_block: int = 1, output_block: int = 1, group_block: int = 1) -> int:
        """Return the size of the weight, with its channels and groups padded to whole blocks."""
        channel_pairs = round_up(self.input_channels, input_block) * round_up(self.output_channels, output_block)
        return round_up(self.groups, group_block) * channel_pairs * math.prod(self.window) * self.itemsize

    def columns_bytes(self) -> int:
        """Return the size of one group of one sample when it is unfolded, with every window in a column of its own."""
        return self.input_channels * math.prod(self.window) * math.prod(self.result_shape) * self.itemsize


class ConvKernel(NamedTuple):
    """What one of oneDNN's kernels needs for a problem."""

    weight_bytes: int | None
    """The size of the weight in the kernel's layout, or None if the kernel reads it as torch stores it."""
    scratch_bytes: int = 0
    """The size of the kernel's scratchpad."""
    source_block: int = 1
    """The multiple to which the kernel pads the source's channels."""
    result_block: int = 1
    """The multiple to which the kernel pads the result's channels."""
    plain_source: bool = False
    """Whether the kernel reads the source as torch stores it, as kernels for a network's first layer do."""
    plain: bool = False
    """Whether the kernel reads every tensor as torch stores it."""
    channels_last: bool = False
    """Whether the kernel works in channels last even if torch's tensors do not."""


def forward_kernel(problem: ConvProblem) -> ConvKernel:
    """Return the kernel that computes the result."""
    if problem.is_depthwise and problem.is_3d:  # jit_brdgmm_dw_conv.cpp.
        return ConvKernel(problem.weight_bytes(group_block=lanes()), channels_last=True)
    if problem.is_depthwise:
        return _depthwise_kernel(problem)
    if problem.channels_last:  # jit_brgemm_conv_utils.cpp.
        return ConvKernel(problem.weight_bytes(input_block=problem.numbers_per_word, output_block=lanes()))
    block = _channel_block(problem, _block_sizes())
    if block is None:
        return _gemm_kernel(problem)
    is_first_layer = problem.input_channels < block and problem.groups == 1 and not problem.is_one_by_one
    scratch_bytes = _gathered_pixels_bytes(problem, block) + _fp32_sums_bytes(problem, block, problem.output_channels)
    return _direct_kernel(problem, block, scratch_bytes, is_first_layer)


def data_kernel(problem: ConvProblem) -> ConvKernel:
    """Return the kernel that computes the gradient of the source."""
    if problem.is_strided and problem.is_dilated:
        return _gemm_kernel(problem)
    brgemm_serves = _brgemm_serves_data(problem)
    if brgemm_serves and problem.is_strided:
        return ConvKernel(_brgemm_data_weight_bytes(problem), _padded_samples_bytes(problem), channels_last=True)
    if problem.is_depthwise and not problem.is_3d and not problem.is_dilated:
        return _depthwise_kernel(problem)
    if brgemm_serves and problem.channels_last:
        return ConvKernel(_brgemm_data_weight_bytes(problem))
    block = _channel_block(problem, _block_sizes())
    if block is None:
        return _gemm_kernel(problem)
    scratch_bytes = _gathered_pixels_bytes(problem, block) + _fp32_sums_bytes(problem, block, problem.input_channels)
    return _direct_kernel(problem, block, scratch_bytes)


def weights_kernel(problem: ConvProblem) -> ConvKernel:
    """Return the kernel that computes the gradient of the weight."""
    has_narrow_window = problem.stride[-1] <= problem.window[-1] <= 3 and not problem.is_dilated
    if problem.is_depthwise and not problem.is_3d and has_narrow_window:
        return _depthwise_kernel(problem)

    is_first_layer = _is_first_layer_for_weights(problem)
    block: int | None
    if _has_few_input_channels(problem) and not is_first_layer:
        block = AVX2_LANES  # Such layers go to the AVX2 kernel.
    elif problem.is_half:
        block = _channel_block(problem, (AVX512_LANES,))
    else:
        block = _channel_block(problem, _block_sizes()[:2])

    if block is None or not _direct_kernel_serves_weights(problem, block):
        # The GEMM kernel books four times what it needs for the threads' own sums.
        sums_bytes = torch.get_num_threads() * problem.weight_bytes() * 4
        return _gemm_kernel(problem, extra_bytes=sums_bytes)
    return _direct_kernel(problem, block, _weights_scratch_bytes(problem, block, is_first_layer), is_first_layer)


def _block_sizes() -> tuple[int, ...]:
    """Return the sizes of channel block for which this processor has direct kernels, the preferred one first."""
    return (16, 8, 4) if uses_avx512() else (8,)


def _channel_block(problem: ConvProblem, block_sizes: tuple[int, ...]) -> int | None:
    """Return the first usable size of channel block, if any. Groups cannot be padded, unless channels come last."""
    if problem.groups == 1 or problem.channels_last:
        return block_sizes[0]
    for block in block_sizes:
        if problem.input_channels % block == 0 and problem.output_channels % block == 0:
            return block
    return None


def _direct_kernel(problem: ConvProblem, block: int, scratch_bytes: int, is_first_layer: bool = False) -> ConvKernel:
    """Describe jit_avx512_common_conv_kernel.cpp, or one of its siblings for AVX2, bf16 and 1x1 windows."""
    source_block = 1 if is_first_layer else block
    weight_bytes = problem.weight_bytes(input_block=source_block, output_block=block)
    return ConvKernel(weight_bytes, scratch_bytes, source_block, result_block=block, plain_source=is_first_layer)


def _depthwise_kernel(problem: ConvProblem) -> ConvKernel:
    """Describe the kernel of jit_uni_dw_conv_kernel_utils.hpp."""
    block = lanes()
    return ConvKernel(problem.weight_bytes(group_block=block), source_block=block, result_block=block)


def _gemm_kernel(problem: ConvProblem, extra_bytes: int = 0) -> ConvKernel:
    """Describe the kernel of ../gemm_convolution_utils.cpp: each thread unfolds a sample, or in 3-D a slice of one."""
    if problem.is_pointwise:
        columns_bytes = 0
    elif problem.is_3d:
        columns_bytes = problem.columns_bytes() // problem.result_shape[0]
    else:
        columns_bytes = problem.columns_bytes()
    busy_threads = min(torch.get_num_threads(), problem.batch)
    return ConvKernel(weight_bytes=None, scratch_bytes=busy_threads * columns_bytes + extra_bytes, plain=True)


def _gathered_pixels_bytes(problem: ConvProblem, block: int) -> int:
    """Return the memory in which each thread of a 1x1 kernel gathers the pixels that a stride keeps."""
    if not (problem.is_one_by_one and problem.is_strided):
        return 0
    pixel_bytes = round_up(problem.input_channels, block) * problem.itemsize
    return torch.get_num_threads() * math.prod(problem.result_shape) * pixel_bytes


def _fp32_sums_bytes(problem: ConvProblem, block: int, written_channels: int) -> int:
    """Return the memory in which each thread of a 1x1 kernel sums a 16-bit result in fp32."""
    if not (problem.is_one_by_one and problem.is_half):
        return 0
    pixel_bytes = round_up(written_channels, block) * FP32_BYTES
    return torch.get_num_threads() * math.prod(problem.result_shape) * pixel_bytes


def _brgemm_serves_data(problem: ConvProblem) -> bool:
    """Return whether the batch-reduce GEMM kernels take this dtype and these channels for the source's gradient."""
    if problem.is_half and not multiplies_bf16():
        return False
    if problem.is_depthwise:
        return problem.is_half
    if problem.groups == 1 or problem.channels_last:
        return True
    if problem.input_channels % 4 != 0 or problem.output_channels % 4 != 0:
        return False
    return not uses_avx512() or problem.output_channels > AVX512_LANES


def _brgemm_data_weight_bytes(problem: ConvProblem) -> int:
    """Return the size of the weight as the batch-reduce GEMM kernels read it for the source's gradient."""
    return problem.weight_bytes(input_block=lanes(), output_block=problem.numbers_per_word)


def _padded_samples_bytes(problem: ConvProblem) -> int:
    """Return the memory in which each thread pads a copy of one sample (jit_brgemm_conv_bwd_utils.cpp)."""
    pixels = 1
    for size, window, step in zip(problem.result_shape, problem.window, problem.stride, strict=True):
        pixels *= size + window // step
    sample_bytes = pixels * round_up(problem.output_channels, lanes()) * problem.itemsize
    return torch.get_num_threads() * sample_bytes


def _has_few_input_channels(problem: ConvProblem) -> bool:
    """Return whether the source's channels do not fill a vector, in an ungrouped problem that no 1x1 kernel takes."""
    return problem.groups == 1 and problem.input_channels < lanes() and not problem.is_one_by_one


def _is_first_layer_for_weights(problem: ConvProblem) -> bool:
    """Return whether the weight's gradient gets the kernel for a network's first layer."""
    if not _has_few_input_channels(problem):
        return False
    if problem.is_half:
        return True
    # In fp32, a first layer has three channels, or with AVX-512 fewer.
    if uses_avx512():
        return problem.input_channels <= 3
    return problem.input_channels == 3


def _direct_kernel_serves_weights(problem: ConvProblem, block: int) -> bool:
    """Return whether the direct kernel with this channel block can compute the weight's gradient."""
    is_half_first_layer = problem.is_half and _has_few_input_channels(problem)
    pads_result = not problem.channels_last and problem.output_channels % lanes() != 0
    if is_half_first_layer and pads_result:
        return False
    if problem.is_dilated and (problem.is_strided or problem.is_3d):
        return False
    if block != AVX2_LANES:
        return True
    # The AVX2 kernel has further limits.
    pads_depth = problem.is_3d and problem.padding[0] > 0
    window_exceeds_source = any(
        window > size for window, size in zip(problem.window, problem.source_shape, strict=True)
    )
    return not (problem.is_dilated or pads_depth or window_exceeds_source)


def _weights_scratch_bytes(problem: ConvProblem, block: int, is_first_layer: bool) -> int:
    """Return the scratchpad of the direct kernel for the weight's gradient, which is mostly partial gradients."""
    gradient_bytes = problem.weight_bytes(input_block=1 if is_first_layer else block, output_block=block)
    batch_splits = _batch_splits(problem, block) if block == AVX512_LANES else 1
    if not problem.is_half:
        # The first part of the batch is summed straight into the gradient.
        return (batch_splits - 1) * gradient_bytes + _gathered_pixels_bytes(problem, block)

    # Each part of the batch is summed in fp32, and most kernels read transposed copies of one sample for that.
    split_bytes = 2 * gradient_bytes
    if problem.channels_last or problem.is_3d or not problem.is_one_by_one:
        transposed_bytes = problem.result_bytes(block)
        if not is_first_layer:
            transposed_bytes += problem.source_bytes(block)
        split_bytes += transposed_bytes // problem.batch
    return batch_splits * split_bytes


def _batch_splits(problem: ConvProblem, block: int) -> int:
    """Return into how many parts the threads split the batch, each summing a gradient of its own (`balance`).

    The threads may split the channels instead, and take whichever way moves the least memory. Among ways that move as
    much, the one with the most parts wins.
    """
    threads = torch.get_num_threads() // problem.groups
    input_blocks = math.ceil(problem.input_channels / block)
    output_blocks = math.ceil(problem.output_channels / block)
    source_cost, result_cost, weight_cost = _traffic_costs(problem, block, output_blocks / input_blocks)

    best_splits = 1
    least_traffic = math.inf
    most_splits = min(threads, problem.batch * problem.result_shape[0])
    for batch_splits in range(1, most_splits + 1):
        channel_threads = threads // batch_splits
        for output_splits in range(1, min(channel_threads, output_blocks) + 1):
            input_splits = min(channel_threads // output_splits, input_blocks)
            # The shares of the input and the output channels that one thread handles.
            input_share = math.ceil(input_blocks / input_splits) / input_blocks
            output_share = math.ceil(output_blocks / output_splits) / output_blocks
            activation_traffic = (source_cost * input_share + result_cost * output_share) / batch_splits
            traffic = activation_traffic + weight_cost * input_share * output_share
            if traffic <= least_traffic:
                least_traffic = traffic
                best_splits = batch_splits
    return best_splits


def _traffic_costs(problem: ConvProblem, block: int, output_to_input_ratio: float) -> tuple[float, float, float]:
    """Return what `balance` takes it to cost to move the whole source, the whole result and the whole weight."""
    source_bytes = problem.source_bytes(block)
    result_bytes = problem.result_bytes(block)
    weight_bytes = problem.weight_bytes(block, block)
    source_cost = source_bytes / math.prod(problem.stride)
    if not problem.is_half:
        return source_cost, result_bytes, weight_bytes * _WEIGHT_TRAFFIC

    # jit_avx512_core_bf16_conv_kernel.cpp weighs the three differently.
    activation_to_weight_ratio = (source_bytes + result_bytes) / (4 * weight_bytes)
    source_cost *= max(1 / output_to_input_ratio, 1)
    if activation_to_weight_ratio < 1:
        source_cost *= 4
    result_cost = result_bytes * max(output_to_input_ratio, 1)
    weight_cost = weight_bytes * max(activation_to_weight_ratio, 1)
    return source_cost, result_cost, weight_cost
