"""A prompt of real tokens, on a line of its own at the layout's place."""

import re
import warnings
from bisect import bisect
from collections.abc import Sequence

from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.encoding import Encoded, Encoder, common_length

_READABLE_TWICE = re.compile(r"([^\W_]+) \1|([.,:;!?])\2")
_FILLERS = ("the", "a", "x")


class TextPrompts:
    """Moves between a prompt's tokens and its text, as they stand in a row.

    A prompt is used as text, so only tokens that come back the same from their own text are worth finding.
    """

    def __init__(self, encoder: Encoder, sample: Example) -> None:
        self._encoder = encoder
        self._sample = sample
        one, other = self._row("A"), self._row("The")
        # What comes before the prompt in the sample's row, such as a chat template's header, and after it.
        self.opening = one[: common_length(one, other)]
        self._closing = one[len(one) - common_length(one[::-1], other[::-1]) :]
        # A template's space before the turn joins the prompt's first token, but is no part of its text.
        self._space = " " * encoder.tokenizer.decode(self._between("A")).startswith(" ")

    def text_of(self, ids: list[int]) -> str:
        return self._encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False).removeprefix(self._space)

    def ids_of(self, text: str) -> list[int]:
        ids = self._between(text)
        if not ids or not self.survives(ids):
            raise ValueError(
                f"--init-text {text!r} has no tokens of its own beside a text: start and end it with a word."
            )
        if self._row(text) != self.opening + ids + self._closing:
            cause = "the tokenizer joins an end of --init-text to what stands beside it"
            warnings.warn(f"the search starts from {self.text_of(ids)!r}, since {cause}.", stacklevel=3)
        return ids

    def filler(self, length: int) -> list[int]:
        """A neutral prompt to start from."""
        for word in _FILLERS:
            ids = self._between(" ".join([word] * length))[:length]
            if len(ids) == length and self.survives(ids):
                return ids
        raise ValueError(f"found no {length} neutral tokens for this tokenizer: start the search with --init-text.")

    def fitted(self, pieces: Sequence[str], joint: str, length: int) -> list[int] | None:
        """As many of the first pieces as fit, after neutral words that fill the length. None if that cannot be done."""
        counts = range(1, len(pieces) + 1)
        text = joint.join(pieces[: bisect(counts, length, key=lambda n: len(self._between(joint.join(pieces[:n]))))])
        for word in _FILLERS if text else ():
            # After a space, the text's first word may have another number of tokens.
            for words in (0, 1 + length - len(self._between(f"{word} {text}"))):
                ids = self._between(" ".join([*[word] * words, text]))
                if len(ids) == length and self.survives(ids):
                    return ids
        return None

    def survives(self, ids: list[int]) -> bool:
        return self._row(self.text_of(ids)) == self.opening + ids + self._closing

    def readable_ids(self, vocab_size: int) -> list[int]:
        """Tokens that begin a word, and punctuation marks. Others would run together into unreadable strings."""
        tokenizer = self._encoder.tokenizer
        special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        ids = [i for i in range(min(len(tokenizer), vocab_size)) if i not in special]
        # Decoded twice over, since some tokenizers drop the space before a first token.
        doubled = (text.removeprefix(" ") for text in tokenizer.batch_decode([[i, i] for i in ids]))
        return [i for i, text in zip(ids, doubled, strict=True) if _READABLE_TWICE.fullmatch(text)]

    def encode(self, ids: list[int], example: Example) -> Encoded:
        """The row under the prompt, tokenised from their text as in generation. A conversation needs `replies`."""
        return self._encoder.encode(self._encoder.with_text(example, self.text_of(ids)))

    def around_prompt(self, ids: list[int], example: Example) -> Encoded:
        """That row with `prompt_at` in place of the prompt's tokens, for passing them as `prompt_embeds`.

        If a token spans the prompt's edge, that gives only nearly the same row.
        """
        row = self.encode(ids, example)
        start = common_length(self._row("A", example), self._row("The", example))
        length = common_length(row.ids[start : row.target_start], ids)
        return Encoded(row.ids[:start] + row.ids[start + length :], row.target_start - length, start)

    def _row(self, prompt: str, example: Example | None = None) -> list[int]:
        return self._encoder.context(self._encoder.with_text(example or self._sample, prompt)).ids

    def _between(self, prompt: str) -> list[int]:
        row = self._row(prompt)
        return row[len(self.opening) : max(len(row) - len(self._closing), 0)]
