import json

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import shardpipe
from shardpipe import SoftPrompt

IDS = torch.tensor([[5, 9, 200, 31], [7, 7, 8, 499]])


def peft_logits(peft_model):
    return peft_model.eval()(input_ids=IDS).logits[:, -IDS.shape[1] :]


def test_peft_loads_our_prompt_and_gives_our_logits(model, model_folder, tmp_path):
    peft = pytest.importorskip("peft")
    prompt = SoftPrompt.from_vocab(model, 3, seed=0)
    prompt.save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), tmp_path)
    assert_close(model(IDS, prompt_embeds=prompt).logits, peft_logits(theirs))


def test_we_load_pefts_prompt_and_give_its_logits(model, model_folder, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), config)
    theirs.save_pretrained(tmp_path)
    assert_close(model(IDS, prompt_embeds=SoftPrompt.from_pretrained(tmp_path)).logits, peft_logits(theirs))


def test_a_prompt_from_a_bf16_model_is_an_fp32_copy_of_its_embeddings(model_folder, tokenizer):
    model = shardpipe.ShardedModel.from_pretrained(model_folder, stages=["cpu"], dtype=torch.bfloat16)
    table = model.get_input_embeddings().weight.float()
    ids = tokenizer("The soup").input_ids
    assert torch.equal(SoftPrompt.from_text(model, tokenizer, "The soup").weight, table[ids])
    assert torch.equal(SoftPrompt.from_text(model, tokenizer, "The soup", length=9).weight, table[(ids * 9)[:9]])
    weight = SoftPrompt.from_vocab(model, 4).weight
    assert (weight.dtype, weight.requires_grad) == (torch.float32, True)
    assert all((row == table).all(dim=1).any() for row in weight)


def test_the_tensor_given_is_never_changed_by_training():
    tensor = torch.zeros(2, 4)
    SoftPrompt(tensor).weight.data += 1
    assert not tensor.any()


@pytest.mark.parametrize("tensor", [torch.zeros(4), torch.zeros(0, 4), torch.zeros(1, 2, 4), IDS])
def test_a_tensor_of_another_kind_is_refused(tensor):
    with pytest.raises(ValueError, match=r"\[length, hidden\]"):
        SoftPrompt(tensor)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type 'PREFIX_TUNING'"),
        ({"task_type": "SEQ_CLS"}, "the task 'SEQ_CLS'"),
        ({"num_virtual_tokens": 5}, "has 2 tokens, but adapter_config.json says 5"),
    ],
)
def test_another_kind_of_adapter_is_refused(tmp_path, change, message):
    SoftPrompt(torch.zeros(2, 4)).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        SoftPrompt.from_pretrained(tmp_path)


def test_a_missing_or_cut_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"adapter_config\.json"):
        SoftPrompt.from_pretrained(tmp_path)
    SoftPrompt(torch.zeros(2, 4)).save_pretrained(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors is damaged"):
        SoftPrompt.from_pretrained(tmp_path)
