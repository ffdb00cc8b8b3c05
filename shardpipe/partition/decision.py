"""What the rules make of some facts: the fast paths that a call may take, each "no" with its reason."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardpipe.partition.facts import Facts
from shardpipe.partition.rules import PIPELINE, RULES, SWITCHED_OFF


@dataclass(frozen=True)
class Decision:
    facts: Facts
    reasons: Mapping[str, str]  # By the name of what is ruled out.

    def allows(self, name: str) -> bool:
        return name not in self.reasons

    @property
    def is_direct(self) -> bool:
        return PIPELINE in self.reasons


def decide(facts: Facts) -> Decision:
    """A rule that is not known to hold rules nothing out, so a plan is for the best case that its facts allow."""
    reasons = dict.fromkeys(facts.switched_off, SWITCHED_OFF)
    for rule in RULES:
        if answer := rule.holds(facts):
            reasons = dict.fromkeys(rule.rules_out.split(), rule.reason.replace("{}", str(answer))) | reasons
    return Decision(facts, reasons)
