"""Examples to token ids, and token ids to batches.

A target always follows exactly the tokens that generation would see before it. In a conversation that holds for each
reply, also where the chat template rewrites the turns before it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from shardpipe import ShardedModel
from shardpipe.prompts.chat_template import CLOCK, ChatTemplate, source_of
from shardpipe.prompts.data.conversations import SYSTEM, USER, Turn, system_of
from shardpipe.prompts.data.examples import Example, replies
from shardpipe.prompts.layout import Layout
from shardpipe.prompts.plain_text import PlainText
from shardpipe.prompts.ranks import on_first_rank

IGNORED = -100

_SLOT = "\udfff"  # Marks a soft prompt's place in a text. It is a lone surrogate, which no valid text holds.


@dataclass(frozen=True)
class Encoded:
    """A text's tokens followed by its target's."""

    ids: list[int]
    target_start: int
    prompt_at: int = 0  # how many of `ids` come before a soft prompt
    earlier_targets: tuple[range, ...] = ()  # a conversation's other replies that this row holds


class _Context(NamedTuple):
    text: str
    ids: list[int]
    prompt_at: int


def pinned(layout: Layout, tokenizer: PreTrainedTokenizerBase, examples: Iterable[Example] = ()) -> Layout:
    """With the chat template, and the date that it writes, as they are now."""
    if not layout.chat:
        return layout
    source = source_of(tokenizer, any(example.tools for example in examples))
    date = on_first_rank(lambda: datetime.now().isoformat(timespec="seconds")) if CLOCK.search(source) else None
    return replace(layout, chat_template=source, date=date)


class Encoder:
    """Makes rows in a layout. An example gets its prompt from `with_text` or `with_slot`; `eos` ends each target."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, layout: Layout | None = None, *, eos: bool = False) -> None:
        self.tokenizer = tokenizer
        self.layout = layout or Layout()
        self._chat = ChatTemplate(tokenizer, self.layout) if self.layout.chat else None
        if eos and tokenizer.eos_token_id is None:
            raise ValueError(f"{tokenizer.name_or_path} has no end-of-text token: drop --eos.")
        self._plain = PlainText(tokenizer, self._chat.source if self._chat else "")
        self._start = [] if self._chat else _leading_special_ids(tokenizer)  # a chat template writes its own
        self._end = [tokenizer.eos_token_id] if eos else []

    def with_text(self, example: Example, prompt: str) -> Example:
        """With a prompt of text, on a line of its own. Only a turn can hold text, so "start" is "before-text"."""
        return self._placed(example, prompt, "\n")

    def with_slot(self, example: Example) -> Example:
        """With the place for a soft prompt, which `encode` turns into `prompt_at`."""
        return example if self.layout.prompt_at == "start" else self._placed(example, _SLOT, "")

    def context(self, example: Example) -> Encoded:
        """The tokens that the model continues from, without a target."""
        _, ids, prompt_at = self._context(example)
        return Encoded(ids, len(ids), prompt_at)

    def encode(self, example: Example) -> Encoded:
        """One row, for the last reply alone: see `replies` and `rows` for a conversation's others."""
        text, ids, prompt_at = self._context(example)
        spaced = self._chat or text[-1].isspace() or example.target[0].isspace()
        target = self._plain.ids(("" if spaced else " ") + example.target, after=text)
        if not (ids and target):
            raise ValueError(f"{example.place}: the tokenizer leaves no tokens for the text or none for the target.")
        return Encoded(ids + target + self._end, len(ids), prompt_at)

    def rows(self, example: Example) -> list[Encoded]:
        """Every reply. One row holds them all, unless a reply's tokens change once the next turn is written."""
        rows: list[Encoded] = []
        for row in map(self.encode, replies([example])):
            if rows and _continues(row, last := rows[-1]):
                rows[-1] = replace(
                    row, earlier_targets=(*last.earlier_targets, range(last.target_start, len(last.ids)))
                )
            else:
                rows.append(row)
        return rows

    def check_turns(self, examples: Iterable[Example]) -> None:
        """Refuse now, rather than at some later step, a conversation that the chat template cannot write."""
        written = {""}  # Many rows have the same tools.
        for example in (each for each in examples if each.turns):
            if self._chat is None:
                raise ValueError(f"{example.place} is a conversation, but the prompt was not made for a chat.")
            if fault := self._chat.fault([turn.role for turn in self._turns(example)]):
                roles = ", ".join(turn.role for turn in example.turns[:6]) + " ..." * (len(example.turns) > 6)
                raise ValueError(f"{example.place}: {fault}. Change the row, whose turns start with {roles}.")
            if example.tools not in written and (fault := self._chat.tools_fault(example.tools)):
                raise ValueError(
                    f"{example.place}: {fault}. Use a model that takes them, or remove the column 'tools'."
                )
            written.add(example.tools)

    def check_lengths(self, examples: Iterable[Example], model: ShardedModel, prompt_length: int) -> None:
        """Refuse now, rather than at some later step, an example that is too long for the model."""
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if positions is None or positions <= 0:
            return

        def length_of(example: Example) -> int:
            # Without the prompt a row may be longer still, by a template's own system turn.
            placed, bare = (len(self.encode(each).ids) for each in (self.with_slot(example), example))
            return max(placed, bare - prompt_length)

        room = positions - prompt_length
        added = length_of(Example("a", "a"))
        for example in examples:
            # A token is at least a byte, so most rows need not be tokenised. A template may write tools at any length.
            texts = [turn.content for turn in example.turns] or [example.text]
            may_not_fit = sum(len(text.encode()) + added for text in texts) + len(example.target.encode()) > room
            # The last reply's row is the longest, unless the template shortens earlier turns.
            asked = reversed(list(replies([example]))) if may_not_fit or example.tools else ()
            if length := next((length for length in map(length_of, asked) if length > room), None):
                raise ValueError(
                    f"{example.place}: its {length:,} tokens and the prompt's {prompt_length} exceed the model's "
                    f"{positions:,} positions. Shorten or remove it, or lower --prompt-length."
                )

    def _turns(self, example: Example) -> tuple[Turn, ...]:
        turns, system = example.turns or (Turn(USER, example.text),), self.layout.system
        return turns if system is None or system_of(turns) is not None else (Turn(SYSTEM, system), *turns)

    def _placed(self, example: Example, prompt: str, joint: str) -> Example:
        """In a conversation the text is the first user's turn, so that every reply comes after the prompt."""
        place = self.layout.prompt_at

        def beside(text: str) -> str:
            return joint.join(filter(None, (text, prompt) if place == "after-text" else (prompt, text)))

        if not self._chat:
            return example._replace(text=beside(example.text))
        turns = list(self._turns(example))
        if place == "system" and turns[0].role != SYSTEM:
            turns.insert(0, Turn(SYSTEM, ""))
        at = [turn.role for turn in turns].index(SYSTEM if place == "system" else USER)
        turns[at] = turns[at]._replace(content=beside(turns[at].content))
        return example._replace(turns=tuple(turns))

    def _context(self, example: Example) -> _Context:
        if self._chat:
            return self._chat_context(self._chat, example)
        # Most tokenizers keep a space with the word after it. Spaces that start a line are indentation, and stay.
        text = example.text.replace(_SLOT, "")
        text = text if text.rstrip(" ").endswith("\n") else text.rstrip(" ")
        ids = self._start + self._plain.ids(text)
        if _SLOT not in example.text:
            return _Context(text, ids, 0)
        return _Context(text, ids, len(ids if self.layout.prompt_at == "after-text" else self._start))

    def _chat_context(self, chat: ChatTemplate, example: Example) -> _Context:
        tools = Turn(SYSTEM, example.tools or self.layout.tools or "")  # They are data too, and masked like a turn.
        (*turns, tools), masks = self._plain.masked([*self._turns(example), tools])
        try:
            written = chat.render(turns, tools.content)
        except ValueError as error:
            raise ValueError(f"{example.place}: {error}.") from error
        if written.count(_SLOT) != any(_SLOT in turn.content for turn in turns):
            cause = f"the model's chat template does not write the turn of --prompt-at {self.layout.prompt_at} once"
            raise ValueError(f"{example.place}: {cause}: choose another place.")
        before, slot, after = written.partition(_SLOT)
        ids = self._plain.template_ids(before + after, masks)
        prompt_at = self._boundary(ids, self._plain.template_ids(before, masks)) if slot else 0
        return _Context((before + after).translate(masks), ids, prompt_at)

    def _boundary(self, ids: list[int], before: list[int]) -> int:
        """Where the text of `before` ends in `ids`. A token that spans that place stays with the example's text."""
        start = end = common_length(ids, before)

        def size(part: list[int]) -> int:
            return len(self.tokenizer.decode(part, clean_up_tokenization_spaces=False)) if part else 0

        while end < len(ids) and size(ids[start:end]) < size(before[start:]):
            end += 1
        return end - (size(ids[start:end]) > size(before[start:]) and self.layout.prompt_at != "after-text")


class Collated(TypedDict):
    input_ids: Tensor
    attention_mask: Tensor
    labels: Tensor
    labels_are_shifted: bool  # False, also for a model whose own labels are.
    prompt_at: Tensor


def collate(rows: Sequence[Encoded]) -> Collated:
    """Right-padded `input_ids`, `attention_mask`, `labels` at the targets only, and each row's `prompt_at`."""
    input_ids = torch.zeros(len(rows), max(len(row.ids) for row in rows), dtype=torch.long)
    attention_mask = torch.zeros_like(input_ids)
    labels = torch.full_like(input_ids, IGNORED)
    for i, row in enumerate(rows):
        end = len(row.ids)
        input_ids[i, :end] = torch.tensor(row.ids)
        attention_mask[i, :end] = 1
        for target in (*row.earlier_targets, range(row.target_start, end)):
            labels[i, target.start : target.stop] = input_ids[i, target.start : target.stop]
    prompt_at = torch.tensor([row.prompt_at for row in rows])
    return Collated(
        input_ids=input_ids, attention_mask=attention_mask, labels=labels, labels_are_shifted=False, prompt_at=prompt_at
    )


class ToContinue(TypedDict):
    input_ids: Tensor
    attention_mask: Tensor
    prompt_at: Tensor


def collate_contexts(rows: Sequence[Encoded]) -> ToContinue:
    """What precedes each row's target, left-padded for `generate`."""
    width = max(row.target_start for row in rows)
    return {
        "input_ids": torch.tensor([[0] * (width - row.target_start) + row.ids[: row.target_start] for row in rows]),
        "attention_mask": torch.tensor([[0] * (width - row.target_start) + [1] * row.target_start for row in rows]),
        "prompt_at": torch.tensor([row.prompt_at for row in rows]),
    }


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens the two share."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _continues(row: Encoded, earlier: Encoded) -> bool:
    end = len(earlier.ids)
    return row.prompt_at == earlier.prompt_at and end <= row.target_start and row.ids[:end] == earlier.ids


def _leading_special_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text. What it puts after one must not come between text and target."""
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    return list(takewhile(lambda token: token not in bare, tokenizer("a")["input_ids"]))
