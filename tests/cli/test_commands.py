import json
import re
import shlex
import signal
from pathlib import Path

import pytest
import torch

from shardpipe import Plan, SoftPrompt
from shardpipe.cli.report import Report
from shardpipe.prompts.task import Step
from tests.offloaded import deep_model, weight_bytes
from tests.prompts.tiny_lm import mean_loss
from tests.tiny_models import tiny_config

SMALL = ["--steps", 2, "--prompt-length", 3, "--stages", "cpu,cpu"]


def greedy(unsplit, tokenizer, text, new_tokens, prompt=None):
    embeds = unsplit.get_input_embeddings()(torch.tensor(tokenizer(text).input_ids))
    embeds = embeds if prompt is None else torch.cat([prompt, embeds])
    ids = unsplit.generate(inputs_embeds=embeds[None], max_new_tokens=new_tokens, do_sample=False)[0]
    return tokenizer.decode(ids, skip_special_tokens=True) + "\n"


def test_tune_prints_the_plan_and_scores_and_never_reuses_a_default_folder(run, model_folder):
    result = run("tune", model_folder, *SMALL)
    assert re.search(r"stage +device.*before \(no prompt\): loss.*after: +loss.*out/tune-1", result.stdout, re.DOTALL)
    assert re.search(r"^step 2/2  loss \d+\.\d+  [\d,]+ tokens/s  0:00:00 left$", result.stderr, re.MULTILINE)
    assert not re.search("[\r\x1b]", result.output)
    first = Path("out/tune-1/metrics.json").read_text()
    assert {"losses", "eval_loss", "eval_accuracy"} <= json.loads(first).keys()
    run("tune", model_folder, *SMALL, "--data", "data.jsonl")
    assert Path("out/tune-1/metrics.json").read_text() == first
    assert "eval_loss" not in json.loads(Path("out/tune-2/metrics.json").read_text())


def test_a_bare_table_becomes_a_task_and_the_suggested_command_uses_the_prompt(run, model_folder, tokenizer, unsplit):
    Path("a.tsv").write_text("it's $(dull)\t0\nfun\t1\n")
    task = ["--template", r"Review: {text}\nSentiment:", "--labels", "0=bad,1=good"]
    result = run("tune", model_folder, *SMALL, "--data", "a.tsv", "--eval", "a.tsv", *task, "--out", "my out")
    pairs = [("Review: it's $(dull)\nSentiment:", "bad"), ("Review: fun\nSentiment:", "good")]
    prompt = SoftPrompt.from_pretrained("my out").weight.detach()
    reported = json.loads(Path("my out/metrics.json").read_text())["eval_loss"]
    assert reported == pytest.approx(mean_loss(unsplit, tokenizer, pairs, prompt).item(), rel=1e-5)
    command = shlex.split(result.stdout.splitlines()[-1])[1:]
    assert run(*command, "--stages", "cpu,cpu").stdout == greedy(unsplit, tokenizer, pairs[0][0], 20, prompt)


def test_search_prints_its_prompt_and_generate_puts_it_before_the_text(run, model_folder, tokenizer, unsplit):
    result = run("search", model_folder, *SMALL, "--data", "data.jsonl", "--candidates", 3)
    prompt = Path("out/search-1/prompt.txt").read_text().removesuffix("\n")
    assert f"Prompt: {prompt!r}" in result.stdout
    generate = ["generate", model_folder, "Toast", "--max-new-tokens", 5, "--stages", "cpu=0,cpu=1-1"]
    assert run(*generate).stdout == greedy(unsplit, tokenizer, "Toast", 5)
    assert run(*generate, "--prompt", "out/search-1").stdout == greedy(unsplit, tokenizer, f"{prompt}\nToast", 5)


def test_a_signal_gives_its_exit_code_and_resume_finds_the_latest_run(run, model_folder, monkeypatch):
    command = ["tune", model_folder, *SMALL, "--data", "data.jsonl"]
    with monkeypatch.context() as patch:
        patch.setattr(Report, "step", lambda self, step: signal.raise_signal(signal.SIGTERM))
        assert "stopped after step 1 and saved in out/tune-1" in run(*command, exit_code=143).stderr
    assert "seed was 0 and is now 1" in run(*command, "--resume", "--seed", 1, exit_code=1).stderr
    assert "step 1/2" not in run(*command, "--resume").stderr
    assert len(json.loads(Path("out/tune-1/metrics.json").read_text())["losses"]) == 2


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with Report() as report:
        report.step(Step(1, 61, 2.5, tokens=1000, seconds=2.0))
    assert re.search(r"step 1/61  loss 2\.5000  500 tokens/s  0:02:00 left", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flags", "budgets"),
    [
        (["--stages", "cuda:3,cuda:0", "--max-memory", "24GiB"], {"cuda:3": 24 * 2**30, "cuda:0": 24 * 2**30}),
        (["--max-memory", "cuda:1=10GiB, cuda:0=1GB"], {"cuda:1": 10 * 2**30, "cuda:0": 10**9}),
    ],
)
def test_plan_takes_budgets_for_devices_that_are_not_here(run, model_folder, flags, budgets):
    stages = json.loads(run("plan", model_folder, *flags, "--seq-len", 16, "--json").stdout)["stages"]
    assert [(stage["device"], stage["budget_bytes"]) for stage in stages] == list(budgets.items())


@pytest.mark.parametrize(
    ("model_type", "said"),
    [("llama", "overlap, shared starts, token chunks, packs, fused head."), ("lfm2", "No packs: this model's layers")],
)
def test_plan_says_which_fast_paths_a_model_gets(run, model_type, said):
    tiny_config(model_type).save_pretrained("config")
    assert said in run("plan", "config", "--seq-len", 16).stdout


def test_plan_shows_the_cache_of_new_tokens(run, model_folder):
    printed = run("plan", model_folder, "--seq-len", 16, "--new-tokens", 8, "--save", "plan.json").stdout
    assert re.search(r"16 tokens, and 8 new.*weights +cache +peak", printed, re.DOTALL)
    assert all(stage.cache_bytes for stage in Plan.load("plan.json").stages)


def test_a_saved_plan_is_accepted_as_stages(run, model_folder):
    options = ["--stages", "cpu", "--seq-len", 16, "--dtype", "bf16", "--trainable", "lm_head", "--recompute"]
    printed = run("plan", model_folder, *options, "--save", "plan.json").stdout
    plan = Plan.load("plan.json")
    assert printed == f"{plan}\n"
    assert "bfloat16" in plan.dtype
    tune = ["tune", model_folder, "--data", "data.jsonl", "--steps", 1, "--dtype", "bf16", "--stages", "plan.json"]
    assert str(plan) in run(*tune).stdout


@pytest.mark.parametrize(("name", "extra", "share"), [("nf4", "bitsandbytes", 0.2), ("int8", "torchao", 0.33)])
def test_quantize_and_offload_reach_the_plan_and_the_run(run, tokenizer, name, extra, share):
    pytest.importorskip(extra)
    model = deep_model(num_hidden_layers=6, vocab_size=len(tokenizer))
    model.save_pretrained("deep")
    tokenizer.save_pretrained("deep")
    flags = ["--stages", "cpu", "--quantize", name, "--offload", "disk"]
    step = ["--batch-size", 1, "--seq-len", 24, "--prompt-length", 2, "--recompute"]
    (stage,) = json.loads(run("plan", "deep", *flags, *step, "--json").stdout)["stages"]
    blocks = weight_bytes(model.model.layers)
    assert stage["weight_bytes"] < weight_bytes(model) - blocks * (1 - share)
    flags += ["--max-memory", stage["peak_bytes"] - blocks // 20]
    result = run("tune", "deep", *flags, "--data", "data.jsonl", "--steps", 1, "--batch-size", 1, "--prompt-length", 2)
    assert "They wait on disk" in result.stdout and f"--quantize {name}" in result.stdout.splitlines()[-1]
