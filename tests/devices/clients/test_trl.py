"""TRL's trainers call the backbone, and apply the head themselves."""

import copy
import re

import peft
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shardpipe import ShardedModel
from tests.adapted import CONFIGS, adapted_pair, tied_llama, with_noise
from tests.classifiers import tiny_classifier
from tests.oracle import assert_close, make_batch
from tests.run_example import SMALL, run_example
from tests.tiny_models import VOCAB, tiny_model


def words(*ids):
    return "".join(f" w{i}" for i in ids)


PROMPTS = [words(*range(first, first + 20 + first)) for first in (3, 5, 7, 9)]
ROWS = {
    "SFT": [{"prompt": PROMPTS[0], "completion": words(*range(50, 52 + i))} for i in range(8)],
    "DPO": [{"prompt": prompt, "chosen": words(60, 61), "rejected": words(70, 71, 72)} for prompt in PROMPTS * 2],
    "Reward": [{"prompt": each, "chosen": words(60, 61), "rejected": words(70, 71, 72)} for each in PROMPTS * 2],
    "GRPO": [{"prompt": prompt} for prompt in PROMPTS],
}


@pytest.fixture
def train(client, on_devices, tmp_path):
    trl, datasets = client("trl"), client("datasets")
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w1"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w0", eos_token="w2")

    def run(kind, model, config=None, logged=("loss", "grad_norm"), **given):
        """What each step logs."""
        settings = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.1, "optim": "sgd"}
        settings |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        if kind == "GRPO":  # Two updates from the same samples, the second with a ratio and a distance that count.
            settings |= {"num_generations": 2, "max_completion_length": 4, "num_iterations": 2, "beta": 0.1}
            given.setdefault("reward_funcs", lambda completion_ids, **_: [float(sum(x) % 7) for x in completion_ids])
            if isinstance(given["reward_funcs"], torch.nn.Module):
                given["reward_processing_classes"] = tokenizer
        args = on_devices(getattr(trl, f"{kind}Config"))(output_dir=tmp_path, bf16=False, **settings | (config or {}))
        args._n_gpu = 1
        rows = datasets.Dataset.from_list(ROWS[kind])
        torch.manual_seed(0)
        trainer = getattr(trl, f"{kind}Trainer")(
            model, args=args, train_dataset=rows, processing_class=tokenizer, **given
        )
        trainer.train()
        return torch.tensor([[step[name] for name in logged] for step in trainer.state.log_history[:2]])

    return run


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [("SFT", None), ("SFT", "first"), ("DPO", None), ("DPO", "by the trainer"), ("GRPO", "first"), ("SFT", "experts")],
)
def test_they_give_the_unsplit_models_losses_pipelined(train, stages, kind, adapter):
    def arguments(shard):
        model = tiny_model("qwen3_moe") if adapter == "experts" else tied_llama()
        model = with_noise(peft.get_peft_model(model, CONFIGS["lora"]())) if adapter == "first" else model
        given = {"peft_config": CONFIGS["lora"]()} if adapter == "by the trainer" else {}
        return shard(model), given | ({"ref_model": shard(tied_llama())} if (kind, adapter) == ("DPO", None) else {})

    unsplit, given = arguments(lambda model: model)
    expected = train(kind, unsplit, **given)
    sharded, given = arguments(lambda model: ShardedModel(model, stages=stages))
    with sharded.profile() as profile:
        steps = train(kind, sharded, **given)
    torch.testing.assert_close(steps, expected, rtol=1e-4, atol=1e-6)
    assert expected[:, 1].all()
    assert sharded.recompute
    assert all(profile.timeline)
    assert 0 < profile.tokens_computed < 0.8 * profile.tokens_given
    batch = make_batch((6, 6))  # Its own calls stay pipelined afterwards.
    assert_close(sharded.eval().score(**batch).loss, unsplit.cpu().eval()(**batch).loss)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"padding_free": True}),
        ("llama", {"packing": True, "max_length": 60}),
        ("lfm2", {"padding_free": True}),
    ],
    ids=["padding_free", "packing", "hybrid"],
)
def test_sft_on_packed_rows_is_pipelined(train, stages, model_type, config):
    """The unsplit hybrid would let documents see each other, so it gets them as padded rows."""
    config = {"max_length": None} | config
    expected = train("SFT", tiny_model(model_type), config if model_type == "llama" else None)
    sharded = ShardedModel(tiny_model(model_type), stages=stages)
    with sharded.profile() as profile:
        torch.testing.assert_close(train("SFT", sharded, config), expected, rtol=1e-4, atol=1e-6)
    assert "direct path" not in str(profile)
    assert 0 < profile.tokens_computed < 0.8 * profile.tokens_given


@pytest.mark.parametrize("has_adapter", [False, True])
def test_reward_trainer_gives_the_unsplit_models_losses_pipelined(train, stages, has_adapter):
    def given():
        return {"peft_config": peft.LoraConfig(task_type="SEQ_CLS", r=2)} if has_adapter else {}

    expected = train("Reward", tiny_classifier("llama", num_labels=1), **given())
    sharded = ShardedModel(tiny_classifier("llama", num_labels=1), stages=stages)
    with sharded.profile() as profile:
        torch.testing.assert_close(train("Reward", sharded, **given()), expected, rtol=1e-4, atol=1e-6)
    assert expected[:, 1].all()
    assert all(profile.timeline)
    assert 0 < profile.tokens_computed < 0.8 * profile.tokens_given


def test_grpo_takes_a_sharded_reward_model(train, stages):
    options = {"config": {"num_iterations": 1, "beta": 0}, "logged": ("reward", "reward_std", "grad_norm")}
    expected = train("GRPO", tied_llama(), reward_funcs=tiny_classifier("llama", num_labels=1), **options)
    sharded = ShardedModel(tiny_classifier("llama", num_labels=1), stages=stages)
    with sharded.profile() as profile:
        steps = train("GRPO", tied_llama(), reward_funcs=sharded, **options)
    torch.testing.assert_close(steps, expected, rtol=1e-4, atol=1e-6)
    assert expected.all()
    assert 0 < profile.tokens_computed < 0.8 * profile.tokens_given


def test_trls_head_runs_only_from_the_first_label(client, stages, monkeypatch):
    utils, batch, seen = client("trl.trainer.utils"), make_batch((9, 9)), []
    batch["labels"][:, :5] = -100
    batch["labels"][0, 5] = 7
    head = utils._ChunkedLogProbFunction.apply
    monkeypatch.setattr(utils._ChunkedLogProbFunction, "apply", lambda x, *rest: seen.append(len(x)) or head(x, *rest))
    outputs = []
    for model in (ShardedModel(tied_llama(), stages=stages), tied_llama()):
        utils.add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
        outputs.append(model(**batch, fused_lm_head=True))
    assert seen == [2 * 4, 2 * 8]
    assert list(outputs[0]) == list(outputs[1])
    for actual, expected in zip(*(each.values() for each in outputs), strict=True):
        assert_close(actual, expected)


def test_other_calls_of_a_model_that_has_trls_head(client, stages):
    sharded, batch = ShardedModel(tied_llama(), stages=stages), make_batch((9, 9))
    batch["labels"][:, :5] = -100
    client("trl.trainer.utils").add_fused_lm_head(sharded)
    expected = tied_llama()(**batch).loss
    assert_close(sharded(**batch, fused_lm_head=False).loss, expected)
    shapes = []
    with sharded.model.layers[0].register_forward_hook(lambda _module, _args, x: shapes.append(len(x))):
        assert_close(sharded(**batch, fused_lm_head=True, micro_batch_size=1).loss, expected)
    assert shapes == [1, 1]
    with sharded.capture("layers.0", stop=True), pytest.raises(ValueError, match="a loss needs the whole model"):
        sharded(**batch, fused_lm_head=True)


@pytest.mark.parametrize("use_cache", [False, True], ids=["pipelined", "direct"])
def test_a_copy_made_after_training_runs_its_own_weights(client, stages, use_cache):
    (sharded, unsplit), batch = adapted_pair("lora", "adapter first", stages), make_batch((9, 9))
    client("trl.trainer.utils").add_fused_lm_head(sharded.get_base_model())
    reference = copy.deepcopy(sharded)
    with torch.no_grad():
        sharded.get_base_model().model.norm.weight.mul_(2)
    assert_close(reference(**batch, use_cache=use_cache).loss, unsplit(**batch).loss)


def test_grpo_samples_each_groups_context_once(train, stages):
    sharded = ShardedModel(tied_llama(), stages=stages)
    with sharded.profile() as profile:
        train("GRPO", sharded, {"beta": 0.0, "num_generations": 4})
    assert "steps of `generate`; " in str(profile)
    assert "direct path" not in str(profile)
    assert profile.tokens_computed < 0.5 * profile.tokens_given


def test_the_example_of_grpo_trainer_shares_its_contexts(client, on_devices, monkeypatch):
    trl = client("trl")
    monkeypatch.setattr(trl, "GRPOConfig", on_devices(trl.GRPOConfig))  # accelerate has chosen a virtual device.
    output = run_example("grpo_trainer", SMALL, "--stages", "cpu,cpu", "--steps", "1", "--tokens", "2")
    computed, given = (int(x.replace(",", "")) for x in re.findall(r"([\d,]+) (?:tokens|given)", output))
    assert "step 1: reward" in output
    assert computed < given / 4
