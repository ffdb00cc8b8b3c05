"""What was decided for a call, as the `shardpipe` logger and a profile tell it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from shardpipe.partition.layout.micro_batch import Layout

LOGGER = logging.getLogger("shardpipe")


@dataclass(frozen=True)
class Report:
    path: str  # With the reason, if it is the direct one.
    layout: Layout | None = None
    tokens_given: int = 0  # Without padding, and with the prompt counted for each row.
    tokens_computed: int = 0  # With padding.
    declined: Mapping[str, str] = field(default_factory=dict)  # The reason, by the name of the fast path.

    def declines(self) -> list[str]:
        """A line for each reason."""
        reasons = dict.fromkeys(self.declined.values())
        names = (", ".join(name for name, own in self.declined.items() if own == reason) for reason in reasons)
        return [f"  no {each}: {reason}" for each, reason in zip(names, reasons, strict=True)]

    def __str__(self) -> str:
        parts = [self.path, *([] if self.layout is None else [str(self.layout)])]
        parts += [count_tokens(self.tokens_computed, self.tokens_given)] if self.tokens_given else []
        return "\n".join(["; ".join(parts), *self.declines()])


def count_tokens(computed: int, given: int) -> str:
    return f"{computed:,} tokens computed for {given:,} given"
