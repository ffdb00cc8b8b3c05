"""Rows as the first two releases read them, by which `--resume` knows the data of a run that one of those began.

They read only a pair or `messages`, of a turn's marks only `weight`, and indentation only inside quotes.
"""

from collections.abc import Mapping

from shardpipe.prompts.data.records import AnyRow, ChatRow, WidenedPair
from shardpipe.prompts.data.rows import Indented, Row, is_list

_TURN_KEYS = {"role", "content", "weight"}


def first_reading(row: AnyRow) -> Row | ChatRow | None:
    """None if the row has nothing that they left out."""
    if isinstance(row, ChatRow):
        messages, reply = _unmarked(row.messages), _unmarked(row.reply)
        is_same = messages is row.messages and reply is row.reply and row.system is None and not row.tools
        return None if is_same else ChatRow(row.line, messages, row.fields, reply)
    if isinstance(row, WidenedPair) or Indented in map(type, row[1]):
        return row[0], [cell.strip() if isinstance(cell, Indented) else cell for cell in row[1]]
    return None


def _unmarked(messages: object) -> object:
    turns = [turn for turn in messages if isinstance(turn, Mapping)] if is_list(messages) else []
    if all("role" not in turn or turn.keys() <= _TURN_KEYS for turn in turns):
        return messages
    return [{key: turn[key] for key in _TURN_KEYS if key in turn} for turn in turns]
