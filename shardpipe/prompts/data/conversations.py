"""The turns of a `messages` row."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardpipe.prompts.data.rows import blank_or_broken, describe, shorten

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"

_ROLES = {role: role for role in (SYSTEM, USER, ASSISTANT)}  # so that a million turns share three strings
_TURN = '{"role": "user", "content": "..."}'
# A chat template would write these beside the content, so a turn without them is another turn.
_UNREAD_KEYS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")


class Turn(NamedTuple):
    """`learned` marks an assistant's turn that counts in the loss."""

    role: str
    content: str
    learned: bool = False


def read_turns(messages: object) -> list[Turn]:
    """A fault raises a `ValueError`, to which the caller adds the place."""
    if not isinstance(messages, Iterable) or isinstance(messages, str | bytes | Mapping):
        raise ValueError(f"the conversation is {describe(messages)}: it must be a list of turns such as {_TURN}.")
    turns, is_asked = [], False
    for number, message in enumerate(messages, 1):
        turn = _turn(message, f"turn {number}")
        is_asked |= turn.role == USER
        turns.append(turn if is_asked else turn._replace(learned=False))  # A greeting answers nothing.
    return turns


def awaits_reply(messages: object) -> bool:
    """Whether these are turns, of which the last is a user's. `read_turns` reports any fault."""
    last = [*messages][-1:] if isinstance(messages, Iterable) else []
    return any(isinstance(turn, Mapping) and _role_of(turn) == USER for turn in last)


def with_reply(messages: object, reply: str | list[object]) -> list[Turn]:
    """A target column's text or turns after the conversation, whose own replies are then only read."""
    asked = read_turns(messages)
    added = [{"role": ASSISTANT, "content": reply}] if isinstance(reply, str) else reply
    turns = read_turns([{"role": role, "content": content, "weight": 0} for role, content, _ in asked] + added)
    if [turn.role for turn in turns[len(asked) - 1 : len(asked) + 1]] == [ASSISTANT, ASSISTANT]:
        raise ValueError("the conversation ends with a reply already: remove that turn, or drop --target-column.")
    return turns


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


def _role_of(message: Mapping[str, object]) -> str | None:
    return _ROLES.get(str(message.get("role")).strip().casefold())


def _turn(message: object, name: str) -> Turn:
    if not (isinstance(message, Mapping) and "role" in message):
        raise ValueError(f"{name} is {describe(message)} with no role: write each turn as {_TURN}.")
    if (role := _role_of(message)) is None:
        raise ValueError(f"{name} has the unknown role {shorten(str(message['role']))}: use system, user or assistant.")
    for key in _UNREAD_KEYS:
        if (value := message.get(key)) is not None and not (hasattr(value, "__len__") and len(value) == 0):
            raise ValueError(f"{name} has {key!r}, and only a turn's content is read: move it there, or remove it.")
    weight = message.get("weight")
    if weight is not None and str(weight) not in ("0", "1", "0.0", "1.0"):
        raise ValueError(f"{name} has the weight {shorten(str(weight))}: give 1 to learn the turn, or 0 not to.")
    content = _content(message.get("content"), name)
    # An empty system turn keeps a template from adding its own.
    if (role != SYSTEM or content.strip()) and (cause := blank_or_broken(f"content of {name}", content)):
        raise ValueError(cause)
    return Turn(role, content, learned=role == ASSISTANT and (weight is None or float(weight) == 1))


def _content(content: object, name: str) -> str:
    if isinstance(content, str):
        return str(content)  # not a `Number`: a turn is text
    if not isinstance(content, Iterable) or isinstance(content, bytes | Mapping):
        raise ValueError(f"the content of {name} is {describe(content)}: it must be a string, or a list of text parts.")
    texts = []
    for part in content:
        match part:
            case {"text": str(text)} if part.get("type") in ("text", None):
                texts.append(text)
            case _:
                kind = shorten(str(part.get("type") if isinstance(part, Mapping) else part))
                raise ValueError(f'{name} has the part {kind}: only {{"type": "text", "text": "..."}} is read.')
    return "".join(texts)
