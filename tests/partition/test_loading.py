import json
import pickle
from fractions import Fraction
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardpipe import ShardedModel, make_plan
from shardpipe.partition.weights import reading
from shardpipe.partition.weights.loading import load_model
from shardpipe.partition.weights.outlines import set_trainable
from tests.partition.checkpoints import assert_same_model, load, trainable_names, with_adapter
from tests.tiny_models import randomized, tiny_config, tiny_model


def saved(folder, model_type, max_shard_size="1GB", **overrides):
    model = tiny_model(model_type, **overrides)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


def rewrite(file, change):
    save_file(change({key: t.clone() for key, t in load_file(file).items()}), file, metadata={"format": "pt"})


def without(*parts):
    return lambda tensors: {key: t for key, t in tensors.items() if not any(part in key for part in parts)}


def as_bin(folder, model, **options):
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin", **options)


@pytest.mark.parametrize("is_zip", [True, False])
def test_bin_files(tmp_path, monkeypatch, is_zip):
    monkeypatch.setattr(reading, "_MAPPED_BYTES", 100_000)
    model = saved(tmp_path, "gpt2")
    as_bin(tmp_path, model, _use_new_zipfile_serialization=is_zip)
    loaded = load(tmp_path)
    assert_same_model(loaded, model)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_a_bin_file_may_hold_only_weights(tmp_path):
    model = saved(tmp_path, "gpt2")
    as_bin(tmp_path, model)
    torch.save({**model.state_dict(), "extra": Fraction(1, 3)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="is not a file of weights") as raised:
        load(tmp_path)
    assert isinstance(raised.value.__cause__, pickle.UnpicklingError)


def test_keys_without_the_prefix(tmp_path):
    model = tiny_model("gpt2")
    model.transformer.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), model)


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16, "auto", None])
def test_dtypes_are_those_that_transformers_gives(tmp_path, dtype):
    saved(tmp_path, "gpt_oss")  # It keeps its norms in fp32 under fp16.
    assert_same_model(load(tmp_path, dtype=dtype), AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype))


def test_the_planner_sees_the_final_dtype_and_flags_but_no_weights(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "dtype": None}))

    def choose(anatomy):
        assert {(p.device.type, p.dtype) for p in anatomy.model.parameters()} == {("meta", torch.bfloat16)}
        assert trainable_names(anatomy.model) == {"model.norm.weight"}
        raise InterruptedError

    with pytest.raises(InterruptedError):
        load_model(tmp_path, choose, trainable="norm", move=None)
    assert load(tmp_path).dtype == torch.bfloat16


def test_other_keywords_reach_transformers(tmp_path):
    model = tiny_model("llama")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "inner", variant="ema")
    for extra in ({}, {"config": model.config}):
        loaded = load(tmp_path, subfolder="inner", variant="ema", attn_implementation="eager", **extra)
        assert_same_model(loaded, model)
        assert (loaded.config._attn_implementation, loaded.generation_config.max_new_tokens) == ("eager", 7)


def test_trainable(tmp_path):
    model = saved(tmp_path, "gpt2")
    assert trainable_names(load(tmp_path, trainable=True)) == trainable_names(model)
    loaded = load(tmp_path, trainable=iter(["lm_head", "3.ln_1"]))
    last_norm = {"transformer.h.3.ln_1.weight", "transformer.h.3.ln_1.bias"}
    assert trainable_names(loaded) == {"transformer.wte.weight", *last_norm}
    with pytest.raises(ValueError, match="Near names"):
        set_trainable(model, "ln_3")
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(
    ("model_type", "dropped", "named"),
    [
        ("llama", "lm_head", "lm_head.weight"),
        ("gpt2", "wte", "transformer.wte.weight"),
        ("gpt2", "3.ln_2.bias", "transformer.h.3.ln_2.bias"),
        ("mixtral", "1.block_sparse_moe.experts.2.w1", "layers.1.mlp.experts.gate_up_proj"),
        ("mixtral", "1.block_sparse_moe.experts.2.w2", "layers.1.mlp.experts.down_proj"),
    ],
)
@pytest.mark.parametrize("only_stage", [None, 0])
def test_a_missing_weight_is_named_on_every_rank(tmp_path, model_type, dropped, named, only_stage):
    saved(tmp_path, model_type)
    rewrite(tmp_path / "model.safetensors", without(dropped))
    with pytest.raises(ValueError, match=named):
        load(tmp_path, only_stage=only_stage)


def test_either_end_of_a_tie_is_enough(tmp_path):
    model = saved(tmp_path, "gpt2")
    rewrite(tmp_path / "model.safetensors", lambda t: {k.replace("transformer.wte", "lm_head"): t[k] for k in t})
    assert_same_model(load(tmp_path), model)
    assert torch.equal(load(tmp_path, only_stage=0).transformer.wte.weight, model.lm_head.weight)


def test_ends_that_differ_stay_apart_whatever_the_config_says(tmp_path):
    model = saved(tmp_path, "llama")
    assert_same_model(load(tmp_path, tie_word_embeddings=True), model)
    last = load(tmp_path, tie_word_embeddings=True, only_stage=1)
    assert last.model.embed_tokens.weight.is_meta
    assert torch.equal(last.lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("model_type", ["gpt2", "gptj", "gemma3_text", "mixtral"])
def test_a_rank_reads_its_own_weights_and_no_others(tmp_path, monkeypatch, model_type):
    model = saved(tmp_path, model_type, max_shard_size="200KB")
    read, real_read = [], reading._Files.read
    monkeypatch.setattr(reading._Files, "read", lambda *args: read.append(real_read(*args)) or read[-1])
    for stage in range(4):
        read.clear()
        loaded = load(tmp_path, ["cpu"] * 4, only_stage=stage)
        own = {name: weight for name, weight in loaded.named_parameters() if not weight.is_meta}
        assert sum(tensor.nbytes for tensor in read) == sum(weight.nbytes for weight in own.values())
        assert {part for name in own for part in name.split(".") if part.isdigit()} == {str(stage)}
        assert loaded.lm_head.weight.is_meta == (stage not in ((0, 3) if model.config.tie_word_embeddings else (3,)))
        assert [name for name, _ in loaded.named_parameters()] == [name for name, _ in model.named_parameters()]
        assert all(torch.equal(weight, model.get_parameter(name)) for name, weight in own.items())
        for name, buffer in loaded.named_buffers():
            if f".{stage}." in name or not any(map(str.isdigit, name)):
                assert torch.equal(buffer, model.get_buffer(name))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_no_file_stays_mapped_while_the_next_weight_is_read(tmp_path, monkeypatch):
    saved(tmp_path, "gpt2", max_shard_size="200KB")
    mapped, real_read = [], reading._Files.read

    def is_mapped():
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    monkeypatch.setattr(reading._Files, "read", lambda *args: mapped.append(is_mapped()) or real_read(*args))
    model = load(tmp_path)
    assert mapped == [False] * len(list(model.parameters()))
    assert not is_mapped()


@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_adapter_folders(tmp_path, kind):
    saved(tmp_path / "base", "llama")
    model = with_adapter(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), kind)
    model.save_pretrained(tmp_path / "adapters" / "best")
    loaded = load(tmp_path / "adapters", subfolder="best")
    assert isinstance(loaded, peft.PeftModel)
    assert_same_model(loaded, model)
    assert not trainable_names(loaded)
    assert not any(module.training for module in loaded.modules())
    assert trainable_names(load(tmp_path / "adapters" / "best", trainable=True)) == trainable_names(model)

    last = load(tmp_path / "adapters" / "best", only_stage=1)
    own = {name for name, weight in last.named_parameters() if not weight.is_meta}
    assert all(torch.equal(last.get_parameter(name), model.get_parameter(name)) for name in own)
    assert own & trainable_names(model) == {n for n in trainable_names(model) if ".0." not in n and ".1." not in n}

    model.save_pretrained(tmp_path / "base")
    assert_same_model(load(tmp_path / "base"), model)


def test_an_adapter_that_trains_biases(tmp_path):
    saved(tmp_path / "base", "opt")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], bias="lora_only")
    model = peft.get_peft_model(load(tmp_path / "base"), config)
    model.save_pretrained(tmp_path / "adapter")
    assert trainable_names(load(tmp_path / "adapter", trainable=True)) == trainable_names(model)


@pytest.mark.filterwarnings("ignore:.*missing adapter keys")
def test_a_damaged_adapter_is_named(tmp_path):
    saved(tmp_path / "base", "llama")
    with_adapter(load(tmp_path / "base"), "lora").save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    rewrite(file, without("2.self_attn.q_proj.lora_B"))
    with pytest.raises(ValueError, match=r"lacks .*2\.self_attn\.q_proj\.lora_B"):
        load(tmp_path / "adapter")
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(OSError, match=r"adapter_model\.safetensors.* is cut off"):
        load(tmp_path / "adapter")
    file.unlink()
    with pytest.raises(OSError, match=r"adapter_model\.safetensors"):
        load(tmp_path / "adapter")


def test_an_adapter_that_cannot_be_planned_for_says_so(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="the plan leaves out its memory"):
        model = load(tmp_path, peft_config=peft.ShiraConfig(target_modules=["q_proj"]))
    assert any(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("task", ["TokenClassification", "QuestionAnswering"])
def test_a_checkpoint_with_another_head_is_refused(tmp_path, task):
    randomized(getattr(transformers, f"AutoModelFor{task}"), tiny_config("gpt2")).save_pretrained(tmp_path)
    for call in (load, make_plan):
        with pytest.raises(ValueError, match=f"is a GPT2For{task}, not a causal LM"):
            call(tmp_path)
    with pytest.raises(ValueError, match="a head that GPT2LMHeadModel lacks"):
        load(tmp_path, architectures=None)


def test_a_value_head_beside_a_causal_lm_is_refused(tmp_path):
    saved(tmp_path, "llama")
    rewrite(tmp_path / "model.safetensors", lambda tensors: tensors | {"v_head.summary.weight": torch.ones(1, 64)})
    with pytest.raises(ValueError, match=r"v_head\.summary\.weight, of a head that LlamaForCausalLM lacks"):
        load(tmp_path)


def test_a_bare_backbone_loads_only_if_its_embedding_is_its_head(tmp_path):
    tied = tiny_model("llama", tie_word_embeddings=True)
    tied.model.save_pretrained(tmp_path / "tied")
    assert_same_model(load(tmp_path / "tied"), tied)
    tiny_model("llama").model.save_pretrained(tmp_path / "untied")
    with pytest.raises(ValueError, match=r"lacks weights .* lm_head\.weight"):
        load(tmp_path / "untied")


@pytest.mark.parametrize(
    ("task", "how"),
    [
        *(("SEQ_CLS", how) for how in ("wrapped", "added later", "wrapped prompt")),
        ("TOKEN_CLS", "saved"),
        ("QUESTION_ANS", "config"),
        ("TOKEN_CLS", "plan"),
    ],
)
def test_an_adapter_for_another_task_is_refused(tmp_path, task, how):
    saved(tmp_path, "llama")
    config, base = peft.LoraConfig(task_type=task), AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"`task_type` is {task}, but (only CAUSAL_LM|the model is a causal LM)"):
        if how == "config":
            load(tmp_path, peft_config=config)
        elif how == "plan":
            make_plan(tmp_path, peft_config=config)
        elif how == "saved":
            peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
            load(tmp_path / "adapter")
        elif how == "wrapped":
            ShardedModel(peft.get_peft_model(base, config))
        elif how == "wrapped prompt":
            ShardedModel(peft.get_peft_model(base, peft.PromptTuningConfig(task_type=task, num_virtual_tokens=2)))
        else:
            peft.get_peft_model(ShardedModel(base), config)(torch.tensor([[5, 9]]))


def test_a_saved_adapter_that_names_no_task_but_holds_a_head_is_refused(tmp_path):
    saved(tmp_path, "llama")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    peft.get_peft_model(classifier, peft.LoraConfig(modules_to_save=["score"])).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"score\.weight, of a head that LlamaForCausalLM lacks"):
        load(tmp_path / "adapter")


def with_extras(folder, shapes):
    model = saved(folder, "gpt2")
    rewrite(folder / "model.safetensors", lambda tensors: tensors | {k: torch.ones(v) for k, v in shapes.items()})
    return model


@pytest.mark.parametrize(
    "shapes",
    [
        {"regression_head.weight": (1, 64)},
        {"transformer.judge.weight": (5, 64)},
        {"critic.0.weight": (24, 64), "critic.2.weight": (3, 24)},
        {"as_conv1d.weight": (64, 1)},
    ],
    ids=lambda shapes: next(iter(shapes)),
)
def test_a_head_of_any_name_is_refused(tmp_path, shapes):
    with_extras(tmp_path, shapes)
    with pytest.raises(ValueError, match=f"{next(iter(shapes))}, of a head that GPT2LMHeadModel lacks"):
        load(tmp_path)


def test_a_class_for_any_other_task_is_refused(tmp_path):
    tiny_config("gpt2", architectures=["GPT2ForScore"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is a GPT2ForScore, not a causal LM"):
        make_plan(tmp_path)


def test_unused_weights_that_are_no_head_are_left_out(tmp_path):
    shapes = {
        "transformer.h.0.attn.masked_bias": (),
        "transformer.h.61.mlp.gate.weight": (8, 64),
        "mtp.fc.weight": (64, 128),
        "mtp.layers.0.mlp.shared_expert_gate.weight": (1, 64),
        "vision_tower.patches.weight": (64, 3, 2, 2),
        "vision_tower.positions.weight": (17, 64),
        "projector.0.weight": (40, 24),
        "projector.2.weight": (64, 40),
        "embed_audio.embedding.weight": (12, 64),
        "medusa_head.0.weight": (tiny_config("gpt2").vocab_size, 64),
    }
    model = with_extras(tmp_path, shapes)
    assert_same_model(load(tmp_path), model)
