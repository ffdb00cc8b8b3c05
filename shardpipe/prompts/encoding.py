"""Examples to token ids, and token ids to batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from shardpipe.prompts.data.examples import Example

IGNORED = -100


@dataclass(frozen=True)
class Encoded:
    """A text's tokens followed by its target's."""

    ids: list[int]
    target_start: int


class Encoder:
    """Tokenises a target as it would be after its text. `chat` makes the text a user's turn; `eos` ends the target."""

    def __init__(self, tokenizer: Any, *, chat: bool = False, eos: bool = False) -> None:
        if chat and not tokenizer.chat_template:
            raise ValueError(
                f"{tokenizer.name_or_path} has no chat template: drop --chat, or use an instruction model."
            )
        if eos and tokenizer.eos_token_id is None:
            raise ValueError(f"{tokenizer.name_or_path} has no end-of-text token: drop --eos.")
        self.tokenizer = tokenizer
        self._chat = chat
        self._start = [] if chat else _leading_special_ids(tokenizer)  # a chat template writes its own
        self._end = [tokenizer.eos_token_id] if eos else []

    def text_ids(self, text: str) -> list[int]:
        """The tokens that the model continues from."""
        return self._ids(self._context(text))

    def encode(self, example: Example) -> Encoded:
        context = self._context(example.text)
        spaced = self._chat or context[-1].isspace() or example.target[0].isspace()
        ids = self._ids(context + ("" if spaced else " ") + example.target)
        # A token that spans the join belongs to the target.
        target_start = common_length(self._ids(context), ids)
        if not 0 < target_start < len(ids):
            raise ValueError(f"{example.place}: the tokenizer leaves no tokens for the text or none for the target.")
        return Encoded(ids + self._end, target_start)

    def check_lengths(self, examples: Iterable[Example], model: Any, prompt_length: int) -> None:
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
        if not self._chat:
            return text.rstrip(" ")  # most tokenizers keep a space with the word after it
        turn = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)

    def _ids(self, text: str) -> list[int]:
        return self._start + self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def collate(rows: Sequence[Encoded]) -> dict[str, Tensor]:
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


def _leading_special_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text. What it puts after one must not come between text and target."""
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    return list(takewhile(lambda token: token not in bare, tokenizer("a")["input_ids"]))
