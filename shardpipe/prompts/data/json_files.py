"""Rows from JSON Lines or a JSON array."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shardpipe.prompts.data.rows import MAX_NESTING, MAX_ROW_CHARS, DataError, Row, find_columns, row_too_long

_SPACE = re.compile(r"[\s\ufeff]*")
_SEPARATOR = re.compile(r"[\s\ufeff]*,?\s*")
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels."

# Numbers stay as they were typed, and an object is a tuple of pairs so that a repeated key is seen.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=tuple)


def json_rows(path: Path, columns: Sequence[str], encoding: str) -> Iterator[Row]:
    keys: list[str] | None = None
    positions: list[int] = []
    for line, pairs in _values(path, path.read_text(encoding)):
        if not isinstance(pairs, tuple):
            raise DataError(path, line, 'expected an object such as {"text": "...", "target": "..."}.')
        if (row_keys := [key for key, _ in pairs]) != keys:
            keys, positions = row_keys, find_columns(path, line, row_keys, columns)
        yield line, [_as_text(path, line, *pairs[position]) for position in positions]


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each element of a top-level array, or else each top-level value, with its line.

    Decoding one at a time gives the lines, and never holds a million parsed objects.
    """
    at = _skip(text, 0)
    in_array = text.startswith("[", at)
    if in_array:
        at = _skip(text, at + 1)
    else:
        _refuse_one_huge_value(path, text, at)
    line, counted = 1, 0
    while True:
        line, counted = line + text.count("\n", counted, at), at
        if at == len(text) or (in_array and text[at] == "]"):
            break
        value, end = _decode(path, line, text, at)
        yield line, value
        at = _skip(text, end, _SEPARATOR)
    if in_array and at == len(text):
        raise DataError(path, line, "the array has no closing ']': the file may be cut short.")
    if in_array and _skip(text, at + 1) != len(text):
        raise DataError(path, line, "more follows the array's closing ']': put all the examples in one array.")


def _refuse_one_huge_value(path: Path, text: str, at: int) -> None:
    """Such as `{"data": [...]}`, which would be parsed whole before it was found too long."""
    if len(text) - at <= MAX_ROW_CHARS:
        return
    try:
        _DECODER.raw_decode(text[at : at + MAX_ROW_CHARS])
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated") or error.pos > MAX_ROW_CHARS - len("-Infinity"):
            remedy = " If it holds all the examples, save their array on its own."
            raise row_too_long(path, 1 + text.count("\n", 0, at), remedy) from None
    except RecursionError:
        pass  # like any other fault, it is reported when the value is read


def _skip(text: str, at: int, pattern: re.Pattern[str] = _SPACE) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _decode(path: Path, line: int, text: str, at: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise DataError(path, error.lineno, f"not valid JSON at column {error.colno}: {cause}.") from None
    except RecursionError:
        raise DataError(path, line, _TOO_DEEP) from None
    if end - at > MAX_ROW_CHARS:
        raise row_too_long(path, line)
    could_be_deep = end - at > 2 * MAX_NESTING and text.count("{", at, end) + text.count("[", at, end) > MAX_NESTING
    if could_be_deep and _depth(value) > MAX_NESTING:
        raise DataError(path, line, _TOO_DEEP)
    return value, end


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | tuple)]:
        depth += 1
        level = [child if isinstance(item, list) else child[1] for item in level for child in item]
    return depth


def _as_text(path: Path, line: int, key: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    kind = "a list" if isinstance(value, list) else "an object" if isinstance(value, tuple) else json.dumps(value)
    raise DataError(path, line, f"{key!r} is {kind}: it must be a string or a number.")
