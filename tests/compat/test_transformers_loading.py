"""Each test fails when transformers or diffusers changes a private name in _compat/transformers_loading.py."""

import inspect

import transformers
from packaging.version import Version
from transformers import PreTrainedModel, modeling_utils

from lightning_memsize._compat import transformers_loading as names
from lightning_memsize._compat.transformers_loading import FIND_FILES, HUB_KERNELS, LOAD, SPREAD


def test_from_pretrained_goes_through_each_name():
    called = set(PreTrainedModel.from_pretrained.__code__.co_names)
    assert {FIND_FILES, LOAD, SPREAD} <= called
    assert HUB_KERNELS in called or Version(transformers.__version__) < Version("5.27")
    assert list(inspect.signature(getattr(PreTrainedModel, LOAD)).parameters)[:2] == ["model", "state_dict"]
    assert list(inspect.signature(getattr(modeling_utils, SPREAD)).parameters)[:2] == ["model", "device_map"]


def test_that_of_diffusers_goes_through_each_name():
    from diffusers import DiffusionPipeline, ModelMixin

    called = set(inspect.unwrap(ModelMixin.from_pretrained.__func__).__code__.co_names)
    assert {*names.DIFFUSERS_FIND_INDEX, names.DIFFUSERS_FIND_FILE, names.DIFFUSERS_SPREAD, names.LOAD} <= called
    loader = getattr(ModelMixin, names.LOAD)
    first = ["model", "state_dict", "resolved_model_file", "pretrained_model_name_or_path", "loaded_keys"]
    assert list(inspect.signature(loader).parameters)[:5] == first
    assert names.WARM_UP[1] in loader.__code__.co_names and hasattr(modeling_utils, names.WARM_UP[0])
    assert names.PIPELINE_VARIANTS in inspect.unwrap(DiffusionPipeline.from_pretrained.__func__).__code__.co_names
