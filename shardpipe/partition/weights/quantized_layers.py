"""Layers whose weights stay packed, in backward too. Each keeps the checkpoint's names for its tensors."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from shardpipe.compat.mixins import Mixin, mix_in
from shardpipe.compat.quantizers import is_torchao, mixes_rows, with_tensors
from shardpipe.compat.transforms import needs_plain_ops
from shardpipe.compat.unpacking import expert_gate, unpack_fp8, unpack_layer
from shardpipe.kernels.mxfp4 import unpack_mxfp4
from shardpipe.kernels.packed_linear import packed_grouped_linear, packed_linear
from shardpipe.partition.model.anatomy import base_model
from shardpipe.partition.model.tasks import task_of
from shardpipe.partition.weights.heads import check_task

_MXFP4_BLOCK = 32  # Values that share a scale. Two lie in a byte.
_CALLING_ADAPTERS = ("LORA", "IA3", "LOHA", "OFT")  # These call their base layer, and never compute with its weight.
_MOST_UNPACKED = 2**28  # Weights at a time. Larger layers are unpacked a slice of their outputs at a time.


class Packed(Mixin):
    """Its gradient is ours, whatever the quantizer says of its own."""


class OwnKernel(Packed, nn.Linear):
    """For bitsandbytes and torchao, whose backward would hold the weight, or lacks.

    The forward stays theirs, unless it mixes rows. Then the weight is unpacked for it, and the input is not rounded.
    """

    def forward(self, x: Tensor) -> Tensor:
        kernel = None if mixes_rows(self) else super().forward
        if kernel is not None and (not torch.is_grad_enabled() or self.weight.requires_grad):
            return kernel(x)
        packed: list[Tensor] = []

        def take(tensor: Tensor) -> Tensor:
            packed.append(tensor)
            return torch.empty_like(tensor, device="meta")

        unpack = partial(_unpack_like, with_tensors(self, take, skip=self.bias))
        return packed_linear(x, packed, unpack, self.bias, kernel)


def _unpack_like(outline: nn.Linear, packed: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    tensors = iter(packed)
    return unpack_layer(with_tensors(outline, lambda _: next(tensors), skip=outline.bias)).to(dtype)


class Fp8Linear(Packed, nn.Linear):
    block_size: Sequence[int] | None
    weight_scale_inv: Tensor

    def forward(self, x: Tensor) -> Tensor:
        weight, scales, unpack = self.weight, self.weight_scale_inv, partial(unpack_fp8, self.block_size)
        groups = getattr(self, "n_groups", None)
        if groups is None:
            return packed_linear(x, (weight, scales), unpack, self.bias)
        parts = zip(x.unbind(-2), weight.chunk(groups), scales.chunk(groups), strict=True)
        y = torch.stack([packed_linear(part, packed, unpack) for part, *packed in parts], -2)
        return y if self.bias is None else y + self.bias.view(groups, -1)


class _Experts(Packed):
    """One expert is unpacked at a time."""

    def product(self, name: str, expert: int, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`chosen` and `shares` are [tokens, experts for each]."""
        order = chosen.flatten().argsort(stable=True)
        counts = [len(order)] if hidden.is_meta else chosen.flatten().bincount().tolist()  # The planner has no values.
        first, outputs = "gate_up_proj" if getattr(self, "has_gate", True) else "up_proj", []
        for expert, x in enumerate(hidden[order // chosen.shape[1]].split(counts)):
            if len(x):
                outputs.append(self.product("down_proj", expert, expert_gate(self, self.product(first, expert, x))))
        by_token = torch.cat(outputs)[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * shares[..., None]).sum(1).to(hidden.dtype)


class Fp8Experts(_Experts):
    block_size: Sequence[int] | None

    def product(self, name: str, expert: int, x: Tensor) -> Tensor:
        packed = getattr(self, name)[expert], getattr(self, f"{name}_scale_inv")[expert]
        return packed_linear(x, packed, partial(unpack_fp8, self.block_size))


class Mxfp4Experts(_Experts):
    """All experts are unpacked together, so the host neither loops over them nor waits to learn which were chosen."""

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        if needs_plain_ops(hidden):  # A grouped product has no rule for torch's transforms.
            return super().forward(hidden, chosen, shares)
        experts, order = chosen.flatten().sort(stable=True)
        x, kind = hidden[order // chosen.shape[1]], hidden.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            x = x.to(torch.get_autocast_dtype(kind))
        gated = expert_gate(self, self._products("gate_up_proj", experts, x))
        by_token = self._products("down_proj", experts, gated.to(x.dtype))[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * shares[..., None]).sum(1).to(hidden.dtype)

    def _products(self, name: str, experts: Tensor, x: Tensor) -> Tensor:
        """Each row of `x` times the weight of its entry in `experts`, which is sorted."""
        blocks, scales, bias = (getattr(self, f"{name}_{part}") for part in ("blocks", "scales", "bias"))
        numbers = torch.arange(len(blocks), device=x.device)
        if len(x) < len(blocks) and not torch.is_grad_enabled():  # As in decoding: most experts have no token.
            blocks, scales, ends = blocks[experts], scales[experts], (numbers[: len(x)] + 1).int()
        else:
            ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        outputs = max(_MOST_UNPACKED // (2 * blocks[:, 0].numel()) // _MXFP4_BLOCK, 1) * _MXFP4_BLOCK
        parts = zip(blocks.split(outputs, 1), scales.split(outputs, 1), strict=True)
        products = [packed_grouped_linear(x, ends, packed, unpack_mxfp4) for packed in parts]
        return (products[0] if len(products) == 1 else torch.cat(products, 1)) + bias[experts].to(x.dtype)

    def product(self, name: str, expert: int, x: Tensor) -> Tensor:
        blocks, scales, bias = (getattr(self, f"{name}_{part}")[expert] for part in ("blocks", "scales", "bias"))
        return packed_linear(x, (blocks, scales), unpack_mxfp4, bias)


def as_mxfp4(experts: nn.Module) -> None:
    """Turn gpt-oss's experts, on `meta`, into packed ones."""
    for name in ("gate_up_proj", "down_proj"):
        count, inputs, outputs = getattr(experts, name).shape
        delattr(experts, name)
        shape = count, outputs, inputs // _MXFP4_BLOCK
        for part, size in (("blocks", (*shape, _MXFP4_BLOCK // 2)), ("scales", shape)):
            empty = torch.empty(size, dtype=torch.uint8, device="meta")
            experts.register_parameter(f"{name}_{part}", nn.Parameter(empty, requires_grad=False))
    vars(experts)["_is_hf_initialized"] = True  # Or transformers would look for the unpacked weights.
    mix_in(experts, Mxfp4Experts)


def keep_packed(model: nn.Module, *, with_bitsandbytes: bool = False) -> None:
    """Give `OwnKernel` to torchao's layers and to those that mix rows. Others of bitsandbytes need it only to leave."""
    for layer in model.modules():
        # Reading a parametrized weight would compute it, and spectral norm takes a step each time.
        if isinstance(layer, nn.Linear) and not isinstance(layer, Packed) and not is_parametrized(layer, "weight"):
            is_bitsandbytes = type(layer.weight).__module__.startswith("bitsandbytes.")
            is_packed = is_bitsandbytes and not vars(layer.weight).get("has_fp16_weights")
            if is_torchao(layer.weight) or (is_packed and (with_bitsandbytes or mixes_rows(layer))):
                mix_in(layer, OwnKernel)
            elif mixes_rows(layer):
                raise ValueError(
                    "with `llm_int8_has_fp16_weight`, LLM.int8 lets an outlier in one row change the results of the "
                    "others: leave it out, or set `llm_int8_threshold=0`."
                )


def reads_weights(peft_config: object) -> bool:
    """Such an adapter would take an FP8 weight without its scales."""
    fields = vars(peft_config)
    if getattr(peft_config, "is_prompt_learning", False):
        return False
    is_variant = fields.get("use_dora") or fields.get("kasa_config")
    is_plain = not is_variant and fields.get("init_lora_weights", True) in (True, False, "gaussian")
    return not (is_plain and fields["peft_type"] in _CALLING_ADAPTERS)


def check_adapters(model: nn.Module) -> None:
    """For those that `from_pretrained` did not add."""
    is_on_fp8 = any(isinstance(layer._modules.get("base_layer"), Fp8Linear) for layer in model.modules())
    holders = (vars(part).get(name, {}) for part in model.modules() for name in ("peft_config", "_peft_config"))
    for config in (config for holder in holders for config in (holder or {}).values()):
        check_task(config, task_of(base_model(model)))
        if is_on_fp8 and reads_weights(config):
            raise ValueError(
                f"this {type(config).__name__} may read a weight that is packed as FP8: use plain LoRA, "
                "or load the model with `quantization_config=FineGrainedFP8Config(dequantize=True)`."
            )
