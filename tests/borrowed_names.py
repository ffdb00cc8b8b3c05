"""Names of other libraries that the package looks up with a default, or writes. A rename would raise no error."""

import inspect
import re
from importlib import import_module

# By the module that gives them their meaning.
BORROWED = {
    "torch.nn.modules.module": "_compiled_call_impl",
    "torch.nn.modules.batchnorm": "track_running_stats",
    "torch.utils._python_dispatch": "_mode_key __tensor_flatten__",
    "torch._dynamo.eval_frame": "_orig_mod _torchdynamo_orig_callable",
    "torch.distributed.optim.apply_optimizer_in_backward": "_in_backward_optimizers",
    "accelerate.hooks": "_hf_hook",
    "transformers.configuration_utils": "_attn_implementation_internal",
    "transformers.modeling_utils": """_hf_peft_config_loaded _is_hf_initialized _load_pretrained_model
        hf_quantizer""",
    "transformers.modeling_rope_utils": "rope_type original_max_seq_len max_seq_len_cached original_inv_freq inv_freq",
    "transformers.core_model_loading": "_weight_conversions operations reverse_op",
    "transformers.utils.output_capturing": "_output_capturing_hooks_installed",
    "transformers.integrations.finegrained_fp8": "_deepgemm_disabled has_gate n_groups",
    "transformers.models.doge.modeling_doge": "keep_window_size",
    "transformers.models.mixtral.modeling_mixtral": "aux_loss router_aux_loss_coef",
    "transformers.models.opt.modeling_opt": "layerdrop",
    "transformers.models.qwen3_vl.modeling_qwen3_vl": "rope_deltas get_rope_index get_image_features image_token_id",
    "transformers.models.recurrent_gemma.modeling_recurrent_gemma": "_setup_cache",
    "peft.peft_model": "active_peft_config",
    "peft.tuners.tuners_utils": "_active_adapter _disable_adapters merged_adapters",
    "peft.tuners.adalora.config": "orth_reg_weight",
    "peft.tuners.lora.config": "alora_invocation_tokens target_parameters",
    "peft.tuners.lora.layer": "_activate_lora scaling adapter_names alora_offsets",
    "peft.utils.other": "_active_adapter _disable_adapters",
    "bitsandbytes.nn.modules": "quant_state has_fp16_weights support_avx512bf16_for_cpu packing_format_for_cpu",
    "triton.runtime.autotuner": "nargs restore_copies",
}


def missing_names():
    """Those that the installed libraries' sources no longer hold."""
    words = {module: set(re.findall(r"\w+", inspect.getsource(import_module(module)))) for module in BORROWED}
    return [
        f"{module}: {name}" for module, names in BORROWED.items() for name in names.split() if name not in words[module]
    ]
