"""A model's chat template: writing turns with it, and finding out which turns it can write."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from shardpipe.prompts.data.conversations import ASSISTANT, SYSTEM, USER, Turn
from shardpipe.prompts.layout import Layout

CLOCK = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")  # how a template asks for the date


def source_of(tokenizer: PreTrainedTokenizerBase, with_tools: bool = False) -> str:
    """Some tokenizers have a template of its own for conversations with tools."""
    if not tokenizer.chat_template:
        raise ValueError(
            f"{tokenizer.name_or_path} has no chat template, which --chat and conversations need: use an instruction "
            "model, or texts and targets without --chat and without a `system` or `tools` column."
        )
    return tokenizer.get_chat_template(tools=[] if with_tools else None)


class ChatTemplate:
    """The layout's template, or else the tokenizer's. It is refused if it cannot do what the layout asks."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, layout: Layout) -> None:
        self._tokenizer = tokenizer
        self.source = layout.chat_template or source_of(tokenizer)
        if layout.date:
            date = datetime.fromisoformat(layout.date)
            self.source = CLOCK.sub(lambda call: json.dumps(date.strftime(call["format"])), self.source)
        self._faults: dict[tuple[str, ...], str | None] = {}
        self._in_parts = False
        self._in_parts = bool(self._try([USER]))  # Some vision-language models' templates read only lists of parts.
        if fault := self.fault([USER]):
            raise ValueError(f"--chat cannot be used: {fault}.")
        if layout.prompt_at == "system" and (fault := self.fault([SYSTEM, USER]) or self._merges_system()):
            raise ValueError(f"--prompt-at system needs a system turn, but {fault}: use --prompt-at before-text.")
        if layout.system is not None and (fault := self.fault([SYSTEM, USER])):
            raise ValueError(f"--system, or the rows' system turn, cannot be used: {fault}. Put it in the user's turn.")

    def render(self, turns: Sequence[Turn], tools: str = "") -> str:
        """Up to where the model's reply starts. `tools` is JSON."""
        messages = [
            {"role": role, "content": [{"type": "text", "text": content}] if self._in_parts else content}
            for role, content, _ in turns
        ]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=json.loads(tools) if tools else None,
                chat_template=self.source,
                add_generation_prompt=True,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the model's chat template refuses these turns ({error})") from error

    def fault(self, roles: Sequence[str]) -> str | None:
        """Why turns with these roles cannot be written, if so. Many rows have few orders of roles."""
        if (key := tuple(roles)) not in self._faults:
            self._faults[key] = self._try(roles)
        return self._faults[key]

    def tools_fault(self, tools: str) -> str | None:
        """Why these tools cannot be written, if so."""
        try:
            is_lost = self.render(_samples([USER]), tools) == self._without_tools
        except ValueError as error:
            return str(error)
        return "the model's chat template leaves out tools" if is_lost else None

    @cached_property
    def _without_tools(self) -> str:
        return self.render(_samples([USER]))

    def _try(self, roles: Sequence[str]) -> str | None:
        try:
            written = self.render(_samples(roles))
        except ValueError as error:
            return str(error)
        # A template may well shorten the model's own earlier turns.
        lost = (turn.role for turn in _samples(roles) if turn.role != ASSISTANT and turn.content not in written)
        return next((f"the model's chat template leaves out a {role} turn" for role in lost), None)

    def _merges_system(self) -> str | None:
        system, user = turns = _samples([SYSTEM, USER])
        between, found, _ = self.render(turns).partition(system.content)[2].partition(user.content)
        return "the model's chat template makes it a part of the user's turn" if found and not between.strip() else None


def _samples(roles: Sequence[str]) -> list[Turn]:
    return [Turn(role, f"Sample{number}Turn") for number, role in enumerate(roles)]
