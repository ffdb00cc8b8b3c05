"""A small random model with a large one's type, blocks and settings, to probe where no process holds the large one."""

import re
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.generic import is_flash_attention_requested

from shardpipe.partition.model.tasks import Task

_VOCAB, _HIDDEN, _HEADS = 32, 64, 4
_MAX_BYTES = 2**29

# The value given to a config's positive whole numbers, by the first pattern that fits the field's name.
_WIDTHS = {
    r".*vocab_size.*": _VOCAB,
    r"hidden_size|d_model|n_embd|emb_dim|lru_width|mamba_d_ssm": _HIDDEN,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|[nd]_inner|dff|dim_ff": 32,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*state_size|mamba_d_state|mamba_(n_heads|num_heads|d_head)": 8,
    r".*head_?dim|kv_channels|d_head|.*_lora_rank|hidden_size_per_layer_input": _HIDDEN // _HEADS,
    r"(.*_)?(n_heads?|num_(key_|value_)?heads|attention_heads)": _HEADS,
}
# The same for counts that must not grow: one expert or one head of keys can select other code.
_COUNTS = {
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|(.*_)?num_(key_value|kv)_heads|kv_n_heads": 2,
    r"n_group|(mamba_)?n_groups|topk_group": 1,
}


class NoNarrowModel(ValueError):
    """Only across ranks does this reach the user: elsewhere the real model can be probed."""


def narrow_model(config: PreTrainedConfig, dtype: torch.dtype = torch.float32, task: Task = Task.LM) -> PreTrainedModel:
    """On the CPU and in eval mode. A config gives the same weights in every process.

    It is in fp32, where small faults show, unless its attention is flash's, which runs only in the large one's `dtype`.
    """
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return _build(config, dtype if is_flash_attention_requested(config) else torch.float32, task)
    except Exception as error:
        raise NoNarrowModel(
            f"a {config.model_type} model cannot be split across ranks, because no small copy of it can be made to "
            f"check the split on ({error}). Split it in one process, without `mesh`."
        ) from error


def _build(config: PreTrainedConfig, dtype: torch.dtype, task: Task) -> PreTrainedModel:
    def build(device: str) -> PreTrainedModel:
        narrow = type(config).from_dict(_shrunk(config.to_dict()))
        narrow._attn_implementation = config._attn_implementation
        with torch.device(device):
            return task.auto_class(config, vision=True).from_config(narrow, dtype=dtype, trust_remote_code=False).eval()

    if build("meta").get_memory_footprint() > _MAX_BYTES:
        raise ValueError("some of its sizes have names that are not known here")
    torch.default_generator.manual_seed(0)
    model = build("cpu")
    for weight in model.parameters():
        if weight.is_floating_point():  # Gates and biases that start at 0 would hide a fault.
            weight.add_(torch.randn_like(weight), alpha=0.02)
    if config._attn_implementation in (None, "eager", "sdpa"):  # The others need a GPU.
        model(input_ids=torch.tensor([[3, 4]], device="cpu"), use_cache=False)  # Sizes that disagree fail only here.
    return model


def _shrunk(fields: dict[str, Any]) -> dict[str, object]:
    result = {name: _shrunk_field(name, value) for name, value in fields.items() if name != "quantization_config"}
    keys = fields.get("num_key_value_heads") or fields.get("num_kv_heads")
    if keys and keys == fields.get("num_attention_heads"):
        result |= {name: _HEADS for name in ("num_key_value_heads", "num_kv_heads") if name in fields}
    for name in {"word_embed_proj_dim", "embedding_size"} & set(fields):  # A difference means a projection.
        result[name] = _HIDDEN if fields[name] == fields.get("hidden_size") else _HIDDEN // 2
    if "kv_lora_rank" in fields:  # Latent attention works these out.
        result = {name: value for name, value in result.items() if name not in ("head_dim", "qk_head_dim")}
    if fields.get("model_type") == "mamba2":  # Its heads must fill the expanded width.
        result["num_heads"] = fields["expand"] * _HEADS
    if "long_factor" in fields:  # One for each pair of rotated features.
        pairs = int(_HIDDEN // _HEADS * fields.get("partial_rotary_factor", 1)) // 2
        result |= {name: fields[name][:pairs] for name in ("long_factor", "short_factor")}
    return result


def _shrunk_field(name: object, value: object) -> object:
    if isinstance(value, dict):
        return _shrunk(value)
    if isinstance(value, list):
        return [_shrunk_field(name, item) for item in value]
    if type(value) is not int or value <= 0 or not isinstance(name, str):
        return value
    if name.endswith(("token_id", "token_index")):
        return min(value, 1 if "pad" in name else 2)
    counts = (min(value, count) for pattern, count in _COUNTS.items() if re.fullmatch(pattern, name))
    widths = (width for pattern, width in _WIDTHS.items() if re.fullmatch(pattern, name))
    return next(counts, None) or next(widths, value)
