"""Quantized weights are planned at their packed size, stay packed, and pass the unpacked weights' gradient."""

import copy
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, TorchAoConfig

from shardpipe import ShardedModel, make_plan
from shardpipe.cli.quantize import quantization_config
from shardpipe.compat.quantizers import misshapes_expert_scales, own_tensors, size_of
from shardpipe.kernels.mxfp4 import unpack_mxfp4
from shardpipe.partition.weights import quantized_formats as formats
from shardpipe.partition.weights import quantized_layers
from shardpipe.partition.weights.quantized_layers import reads_weights
from tests.oracle import assert_close, assert_exact, make_batch, make_prompt, rows_alone, with_embeds
from tests.quantizing import checkpoint, config_of, file_bytes
from tests.tiny_models import tiny_config, tiny_model

pytestmark = pytest.mark.filterwarnings("error::shardpipe.SlowPathWarning")
EXACT = [("nf4", "llama"), ("nested", "gpt2"), ("int8", "llama"), ("fp8", "llama"), ("fp8", "qwen3_moe"), ("mxfp4", "")]
TWO = ["cpu", "cpu"]


def loaded_bytes(model):
    return size_of(x for part in model.modules() for x in own_tensors(part))


def prompted(unpacked):
    return make_batch((7, 3, 5)) | {"prompt_embeds": make_prompt(unpacked)}


@pytest.mark.parametrize(("name", "model_type"), EXACT)
def test_the_gradient_is_that_of_the_unpacked_weights(tmp_path, name, model_type):
    options, unpacked = checkpoint(tmp_path / "stored", name, model_type)
    sharded = ShardedModel.from_pretrained(tmp_path / "stored", stages=TWO, **options)
    assert_exact(sharded, unpacked, prompted(unpacked))
    assert loaded_bytes(sharded) < 0.45 * loaded_bytes(unpacked)
    for plan in (sharded.plan, make_plan(tmp_path / "stored", stages=TWO, seq_len=32, **options)):
        assert sum(stage.weight_bytes for stage in plan.stages) == pytest.approx(loaded_bytes(sharded), rel=0.03)
        assert not plan.notes
    if misshapes_expert_scales(sharded.module):
        with pytest.raises(ValueError, match="cannot save FP8 experts"):
            sharded.save_pretrained(tmp_path / "saved")
        return
    sharded.save_pretrained(tmp_path / "saved")
    again = ShardedModel.from_pretrained(tmp_path / "saved", stages=TWO, recompute=True)
    assert loaded_bytes(again) <= 1.1 * file_bytes(tmp_path / "saved") < 0.55 * loaded_bytes(unpacked)
    assert sum(stage.weight_bytes for stage in again.plan.stages) == pytest.approx(loaded_bytes(again), rel=0.03)
    assert_exact(again, unpacked, prompted(unpacked))
    again.save_pretrained(tmp_path / "twice")
    assert file_bytes(tmp_path / "twice") == pytest.approx(file_bytes(tmp_path / "saved"), rel=1e-3)


@pytest.mark.parametrize("name", ["int8", "fp8", "mxfp4"])
def test_autograd_keeps_no_unpacked_weight(tmp_path, name):
    options, unpacked = checkpoint(tmp_path, name)
    sharded, saved = ShardedModel.from_pretrained(tmp_path, stages=["cpu"], **options), []
    sharded.model(inputs_embeds=make_prompt(unpacked)[None])  # The first call also traces the model, on `meta`.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        sharded.model(inputs_embeds=make_prompt(unpacked)[None])
    assert max(x.numel() for x in saved if x.dtype == torch.float32) < 64 * 256 <= 2 * max(x.numel() for x in saved)


@pytest.mark.parametrize("name", ["nf4", "int8", "fp8", "mxfp4"])
def test_an_adapter_trains_through_them(tmp_path, name):
    options, unpacked = checkpoint(tmp_path / "stored", name)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    sharded = ShardedModel.from_pretrained(tmp_path / "stored", stages=TWO, peft_config=config, **options)
    sharded.save_pretrained(tmp_path / "adapter")
    unsplit = peft.PeftModel.from_pretrained(unpacked, tmp_path / "adapter", is_trainable=True)
    assert_exact(sharded, unsplit, make_batch((7, 3)))
    plan = make_plan(tmp_path / "stored", stages=TWO, seq_len=32, peft_config=config, **options)
    assert sum(stage.weight_bytes for stage in plan.stages) == pytest.approx(loaded_bytes(sharded), rel=0.01)


def test_llm_int8_gives_its_own_unsplit_gradient_without_a_threshold(tmp_path):
    options, unpacked = checkpoint(tmp_path, "llm.int8")
    sharded = ShardedModel.from_pretrained(tmp_path, stages=TWO, **options)
    unsplit = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu", **options).requires_grad_(False)
    assert_exact(sharded, unsplit, make_batch((7,)) | {"prompt_embeds": make_prompt(unpacked)})
    assert sum(stage.weight_bytes for stage in sharded.plan.stages) == pytest.approx(loaded_bytes(sharded), rel=0.03)


@pytest.mark.parametrize("how", ["loaded", "wrapped", "wrapped after a call", "saved", "offloaded"])
def test_with_llm_int8_an_outlier_stays_in_its_row(tmp_path, how):
    _, unpacked = checkpoint(tmp_path / "plain", "llm.int8")
    options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", device_map="cpu", **options).requires_grad_(False)
    batch = with_embeds(unpacked, make_batch((7, 7, 5)))
    batch["inputs_embeds"].data[0, 2, 5] = 100  # After the norm it is near 8, and the threshold is 6.
    if how == "saved":
        stock.save_pretrained(tmp_path / "saved")
        sharded = ShardedModel.from_pretrained(tmp_path / "saved", stages=TWO)
    elif how == "offloaded":
        options |= {"max_memory": 400_000, "offload": "disk", "step": {"batch_size": 1, "seq_len": 4}}
        with pytest.warns(UserWarning, match="temporary files"):
            sharded = ShardedModel.from_pretrained(tmp_path / "plain", stages=["cpu"], **options)
        assert sharded.plan.offload
    elif how == "loaded":
        sharded = ShardedModel.from_pretrained(tmp_path / "plain", stages=TWO, **options)
    else:
        if how == "wrapped after a call":
            stock(inputs_embeds=batch["inputs_embeds"])
        sharded = ShardedModel(stock, stages=TWO)
    together = sharded.score(**batch, micro_batch_size=3).row_losses
    assert_close(together[1:], sharded.score(**{name: x[1:] for name, x in batch.items()}).row_losses)
    assert_close(together, rows_alone(unpacked, **batch).row_losses)
    if how != "offloaded":
        assert_exact(sharded, unpacked, batch)


def test_llm_int8_whose_weights_stay_unpacked_needs_a_threshold_of_0():
    layer = pytest.importorskip("bitsandbytes").nn.Linear8bitLt(32, 64, bias=False, has_fp16_weights=True, threshold=6)
    model = tiny_model("llama")
    model.model.layers[0].mlp.down_proj = layer
    with pytest.raises(ValueError, match="llm_int8_threshold=0"):
        ShardedModel(model, stages=TWO)


def test_one_scale_for_all_activations_does_not_join_rows(tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    config = TorchAoConfig(torchao.Int8DynamicActivationInt8WeightConfig(granularity=torchao.PerTensor()))
    unpacked = tiny_model("llama").requires_grad_(False)
    unpacked.save_pretrained(tmp_path)
    sharded = ShardedModel.from_pretrained(tmp_path, stages=TWO, quantization_config=config)
    for name, weight in sharded.module.named_parameters():
        unpacked.get_parameter(name).copy_(weight.dequantize())
    assert_exact(sharded, unpacked, prompted(unpacked))


@pytest.mark.parametrize("trainable", [True, ["layers.3"]])
@pytest.mark.parametrize("name", ["nf4", "nf4 in floats", "int8", "llm.int8", "fp8"])
def test_weights_that_stay_packed_cannot_be_trainable(tmp_path, name, trainable):
    config = FineGrainedFP8Config(weight_block_size=(32, 32)) if name == "fp8" else config_of(name)
    if name == "nf4 in floats":
        config.bnb_4bit_quant_storage = torch.float32
    tiny_config("llama").to_json_file(tmp_path / "config.json")  # No weight is read.
    for call in (ShardedModel.from_pretrained, make_plan):
        with pytest.raises(ValueError, match=r"names .*q_proj, whose weights are quantized.* `peft_config`"):
            call(tmp_path, stages=TWO, quantization_config=config, trainable=trainable, dtype="float32")


def test_the_plain_weights_of_a_quantized_model_can_be_trainable(tmp_path):
    options, unpacked = checkpoint(tmp_path, "nf4")
    sharded = ShardedModel.from_pretrained(tmp_path, stages=TWO, trainable=["lm_head", "model.norm"], **options)
    unpacked.lm_head.requires_grad_(), unpacked.model.norm.requires_grad_()
    assert_exact(sharded, unpacked, make_batch((7, 3)))


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_packed_weights_that_are_to_be_trained_are_unpacked(tmp_path, name):
    _, unpacked = checkpoint(tmp_path, name)
    sharded = ShardedModel.from_pretrained(tmp_path, stages=TWO, trainable=True)
    assert_exact(sharded, unpacked.requires_grad_(), make_batch((7, 3)))


def test_mxfp4_unpacks_as_transformers_does():
    from transformers.integrations.mxfp4 import _convert_moe_packed_tensors as twin

    blocks = torch.arange(3 * 4 * 2 * 16).byte().view(3, 4, 2, 16)
    scales = torch.arange(110, 110 + 3 * 4 * 2).byte().view(3, 4, 2)
    for dtype in (torch.bfloat16, torch.float32):
        assert torch.equal(unpack_mxfp4((blocks, scales), dtype), twin(blocks, scales, dtype=dtype).mT)


def test_mxfp4_experts_take_as_many_operations_however_many_there_are_and_read_no_value(tmp_path):
    counts = []
    for experts in (4, 16):
        checkpoint(tmp_path / str(experts), "mxfp4", num_local_experts=experts)
        mlp = ShardedModel.from_pretrained(tmp_path / str(experts), stages=["cpu"]).model.layers[0].mlp
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            mlp(torch.randn(1, 40, 64))
        counts.append([event.name for event in profile.events() if event.cpu_parent is None])
    assert counts[0] == counts[1]
    assert not {"aten::item", "aten::bincount", "aten::nonzero", "aten::lift_fresh"} & set(counts[0])


def test_mxfp4_in_slices_and_while_decoding(tmp_path, monkeypatch):
    _, unpacked = checkpoint(tmp_path, "mxfp4")
    monkeypatch.setattr(quantized_layers, "_MOST_UNPACKED", 2**15)
    sharded, batch = ShardedModel.from_pretrained(tmp_path, stages=TWO), prompted(unpacked)
    assert_exact(sharded, unpacked, batch)
    with torch.no_grad():
        assert_close(sharded(ids := batch["input_ids"][:1, :1]).logits, unpacked(ids).logits)


def test_a_packed_weight_that_is_made_trainable_raises_and_a_copy_works(tmp_path):
    checkpoint(tmp_path, "fp8")
    sharded, batch = ShardedModel.from_pretrained(tmp_path, stages=TWO), make_batch((7, 3))
    torch.save(sharded, file := tmp_path / "model.pt")
    for other in (copy.deepcopy(sharded), torch.load(file, weights_only=False)):
        assert torch.equal(other.score(**batch).loss, sharded.score(**batch).loss)
    with pytest.raises(RuntimeError, match="a packed weight cannot be trained"):
        sharded.requires_grad_().forward_backward(**batch)


def test_fp8_while_loading_with_blocks_that_are_cut_short(tmp_path):
    from shardpipe.compat.unpacking import unpack_fp8

    weight, scales = torch.randn(48, 40).to(torch.float8_e4m3fn), torch.rand(2, 2)
    whole = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:48, :40]
    assert torch.equal(unpack_fp8((32, 32), (weight, scales), torch.float32), weight.float() * whole)
    _, unpacked = checkpoint(tmp_path / "stored", "fp8")
    tiny_model("llama", intermediate_size=256).save_pretrained(tmp_path / "plain")
    config, batch = FineGrainedFP8Config(weight_block_size=(32, 32)), make_batch((7, 3))
    sharded = ShardedModel.from_pretrained(tmp_path / "plain", stages=TWO, quantization_config=config)
    assert_close(sharded.score(**batch).loss, ShardedModel(unpacked, stages=TWO).score(**batch).loss)


def test_a_format_that_fits_no_layer_or_lacks_its_extra_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="fits no layer of GPT2LMHeadModel"):
        make_plan(tiny_config("gpt2"), quantization_config=config_of("int8"))
    monkeypatch.setattr(formats, "find_spec", lambda _: None)
    with pytest.raises(ImportError, match=r"pip install 'shardpipe\[bitsandbytes\]'"):
        make_plan(tiny_config("llama"), quantization_config=config_of("nf4"))


def test_an_adapter_that_reads_fp8_weights_gets_them_unpacked_or_is_refused(tmp_path):
    _, unpacked = checkpoint(tmp_path / "stored", "fp8")
    config, batch = peft.HRAConfig(r=2, target_modules=["q_proj"], init_weights=False), make_batch((7,))
    sharded = ShardedModel.from_pretrained(tmp_path / "stored", stages=["cpu"], peft_config=config)
    sharded.save_pretrained(tmp_path / "adapter")
    unsplit = peft.PeftModel.from_pretrained(unpacked, tmp_path / "adapter")
    assert_close(sharded(**batch).logits, unsplit(batch["input_ids"]).logits)
    late = peft.get_peft_model(ShardedModel.from_pretrained(tmp_path / "stored", stages=["cpu"]), config)
    for _ in range(2):
        with pytest.raises(ValueError, match="packed as FP8"):
            late(**batch)
    lora = peft.LoraConfig(target_modules=["q_proj"])
    late = peft.get_peft_model(ShardedModel.from_pretrained(tmp_path / "stored", stages=["cpu"]), lora)
    lora.init_lora_weights = "loftq"  # Whose start needs a GPU.
    with pytest.raises(ValueError, match="packed as FP8"):
        late(**batch)


@pytest.mark.parametrize("field", ["use_dora", "kasa_config"])
def test_variants_of_lora_that_read_weights_are_known(field):
    config = peft.LoraConfig()
    assert not reads_weights(config)
    setattr(config, field, True)
    assert reads_weights(config)


def test_a_format_that_leaves_the_experts_unpacked_warns():
    with pytest.warns(UserWarning, match="leaves the experts of Qwen3MoeForCausalLM unpacked"):
        make_plan(tiny_config("qwen3_moe"), stages=["cpu"], seq_len=8, quantization_config=config_of("nf4"))


def test_planning_leaves_bitsandbytes_able_to_quantize():
    functional = pytest.importorskip("bitsandbytes.functional")
    with mock.patch.dict(functional.name2qmap, clear=True):  # As in a new process.
        make_plan(tiny_config("llama"), stages=["cpu"], seq_len=8, quantization_config=config_of("nested"))
        assert not functional.quantize_4bit(torch.randn(64, 64), compress_statistics=True)[1].absmax.is_meta


@pytest.mark.parametrize(("flag", "dtype"), [(None, torch.bfloat16), ("float16", torch.float16)])
def test_the_command_line_s_nf4_computes_in_the_model_s_dtype(tmp_path, flag, dtype):
    pytest.importorskip("bitsandbytes")
    tiny_config("llama", dtype="bfloat16").save_pretrained(tmp_path)
    assert quantization_config(str(tmp_path), {"quantize": "nf4", "dtype": flag}).bnb_4bit_compute_dtype == dtype
