"""A stand-in for the flash-attn package, under transformers' own code for it."""

import torch
from transformers import PreTrainedModel
from transformers import modeling_flash_attention_utils as utils


def flash(query, key, value, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """[rows, tokens, heads, size]. The last query sees the last key."""
    if query.itemsize != 2:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    behind = torch.arange(key.shape[1] - query.shape[1], key.shape[1])[:, None] - torch.arange(key.shape[1])
    mask = (behind >= 0) & ((behind <= window_size[0]) | (window_size[0] < 0))
    heads_first = (x.transpose(1, 2).float() for x in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=softmax_scale, enable_gqa=True)
    return output.transpose(1, 2).to(query.dtype).contiguous()


def flash_varlen(
    query,
    key,
    value,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max(queries), max(keys)) == (max_seqlen_q, max_seqlen_k)
    rows = zip(query[None].split(queries, 1), key[None].split(keys, 1), value[None].split(keys, 1), strict=True)
    return torch.cat([flash(*row, dropout_p, softmax_scale, causal, window_size)[0] for row in rows])


def pretend_flash(monkeypatch):
    process = utils._lazy_define_process_function(flash_varlen)
    functions = {"_flash_fn": flash, "_flash_varlen_fn": flash_varlen, "_process_flash_kwargs_fn": process}
    functions |= {"_pad_fn": utils._pad_input, "_unpad_fn": utils._unpad_input}
    for name, value in (functions | {"_loaded_implementation": "flash_attention_2"}).items():
        monkeypatch.setattr(utils, name, value)
    monkeypatch.setattr(PreTrainedModel, "_check_and_adjust_attn_implementation", lambda _, name, *_a, **_k: name)
