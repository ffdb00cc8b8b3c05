"""Rows of named values, from any format or from Python: which columns are read, and what they make."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import NamedTuple, Self

from shardpipe.prompts.data import marks
from shardpipe.prompts.data.conversations import ASSISTANT, SYSTEM, USER, Turn, awaits_reply, read_tools, read_turns
from shardpipe.prompts.data.rows import (
    DataError,
    Number,
    Row,
    describe,
    find_columns,
    fold,
    is_absent,
    is_list,
    words_of,
)

_CHATS = ("messages", "conversations", "conversation")
_PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))  # Alpaca, Dolly, TRL
_INPUTS = ("input", "context")  # what an instruction is about
# These match the `words_of` a column's name.
_SYSTEM = re.compile(r"system|(system|sys) ?(prompt|message|msg|instructions?|text|content)")
_HISTORY = re.compile(r"((chat|conversation|dialog|dialogue|message) )?history")
# In a dialogue the model would see these, so a row without them is another row.
_UNREAD = re.compile(r"images?|videos?|audios?|documents|functions|chat template kwargs|enable thinking")
_STEP = re.compile(r"[^.\[\]]+")


class ChatRow(NamedTuple):
    """A row that holds a conversation."""

    line: int
    messages: object
    fields: list[str | None]  # the template's, with None where a user's turn goes
    reply: object = None  # the target column's value, if that is read
    system: str | None = None
    tools: str = ""

    def turns(self) -> list[Turn]:
        turns = read_turns(self.messages, self.reply)
        opening = [] if self.system is None else read_turns([{"role": SYSTEM, "content": self.system}])
        if not (turns and turns[0].role == SYSTEM):
            return opening + turns
        if opening and opening != turns[:1]:
            raise ValueError("the column 'system' differs from the system turn: keep one of them.")
        return turns


class WidenedPair(NamedTuple):
    """A pair that the columns beside it have added to."""

    line: int
    cells: list[str]  # of the pair alone
    whole: Row | ChatRow


AnyRow = Row | ChatRow | WidenedPair


@dataclass(frozen=True)
class Columns:
    """The columns that the flags ask for. `fields` are the template's, in which "text" stands for the text column."""

    fields: Sequence[str] = ("text",)
    text: str = "text"
    target: str = "target"
    is_table: bool = False  # Its cells hold neither turns nor fields.

    def of_a_pair(self) -> list[str]:
        return [*(self.text if field == "text" else field for field in self.fields), self.target]

    def among(self, names: Collection[str]) -> Self | None:
        """These columns if the names have them all, or else those of a well-known form that the flags leave open."""
        found = set(map(fold, names))
        known = [pair for pair in _PAIRS if self.text in ("text", pair[0]) and self.target in ("target", pair[1])]
        forms = (self, *(replace(self, text=text, target=target) for text, target in known))
        return next((form for form in forms if all(self._top(each, found) for each in form.of_a_pair())), None)

    def choose(self, path: Path | None, line: int | None, names: Sequence[str]) -> "Choice":
        """A row that has a text and a target is that pair, even beside `messages`."""
        found, form = set(map(fold, names)), self.among(names)
        chat = next((name for name in _CHATS if name in found), None)
        if is_chat := bool(chat and self.text == "text" and form != self and not self.is_table):
            if "text" not in self.fields:
                raise DataError(
                    path, line, "the row is a conversation: put {text} in --template where a user's turn goes."
                )
            form = replace(self, text=str(chat))
        elif form is None and self.text == "text" and found in ({"role", "content"}, {"from", "value"}):
            raise DataError(path, line, 'the row is one turn: write each conversation as {"messages": [...]}.')
        form = form or self
        wanted = form.of_a_pair()
        if form.target == "target" and "target" not in found and not self.is_table:  # The text may be a conversation.
            wanted.pop()
        tops = [self._top(each, found) or each for each in wanted]
        is_dialogue = is_chat or (fold(form.text), fold(form.target)) in _PAIRS
        parts = self._parts_beside(form.text)
        # A column that the flags name is data. To name one of the compared replies is to choose it.
        named = set(map(fold, tops))
        compared = {fold(name) for name in names if marks.PREFERENCE.fullmatch(words_of(name))}
        named |= compared if compared & named else set()
        beside = [
            name for name in names if fold(name) not in named and (fold(name) in parts or _is_beside(name, is_dialogue))
        ]
        remedy = " If the file has no header, pass --no-header." * self.is_table
        positions = find_columns(path, line, names, tops + beside, remedy)
        steps = [[] if top == each else _STEP.findall(each)[1:] for top, each in zip(tops, wanted, strict=True)]
        return Choice(path, form, names, positions, steps, beside, is_chat, is_dialogue)

    def _parts_beside(self, text: str) -> tuple[str, ...]:
        """An instruction and its input are one text, whichever of them is the text column."""
        if "text" not in self.fields:
            return ()
        return _INPUTS if fold(text) == "instruction" else ("instruction",) if fold(text) in _INPUTS else ()

    def _top(self, column: str, found: set[str]) -> str | None:
        """The name under which a row has the column, or the value that it is nested in."""
        outer = [] if self.is_table else _STEP.findall(column)[:1]
        return next((name for name in (column, *outer) if fold(name) in found), None)


@dataclass(frozen=True)
class Choice:
    """The columns to read, among the `names` that a row has."""

    path: Path | None
    columns: Columns
    names: Sequence[str]
    positions: list[int]  # of the template's fields, of the target if there is one, and of those `beside` them
    steps: list[list[str]]  # for each field and the target, the keys that lead into its column
    beside: list[str]
    is_chat: bool
    is_dialogue: bool

    def row(self, line: int, values: Sequence[object]) -> AnyRow:
        """`values` has one for each of `positions`."""
        try:
            return self._row(line, values)
        except DataError:
            raise
        except ValueError as error:
            raise DataError(self.path, line, str(error)) from None

    def _row(self, line: int, values: Sequence[object]) -> AnyRow:
        names, fields = self.columns.of_a_pair(), self.columns.fields
        wanted = list(map(_nested, values, self.steps, names))
        beside = dict(zip(self.beside, values[len(wanted) :], strict=True))
        at = fields.index("text") if "text" in fields else None
        if at is not None and (self.is_chat or _holds_turns(wanted[at])):
            if isinstance(outer := _nested(values[at], self.steps[at][:-1], names[at]), Mapping):
                beside |= {key: outer[key] for key in outer if key != self.steps[at][-1] and _is_beside(str(key), True)}
            beside = _present(beside, is_dialogue=True)
            for key in _matching(_HISTORY, beside):
                raise ValueError(f"the column {key!r} is beside a conversation: put its turns there, or rename it.")
            return self._with_beside(self._chat(line, wanted[at], wanted), beside)
        if len(wanted) == len(fields):
            find_columns(self.path, line, self.names, names[-1:])  # raises
        cells = list(map(self._text, names, wanted))
        return self._pair(line, cells, _present(beside, self.is_dialogue)) if beside else (line, cells)

    def _chat(self, line: int, messages: object, wanted: list[object]) -> ChatRow:
        fields, target, reply = self.columns.fields, self.columns.target, None
        texts = [None if name == "text" else self._text(name, wanted[at]) for at, name in enumerate(fields)]
        # Beside a conversation that is complete, a column that merely has the default name is one of the others.
        if len(wanted) > len(fields) and (target != "target" or awaits_reply(messages)):
            reply = wanted[-1]
            is_turn = isinstance(reply, Mapping) and ("role" in reply or "from" in reply)
            reply = reply if is_turn or is_list(reply) else self._text(target, reply)
        return ChatRow(line, messages, texts, reply)

    def _pair(self, line: int, cells: list[str], beside: dict[str, object]) -> AnyRow:
        """With a system text, tools or a history beside it, a pair is a conversation's last exchange."""
        fields, (*texts, target) = self.columns.fields, cells
        parts = {fold(key): key for key in beside}
        before, after = (
            [self._text(key, beside[parts[key]]) for key in keys if key in parts] for keys in (["instruction"], _INPUTS)
        )
        texts = [
            "\n\n".join(filter(str.strip, [*before, text, *after])) if name == "text" and before + after else text
            for name, text in zip(fields, texts, strict=True)
        ]
        asked = texts[fields.index("text")] if "text" in fields else "".join(texts)
        contents = [*self._history(beside), asked, target]
        messages = [{"role": (USER, ASSISTANT)[at % 2], "content": content} for at, content in enumerate(contents)]
        others = [None if name == "text" else text for name, text in zip(fields, texts, strict=True)]
        chat = self._with_beside(ChatRow(line, messages, others), beside)
        if chat.system or chat.tools or len(messages) > 2:
            return WidenedPair(line, cells, chat)
        return WidenedPair(line, cells, (line, [*texts, target])) if before + after else (line, cells)

    def _history(self, beside: dict[str, object]) -> list[object]:
        """The contents of the earlier turns."""
        if not (keys := _matching(_HISTORY, beside)):
            return []
        if len(keys) > 1:
            raise ValueError(f"the columns {keys[0]!r} and {keys[1]!r} both hold earlier turns: keep one of them.")
        if "text" not in self.columns.fields:
            raise ValueError(f"the column {keys[0]!r} holds earlier turns: put {{text}} in --template, or rename it.")
        history = beside[keys[0]]
        pairs = [list(each) if is_list(each) else [] for each in history] if is_list(history) else [[]]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"the column {keys[0]!r} is not a list of [text, reply] pairs: mend it, or rename it.")
        return [content for pair in pairs for content in pair]

    def _with_beside(self, row: ChatRow, beside: dict[str, object]) -> ChatRow:
        keys = _matching(_SYSTEM, beside)
        systems = {self._text(key, beside[key]) for key in keys}
        if len(systems) > 1:
            raise ValueError(f"the columns {' and '.join(map(repr, keys))} differ: keep one of them.")
        tools = next((value for key, value in beside.items() if words_of(key) == "tools"), None)
        return row._replace(system=next(iter(systems), None), tools=read_tools(tools))

    def _text(self, name: str, value: object) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, bool):  # as its source spells it
            return describe(value) if self.path else str(value)
        if isinstance(value, Real) and math.isfinite(value):
            return Number(value)
        raise ValueError(f"{name!r} is {describe(value)}: it must be a string or a number.")


def _is_beside(name: str, is_dialogue: bool) -> bool:
    """Whether a column that no flag names bears on what the model reads or learns."""
    words, kinds = words_of(name), (_SYSTEM, _HISTORY, _UNREAD) if is_dialogue else (_SYSTEM, _HISTORY)
    return words == "tools" or marks.is_mark(words) or any(kind.fullmatch(words) for kind in kinds)


def _matching(kind: re.Pattern[str], values: dict[str, object]) -> list[str]:
    return [key for key in values if kind.fullmatch(words_of(key))]


def _present(beside: dict[str, object], is_dialogue: bool) -> dict[str, object]:
    """The columns that have a value in this row. One that cannot be obeyed is refused."""
    present = {key: value for key, value in beside.items() if not is_absent(value)}
    marks.check_row(present, is_dialogue)
    for key in _matching(_UNREAD, present):
        raise ValueError(f"the column {key!r} cannot reach the model, which is given only turns and tools: remove it.")
    return present


def _holds_turns(value: object) -> bool:
    return is_list(value) and any(isinstance(each, Mapping) for each in value)


def _nested(value: object, steps: list[str], name: str) -> object:
    for step in steps:
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif is_list(value) and step.isdecimal() and int(step) < len(items := list(value)):
            value = items[int(step)]
        else:
            held = (
                f"the keys {', '.join(map(repr, list(value)[:10]))}" if isinstance(value, Mapping) else describe(value)
            )
            raise ValueError(f"there is no {name!r}: where {step!r} is looked for, the row has {held}.")
    return value
