"""A prompt of real tokens, on a line of its own before each text."""

import re

from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.encoding import Encoded, Encoder, common_length

_READABLE_TWICE = re.compile(r"([^\W_]+) \1|([.,:;!?])\2")
_FILLERS = ("the", "a", "x")


def with_prompt(prompt: str, text: str) -> str:
    return f"{prompt}\n{text}"


class TextPrompts:
    """Moves between a prompt's tokens and its text, as they stand in a row.

    A prompt is used as text, so only tokens that come back the same from their own text are worth finding.
    """

    def __init__(self, encoder: Encoder, sample_text: str) -> None:
        self._encoder = encoder
        self._sample_text = sample_text
        one, other = self._row("A"), self._row("The")
        # What comes before the prompt (a start token, a chat template's header), and after it in the sample's row.
        self.opening = one[: common_length(one, other)]
        self._closing = one[len(one) - common_length(one[::-1], other[::-1]) :]

    def text_of(self, ids: list[int]) -> str:
        return self._encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def ids_of(self, text: str) -> list[int]:
        ids = self._between(text)
        if not ids or not self.survives(ids):
            raise ValueError(f"--init-text {text!r} has no tokens of its own before a text: end it with a word.")
        return ids

    def filler(self, length: int) -> list[int]:
        """A neutral prompt to start from."""
        for word in _FILLERS:
            ids = self._between(" ".join([word] * length))[:length]
            if len(ids) == length and self.survives(ids):
                return ids
        raise ValueError(f"found no {length} neutral tokens for this tokenizer: start the search with --init-text.")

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
        """The example's row under the prompt, tokenised from their text as in generation."""
        return self._encoder.encode(example._replace(text=with_prompt(self.text_of(ids), example.text)))

    def after_prompt(self, ids: list[int], row: Encoded) -> Encoded:
        """The part of a row that follows the prompt, or all that it shares with the row."""
        start = common_length(row.ids, self.opening + ids)
        return Encoded(row.ids[start:], row.target_start - start)

    def _row(self, prompt: str) -> list[int]:
        return self._encoder.text_ids(with_prompt(prompt, self._sample_text))

    def _between(self, prompt: str) -> list[int]:
        row = self._row(prompt)
        return row[len(self.opening) : len(row) - len(self._closing)]
