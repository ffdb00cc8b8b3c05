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
from shardpipe.prompts.data.rows import DataError, Number, Row, describe, find_columns, fold, is_absent, is_list

_CHATS = ("messages", "conversations", "conversation")
_PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"))  # Alpaca, Dolly, TRL
_SYSTEMS = ("system", "system_prompt")
_INPUTS = ("input", "context")  # what an instruction is about
# In a dialogue the model would see these, so a row without them is another row.
_UNREAD = ("image", "images", "video", "videos", "audio", "audios", "documents", "functions", "chat_template_kwargs")
_BESIDE = (*_SYSTEMS, "tools", *marks.ROW_KEYS)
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
        beside = [*_BESIDE, *(_UNREAD if is_dialogue else ())]
        beside += [*_INPUTS, "history"] if fold(form.text) == "instruction" and "text" in self.fields else []
        # A column that the flags name is data. To name one of the compared replies is to choose it.
        named = set(map(fold, tops))
        named |= set(map(fold, marks.PREFERENCES)) if any(fold(each) in named for each in marks.PREFERENCES) else set()
        beside = [name for name in beside if fold(name) in found - named]
        remedy = " If the file has no header, pass --no-header." * self.is_table
        positions = find_columns(path, line, names, tops + beside, remedy)
        steps = [[] if top == each else _STEP.findall(each)[1:] for top, each in zip(tops, wanted, strict=True)]
        return Choice(path, form, names, positions, steps, beside, is_chat, is_dialogue)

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

    def row(self, line: int, values: Sequence[object]) -> Row | ChatRow:
        """`values` has one for each of `positions`."""
        try:
            return self._row(line, values)
        except DataError:
            raise
        except ValueError as error:
            raise DataError(self.path, line, str(error)) from None

    def _row(self, line: int, values: Sequence[object]) -> Row | ChatRow:
        names, fields = self.columns.of_a_pair(), self.columns.fields
        wanted = list(map(_nested, values, self.steps, names))
        beside = dict(zip(self.beside, values[len(wanted) :], strict=True))
        at = fields.index("text") if "text" in fields else None
        if at is not None and (self.is_chat or _holds_turns(wanted[at])):
            if isinstance(outer := _nested(values[at], self.steps[at][:-1], names[at]), Mapping):
                beside |= {
                    key: outer[key] for key in (*_BESIDE, *_UNREAD) if key in outer and key != self.steps[at][-1]
                }
            return self._with_beside(self._chat(line, wanted[at], wanted), _present(beside, is_dialogue=True))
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

    def _pair(self, line: int, cells: list[str], beside: dict[str, object]) -> Row | ChatRow:
        """With a system text, tools or a history beside it, a pair is a conversation's last exchange."""
        fields, (*texts, target) = self.columns.fields, cells
        inputs = [self._text(key, beside[key]) for key in _INPUTS if key in beside]
        texts = [
            "\n\n".join([text, *inputs]) if name == "text" else text for name, text in zip(fields, texts, strict=True)
        ]
        history = beside.get("history", [])
        if not (is_list(history) and all(is_list(each) and len(list(each)) == 2 for each in history)):
            raise ValueError(
                "the column 'history' is not a list of [instruction, output] pairs: mend it, or rename it."
            )
        asked = texts[fields.index("text")] if "text" in fields else "".join(texts)
        contents = [*(content for each in history for content in each), asked, target]  # type: ignore[attr-defined]
        messages = [{"role": (USER, ASSISTANT)[at % 2], "content": content} for at, content in enumerate(contents)]
        others = [None if name == "text" else text for name, text in zip(fields, texts, strict=True)]
        chat = self._with_beside(ChatRow(line, messages, others), beside)
        return chat if chat.system or chat.tools or len(messages) > 2 else (line, [*texts, target])

    def _with_beside(self, row: ChatRow, beside: dict[str, object]) -> ChatRow:
        systems = {self._text(key, beside[key]) for key in _SYSTEMS if key in beside}
        if len(systems) > 1:
            raise ValueError("the columns 'system' and 'system_prompt' differ: keep one of them.")
        return row._replace(system=next(iter(systems), None), tools=read_tools(beside.get("tools")))

    def _text(self, name: str, value: object) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, bool):  # as its source spells it
            return describe(value) if self.path else str(value)
        if isinstance(value, Real) and math.isfinite(value):
            return Number(value)
        raise ValueError(f"{name!r} is {describe(value)}: it must be a string or a number.")


def _present(beside: dict[str, object], is_dialogue: bool) -> dict[str, object]:
    """The columns that have a value in this row. One that cannot be obeyed is refused."""
    present = {key: value for key, value in beside.items() if not is_absent(value)}
    marks.check_row(present, is_dialogue)
    if key := next((key for key in _UNREAD if key in present), None):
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
