"""Sequence classifiers, reward models and backbones."""

import copy
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers

from shardpipe import DirectPathWarning, FastPaths, ShardedModel, as_lm_eval, search_prompt, tune_prompt
from tests.adapted import with_noise
from tests.classifiers import (
    PAD,
    assert_classifies,
    assert_gives_states,
    outputs_alone,
    pairs,
    pairwise,
    ragged,
    scores_alone,
    states_alone,
    tiny_backbone,
    tiny_classifier,
)
from tests.offloaded import DEEP, from_disk
from tests.oracle import assert_close, assert_same_gradients, make_prompt, staying_in_fp64, take_gradients, with_embeds
from tests.prompts.tiny_lm import save_tiny_lm
from tests.tiny_models import randomized, tiny_config

CLASSES = torch.tensor([2, 0, -100, 1, 1])
TARGETS = torch.rand(5, 3, generator=torch.Generator().manual_seed(0))
by_type = pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "qwen3_next"])


def shard(unsplit, **options):
    return ShardedModel(copy.deepcopy(unsplit), stages=["cpu"] * 2, **options)


def precise(model_type):
    """The settings of a model, its dtype, and the context to run it in."""
    if model_type == "qwen3_next":
        return {"experts_implementation": "eager"}, torch.float64, staying_in_fp64()
    return {}, torch.float32, nullcontext()


@by_type
def test_a_classifier_gives_each_rows_own_result(model_type):
    settings, dtype, context = precise(model_type)
    unsplit = tiny_classifier(model_type, **settings).to(dtype)
    with context:
        sharded = shard(unsplit)
        for side in ("right", "left"):
            assert_classifies(sharded, unsplit, ragged(side), CLASSES)


@by_type
def test_a_backbone_gives_each_rows_own_states(model_type):
    settings, dtype, context = precise(model_type)
    unsplit = tiny_backbone(model_type, **settings).to(dtype)
    with context:
        sharded = shard(unsplit)
        for side in ("right", "left"):
            assert_gives_states(sharded, unsplit, ragged(side))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("config", "labels"),
    [({"num_labels": 1}, TARGETS[:, 0]), ({"problem_type": "regression"}, TARGETS), ({}, TARGETS.round())],
    ids=["reward", "regression", "several labels"],
)
def test_the_loss_follows_the_problem_type(model_type, config, labels):
    unsplit = tiny_classifier(model_type, **config)
    assert_classifies(shard(unsplit), unsplit, ragged(), labels)


@pytest.mark.parametrize(("model_type", "length"), [("llama", 40), ("gemma3_text", 40), ("qwen3_next", 128)])
def test_a_pairs_context_is_computed_once(model_type, length):
    (settings, dtype, context), (batch, groups) = precise(model_type), pairs("left", context=length)
    unsplit = tiny_classifier(model_type, num_labels=1, max_position_embeddings=256, **settings).to(dtype)
    with context:
        sharded, scores = shard(unsplit), scores_alone(unsplit, **batch)
        expected = -torch.nn.functional.logsigmoid(scores[::2] - scores[1::2]).mean()
        expected.backward()
        with sharded.profile() as profile:
            assert_close(sharded.forward_backward(**batch, loss_fn=pairwise, groups=groups).loss, expected)
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))
    assert profile.tokens_computed <= 1.2 * (batch["attention_mask"].sum() - 3 * length)


@pytest.mark.parametrize("is_direct", [False, True], ids=["pipelined", "direct"])
def test_embeddings_prompts_and_prefixes_are_scored_as_they_are_alone(is_direct):
    unsplit, batch = tiny_classifier("llama"), ragged()
    sharded, context, prompt = shard(unsplit), torch.arange(5, 15), make_prompt(unsplit)
    prefix = sharded.prefill(context)
    rows = [ids[mask] for ids, mask in zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)]
    hook = None
    if is_direct:
        hook = sharded.model.layers[1].register_forward_hook(lambda *_: None)
    with pytest.warns(DirectPathWarning) if hook else nullcontext():
        assert_classifies(sharded, unsplit, batch, CLASSES)
        assert_classifies(sharded, unsplit, with_embeds(unsplit, batch), CLASSES)
        embeds = (torch.cat([unsplit.model.embed_tokens(row), prompt])[None] for row in rows)
        expected = torch.cat([unsplit(inputs_embeds=each).logits for each in embeds])
        logits = sharded(**batch, prompt_embeds=prompt, prompt_at=batch["attention_mask"].sum(1)).logits
        assert_close(logits, expected)
        assert_close(*(torch.autograd.grad(each.sum(), prompt)[0] for each in (logits, expected)))
        expected = torch.cat([unsplit(torch.cat([context, row])[None]).logits for row in rows])
        for side in ("right", "left"):
            assert_close(sharded(**ragged(side), prefix=prefix).logits, expected)


def test_without_a_pad_id_the_last_token_is_scored():
    unsplit = tiny_classifier("gpt2", pad_token_id=None)
    sharded = shard(unsplit, fast_paths=FastPaths(fused_head=False))
    assert_classifies(sharded, unsplit, ragged(), CLASSES)
    with pytest.warns(DirectPathWarning), pytest.raises(ValueError, match=r"set `model\.config\.pad_token_id`"):
        sharded(**ragged(), output_attentions=True)
    sharded.config.pad_token_id = unsplit.config.pad_token_id = PAD
    assert_classifies(sharded, unsplit, ragged(), CLASSES)


@pytest.mark.parametrize("make", [tiny_classifier, tiny_backbone])
def test_hidden_states_captures_and_interventions(make):
    unsplit, batch = make("llama"), ragged("left")
    sharded, mask = shard(unsplit), batch["attention_mask"].bool()
    block = unsplit.base_model.layers[1]
    with block.register_forward_hook(lambda _module, _args, x: 2 * x):
        alone = list(outputs_alone(unsplit, **batch, output_hidden_states=True))
        expected = (scores_alone if make is tiny_classifier else states_alone)(unsplit, **batch)
    with sharded.intervene("layers.1", lambda x, *_: 2 * x), sharded.capture("layers.2") as captured:
        out = sharded(**batch, output_hidden_states=True)
    assert type(out) is type(alone[0])
    assert_close(out[0], expected)
    for i in (0, 3, 4):
        assert_close(out.hidden_states[i][mask], torch.cat([each.hidden_states[i][0] for each in alone]))
    assert_close(next(iter(captured.values()))[mask], out.hidden_states[3][mask])
    with sharded.capture("layers.0", stop=True) as captured:
        sharded(**batch)
    assert_close(next(iter(captured.values()))[mask], out.hidden_states[1][mask])


def test_a_classifiers_backbone_and_head_can_be_called_apart():
    unsplit, batch = tiny_classifier("llama"), ragged()
    sharded, expected = shard(unsplit), states_alone(unsplit.model, **batch)
    assert_close(sharded.model(**batch).last_hidden_state, expected)
    assert sharded.get_submodule("score") is sharded.module.score
    assert_close(sharded.unembed(expected, norm=False), unsplit.score(expected))


def test_a_backbone_on_the_direct_path():
    unsplit = tiny_backbone("llama")
    sharded = shard(unsplit)
    with sharded.layers[0].register_forward_hook(lambda *_: None), pytest.warns(DirectPathWarning):
        assert_gives_states(sharded, unsplit, ragged("left"))


def test_offloaded_blocks(tmp_path):
    classifier = tiny_classifier("llama", **DEEP)
    classifier.model.layers.requires_grad_(False)
    options = {
        "step": {"batch_size": 5, "seq_len": 12},
        "recompute": True,
        "trainable": ["embed_tokens", "norm", "score"],
    }
    assert_classifies(from_disk(tmp_path, classifier, ["cpu"] * 2, 0.8, **options), classifier, ragged(), CLASSES)
    options |= {"auto_class": transformers.AutoModel, "trainable": ["embed_tokens", "norm"]}
    assert_gives_states(from_disk(tmp_path, classifier, ["cpu"] * 2, 0.8, **options), classifier.model, ragged())


@pytest.mark.parametrize("order", ["adapter first", "sharded first"])
def test_an_adapter_is_trained_saved_and_loaded(tmp_path, order):
    tiny_classifier("llama").save_pretrained(tmp_path / "base")

    def adapted(wrap=lambda model: model):
        base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
        return with_noise(peft.get_peft_model(wrap(base), peft.LoraConfig(task_type="SEQ_CLS", r=2))).eval()

    unsplit, batch = adapted(), ragged()
    sharded = shard(unsplit) if order == "adapter first" else adapted(shard)
    sharded.load_state_dict(unsplit.state_dict())
    assert_classifies(sharded, unsplit, batch, CLASSES)
    before = sharded.forward_backward(**batch, labels=CLASSES).loss
    torch.optim.SGD(sharded.parameters(), 0.01).step()
    assert sharded.score(**batch, labels=CLASSES).loss < before
    sharded.save_pretrained(tmp_path / "adapter")
    loaded = ShardedModel.from_pretrained(tmp_path / "adapter", stages=["cpu"] * 2, trainable=True)
    assert_close(loaded(**batch).logits, sharded(**batch).logits)
    trained = ({name for name, x in each.named_parameters() if x.requires_grad} for each in (loaded, unsplit))
    assert next(trained) == next(trained)
    assert_close(scores_alone(sharded.merge_and_unload(), **batch), loaded(**batch).logits)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_pefts_prompts_and_prefixes(kind):
    def adapted(model):
        return peft.get_peft_model(model, kind(task_type="SEQ_CLS", num_virtual_tokens=3)).eval()

    unsplit, later = adapted(tiny_classifier("llama")), adapted(shard(tiny_classifier("llama")))
    later.load_state_dict(unsplit.state_dict())
    expected = scores_alone(unsplit, **ragged())
    assert_close(shard(unsplit)(**ragged()).logits, expected)
    assert_close(later.score(**ragged(), loss_fn=lambda out, _: out.logits[:, 0]).row_losses, expected[:, 0])
    is_refused = kind is peft.PrefixTuningConfig
    with pytest.raises(ValueError, match="add the adapter before sharding") if is_refused else nullcontext():
        assert_close(later(**ragged()).logits, expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"labels": torch.zeros(5, 12).long()}, ValueError, "by row, not by token"),
        ({"labels": torch.tensor([0, 3, 0, 0, 0])}, ValueError, "has 3 in row 1"),
        ({"logits_to_keep": 1}, TypeError, "no `logits_to_keep`"),
        ({"position_ids": torch.arange(12)[None] % 2}, ValueError, "give each document a row"),
        ({"attention_mask": torch.arange(5)[:, None].expand(5, 12).clamp(max=1)}, ValueError, "row 0 is all padding"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        shard(tiny_classifier("llama"))(**ragged() | arguments)


def test_what_needs_a_head_or_tokens_is_refused(tmp_path):
    classifier, backbone = shard(tiny_classifier("llama")), shard(tiny_backbone("llama"))
    with pytest.raises(TypeError, match="a backbone has no head"):
        backbone.score(**ragged(), labels=CLASSES)
    with pytest.raises(ValueError, match="not both"):
        classifier.score(**ragged(), labels=CLASSES, loss_fn=pairwise)
    save_tiny_lm(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for model in (classifier, backbone):
        with pytest.raises(TypeError, match="predicts no tokens"):
            model.generate(**ragged())
        with pytest.raises(TypeError, match="predicts no tokens"):
            as_lm_eval(model, tokenizer)
        for find in (tune_prompt, search_prompt):
            with pytest.raises(TypeError, match="predicts no tokens"):
                find(model, tokenizer, [("a", "b")])


def test_other_heads_pooling_and_losses_are_refused():
    class Halved(transformers.LlamaForSequenceClassification):
        def forward(self, *args, **kwargs):
            out = super().forward(*args, **kwargs)
            out.logits = out.logits / 2
            return out

    with pytest.raises(ValueError, match="its logits are not the output of `score` at each row's last token"):
        shard(Halved(tiny_config("llama")))
    with pytest.raises(ValueError, match="other heads are not supported"):
        shard(randomized(transformers.AutoModelForTokenClassification, tiny_config("llama")))
    with pytest.raises(ValueError, match="not a causal LM, nor built on one"):
        shard(tiny_classifier("bert", is_decoder=False))
    model = tiny_classifier("llama")
    model.loss_function = lambda pooled_logits, **_: pooled_logits.sum()
    with pytest.raises(ValueError, match="its own `loss_function`"):
        shard(model)(**ragged(), labels=CLASSES)
