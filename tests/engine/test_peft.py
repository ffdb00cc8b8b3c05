import peft
import pytest
import torch

from shardpipe import DirectPathWarning, ShardedModel
from tests.adapted import CONFIGS, LORA, ORDERS, adapted_pair, assert_trains_and_saves, tied_llama, with_noise
from tests.generating import WITH_LOGITS, assert_same_generation, left_padded
from tests.oracle import assert_close, assert_same_gradients, make_batch, rows_alone, take_gradients
from tests.tiny_models import tiny_model


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["lora", "lora and tokens"])
def test_adapters_train_and_save(tmp_path, kind, order):
    assert_trains_and_saves(*adapted_pair(kind, order), tmp_path)


@pytest.mark.parametrize("order", ORDERS)
def test_a_prompt_tuning_model_gets_the_shared_prompt(tmp_path, order):
    sharded, unsplit = adapted_pair("prompt", order)
    batch, shapes = make_batch(side="left"), []
    expected = rows_alone(unsplit.get_base_model(), **batch, prompt_embeds=unsplit.get_prompt(1)[0])
    expected.loss.backward()
    with sharded.stages[0].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2])):
        assert_close(sharded.forward_backward(**batch).token_losses, expected.token_losses)
    assert shapes[0] == (1, 3)
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))
    assert_close(sharded.score(**batch).token_losses, expected.token_losses)
    for call in (sharded.score, sharded.generate):
        with pytest.raises(ValueError, match="prompt of its own"):
            call(input_ids=batch["input_ids"], prompt_embeds=torch.zeros(2, 64))

    whole = make_batch((5, 5))
    own = unsplit(**whole)
    assert_close(sharded(**whole).logits, own.logits[:, 3:] if order == "adapter first" else own.logits)
    sharded.save_pretrained(tmp_path)
    assert_close(peft.PeftModel.from_pretrained(tied_llama(), tmp_path)(**whole).loss, own.loss)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_disable_adapter_and_set_adapter(kind, order):
    sharded, unsplit = adapted_pair(kind, order)
    batch, start, losses = make_batch((5, 5, 5)), left_padded((4, 4)), []

    def check():
        losses.append(unsplit(**batch).loss.item())
        assert sharded.score(**batch).loss.item() == pytest.approx(losses[-1], rel=1e-5)
        assert sharded(**batch).loss.item() == pytest.approx(losses[-1], rel=1e-5)
        assert_same_generation(sharded.generate(**start, **WITH_LOGITS), unsplit.generate(**start, **WITH_LOGITS))

    check()
    with sharded.disable_adapter(), unsplit.disable_adapter():
        check()
    check()
    for model in (sharded, unsplit):
        model.add_adapter("other", CONFIGS[kind]())
        model.set_adapter("other")
        with torch.no_grad():
            for weight in (x for name, x in with_noise(model).named_parameters() if "other" in name):
                weight.mul_(2)
    check()
    assert len(set(losses)) == 3


@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_a_saved_adapter_loads_onto_a_sharded_model(tmp_path, kind):
    unsplit = with_noise(peft.get_peft_model(tied_llama(), CONFIGS[kind]()))
    unsplit.save_pretrained(tmp_path)
    sharded = peft.PeftModel.from_pretrained(ShardedModel(tied_llama(), stages=["cpu", "cpu"]), tmp_path)
    batch = make_batch((5, 5, 5))
    assert_close(sharded.score(**batch).loss, unsplit(**batch).loss)


def test_an_adapter_added_afterwards_names_its_base_model_and_merges(tmp_path):
    tied_llama().save_pretrained(tmp_path)
    base = ShardedModel.from_pretrained(tmp_path, stages=["cpu", "cpu"])
    model = with_noise(peft.get_peft_model(base, CONFIGS["lora"]()))
    assert model.peft_config["default"].base_model_name_or_path == str(tmp_path)
    batch = make_batch()
    loss = model.score(**batch).loss
    assert model.merge_and_unload() is base
    assert_close(base.score(**batch).loss, loss)


def test_names_are_the_peft_models_own():
    sharded, unsplit = adapted_pair("lora", "adapter first")
    assert isinstance(sharded, peft.PeftModel)
    assert isinstance(sharded, ShardedModel)
    assert list(sharded.state_dict()) == list(unsplit.state_dict())
    with sharded.capture("layers.*") as acts:
        sharded.score(**make_batch())
    assert list(acts) == sharded.block_names == [f"base_model.model.model.layers.{i}" for i in range(4)]


def test_sharding_twice_around_an_adapter_is_refused():
    wrapped, _ = adapted_pair("lora", "sharded first")
    with pytest.raises(ValueError, match="sharded already"):
        ShardedModel(wrapped, stages=["cpu", "cpu"])


def test_a_prompt_for_each_task_is_refused():
    config = peft.MultitaskPromptTuningConfig(num_virtual_tokens=3, num_tasks=2, task_type="CAUSAL_LM")
    with pytest.raises(ValueError, match="use prompt tuning"):
        ShardedModel(peft.get_peft_model(tiny_model("gpt2"), config), stages=["cpu", "cpu"])
    outer = peft.get_peft_model(ShardedModel(tiny_model("gpt2"), stages=["cpu", "cpu"]), config)
    with pytest.raises(ValueError, match="use prompt tuning"):
        outer.forward_backward(**make_batch())


def test_an_adapter_that_reads_the_whole_input_takes_the_direct_path_and_its_own_generate():
    config = peft.LoraConfig(**LORA, alora_invocation_tokens=[5, 6])
    unsplit = with_noise(peft.get_peft_model(tied_llama(), config))
    sharded = ShardedModel(with_noise(peft.get_peft_model(tied_llama(), config)), stages=["cpu", "cpu"])
    ids = torch.tensor([[9, 5, 6, 7, 8], [9, 8, 7, 5, 6]])
    with torch.no_grad(), pytest.warns(DirectPathWarning, match="whole batch"):
        assert_close(sharded(ids).logits, unsplit(ids).logits)
    with pytest.raises(ValueError, match=r"model\.module\.generate"):
        sharded.generate(ids)
    assert_same_generation(sharded.module.generate(ids, **WITH_LOGITS), unsplit.generate(ids, **WITH_LOGITS))
