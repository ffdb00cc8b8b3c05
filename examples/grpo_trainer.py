"""TRL's `GRPOTrainer` on a sharded model, which samples and learns with each context computed once. Needs trl."""

import tempfile

import click
from arguments import example
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from shardpipe import ShardedModel

START = "The keeper of the lighthouse wrote up his log every evening. On the last day of the year he noted that "
TOPICS = ["the ships", "the weather", "his wages", "the lamp"]


def digits(completions, **_):
    """Any function of the texts will do. This one is the share of their characters that are digits."""
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


@example("distilbert/distilgpt2")
@click.option("--steps", default=8)
@click.option("--tokens", default=8, help="In each sample.")
def main(name, stages, steps, tokens):
    model = ShardedModel.from_pretrained(name, stages=stages, step={"labels_per_row": 1})
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = Dataset.from_list([{"prompt": START + topic} for topic in TOPICS])
    with tempfile.TemporaryDirectory() as out:
        # Two whole groups make a batch, with no gradient accumulation, so a group's rows stay together.
        together = {"per_device_train_batch_size": 16, "num_generations": 8, "disable_dropout": True}
        quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "bf16": False}
        args = GRPOConfig(out, max_steps=steps, max_completion_length=tokens, learning_rate=5e-3, **together, **quiet)
        adapter = LoraConfig(target_modules="all-linear", lora_alpha=16, task_type="CAUSAL_LM")
        trainer = GRPOTrainer(model, digits, args, prompts, processing_class=tokenizer, peft_config=adapter)
        trainer.remove_callback(PrinterCallback)
        with model.profile() as profile:
            trainer.train()
    for entry in trainer.state.log_history[:steps]:
        print(f"step {entry['step']}: reward {entry['reward']:.3f}")
    print(f"{profile.tokens_computed:,} tokens computed for {profile.tokens_given:,} given")


if __name__ == "__main__":
    main()
