"""A conversation's turns and tools, as OpenAI's format and ShareGPT's write them."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from shardpipe.prompts.data.marks import turn_marks
from shardpipe.prompts.data.rows import Number, blank_or_broken, describe, is_absent, is_list, shorten

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"

_ROLES = {SYSTEM: SYSTEM, USER: USER, "human": USER} | dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "model"), ASSISTANT)
_TURN = '{"role": "user", "content": "..."}'
# A chat template would write these beside the content, so a turn without them is another turn.
_UNREAD_KEYS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking", "tools", "functions")


class Turn(NamedTuple):
    """`learned` marks an assistant's turn that counts in the loss."""

    role: str
    content: str
    learned: bool = False


def read_turns(messages: object, reply: object = None) -> list[Turn]:
    """A fault raises a `ValueError`, to which the caller adds the place.

    `reply` is a target column's text, turn or turns. It is appended, and the conversation's own replies are only read.
    """
    if not is_list(messages):
        raise ValueError(f"the conversation is {describe(messages)}: it must be a list of turns such as {_TURN}.")
    given = list(messages)
    reply = {"role": ASSISTANT, "content": reply} if isinstance(reply, str) else reply
    added = [] if reply is None else list(reply) if is_list(reply) else [reply]
    turns: list[Turn] = []
    is_asked = False  # A greeting answers nothing.
    for at, message in enumerate(given + added):
        turns.append(_turn(message, f"turn {at + 1}", is_asked and (reply is None or at >= len(given))))
        is_asked |= turns[-1].role == USER
    if [turn.role for turn in turns[len(given) - 1 : len(given) + 1]] == [ASSISTANT, ASSISTANT]:
        raise ValueError("the conversation ends with a reply already: remove that turn, or drop --target-column.")
    return turns


def read_tools(tools: object) -> str:
    """As JSON, from a list of schemas or from the JSON of one. Without any, ""."""
    try:
        schemas = json.loads(tools) if isinstance(tools, str) else _plain(tools)
        if is_absent(schemas):
            return ""
        written = json.dumps(schemas, ensure_ascii=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the column 'tools' is not JSON ({error}): mend it, or rename it.") from None
    if not (isinstance(schemas, list) and all(isinstance(each, dict) for each in schemas)):
        raise ValueError("the column 'tools' is not a list of JSON objects: give one for each tool, or rename it.")
    if cause := blank_or_broken("column 'tools'", written):
        raise ValueError(cause)
    return written


def awaits_reply(messages: object) -> bool:
    """Whether these are turns, of which the last is a user's. `read_turns` reports any fault."""
    last = [*messages][-1:] if is_list(messages) else []
    return any(isinstance(turn, Mapping) and _role_of(turn) == USER for turn in last)


def last_reply(turns: list[Turn]) -> int:
    """The position of the last turn that is learned."""
    for at in reversed(range(len(turns))):
        if turns[at].learned:
            return at
    if any(turn.role == ASSISTANT for turn in turns):
        raise ValueError("no assistant turn follows a user's and has weight 1: add one, or remove the row.")
    raise ValueError("the conversation has no assistant turn to learn from: add one, or remove the row.")


def system_of(turns: tuple[Turn, ...]) -> str | None:
    return turns[0].content if turns and turns[0].role == SYSTEM else None


def _first(values: Mapping[str, object], *keys: str) -> object:
    """In Parquet every turn has the keys of all the others, with null for those that it lacks."""
    return next((values[key] for key in keys if values.get(key) is not None), None)


def _role_of(message: Mapping[str, object]) -> str | None:
    return _ROLES.get(str(_first(message, "role", "from")).strip().casefold())


def _turn(message: object, name: str, may_be_learned: bool) -> Turn:
    if not isinstance(message, Mapping) or (written := _first(message, "role", "from")) is None:
        raise ValueError(f"{name} is {describe(message)} with no role: write each turn as {_TURN}.")
    if (role := _role_of(message)) is None:
        raise ValueError(f"{name} has the unknown role {shorten(str(written))}: use system, user or assistant.")
    for key in _UNREAD_KEYS:
        if not is_absent(message.get(key)):
            raise ValueError(f"{name} has {key!r}, and only a turn's content is read: move it there, or remove it.")
    marks, may_be_learned = turn_marks(message, name), may_be_learned and role == ASSISTANT
    if any(marks.values()) and not may_be_learned:
        rule = "only a reply to a user is learned, and with a target column only that column's"
        raise ValueError(f"{name} has {next(iter(marks))!r} set to learn it, but {rule}: remove the key.")
    learned = may_be_learned and all(marks.values())
    content = _content(_first(message, "content", "value"), name, learned)
    # An empty system turn keeps a template from adding its own.
    if (role != SYSTEM or content.strip()) and (cause := blank_or_broken(f"content of {name}", content)):
        raise ValueError(cause)
    return Turn(role, content, learned)


def _content(content: object, name: str, learned: bool) -> str:
    if isinstance(content, str):
        return str(content)  # not a `Number`: a turn is text
    if not is_list(content):
        raise ValueError(f"the content of {name} is {describe(content)}: it must be a string, or a list of text parts.")
    texts = []
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") not in ("text", None):
            kind = shorten(str(part.get("type") if isinstance(part, Mapping) else part))
            raise ValueError(f'{name} has the part {kind}: only {{"type": "text", "text": "..."}} is read.')
        if not isinstance(text := _first(part, "text", "value", "content"), str):
            keys = ", ".join(shorten(str(key)) for key in part)
            raise ValueError(f"{name} has a text part with the keys {keys}: give its string as 'text'.")
        for key, mark in turn_marks(part, name).items():
            if mark != learned:
                raise ValueError(
                    f"{name} has a part with its own {key!r}, but is learned whole: mark the turn instead."
                )
        texts.append(text)
    return "".join(texts)


def _plain(value: object) -> object:
    """Arrow gives each tool the keys of all the others, as nulls. Only a default can be null in earnest."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items() if each is not None or key == "default"}
    if isinstance(value, Number):
        return json.loads(value)
    return list(map(_plain, value)) if is_list(value) else value
