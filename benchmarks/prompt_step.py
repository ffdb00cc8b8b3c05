"""A prompt-tuning step beside PEFT on the same cores, with one row for each optimisation.

python -m benchmarks.prompt_step FOLDER      # with SST-2's train.tsv: a sentence, a tab, and 0 or 1
python -m benchmarks.prompt_step FOLDER --hybrid --rows 16 --prompt-length 100 --no-ladder
"""

import copy
import dataclasses
import random
from functools import partial
from pathlib import Path

import click
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import harness
from shardpipe import FastPaths, ShardedModel

ROWS = 32
_LINEAR_HEADS = {"num_key_heads": 12, "num_value_heads": 12, "key_head_dim": 64, "value_head_dim": 64}
NONE = FastPaths(**{field.name: False for field in dataclasses.fields(FastPaths)})
LADDER = {
    "stages in turn, no fast path": NONE,
    "+ no padding": dataclasses.replace(NONE, trim=True),
    "+ head only at labels": dataclasses.replace(NONE, trim=True, fused_head=True),
    "+ shared prompt": dataclasses.replace(NONE, trim=True, fused_head=True, share_prompt=True),
}


def sst2_batch(folder: Path, count: int = ROWS) -> dict[str, torch.Tensor]:
    rows = [line.split("\t") for line in (folder / "train.tsv").read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(rows)
    tokenizer = AutoTokenizer.from_pretrained(harness.GPT2)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [f"{text}\nSentiment: {'positive' if label == '1' else 'negative'}" for text, label in rows[:count]]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    is_last = torch.arange(batch["input_ids"].shape[1]) == batch["attention_mask"].sum(1, keepdim=True) - 1
    return batch | {"labels": batch["input_ids"].masked_fill(~is_last, -100)}


def hybrid_model():
    """Qwen3.5's mix of three gated delta layers to one of attention, at GPT-2's size, with random weights."""
    sizes = {"vocab_size": 50257, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
    linear = {f"linear_{name}": size for name, size in _LINEAR_HEADS.items()}
    config = AutoConfig.for_model("qwen3_5_text", **sizes, **heads, **linear, tie_word_embeddings=True)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def peft_step(model, length: int, batch, micro_batches: int = 1):
    """The step, and the prompt that it gives a gradient, summed over so many micro-batches."""
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=length, prompt_tuning_init="SAMPLE_VOCAB")
    tuned = get_peft_model(model, config).eval()
    prompt = tuned.prompt_encoder["default"].embedding.weight

    def step():
        prompt.grad = None
        for micro_batch in zip(*(x.chunk(micro_batches) for x in batch.values()), strict=True):
            loss = tuned(**dict(zip(batch, micro_batch, strict=True)), use_cache=False).loss
            (loss * len(micro_batch[0]) / len(batch["input_ids"])).backward()

    return step, prompt


def our_step(model, prompt, batch, fast_paths: FastPaths):
    model.fast_paths, prompt.grad = fast_paths, None
    model.forward_backward(**batch, prompt_embeds=prompt)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--prompt-length", "lengths", multiple=True, default=[20, 100])
@click.option("--repeats", default=3)
@click.option("--ladder/--no-ladder", default=True, help="Also time each optimisation's share.")
@click.option("--picture", type=click.Path(path_type=Path), help="Where to draw the stages over time.")
@click.option("--rows", "count", default=ROWS)
@click.option("--hybrid", is_flag=True, help="Use a model with recurrent layers in place of GPT-2.")
def main(folder, lengths, repeats, ladder, picture, count, hybrid):
    harness.start()
    torch.manual_seed(0)
    batch = sst2_batch(folder, count)
    plain = (hybrid_model() if hybrid else AutoModelForCausalLM.from_pretrained(harness.GPT2)).requires_grad_(False)
    model = ShardedModel(copy.deepcopy(plain), stages=harness.TWO_CPU_STAGES)
    for length in lengths:
        peft, peft_prompt = peft_step(copy.deepcopy(plain), length, batch)
        prompt = peft_prompt.detach().clone().requires_grad_()
        rungs = {
            **(LADDER if ladder else {}),
            "+ overlap": FastPaths(pack=False),
            "+ packed rows: the default": FastPaths(),
        }
        steps = {name: partial(our_step, model, prompt, batch, paths) for name, paths in rungs.items()}
        times = harness.race({"PEFT": peft, **{name: steps[name] for name in rungs if name not in LADDER}}, repeats)
        rows = [[f"PEFT, {torch.get_num_threads()} threads", f"{times['PEFT']:.2f}", "1.00x", "", ""]]
        for name, step in steps.items():
            with model.profile() as profile:
                seconds = harness.seconds(step)
            seconds = times.get(name, seconds)  # The ladder's slow rungs are timed once.
            busy = ", ".join(f"{share:.0%}" for share in profile.busy)
            error = f"{harness.relative_error(prompt.grad, peft_prompt.grad):.0e}"
            rows.append([name, f"{seconds:.2f}", f"{times['PEFT'] / seconds:.2f}x", busy, error])
        if picture and length == lengths[0]:
            profile.save(picture)
        title = f"{length} prompt tokens, cut {harness.cut_of(model)}"
        harness.print_table([title, "Seconds", "Speed", "Busy", "Gradient error"], rows)


if __name__ == "__main__":
    main()
