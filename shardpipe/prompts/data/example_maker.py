"""An example, and how a row becomes one: its template, its label and its checks."""

import re
import warnings
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from shardpipe.prompts.data import rows
from shardpipe.prompts.data.conversations import ASSISTANT, USER, Turn, last_reply
from shardpipe.prompts.data.first_reading import first_reading
from shardpipe.prompts.data.records import AnyRow, ChatRow, WidenedPair
from shardpipe.prompts.data.rows import DataError, Number, Row, blank_or_broken, shorten
from shardpipe.prompts.data.template import PLAIN, Template

WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?")
# The chat template writes a conversation anew for each reply, which takes time in the square of their number.
MAX_REPLIES = 500


class Example(NamedTuple):
    """One thing to learn.

    Attributes:
        text: What the model reads. In a conversation, the last user's turn.
        target: What it should give next. In a conversation, the last reply.
        file: The file that it came from, or "".
        line: Its line in that file, or its row in Parquet. Without a file, the example's number.
        turns: In a conversation, all turns before the target, each with `role`, `content` and whether it is `learned`.
        template: The template that built the text.
        tools: In a conversation, the JSON of the tools that the chat template is given, or "".
    """

    text: str
    target: str
    file: str = ""
    line: int = 0
    turns: tuple[Turn, ...] = ()
    template: str = PLAIN
    tools: str = ""

    @property
    def place(self) -> str:
        return rows.place(self.file, self.line)


class WidenedExample(Example):
    """One of which the first two releases read only a part. A changed copy does not keep that part."""

    as_first_read: Example | None = None


def widened(example: Example, as_first_read: Example) -> Example:
    if example == as_first_read:
        return example
    example = WidenedExample(*example)
    example.as_first_read = as_first_read
    return example


class ExampleMaker:
    """Makes examples of one file's rows, or of Python values if `file` is ""."""

    def __init__(self, file: str, template: Template, words: dict[str, str], is_table: bool) -> None:
        self._file, self._template, self._words, self._is_table = file, template, words, is_table
        self._key_of = lru_cache(maxsize=1024)(label_key)  # a million rows have few labels
        self._has_warned = False

    def example(self, row: AnyRow) -> Example:
        try:
            example = self._made(row.whole if isinstance(row, WidenedPair) else row, may_warn=True)
        except ValueError as error:
            raise DataError(Path(self._file) if self._file else None, row[0], str(error)) from None
        if part := first_reading(row):
            with suppress(ValueError):  # Those releases refused the row, so no run of theirs has it.
                return widened(example, self._made(part, may_warn=False))
        return example

    def _made(self, row: Row | ChatRow, may_warn: bool) -> Example:
        return self._conversation(row, may_warn) if isinstance(row, ChatRow) else self._pair(*row)

    def _pair(self, line: int, cells: list[str]) -> Example:
        *values, target = cells
        target = self._word(target)
        if cause := blank_or_broken("text", "".join(values)) or blank_or_broken("target", target):
            raise ValueError(cause)
        is_number = (self._is_table or isinstance(target, Number)) and WHOLE_NUMBER.fullmatch(target)
        target = Number(target) if is_number and not self._words else _trim(target)
        return Example(self._template.fill(values), target, self._file, line, (), self._template.source)

    def _conversation(self, row: ChatRow, may_warn: bool) -> Example:
        turns = [self._filled(turn, row.fields) for turn in row.turns()]
        if (count := sum(turn.learned for turn in turns)) > MAX_REPLIES:
            raise ValueError(f"the conversation's {count:,} replies are over the limit of {MAX_REPLIES}: split it.")
        end = last_reply(turns)
        text = next(turn.content for turn in reversed(turns[:end]) if turn.role == USER)
        example = Example(
            text, turns[end].content, self._file, row.line, tuple(turns[:end]), self._template.source, row.tools
        )
        if end + 1 < len(turns) and may_warn and not self._has_warned:
            self._has_warned = True
            cause = "nothing is learned from the turns after the last reply, here or in later rows"
            warnings.warn(f"{example.place}: {cause}.", stacklevel=5)
        return example

    def _filled(self, turn: Turn, fields: list[str | None]) -> Turn:
        if turn.role == USER:
            text = self._template.fill([turn.content if field is None else field for field in fields])
            if cause := blank_or_broken("text", text):
                raise ValueError(cause)
            return Turn(USER, text)
        if turn.role != ASSISTANT:
            return turn
        is_label = turn.learned or self._key_of(turn.content) in self._words  # A greeting need not be one.
        return turn._replace(content=_trim(self._word(turn.content) if is_label else turn.content))

    def _word(self, label: str) -> str:
        if not (self._words and label.strip()):
            return label
        if (word := self._words.get(self._key_of(label))) is None:
            raise ValueError(f"the label {shorten(label)} is not in --labels ({', '.join(self._words)}).")
        return word


def _trim(target: str) -> str:
    """Drop the space that the encoder puts before a target anyway. More than one is indentation, and stays."""
    target = target.rstrip(" ")
    return target if target.startswith("  ") else target.removeprefix(" ")


def label_key(label: str) -> str:
    """Spreadsheets and data frames write `true` as `TRUE`, and `1` as `1.0`."""
    label = label.strip().casefold()
    return number[1] if (number := WHOLE_NUMBER.fullmatch(label)) else label
