"""A quantized layer moves with everything that its kernel reads."""

import pytest
import torch
from transformers.integrations.finegrained_fp8 import FP8Linear

from shardpipe.engine.runtime.transfer import move_weight
from shardpipe.partition.model.placement import place


def move(layer, device):
    place([(layer, torch.device(device))], move_weight)


@pytest.mark.parametrize("is_repacked", [False, True])
def test_a_4_bit_layer_takes_its_scales_along(devices, is_repacked):
    bnb = pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    layer = bnb.nn.Linear4bit(64, 64, quant_type="nf4", compress_statistics=not is_repacked).to("cpu")
    weight, state = layer.weight, layer.weight.quant_state
    packed, expected = weight.data.clone(), bnb.functional.dequantize_4bit(weight.data, state)
    if is_repacked:  # As a forward does on a CPU with AVX512-BF16.
        weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, state)
    move(layer, devices[1])
    nested = [state.offset, state.state2.absmax, state.state2.code] if state.nested else []
    assert {str(x.device) for x in (weight, state.absmax, state.code, *nested)} == {devices[1]}
    assert layer.weight is weight and layer.quant_state is weight.quant_state
    assert torch.equal(weight.data.cpu(), packed)
    move(layer, "cpu")
    if not is_repacked:  # That rounds the scales to bf16.
        assert torch.equal(bnb.functional.dequantize_4bit(weight.data, state), expected)


@pytest.mark.parametrize("has_run", [False, True])
def test_an_8_bit_layer_takes_its_scales_along_and_keeps_one_weight(devices, has_run):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")
    if has_run:
        layer.init_8bit_state()
    move(layer, devices[1])
    holder = layer.state if has_run else layer.weight
    assert str(holder.SCB.device) == devices[1]
    assert holder.CB.data_ptr() == layer.weight.data_ptr()


@pytest.mark.parametrize("second", [0, 1])
def test_fp8_layers_on_two_gpus_give_up_deepgemm(devices, second):
    layers = [FP8Linear(8, 8), FP8Linear(8, 8)]
    place(zip(layers, map(torch.device, (devices[0], devices[second])), strict=True), move_weight)
    assert [layer._deepgemm_disabled for layer in layers] == [devices[0] != devices[second]] * 2
