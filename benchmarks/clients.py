"""Whole jobs in other tools, each beside the same tool on the plain model.

python -m benchmarks.clients grpo            # TRL's update: 2 contexts of 192 tokens x 8 completions of 32, with a LoRA
python -m benchmarks.clients grpo-step       # the same with its sampling and its reference
python -m benchmarks.clients lm-eval FOLDER  # five-shot SST-2 through the harness; FOLDER has train.tsv and dev.tsv
python -m benchmarks.clients lm-eval FOLDER --generate      # as `generate_until`
python -m benchmarks.clients harvest         # the middle block's output, beside a whole forward
"""

import copy
import logging
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import harness
from benchmarks.trees import tree_batch, with_lora
from shardpipe import ShardedModel, as_lm_eval

STAGES = harness.TWO_CPU_STAGES


@click.group(help=__doc__)
def main():
    harness.start()


def grpo_update(model, tokenizer, ids, completion):
    """What `GRPOTrainer` does in a step once it has its samples. The step returns the gradient."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    settings = {"per_device_train_batch_size": len(ids), "bf16": False, "activation_checkpointing": False}
    args = GRPOConfig(tempfile.mkdtemp(), num_generations=8, use_cpu=True, disable_dropout=True, **settings)
    rows = Dataset.from_list([{"prompt": "unused"}])
    trainer = GRPOTrainer(model, lambda **_: [], args, train_dataset=rows, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    inputs = {"advantages": torch.linspace(-1, 1, len(ids)), "num_items_in_batch": torch.tensor(len(ids) * completion)}
    for name, part in (("prompt", ids[:, :-completion]), ("completion", ids[:, -completion:])):
        inputs |= {f"{name}_ids": part, f"{name}_mask": torch.ones_like(part)}
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=0)

    def step():
        optimizer.zero_grad()
        trainer.compute_loss(model, inputs).backward()
        optimizer.step()
        return torch.cat([weight.grad.flatten() for weight in weights])

    return step


@main.command()
@click.option("--repeats", default=3)
def grpo(repeats):
    base, tokenizer = AutoModelForCausalLM.from_pretrained(harness.GPT2), AutoTokenizer.from_pretrained(harness.GPT2)
    plain = with_lora(base)
    ids, _ = tree_batch([(2, 192), (8, 32)])
    # TRL applies the head itself, so the stages are planned as if there were next to none.
    step = {"batch_size": 16, "seq_len": 224, "prefix_len": 192, "group_size": 8, "labels_per_row": 1}
    model = ShardedModel(copy.deepcopy(plain), stages=STAGES, step=step)
    theirs, ours = (grpo_update(each, tokenizer, ids, 32) for each in (plain, model))
    expected = theirs()
    with model.profile() as profile:
        error = harness.relative_error(ours(), expected)
    steps = {"TRL, plain model": theirs, "The same, head at labels only": head_at_labels(theirs), "TRL, sharded": ours}
    times = harness.race(steps, repeats, warm_up=0)
    rows = [[x, f"{time:.2f}", f"{times['TRL, plain model'] / time:.2f}x"] for x, time in times.items()]
    harness.print_table(["", "Seconds", "Speed"], rows)
    print(f"Error of the gradient: {error:.0e}\n{profile}")


def whole_grpo_step(model, tokenizer, prompts):
    """The step returns its samples."""
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    samples = []

    def reward(completion_ids, **_):
        samples[:] = completion_ids
        return [float(sum(ids) % 7) for ids in completion_ids]

    settings = {"per_device_train_batch_size": 16, "num_generations": 8, "max_completion_length": 32, "beta": 0.04}
    settings |= {"max_steps": 1, "learning_rate": 0, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    args = GRPOConfig(tempfile.mkdtemp(), bf16=False, activation_checkpointing=False, disable_dropout=True, **settings)
    rows = Dataset.from_list([{"prompt": each} for each in prompts])

    trainer = GRPOTrainer(model, reward, args, train_dataset=rows, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)

    def step():
        torch.manual_seed(0)
        trainer.train()
        return list(samples)

    return step


@main.command("grpo-step")
@click.option("--repeats", default=3)
def grpo_step(repeats):
    base, tokenizer = AutoModelForCausalLM.from_pretrained(harness.GPT2), AutoTokenizer.from_pretrained(harness.GPT2)
    words = [i for i in range(1000, 20_000) if (word := tokenizer.decode([i]))[0] == " " and word[1:].isalpha()]
    prompts = tokenizer.batch_decode([words[:192], words[192:384]])
    plain = with_lora(base)
    step = {"batch_size": 16, "seq_len": 224, "prefix_len": 192, "group_size": 8, "labels_per_row": 1}
    model = ShardedModel(copy.deepcopy(plain), stages=STAGES, step=step)
    theirs, ours = (whole_grpo_step(each, tokenizer, prompts) for each in (plain, model))
    with model.profile() as profile:
        same = sum(a == b for a, b in zip(head_at_labels(theirs)(), ours(), strict=True))
    steps = {"TRL, plain model": theirs, "The same, head at labels only": head_at_labels(theirs), "TRL, sharded": ours}
    times = harness.race(steps, repeats, warm_up=0)
    rows = [[x, f"{time:.2f}", f"{times['TRL, plain model'] / time:.2f}x"] for x, time in times.items()]
    harness.print_table(["", "Seconds", "Speed"], rows)
    print(f"{same} of 16 samples are the same.\n{profile}")


def head_at_labels(step):
    """TRL leaves unlabelled positions out of its head only where it has its Triton kernel, as on a GPU."""
    return mock.patch("trl.trainer.utils._use_triton", lambda _: True)(step)


def sst2_task(folder, sampler):
    from datasets import Dataset

    def split(name):
        lines = (folder / f"{name}.tsv").read_text(encoding="utf-8").splitlines()
        return Dataset.from_list([{"text": line[:-2], "label": int(line[-1])} for line in lines])

    splits = {name: split(name) for name in ("train", "dev")}
    return {
        "task": "sst2_five_shot",
        "custom_dataset": lambda **_: splits,
        "output_type": "multiple_choice",
        "fewshot_split": "train",
        "test_split": "dev",
        "fewshot_config": {"sampler": sampler},
        "num_fewshot": 5,
        "doc_to_text": "Review: {{text}}\nThe reviewer",
        "doc_to_choice": ["did not like it", "liked it"],
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }


def as_generation(task):
    choices = task["doc_to_choice"]
    return {name: value for name, value in task.items() if name != "doc_to_choice"} | {
        "output_type": "generate_until",
        "doc_to_target": lambda doc: choices[doc["label"]],
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
    }


@main.command("lm-eval")
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--sampler", default="first_n", help="first_n gives all questions the same shots; default draws them.")
@click.option("--questions", default=32)
@click.option("--generate", is_flag=True, help="Have the model write its answer, of up to 8 tokens.")
@click.option("--repeats", default=3)
def lm_eval_(folder, sampler, questions, generate, repeats):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    logging.disable(logging.WARNING)
    gpt2, tokenizer = AutoModelForCausalLM.from_pretrained(harness.GPT2), AutoTokenizer.from_pretrained(harness.GPT2)
    model = ShardedModel(copy.deepcopy(gpt2), stages=STAGES)
    lms = {f"`HFLM`, batch size {size}": HFLM(gpt2, tokenizer=tokenizer, batch_size=size) for size in (1, 4, 16)}
    lms["`as_lm_eval`"] = as_lm_eval(model, tokenizer)
    task, manager, results = sst2_task(folder, sampler), TaskManager(include_defaults=False), {}
    task = as_generation(task) if generate else task

    def run(name):
        found = simple_evaluate(lms[name], tasks=[dict(task)], limit=questions, bootstrap_iters=0, task_manager=manager)
        answers = [sample["filtered_resps"] for sample in found["samples"][task["task"]]]
        accuracy = found["results"][task["task"]][f"{task['metric_list'][0]['metric']},none"]
        results[name] = answers if generate else torch.tensor([[score for score, _ in x] for x in answers]), accuracy

    def difference(found):
        if generate:
            return f"{sum(a != b for a, b in zip(found, expected, strict=True))} answers"
        return f"{harness.relative_error(found, expected):.0e}"

    with model.profile() as profile:
        run("`as_lm_eval`")
    times = harness.race({name: partial(run, name) for name in lms}, repeats, warm_up=0)
    best, expected = min(list(times.values())[:-1]), results[next(iter(lms))][0]
    rows = [
        [
            name,
            f"{time:.2f}",
            f"{best / time:.2f}x",
            f"{results[name][1]:.3f}",
            difference(results[name][0]),
        ]
        for name, time in times.items()
    ]
    harness.print_table(["", "Seconds", "Speed", "Accuracy", "Difference"], rows)
    print(profile)


@main.command()
@click.option("--repeats", default=5)
@torch.no_grad()
def harvest(repeats):
    ids, layer = tree_batch([(16, 128)])[0], "transformer.h.5"
    whole = ShardedModel.from_pretrained(harness.GPT2, stages=STAGES)
    virtual_stages = [("cpu", range(start, start + 3)) for start in range(0, 12, 3)]
    spread = ShardedModel.from_pretrained(harness.GPT2, stages=virtual_stages, step={"labels_per_row": 1})
    blocks_only = ShardedModel.from_pretrained(harness.GPT2, stages=STAGES, step={"labels_per_row": 1})

    def captured(model, stop, **keywords):
        with model.capture(layer, stop=stop) as acts:
            model(ids, **keywords)
        return acts[layer]

    steps = {
        f"Whole forward (cut {harness.cut_of(whole)})": partial(captured, whole, False),
        f"With `logits_to_keep=1` (cut {harness.cut_of(blocks_only)})": partial(
            captured, blocks_only, False, logits_to_keep=1
        ),
        f"`stop=True` (cut {harness.cut_of(whole)})": partial(captured, whole, True),
        f"`stop=True`, spread (cut {harness.cut_of(spread)})": partial(captured, spread, True),
    }
    harness.race_results(steps, repeats)


if __name__ == "__main__":
    main()
