"""What loading does for quantized and offloaded models, beside reading tensors."""

import dataclasses
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from shardpipe.partition.planning.units import format_bytes
from shardpipe.partition.weights.offloaded import large_tensors, send_away
from shardpipe.partition.weights.quantized_formats import Quantization
from shardpipe.partition.weights.quantized_layers import keep_packed
from shardpipe.partition.weights.sources import Source

if TYPE_CHECKING:
    from transformers.modeling_utils import LoadStateDictConfig
    from transformers.quantizers import HfQuantizer
    from transformers.utils.loading_report import LoadStateDictInfo


@dataclasses.dataclass
class LoadingSteps:
    source: Source
    ours: Quantization | None  # If transformers is not told of it, because we have our own layers for it.
    absent: Mapping[str, nn.Module]  # Other ranks' quantized parts, as outlines. A quantizer cannot load onto `meta`.
    offloaded: Sequence[str]
    offload: str | None
    adapter_has_head: bool
    _quantizer: "HfQuantizer | None" = None
    _written_bytes: int = 0
    _sent: set[str] = dataclasses.field(default_factory=set)

    def before_weights(self, model: PreTrainedModel, settings: "LoadStateDictConfig") -> "LoadStateDictConfig":
        self._quantizer = None if self.ours is None else self.ours.pack(model)
        if self._quantizer is not None:
            mapping = get_model_conversion_mapping(model, self.source.options.get("key_mapping"), self._quantizer)
            settings = dataclasses.replace(settings, hf_quantizer=self._quantizer, weight_mapping=mapping)
        for name in self.absent:
            model.set_submodule(name, nn.Identity())
        return settings

    def between_blocks(self, model: PreTrainedModel) -> None:
        """Each block leaves once it is whole, so that a quantized or converted model is never all in memory."""
        for name in (name for name in self.offloaded if name not in self._sent):
            block = model.get_submodule(name)
            if self.offload is not None and not any(weight.is_meta for weight in block.parameters()):
                self._written_bytes += send_away(large_tensors(block), self.offload)
                self._sent.add(name)

    def after_weights(self, model: PreTrainedModel, report: "LoadStateDictInfo") -> None:
        self.between_blocks(model)
        inside = tuple(f"{name}." for name in self.absent)
        report.unexpected_keys -= {
            key for key in report.unexpected_keys if any(name in f"{model.base_model_prefix}.{key}" for name in inside)
        }

    def new_weights(self, names: set[str]) -> None:
        if names and not self.adapter_has_head:
            warnings.warn(
                f"{self.source.name!r} has no {', '.join(sorted(names))}, so the head is new and random: train it "
                'before you use its scores, with `trainable` or an adapter whose `task_type` is "SEQ_CLS".',
                stacklevel=2,
            )

    def finish(self, model: PreTrainedModel) -> None:
        for name, outline in self.absent.items():
            model.set_submodule(name, outline)
        if self._quantizer is not None:
            model.hf_quantizer = self._quantizer
            self._quantizer.postprocess_model(model)
        elif self.ours is not None:
            model.config.quantization_config = self.ours.config
        keep_packed(model)
        if self._written_bytes:
            warnings.warn(
                f"{format_bytes(self._written_bytes)} of the offloaded weights wait in temporary files in "
                f"{tempfile.gettempdir()}, because loading cast, merged or quantized them. Set TMPDIR if that folder "
                "is in memory.",
                stacklevel=2,
            )
