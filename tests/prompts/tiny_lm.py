"""A tiny GPT-2 with a tokenizer of its own, saved in a folder, and the unsplit model's results on it."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import shardpipe
from shardpipe.prompts.data.examples import builtin_task

CHAT_TEMPLATE = "<end>user\n{{ messages[0].content }}<end>{% if add_generation_prompt %}model\n{% endif %}"
PAIRS = [
    ("The soup needs salt.", "food"),
    ("He tuned his guitar before the first song.", "music"),
    ("Toast", "food"),
    ("The band played.", "music"),
    ("We had pancakes with maple syrup.", "food"),
    ("She sang", "music"),
    ("Rinse the rice twice.", "food"),
]


def train_tokenizer(*, byte_level=True):
    """Byte-level like GPT-2's, or else with a marker before each word like Llama 2's."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([f"{example.text} {example.target}" for example in builtin_task()[0]], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", bos_token="<end>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_lm(folder):
    tokenizer = train_tokenizer()
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 96, "vocab_size": len(tokenizer)}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def loss_alone(unsplit, tokenizer, text, target, prompt=None):
    """The summed loss of `target` after `text`, its token count, and whether greedy decoding would give it."""
    ids = torch.tensor(tokenizer(f"{text} {target}").input_ids)
    count = len(ids) - len(tokenizer(text).input_ids)
    embeds = unsplit.get_input_embeddings()(ids)
    embeds = embeds if prompt is None else torch.cat([prompt, embeds])
    logits = unsplit(inputs_embeds=embeds[None]).logits[0, -count - 1 : -1]
    loss = torch.nn.functional.cross_entropy(logits, ids[-count:], reduction="sum")
    return loss, count, torch.equal(logits.argmax(-1), ids[-count:])


def mean_loss(unsplit, tokenizer, pairs, prompt=None):
    results = [loss_alone(unsplit, tokenizer, text, target, prompt) for text, target in pairs]
    return sum(loss for loss, _, _ in results) / sum(count for _, count, _ in results)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny_lm(tmp_path_factory.mktemp("tiny-gpt2"))


@pytest.fixture(scope="session")
def tokenizer(model_folder):
    return AutoTokenizer.from_pretrained(model_folder)


@pytest.fixture(scope="session")
def unsplit(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder).requires_grad_(False)


@pytest.fixture(scope="session")
def model(model_folder):
    return shardpipe.ShardedModel.from_pretrained(model_folder, stages=["cpu", "cpu"])
