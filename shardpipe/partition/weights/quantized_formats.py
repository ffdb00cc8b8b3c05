"""The formats whose packed size is known from a config, and giving a model on `meta` their layers."""

import copy
import warnings
from dataclasses import dataclass
from importlib.util import find_spec

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoHfQuantizer, AutoQuantizationConfig, HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from shardpipe.compat.mixins import mix_in
from shardpipe.compat.quantizers import is_quantized, quantize_on_meta
from shardpipe.partition.weights.quantized_layers import Fp8Experts, Fp8Linear, as_mxfp4, keep_packed

_EXTRAS = {"bitsandbytes": ("bitsandbytes", "accelerate"), "torchao": ("torchao",)}  # With what each brings.
_OURS = ("fp8", "mxfp4")  # transformers runs these with kernels from the Hub, or else unpacks them for good.


@dataclass(frozen=True)
class Quantization:
    config: QuantizationConfigMixin
    is_stored: bool  # The checkpoint is packed already.

    @property
    def method(self) -> str:
        return getattr(self.config.quant_method, "value", self.config.quant_method)

    @property
    def has_our_layers(self) -> bool:
        return self.method in _OURS and not self.config.dequantize

    def unpacked(self) -> "Quantization":
        """For transformers to unpack as it loads."""
        config = copy.deepcopy(self.config)
        config.dequantize = True
        return Quantization(config, self.is_stored)

    def pack(self, model: PreTrainedModel) -> HfQuantizer | None:
        """Put in the layers that loading will fill. Returns the quantizer that knows how, unless none is needed."""
        if self.method == "mxfp4":
            skipped = HfQuantizer.get_modules_to_not_convert(model, self.config.modules_to_not_convert)
            for name, module in model.named_modules():
                if type(module).__name__ == "GptOssExperts" and _is_converted(name, skipped):
                    as_mxfp4(module)
            return None
        # The others' layers are only outlined here, which is done by quantizing them.
        is_stored = self.is_stored and self.has_our_layers
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(self.config), pre_quantized=is_stored)
        if not self.has_our_layers:
            quantizer.validate_environment(device_map=None, weights_only=True)
        quantizer.preprocess_model(model=model, dtype=model.dtype, device_map=None, checkpoint_files=None)
        for module in model.modules() if self.has_our_layers else ():
            if type(module).__name__.startswith("FP8") and not isinstance(module, nn.Embedding):
                mix_in(module, Fp8Linear if isinstance(module, nn.Linear) else Fp8Experts)
                module.requires_grad_(False)
        return quantizer

    def pack_outline(self, model: PreTrainedModel) -> None:
        """Give a model on `meta` the tensors that it has once it is loaded."""
        quantizer = self.pack(model)
        if quantizer is not None and not self.has_our_layers:
            quantize_on_meta(model, quantizer)
            keep_packed(model)
        if not self.is_stored and not any(map(is_quantized, model.modules())):
            raise ValueError(
                f"`quantization_config` ({self.method}) fits no layer of {type(model).__name__}: "
                "choose another format, such as NF4, or skip fewer modules."
            )
        plain = (part for name, part in model.named_modules() if name.endswith("experts") and not is_quantized(part))
        if not self.is_stored and any(x.ndim == 3 for part in plain for x in part.parameters(recurse=False)):
            warnings.warn(
                f"{self.method} leaves the experts of {type(model).__name__} unpacked, and they are most of its "
                "weights: use `FineGrainedFP8Config()`, a checkpoint in FP8 or MXFP4, or `offload=`.",
                stacklevel=2,
            )


def find_quantization(config: PreTrainedConfig, given: object = None) -> Quantization | None:
    """None also for a format that is left to transformers, and planned as if it were not packed."""
    stored = stored_quantization(config)
    if given is not None and not isinstance(given, QuantizationConfigMixin | dict):
        raise TypeError(f"`quantization_config` is {given!r}, but must be one such as a `BitsAndBytesConfig`.")
    if stored is not None and not AutoHfQuantizer.supports_quant_method(_as_dict(stored)):
        stored = None
    chosen = given if stored is None else stored
    if chosen is None:
        return None
    method = _as_dict(chosen).get("quant_method") or "bitsandbytes"  # Its early checkpoints name none.
    method = getattr(method, "value", method)
    wants_unpacked = any(_as_dict(each).get("dequantize") for each in (given, stored) if each and method in _OURS)
    if method not in (*_EXTRAS, *_OURS) or wants_unpacked or (method == "mxfp4" and stored is None):
        return None
    if not all(map(find_spec, _EXTRAS.get(method, ()))):
        raise ImportError(f"this quantization needs {method}: run `pip install 'shardpipe[{method}]'`.")
    parsed = AutoQuantizationConfig.from_dict(copy.deepcopy(chosen)) if isinstance(chosen, dict) else chosen
    if stored is not None and given is not None and (method in _OURS and type(given) is not type(parsed)):
        raise ValueError(f"the checkpoint is quantized already, as {method}: leave `quantization_config` out.")
    return Quantization(parsed, is_stored=stored is not None)


def stored_quantization(config: PreTrainedConfig) -> object:
    holders = (config, config.get_text_config(decoder=True))
    return next((found for each in holders if (found := getattr(each, "quantization_config", None))), None)


def _as_dict(config: object) -> dict[str, object]:
    return config if isinstance(config, dict) else vars(config)


def _is_converted(name: str, skipped: list[str]) -> bool:
    from transformers.quantizers.quantizers_utils import should_convert_module

    return should_convert_module(name, skipped)
