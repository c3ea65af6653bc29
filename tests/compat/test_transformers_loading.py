import inspect

from transformers import PreTrainedModel, modeling_utils

from lightning_memsize._compat.transformers_loading import FIND_FILES, HUB_KERNELS, LOAD, SPREAD


def test_from_pretrained_goes_through_each_name():
    assert {FIND_FILES, HUB_KERNELS, LOAD, SPREAD} <= set(PreTrainedModel.from_pretrained.__code__.co_names)
    assert list(inspect.signature(getattr(PreTrainedModel, LOAD)).parameters)[:2] == ["model", "state_dict"]
    assert list(inspect.signature(getattr(modeling_utils, SPREAD)).parameters)[:2] == ["model", "device_map"]
