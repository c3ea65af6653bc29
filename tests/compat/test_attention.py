"""Each test fails when torch or transformers changes a private name in _compat/attention.py."""

import inspect

import torch
from torch.nn.attention import flex_attention
from transformers import PreTrainedModel, modeling_flash_attention_utils

from lightning_memsize._compat import attention


def parameter_names(function):
    return list(inspect.signature(function).parameters)


def test_flex_attention_reaches_its_op_through_a_global():
    assert getattr(flex_attention, attention.FLEX_OP) is torch.ops.higher_order.flex_attention
    assert attention.FLEX_OP in inspect.unwrap(flex_attention.flex_attention).__code__.co_names


def test_the_unfused_functions_take_their_arguments_in_the_order_that_we_pass_them():
    forward, backward = attention.unfused_flex()
    heads = ["query", "key", "value"]
    options = ["block_mask", "scale", "kernel_options", "score_mod_other_buffers", "mask_mod_other_buffers"]
    results = ["out", "logsumexp", "grad_out", "grad_logsumexp"]
    assert parameter_names(forward)[:9] == [*heads, "score_mod", *options]
    assert parameter_names(backward)[:14] == [*heads, *results, "fw_graph", "joint_graph", *options]


def test_torchs_flash_kernel_takes_the_layout_of_flash_attn():
    arguments = torch.ops.aten._flash_attention_forward.default._schema.arguments
    expected = ["cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal", "return_debug_mask"]
    assert [argument.name for argument in arguments[3:10]] == expected

    batch_size = 2
    head_count = 4
    head_size = 8
    query = torch.empty(batch_size, 16, head_count, head_size, dtype=torch.half, device="meta")
    key = torch.empty(batch_size, 32, head_count, head_size, dtype=torch.half, device="meta")
    output = attention.flash_attention(query, key, key, ends=(None, None), longest=(16, 32), dropout=0.0, causal=True)
    assert (output.shape, output.dtype) == (query.shape, torch.half)


def test_a_model_has_one_of_the_checks_for_flash_attention():
    assert any(hasattr(PreTrainedModel, name) for name in attention.FLASH_CHECK)


def test_the_flash_functions_are_laid_out_as_transformers_returns_them(monkeypatch):
    def same_length_kernel(q, k, v, causal=False):
        pass

    def packed_kernel(q, k, v, causal=False):
        pass

    utils = modeling_flash_attention_utils
    our_functions, our_preparers = attention.flash_functions(utils, same_length_kernel, packed_kernel)

    # transformers keeps what it has loaded in globals, which monkeypatch will put back.
    for name, value in list(vars(utils).items()):
        if name.endswith("_fn") or name == "_loaded_implementation":
            monkeypatch.setattr(utils, name, value)
    monkeypatch.setattr(utils, "_lazy_imports", lambda *args, **kwargs: our_functions)
    functions, preparers = utils.lazy_import_flash_attention("an implementation that is not loaded yet")

    assert functions == our_functions
    assert (utils._flash_fn, utils._flash_varlen_fn) == (same_length_kernel, packed_kernel)
    assert (utils._pad_fn, utils._unpad_fn) == (utils._pad_input, utils._unpad_input)
    # Partial functions cannot be compared, but they print their function and their arguments.
    assert repr(preparers) == repr(our_preparers)
