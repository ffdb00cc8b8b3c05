"""Tokenising a user's text so that it stays text, even where it spells a control token."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from transformers import AddedToken, PreTrainedTokenizerBase

from shardpipe.prompts.data.conversations import ASSISTANT, Turn

_ANCHORS = ("\n", "a", "0", ".")  # No piece of text merges with all of these.
_FIRST_MASK = 0xD800  # Lone surrogates, which no valid text holds.
_REMEMBERED_CHARS = 2**21


class PlainText:
    """A tokenizer for data. Only a chat template gets to write control tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str = "") -> None:
        self._tokenizer = tokenizer
        # Mistral's own tokenizers have a stub in its place, and never make a control token from text.
        decoder = tokenizer.added_tokens_decoder
        added = [] if callable(decoder) else list(decoder.values())
        self.special = _any_of(token for token in added if token.special)
        # Some models mark their turns with added tokens that are not flagged as special.
        self._control = _any_of(
            token for token in added if token.special or (token.content in template and not token.content.isspace())
        )
        # A fast tokenizer cuts a text at these before it does anything else, so each piece has tokens of its own.
        backend = tokenizer.backend_tokenizer if getattr(tokenizer, "is_fast", False) else None
        self._cuts = _any_of(
            token
            for token in added
            if backend and token.special and not (token.single_word or (token.normalized and backend.normalizer))
        )
        self._remembered: dict[tuple[str, bool], list[int]] = {}
        self._remembered_chars = 0

    def ids(self, text: str, *, after: str | None = None) -> list[int]:
        """With `after`, the tokens that continue that text's own tokens."""
        last_piece = after and after[max((match.start() for match in self._cuts.finditer(after)), default=0) :]
        return self._plain(text, last_piece, self.special)

    def masked(self, turns: Sequence[Turn]) -> tuple[list[Turn], dict[int, str]]:
        """The turns with a mask for each control token that they spell, and the table that takes the masks off.

        As in a target, the assistant may write tokens that are not special, such as those around its thinking.
        """
        masks: dict[str, str] = {}

        def mask(match: re.Match[str]) -> str:
            return masks.setdefault(match[0], chr(_FIRST_MASK + len(masks)))

        patterns = (self.special if turn.role == ASSISTANT else self._control for turn in turns)
        masked = [
            turn._replace(content=each.sub(mask, turn.content)) for turn, each in zip(turns, patterns, strict=True)
        ]
        return masked, {ord(mask): token for token, mask in masks.items()}

    def template_ids(self, written: str, unmask: dict[int, str]) -> list[int]:
        """What a chat template wrote of masked turns. The control tokens that are left are the template's."""
        if not unmask:
            return self._encode(written)
        first, *parts = self._control.split(written)
        ids = self._plain(first.translate(unmask), None, self._control)
        for control, between in zip(parts[::2], parts[1::2], strict=True):
            ids += self._encode(control) + self._plain(between.translate(unmask), control, self._control)
        return ids

    def _plain(self, text: str, after: str | None, control: re.Pattern[str]) -> list[int]:
        # `split_special_tokens` misses a token that is not special, or is in the vocabulary too: cut inside those.
        found = list(control.finditer(text))
        whole = {token for token in {match[0].strip() for match in found} if self._stays_whole(token)}
        cuts = [match.start() + match[0].index(match[0].strip()) + 1 for match in found if match[0].strip() in whole]
        ids: list[int] = []
        for start, end in pairwise([0, *cuts, len(text)]):
            ids += self._continuation(text[start:end], _ANCHORS[0] if start else after, split=bool(found))
        return ids

    def _stays_whole(self, token: str) -> bool:
        return self._tokenizer.convert_tokens_to_ids(token) in self._encode(token, split=True)

    def _continuation(self, text: str, after: str | None, split: bool) -> list[int]:
        """Alone, a text may gain a leading space. So where a token would span the join, another start stands in."""
        for start in () if after is None else (after, *_ANCHORS):
            head, joined = self._encode(start, split), self._encode(start + text, split)
            if joined[: len(head)] == head:
                return joined[len(head) :]
        return self._encode(text, split)

    def _encode(self, text: str, split: bool = False) -> list[int]:
        """Each reply of a conversation follows all the turns before it, which this tokenises only once."""
        cuts = [] if split else [match.start() for match in self._cuts.finditer(text)]
        ids: list[int] = []
        for start, end in pairwise([0, *cuts, len(text)]):
            ids += self._piece(text[start:end], split)
        return ids

    def _piece(self, text: str, split: bool) -> list[int]:
        if (text, split) not in self._remembered:
            if self._remembered_chars > _REMEMBERED_CHARS:
                self._remembered, self._remembered_chars = {}, 0
            encoded = self._tokenizer(text, add_special_tokens=False, split_special_tokens=split, verbose=False)
            self._remembered[text, split] = encoded["input_ids"]
            self._remembered_chars += len(text)
        return self._remembered[text, split]


def _any_of(tokens: Iterable[AddedToken]) -> re.Pattern[str]:
    """Matches each token with the white space that it absorbs, in one group."""
    longest_first = sorted(tokens, key=lambda token: -len(token.content))
    patterns = (r"\s*" * token.lstrip + re.escape(token.content) + r"\s*" * token.rstrip for token in longest_first)
    return re.compile(f"({'|'.join(patterns) or '(?!)'})")
