"""Tiny checkpoints in each quantized format, and the same weights unpacked by the quantizer's own code."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config, TorchAoConfig

from tests.tiny_models import tiny_model

_FP8_BLOCK = 32


def config_of(name):
    if name == "int8":
        return TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    pytest.importorskip("bitsandbytes")
    if name == "llm.int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=name == "nested")


def checkpoint(folder, name, model_type="llama", **config):
    """Saves a model in a format. Returns the keywords with which it is then loaded packed, and the unpacked model."""
    tiny_model("gpt_oss" if name == "mxfp4" else model_type, **{"intermediate_size": 256} | config).save_pretrained(
        folder
    )
    if name in ("fp8", "mxfp4"):
        _rewrite(Path(folder), _as_fp8 if name == "fp8" else _as_mxfp4)
        unpacking = (FineGrainedFP8Config if name == "fp8" else Mxfp4Config)(dequantize=True)
        unpacked = AutoModelForCausalLM.from_pretrained(folder, quantization_config=unpacking)
        return {}, unpacked.float().requires_grad_(False)
    options = {"quantization_config": config_of(name)}
    unpacked = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for path, layer in AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options).named_modules():
        if isinstance(layer, torch.nn.Linear) and path != "lm_head":
            weight = unpacked.get_submodule(path).weight
            weight.copy_(_unpacked(layer.weight).T if model_type == "gpt2" else _unpacked(layer.weight))
    return options, unpacked


def _unpacked(weight):
    if hasattr(weight, "quant_state"):
        return pytest.importorskip("bitsandbytes").functional.dequantize_4bit(weight.data, weight.quant_state)
    return weight.data * weight.SCB[:, None] / 127 if hasattr(weight, "SCB") else weight.dequantize()


def file_bytes(folder):
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))


def _rewrite(folder, convert):
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    config["quantization_config"] = convert(tensors)
    save_file({key: x.clone() for key, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def _as_fp8(tensors):
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        blocks = tensors[key].unflatten(1, (-1, _FP8_BLOCK)).unflatten(0, (-1, _FP8_BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[key] = (blocks / scales).to(torch.float8_e4m3fn).view(tensors[key].shape)
        tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0]
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [_FP8_BLOCK] * 2}


def _as_mxfp4(tensors):
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(119, 122, shape, generator=generator, dtype=torch.uint8)
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
