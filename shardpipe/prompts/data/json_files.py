"""Rows from JSON Lines or a JSON array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from shardpipe.prompts.data.records import AnyRow, Columns
from shardpipe.prompts.data.rows import MAX_ROW_CHARS, DataError, Number, row_too_long

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_ALL_IN_ONE = " If it holds all the examples, save their array on its own."
_TOO_DEEP = "the row is nested deeper than the parser's limit."

# Numbers stay as they were typed, and an object is a tuple of pairs so that a repeated key is seen.
_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=tuple)


def json_rows(path: Path, columns: Columns, encoding: str) -> Iterator[AnyRow]:
    keys, choice = None, None
    with path.open(encoding=encoding) as file:
        for line, pairs in _values(path, _Window(path, file)):
            if not isinstance(pairs, tuple):
                forms = '{"text": "...", "target": "..."} or {"messages": [...]}'
                raise DataError(path, line, f"expected an object such as {forms}.")
            if (row_keys := [key for key, _ in pairs]) != keys or choice is None:
                keys, choice = row_keys, columns.choose(path, line, row_keys)
            try:
                values = [_with_dicts(pairs[position][1]) for position in choice.positions]
            except RecursionError:
                raise DataError(path, line, _TOO_DEEP) from None
            yield choice.row(line, values)


class _Window:
    """The next part of a file: more than the longest row allowed, and so little that no row can fill the memory."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._at = "", 0
        self._columns_before = 0  # of the window's first line
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            if len(self._text) - self._at < MAX_ROW_CHARS + 100 and (more := self._file.read(2 * MAX_ROW_CHARS)):
                self._columns_before = self._column(self._at) - 1
                self._text, self._at = self._text[self._at :] + more, 0
            found = _NOT_SPACE.search(self._text, self._at)
            if (start := found.start() if found else len(self._text)) == self._at:
                return self._text[start : start + 1]
            self._move(start)

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def value(self) -> object:
        text, at = self._text, self._at
        try:
            value, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            if (len(text) if error.msg.startswith("Unterminated") else error.pos) - at > MAX_ROW_CHARS:
                raise row_too_long(self._path, self.line, _ALL_IN_ONE) from None
            self._move(error.pos)
            cause = f"at column {self._column(error.pos)}: {error.msg.removesuffix(' at').removesuffix(' starting')}"
            raise DataError(self._path, self.line, f"not valid JSON {cause}.") from None
        except RecursionError:
            raise DataError(self._path, self.line, _TOO_DEEP) from None
        if end - at > MAX_ROW_CHARS:
            raise row_too_long(self._path, self.line, _ALL_IN_ONE)
        self._move(end)
        return value

    def _move(self, to: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, to), to

    def _column(self, at: int) -> int:
        line_break = self._text.rfind("\n", 0, at)
        return at - line_break + (self._columns_before if line_break < 0 else 0)


def _values(path: Path, window: _Window) -> Iterator[tuple[int, object]]:
    """Each element of a top-level array, or else each top-level value, with its line."""
    in_array = window.take("[")
    while window.peek() not in ("", "]" if in_array else ""):
        yield window.line, window.value()
        window.take(",")
    if in_array and not window.take("]"):
        raise DataError(path, window.line, "the array has no closing ']': the file may be cut short.")
    if window.peek():
        raise DataError(path, window.line, "more follows the array's closing ']': put all the examples in one array.")


def _with_dicts(value: object) -> object:
    if isinstance(value, tuple):
        return {key: _with_dicts(each) for key, each in value}
    return [_with_dicts(each) for each in value] if isinstance(value, list) else value
