"""The prompts that a search tries: those that it may start from, and swaps of one token."""

import random
import re
from collections.abc import Sequence
from itertools import islice, takewhile

import torch
from torch import Tensor

from shardpipe import ShardedModel
from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.ranks import on_first_rank
from shardpipe.prompts.text_prompt import TextPrompts

_VOCABULARY_CHUNK = 8192  # embeddings made at a time
_LABEL_ORDERS = 6
_CUE_EXAMPLES = 1000


def starts(
    prompts: TextPrompts, examples: Sequence[Example], labels: list[str], length: int, seed: int
) -> list[list[int]]:
    """The labels in several orders, as a list ("food, music") and after the texts' cue ("Topic: food Topic: music").

    Naming the labels tells a model what the choice is, and their order moves its lean from one to another.
    """
    if not labels:
        return []
    words, cue, chance = [" ".join(label.split()) for label in labels], _cue(examples), random.Random(seed)
    found: list[list[int]] = []
    for _ in range(_LABEL_ORDERS):
        named = [word for _ in range(length // len(words) + 1) for word in chance.sample(words, len(words))]
        listed = prompts.fitted(named, ", ", length)
        cued = prompts.fitted([f"{cue} {word}" for word in named], " ", length) if cue else None
        for ids in (listed, cued):
            if ids and ids not in found:
                found.append(ids)
    return found


def _cue(examples: Sequence[Example]) -> str:
    """The whole words that the texts end in, on their last line."""
    columns = zip(*(reversed(example.text.rstrip()) for example in examples[:_CUE_EXAMPLES]), strict=False)
    ending = "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))[::-1]
    return " ".join(re.sub(r"^\S+", "", ending).rpartition("\n")[2].split())


class Swaps:
    """Draws swaps from those that a gradient ranks first."""

    def __init__(self, model: ShardedModel, prompts: TextPrompts, seed: int) -> None:
        self._model = model
        self._prompts = prompts
        self._vocabulary = torch.tensor(prompts.readable_ids(model.config.get_text_config().vocab_size))
        self._generator = torch.Generator().manual_seed(seed)

    def propose(self, ids: list[int], gradient: Tensor, candidates: int, top_k: int) -> list[list[int]]:
        """`gradient` is to the embeddings of `ids`."""
        # By the chain rule, the gradient to one-hot tokens is the gradient to their embeddings times the table.
        with torch.no_grad():
            tables = (self._model.embed(chunk).float() for chunk in self._vocabulary.split(_VOCABULARY_CHUNK))
            one_hot_gradient = torch.cat([gradient @ table.T for table in tables], dim=1)
        best = one_hot_gradient.topk(min(top_k, len(self._vocabulary)), largest=False).indices.cpu()
        # Devices may round a near tie differently, and every rank must score the same candidates.
        tokens = on_first_rank(lambda: self._vocabulary[best].tolist())
        swaps = [(at, token) for at, row in enumerate(tokens) for token in row if token != ids[at]]
        shuffled = (swaps[i] for i in torch.randperm(len(swaps), generator=self._generator).tolist())
        proposals = ([*ids[:at], token, *ids[at + 1 :]] for at, token in shuffled)
        return list(islice(filter(self._prompts.survives, proposals), min(candidates, len(swaps))))
