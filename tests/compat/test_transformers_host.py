"""Each test fails when transformers changes a private name in _compat/transformers_host.py."""

import inspect
import re

from transformers import GenerationMixin, masking_utils
from transformers.integrations import sdpa_attention

from lightning_memsize._compat.transformers_host import BEAMS_GO_ON, accelerator_flags


def test_every_flag_for_an_accelerator_is_found(monkeypatch):
    flags = set()
    for module in (sdpa_attention, masking_utils):
        for name in list(vars(module)):
            if re.fullmatch(r"_is_torch_\w+_available", name):
                monkeypatch.setattr(module, name, True)
                flags.add((module, name))
    assert {module for module, _ in flags} == {sdpa_attention, masking_utils}
    assert set(accelerator_flags()) == flags

    for module, name in flags:
        monkeypatch.setattr(module, name, False)
    assert list(accelerator_flags()) == []


def test_a_beam_search_asks_one_method_whether_to_go_on():
    assert hasattr(GenerationMixin, BEAMS_GO_ON)
    assert BEAMS_GO_ON in inspect.unwrap(GenerationMixin._beam_search).__code__.co_names
