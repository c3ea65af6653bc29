"""Drawing random samples on a GPU. Paths are under aten/src/ATen/native/."""

from collections.abc import Iterator

import torch

from lightning_memsize.rehearsal.kernels.registry import (
    OpCall,
    Proceed,
    ScratchStep,
    Temporary,
    decomposition,
    outputs,
    scratch,
)


@decomposition("cuda", "multinomial")
def multinomial(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Distinct draws are the highest of the weights divided by noise (Distributions.cpp).

    Draws that may repeat take a copy of the weights, a normalised one and its running sum (cuda/MultinomialKernel.cu).
    torch 2.16 takes only two such tensors.
    """
    result = proceed()
    weights = call["self"]
    draws = call["num_samples"]
    if call["replacement"] and draws > 1:
        count = 3 if call.target.torch_version < (2, 16) else 2
        _copies = [torch.empty_like(weights) for _ in range(count)]
        return result
    scores = torch.empty_like(weights)
    if draws > 1:
        scores.topk(draws)
    return result


@outputs("cuda", "poisson")
def poisson(call: OpCall) -> torch.Tensor:
    """The result is contiguous whatever the rates are (cuda/Distributions.cpp)."""
    return call["self"].new_empty(call["self"].shape)


@scratch("cuda", "normal.Tensor_float")
def normal_around_means(call: OpCall) -> Iterator[ScratchStep]:
    """A second tensor like the result is made, only for its shape (DistributionTemplates.h)."""
    yield Temporary(call.result.nbytes)
