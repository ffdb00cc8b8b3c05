import json
import signal
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import shardpipe
from shardpipe import SoftPrompt, tune_prompt
from shardpipe.prompts.checkpoint import Checkpoint
from shardpipe.prompts.encoding import Encoded
from shardpipe.prompts.label_scores import extensions, label_scores
from shardpipe.prompts.task import Task
from tests.prompts.tiny_lm import PAIRS, loss_alone, mean_loss

SMALL = {"prompt_length": 3, "steps": 6, "batch_size": 3}


@pytest.fixture(scope="module")
def unbroken(model, tokenizer):
    return tune_prompt(model, tokenizer, PAIRS, eval=PAIRS, **SMALL)


def at_step(number, action):
    return lambda step: action() if step.number == number else None


def test_tuning_equals_a_plain_loop_on_the_unsplit_model(model, tokenizer, unsplit):
    result = tune_prompt(model, tokenizer, PAIRS, prompt_length=3, steps=5, batch_size=len(PAIRS), lr=0.05)
    weight = SoftPrompt.from_vocab(model, 3, seed=0).weight
    optimizer = torch.optim.Adam([weight], betas=(0.9, 0.99))
    losses = []
    for lr in (0.05, 0.05, 0.05, 0.05, 0.025):
        loss = mean_loss(unsplit, tokenizer, PAIRS, weight)
        loss.backward()
        torch.nn.utils.clip_grad_norm_([weight], 1.0)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert result.losses == pytest.approx(losses, rel=1e-5)
    assert_close(result.prompt.weight, weight)
    assert losses[-1] < losses[0]


def test_a_small_set_of_targets_is_scored_by_the_likeliest(unbroken, tokenizer, unsplit):
    for evaluation, prompt in [(unbroken.before, None), (unbroken.after, unbroken.prompt.weight.detach())]:
        picks = [
            min(["food", "music"], key=lambda y: loss_alone(unsplit, tokenizer, x, y, prompt)[0]) for x, _ in PAIRS
        ]
        assert evaluation.accuracy == sum(pick == y for pick, (_, y) in zip(picks, PAIRS, strict=True)) / len(PAIRS)
        assert evaluation.loss == pytest.approx(mean_loss(unsplit, tokenizer, PAIRS, prompt).item(), rel=1e-5)


def test_other_targets_are_scored_by_exact_match(model, tokenizer, unsplit):
    pairs = {}
    for text in (f"The {word}" for word in tokenizer.get_vocab() if word.isascii() and word.isalpha()):
        token = unsplit(torch.tensor([tokenizer(text).input_ids])).logits[0, -1].argmax()
        if (target := tokenizer.decode(token)).startswith(" ") and target[1:].isalpha():
            pairs[target[1:]] = text
    (first, a), (second, b), (third, c) = sorted(pairs.items())[:3]
    examples = [(a, first), (b, second), (c, f"{third} zq"), ("Toast", "jam")]
    assert [loss_alone(unsplit, tokenizer, *pair)[2] for pair in examples] == [True, True, False, False]
    before = tune_prompt(model, tokenizer, [("a", "b b b")], eval=examples, steps=1).before
    assert before.accuracy == 0.5
    assert before.loss == pytest.approx(mean_loss(unsplit, tokenizer, examples).item(), rel=1e-5)


def test_a_trainable_model_in_train_mode_is_held_still_and_then_restored(model_folder, tokenizer, unbroken):
    model = shardpipe.ShardedModel(AutoModelForCausalLM.from_pretrained(model_folder), stages=["cpu", "cpu"]).train()
    assert tune_prompt(model, tokenizer, PAIRS, **SMALL).losses == pytest.approx(unbroken.losses, rel=1e-5)
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_resume_ends_with_the_unbroken_prompt(model, tokenizer, unbroken, tmp_path, number):
    handler = signal.getsignal(number)
    options = {"eval": PAIRS, "out": tmp_path, **SMALL}
    with pytest.raises(KeyboardInterrupt, match="stopped after step 4"):
        tune_prompt(model, tokenizer, PAIRS, **options, on_step=at_step(4, lambda: signal.raise_signal(number)))
    assert signal.getsignal(number) is handler
    assert json.loads((tmp_path / "metrics.json").read_text())["losses"] == unbroken.losses[:4]
    steps = []
    resumed = tune_prompt(model, tokenizer, PAIRS, **options, resume=True, on_step=steps.append)
    assert [step.number for step in steps] == [5, 6]
    assert (resumed.losses, resumed.before, resumed.after) == (unbroken.losses, unbroken.before, unbroken.after)
    assert torch.equal(SoftPrompt.from_pretrained(tmp_path).weight, unbroken.prompt.weight)


@pytest.mark.parametrize(("crash_at", "first_resumed"), [(1, 1), (5, 5), (6, None)])
def test_resume_after_a_crash_starts_from_the_last_interval(
    model, tokenizer, unbroken, tmp_path, crash_at, first_resumed
):
    options = {"out": tmp_path, "checkpoint_every": 4, "resume": True, **SMALL}
    with pytest.raises(ZeroDivisionError):
        tune_prompt(model, tokenizer, PAIRS, **options, on_step=at_step(crash_at, lambda: 1 / 0))
    steps = []
    resumed = tune_prompt(model, tokenizer, PAIRS, **options, on_step=steps.append)
    assert (steps[0].number if steps else None) == first_resumed
    assert torch.equal(resumed.prompt.weight, unbroken.prompt.weight)


def test_resume_names_everything_that_differs(model, tokenizer, tmp_path):
    tune_prompt(model, tokenizer, PAIRS, out=tmp_path, **SMALL)
    message = r"data was '7 examples .* is now '6 examples .*; lr was 0\.02 and is now 0\.1\. "
    with pytest.raises(ValueError, match=message):
        tune_prompt(model, tokenizer, PAIRS[1:], out=tmp_path, resume=True, lr=0.1, **SMALL)


def test_results_are_replaced_only_when_asked_and_other_files_never(model, tokenizer, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "prompt.txt").write_text("from a search")
    with pytest.raises(FileExistsError, match="--overwrite"):
        tune_prompt(model, tokenizer, PAIRS, out=tmp_path, **SMALL)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        tune_prompt(model, tokenizer, PAIRS, out=tmp_path, resume=True, **SMALL)
    tune_prompt(model, tokenizer, PAIRS, out=tmp_path, overwrite=True, **SMALL)
    ours = {"adapter_config.json", "adapter_model.safetensors", "checkpoint.safetensors", "loss.svg", "metrics.json"}
    assert {path.name for path in tmp_path.iterdir()} == ours | {"prompt_layout.json", "notes.txt"}


@pytest.mark.parametrize("broken", ["loss", "gradient"])
def test_a_step_that_is_not_finite_stops_the_run_and_keeps_the_last_good_prompt(model, tokenizer, tmp_path, broken):
    prompts = []

    class BreaksAtStepFour:
        def __getattr__(self, name):
            return getattr(model, name)

        def forward_backward(self, prompt_embeds, **batch):
            prompts.append(prompt_embeds.weight.detach().clone())
            result = model.forward_backward(**batch, prompt_embeds=prompt_embeds)
            if len(prompts) < 4:
                return result
            prompt_embeds.weight.grad[0, 0] = torch.inf
            return replace(result, loss=torch.tensor(torch.nan)) if broken == "loss" else result

    with pytest.raises(FloatingPointError, match="at step 4 is not finite"):
        tune_prompt(BreaksAtStepFour(), tokenizer, PAIRS, out=tmp_path, **SMALL)
    last_good = prompts[2] if broken == "loss" else prompts[3]
    assert torch.equal(SoftPrompt.from_pretrained(tmp_path).weight, last_good)
    assert torch.equal(Checkpoint.load(tmp_path / "checkpoint.safetensors").prompt, last_good)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be a positive"),
        ({"lr": float("nan")}, "lr must be a positive"),
        ({"resume": True}, "needs out="),
        ({"eval": [("the " * 200, "food")]}, "example 1: .* exceed the model's 96 positions"),
    ],
)
def test_bad_settings_are_refused_before_a_step(model, tokenizer, options, message):
    with pytest.raises(ValueError, match=message):
        tune_prompt(model, tokenizer, PAIRS, **options, on_step=pytest.fail)


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [((0.9, 0.8, 0.1, 0.05), 1), ((0.9, 0.8, 0.7, 0.05), 2), ((0.9, 0.4, 0.3, 0.05), 0), ((0.6, 0.3, 0.0, 0.4), 3)],
)
def test_a_label_that_starts_another_does_not_count_the_other_s_probability(probabilities, expected):
    rows = [Encoded([7, *ids], 1) for ids in ([1], [1, 0], [1, 0, 0], [2])]
    assert label_scores(-torch.tensor([probabilities]).log(), extensions(rows, 4)).argmax() == expected


def test_resume_refuses_other_weights_under_the_same_name(model, model_folder, tokenizer, tmp_path):
    tune_prompt(model, tokenizer, PAIRS, out=tmp_path, **SMALL)
    other = shardpipe.ShardedModel.from_pretrained(model_folder, stages=["cpu"])
    tune_prompt(other, tokenizer, PAIRS, out=tmp_path, resume=True, **SMALL)
    other.transformer.h[1].mlp.c_proj.weight.mul_(1.2)
    with pytest.raises(ValueError, match="its weights or its adapter differ"):
        tune_prompt(other, tokenizer, PAIRS, out=tmp_path, resume=True, **SMALL)


def test_resume_refuses_weights_whose_change_hides_in_half_precision_s_rounding(model_folder, tokenizer, tmp_path):
    def load(**options):
        return shardpipe.ShardedModel.from_pretrained(model_folder, dtype=torch.bfloat16, **options)

    first = load(stages=["cpu", "cpu"])
    first.transformer.h[1].mlp.c_proj.weight.mul_(2**-4)
    tune_prompt(first, tokenizer, PAIRS, out=tmp_path, **SMALL)
    other = load(stages=["cpu"])
    other.transformer.h[1].mlp.c_proj.weight.mul_(2**-4)
    tune_prompt(other, tokenizer, PAIRS, out=tmp_path, resume=True, **SMALL)
    other.transformer.h[1].mlp.c_proj.weight.neg_()
    with pytest.raises(ValueError, match="its weights or its adapter differ"):
        tune_prompt(other, tokenizer, PAIRS, out=tmp_path, resume=True, **SMALL)


def test_the_prompt_is_saved_before_the_last_evaluation(model, tokenizer, unbroken, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    on_step = at_step(SMALL["steps"], lambda: monkeypatch.setattr(Task, "evaluate", interrupt))
    with pytest.raises(KeyboardInterrupt):
        tune_prompt(model, tokenizer, PAIRS, eval=PAIRS, out=tmp_path, on_step=on_step, **SMALL)
    assert torch.equal(SoftPrompt.from_pretrained(tmp_path).weight, unbroken.prompt.weight)


def test_a_run_s_settings_are_recorded_as_the_first_release_did(model, model_folder, tokenizer, tmp_path):
    """Otherwise its checkpoints would open, but be refused as those of another run."""
    tune_prompt(model, tokenizer, PAIRS, out=tmp_path, **SMALL)
    defaults = {"lr": 0.02, "seed": 0, "init_text": None, "chat": False, "eos": False, "eval": None}
    identity = {"model": model_folder, "dtype": "float32", "data": "7 examples (4006da8cf8bd)"}
    assert Checkpoint.load(tmp_path / "checkpoint.safetensors").settings == SMALL | defaults | identity
