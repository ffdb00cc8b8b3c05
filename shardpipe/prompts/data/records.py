"""What JSON and Parquet share: rows of named values, one of which may be a conversation."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardpipe.prompts.data.conversations import awaits_reply
from shardpipe.prompts.data.rows import DataError, Row, describe, find_columns, fold

MESSAGES = "messages"
# Some formats keep these parts of a conversation beside its turns.
_UNREAD = {"system": "make it the first turn, or pass --system", "tools": "describe them in the system turn"}


class ChatRow(NamedTuple):
    """A row that holds a conversation."""

    line: int
    messages: object
    fields: list[str | None]  # the template's, with None where a user's turn goes
    reply: str | list[object] | None  # the target column's value, if that is read


@dataclass(frozen=True)
class Columns:
    """The columns that the flags ask for. `fields` are the template's, in which "text" stands for the text column."""

    fields: Sequence[str]
    text: str
    target: str

    def of_a_pair(self) -> list[str]:
        return [*self._filled(self.text), self.target]

    def choose(
        self, path: Path, line: int | None, names: Sequence[str], holds_turns: Callable[[int], bool]
    ) -> "Choice":
        """A row that has a text and a target is that pair, even beside `messages`."""
        found = {fold(name): at for at, name in enumerate(names)}
        if self.text == "text" and MESSAGES in found and not all(fold(each) in found for each in self.of_a_pair()):
            chat = MESSAGES
        elif "text" in self.fields and fold(self.text) in found and holds_turns(found[fold(self.text)]):
            chat = self.text
        elif self.text == "text" and found.keys() == {"role", "content"} and "text" in self.fields:
            raise DataError(path, line, 'the row is one turn: write each conversation as {"messages": [...]}.')
        else:
            return Choice(path, self.of_a_pair(), find_columns(path, line, names, self.of_a_pair()))
        if "text" not in self.fields:
            raise DataError(path, line, "the row is a conversation: put {text} in --template where a user's turn goes.")
        wanted = self._filled(chat) + [self.target] * (self.target != "target" or "target" in found)
        for name, remedy in _UNREAD.items():
            if name in found and name not in map(fold, wanted):
                warnings.warn(
                    f"{path}: the model does not see the column {name!r}. If it should, {remedy}.", stacklevel=2
                )
        return Choice(path, wanted, find_columns(path, line, names, wanted), self.fields)

    def _filled(self, text: str) -> list[str]:
        return [text if field == "text" else field for field in self.fields]


@dataclass(frozen=True)
class Choice:
    """The columns to read, among those that a row has."""

    path: Path
    names: list[str]
    positions: list[int]
    chat_fields: Sequence[str] = ()  # the template's, if the row is a conversation

    def row(self, line: int, values: Sequence[object]) -> Row | ChatRow:
        """`values` has one for each of `positions`."""
        if not self.chat_fields:
            return line, [self._text(line, at, value) for at, value in enumerate(values)]
        fields = [None if name == "text" else self._text(line, i, values[i]) for i, name in enumerate(self.chat_fields)]
        messages, reply = values[fields.index(None)], None
        # Beside a conversation that is complete, a column that merely has the default name is one of the others.
        if len(values) > len(fields) and (self.names[-1] != "target" or awaits_reply(messages)):
            reply = values[-1] if isinstance(values[-1], list) else self._text(line, -1, values[-1])
        return ChatRow(line, messages, fields, reply)

    def _text(self, line: int, at: int, value: object) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, bool):
            return describe(value)
        raise DataError(self.path, line, f"{self.names[at]!r} is {describe(value)}: it must be a string or a number.")
