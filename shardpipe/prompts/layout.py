"""Where a prompt goes, and what surrounds a text: all that must be the same in tuning and in use.

Nothing here imports torch, so a command can check its flags against its data before the model loads.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from shardpipe.prompts.atomic import Files
from shardpipe.prompts.data.conversations import system_of
from shardpipe.prompts.data.examples import Example
from shardpipe.prompts.data.rows import blank_or_broken
from shardpipe.prompts.data.template import PLAIN, Template
from shardpipe.prompts.out_folder import LAYOUT

Place = Literal["start", "system", "before-text", "after-text"]
Kind = Literal["soft", "text"]
PLACES: tuple[Place, ...] = get_args(Place)
VERSION = 2  # adds `tools`


@dataclass(frozen=True)
class Layout:
    """How a prompt stood in the rows that it was tuned on.

    Attributes:
        prompt_at: "start", "system", "before-text" or "after-text".
        chat: Whether each text was a user's turn.
        system: The system turn: the one that was given, or the one that every conversation had.
        system_varies: Whether the conversations had different system turns, so that none is kept.
        template: What built each text, as in `read_examples`.
        chat_template: The source of the tokenizer's chat template.
        date: The time that the chat template was told, if it asks, in ISO format.
        tools: The JSON of the tools that every conversation had.
    """

    prompt_at: Place = "start"
    chat: bool = False
    system: str | None = None
    system_varies: bool = False
    template: str = PLAIN
    chat_template: str | None = None
    date: str | None = None
    tools: str | None = None

    def __post_init__(self) -> None:
        if self.prompt_at not in PLACES:
            raise ValueError(f"prompt_at is {self.prompt_at!r}: give one of {', '.join(map(repr, PLACES))}.")
        for field in fields(self)[1:]:
            if not isinstance(value := getattr(self, field.name), field.type):  # type: ignore[arg-type]
                raise ValueError(f"{field.name} cannot be {value!r}.")
        if not self.chat and (self.system is not None or self.prompt_at == "system"):
            flag = "--prompt-at system" if self.system is None else "--system"
            raise ValueError(f"{flag} needs the turns of a chat template: pass --chat too.")
        if self.system and self.system.strip() and (cause := blank_or_broken("--system text", self.system)):
            raise ValueError(cause)
        Template(self.template)
        if self.date is not None:
            datetime.fromisoformat(self.date)


def layout_for(
    examples: Sequence[Example], held_out: Sequence[Example], *, chat: bool, system: str | None, prompt_at: Place
) -> Layout:
    """What the flags and the data decide. Conversations need no `chat`, unless they are mixed with texts."""
    conversations = [example for example in chain(examples, held_out) if example.turns]
    if conversations and not chat and (plain := next((e for e in chain(examples, held_out) if not e.turns), None)):
        raise ValueError(
            f"{conversations[0].place} is a conversation, and {plain.place} a text and a target: "
            "pass --chat to make each text a user's turn."
        )
    for example in conversations if system is not None else ():
        if system_of(example.turns) not in (None, system):
            raise ValueError(f"{example.place}: the row has a system turn of its own: remove it, or drop --system.")
    systems = {system} if system is not None else {system_of(example.turns) for example in examples}
    templates = {example.template for example in examples}
    return Layout(
        prompt_at,
        chat=bool(chat or conversations),
        system=next(iter(systems)) if len(systems) == 1 else None,
        system_varies=len(systems) > 1,
        template=templates.pop() if len(templates) == 1 else PLAIN,
        tools=(examples[0].tools or None) if len({example.tools for example in examples}) == 1 else None,
    )


class SavedLayout(NamedTuple):
    layout: Layout
    kind: Kind
    base_model: str | None = None  # of a text. A soft prompt's own files name its model.


def layout_file(layout: Layout, kind: Kind, base_model: str | None = None) -> Files:
    named = {"base_model": base_model} if base_model else {}
    return {LAYOUT: json.dumps({"version": VERSION, "kind": kind, **named, **asdict(layout)}, indent=2) + "\n"}


def read_layout(folder: Path) -> SavedLayout | None:
    """None for a folder from PEFT, or from a release that wrote no such file."""
    path = folder / LAYOUT
    if not path.is_file():
        return None
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] == 1:
            saved = {"tools": None} | saved
        if saved["version"] <= VERSION:
            if saved["kind"] not in get_args(Kind):
                raise ValueError(f"kind cannot be {saved['kind']!r}")
            if not isinstance(base_model := saved.get("base_model"), str | None):
                raise ValueError(f"base_model cannot be {base_model!r}")
            layout = Layout(**{field.name: saved[field.name] for field in fields(Layout)})
            return SavedLayout(layout, saved["kind"], base_model)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).removesuffix(".")
        raise ValueError(f"{path} is damaged ({cause}): copy it again from the run's folder.") from error
    raise ValueError(f"{path} has format version {saved['version']}: upgrade shardpipe to use this prompt.")
