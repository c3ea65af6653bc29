"""Which of oneDNN's convolution kernels serves a problem, and the layouts and scratch memory that it wants.

Follows src/cpu/cpu_convolution_list.cpp of oneDNN 3.5 to 3.12, and `init_conf` and `init_scratchpad` of each kernel
named here, under src/cpu/x64/. Most kernels store channels in blocks as wide as a vector, padded with zeros.
"""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_memsize.rehearsal.kernels.cpu.instructions import lanes, multiplies_bf16
from lightning_memsize.units import FP32_BYTES, round_up

# What jit_avx512_common_conv_kernel.cpp takes a weight to cost, against an activation, when it shares out work.
_WEIGHT_TRAFFIC = 8


@dataclass(frozen=True)
class Problem:
    """An ordinary convolution from `source` to `result`. Channels are counted for one group."""

    batch: int
    groups: int
    inputs: int
    outputs: int
    source: tuple[int, ...]
    result: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    itemsize: int
    channels_last: bool

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == self.outputs == 1

    @property
    def is_strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def is_deep(self) -> bool:
        return len(self.window) == 3

    @property
    def is_dilated(self) -> bool:
        return max(self.dilation) > 1 and max(self.window) > 1

    @property
    def is_one_by_one(self) -> bool:
        """Such windows have kernels of their own, as long as they tile the source."""
        tiles = all(
            size == count * step for size, count, step in zip(self.source, self.result, self.stride, strict=True)
        )
        return max(self.window) == 1 and not any(self.padding) and tiles and not (self.is_deep and self.is_strided)

    @property
    def is_pointwise(self) -> bool:
        return self.is_one_by_one and not self.is_strided

    def source_bytes(self, block: int = 1) -> int:
        return self.batch * round_up(self.groups * self.inputs, block) * math.prod(self.source) * self.itemsize

    def result_bytes(self, block: int = 1) -> int:
        return self.batch * round_up(self.groups * self.outputs, block) * math.prod(self.result) * self.itemsize

    def weight_bytes(self, input_block: int = 1, output_block: int = 1, group_block: int = 1) -> int:
        channels = round_up(self.inputs, input_block) * round_up(self.outputs, output_block)
        return round_up(self.groups, group_block) * channels * math.prod(self.window) * self.itemsize

    def columns_bytes(self) -> int:
        """Every window of one group of one sample, side by side."""
        return self.inputs * math.prod(self.window) * math.prod(self.result) * self.itemsize


class Kernel(NamedTuple):
    weight_bytes: int
    """In the kernel's layout. Zero if it reads them as torch stores them."""
    scratch_bytes: int = 0
    source_block: int = 1
    result_block: int = 1
    plain_source: bool = False
    """It reads the source as torch stores it, as kernels for a network's first layer do."""
    plain: bool = False
    """It reads every tensor as torch stores it."""
    channels_last: bool = False


def _block(problem: Problem, widths: tuple[int, ...]) -> int | None:
    """The first usable block of channels. Groups cannot be padded, unless channels come last."""
    if problem.groups == 1 or problem.channels_last:
        return widths[0]
    return next((width for width in widths if not problem.inputs % width and not problem.outputs % width), None)


def _widths(problem: Problem) -> tuple[int, ...]:
    return (16, 8, 4) if lanes() == 16 else (8,)


def _direct(problem: Problem, block: int, scratch_bytes: int = 0, first_layer: bool = False) -> Kernel:
    """jit_avx512_common_conv_kernel.cpp, and its siblings for AVX2, bf16 and 1x1 windows."""
    input_block = 1 if first_layer else block
    return Kernel(problem.weight_bytes(input_block, block), scratch_bytes, input_block, block, plain_source=first_layer)


def _depthwise(problem: Problem) -> Kernel:
    """jit_uni_dw_conv_kernel_utils.hpp."""
    return Kernel(problem.weight_bytes(group_block=lanes()), 0, lanes(), lanes())


def _unfolding(problem: Problem, extra_bytes: int = 0) -> Kernel:
    """../gemm_convolution_utils.cpp: each thread unfolds one sample, or in 3-D one slice of it."""
    depth = problem.result[0] if problem.is_deep else 1
    columns = 0 if problem.is_pointwise else problem.columns_bytes() // depth
    return Kernel(0, min(torch.get_num_threads(), problem.batch) * columns + extra_bytes, plain=True)


def _one_by_one_bytes(problem: Problem, block: int, written_channels: int) -> int:
    """Each thread gathers the pixels that a stride keeps, and sums a 16-bit result in fp32."""
    if not problem.is_one_by_one:
        return 0
    gathered = round_up(problem.inputs, block) * problem.itemsize if problem.is_strided else 0
    sums = round_up(written_channels, block) * FP32_BYTES if problem.itemsize == 2 else 0
    return torch.get_num_threads() * math.prod(problem.result) * (gathered + sums)


def forward_kernel(problem: Problem) -> Kernel:
    if problem.is_depthwise and problem.is_deep:  # jit_brdgmm_dw_conv.cpp.
        return Kernel(problem.weight_bytes(group_block=lanes()), channels_last=True)
    if problem.is_depthwise:
        return _depthwise(problem)
    if problem.channels_last:  # jit_brgemm_conv_utils.cpp.
        return Kernel(problem.weight_bytes(FP32_BYTES // problem.itemsize, lanes()))
    block = _block(problem, _widths(problem))
    if block is None:
        return _unfolding(problem)
    first_layer = problem.inputs < block and problem.groups == 1 and not problem.is_one_by_one
    return _direct(problem, block, _one_by_one_bytes(problem, block, problem.outputs), first_layer)


def _brgemm_serves_data(problem: Problem) -> bool:
    if problem.itemsize == 2 and not multiplies_bf16():
        return False
    if problem.is_depthwise:
        return problem.itemsize == 2
    if problem.groups == 1 or problem.channels_last:
        return True
    return not (problem.inputs % 4 or problem.outputs % 4) and (problem.outputs > lanes() or lanes() == 8)


def data_kernel(problem: Problem) -> Kernel:
    """For the gradient of the source."""
    by_brgemm = _brgemm_serves_data(problem)
    if problem.is_strided and problem.is_dilated:
        return _unfolding(problem)
    if by_brgemm and problem.is_strided:  # jit_brgemm_conv_bwd_utils.cpp: each thread pads a copy of one sample.
        padded = math.prod(
            size + window // step
            for size, window, step in zip(problem.result, problem.window, problem.stride, strict=True)
        )
        sample = padded * round_up(problem.outputs, lanes()) * problem.itemsize
        weight_bytes = problem.weight_bytes(lanes(), FP32_BYTES // problem.itemsize)
        return Kernel(weight_bytes, torch.get_num_threads() * sample, channels_last=True)
    if problem.is_depthwise and not problem.is_deep and not problem.is_dilated:
        return _depthwise(problem)
    if by_brgemm and problem.channels_last:
        return Kernel(problem.weight_bytes(lanes(), FP32_BYTES // problem.itemsize))
    block = _block(problem, _widths(problem))
    if block is None:
        return _unfolding(problem)
    return _direct(problem, block, _one_by_one_bytes(problem, block, problem.inputs))


def _batch_shares(problem: Problem, block: int) -> int:
    """Into how many shares the threads split the batch, each summing a gradient of its own (`balance`).

    They may split the channels instead, and take whichever way moves the least memory.
    """
    threads = torch.get_num_threads() // problem.groups
    input_blocks, output_blocks = -(-problem.inputs // block), -(-problem.outputs // block)
    source, result = problem.source_bytes(block) / math.prod(problem.stride), float(problem.result_bytes(block))
    weight = problem.weight_bytes(block, block)
    if problem.itemsize == 2:  # jit_avx512_core_bf16_conv_kernel.cpp weighs them differently.
        balance, ratio = (problem.source_bytes(block) + result) / (4 * weight), output_blocks / input_blocks
        source, result = source * max(1 / ratio, 1) * (4 if balance < 1 else 1), result * max(ratio, 1)
        weight_cost = weight * max(balance, 1)
    else:
        weight_cost = weight * _WEIGHT_TRAFFIC

    def traffic(split: tuple[int, int]) -> tuple[float, int]:
        shares, across_outputs = split
        across_inputs = min(threads // shares // across_outputs, input_blocks)
        reads, writes = (
            -(-input_blocks // across_inputs) / input_blocks,
            -(-output_blocks // across_outputs) / output_blocks,
        )
        return (source * reads + result * writes) / shares + weight_cost * reads * writes, -shares

    most = min(threads, problem.batch * problem.result[0])
    splits = [
        (shares, across)
        for shares in range(1, most + 1)
        for across in range(1, min(threads // shares, output_blocks) + 1)
    ]
    return min(splits, key=traffic, default=(1, 1))[0]


def weights_kernel(problem: Problem) -> Kernel:
    """For the gradient of the weights."""
    halves = problem.itemsize == 2
    narrow = problem.stride[-1] <= problem.window[-1] <= 3 and not problem.is_dilated
    if problem.is_depthwise and not problem.is_deep and narrow:
        return _depthwise(problem)
    block = _block(problem, (16,) if halves else _widths(problem)[:2])
    few = problem.groups == 1 and problem.inputs < lanes() and not problem.is_one_by_one
    # In fp32, a first layer has three channels, or with AVX-512 fewer. Other narrow layers go to the AVX2 kernel.
    first_layer = few and (halves or problem.inputs == 3 or (lanes() == 16 and problem.inputs < 3))
    if few and not first_layer:
        block = 8
    unsupported = (
        (halves and few and not problem.channels_last and problem.outputs % lanes() > 0)
        or (problem.is_dilated and (problem.is_strided or problem.is_deep or block == 8))
        or (block == 8 and problem.is_deep and problem.padding[0] > 0)
        or (block == 8 and any(map(operator.gt, problem.window, problem.source)))
    )
    if block is None or unsupported:
        # It books four times what it needs for the threads' own sums.
        return _unfolding(problem, torch.get_num_threads() * problem.weight_bytes() * FP32_BYTES)
    kernel = _direct(problem, block, first_layer=first_layer)
    shares = _batch_shares(problem, block) if block == 16 else 1
    if not halves:
        return kernel._replace(scratch_bytes=(shares - 1) * kernel.weight_bytes + _one_by_one_bytes(problem, block, 0))
    # Each share is summed in fp32, from transposed copies of one sample.
    sample = ((0 if first_layer else problem.source_bytes(block)) + problem.result_bytes(block)) // problem.batch
    transposed = 0 if problem.is_one_by_one and not (problem.channels_last or problem.is_deep) else sample
    return kernel._replace(scratch_bytes=shares * (2 * kernel.weight_bytes + transposed))
