"""Tiny random models of any causal LM type, made by shrinking the type's default config."""

import copy
import dataclasses

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, Cache, PreTrainedConfig

CORE_TYPES = [
    *("gpt2", "gptj", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gemma2"),
    *("gemma3_text", "phi3", "opt", "bloom", "falcon", "olmo2", "granite", "cohere", "gpt_oss", "qwen3_next"),
]
NEVER_PACKED = {"bloom", "qwen3_next"}  # Of those types.
VOCAB, HIDDEN, BLOCKS = 128, 64, 4

# The value given to each integer field of a config, by the field's name.
_SIZES = {
    VOCAB: """vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size pronunciation_vocab_size
        shape_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab""",
    96: """max_position_embeddings n_positions n_ctx max_seq_len context_length max_target_positions
        model_max_length original_max_position_embeddings""",
    HIDDEN: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        input_embedding_size output_embedding_size mamba_d_ssm ple_embed_dim""",
    32: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size ffn_dim
        decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff dim_ff d_inner feed_forward_size""",
    16: """head_dim v_head_dim swa_head_dim global_head_dim index_head_dim indexer_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim kv_channels dim_head d_head mamba_d_head mamba_head_dim
        mamba_headdim q_lora_rank kv_lora_rank o_lora_rank hidden_size_per_layer_input router_hidden_size
        pronunciation_embed_dim shape_embed_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_n_heads
        mamba_num_heads chunk_size mamba_chunk_size hc_lowrank laurel_rank adapter_rank gated_norm_rank""",
    # Blocks, heads, experts, and a window that is shorter than the rows of the tests.
    4: """num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers encoder_layers num_decoder_layers
        num_encoder_layers num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads
        linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads indexer_n_heads index_topk
        num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num
        sliding_window sliding_window_size window_size attention_window_size attention_chunk_size""",
    2: """num_key_value_heads swa_num_key_value_heads max_window_layers
        num_experts_per_tok moe_topk moe_k top_k_experts""",
    1: "n_group n_groups mamba_n_groups topk_group first_k_dense_replace depth",
}
_SIZE_OF = {field: size for size, fields in _SIZES.items() for field in fields.split()}

_ALWAYS_SET = ("head_dim", "num_key_value_heads", "intermediate_size")  # By default None, or one for each block.

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": [_SLIDING, _FULL] * 2}
_MULTIPLIERS = {"logits_scaling": 8.0, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
_ZAMBA = {"layers_block_type": [_LINEAR, "hybrid"] * 2, "use_mamba_kernels": False, "num_key_value_heads": 4}
# What shrinking alone leaves invalid, and settings whose defaults would hide a fault.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_head": 8, "lm_head_multiplier": 0.25, "embedding_multiplier": 5.0},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"layer_types": [_SLIDING, _FULL] * 2},
    "gemma3n_text": {**_SHARED_KEYS, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _SHARED_KEYS,
    "gemma4_unified_text": _SHARED_KEYS,
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": _MULTIPLIERS,
    "granitemoe": _MULTIPLIERS,
    "granitemoeshared": _MULTIPLIERS,
    "granitemoehybrid": {**_MULTIPLIERS, "layer_types": [_LINEAR, _FULL] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", _FULL] * 2},
    "lfm2_moe": {"layer_types": ["conv", _FULL] * 2},
    "longcat_flash": {"num_hidden_layers": 8, "head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"attn_layers": ["local"] * 4, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk_fields(default):
    depth = getattr(default, "num_hidden_layers", None)
    fields = {}
    for field in dataclasses.fields(default):
        name = field.name
        try:
            value = getattr(default, name, None)
        except Exception:  # A few configs raise for a field that differs from layer to layer.
            value = field.default
        if isinstance(value, PreTrainedConfig):
            fields[name] = {**shrunk_fields(value), "model_type": value.model_type}
        elif name in _SIZE_OF and (type(value) is int or name in _ALWAYS_SET):
            fields[name] = _SIZE_OF[name]
        elif name.endswith("token_id") and value is not None:
            fields[name] = 1 if "pad" in name else 2
        elif name == "num_attention_heads_per_layer":
            fields[name] = [4] * BLOCKS
        elif isinstance(value, list | tuple) and len(value) == depth and depth > BLOCKS:
            kinds = [kind for i, kind in enumerate(value) if kind not in value[:i]]
            fields[name] = (kinds * BLOCKS)[:BLOCKS]
        elif name == "is_decoder":
            fields[name] = True
    if "kv_lora_rank" in fields:  # Latent attention has no grouped keys, and works out its own head size.
        fields["num_key_value_heads"] = 4
        fields.pop("head_dim", None)
    return fields | _SPECIAL.get(default.model_type, {})


def tiny_config(model_type, **overrides):
    config_class = CONFIG_MAPPING[model_type]
    fields = shrunk_fields(config_class())
    overrides = {config_class.attribute_map.get(name, name): value for name, value in overrides.items()}
    return config_class(**copy.deepcopy(fields | overrides))


def tiny_model(model_type, **overrides):
    """In fp32 and eval mode, with every weight trainable. The same arguments give the same weights."""
    return randomized(AutoModelForCausalLM, tiny_config(model_type, **overrides))


def randomized(auto_class, config):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = auto_class.from_config(config, dtype=torch.float32)
        for weight in model.parameters():
            if weight.is_floating_point():  # Gates and biases that start at 0 would hide a fault.
                weight.add_(0.05 * torch.randn_like(weight))
    return model.eval()


def skip_if_absent(model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")


forks_state = pytest.mark.skipif(
    not hasattr(Cache, "get_conv_state"), reason="this transformers' recurrent layers read their cache's insides"
)
