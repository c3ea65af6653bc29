"""The kernels that read only dense tensors, and so copy any other. Paths are under aten/src/ATen/native/cuda/."""

from collections.abc import Iterator

import torch

from lightning_memsize.rehearsal.kernels.layouts import contiguous, suggested_format
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, scratch

# By op, the arguments that are made contiguous.
_CONTIGUOUS = {
    # SoftMax.cu
    "_softmax": ["self"],
    "_log_softmax": ["self"],
    "_log_softmax_backward_data": ["grad_output"],
    # group_norm_kernel.cu, through ../group_norm.cpp
    "native_group_norm": ["input"],
    "native_group_norm_backward": ["input", "grad_out"],
    # MultiMarginLoss.cu
    "multi_margin_loss": ["self"],
    "multi_margin_loss_backward": ["self"],
    # Loss.cu and NLLLoss2d.cu
    "nll_loss_forward": ["self", "target"],
    "nll_loss2d_forward": ["self", "target"],
    # DistanceKernel.cu, through ../Distance.cpp
    "_cdist_forward": ["x1", "x2"],
    # AdaptiveMaxPooling2d.cu, AdaptiveMaxPooling3d.cu and AveragePool3d.cu
    "adaptive_max_pool2d_backward": ["grad_output", "self", "indices"],
    "adaptive_max_pool3d_backward": ["grad_output"],
    "avg_pool3d": ["self"],
    "avg_pool3d_backward": ["grad_output"],
    # ../ReduceAllOps.cpp
    "max": ["self"],
    "min": ["self"],
    # ScanKernels.cpp
    "cummax": ["self"],
    "cummin": ["self"],
    # Sorting.cpp
    "kthvalue": ["self"],
    "median.dim": ["self"],
    "nanmedian.dim": ["self"],
    # Nonzero.cu
    "nonzero_static": ["self"],
    # ../SegmentReduce.cpp
    "_segment_reduce_backward": ["grad", "output", "data"],
    # MultiLabelMarginCriterion.cu
    "multilabel_margin_loss_forward": ["self", "target"],
    "multilabel_margin_loss_backward": ["self"],
    # MaxUnpooling.cu
    "max_unpool2d": ["self", "indices"],
    "max_unpool3d": ["self", "indices"],
    # ReflectionPad.cu
    "reflection_pad1d": ["self"],
    "reflection_pad2d": ["self"],
    "reflection_pad2d_backward": ["grad_output"],
    # UpSample*.cu
    "upsample_nearest1d": ["self"],
    "_upsample_nearest_exact1d": ["self"],
    "_upsample_nearest_exact3d": ["self"],
    "_upsample_bilinear2d_aa": ["self"],
    "_upsample_bicubic2d_aa": ["self"],
    "upsample_nearest1d_backward": ["grad_output"],
    "upsample_linear1d_backward": ["grad_output"],
    "upsample_nearest3d": ["self"],
    "upsample_nearest3d_backward": ["grad_output"],
    "upsample_trilinear3d_backward": ["grad_output"],
    "upsample_bicubic2d_backward": ["grad_output"],
}
# By op, the arguments that are made contiguous in the format that the first of them suggests, which may be channels
# last (DilatedMaxPool*.cu, AveragePool2d.cu, UpSampleNearest2d.cu).
_IN_SUGGESTED_FORMAT = {
    "max_pool3d_with_indices": ["self"],
    "max_pool2d_with_indices": ["self"],
    "max_pool2d_with_indices_backward": ["self", "grad_output"],
    "upsample_nearest2d": ["self"],
    "_upsample_nearest_exact2d": ["self"],
    "avg_pool2d": ["self"],
    "avg_pool2d_backward": ["self", "grad_output"],
}


@scratch("cuda", *_CONTIGUOUS)
def contiguous_copies(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel copies each listed argument that is not contiguous."""
    for name in _CONTIGUOUS[call.name]:
        yield contiguous(call[name])


@scratch("cuda", "adaptive_max_pool2d", "adaptive_max_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_pooling(call: OpCall) -> Iterator[ScratchStep]:
    """A batch is made dense, while a single image is read through its strides (Adaptive*Pooling*.cu)."""
    tensor = call["self"]
    is_single_image = tensor.dim() == len(call["output_size"]) + 1
    if is_single_image:
        return
    reads_channels_last = call.name == "_adaptive_avg_pool2d"
    yield contiguous(tensor, suggested_format(tensor) if reads_channels_last else torch.contiguous_format)


@scratch("cuda", "segment_reduce")
def segment_reduce(call: OpCall) -> Iterator[ScratchStep]:
    """The data is made contiguous. The kernel reads both offsets and lengths, and makes whichever it was not given."""
    yield contiguous(call["data"])
    segments = call["lengths"] if call["offsets"] is None else call["offsets"]
    yield Temporary(segments.nbytes)


@scratch("cuda", "histc")
def histogram_range(call: OpCall) -> Iterator[ScratchStep]:
    """Without a range, the kernel asks for the input's `min` and `max`, which copy it (SummaryOps.cu)."""
    if call["min"] == call["max"]:
        yield contiguous(call["self"])


@scratch("cuda", *_IN_SUGGESTED_FORMAT)
def copies_in_suggested_format(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel copies each listed argument that is not contiguous in the format that the first suggests."""
    tensors = [call[name] for name in _IN_SUGGESTED_FORMAT[call.name]]
    memory_format = suggested_format(tensors[0])
    for tensor in tensors:
        yield contiguous(tensor, memory_format)
