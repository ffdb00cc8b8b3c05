"""Examples to token ids, and token ids to batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypedDict

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from shardpipe import ShardedModel
from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.plain_text import PlainText

IGNORED = -100


@dataclass(frozen=True)
class Encoded:
    """A text's tokens followed by its target's."""

    ids: list[int]
    target_start: int


class Encoder:
    """A row starts with the tokens that generation sees. `chat` makes the text a user's turn; `eos` ends the target."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, chat: bool = False, eos: bool = False) -> None:
        if chat and not tokenizer.chat_template:
            raise ValueError(
                f"{tokenizer.name_or_path} has no chat template: drop --chat, or use an instruction model."
            )
        if eos and tokenizer.eos_token_id is None:
            raise ValueError(f"{tokenizer.name_or_path} has no end-of-text token: drop --eos.")
        self.tokenizer = tokenizer
        self._plain = PlainText(tokenizer)
        self._chat = chat
        self._start = [] if chat else _leading_special_ids(tokenizer)  # a chat template writes its own
        self._end = [tokenizer.eos_token_id] if eos else []

    def text_ids(self, text: str) -> list[int]:
        """The tokens that the model continues from."""
        return self._plain.chat_ids(text) if self._chat else self._start + self._plain.ids(self._context(text))

    def encode(self, example: Example) -> Encoded:
        context = self._context(example.text)
        spaced = self._chat or context[-1].isspace() or example.target[0].isspace()
        text = self.text_ids(example.text)
        target = self._plain.ids(("" if spaced else " ") + example.target, after=context)
        if not (text and target):
            raise ValueError(f"{example.place}: the tokenizer leaves no tokens for the text or none for the target.")
        return Encoded(text + target + self._end, len(text))

    def check_lengths(self, examples: Iterable[Example], model: ShardedModel, prompt_length: int) -> None:
        """Refuse now, rather than at some later step, an example that is too long for the model."""
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if positions is None or positions <= 0:
            return
        room = positions - prompt_length
        added = len(self.encode(Example("a", "a")).ids)
        for example in examples:
            # A token is at least a byte, so most rows need not be tokenised.
            may_not_fit = len(example.text.encode()) + len(example.target.encode()) + added > room
            if may_not_fit and (length := len(self.encode(example).ids)) > room:
                raise ValueError(
                    f"{example.place}: its {length:,} tokens and the prompt's {prompt_length} exceed the model's "
                    f"{positions:,} positions. Shorten or remove it, or lower --prompt-length."
                )

    def _context(self, text: str) -> str:
        if self._chat:
            return self._plain.chat(text)
        # Most tokenizers keep a space with the word after it. Spaces that start a line are indentation, and stay.
        bare = text.rstrip(" ")
        return text if bare.endswith("\n") else bare


class Collated(TypedDict):
    input_ids: Tensor
    attention_mask: Tensor
    labels: Tensor


def collate(rows: Sequence[Encoded]) -> Collated:
    """Right-padded `input_ids`, `attention_mask`, and `labels` at the targets only."""
    input_ids = torch.zeros(len(rows), max(len(row.ids) for row in rows), dtype=torch.long)
    attention_mask = torch.zeros_like(input_ids)
    labels = torch.full_like(input_ids, IGNORED)
    for i, row in enumerate(rows):
        end = len(row.ids)
        input_ids[i, :end] = torch.tensor(row.ids)
        attention_mask[i, :end] = 1
        labels[i, row.target_start : end] = input_ids[i, row.target_start : end]
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens the two share."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _leading_special_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text. What it puts after one must not come between text and target."""
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    return list(takewhile(lambda token: token not in bare, tokenizer("a")["input_ids"]))
